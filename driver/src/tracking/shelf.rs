//! The posting side of an inbox: from strides that nobody holds to a buffer that the device has.
//!
//! Every buffer counts as some strides; one, if the queue is not striding. Each stride comes back
//! exactly once: with a message that is released or dropped, or from the poller if a filler or an
//! error took it. Whoever brings the last one posts the buffer, on whatever thread, so the shelf is
//! behind a [gate](crate::ring::Gated).

#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use mlx5_prm::WqeSrqNextSeg;
use mlx5_prm::wqe::SEGMENT_BYTES;

use crate::ring::{AtomicU32, AtomicU64, RecvRing, RecvWriter, Scaled, Table};
use crate::values::{LocalSlice, Topology};

/// The bytes of an inbox's WQE: a link and one buffer.
pub(crate) const WQE_BYTES: usize = WqeSrqNextSeg::BYTES + SEGMENT_BYTES;

/// The shape of an inbox's buffers.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Geometry {
    pub(super) topology: Topology,
    pub(super) stride: u32,
    pub(super) strides: u32,
    pub(crate) buffers: u32,
    pub(crate) buffer_len: u32,
    /// From one buffer to the next: whole cache lines.
    pub(crate) spacing: usize,
}

impl Geometry {
    pub(crate) fn new(topology: Topology, buffers: u32, max_message: u32) -> Self {
        let (stride, strides) = match topology.striding() {
            Some(striding) => (striding.stride.get(), striding.per_buffer.get()),
            None => (max_message, 1),
        };
        let buffer_len = stride * strides;
        let spacing = (buffer_len as usize).next_multiple_of(64);
        Self { topology, stride, strides, buffers, buffer_len, spacing }
    }
}

/// What a WQE was last posted with. Written from the shelf.
#[derive(Debug, Default)]
pub(super) struct Posting {
    /// How many WQEs had been posted with this one; 0 if it never was.
    pub(super) count: AtomicU64,
    /// Of its buffer in the inbox's memory.
    pub(super) offset: AtomicU64,
}

/// What the device has done with a WQE. Written by the poller.
#[derive(Debug, Default)]
pub(super) struct Usage {
    /// The `count` of the last posting that it has finished. The WQE is outstanding if that is not
    /// the present one.
    pub(super) finished: AtomicU64,
    /// The strides that it has used of the present one.
    pub(super) strides: AtomicU32,
}

/// Strides of one buffer that are not the device's.
#[derive(Debug, Clone, Copy)]
pub(super) struct Loan {
    /// The WQE that the buffer was posted with, within the ring.
    pub(super) wqe: Scaled,
    /// Of the first stride in the inbox's memory.
    pub(super) offset: usize,
    pub(super) strides: u32,
}

#[derive(Debug)]
#[repr(align(64))]
pub(crate) struct Shelf {
    writer: RecvWriter,
    /// Both as long as the ring.
    pub(super) postings: Table<Posting>,
    pub(super) usage: Table<Usage>,
    /// The device's address of the inbox's memory.
    address: u64,
    strides: u32,
    is_list: bool,
    /// The WQE to fill next. On a list it is the only one that is free and has no buffer waiting.
    tail: Scaled,
    count: u64,
    /// By WQE: the strides of its buffer that have come back.
    returned: Table<AtomicU32>,
    /// The offsets of buffers that wait for a cyclic ring's stalled WQE. It has room for all.
    idle: Vec<usize>,
}

impl Shelf {
    /// Posts every buffer of `memory`.
    ///
    /// # Safety
    ///
    /// The ring must outlive the shelf, and nothing else may post to it.
    pub(crate) unsafe fn new(ring: RecvRing<true>, memory: LocalSlice, geometry: Geometry) -> Self {
        let (wqes, buffers) = (ring.memory().wqes as usize, geometry.buffers as usize);
        assert!(ring.memory().stride == WQE_BYTES && buffers < wqes);
        assert!((buffers * geometry.spacing) as u64 <= memory.len);
        let is_list = geometry.topology.relinks();
        let mut shelf = Self {
            writer: ring.into_writer(),
            postings: Table::zeroed(wqes),
            usage: Table::zeroed(wqes),
            // Without buffers, a WQE holds only the end of a list, which has no address.
            address: if geometry.buffer_len == 0 { 0 } else { memory.address },
            strides: geometry.strides,
            is_list,
            tail: Scaled::of(0),
            count: 0,
            returned: Table::zeroed(wqes),
            idle: Vec::with_capacity(if is_list { 0 } else { buffers }),
        };
        let first = LocalSlice { len: geometry.buffer_len.into(), ..memory };
        for wqe in 0..wqes {
            // SAFETY: the WQE is in the ring, and none is posted yet.
            unsafe { shelf.writer.write(wqe * WQE_BYTES, first) };
        }
        for buffer in 0..buffers {
            // SAFETY: the ring has more WQEs than buffers, all of them free.
            unsafe { shelf.post(buffer * geometry.spacing, Scaled::of(buffer + 1)) };
        }
        shelf
    }

    /// Takes strides back, and posts their buffer if they were the last.
    ///
    /// # Safety
    ///
    /// The loan must be one that this inbox's poller made, and must not have been given back yet.
    #[inline(always)]
    pub(super) unsafe fn take_back(&mut self, Loan { wqe, mut offset, strides }: Loan) {
        // SAFETY: a loan's WQE is within the ring. On a list it stays out of use until the whole
        // buffer is back, and so becomes the next tail.
        unsafe {
            if strides != self.strides {
                let returned = self.returned.borrow().get_scaled(wqe);
                let total = returned.load(Relaxed) + strides;
                if total != self.strides {
                    return returned.store(total, Relaxed);
                }
                returned.store(0, Relaxed);
                offset = self.postings.borrow().get_scaled(wqe).offset.load(Relaxed) as usize;
            }
            let mut next = wqe;
            if !self.is_list {
                if !self.is_tail_free() {
                    return self.set_aside(offset);
                }
                next = self.postings.borrow().wrap_scaled(self.tail.next());
            }
            self.post(offset, next);
        }
    }

    #[cold]
    #[inline(never)]
    fn set_aside(&mut self, offset: usize) {
        self.idle.push(offset);
    }

    /// Posts the buffers that waited for a stalled WQE, as far as the ring has room.
    pub(super) fn post_idle(&mut self) {
        while self.is_tail_free()
            && let Some(offset) = self.idle.pop()
        {
            // SAFETY: only a cyclic ring has idle buffers, and its tail is free.
            unsafe { self.post(offset, self.postings.borrow().wrap_scaled(self.tail.next())) };
        }
    }

    #[inline(always)]
    fn is_tail_free(&self) -> bool {
        // SAFETY: the tail is within the ring.
        let (posting, usage) = unsafe {
            (
                self.postings.borrow().get_scaled(self.tail),
                self.usage.borrow().get_scaled(self.tail),
            )
        };
        usage.finished.load(Acquire) == posting.count.load(Relaxed)
    }

    /// Posts the buffer at `offset` in the tail, and makes `next` the tail.
    ///
    /// # Safety
    ///
    /// Nobody may hold any of the buffer, the tail must be free, and `next` within the ring.
    #[inline(always)]
    unsafe fn post(&mut self, offset: usize, next: Scaled) {
        let (wqe, count) = (self.tail, self.count + 1);
        (self.tail, self.count) = (next, count);
        // SAFETY: the tail is within the ring, and is not the device's.
        let posting = unsafe {
            self.writer.set_address(wqe.times(WQE_BYTES), self.address + offset as u64);
            self.writer.link(wqe.times(WQE_BYTES), next.index() as u16);
            self.postings.borrow().get_scaled(wqe)
        };
        posting.offset.store(offset as u64, Relaxed);
        // Also keeps the reading of the buffer's last message ahead of the doorbell.
        posting.count.store(count, Release);
        self.writer.publish(count as u16);
    }
}
