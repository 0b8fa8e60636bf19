//! The exports of librdmacm. A call gives 0, or else -1 and sets `errno`.
//!
//! Those that can wait for an event are `C-unwind`, as a program may cancel a thread there.

// From the bottom: each module imports only from those before it.
mod events;

mod ids;

mod queues;

mod ports;

mod connections;

mod multicast;

mod addrinfo;

mod endpoints;

mod absent;

use std::ffi::c_int;

#[cfg(test)]
pub(crate) use self::{
    addrinfo::*, connections::*, endpoints::*, events::*, ids::*, multicast::*, ports::*, queues::*,
};
use crate::boundary::{Failure, Result, guarded};

/// Gives C the outcome of a call that may have waited, and so has guarded its own steps.
fn status(outcome: Result) -> c_int {
    outcome.map_err(Failure::raise).map_or(-1, |()| 0)
}

/// Runs a call that does not wait.
fn call(work: impl FnOnce() -> Result) -> c_int {
    status(guarded(work))
}
