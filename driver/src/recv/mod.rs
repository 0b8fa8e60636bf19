//! Receive queues: a QP's own, shared ones, and shared ones that own their buffers.

mod builder;
mod inbox;
mod lending;
mod queue;
mod route;
mod shared;
mod topology;
mod tracker;

pub use builder::SrqBuilder;
pub(crate) use builder::placeholder;
pub use inbox::{Inbox, Message};
pub use queue::{RecvBatch, RecvQueue};
pub(crate) use route::RecvRoute;
pub use shared::{Srq, SrqHandle};
pub use topology::{Striding, Topology};
pub(crate) use tracker::Tracker;
