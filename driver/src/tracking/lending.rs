//! The poller's side of an inbox: from a CQE to the bytes that it lends out.
//!
//! The device's CQE says how many strides were used and where; nothing is predicted.

#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use mlx5_prm::{Cqe64, CqeFormat, CqeOpcode};

use super::loan::Loan;
use super::outcome::Outcome;
use super::shelf::{Geometry, Posting, Shelf, Usage};
use crate::backend::Span;
use crate::ring::{AtomicU64, Gated, Line, Pass, Table, own, scaled_counter};
use crate::values::{MAX_STRIDING_MESSAGE, Result, Topology};

/// Why a CQE gives no message. Nothing has changed.
#[derive(Debug, Clone, Copy)]
pub(super) enum Unlent {
    Outside,
    Stray,
    /// Buffers may be waiting for this WQE of a cyclic ring.
    Stalled,
}

#[derive(Debug)]
pub(crate) struct Lender {
    /// The shelf's tables, both as long as the ring.
    postings: Table<Posting>,
    usage: Table<Usage>,
    pub(super) pass: Pass<Shelf>,
    pub(super) cookie: u64,
    pub(crate) geometry: Geometry,
    memory: Span,
    /// Lengths below this can come in a 64-byte CQE: none, unless a buffer holds all that one can.
    pub(super) small: u32,
    /// The ring's length less the buffers.
    slack: u64,
    /// On a cyclic ring: how many WQEs have been finished.
    finished: Line<AtomicU64>,
}

/// A WQE that is outstanding.
struct Outstanding<'a> {
    posting: &'a Posting,
    count: u64,
    usage: &'a Usage,
}

impl Lender {
    /// Puts `shelf` behind its gate. `memory` is where its buffers are.
    pub(crate) fn new(
        shelf: Shelf,
        memory: Span,
        geometry: Geometry,
        cookie: u64,
    ) -> Result<(Self, Gated<Shelf>)> {
        assert!(geometry.buffers as usize * geometry.spacing <= memory.len());
        let (postings, usage) = (shelf.postings.clone(), shelf.usage.clone());
        let (slack, shelf) =
            (postings.len() as u64 - u64::from(geometry.buffers), Gated::new(shelf)?);
        let room = Cqe64::SCATTER_32.count() as u32;
        let small = if geometry.stride >= room { room + 1 } else { 0 };
        let (pass, finished) = (shelf.pass(), Line::default());
        Ok((
            Self { postings, usage, pass, cookie, geometry, memory, small, slack, finished },
            shelf,
        ))
    }

    #[inline(always)]
    fn outstanding(&self, cqe: &Cqe64) -> Result<Outstanding<'_>, Unlent> {
        let wqe = self.postings.borrow().wrap_scaled(scaled_counter(cqe));
        // SAFETY: the tables have the same length, to which the position was wrapped.
        let (posting, usage) = unsafe {
            (self.postings.borrow().get_scaled(wqe), self.usage.borrow().get_scaled(wqe))
        };
        let count = posting.count.load(Acquire);
        if count == own(&usage.finished) {
            return Err(Unlent::Stray);
        }
        Ok(Outstanding { posting, count, usage })
    }

    /// On a queue that is not striding: whether a successful CQE's message fits its buffer.
    #[inline(always)]
    pub(super) fn fits(&self, cqe: &Cqe64) -> bool {
        cqe.byte_cnt().get() <= self.geometry.stride || {
            std::hint::cold_path();
            cqe.opcode() == CqeOpcode::RESP_WR_IMM
        }
    }

    /// Lends the whole buffer that a successful CQE names, whose message must fit. `may_stall` is false
    /// only for a caller that is inside the shelf, and will post what waited.
    ///
    /// The shelf of a cyclic ring has posted at most a buffer for each WQE that has finished, on
    /// top of the first round. If that cannot have brought it a whole lap past this WQE, no buffer
    /// waits for it, and any later posting will see that it is free.
    #[inline(always)]
    pub(super) fn lend_whole(&self, cqe: &Cqe64, may_stall: bool) -> Result<Loan, Unlent> {
        let Outstanding { posting, count, usage } = self.outstanding(cqe)?;
        let loan = posting.loan();
        if may_stall && loan.is_cyclic() {
            let finished = self.finished.load(Relaxed) + 1;
            if finished > count + self.slack {
                return Err(Unlent::Stalled);
            }
            self.finished.store(finished, Relaxed);
        }
        usage.finished.store(count, Release);
        Ok(loan)
    }

    /// Lends the strides that a successful CQE names, and gives the length that the peer sent.
    #[inline(always)]
    pub(super) fn lend_strides(&self, cqe: &Cqe64, by_packet: bool) -> Result<(Loan, u32), Unlent> {
        let Geometry { stride, strides: per_buffer, .. } = self.geometry;
        let is_write = cqe.opcode() == CqeOpcode::RESP_WR_IMM;
        let (count, first) = (cqe.striding(), u32::from(cqe.stride_index()));
        let (mut strides, mut sent) =
            (u32::from(count.strides().get().value()), u32::from(count.length().get()));
        let mut lacks = 0;
        if by_packet {
            strides = strides.max(1);
            lacks = Loan::LACKS_START * u32::from(!count.first())
                + Loan::LACKS_END * u32::from(!count.last());
        }
        let mut len = sent;
        if is_write || sent == 0 {
            std::hint::cold_path();
            if !by_packet && !is_write && strides > 0 {
                sent = MAX_STRIDING_MESSAGE;
            }
            len = if is_write { 0 } else { sent };
            if strides == 0 && !count.filler() {
                return Ok((Loan(0).part(0, 0, 0), sent));
            }
        }
        if count.filler() || len > strides * stride || first + strides > per_buffer {
            return Err(Unlent::Outside);
        }
        Ok((self.consume(cqe, strides)?.part(first * stride, strides, lacks), sent))
    }

    /// As [`Lender::lend_strides`] by message, for a send that is not empty and leaves strides in
    /// its buffer. It needs few enough registers to be inlined.
    #[inline(always)]
    pub(super) fn lend_some_strides(&self, cqe: &Cqe64) -> Option<(Loan, u32)> {
        let Outstanding { posting, usage, .. } = self.outstanding(cqe).ok()?;
        // SAFETY: both are fields. Volatile, so that each is loaded where it is used and not kept.
        let (stride, per_buffer) = unsafe {
            let Geometry { stride, strides, .. } = &self.geometry;
            (|| ptr::read_volatile(stride), || ptr::read_volatile(strides))
        };
        let count = cqe.striding();
        let (strides, len) =
            (u32::from(count.strides().get().value()), u32::from(count.length().get()));
        if count.filler() || len.wrapping_sub(1) >= strides * stride() {
            return None;
        }
        let used = usage.strides.load(Relaxed) + strides;
        if used >= per_buffer() {
            return None;
        }
        let first = u32::from(cqe.stride_index());
        if first + strides >= per_buffer() {
            return None;
        }
        usage.strides.store(used, Relaxed);
        Some((posting.loan().part(first * stride(), strides, 0), len))
    }

    /// Counts strides of the WQE that `cqe` names as used, if it has that many left. Gives the
    /// loan of its whole buffer.
    #[inline(always)]
    fn consume(&self, cqe: &Cqe64, strides: u32) -> Result<Loan, Unlent> {
        let Outstanding { posting, count, usage } = self.outstanding(cqe)?;
        let loan = posting.loan();
        let mut used = usage.strides.load(Relaxed) + strides;
        if used >= self.geometry.strides {
            std::hint::cold_path();
            if used > self.geometry.strides {
                return Err(Unlent::Stray);
            }
            usage.finished.store(count, Release);
            used = 0;
        }
        usage.strides.store(used, Relaxed);
        Ok(loan)
    }

    /// Puts the data that came in a CQE where the message is expected.
    ///
    /// # Safety
    ///
    /// `loan` must just have come from [`Lender::lend_whole`], and a buffer must have room for `data`.
    #[inline(always)]
    pub(super) unsafe fn deliver(&self, loan: Loan, data: &[u8]) {
        // SAFETY: the buffer was the device's until this CQE, and no message refers to it yet.
        unsafe {
            let buffer = self.memory.as_ptr().add(loan.offset()).as_ptr();
            buffer.copy_from_nonoverlapping(data.as_ptr(), data.len());
        }
    }

    /// Takes any successful CQE, whose entry has the room `data`. Gives the message and the length
    /// that the peer sent.
    pub(super) fn succeed(&self, cqe: &Cqe64, data: &[u8]) -> Outcome<(Loan, u32)> {
        let (topology, is_write) = (self.geometry.topology, cqe.opcode() == CqeOpcode::RESP_WR_IMM);
        let (holds_data, sent) = (cqe.format() != CqeFormat::PLAIN, cqe.byte_cnt().get());
        let lent = if topology.striding().is_some() {
            if cqe.striding().filler() {
                return self.waste(cqe).and_then(|()| Outcome::Silent);
            }
            if holds_data {
                return Outcome::corrupt(cqe, "it holds data, on a striding queue");
            }
            self.lend_strides(cqe, matches!(topology, Topology::PerPacket(_)))
        } else {
            if holds_data && !is_write && sent as usize > data.len() {
                return Outcome::corrupt(cqe, "it claims more data than it holds");
            }
            let fits = if self.fits(cqe) { Ok(()) } else { Err(Unlent::Outside) };
            let mut lent = fits.and_then(|()| self.lend_whole(cqe, true));
            if let Err(Unlent::Stalled) = lent {
                let Ok(mut shelf) = self.pass.try_enter() else { return Outcome::Later };
                lent = self.lend_whole(cqe, false);
                self.count_finished(shelf.as_mut().map(|shelf| shelf.get()));
            }
            let data = if holds_data && !is_write { &data[..sent as usize] } else { &[] };
            // SAFETY: the loan is new, and the message fits its buffer.
            lent.inspect(|&loan| unsafe { self.deliver(loan, data) }).map(|loan| (loan, sent))
        };
        match lent {
            Ok(lent) => Outcome::Done(lent),
            Err(Unlent::Outside) => {
                Outcome::corrupt(cqe, "its message does not lie within its buffer")
            }
            Err(Unlent::Stray | Unlent::Stalled) => Outcome::stray(cqe),
        }
    }

    /// Takes a filler or an error CQE, and gives its strides straight back.
    pub(super) fn waste(&self, cqe: &Cqe64) -> Outcome<()> {
        let is_striding = self.geometry.topology.striding().is_some();
        let strides = if is_striding { cqe.striding().strides().get().value().into() } else { 1 };
        if strides == 0 {
            return Outcome::Done(());
        }
        let Ok(mut shelf) = self.pass.try_enter() else { return Outcome::Later };
        let Ok(loan) = self.consume(cqe, strides) else { return Outcome::stray(cqe) };
        self.count_finished(shelf.as_mut().map(|shelf| shelf.get()));
        if let Some(shelf) = &mut shelf {
            // SAFETY: the loan was just made, for this shelf.
            unsafe {
                shelf.get().take_back(if is_striding { loan.part(0, strides, 0) } else { loan })
            };
        }
        Outcome::Done(())
    }

    /// Counts a WQE that may have stalled a cyclic ring, and posts what waited for it.
    fn count_finished(&self, shelf: Option<&mut Shelf>) {
        self.finished.store(self.finished.load(Relaxed) + 1, Relaxed);
        shelf.into_iter().for_each(Shelf::post_idle);
    }
}
