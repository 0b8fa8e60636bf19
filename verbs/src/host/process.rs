//! Living in somebody else's process, which forks and has signals of its own.

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{process, ptr};

/// Locks, also after a panic, which has been reported and has failed its own call.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A value that a child of `fork` starts afresh. The parent's is left as it is, for its locks may be
/// held by threads that the child lacks, and its handles are the parent's to close.
#[derive(Debug)]
pub(crate) struct PerProcess<T>(AtomicPtr<(u32, T)>);

impl<T: Default + Send + Sync + 'static> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// The value, if this process has made it.
    pub(crate) fn peek(&self) -> Option<&'static T> {
        Self::if_ours(self.0.load(Ordering::Acquire))
    }

    pub(crate) fn get(&self) -> &'static T {
        loop {
            let seen = self.0.load(Ordering::Acquire);
            if let Some(value) = Self::if_ours(seen) {
                return value;
            }
            let fresh = Box::leak(Box::new((process::id(), T::default())));
            _ = self.0.compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire);
        }
    }

    fn if_ours(entry: *mut (u32, T)) -> Option<&'static T> {
        // SAFETY: an entry is null or a leaked box.
        let (owner, value) = unsafe { entry.as_ref() }?;
        (*owner == process::id()).then_some(value)
    }
}

thread_local!(static IS_INSIDE: Cell<bool> = const { Cell::new(false) });

/// Whether this thread is within [`shielded`], and so may hold a lock. Only a signal's handler finds it so.
pub(super) fn is_inside() -> bool {
    IS_INSIDE.get()
}

/// Runs the library's `work` so that `pthread_cancel` does not act within it. Cancelling unwinds the
/// thread, and the C library aborts the process if `catch_unwind` stops that. `work` must not unwind.
pub(crate) fn shielded<T>(work: impl FnOnce() -> T) -> T {
    const PTHREAD_CANCEL_DISABLE: c_int = 1;
    unsafe extern "C" {
        safe fn pthread_setcancelstate(state: c_int, before: &mut c_int) -> c_int;
    }
    let mut before = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut before);
    let was_inside = IS_INSIDE.replace(true);
    let result = work();
    IS_INSIDE.set(was_inside);
    pthread_setcancelstate(before, &mut 0);
    result
}

/// Runs `work` with signals blocked. Threads that it starts keep them so, and never take a signal
/// that the program means for one of its own.
pub(crate) fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(MaybeUninit<libc::sigset_t>);

    impl Drop for Restore {
        fn drop(&mut self) {
            // SAFETY: the call below has filled the set in.
            unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, self.0.as_ptr(), ptr::null_mut()) };
        }
    }

    let (mut blocked, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: the first call fills `blocked` in, and the last `before`.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        // A fault must still reach the program's handler.
        for fault in [libc::SIGSEGV, libc::SIGBUS] {
            libc::sigdelset(blocked.as_mut_ptr(), fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), before.as_mut_ptr());
    }
    let _restore = Restore(before);
    work()
}
