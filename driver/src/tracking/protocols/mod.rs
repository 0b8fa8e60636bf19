//! Runs each protocol between threads under loom, which tries every order of their steps and every
//! stale value that the memory model allows. `tests/loom/run` builds this.
//!
//! The code under test is the driver's own. The device is played by the poller's thread, and a
//! doorbell is a word that the poster releases and that thread acquires.

#![allow(unsafe_code)]

mod gate;
mod inbox;
mod roster;
mod sends;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::thread;

use crate::ring::AtomicU64;

/// Runs the two on threads of their own, and gives what each gave.
///
/// Loom compares an access only with the last one to its word, so it misses a race with a thread
/// that loads a word before it stores it. A relaxed word, which orders nothing, makes it also try
/// the other thread first.
pub(crate) fn race<A: 'static, B>(
    first: impl FnOnce() -> A + 'static,
    second: impl FnOnce() -> B,
) -> (A, B) {
    let (ours, theirs) = shared(AtomicU64::new(0));
    let first = thread::spawn(move || {
        theirs.store(1, Relaxed);
        first()
    });
    ours.load(Relaxed);
    let second = second();
    (first.join().unwrap(), second)
}

/// Two handles to one value.
fn shared<T>(value: T) -> (Arc<T>, Arc<T>) {
    let value = Arc::new(value);
    (value.clone(), value)
}

fn wait_until(mut holds: impl FnMut() -> bool) {
    while !holds() {
        thread::yield_now();
    }
}
