//! The payload of a request that holds a buffer.

use std::ptr::NonNull;

use super::Request;
use super::payload::{Payload, WritePayload};
use crate::ring::vector::Segment;
use crate::values::LocalSlice;

/// The slice of a buffer that the request's completion is to bring back.
#[derive(Debug, Clone, Copy)]
pub(crate) struct LentSlice(LocalSlice);

impl<O> Request<O, ()> {
    /// The same request with this payload. It is signalled, or the buffer would not come back.
    #[inline(always)]
    pub(crate) fn lending(self, slice: LocalSlice) -> Request<O, LentSlice> {
        let Self { op, cookie, solicited, fence, .. } = self;
        Request { op, payload: LentSlice(slice), cookie, signalled: true, solicited, fence }
    }
}

impl Payload for LentSlice {}

impl WritePayload for LentSlice {
    const IS_SLICES: bool = true;
    const IS_LENT: bool = true;

    #[inline(always)]
    fn nth_slice(&self, index: usize) -> Option<LocalSlice> {
        self.0.nth_slice(index)
    }

    #[inline(always)]
    fn bytes(&self) -> u64 {
        self.0.bytes()
    }

    #[inline(always)]
    fn segments(&self) -> usize {
        self.0.segments()
    }

    #[inline(always)]
    fn write(&self, out: &mut [Segment]) {
        self.0.write(out);
    }

    #[inline(always)]
    fn ordinary_segments(&self) -> usize {
        self.0.ordinary_segments()
    }

    #[inline(always)]
    fn ordinary_bytes(&self) -> Option<u64> {
        self.0.ordinary_bytes()
    }

    #[inline(always)]
    unsafe fn write_ordinary(&self, out: NonNull<Segment>) {
        // SAFETY: this is ordinary, and has room, exactly if its slice is and has.
        unsafe { self.0.write_ordinary(out) };
    }
}
