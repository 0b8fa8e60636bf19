//! What is built on the queues: connection management, failover, lanes and waiting.

pub mod cm;
mod lanes;
pub mod replay;
mod wait;

pub use lanes::{Lane, QpLane, put_notify};
