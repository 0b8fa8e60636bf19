//! A value that any thread may enter for a moment, by a pass that may outlive it.
//!
//! A gate has one word, which holds a key while the value is free to enter. One compare-and-swap
//! both checks the key and locks, and a plain store unlocks. A key is the gate's address with a
//! count of its uses above it, and a pass is just that key. Gates are reused but never freed, and
//! no key is used twice, so a pass needs no reference count: an old one just fails.

use std::marker::PhantomData;
use std::num::NonZeroU64;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::sync::{AtomicU64, UnsafeCell, spin_loop, yield_now};
use crate::values::Result;

/// In a gate's word, beside the key: a thread is inside.
const ENTERED: u64 = 1;
/// In a key: one use of the gate. Linux gives a process no address this high unless it asks.
const USE: u64 = 1 << 48;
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

fn first_key(gate: &'static Gate) -> u64 {
    let address = ptr::from_ref(gate).expose_provenance() as u64;
    assert!(address < USE);
    address
}

/// The next key of each gate that is not in use.
#[cfg(not(mlx5_loom))]
static FREE: std::sync::Mutex<Vec<u64>> = std::sync::Mutex::new(Vec::new());

/// A child of `fork` finds every gate zeroed. So its passes fail, and do not reach for rings that
/// it has not inherited.
#[cfg(not(mlx5_loom))]
fn unused_key() -> Result<u64> {
    const BYTES: usize = 4096;

    let mut free = crate::values::lock(&FREE);
    if free.is_empty() {
        let gates =
            crate::backend::wiped_at_fork(BYTES)?.0.cast::<[Gate; BYTES / size_of::<Gate>()]>();
        // SAFETY: the page is aligned, never unmapped, and zeroed, as an unused gate is.
        free.extend(unsafe { gates.as_ref() }.iter().map(first_key));
    }
    Ok(free.pop().expect("it was just filled"))
}

/// Loom's atomics cannot outlast one run of a test, so each run has gates of its own.
#[cfg(mlx5_loom)]
fn unused_key() -> Result<u64> {
    let gate = Gate { word: AtomicU64::new(0), value: UnsafeCell::new(ptr::null_mut()) };
    Ok(first_key(Box::leak(Box::new(gate))))
}

/// Owns a value behind a gate. Dropping it waits for whoever is inside, and voids every pass.
#[derive(Debug)]
pub(crate) struct Gated<T: Send> {
    pass: Pass<T>,
    gate: &'static Gate,
    value: NonNull<T>,
}

// SAFETY: the value is reached by one thread at a time, as in a mutex.
unsafe impl<T: Send> Send for Gated<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Send> Sync for Gated<T> {}

impl<T: Send> Gated<T> {
    pub(crate) fn new(value: T) -> Result<Self> {
        let key = NonZeroU64::new(unused_key()?).expect("a gate is not at address 0");
        let pass = Pass { key, value: PhantomData };
        let (gate, value) = (pass.gate(), NonNull::from(Box::leak(Box::new(value))));
        // SAFETY: no key fits a gate that is not in use, so nobody is inside.
        gate.value.with_mut(|place| unsafe { *place = value.as_ptr().cast() });
        gate.word.store(key.get(), Release);
        Ok(Self { pass, gate, value })
    }

    #[inline(always)]
    pub(crate) fn pass(&self) -> Pass<T> {
        self.pass
    }

    /// As [`Pass::enter`], for a pass that the caller has compared with its own.
    #[inline(always)]
    pub(crate) fn enter(&self, pass: Pass<T>) -> Option<Inside<T>> {
        pass.enter_at(self.gate)
    }
}

impl<T: Send> Drop for Gated<T> {
    fn drop(&mut self) {
        // Only in a child of `fork` does the owner's own pass fail.
        if let Some(inside) = self.pass.enter() {
            std::mem::forget(inside);
            self.gate.word.store(0, Relaxed);
            // A gate that has run out of keys stays closed.
            #[cfg(not(mlx5_loom))]
            crate::values::lock(&FREE).extend(self.pass.key.get().checked_add(USE));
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
    key: NonZeroU64,
    value: PhantomData<fn(T) -> T>,
}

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
    /// A pass that is equal to none that a gate has given out.
    ///
    /// # Safety
    ///
    /// It has no gate, so it must only be compared.
    #[inline(always)]
    pub(crate) const unsafe fn token() -> Self {
        Self { key: NonZeroU64::MIN, value: PhantomData }
    }

    #[inline(always)]
    fn gate(self) -> &'static Gate {
        // SAFETY: a key holds the address of a gate, and gates are never freed.
        unsafe { &*ptr::with_exposed_provenance((self.key.get() % USE) as usize) }
    }

    /// Enters, or gives `None` if the value is gone. If the thread inside has lost its CPU, this
    /// one gives up its own until that one is out.
    #[inline(always)]
    pub(crate) fn enter(self) -> Option<Inside<T>> {
        self.enter_at(self.gate())
    }

    #[inline(always)]
    fn enter_at(self, gate: &'static Gate) -> Option<Inside<T>> {
        if self.knock(gate).is_err() {
            std::hint::cold_path();
            if !self.wait(gate) {
                return None;
            }
        }
        Some(Inside { pass: self, gate })
    }

    /// As [`Pass::enter`], but without a system call.
    #[inline]
    pub(crate) fn try_enter(self) -> Result<Option<Inside<T>>, Busy> {
        for _ in 0..SPINS {
            match self.knock(self.gate()) {
                Ok(_) => return Ok(Some(Inside { pass: self, gate: self.gate() })),
                Err(word) if word == self.key.get() + ENTERED => spin_loop(),
                Err(_) => return Ok(None),
            }
        }
        Err(Busy)
    }

    #[inline(always)]
    fn knock(self, gate: &Gate) -> Result<u64, u64> {
        gate.word.compare_exchange(self.key.get(), self.key.get() + ENTERED, Acquire, Relaxed)
    }

    /// Says whether it got in.
    #[inline(never)]
    fn wait(self, gate: &Gate) -> bool {
        // At another gate than its own, a key never fits.
        if !ptr::eq(gate, self.gate()) {
            return false;
        }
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
pub(crate) struct Inside<T> {
    pass: Pass<T>,
    gate: &'static Gate,
}

impl<T> Inside<T> {
    #[inline(always)]
    pub(crate) fn get(&mut self) -> &mut T {
        // SAFETY: the key fitted, so the value is the `T` that the pass was made for, and lives
        // until this stay ends. Nobody else is inside.
        self.gate.value.with_mut(|value| unsafe { &mut *(*value).cast() })
    }
}

impl<T> Drop for Inside<T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.gate.word.store(self.pass.key.get(), Release);
    }
}
