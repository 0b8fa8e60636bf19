//! The lock of one queue.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering};

/// A spin lock, as libmlx5's are. It does nothing if the program has promised to use one thread, and
/// it can stay held from one call to another, as `ibv_wr_start` and `ibv_start_poll` need.
#[repr(C)]
pub(crate) struct Lock<T> {
    needed: bool,
    held: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: one thread at a time has the value, by the lock or by the program's promise.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub(crate) fn new(value: T, needed: bool) -> Self {
        Self { needed, held: false.into(), value: value.into() }
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        if self.needed && self.held.swap(true, Ordering::Acquire) {
            wait_for(&self.held);
        }
        Guard(self)
    }

    pub(crate) fn is_needed(&self) -> bool {
        self.needed
    }

    /// Takes up a guard that was forgotten.
    ///
    /// # Safety
    ///
    /// This thread must have forgotten one, and not have taken it up since.
    #[inline(always)]
    pub(crate) unsafe fn resume(&self) -> Guard<'_, T> {
        Guard(self)
    }

    /// The value, between forgetting a guard and taking it up.
    ///
    /// # Safety
    ///
    /// As for [`Lock::resume`]; and the reference must be the only one.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the forgotten guard makes it exclusive")]
    pub(crate) unsafe fn held(&self) -> &mut T {
        // SAFETY: this thread holds the lock.
        unsafe { &mut *self.value.get() }
    }
}

#[cold]
#[inline(never)]
extern "C" fn wait_for(held: &AtomicBool) {
    /// After this many looks, the holder has probably lost its CPU.
    const PATIENCE: u32 = 100;

    let mut looks = 0;
    while held.load(Ordering::Relaxed) || held.swap(true, Ordering::Acquire) {
        if looks < PATIENCE {
            looks += 1;
            std::hint::spin_loop();
        } else {
            std::thread::yield_now();
        }
    }
}

pub(crate) struct Guard<'a, T>(&'a Lock<T>);

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        // One store is less than finding out whether it is needed.
        self.0.held.store(false, Ordering::Release);
    }
}
