//! The driver's settings for the running thread, which are changed only for a moment.

use std::ffi::c_uint;
use std::ptr;

use super::ffi::{self, CUcontext, call};
use crate::Result;

/// Puts the thread's context back when dropped: the caller's engine may rely on it.
pub struct Restore(CUcontext);

impl Restore {
    fn current() -> Result<Self> {
        let mut context = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuCtxGetCurrent(&mut context)) }?;
        Ok(Self(context))
    }
}

impl Drop for Restore {
    fn drop(&mut self) {
        // SAFETY: this was the thread's context a moment ago.
        _ = unsafe { call!(cuCtxSetCurrent(self.0)) };
    }
}

/// Makes a context current for as long as the result lives.
pub fn enter(context: CUcontext) -> Result<Option<Restore>> {
    let previous = Restore::current()?;
    if previous.0 == context {
        std::mem::forget(previous);
        return Ok(None);
    }
    // SAFETY: every caller's context is live.
    unsafe { call!(cuCtxSetCurrent(context)) }?;
    Ok(Some(previous))
}

/// While this lives, the thread may allocate, load and wait for streams that are not being captured.
/// Otherwise anyone's capture in global mode forbids that, and is broken by the attempt.
pub struct Relaxed(c_uint);

impl Relaxed {
    pub fn new() -> Result<Self> {
        let mut mode = ffi::STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        Ok(Self(mode))
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        // SAFETY: the pointer is to a field.
        _ = unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut self.0)) };
    }
}
