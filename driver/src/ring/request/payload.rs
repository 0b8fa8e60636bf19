//! The bytes of a request, and the segments that describe or hold them.

use mlx5_prm::wqe::SEGMENT_BYTES;
use mlx5_prm::{Bytes, WqeDataSeg, WqeInlineSeg, u10};
use zerocopy::{Immutable, IntoBytes};

use crate::values::LocalSlice;

/// The unit in which a WQE is measured.
pub(crate) type Segment = [u8; SEGMENT_BYTES];

/// Stores `value` in the segments at the start of `out`, and returns those after it.
#[inline(always)]
pub(crate) fn put<T: IntoBytes + Immutable>(out: &mut [Segment], value: T) -> &mut [Segment] {
    let (here, rest) = out.split_at_mut(size_of::<T>() / SEGMENT_BYTES);
    here.as_flattened_mut().copy_from_slice(value.as_bytes());
    rest
}

/// Where a request's bytes come from: any [`Buffers`], [`Inline`] or [`InlineList`] bytes, or
/// inline bytes followed by buffers as a pair, `(Inline(header), body)`.
pub trait Payload: WritePayload {}

/// Registered memory: one [`LocalSlice`], a slice or array of them, or `()` for none.
pub trait Buffers: Payload {}

/// How a [`Payload`] goes into a WQE. Not nameable outside the crate.
pub trait WritePayload: Copy {
    /// Saturates.
    fn bytes(&self) -> u64;
    fn segments(&self) -> usize;
    /// Whether it may take the fast path. For one slice, a single test rules out two rare cases.
    #[inline(always)]
    fn is_ordinary(&self) -> bool {
        true
    }
    /// Fills exactly [`WritePayload::segments`] segments. No length may be 2 GiB or more.
    fn write(&self, out: &mut [Segment]);
}

#[inline(always)]
fn pointer(slice: &LocalSlice) -> WqeDataSeg {
    WqeDataSeg::new()
        .with_byte_count(Bytes::new(slice.len as u32))
        .with_lkey(slice.key)
        .with_addr(slice.address)
}

impl Payload for LocalSlice {}
impl Buffers for LocalSlice {}

/// An empty slice gets no segment, as the device reads a length of 0 as 2 GiB.
impl WritePayload for LocalSlice {
    #[inline(always)]
    fn bytes(&self) -> u64 {
        self.len
    }

    #[inline(always)]
    fn segments(&self) -> usize {
        usize::from(!self.is_empty())
    }

    #[inline(always)]
    fn is_ordinary(&self) -> bool {
        (1..=crate::values::MAX_MESSAGE).contains(&self.len())
    }

    #[inline(always)]
    fn write(&self, out: &mut [Segment]) {
        if !self.is_empty() {
            put(out, pointer(self));
        }
    }
}

impl Payload for &[LocalSlice] {}
impl Buffers for &[LocalSlice] {}

impl WritePayload for &[LocalSlice] {
    #[inline(always)]
    fn bytes(&self) -> u64 {
        self.iter().fold(0, |sum, slice| sum.saturating_add(slice.len))
    }

    #[inline(always)]
    fn segments(&self) -> usize {
        self.iter().filter(|slice| !slice.is_empty()).count()
    }

    #[inline(always)]
    fn write(&self, out: &mut [Segment]) {
        for (segment, slice) in out.iter_mut().zip(self.iter().filter(|slice| !slice.is_empty())) {
            *segment = pointer(slice).to_array();
        }
    }
}

impl<const N: usize> Payload for &[LocalSlice; N] {}
impl<const N: usize> Buffers for &[LocalSlice; N] {}

impl<const N: usize> WritePayload for &[LocalSlice; N] {
    #[inline(always)]
    fn bytes(&self) -> u64 {
        self.as_slice().bytes()
    }

    #[inline(always)]
    fn segments(&self) -> usize {
        self.as_slice().segments()
    }

    #[inline(always)]
    fn write(&self, out: &mut [Segment]) {
        WritePayload::write(&self.as_slice(), out);
    }
}

impl Payload for () {}
impl Buffers for () {}

impl WritePayload for () {
    #[inline(always)]
    fn bytes(&self) -> u64 {
        0
    }

    #[inline(always)]
    fn segments(&self) -> usize {
        0
    }

    #[inline(always)]
    fn write(&self, _: &mut [Segment]) {}
}

/// Bytes that are copied into the request as it is posted. They need no registration, and the
/// device need not fetch them. [`QpBuilder::max_inline`](crate::QpBuilder::max_inline) makes room.
#[derive(Debug, Clone, Copy)]
pub struct Inline<'a>(pub &'a [u8]);

/// As [`Inline`], gathered from several pieces.
#[derive(Debug, Clone, Copy)]
pub struct InlineList<'a>(pub &'a [&'a [u8]]);

impl Inline<'_> {
    /// The segments that `len` inline bytes take.
    #[inline(always)]
    pub(crate) const fn segments_for(len: usize) -> usize {
        if len == 0 { 0 } else { len.saturating_add(WqeInlineSeg::BYTES).div_ceil(SEGMENT_BYTES) }
    }

    /// Writes the header for `len` bytes, and returns the room for them.
    #[inline(always)]
    fn start(out: &mut [Segment], len: u64) -> &mut [u8] {
        // `out` is at most the largest WQE, whose bytes the field can count.
        let count = Bytes::new(u10::extract_u64(len, 0));
        let header = WqeInlineSeg::new().with_is_inline(true).with_byte_count(count);
        let (start, rest) = out.as_flattened_mut().split_at_mut(WqeInlineSeg::BYTES);
        start.copy_from_slice(header.as_bytes());
        rest
    }
}

impl Payload for Inline<'_> {}

impl WritePayload for Inline<'_> {
    #[inline(always)]
    fn bytes(&self) -> u64 {
        self.0.len() as u64
    }

    #[inline(always)]
    fn segments(&self) -> usize {
        Self::segments_for(self.0.len())
    }

    #[inline(always)]
    fn write(&self, out: &mut [Segment]) {
        if !self.0.is_empty() {
            Self::start(out, self.bytes())[..self.0.len()].copy_from_slice(self.0);
        }
    }
}

impl Payload for InlineList<'_> {}

impl WritePayload for InlineList<'_> {
    #[inline(always)]
    fn bytes(&self) -> u64 {
        self.0.iter().fold(0, |sum, piece| sum.saturating_add(piece.len() as u64))
    }

    #[inline(always)]
    fn segments(&self) -> usize {
        Inline::segments_for(self.bytes() as usize)
    }

    #[inline(always)]
    fn write(&self, out: &mut [Segment]) {
        if self.bytes() > 0 {
            self.0.iter().fold(Inline::start(out, self.bytes()), |room, piece| {
                let (here, rest) = room.split_at_mut(piece.len());
                here.copy_from_slice(piece);
                rest
            });
        }
    }
}

impl<B: Buffers> Payload for (Inline<'_>, B) {}

impl<B: Buffers> WritePayload for (Inline<'_>, B) {
    #[inline(always)]
    fn bytes(&self) -> u64 {
        self.0.bytes().saturating_add(self.1.bytes())
    }

    #[inline(always)]
    fn segments(&self) -> usize {
        self.0.segments() + self.1.segments()
    }

    #[inline(always)]
    fn write(&self, out: &mut [Segment]) {
        let (header, body) = out.split_at_mut(self.0.segments());
        self.0.write(header);
        self.1.write(body);
    }
}
