//! What a send queue's owner and the poller of its CQ tell each other.
//!
//! The owner numbers its requests, and files each one's number and cookie under the ring block
//! where its WQE starts. A CQE names that block. The poller takes the cookie and publishes the
//! number, which frees that request and all before it. Every cache line here has one writer,
//! but for the list of [lent buffers](super::lent).

use std::collections::HashMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};

use mlx5_prm::Cqe64;

use super::buffer::Buffer;
use super::lent::Lent;
use super::mark::{Flags, Mark, Serial};
use super::outcome::Outcome;
use crate::ring::{AtomicU32, AtomicU64, Busy, SendView, Table, own, scaled_counter, yield_now};
use crate::values::{CompletionError, TransportKind};

/// What the ring does not hold of a request. Written by the queue's owner, before the doorbell.
#[derive(Debug, Default)]
pub(crate) struct Entry {
    cookie: AtomicU64,
    mark: AtomicU64,
}

impl Entry {
    #[inline(always)]
    pub(crate) fn set(&self, mark: Mark, cookie: u64) {
        self.set_mark(mark);
        self.cookie.store(cookie, Relaxed);
    }

    #[inline(always)]
    pub(crate) fn set_mark(&self, mark: Mark) {
        self.mark.store(mark.0, Relaxed);
    }

    pub(crate) fn clear(&self) {
        self.set_mark(Mark::new(Serial::NONE, Flags::NONE));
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

/// Where the WQE of a failed request is found.
#[derive(Debug)]
pub(crate) enum Wqes {
    Ring(SendView),
    /// By block: copies of those that were outstanding when the queue was destroyed.
    Kept(HashMap<usize, Vec<u8>>),
}

/// What only error completions and lent buffers touch, and the owner once the queue has failed.
#[derive(Debug)]
pub(crate) struct Failures {
    transport: TransportKind,
    /// Whether failed requests stay in the ring, for replay.
    keeps_failed: bool,
    /// With `keeps_failed`: the ring index of the first request that failed, or [`NO_INDEX`].
    first: AtomicU32,
    /// With `keeps_failed`: the mark of the last one.
    last: AtomicU64,
    /// The WQEs, and the first error within a scatter list, to be reported with its last WQE.
    /// Nobody sleeps on this lock, so unlocking it is never a system call.
    details: Mutex<(Wqes, Option<CompletionError>)>,
    lent: Lent,
}

const NO_INDEX: u32 = u32::MAX;

impl Failures {
    pub(crate) fn new(wqes: Wqes, transport: TransportKind, keeps_failed: bool) -> Self {
        let (first, last) = (AtomicU32::new(NO_INDEX), AtomicU64::new(0));
        let (details, lent) = (Mutex::new((wqes, None)), Lent::default());
        Self { transport, keeps_failed, first, last, details, lent }
    }

    fn try_details(&self) -> Result<MutexGuard<'_, (Wqes, Option<CompletionError>)>, Busy> {
        match self.details.try_lock() {
            Ok(details) => Ok(details),
            Err(TryLockError::Poisoned(poisoned)) => Ok(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => Err(Busy),
        }
    }

    fn last(&self) -> Serial {
        Mark(self.last.load(Acquire)).serial()
    }
}

impl Wqes {
    fn get(&self, block: usize) -> Vec<u8> {
        match self {
            Self::Ring(ring) => ring.wqe(block),
            Self::Kept(wqes) => wqes.get(&block).cloned().unwrap_or_default(),
        }
    }
}

/// The owner's side.
#[derive(Debug, Clone)]
pub(crate) struct SendProgress {
    pub(crate) entries: Table<Entry>,
    /// In the queue's route, which is the queue's for as long as it is not destroyed.
    freed: &'static AtomicU64,
    failures: Arc<Failures>,
}

impl SendProgress {
    pub(super) fn new(
        entries: Table<Entry>,
        freed: &'static AtomicU64,
        failures: Arc<Failures>,
    ) -> Self {
        Self { entries, freed, failures }
    }

    /// The last request that is out of the ring.
    #[inline(always)]
    pub(crate) fn completed(&self) -> Serial {
        Mark(self.freed.load(Acquire)).visible_serial()
    }

    #[inline(always)]
    pub(crate) fn lent(&self) -> &Lent {
        &self.failures.lent
    }

    /// The last request of which no CQE is still to come.
    pub(crate) fn reported(&self) -> Serial {
        self.completed().max(self.failures.last())
    }

    /// The ring index of the first failed request that was kept.
    pub(crate) fn first_failed(&self) -> Option<u16> {
        self.failures.first.load(Acquire).try_into().ok()
    }

    /// Gives up the failed requests. Only for a queue that has no CQE to come.
    pub(crate) fn forget_failure(&self) {
        self.freed.store(Mark::last_of(self.reported()).0, Release);
        self.failures.first.store(NO_INDEX, Relaxed);
    }

    /// A copy of the WQE at `index`, which must not have been freed.
    pub(crate) fn wqe(&self, index: u16) -> Vec<u8> {
        self.details().0.get(self.entries.borrow().wrap(index.into()))
    }

    /// Copies what an error may yet have to show out of the ring of a queue that is destroyed, and
    /// drops the buffers that its requests held.
    pub(super) fn let_go_of_ring(&self) {
        drop(self.lent().take_all());
        let (completed, mut details) = (self.completed(), self.details());
        let blocks = self.entries.iter().enumerate();
        let outstanding = blocks.filter(|(_, entry)| entry.mark().serial() > completed);
        let kept = outstanding.map(|(block, _)| (block, details.0.get(block))).collect();
        let ring = std::mem::replace(&mut details.0, Wqes::Kept(kept));
        // The ring may take a command to free, which the poller must not wait for.
        drop(details);
        drop(ring);
    }

    fn details(&self) -> MutexGuard<'_, (Wqes, Option<CompletionError>)> {
        loop {
            match self.failures.try_details() {
                Ok(details) => return details,
                Err(Busy) => yield_now(),
            }
        }
    }
}

/// The poller's side. Its methods take the word in which the poller publishes its progress.
#[derive(Debug)]
pub(crate) struct SendTarget {
    pub(super) entries: Table<Entry>,
    pub(super) context: u64,
    pub(super) failures: Arc<Failures>,
}

impl SendTarget {
    #[inline(always)]
    pub(super) fn entry(&self, cqe: &Cqe64) -> &Entry {
        self.entries.borrow().at_scaled(scaled_counter(cqe))
    }

    /// Completes the user's request that `cqe` names and gives its mark and cookie, or does nothing.
    #[inline(always)]
    pub(super) fn complete(&self, freed: &AtomicU64, cqe: &Cqe64) -> Option<(Mark, u64)> {
        let entry = self.entry(cqe);
        let mark = entry.mark();
        if !mark.is_visibly_after(Mark(own(freed))) {
            return None;
        }
        let cookie = entry.cookie();
        freed.store(mark.0, Release);
        Some((mark, cookie))
    }

    /// As [`SendTarget::complete`], for a request that holds a buffer.
    #[inline(always)]
    pub(super) fn complete_lent(
        &self,
        freed: &AtomicU64,
        cqe: &Cqe64,
    ) -> Result<Option<(u64, Option<Buffer>)>, Busy> {
        let entry = self.entry(cqe);
        let (mark, cookie) = (entry.mark(), entry.cookie());
        if !mark.has(Flags::LENT) || mark.serial() <= Mark(freed.load(Relaxed)).serial() {
            return Ok(None);
        }
        let buffer = self.failures.lent.take_oldest()?;
        freed.store(Mark::last_of(mark.serial()).0, Release);
        Ok(Some((cookie, buffer)))
    }

    /// Takes any successful CQE, and gives the request's cookie and the buffer that it held.
    pub(super) fn succeed(&self, freed: &AtomicU64, cqe: &Cqe64) -> Outcome<(u64, Option<Buffer>)> {
        if let Some((_, cookie)) = self.complete(freed, cqe) {
            return Outcome::Done((cookie, None));
        }
        let serial = self.entry(cqe).mark().serial();
        match self.complete_lent(freed, cqe) {
            Ok(Some(done)) => Outcome::Done(done),
            Err(Busy) => Outcome::Later,
            Ok(None) if serial <= Mark(freed.load(Relaxed)).serial() => Outcome::stray(cqe),
            Ok(None) => {
                freed.store(Mark::last_of(serial).0, Release);
                Outcome::Silent
            }
        }
    }

    /// Takes an error CQE.
    #[cold]
    pub(super) fn fail<T>(&self, freed: &AtomicU64, cqe: &Cqe64) -> Outcome<T> {
        let (entry, failures) = (self.entry(cqe), &*self.failures);
        let (mark, cookie) = (entry.mark(), entry.cookie());
        if mark.serial() <= Mark(freed.load(Relaxed)).serial().max(failures.last()) {
            return Outcome::stray(cqe);
        }
        let Ok(mut details) = failures.try_details() else { return Outcome::Later };
        let buffer = if mark.has(Flags::LENT) { failures.lent.take_oldest() } else { Ok(None) };
        let Ok(buffer) = buffer else { return Outcome::Later };
        let (wqes, deferred) = &mut *details;
        let wqe = wqes.get(self.entries.borrow().wrap(cqe.wqe_counter().into()));
        let error = CompletionError::of_request(cqe, wqe, failures.transport);

        if failures.keeps_failed {
            let is_first = failures.first.load(Relaxed) == NO_INDEX;
            if is_first {
                failures.first.store(cqe.wqe_counter().into(), Release);
            }
            failures.last.store(mark.0, Release);
            return if is_first { Outcome::Failed(error) } else { Outcome::Silent };
        }
        freed.store(Mark::last_of(mark.serial()).0, Release);
        let error = deferred.take().unwrap_or(error);
        if mark.has(Flags::PART) {
            *deferred = Some(error);
            Outcome::Silent
        } else if mark.has(Flags::LENT) || !mark.has(Flags::HIDDEN) {
            Outcome::Failed(error.with_cookie(cookie).with_cargo(buffer))
        } else if error.is_flush() {
            Outcome::Silent
        } else {
            Outcome::Failed(error)
        }
    }
}
