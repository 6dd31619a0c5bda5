//! Device memory, which is freed only after the work that uses it.

use std::fmt;
use std::sync::{Arc, Mutex};

use crate::runtime::lock;
use crate::runtime::timeline::Timeline;
use crate::{Device, Result};

/// Memory that is freed as soon as this is dropped. The driver does not promise to wait first.
pub(crate) struct Block {
    pub device: Device,
    pub address: u64,
    bytes: usize,
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: its allocation has gone, and so has the work of every stream that used that.
        unsafe { self.device.free(self.address, self.bytes) };
    }
}

/// Memory that knows which streams have used it. Tensors, plans and graphs share its ownership.
pub(crate) struct Allocation {
    pub block: Arc<Block>,
    users: Mutex<Vec<Arc<Timeline>>>,
}

impl Allocation {
    pub fn new(device: &Device, bytes: usize) -> Result<Arc<Self>> {
        let block = Block { device: device.clone(), address: device.allocate(bytes)?, bytes };
        Ok(Arc::new(Self { block: Arc::new(block), users: Mutex::default() }))
    }

    pub fn note_user(&self, timeline: &Arc<Timeline>) {
        let mut users = lock(&self.users);
        if !users.iter().any(|user| Arc::ptr_eq(user, timeline)) {
            users.retain(|user| !user.is_closed());
            users.push(timeline.clone());
        }
    }

    /// Waits for everything that the streams which have used it have enqueued.
    pub fn wait_for_users(&self, action: &'static str) -> Result<()> {
        let users = lock(&self.users).clone();
        users.iter().try_for_each(|user| user.wait(action))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        lock(&self.users).iter().for_each(|user| user.outlive_work(&self.block));
    }
}

impl fmt::Debug for Allocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Allocation({} bytes at {:#x})", self.block.bytes, self.block.address)
    }
}
