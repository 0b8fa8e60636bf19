//! The send, receive and completion rings, and how a request becomes a WQE.

#![allow(unsafe_code)]

mod copy;
mod cq;
mod recv;
mod request;
mod send;
mod table;
mod view;

pub(crate) use copy::copy;
pub use cq::CqMemory;
pub(crate) use cq::{Counter, CqRing, CqView, Cursor, Ready};
pub(crate) use recv::{RecvLinks, RecvWriter};
pub use recv::{RecvMemory, RecvRing};
pub(crate) use request::{ANY_QP, Segment, put, translation, translation_slots};
pub use request::{Buffers, Inline, InlineList, Masked, Payload, Request, op};
pub(crate) use send::{BLOCK_SEGMENTS, Place};
pub use send::{SendMemory, SendRing};
pub(crate) use table::{Table, TableRef};
pub(crate) use view::{SendView, address_in};
