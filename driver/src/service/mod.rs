//! What is built on the queues: failover, lanes and waiting.

mod lanes;
pub mod replay;
mod wait;

pub use lanes::{Lane, QpLane, put_notify};
