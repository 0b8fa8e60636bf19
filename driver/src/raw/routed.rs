//! Requests for the rings of XRC senders, and of DC initiators that have streams.

use mlx5_prm::u24;

use crate::ring::Request;
use crate::ring::op::{OnStream, ToXrcSrq};

/// Adds the segment that names the peer's XRC SRQ. Post it with no address vector.
///
/// # Safety
///
/// It must go to an XRC queue pair, as any other would misread the rest of the WQE. It must not
/// change a key: such a request has no such segment.
#[inline(always)]
pub unsafe fn to_xrc_srq<O, P>(request: Request<O, P>, srq: u24) -> Request<ToXrcSrq<O>, P> {
    request.wrapped(|op| ToXrcSrq { op, srq })
}

/// Puts a request on one of a DC initiator's streams.
///
/// # Safety
///
/// It must go to a DC initiator's ring, and must not change a key.
#[inline(always)]
pub unsafe fn on_stream<O, P>(request: Request<O, P>, stream: u16) -> Request<OnStream<O>, P> {
    request.wrapped(|op| OnStream { op, stream })
}
