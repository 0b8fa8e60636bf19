//! What a receive ring's poster and the poller of its CQ tell each other.
//!
//! WQEs are posted in turns, counted from 0. Each slot of the ring holds the turn at which it is
//! next filled, or was filled if it is outstanding. The poller moves that turn on when the WQE
//! completes, so it can tell a CQE that names an idle slot, at no cost to the poster.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use mlx5_prm::{Cqe64, CqeFormat};

use super::lending::Lender;
use crate::cq::{Completion, CompletionError, Extra, Outcome};
use crate::raw::{CqRing, RecvLinks, Table};

#[derive(Debug)]
pub(super) struct Slot {
    /// Written by the poster.
    pub(super) cookie: AtomicU64,
    /// Written by the poller.
    turn: AtomicU64,
}

#[derive(Debug)]
pub(crate) struct Slots {
    pub(super) table: Table<Slot>,
    /// Written by the poster, ahead of the doorbell record.
    posted: AtomicU64,
    /// How many WQEs may be filled again. Written by the poller.
    freed: AtomicU64,
}

impl Slots {
    fn new(wqes: u32) -> Self {
        let slot = |turn| Slot { cookie: AtomicU64::new(0), turn: AtomicU64::new(turn as u64) };
        Self { table: Table::new(wqes as usize, slot), posted: 0.into(), freed: 0.into() }
    }

    #[inline(always)]
    pub(super) fn set_posted(&self, posted: u64) {
        self.posted.store(posted, Release);
    }

    pub(super) fn freed(&self) -> u64 {
        self.freed.load(Acquire)
    }

    /// The slot that a CQE's counter names, if its WQE is outstanding.
    #[inline(always)]
    fn outstanding(&self, counter: u16) -> Option<&Slot> {
        let slot = self.table.at(counter.into());
        (slot.turn.load(Relaxed) < self.posted.load(Acquire)).then_some(slot)
    }

    /// Starts over, for a ring that has no CQE to come.
    pub(super) fn restart(&self) {
        (0..).zip(self.table.iter()).for_each(|(turn, slot)| slot.turn.store(turn, Relaxed));
        self.freed.store(0, Relaxed);
        self.set_posted(0);
    }
}

/// A ring whose finished WQEs go to the end of a list, in any order.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct List {
    slots: Slots,
    links: RecvLinks,
    /// The end of the list, which is never posted. Written by the poller.
    last: AtomicU32,
}

impl List {
    #[inline(always)]
    fn complete(&self, counter: u16) -> Option<u64> {
        let slot = self.slots.outstanding(counter)?;
        let cookie = slot.cookie.load(Relaxed);
        let index = counter & self.slots.table.mask() as u16;
        self.links.link(self.last.load(Relaxed), index);
        self.last.store(index.into(), Relaxed);
        let freed = self.slots.freed.load(Relaxed) + 1;
        slot.turn.store(freed + self.slots.table.mask() as u64, Relaxed);
        self.slots.freed.store(freed, Release);
        Some(cookie)
    }
}

/// A ring that is filled in order, so a WQE that finishes early waits for those before it.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct Cyclic {
    slots: Slots,
}

impl Cyclic {
    #[inline(always)]
    fn complete(&self, counter: u16) -> Option<u64> {
        let Slots { table, freed, .. } = &self.slots;
        let slot = self.slots.outstanding(counter)?;
        let cookie = slot.cookie.load(Relaxed);
        slot.turn.store(slot.turn.load(Relaxed) + table.len() as u64, Relaxed);
        let mut oldest = freed.load(Relaxed);
        while table.at(oldest as u32).turn.load(Relaxed) != oldest {
            oldest += 1;
        }
        freed.store(oldest, Release);
        Some(cookie)
    }
}

/// Both sides' handle.
#[derive(Debug, Clone)]
pub(crate) enum Tracker {
    List(Arc<List>),
    Cyclic(Arc<Cyclic>),
}

impl Tracker {
    pub(super) fn list(wqes: u32, links: RecvLinks) -> Self {
        Self::List(Arc::new(List { slots: Slots::new(wqes), links, last: (wqes - 1).into() }))
    }

    pub(crate) fn cyclic(wqes: u32) -> Self {
        Self::Cyclic(Arc::new(Cyclic { slots: Slots::new(wqes) }))
    }

    #[inline(always)]
    pub(super) fn slots(&self) -> &Slots {
        match self {
            Self::List(list) => &list.slots,
            Self::Cyclic(cyclic) => &cyclic.slots,
        }
    }

    /// The cookie of the WQE that `counter` names, if it is outstanding.
    #[inline(always)]
    pub(super) fn cookie(&self, counter: u16) -> Option<u64> {
        self.slots().outstanding(counter).map(|slot| slot.cookie.load(Relaxed))
    }

    /// As [`Tracker::cookie`], and frees the WQE.
    #[inline(always)]
    pub(super) fn complete(&self, counter: u16) -> Option<u64> {
        match self {
            Self::List(list) => list.complete(counter),
            Self::Cyclic(cyclic) => cyclic.complete(counter),
        }
    }
}

/// Where a queue's receive CQEs go.
#[derive(Debug, Clone)]
pub(crate) enum RecvRoute {
    None,
    /// To buffers that the user posted.
    Posted(Tracker),
    /// To buffers that the queue owns.
    Lent(Arc<Lender>),
}

impl RecvRoute {
    /// Completes a receive that the user posted and gives its cookie, or does nothing.
    #[inline(always)]
    pub(crate) fn complete(&self, counter: u16) -> Option<u64> {
        match self {
            Self::Posted(tracker) => tracker.complete(counter),
            Self::None | Self::Lent(_) => None,
        }
    }

    /// Takes any successful CQE, which is the current one of `ring`.
    #[inline(always)]
    pub(crate) fn succeed(&self, cqe: &Cqe64, ring: &CqRing) -> Outcome<Completion> {
        if let Self::Lent(lender) = self {
            return lender.succeed(cqe, ring);
        }
        if cqe.format() != CqeFormat::PLAIN {
            return Outcome::corrupt(cqe, "it holds data, which its queue did not ask for");
        }
        let done = |cookie| Outcome::Done(Completion { cookie, cqe: *cqe, extra: Extra::None });
        self.complete(cqe.wqe_counter()).map_or_else(|| Outcome::stray(cqe), done)
    }

    /// Takes an error CQE.
    #[cold]
    pub(crate) fn fail(&self, cqe: &Cqe64) -> Outcome<Completion> {
        let cookie = match self {
            Self::Lent(lender) => lender.fail(cqe),
            _ => self.complete(cqe.wqe_counter()),
        };
        let failed = |cookie| Outcome::Failed(CompletionError::of_receive(cqe).with_cookie(cookie));
        cookie.map_or_else(|| Outcome::stray(cqe), failed)
    }
}
