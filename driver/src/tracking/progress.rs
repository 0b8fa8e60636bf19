//! What a send queue's owner and the poller of its CQ tell each other.
//!
//! The owner numbers its requests, and files each one's number and cookie under the ring block
//! where its WQE starts. A CQE names that block. The poller takes the cookie and publishes the
//! number, which frees that request and all before it. Every word here has one writer.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};

use mlx5_prm::wqe::SendWqe;
use mlx5_prm::{Cqe64, WqeAv, WqeCtrlSeg};

use crate::ring::{Counter, Place, SendView, Table};
use crate::tracking::{Completion, Outcome};
use crate::values::{CompletionError, TransportKind, lock};

/// A request's number in steps of [`Mark::STEP`], with flags around it. It never wraps.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Mark(pub(crate) u64);

impl Mark {
    pub(crate) const STEP: u64 = 4;
    /// Any but the last WQE of a scatter list.
    pub(crate) const PART: u64 = 1;
    /// Posted after a call of `fence`.
    pub(crate) const FENCED: u64 = 2;
    /// The driver's own request, which completes in silence. As the sign bit, it fails the
    /// poller's one comparison and so takes the slow path at no cost to the others.
    pub(crate) const HIDDEN: u64 = 1 << 63;

    pub(crate) fn number(self) -> u64 {
        self.0 & !(Self::HIDDEN | Self::FENCED | Self::PART)
    }

    pub(crate) fn has(self, flag: u64) -> bool {
        self.0 & flag != 0
    }
}

/// What the ring does not hold of a request. Written by the queue's owner.
#[derive(Debug, Default)]
pub(crate) struct Entry {
    cookie: AtomicU64,
    mark: AtomicU64,
}

const _: () = assert!(size_of::<Entry>() == Place::SCALE);

impl Entry {
    #[inline(always)]
    pub(crate) fn set(&self, mark: u64, cookie: u64) {
        self.set_mark(mark);
        self.cookie.store(cookie, Relaxed);
    }

    #[inline(always)]
    pub(crate) fn set_mark(&self, mark: u64) {
        self.mark.store(mark, Relaxed);
    }

    #[inline(always)]
    pub(crate) fn cookie(&self) -> u64 {
        self.cookie.load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn mark(&self) -> Mark {
        Mark(self.mark.load(Relaxed))
    }
}

/// Written by the poller.
#[derive(Debug, Default)]
struct Published {
    failure: Mutex<Failure>,
    /// `None` for a route that has no send queue.
    ring: Option<(SendView, TransportKind)>,
    /// Whether failed requests stay in the ring, for replay.
    keeps_failed: bool,
}

/// Touched only by error completions, and by the owner once the queue has failed.
#[derive(Debug, Default)]
struct Failure {
    /// The first error within a scatter list, to be reported with its last WQE.
    deferred: Option<CompletionError>,
    /// With `keeps_failed`: the ring index of the first request that failed.
    first: Option<u16>,
    /// With `keeps_failed`: the number of the last one.
    last: u64,
}

/// Both sides' handle.
#[derive(Debug, Clone)]
pub(crate) struct SendProgress {
    /// The cache line ahead of them is the poller's; see [`SendProgress::freed`].
    pub(crate) entries: Table<Entry, 4>,
    published: Arc<Published>,
}

/// For a route without a send queue: no CQE matches it.
impl Default for SendProgress {
    fn default() -> Self {
        Self { entries: Table::zeroed(1), published: Arc::default() }
    }
}

impl SendProgress {
    pub(crate) fn new(ring: SendView, transport: TransportKind, keeps_failed: bool) -> Self {
        let entries = Table::zeroed(ring.blocks());
        let published =
            Published { ring: Some((ring, transport)), keeps_failed, ..Published::default() };
        Self { entries, published: Arc::new(published) }
    }

    /// The mark of the last request whose place in the ring is free again. Written by the poller.
    #[inline(always)]
    fn freed(&self) -> &AtomicU64 {
        &self.entries.ahead()[0].mark
    }

    /// The number of the last request that is out of the ring.
    #[inline]
    pub(crate) fn completed(&self) -> u64 {
        Mark(self.freed().load(Acquire)).number()
    }

    /// The number of the last request of which no CQE is still to come.
    pub(crate) fn reported(&self) -> u64 {
        let last_failed = lock(&self.published.failure).last;
        self.completed().max(last_failed)
    }

    /// The ring index of the first failed request that was kept.
    pub(crate) fn first_failed(&self) -> Option<u16> {
        lock(&self.published.failure).first
    }

    /// Gives up the failed requests. Only for a queue that has no CQE to come.
    pub(crate) fn forget_failure(&self) {
        self.freed().store(self.reported(), Release);
        *lock(&self.published.failure) = Failure::default();
    }

    /// A copy of the WQE at `index`, which must not have been freed.
    pub(crate) fn wqe(&self, index: u16) -> Vec<u8> {
        self.published.ring.as_ref().map_or_else(Vec::new, |(ring, _)| ring.wqe(index))
    }

    /// On a DC initiator, the address of the request `number`, which is the last before `head`.
    pub(crate) fn dc_address(&self, number: u64, head: u16) -> Option<WqeAv> {
        let Some((ring, TransportKind::Dc)) = &self.published.ring else { return None };
        let index = (1..=ring.blocks())
            .map(|back| head.wrapping_sub(back as u16))
            .find(|&index| self.entries.at(index.into()).mark().number() == number)?;
        ring.block(index.into())[WqeCtrlSeg::BYTES..].first_chunk().copied().map(WqeAv::from_array)
    }

    /// The bytes that the WQE at `index` moves; 0 if it is none.
    pub(crate) fn payload_len(&self, index: u16) -> usize {
        let Some((ring, transport)) = &self.published.ring else { return 0 };
        SendWqe::parse(&ring.wqe(index), transport.for_parser())
            .map_or(0, |wqe| wqe.payload_len() as usize)
    }

    /// Completes the user's request that `counter` names and gives its cookie, or does nothing.
    #[inline(always)]
    pub(crate) fn complete_in_order(&self, counter: Counter) -> Option<u64> {
        let entry = self.entries.borrow().at_offset(counter.times_16());
        let mark = entry.mark().0;
        if mark.cast_signed() <= self.freed().load(Relaxed).cast_signed() {
            return None;
        }
        let cookie = entry.cookie();
        self.freed().store(mark, Release);
        Some(cookie)
    }

    /// Takes any successful CQE.
    pub(crate) fn succeed(&self, cqe: &Cqe64) -> Outcome<u64> {
        let index = cqe.wqe_counter();
        if let Some(cookie) = self.complete_in_order(Counter::of(cqe)) {
            return Outcome::Done(cookie);
        }
        let mark = self.entries.at(index.into()).mark();
        if mark.number() <= self.completed() {
            return Outcome::stray(cqe);
        }
        self.freed().store(mark.number(), Release);
        Outcome::Silent
    }

    /// Takes an error CQE.
    #[cold]
    pub(crate) fn fail(&self, cqe: &Cqe64) -> Outcome<Completion> {
        let index = cqe.wqe_counter();
        let entry = self.entries.at(index.into());
        let (mark, cookie) = (entry.mark(), entry.cookie());
        let Some((ring, transport)) = &self.published.ring else { return Outcome::stray(cqe) };
        let mut failure = lock(&self.published.failure);
        if mark.number() <= self.completed().max(failure.last) {
            return Outcome::stray(cqe);
        }
        let error = CompletionError::of_request(cqe, ring.wqe(index), *transport);

        if self.published.keeps_failed {
            failure.last = mark.number();
            if failure.first.is_some() {
                return Outcome::Silent;
            }
            failure.first = Some(index);
            return Outcome::Failed(error);
        }
        self.freed().store(mark.number(), Release);
        let error = failure.deferred.take().unwrap_or(error);
        if mark.has(Mark::PART) {
            failure.deferred = Some(error);
            Outcome::Silent
        } else if !mark.has(Mark::HIDDEN) {
            Outcome::Failed(error.with_cookie(cookie))
        } else if error.is_flush() {
            Outcome::Silent
        } else {
            Outcome::Failed(error)
        }
    }
}
