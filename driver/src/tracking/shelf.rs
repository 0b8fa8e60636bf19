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

use super::loan::{Loan, MAX_INBOX_BYTES, Return};
use crate::ring::{AtomicU32, AtomicU64, LINE, Link, RecvRing, RecvWriter, Scaled, Table};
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
        let spacing = (buffer_len as usize).next_multiple_of(LINE);
        Self { topology, stride, strides, buffers, buffer_len, spacing }
    }
}

/// What a WQE was last posted with. Written from the shelf.
#[derive(Debug, Default)]
pub(super) struct Posting {
    /// How many WQEs had been posted with this one; 0 if it never was.
    pub(super) count: AtomicU64,
    /// The loan of its whole buffer.
    loan: AtomicU64,
}

impl Posting {
    #[inline(always)]
    pub(super) fn loan(&self) -> Loan {
        Loan(self.loan.load(Relaxed))
    }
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
    /// The WQE to fill next. On a list it is the only one that is free and has no buffer waiting.
    tail: Scaled,
    count: u64,
    /// By WQE: the strides of its buffer that have come back.
    returned: Table<AtomicU32>,
    /// The offsets, in cache lines, of buffers that wait for a cyclic ring's stalled WQE. It has room for all.
    idle: Vec<u32>,
}

impl Shelf {
    /// Posts every buffer of `memory`.
    ///
    /// # Safety
    ///
    /// The ring must outlive the shelf, and nothing else may post to it.
    pub(crate) unsafe fn new(ring: RecvRing<true>, memory: LocalSlice, geometry: Geometry) -> Self {
        let (wqes, buffers) = (ring.memory().wqes as usize, geometry.buffers as usize);
        assert!(ring.memory().stride == WQE_BYTES && buffers < wqes && wqes <= 1 << 15);
        assert!((buffers * geometry.spacing) as u64 <= memory.len.min(MAX_INBOX_BYTES));
        let is_list = geometry.topology.relinks();
        let mut shelf = Self {
            writer: ring.into_writer(),
            postings: Table::zeroed(wqes),
            usage: Table::zeroed(wqes),
            // Without buffers, a WQE holds only the end of a list, which has no address.
            address: if geometry.buffer_len == 0 { 0 } else { memory.address },
            strides: geometry.strides,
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
            unsafe {
                shelf.post(
                    (buffer * geometry.spacing / LINE) as u32,
                    Scaled::of(buffer + 1),
                    !is_list,
                )
            };
        }
        shelf
    }

    /// Takes strides back, and posts their buffer if they were the last.
    ///
    /// # Safety
    ///
    /// The loan must be one that this inbox's poller made, and must not have been given back yet.
    #[inline(always)]
    pub(super) unsafe fn take_back(&mut self, loan: Loan) {
        // SAFETY: a loan's WQE is within the ring. On a list it stays out of use until the whole
        // buffer is back, and so becomes the next tail.
        unsafe {
            let (lines, wqe) = match loan.way_back() {
                Return::List(wqe) => (loan.lines(), wqe),
                Return::Cyclic => return self.take_back_cyclic(loan.lines()),
                Return::Strides(wqe, strides) => {
                    let returned = self.returned.borrow().get_scaled(wqe);
                    let total = returned.load(Relaxed) + strides;
                    if total != self.strides {
                        return returned.store(total, Relaxed);
                    }
                    returned.store(0, Relaxed);
                    (self.postings.borrow().get_scaled(wqe).loan().lines(), wqe)
                }
            };
            self.post(lines, wqe, false);
        }
    }

    /// # Safety
    ///
    /// The ring must be cyclic, and nobody may hold any of the buffer.
    #[inline(never)]
    unsafe fn take_back_cyclic(&mut self, lines: u32) {
        if !self.is_tail_free() {
            std::hint::cold_path();
            return self.idle.push(lines);
        }
        // SAFETY: the tail is free, and the position after it is wrapped.
        unsafe { self.post(lines, self.postings.borrow().wrap_scaled(self.tail.next()), true) };
    }

    /// Posts the buffers that waited for a stalled WQE, as far as the ring has room.
    pub(super) fn post_idle(&mut self) {
        while self.is_tail_free()
            && let Some(lines) = self.idle.pop()
        {
            // SAFETY: only a cyclic ring has idle buffers, which nobody holds.
            unsafe { self.take_back_cyclic(lines) };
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

    /// Posts the buffer that is `lines` cache lines into the memory in the tail, and makes `next` the tail.
    ///
    /// # Safety
    ///
    /// Nobody may hold any of the buffer, the tail must be free, and `next` within the ring.
    #[inline(always)]
    unsafe fn post(&mut self, lines: u32, next: Scaled, is_cyclic: bool) {
        let (wqe, count) = (self.tail, self.count + 1);
        let loan = Loan::whole(lines, wqe, is_cyclic);
        (self.tail, self.count) = (next, count);
        // SAFETY: the tail is within the ring, and is not the device's.
        let posting = unsafe {
            self.writer
                .set_address(wqe.times(WQE_BYTES), self.address + u64::from(lines) * LINE as u64);
            if !is_cyclic {
                self.writer.link(wqe.times(WQE_BYTES), Link::to(next.index()));
            }
            self.postings.borrow().get_scaled(wqe)
        };
        posting.loan.store(loan.0, Relaxed);
        // Also keeps the reading of the buffer's last message ahead of the doorbell.
        posting.count.store(count, Release);
        self.writer.publish(count as u16);
    }
}
