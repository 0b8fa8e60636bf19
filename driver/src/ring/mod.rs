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
#[cfg(mlx5_loom)]
pub(crate) use cq::widened;
pub use cq::{CqMemory, CqRing};
pub(crate) use cq::{CqView, Cursor, EntryCopy, Extent, Lead, scaled_counter};
pub(crate) use gate::{Busy, Gated, Pass};
pub(crate) use recv::{Link, RecvWriter};
pub use recv::{RecvMemory, RecvRing};
pub(crate) use request::{ANY_QP, Grant, LentSlice, translation, translation_slots};
pub use request::{Buffers, Inline, InlineList, Masked, Payload, Request, Rows, op};
pub(crate) use send::{Draft, Place, Ring};
pub use send::{SendMemory, SendRing};
pub(crate) use sync::{
    AtomicU32, AtomicU64, LINE, Line, UnsafeCell, acquire, afar, anything, fence, opaque, own,
    prefetch, settled, yield_now,
};
pub(crate) use table::{Scaled, Table, TableRef};
pub(crate) use vector::{BLOCK_SEGMENTS, Segment};
pub(crate) use view::{SendView, address_in};
