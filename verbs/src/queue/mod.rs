//! Queues, and the data path through them.
//!
//! The driver's raw rings write and read the entries. What is added here is what verbs asks for:
//! locks, a count of the room, and the way from a CQE back to its `wr_id`.

pub(crate) mod cq;
mod lock;
pub(crate) mod qp;
pub(crate) mod receive;
mod route;
pub(crate) mod send;
pub(crate) mod srq;
pub(crate) mod xrc;
