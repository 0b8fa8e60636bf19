//! Receive queues: a QP's own, shared ones, and shared ones that own their buffers.

mod builder;
mod inbox;
mod queue;
mod shared;
mod xrc;

pub use builder::SrqBuilder;
pub(crate) use builder::{placeholder, xrc_placeholder};
pub use inbox::Inbox;
pub use queue::{RecvBatch, RecvQueue};
pub use shared::{Srq, SrqHandle};
pub use xrc::XrcDomain;
