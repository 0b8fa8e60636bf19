//! The functions that C calls: the exports of libibverbs, and the entries of its tables.
//!
//! Each does what its manual page says. One that is `unsafe` needs its arguments to be as that page
//! demands. The others look their objects up, and refuse any that they do not know.

#![allow(clippy::missing_safety_doc, reason = "the manual pages are the contracts")]

mod absent;
mod card_memory;
mod device;
mod memory;
mod names;
mod open;
mod poll;
mod post;
mod queues;
mod vendor;

#[allow(unused_imports, reason = "some are named only by the test of their types")]
pub(crate) use self::{
    card_memory::*, device::*, memory::*, names::*, open::*, queues::*, vendor::*,
};
