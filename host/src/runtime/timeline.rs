//! One stream's queue behind a lock, so that threads can share it.
//!
//! Every use of the queue holds the lock. A capture belongs to the thread that began it, and other
//! threads wait for its end: their work must neither go into its graph nor break it.

use std::ffi::c_void;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};
use std::time::Duration;

use crate::runtime::driver::{Launch, Queue, Recording};
use crate::runtime::lock;
use crate::runtime::memory::{Allocation, Block};
use crate::{Error, Result};

/// How long to wait for another thread's capture, which may itself be waiting for this thread.
const CAPTURE_PATIENCE: Duration = Duration::from_secs(10);

/// Decides whether some launches may run now, each time that a plan or a graph would run them.
pub(crate) trait Gate: Send + Sync {
    /// Notes that they are starting, unless that is out of order.
    fn enter(&self) -> Result<()>;

    /// Takes back `enter`: nothing was enqueued.
    fn undo(&self);

    /// Notes that all were enqueued.
    fn leave(&self);

    /// The caller is capturing them, so the gate will not see them run. Gives a launch that counts
    /// their runs on the device.
    fn counter(&self) -> Launch;
}

/// What launches depend on.
#[derive(Clone, Default)]
pub(crate) struct Needs {
    pub memory: Vec<Arc<Allocation>>,
    pub gates: Vec<Arc<dyn Gate>>,
}

impl Needs {
    pub fn extend(&mut self, other: &Self) {
        self.memory.extend_from_slice(&other.memory);
        self.gates.extend_from_slice(&other.gates);
    }

    /// Runs `enqueue` if every gate allows it.
    pub fn pass_gates(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        for (index, gate) in self.gates.iter().enumerate() {
            gate.enter()
                .inspect_err(|_| self.gates[..index].iter().for_each(|gate| gate.undo()))?;
        }
        enqueue().inspect(|()| self.gates.iter().for_each(|gate| gate.leave()))
    }
}

pub(crate) struct Timeline {
    queue: Box<dyn Queue>,
    state: Mutex<State>,
    capture_ended: Condvar,
    /// Its stream has been dropped, so an adopted queue may no longer exist.
    is_closed: AtomicBool,
}

/// No allocation may be dropped while this is locked: that locks its users.
#[derive(Default)]
struct State {
    capture: Option<(ThreadId, Needs)>,
    /// Memory that was dropped during a capture, when the queue could not be waited for.
    retired: Vec<Arc<Block>>,
}

/// A queue that no other thread can use, and that is not being captured.
pub(crate) struct Idle<'a> {
    queue: &'a dyn Queue,
    state: MutexGuard<'a, State>,
}

impl Idle<'_> {
    /// Waits for all its work.
    pub fn wait(&mut self) -> Result<()> {
        self.queue.wait().inspect(|()| self.state.retired.clear())
    }
}

impl<'a> Deref for Idle<'a> {
    type Target = dyn Queue + 'a;

    fn deref(&self) -> &Self::Target {
        self.queue
    }
}

impl Timeline {
    pub fn new(queue: Box<dyn Queue>) -> Arc<Self> {
        let (state, capture_ended, is_closed) = Default::default();
        Arc::new(Self { queue, state, capture_ended, is_closed })
    }

    pub fn raw(&self) -> *mut c_void {
        self.queue.raw()
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Relaxed)
    }

    /// Locks the queue, once no other thread is capturing it.
    fn enter(&self, action: &'static str) -> Result<MutexGuard<'_, State>> {
        let is_taken = |state: &mut State| {
            state.capture.as_ref().is_some_and(|(owner, _)| *owner != thread::current().id())
        };
        let waited =
            self.capture_ended.wait_timeout_while(lock(&self.state), CAPTURE_PATIENCE, is_taken);
        let (state, patience) = waited.unwrap_or_else(PoisonError::into_inner);
        if patience.timed_out() { Err(Error::Capturing { action }) } else { Ok(state) }
    }

    fn idle_with<'a>(
        &'a self,
        state: MutexGuard<'a, State>,
        action: &'static str,
    ) -> Result<Idle<'a>> {
        if self.queue.is_capturing()? {
            return Err(Error::Capturing { action });
        }
        Ok(Idle { queue: &*self.queue, state })
    }

    /// The queue, for something that a graph cannot hold. It must not be closed.
    pub fn idle(&self, action: &'static str) -> Result<Idle<'_>> {
        self.idle_with(self.enter(action)?, action)
    }

    /// Waits for all its work.
    pub fn wait(&self, action: &'static str) -> Result<()> {
        let state = self.enter(action)?;
        if self.is_closed() { Ok(()) } else { self.idle_with(state, action)?.wait() }
    }

    /// Sees to it that a block is not freed before the work that is enqueued.
    pub fn outlive_work(&self, block: &Arc<Block>) {
        let mut state = lock(&self.state);
        if !self.is_closed() {
            state.retired.push(block.clone());
            // If this fails, the block stays until a later wait.
            _ = self.idle_with(state, "free").and_then(|mut queue| queue.wait());
        }
    }

    /// Waits for the queue for the last time.
    pub fn close(&self) {
        let mut state = lock(&self.state);
        if self.queue.is_capturing().is_ok_and(|is_capturing| !is_capturing) {
            _ = self.queue.wait();
        }
        state.retired.clear();
        self.is_closed.store(true, Ordering::Relaxed);
    }

    /// # Safety
    /// Each launch must meet its kernel's contract, with only foreign memory or that of `needs` in it.
    pub unsafe fn enqueue(self: &Arc<Self>, launches: &[Launch], needs: &Needs) -> Result<()> {
        let mut state = self.enter("launch from another thread")?;
        needs.memory.iter().for_each(|memory| memory.note_user(self));
        let enqueue = |launches: &[Launch]| {
            let mut launches = launches.iter().filter(|launch| launch.blocks > 0);
            // SAFETY: the launch meets its contract, and its memory now outlives this queue's work.
            launches.try_for_each(|launch| unsafe { self.queue.launch(launch) })
        };
        if let Some((_, captured)) = &mut state.capture {
            captured.extend(needs);
            enqueue(launches)
        } else if !needs.gates.is_empty() && self.queue.is_capturing()? {
            enqueue(launches)?;
            needs.gates.iter().try_for_each(|gate| enqueue(&[gate.counter()]))
        } else {
            needs.pass_gates(|| enqueue(launches))
        }
    }

    pub fn begin_capture(&self) -> Result<()> {
        let mut queue = self.idle("begin a capture")?;
        queue.begin_capture()?;
        queue.state.capture = Some((thread::current().id(), Needs::default()));
        Ok(())
    }

    pub fn end_capture(&self) -> (Result<Box<dyn Recording>>, Needs) {
        let mut state = lock(&self.state);
        let (_, needs) = state.capture.take().expect("a capture has begun");
        self.capture_ended.notify_all();
        (self.queue.end_capture(), needs)
    }
}
