//! Receive rings: a QP's own, and a shared one whose WQEs are linked.

use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;

use mlx5_prm::wqe::{SEGMENT_BYTES, TERMINATOR_LKEY};
use mlx5_prm::{DoorbellCounter, WqeDataSeg, WqeSrqNextSeg};
use zerocopy::transmute;

use super::barrier;
use crate::Buffers;
use crate::dma::DmaBuffer;
use crate::request::Segment;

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

/// A receive ring's position. A batch works on a copy, which stays in registers.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct RecvCursor {
    pub(crate) posted: u64,
    /// For a shared queue: the WQE to fill next. Below the ring's size.
    next: u32,
}

/// Writes WQEs into a QP's receive ring or, if `SHARED`, into a shared receive queue, where each
/// WQE names the one to fill after it.
#[derive(Debug)]
pub struct RecvRing<const SHARED: bool> {
    ring: NonNull<u8>,
    mask: u32,
    stride: usize,
    /// The data segments of one WQE.
    capacity: usize,
    record: NonNull<u32>,
    cursor: RecvCursor,
}

// SAFETY: the ring's memory is written only by whoever holds `&mut self`.
unsafe impl<const SHARED: bool> Send for RecvRing<SHARED> {}
// SAFETY: no safe method of `&self` touches shared memory.
unsafe impl<const SHARED: bool> Sync for RecvRing<SHARED> {}

impl<const SHARED: bool> RecvRing<SHARED> {
    const HEADER_SEGMENTS: usize = if SHARED { WqeSrqNextSeg::BYTES / SEGMENT_BYTES } else { 0 };

    /// The bytes of a WQE that holds `buffers` buffers.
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
        let mut ring = Self {
            ring: memory.ring,
            mask: memory.wqes - 1,
            stride: memory.stride,
            capacity: memory.stride / SEGMENT_BYTES - Self::HEADER_SEGMENTS,
            record: memory.record.cast(),
            cursor: RecvCursor::default(),
        };
        for slot in (0..memory.wqes).filter(|_| SHARED) {
            let link = WqeSrqNextSeg::new().with_next_wqe_index(((slot + 1) & ring.mask) as u16);
            // SAFETY: the WQE is in the ring, and not posted.
            unsafe { ring.wqe(slot).cast().write(link) };
        }
        ring.seek(0, 0);
        ring
    }

    /// Where it is.
    pub fn memory(&self) -> RecvMemory {
        RecvMemory::new(self.ring, self.mask + 1, self.stride, self.record.cast())
    }

    /// How many buffers one WQE holds.
    #[inline(always)]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Sets the count of WQEs posted so far, in the doorbell record too, and for a shared queue
    /// the WQE to fill next.
    pub fn seek(&mut self, posted: u16, next: u16) {
        self.publish_at(RecvCursor { posted: posted.into(), next: u32::from(next) & self.mask });
    }

    /// Writes a WQE, for a later [`RecvRing::publish`], and returns its place in the ring.
    ///
    /// # Safety
    ///
    /// The device must be done with that WQE, and the buffers must be at most
    /// [`RecvRing::capacity`], each under 2 GiB.
    pub unsafe fn push(&mut self, buffers: impl Buffers) -> u32 {
        let mut cursor = self.cursor;
        // SAFETY: the caller's promise.
        let slot = unsafe { self.push_at(&mut cursor, buffers) };
        self.cursor = cursor;
        slot
    }

    /// Makes the WQEs pushed so far the device's.
    pub fn publish(&mut self) {
        self.publish_at(self.cursor);
    }

    #[inline(always)]
    pub(crate) fn cursor(&self) -> RecvCursor {
        self.cursor
    }

    /// # Safety
    ///
    /// As for [`RecvRing::push`]; `cursor` must come from this ring.
    #[inline(always)]
    pub(crate) unsafe fn push_at(&mut self, cursor: &mut RecvCursor, buffers: impl Buffers) -> u32 {
        let slot = if SHARED { cursor.next } else { cursor.posted as u32 & self.mask };
        let wqe = self.wqe(slot);
        if SHARED {
            // SAFETY: the WQE is in the ring. Its link is final, as it is not the last free one.
            let link = unsafe { wqe.cast::<WqeSrqNextSeg>().as_ref() };
            cursor.next = u32::from(link.next_wqe_index()) & self.mask;
        }
        let count = buffers.segments();
        // SAFETY: the WQE is ours, and holds `capacity` segments after its header.
        unsafe {
            let segments = wqe.cast::<Segment>().add(Self::HEADER_SEGMENTS);
            if count < self.capacity {
                segments.add(count).write(END_OF_LIST.to_array());
            }
            buffers.write(slice::from_raw_parts_mut(segments.as_ptr(), count));
        }
        cursor.posted += 1;
        slot
    }

    #[inline(always)]
    pub(crate) fn publish_at(&mut self, cursor: RecvCursor) {
        self.cursor = cursor;
        let counter = transmute!(DoorbellCounter::new().with_counter(cursor.posted as u16));
        barrier::to_device();
        // SAFETY: the record is mapped and aligned.
        unsafe { self.record.write_volatile(counter) };
    }

    /// `slot` must be below the ring's size.
    #[inline(always)]
    fn wqe(&self, slot: u32) -> NonNull<u8> {
        // SAFETY: every caller passes a masked index.
        unsafe { self.ring.add(slot as usize * self.stride) }
    }
}

/// The links of a shared queue, for the poller that puts finished WQEs back on its list.
#[derive(Debug)]
pub(crate) struct RecvLinks {
    /// The first WQE's link.
    first: NonNull<u8>,
    mask: u32,
    stride: usize,
    _buffer: Arc<DmaBuffer>,
}

// SAFETY: a link is written only while neither the device nor the poster reads it.
unsafe impl Send for RecvLinks {}
// SAFETY: as for `Send`; only the one poller calls `link`.
unsafe impl Sync for RecvLinks {}

impl RecvLinks {
    /// For a ring at the start of `buffer`.
    pub(crate) fn new(buffer: Arc<DmaBuffer>, wqes: u32, stride: usize) -> Self {
        assert!(
            wqes.is_power_of_two() && stride.is_multiple_of(WqeSrqNextSeg::BYTES) && stride > 0
        );
        let ring = super::address_in(&buffer, 0, wqes as usize * stride);
        // SAFETY: within the first WQE.
        let first = unsafe { ring.add(WqeSrqNextSeg::NEXT_WQE_INDEX.byte_offset()) };
        Self { first, mask: wqes - 1, stride, _buffer: buffer }
    }

    /// Makes `next` follow `last`, which must be the end of the list.
    #[inline(always)]
    pub(crate) fn link(&self, last: u32, next: u16) {
        // SAFETY: the masked index is within the ring, and the field is aligned.
        unsafe {
            let field = self.first.add((last & self.mask) as usize * self.stride);
            field.cast::<u16>().write_volatile(next.to_be());
        }
    }
}
