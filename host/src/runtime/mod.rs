//! What every op stands on: the device, its memory and streams, and plans.

pub mod device;
pub mod driver;
pub mod error;
pub mod memory;
pub mod plan;
pub mod stream;
pub mod tensor;
pub mod timeline;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex whose contents no panic can leave half-changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
