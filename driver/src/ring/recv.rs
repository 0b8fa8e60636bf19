//! Receive rings: a QP's own, and a shared one whose WQEs are linked.

use std::ptr::NonNull;
use std::slice;

use mlx5_prm::wqe::{SEGMENT_BYTES, TERMINATOR_LKEY};
use mlx5_prm::{DoorbellCounter, WqeDataSeg, WqeSrqNextSeg};
use zerocopy::transmute;

use crate::backend::barrier;
use crate::ring::{Buffers, Segment};

/// Ends a WQE that has fewer buffers than it could hold.
const END_OF_LIST: WqeDataSeg = WqeDataSeg::new().with_lkey(TERMINATOR_LKEY);

/// Where a receive queue is.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct RecvMemory {
    /// The ring, aligned to 16 bytes.
    pub ring: NonNull<u8>,
    /// How many WQEs it holds; a power of two.
    pub wqes: u32,
    /// The bytes of each; a power of two, at least 16, or 32 for a shared queue.
    pub stride: usize,
    /// The receive counter of the doorbell record, aligned to 4 bytes.
    pub record: NonNull<u8>,
}

impl RecvMemory {
    /// Gathers the fields.
    pub fn new(ring: NonNull<u8>, wqes: u32, stride: usize, record: NonNull<u8>) -> Self {
        Self { ring, wqes, stride, record }
    }
}

/// A shared WQE's index, in the form that the WQE before it holds.
#[derive(Debug, Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Link(u16);

impl Link {
    #[inline(always)]
    pub(crate) fn to(wqe: usize) -> Self {
        Self((wqe as u16).to_be())
    }
}

/// Fills the WQEs of a receive ring, in an order that its user keeps.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RecvWriter {
    memory: RecvMemory,
    /// The first WQE's first data segment.
    segments: NonNull<Segment>,
    /// The data segments of one WQE.
    capacity: usize,
}

// SAFETY: the ring's memory is written only by whoever holds its queue mutably.
unsafe impl Send for RecvWriter {}
// SAFETY: no method of `&self` touches shared memory.
unsafe impl Sync for RecvWriter {}

impl RecvWriter {
    #[inline(always)]
    pub(crate) fn memory(&self) -> RecvMemory {
        self.memory
    }

    #[inline(always)]
    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    /// # Safety
    ///
    /// As for [`RecvRing::push`]; `offset` must be that of a WQE in the ring.
    #[inline(always)]
    pub(crate) unsafe fn write(&mut self, offset: usize, buffers: impl Buffers) {
        let count = buffers.segments();
        // SAFETY: the WQE is ours, and holds `capacity` segments after its header.
        unsafe {
            let segments = self.segments.byte_add(offset);
            if count < self.capacity {
                segments.add(count).write(END_OF_LIST.to_array());
            }
            buffers.write(slice::from_raw_parts_mut(segments.as_ptr(), count));
        }
    }

    /// In a shared ring, makes the WQE that `next` names follow the one at `offset`.
    ///
    /// # Safety
    ///
    /// `offset` must be that of a WQE of a shared ring that is not posted.
    #[inline(always)]
    pub(crate) unsafe fn link(&mut self, offset: usize, next: Link) {
        const BEFORE: usize = WqeSrqNextSeg::BYTES - WqeSrqNextSeg::NEXT_WQE_INDEX.byte_offset();
        // SAFETY: a shared WQE's header lies just before its segments, and the field is aligned.
        unsafe { self.segments.byte_add(offset).byte_sub(BEFORE).cast().write(next) };
    }

    /// Points the first segment of the WQE at `offset` to another buffer of the same key and length.
    ///
    /// # Safety
    ///
    /// As for [`RecvWriter::write`].
    #[inline(always)]
    pub(crate) unsafe fn set_address(&mut self, offset: usize, address: u64) {
        // SAFETY: the WQE is not the device's, and its segments are aligned.
        unsafe {
            let field = self.segments.byte_add(offset + WqeDataSeg::ADDR.byte_offset());
            field.cast().write(address.to_be());
        }
    }

    /// Tells the device how many WQEs have been posted in all.
    #[inline(always)]
    pub(crate) fn publish(&mut self, posted: u16) {
        barrier::to_device();
        // SAFETY: the record is mapped and aligned, and the counter lies within it.
        unsafe {
            let counter = self.memory.record.add(DoorbellCounter::COUNTER.byte_offset());
            counter.cast::<u16>().write_volatile(posted.to_be());
        }
    }
}

/// Writes WQEs into a QP's receive ring or, if `SHARED`, into a shared receive queue, where each
/// WQE names the one to fill after it.
#[derive(Debug)]
pub struct RecvRing<const SHARED: bool> {
    writer: RecvWriter,
    posted: u16,
    /// For a shared queue: the WQE to fill next. It is within the ring.
    next: u16,
    /// For a shared queue: the end of the list of free WQEs, which is never posted.
    last: u16,
}

impl<const SHARED: bool> RecvRing<SHARED> {
    const HEADER_SEGMENTS: usize = if SHARED { WqeSrqNextSeg::BYTES / SEGMENT_BYTES } else { 0 };

    /// The bytes of a WQE that holds `buffers` buffers.
    #[inline(always)]
    pub fn stride_for(buffers: usize) -> usize {
        ((Self::HEADER_SEGMENTS + buffers.max(1)) * SEGMENT_BYTES).next_power_of_two()
    }

    /// Starts at index 0. If `SHARED`, links each WQE to the next.
    ///
    /// # Safety
    ///
    /// The ring and the record must be as [`RecvMemory`] describes, and stay mapped while the value
    /// lives. Nothing else may write them meanwhile, except the links of WQEs that are not posted.
    ///
    /// # Panics
    ///
    /// If `wqes` or `stride` is out of range.
    pub unsafe fn new(memory: RecvMemory) -> Self {
        assert!(memory.wqes.is_power_of_two() && memory.wqes <= 1 << 16, "not a ring's size");
        assert!(memory.stride.is_power_of_two() && memory.stride >= Self::stride_for(1));
        // SAFETY: within the first WQE.
        let segments = unsafe { memory.ring.cast::<Segment>().add(Self::HEADER_SEGMENTS) };
        let capacity = memory.stride / SEGMENT_BYTES - Self::HEADER_SEGMENTS;
        let writer = RecvWriter { memory, segments, capacity };
        let ring = Self { writer, posted: 0, next: 0, last: (memory.wqes - 1) as u16 };
        for slot in (0..memory.wqes).filter(|_| SHARED) {
            let link = WqeSrqNextSeg::new().with_next_wqe_index(((slot + 1) % memory.wqes) as u16);
            // SAFETY: the WQE is in the ring, and not posted.
            unsafe { memory.ring.add(slot as usize * memory.stride).cast().write(link) };
        }
        // SAFETY: the record is mapped and aligned.
        unsafe { memory.record.cast::<u32>().write_volatile(transmute!(DoorbellCounter::new())) };
        ring
    }

    /// Where it is.
    pub fn memory(&self) -> RecvMemory {
        self.writer.memory
    }

    /// How many buffers one WQE holds.
    #[inline(always)]
    pub fn capacity(&self) -> usize {
        self.writer.capacity
    }

    /// Sets the count of WQEs posted so far, in the doorbell record too, and for a shared queue
    /// the WQE to fill next.
    pub fn seek(&mut self, posted: u16, next: u16) {
        (self.posted, self.next) = (posted, next & (self.writer.memory.wqes - 1) as u16);
        self.publish();
    }

    /// The place in the ring that [`RecvRing::push`] fills next.
    #[inline(always)]
    pub fn next_place(&self) -> u32 {
        if SHARED {
            self.next.into()
        } else {
            u32::from(self.posted) & (self.writer.memory.wqes - 1)
        }
    }

    /// Writes a WQE, for a later [`RecvRing::publish`], and returns its place in the ring.
    ///
    /// # Safety
    ///
    /// The device must be done with that WQE, and the buffers must be at most
    /// [`RecvRing::capacity`], each under 2 GiB.
    #[inline]
    pub unsafe fn push(&mut self, buffers: impl Buffers) -> u32 {
        let RecvMemory { ring, wqes, stride, .. } = self.writer.memory;
        let slot = self.next_place();
        let offset = slot as usize * stride;
        if SHARED {
            // SAFETY: the WQE is in the ring. Its link is final, as it is not the last free one.
            let link = unsafe { ring.add(offset).cast::<WqeSrqNextSeg>().read() };
            self.next = link.next_wqe_index() & (wqes - 1) as u16;
        }
        // SAFETY: the offset is that of a WQE, which the caller knows the device is done with.
        unsafe { self.writer.write(offset, buffers) };
        self.posted = self.posted.wrapping_add(1);
        slot
    }

    /// Makes the WQEs pushed so far the device's.
    #[inline]
    pub fn publish(&mut self) {
        self.writer.publish(self.posted);
    }

    pub(crate) fn into_writer(self) -> RecvWriter {
        self.writer
    }
}

impl RecvRing<true> {
    /// Whether no WQE is free, going by those that were pushed and [released](RecvRing::release).
    /// One WQE always stays behind, as the end of the list.
    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.next == self.last
    }

    /// Puts the WQE at `place` at the end of the list of free ones.
    ///
    /// # Safety
    ///
    /// It must have been pushed, and have completed since.
    #[inline(always)]
    pub unsafe fn release(&mut self, place: u16) {
        let offset = usize::from(self.last) * self.writer.memory.stride;
        // SAFETY: the end of the list is a WQE of the ring, and is not posted.
        unsafe { self.writer.link(offset, Link::to(place.into())) };
        self.last = place;
    }
}
