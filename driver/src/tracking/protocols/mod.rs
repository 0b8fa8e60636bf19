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

use loom::thread;

/// Runs the two on threads of their own, and gives what each gave.
fn race<A: 'static, B>(first: impl FnOnce() -> A + 'static, second: impl FnOnce() -> B) -> (A, B) {
    let first = thread::spawn(first);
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
