//! Points in a stream's work.

use std::ffi::c_uint;
use std::ptr;
use std::time::Duration;

use super::ffi::{self, CUevent, CUstream, call};
use crate::{Error, Result};

/// An event of the current context.
pub struct Event(CUevent);

impl Event {
    pub fn new(flags: c_uint) -> Result<Self> {
        let mut event = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuEventCreate(&mut event, flags)) }?;
        Ok(Self(event))
    }

    /// # Safety
    /// The stream must be live.
    pub unsafe fn record(&self, stream: CUstream) -> Result<()> {
        // SAFETY: both are live.
        unsafe { call!(cuEventRecord(self.0, stream)) }
    }

    /// Whether the work before its last record has ended.
    pub fn has_passed(&self) -> Result<bool> {
        // SAFETY: the event is live.
        match unsafe { call!(cuEventQuery(self.0)) } {
            Err(Error::Driver { code: ffi::ERROR_NOT_READY, .. }) => Ok(false),
            result => result.map(|()| true),
        }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is live.
        unsafe { call!(cuEventSynchronize(self.0)) }
    }

    pub fn since(&self, start: &Self) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: both events are live, and the pointer is to a local.
        unsafe { call!(cuEventElapsedTime(&mut milliseconds, start.0, self.0)) }?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds) / 1e3))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours.
        _ = unsafe { call!(cuEventDestroy_v2(self.0)) };
    }
}
