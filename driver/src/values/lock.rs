//! Locking.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks state that every critical section leaves consistent, even one that panics.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
