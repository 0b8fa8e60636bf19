//! A value that any thread may enter for a moment, by a pass that may outlive it.
//!
//! A gate is one word, which holds a key while the value is free to enter. One compare-and-swap
//! both checks the key and locks, and a plain store unlocks. Gates are reused but never freed, and
//! a key is never used twice, so a pass needs no reference count: an old one just fails.

use std::marker::PhantomData;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::sync::{AtomicU64, UnsafeCell, spin_loop, yield_now};
use crate::values::Result;

/// In a gate's word, beside the key: a thread is inside.
const ENTERED: u64 = 1;
/// How often to try a gate before concluding that the thread inside is not running.
const SPINS: u32 = if cfg!(mlx5_loom) { 1 } else { 256 };

/// All zeros while it is not in use.
#[derive(Debug)]
#[repr(align(64))]
struct Gate {
    word: AtomicU64,
    value: UnsafeCell<*mut ()>,
}

// SAFETY: `value` is touched only by the one thread that is inside, or while no key fits.
unsafe impl Sync for Gate {}
impl RefUnwindSafe for Gate {}

#[cfg(not(mlx5_loom))]
mod pool {
    use std::sync::Mutex;

    use super::Gate;
    use crate::backend::wiped_at_fork;
    use crate::values::{Result, lock};

    const BYTES: usize = 4096;
    static FREE: Mutex<Vec<&Gate>> = Mutex::new(Vec::new());

    /// A child of `fork` finds every gate zeroed. So its passes fail, and do not reach for rings
    /// that it has not inherited.
    pub(super) fn take() -> Result<&'static Gate> {
        let mut free = lock(&FREE);
        if free.is_empty() {
            let gates = wiped_at_fork(BYTES)?.cast::<[Gate; BYTES / size_of::<Gate>()]>();
            // SAFETY: the page is aligned, never unmapped, and zeroed, as an unused gate is.
            free.extend(unsafe { gates.as_ref() });
        }
        Ok(free.pop().expect("it was just filled"))
    }

    pub(super) fn give_back(gate: &'static Gate) {
        lock(&FREE).push(gate);
    }
}

/// Loom's atomics cannot outlast one run of a test, so each run has gates of its own.
#[cfg(mlx5_loom)]
mod pool {
    use super::*;

    pub(super) fn take() -> Result<&'static Gate> {
        let value = UnsafeCell::new(std::ptr::null_mut());
        Ok(Box::leak(Box::new(Gate { word: AtomicU64::new(0), value })))
    }

    pub(super) fn give_back(_: &'static Gate) {}
}

/// Owns a value behind a gate. Dropping it waits for whoever is inside, and voids every pass.
#[derive(Debug)]
pub(crate) struct Gated<T: Send> {
    pass: Pass<T>,
    value: NonNull<T>,
}

// SAFETY: the value is reached by one thread at a time, as in a mutex.
unsafe impl<T: Send> Send for Gated<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Send> Sync for Gated<T> {}

impl<T: Send> Gated<T> {
    pub(crate) fn new(value: T) -> Result<Self> {
        static KEYS: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(2 * ENTERED);

        let (gate, key) = (pool::take()?, KEYS.fetch_add(2 * ENTERED, Relaxed));
        let value = NonNull::from(Box::leak(Box::new(value)));
        // SAFETY: no key fits a gate from the pool, so nobody is inside.
        gate.value.with_mut(|place| unsafe { *place = value.as_ptr().cast() });
        gate.word.store(key, Release);
        Ok(Self { pass: Pass { gate, key, value: PhantomData }, value })
    }

    #[inline(always)]
    pub(crate) fn pass(&self) -> Pass<T> {
        self.pass
    }
}

impl<T: Send> Drop for Gated<T> {
    fn drop(&mut self) {
        // Only in a child of `fork` does the owner's own pass fail.
        if let Some(inside) = self.pass.enter() {
            std::mem::forget(inside);
            self.pass.gate.word.store(0, Relaxed);
            pool::give_back(self.pass.gate);
            // SAFETY: this is the box that `new` made, and no pass reaches it any more.
            drop(unsafe { Box::from_raw(self.value.as_ptr()) });
        }
    }
}

/// Another thread is inside the gate, and seems not to be running.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Busy;

/// Lets its holder enter the value of a [`Gated`], for as long as that lives.
#[derive(Debug)]
pub(crate) struct Pass<T> {
    gate: &'static Gate,
    key: u64,
    value: PhantomData<fn(T) -> T>,
}

impl<T> UnwindSafe for Pass<T> {}

impl<T> Clone for Pass<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Pass<T> {}

impl<T> PartialEq for Pass<T> {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key
    }
}

impl<T> Pass<T> {
    /// Enters, or gives `None` if the value is gone. If the thread inside has lost its CPU, this
    /// one gives up its own until that one is out.
    #[inline(always)]
    pub(crate) fn enter(self) -> Option<Inside<T>> {
        if self.knock().is_err() {
            std::hint::cold_path();
            if !self.wait() {
                return None;
            }
        }
        Some(Inside(self))
    }

    /// As [`Pass::enter`], but without a system call.
    pub(crate) fn try_enter(self) -> Result<Option<Inside<T>>, Busy> {
        for _ in 0..SPINS {
            match self.knock() {
                Ok(_) => return Ok(Some(Inside(self))),
                Err(word) if word == self.key | ENTERED => spin_loop(),
                Err(_) => return Ok(None),
            }
        }
        Err(Busy)
    }

    #[inline(always)]
    fn knock(self) -> Result<u64, u64> {
        self.gate.word.compare_exchange(self.key, self.key + ENTERED, Acquire, Relaxed)
    }

    /// Says whether it got in.
    #[inline(never)]
    fn wait(self) -> bool {
        loop {
            match self.try_enter() {
                Ok(inside) => return inside.map(std::mem::forget).is_some(),
                Err(Busy) => yield_now(),
            }
        }
    }
}

/// The one thread's stay inside a gate.
#[derive(Debug)]
pub(crate) struct Inside<T>(Pass<T>);

impl<T> Inside<T> {
    #[inline(always)]
    pub(crate) fn get(&mut self) -> &mut T {
        // SAFETY: the key fitted, so the value is the `T` that the pass was made for, and lives
        // until this stay ends. Nobody else is inside.
        self.0.gate.value.with_mut(|value| unsafe { &mut *(*value).cast() })
    }
}

impl<T> Drop for Inside<T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.gate.word.store(self.0.key, Release);
    }
}
