//! The safe handles: regions, completion queues, receive queues and queue pairs.

pub(crate) mod cq;
pub(crate) mod memory;
pub(crate) mod qp;
pub(crate) mod recv;
