//! Requests and receives as futures, for many tasks on one queue pair and one CQ.
//!
//! A future owns nothing that the device uses. It only holds a ticket, whose cookie its request
//! carries. So dropping or forgetting one is sound, whenever that happens.

mod completions;
mod cq;
mod qp;
mod waiters;

pub use completions::Completions;
pub use cq::AsyncCq;
pub use qp::AsyncQp;

static_assertions::assert_impl_all!((AsyncCq, AsyncQp, Completions): Send, Sync);
