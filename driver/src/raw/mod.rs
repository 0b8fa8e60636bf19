//! The layer beneath the safe API: rings over any memory, with any keys and indices.
//!
//! The safe queues write their WQEs with these same rings. Nothing here checks for room, or that
//! a key or address is valid. The `*Memory` types also say where a safe queue's ring, doorbell
//! record and register are, for a queue that something else, such as a GPU, is to drive.
//!
//! ```
//! use std::ptr::NonNull;
//! use mlx5::raw::{self, SendMemory, SendRing};
//! use mlx5::{RemoteSlice, Request};
//!
//! #[repr(align(64))]
//! struct Page([u8; 4096]);
//! let [mut ring, mut record, mut register] = [0; 3].map(|_| Page([0; 4096]));
//! let at = |page: &mut Page| NonNull::from(&mut page.0).cast();
//!
//! let memory = SendMemory::new(0x1234, at(&mut ring), 64, at(&mut record), at(&mut register));
//! // SAFETY: the three pages outlive the ring, which has room, and no device reads them.
//! unsafe {
//!     let local = raw::local_slice(0x7000, 512, 0x11);
//!     SendRing::new(memory).post(None, Request::write(local, RemoteSlice::new(0x9000, 512, 0x22)));
//! }
//! let wqe = mlx5::prm::WqeCtrlSeg::from_array(ring.0[..16].try_into().unwrap());
//! assert_eq!(wqe.opcode(), mlx5::prm::WqeOpcode::RDMA_WRITE);
//! ```

#![allow(unsafe_code)]

mod command;
mod key;
mod queue;
mod routed;

pub use command::{
    AsObject, Object, Uar, Umem, completion_eqn, execute, execute_bytes, modify, query,
};
pub use key::{Key, window};
pub use queue::{Doorbell, cq_ring, node_guid, path_to, qp_context, report_establishment};
pub use routed::{on_stream, to_xrc_srq};

use crate::ring::Grant;
use crate::ring::op::{Bind, DmaCopy, Invalidate, Map, MapRows};
pub use crate::ring::{CqMemory, CqRing, RecvMemory, RecvRing, SendMemory, SendRing};
use crate::ring::{Request, Rows};
pub use crate::values::Path;
use crate::values::{Access, LocalSlice, RemoteSlice};

/// Names local memory by any key and address.
///
/// # Safety
///
/// Every request that is given the slice must be one whose access, whenever the device makes it,
/// races with no Rust reference and reaches no freed memory.
#[inline(always)]
pub unsafe fn local_slice(address: u64, len: u64, key: u32) -> LocalSlice {
    LocalSlice { address, len, key }
}

/// The request that invalidates any local key.
///
/// # Safety
///
/// Nothing may rely on the key staying valid, nor on its not being free for another mapping.
pub unsafe fn invalidate(key: u32) -> Request<Invalidate, ()> {
    Request::new(Invalidate { key, lease: None }, ())
}

/// The request that binds the type 2 window whose key is now `key` to `memory`, so that the peer
/// reaches it as `window`.
///
/// # Safety
///
/// As for [`invalidate`]; and `memory` must be 1 byte to 2 GiB long, as long as `window`.
pub unsafe fn bind(
    key: u32,
    window: RemoteSlice,
    memory: LocalSlice,
    access: Access,
) -> Request<Bind, ()> {
    let window = LocalSlice { address: window.address, len: window.len, key: window.key };
    let grant = Grant { access, names_atomic: true };
    Request::new(Bind { old_key: key, window, memory, grant, lease: None }, ())
}

/// The request that makes the key of `whole` stand for `parts`, on every QP of its domain and
/// whatever it stood for before. With one part, this binds a type 1 window.
///
/// # Safety
///
/// As for [`invalidate`]; and each part must be 1 byte to 2 GiB long, and all as long as `whole`.
pub unsafe fn map(whole: LocalSlice, parts: &[LocalSlice], access: Access) -> Request<Map<'_>, ()> {
    let grant = Grant { access, names_atomic: true };
    Request::new(Map { whole, parts, grant, lease: None }, ())
}

/// The request that makes any indirect key, from its present start on, stand for `count` rows of `parts`.
///
/// # Safety
///
/// As for [`invalidate`]; and the rows must lie within their slices.
pub unsafe fn map_rows(
    key: u32,
    parts: &[Rows],
    count: u32,
    access: Access,
) -> Request<MapRows<'_>, ()> {
    let whole = LocalSlice { address: 0, len: Rows::round(parts) * u64::from(count), key };
    let grant = Grant { access, names_atomic: true };
    Request::new(MapRows { whole, parts, count, grant, lease: None }, ())
}

/// The request that copies `from` to the start of `to`, and lets the engine write `opaque`.
///
/// # Safety
///
/// `from` must be 1 byte to less than 2 GiB long, and `to` no shorter. `opaque` must have 64 bytes.
pub unsafe fn copy(from: LocalSlice, to: LocalSlice, opaque: LocalSlice) -> Request<DmaCopy, ()> {
    Request::new(DmaCopy { opaque, from, to }, ())
}
