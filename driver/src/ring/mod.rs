//! The send, receive and completion rings, and how a request becomes a WQE.

#![allow(unsafe_code)]

mod copy;
mod cq;
mod gate;
mod recv;
mod request;
mod send;
mod sync;
mod table;
mod vector;
mod view;

pub(crate) use copy::copy;
pub(crate) use cq::{Consumed, CqView, Cursor, Glance, scaled_counter};
pub use cq::{CqMemory, CqRing};
pub(crate) use gate::{Busy, Gated, Pass};
pub(crate) use recv::RecvWriter;
pub use recv::{RecvMemory, RecvRing};
pub(crate) use request::{ANY_QP, Grant, translation, translation_slots};
pub use request::{Buffers, Inline, InlineList, Masked, Payload, Request, op};
pub(crate) use send::{Place, Ring};
pub use send::{SendMemory, SendRing};
pub(crate) use sync::{
    AtomicU16, AtomicU32, AtomicU64, Line, UnsafeCell, fence, opaque, prefetch, yield_now,
};
pub(crate) use table::{Scaled, Table, TableRef};
pub(crate) use vector::{BLOCK_SEGMENTS, Segment};
pub(crate) use view::{SendView, address_in};
