//! The bytes of a request, and the segments that describe or hold them.

use std::ptr::NonNull;

use mlx5_prm::wqe::SEGMENT_BYTES;
use mlx5_prm::{Bytes, WqeDataSeg, WqeInlineSeg, u10};
use zerocopy::{Immutable, IntoBytes};

use crate::ring::vector::{BLOCK_SEGMENTS, Segment, Vector, copy_short, data_segment};
use crate::values::{LocalSlice, MAX_MESSAGE};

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
///
/// A payload is ordinary if no part of it is empty and it is no longer than a message may be. Its
/// size is then known before it is read, and it is written by inlined code.
pub trait WritePayload: Copy {
    /// Whether it is only slices. A few of those are built in registers, each by
    /// [`WritePayload::nth_slice`]; anything else is written straight into the ring.
    const IS_SLICES: bool;
    /// Whether their number is known only at run time, or is large.
    const MAY_BE_LONG: bool = false;
    /// Whether it is a buffer that the request's completion brings back.
    const IS_LENT: bool = false;

    /// Saturates.
    fn bytes(&self) -> u64;
    fn segments(&self) -> usize;
    /// Fills exactly [`WritePayload::segments`] segments. No length may be 2 GiB or more.
    fn write(&self, out: &mut [Segment]);

    /// Its segments, should it be ordinary.
    fn ordinary_segments(&self) -> usize;
    /// Its bytes, if it is ordinary. Only for one whose `ordinary_segments` fit in a WQE.
    fn ordinary_bytes(&self) -> Option<u64>;
    /// # Safety
    ///
    /// It must be ordinary, and `out` must be aligned and have room for its segments.
    unsafe fn write_ordinary(&self, out: NonNull<Segment>);

    /// The slice at an index below [`WritePayload::ordinary_segments`], if it is only slices.
    #[inline(always)]
    fn nth_slice(&self, _index: usize) -> Option<LocalSlice> {
        None
    }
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
    const IS_SLICES: bool = true;

    #[inline(always)]
    fn nth_slice(&self, index: usize) -> Option<LocalSlice> {
        (index == 0).then_some(*self)
    }

    #[inline(always)]
    fn bytes(&self) -> u64 {
        self.len
    }

    #[inline(always)]
    fn segments(&self) -> usize {
        usize::from(!self.is_empty())
    }

    #[inline(always)]
    fn write(&self, out: &mut [Segment]) {
        if !self.is_empty() {
            put(out, pointer(self));
        }
    }

    #[inline(always)]
    fn ordinary_segments(&self) -> usize {
        1
    }

    #[inline(always)]
    fn ordinary_bytes(&self) -> Option<u64> {
        (1..=MAX_MESSAGE).contains(&self.len()).then_some(self.len)
    }

    #[inline(always)]
    unsafe fn write_ordinary(&self, out: NonNull<Segment>) {
        // SAFETY: `out` has room for the segments.
        unsafe { out.write(pointer(self).to_array()) };
    }
}

impl Payload for &[LocalSlice] {}
impl Buffers for &[LocalSlice] {}

impl WritePayload for &[LocalSlice] {
    const IS_SLICES: bool = true;
    const MAY_BE_LONG: bool = true;

    #[inline(always)]
    fn nth_slice(&self, index: usize) -> Option<LocalSlice> {
        self.get(index).copied()
    }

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

    #[inline(always)]
    fn ordinary_segments(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn ordinary_bytes(&self) -> Option<u64> {
        let mut sum = 0;
        for slice in *self {
            sum += slice.ordinary_bytes()?;
        }
        (sum <= MAX_MESSAGE).then_some(sum)
    }

    #[inline(always)]
    unsafe fn write_ordinary(&self, out: NonNull<Segment>) {
        let mut out = out.cast::<Vector>();
        for slice in *self {
            // SAFETY: `out` is aligned and has room. Volatile, so that BlueFlame's load finds one store.
            unsafe {
                out.write_volatile(data_segment(slice.address, slice.len as u32, slice.key));
                out = out.add(1);
            }
        }
    }
}

impl<const N: usize> Payload for &[LocalSlice; N] {}
impl<const N: usize> Buffers for &[LocalSlice; N] {}

impl<const N: usize> WritePayload for &[LocalSlice; N] {
    const IS_SLICES: bool = true;
    const MAY_BE_LONG: bool = N > BLOCK_SEGMENTS;

    #[inline(always)]
    fn nth_slice(&self, index: usize) -> Option<LocalSlice> {
        self.get(index).copied()
    }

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

    #[inline(always)]
    fn ordinary_segments(&self) -> usize {
        N
    }

    #[inline(always)]
    fn ordinary_bytes(&self) -> Option<u64> {
        self.as_slice().ordinary_bytes()
    }

    #[inline(always)]
    unsafe fn write_ordinary(&self, out: NonNull<Segment>) {
        for (at, slice) in self.iter().enumerate() {
            // SAFETY: `out` has room for the segments.
            unsafe { slice.write_ordinary(out.add(at)) };
        }
    }
}

impl Payload for () {}
impl Buffers for () {}

impl WritePayload for () {
    const IS_SLICES: bool = true;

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

    #[inline(always)]
    fn ordinary_segments(&self) -> usize {
        0
    }

    #[inline(always)]
    fn ordinary_bytes(&self) -> Option<u64> {
        Some(0)
    }

    #[inline(always)]
    unsafe fn write_ordinary(&self, _: NonNull<Segment>) {}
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

    /// The same for a length that is not 0, and is that of a slice.
    #[inline(always)]
    fn ordinary_segments_for(len: usize) -> usize {
        (len + WqeInlineSeg::BYTES - 1) / SEGMENT_BYTES + 1
    }

    /// The header for `len` bytes. They fit in a WQE, whose bytes the field can count.
    #[inline(always)]
    fn header(len: u64) -> WqeInlineSeg {
        let count = Bytes::new(u10::extract_u64(len, 0));
        WqeInlineSeg::new().with_is_inline(true).with_byte_count(count)
    }

    /// Writes the header for `len` bytes, and returns the room for them.
    #[inline(always)]
    fn start(out: &mut [Segment], len: u64) -> &mut [u8] {
        let (start, rest) = out.as_flattened_mut().split_at_mut(WqeInlineSeg::BYTES);
        start.copy_from_slice(Self::header(len).as_bytes());
        rest
    }

    /// As [`Inline::start`].
    ///
    /// # Safety
    ///
    /// `out` must have room for a segment.
    #[inline(always)]
    unsafe fn start_at(out: NonNull<Segment>, len: u64) -> *mut u8 {
        // SAFETY: the header is shorter than a segment.
        unsafe {
            out.cast().write(Self::header(len));
            out.cast::<u8>().add(WqeInlineSeg::BYTES).as_ptr()
        }
    }
}

impl Payload for Inline<'_> {}

impl WritePayload for Inline<'_> {
    const IS_SLICES: bool = false;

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

    #[inline(always)]
    fn ordinary_segments(&self) -> usize {
        Self::ordinary_segments_for(self.0.len())
    }

    #[inline(always)]
    fn ordinary_bytes(&self) -> Option<u64> {
        (!self.0.is_empty()).then_some(self.bytes())
    }

    #[inline(always)]
    unsafe fn write_ordinary(&self, out: NonNull<Segment>) {
        // SAFETY: `out` has room for the segments.
        unsafe { copy_short(self.0, Self::start_at(out, self.bytes())) };
    }
}

impl Payload for InlineList<'_> {}

impl WritePayload for InlineList<'_> {
    const IS_SLICES: bool = false;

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

    #[inline(always)]
    fn ordinary_segments(&self) -> usize {
        Inline::ordinary_segments_for(self.bytes().min(MAX_MESSAGE) as usize)
    }

    #[inline(always)]
    fn ordinary_bytes(&self) -> Option<u64> {
        Some(self.bytes()).filter(|&bytes| bytes > 0)
    }

    #[inline(always)]
    unsafe fn write_ordinary(&self, out: NonNull<Segment>) {
        // SAFETY: `out` has room for the segments.
        unsafe {
            self.0.iter().fold(Inline::start_at(out, self.bytes()), |to, piece| {
                copy_short(piece, to);
                to.add(piece.len())
            });
        }
    }
}

impl<B: Buffers> Payload for (Inline<'_>, B) {}

impl<B: Buffers> WritePayload for (Inline<'_>, B) {
    const IS_SLICES: bool = false;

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

    #[inline(always)]
    fn ordinary_segments(&self) -> usize {
        self.0.ordinary_segments() + self.1.ordinary_segments()
    }

    #[inline(always)]
    fn ordinary_bytes(&self) -> Option<u64> {
        Some(self.0.ordinary_bytes()? + self.1.ordinary_bytes()?).filter(|&sum| sum <= MAX_MESSAGE)
    }

    #[inline(always)]
    unsafe fn write_ordinary(&self, out: NonNull<Segment>) {
        // SAFETY: `out` has room for the segments.
        unsafe {
            self.0.write_ordinary(out);
            self.1.write_ordinary(out.add(self.0.ordinary_segments()));
        }
    }
}
