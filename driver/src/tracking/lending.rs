//! The poller's side of an inbox: from a CQE to the bytes that it lends out.
//!
//! The device's CQE says how many strides were used and where; nothing is predicted.

#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use mlx5_prm::{Cqe64, CqeFormat, CqeOpcode};

use super::message::Ticket;
use super::outcome::Outcome;
use super::shelf::{Geometry, Loan, Posting, Shelf, Usage};
use crate::backend::Span;
use crate::ring::{AtomicU64, Gated, Line, Pass, Scaled, Table, scaled_counter};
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
    /// The ring's length less the buffers.
    slack: u64,
    /// On a cyclic ring: how many WQEs have been finished.
    finished: Line<AtomicU64>,
}

/// A WQE that is outstanding.
struct Outstanding<'a> {
    wqe: Scaled,
    count: u64,
    offset: usize,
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
        let (pass, finished) = (shelf.pass(), Line::default());
        Ok((Self { postings, usage, pass, cookie, geometry, memory, slack, finished }, shelf))
    }

    #[inline(always)]
    fn outstanding(&self, cqe: &Cqe64) -> Result<Outstanding<'_>, Unlent> {
        let wqe = self.postings.borrow().wrap_scaled(scaled_counter(cqe));
        // SAFETY: the tables have the same length, to which the position was wrapped.
        let (posting, usage) = unsafe {
            (self.postings.borrow().get_scaled(wqe), self.usage.borrow().get_scaled(wqe))
        };
        let count = posting.count.load(Acquire);
        if count == usage.finished.load(Relaxed) {
            return Err(Unlent::Stray);
        }
        Ok(Outstanding { wqe, count, offset: posting.offset.load(Relaxed) as usize, usage })
    }

    /// Lends the whole buffer that a successful CQE names, on a queue that is not striding.
    ///
    /// The shelf of a cyclic ring has posted at most a buffer for each WQE that has finished, on
    /// top of the first round. If that cannot have brought it a whole lap past this WQE, no buffer
    /// waits for it, and any later posting will see that it is free.
    #[inline(always)]
    pub(super) fn lend_whole(
        &self,
        cqe: &Cqe64,
        is_write: bool,
        may_stall: bool,
    ) -> Result<Ticket, Unlent> {
        let len = if is_write { 0 } else { cqe.byte_cnt().get() };
        if len > self.geometry.stride {
            return Err(Unlent::Outside);
        }
        let Outstanding { wqe, count, offset, usage } = self.outstanding(cqe)?;
        if may_stall {
            let finished = self.finished.load(Relaxed) + 1;
            if finished > count + self.slack {
                return Err(Unlent::Stalled);
            }
            self.finished.store(finished, Relaxed);
        }
        usage.finished.store(count, Release);
        Ok(Ticket { offset, wqe, len: len as usize, strides: 1, lacks: 0 })
    }

    /// Lends the strides that a successful CQE names, and gives the length that the peer sent.
    #[inline(always)]
    pub(super) fn lend_strides(
        &self,
        cqe: &Cqe64,
        is_write: bool,
        by_packet: bool,
    ) -> Result<(Ticket, u32), Unlent> {
        let Geometry { stride, strides: per_buffer, .. } = self.geometry;
        let (count, first) = (cqe.striding(), u32::from(cqe.stride_index()));
        let (mut strides, mut sent) =
            (u32::from(count.strides().get().value()), u32::from(count.length().get()));
        let mut lacks = 0;
        if by_packet {
            strides = strides.max(1);
            lacks =
                Ticket::START * u32::from(!count.first()) + Ticket::END * u32::from(!count.last());
        }
        let mut len = sent;
        if is_write || sent == 0 {
            std::hint::cold_path();
            if !by_packet && !is_write && strides > 0 {
                sent = MAX_STRIDING_MESSAGE;
            }
            len = if is_write { 0 } else { sent };
            if strides == 0 && !count.filler() {
                return Ok((Ticket::default(), sent));
            }
        }
        if count.filler() || len > strides * stride || first + strides > per_buffer {
            return Err(Unlent::Outside);
        }
        let Loan { wqe, offset, .. } = self.consume(cqe, strides)?;
        let offset = offset + (first * stride) as usize;
        Ok((Ticket { offset, wqe, len: len as usize, strides, lacks }, sent))
    }

    /// Counts strides of the WQE that `cqe` names as used, if it has that many left. The loan has
    /// the offset of the whole buffer.
    #[inline(always)]
    fn consume(&self, cqe: &Cqe64, strides: u32) -> Result<Loan, Unlent> {
        let Outstanding { wqe, count, offset, usage } = self.outstanding(cqe)?;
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
        Ok(Loan { wqe, offset, strides })
    }

    /// Puts the data that came in a CQE where the message is expected.
    ///
    /// # Safety
    ///
    /// `ticket` must just have come from [`Lender::lend_whole`], and `data` must be no longer than
    /// a cache line.
    #[inline(always)]
    pub(super) unsafe fn deliver(&self, ticket: &Ticket, data: &[u8]) {
        if self.geometry.spacing >= data.len() {
            // SAFETY: the buffer has that much room. It was the device's until this CQE, and no
            // message refers to it yet.
            unsafe {
                let buffer = self.memory.as_ptr().add(ticket.offset).as_ptr();
                buffer.copy_from_nonoverlapping(data.as_ptr(), data.len());
            }
        }
    }

    /// Takes any successful CQE, whose entry has the room `data`. Gives the message and the length
    /// that the peer sent.
    pub(super) fn succeed(&self, cqe: &Cqe64, data: &[u8]) -> Outcome<(Ticket, u32)> {
        let (topology, is_write) = (self.geometry.topology, cqe.opcode() == CqeOpcode::RESP_WR_IMM);
        let (holds_data, sent) = (cqe.format() != CqeFormat::PLAIN, cqe.byte_cnt().get());
        let lent = if topology.striding().is_some() {
            if cqe.striding().filler() {
                return self.waste(cqe).and_then(|()| Outcome::Silent);
            }
            if holds_data {
                return Outcome::corrupt(cqe, "it holds data, on a striding queue");
            }
            self.lend_strides(cqe, is_write, matches!(topology, Topology::PerPacket(_)))
        } else {
            if holds_data && !is_write && sent as usize > data.len() {
                return Outcome::corrupt(cqe, "it claims more data than it holds");
            }
            let mut lent = self.lend_whole(cqe, is_write, !topology.relinks());
            if let Err(Unlent::Stalled) = lent {
                let Ok(mut shelf) = self.pass.try_enter() else { return Outcome::Later };
                lent = self.lend_whole(cqe, is_write, false);
                self.count_finished(shelf.as_mut().map(|shelf| shelf.get()));
            }
            // SAFETY: the ticket is new, and an entry has room for 64 bytes at most.
            lent.inspect(|ticket| unsafe { self.deliver(ticket, data) })
                .map(|ticket| (ticket, sent))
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
        let strides = match self.geometry.topology.striding() {
            Some(_) => cqe.striding().strides().get().value().into(),
            None => 1,
        };
        if strides == 0 {
            return Outcome::Done(());
        }
        let Ok(mut shelf) = self.pass.try_enter() else { return Outcome::Later };
        let Ok(loan) = self.consume(cqe, strides) else { return Outcome::stray(cqe) };
        self.count_finished(shelf.as_mut().map(|shelf| shelf.get()));
        if let Some(shelf) = &mut shelf {
            // SAFETY: the loan was just made, for this shelf.
            unsafe { shelf.get().take_back(loan) };
        }
        Outcome::Done(())
    }

    /// Counts a WQE that may have stalled a cyclic ring, and posts what waited for it.
    fn count_finished(&self, shelf: Option<&mut Shelf>) {
        self.finished.store(self.finished.load(Relaxed) + 1, Relaxed);
        shelf.into_iter().for_each(Shelf::post_idle);
    }
}
