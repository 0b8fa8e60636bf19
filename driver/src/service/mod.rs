//! What is built on the queues: connection management, failover, lanes and waiting.

pub mod cm;
#[cfg(feature = "tokio")]
mod futures;
mod lanes;
pub mod replay;
mod wait;

#[cfg(feature = "tokio")]
pub use futures::{AsyncCq, AsyncQp, Completions};
pub use lanes::{Lane, QpLane, put_notify};
