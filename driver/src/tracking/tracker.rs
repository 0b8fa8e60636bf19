//! What a receive ring's poster and the poller of its CQ tell each other.
//!
//! WQEs are posted in turns, counted from 0. The poller gives each WQE that is finished a later
//! turn: on a list the next that has none, at once, and on a cyclic ring the one a lap later, once
//! all before it are finished too. A WQE is outstanding if its turn has been posted. So on a list a
//! completion costs the same in any order. Every cache line here has one writer.

#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::ring::{AtomicU32, AtomicU64, Line, Link, Scaled, Table, TableRef, own};

/// In a cyclic ring's slots: the oldest WQE, with finished ones waiting behind it.
const BLOCKING: u64 = 1 << 62;
/// In a cyclic ring's slots: finished, and waiting for those before it.
const FINISHED: u64 = 1 << 61;

/// Written by the poller.
#[derive(Debug)]
pub(crate) struct Slot {
    /// Of the WQE at this position: the turn in which it was or will be posted.
    turn: AtomicU64,
    /// Of the turn at this position: the WQE that it fills. Only a list changes it.
    wqe: AtomicU32,
    /// Of the WQE at this position. It never changes, and is quicker to load than to make.
    pub(crate) link: Link,
}

impl Slot {
    #[inline(always)]
    pub(crate) fn wqe(&self) -> Scaled {
        Scaled::from_scaled(self.wqe.load(Relaxed) as usize)
    }
}

/// A turn's number is kept scaled, so that it is also a position in the tables.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Turn(u64);

impl Turn {
    const STEP: u64 = Scaled::STEP as u64;

    #[inline(always)]
    pub(crate) fn position(self) -> Scaled {
        Scaled::from_scaled(self.0 as usize)
    }

    #[inline(always)]
    pub(crate) fn number(self) -> u64 {
        self.0 / Self::STEP
    }

    #[inline(always)]
    pub(crate) fn next(self) -> Self {
        Self(self.0 + Self::STEP)
    }

    /// How many turns after `earlier` it comes.
    #[inline(always)]
    pub(crate) fn since(self, earlier: Self) -> u64 {
        (self.0 - earlier.0) / Self::STEP
    }

    #[inline(always)]
    pub(crate) fn back(self, turns: u64) -> Self {
        Self(self.0 - turns * Self::STEP)
    }
}

/// Its two tables are as long as the ring.
#[derive(Debug)]
pub(crate) struct Tracker {
    /// By WQE. Written by the poster.
    cookies: Table<AtomicU64>,
    slots: Table<Slot>,
    /// The turns of one lap.
    lap: u64,
    pub(super) is_list: bool,
    /// The first turn that has not been posted. Written by the poster, ahead of the doorbell record.
    posted: Line<AtomicU64>,
    poller: Line<PollerWords>,
}

#[derive(Debug)]
struct PollerWords {
    /// The first turn that has no WQE.
    assigned: AtomicU64,
    /// How many WQEs are [`FINISHED`].
    waiting: AtomicU64,
}

impl Tracker {
    pub(crate) fn new(wqes: u32, is_list: bool) -> Self {
        let (len, lap) = (wqes as usize, u64::from(wqes) * Turn::STEP);
        let slot = |at: usize| Slot {
            turn: AtomicU64::new((at * Scaled::STEP) as u64),
            wqe: AtomicU32::new((at * Scaled::STEP) as u32),
            link: Link::to(at),
        };
        Self {
            cookies: Table::zeroed(len),
            slots: Table::new(len, slot),
            lap,
            is_list,
            posted: Line::default(),
            poller: Line(PollerWords { assigned: AtomicU64::new(lap), waiting: AtomicU64::new(0) }),
        }
    }

    /// The length of the ring. Every WQE that a slot names is within it.
    pub(crate) fn wqes(&self) -> usize {
        self.cookies.len()
    }

    #[inline(always)]
    pub(crate) fn cookies(&self) -> TableRef<'_, AtomicU64> {
        self.cookies.borrow()
    }

    #[inline(always)]
    pub(crate) fn slots(&self) -> TableRef<'_, Slot> {
        self.slots.borrow()
    }

    #[inline(always)]
    pub(crate) fn posted(&self) -> Turn {
        Turn(self.posted.load(Acquire))
    }

    #[inline(always)]
    pub(crate) fn set_posted(&self, posted: Turn) {
        self.posted.store(posted.0, Release);
    }

    /// The first turn that has no WQE. Those of the turns before it are free, or have been filled.
    #[inline(always)]
    pub(crate) fn assigned(&self) -> Turn {
        Turn(self.poller.assigned.load(Acquire))
    }

    /// Starts over, for a cyclic ring that has nothing outstanding.
    pub(crate) fn restart(&self) {
        self.set_posted(Turn(0));
        self.slots.iter().for_each(|slot| slot.turn.store(slot.wqe.load(Relaxed).into(), Relaxed));
        self.poller.assigned.store(self.lap, Release);
    }

    /// Frees the WQE of a list that a CQE's counter names and gives its cookie, if it is outstanding.
    #[inline(always)]
    pub(super) fn complete_on_list(&self, counter: Scaled) -> Option<u64> {
        let (slots, posted) = (self.slots(), self.posted());
        let (wqe, turn, cookie) = self.find(slots, counter);
        if posted.0 <= own(turn) {
            return None;
        }
        let (cookie, next) = (cookie.load(Relaxed), self.poller.assigned.load(Relaxed));
        turn.store(next, Relaxed);
        let slot = self.slots().wrap_scaled(Turn(next).position());
        // SAFETY: the position was wrapped for this table.
        unsafe { slots.get_scaled(slot) }.wqe.store(wqe.times(Scaled::STEP) as u32, Relaxed);
        self.assign_one();
        Some(cookie)
    }

    /// The same on a cyclic ring, if the WQE is the oldest and none waits behind it.
    #[inline(always)]
    pub(crate) fn complete_oldest(&self, counter: Scaled) -> Option<u64> {
        let (_, turn, cookie) = self.find(self.slots(), counter);
        let last = turn.load(Relaxed);
        let next = last + self.lap;
        if next != own(&self.poller.assigned) || Turn(last) >= self.posted() {
            return None;
        }
        let cookie = cookie.load(Relaxed);
        turn.store(next, Relaxed);
        self.assign_one();
        Some(cookie)
    }

    /// Frees the WQE that a CQE's counter names and gives its cookie, if it is outstanding.
    #[inline]
    pub(crate) fn complete(&self, counter: Scaled) -> Option<u64> {
        if self.is_list {
            return self.complete_on_list(counter);
        }
        let (_, turn, cookie) = self.find(self.slots(), counter);
        if Turn(turn.load(Relaxed) & !BLOCKING) >= self.posted() {
            return None;
        }
        let (cookie, PollerWords { assigned, waiting }) = (cookie.load(Relaxed), &*self.poller);
        turn.store(FINISHED, Relaxed);
        let (mut next, mut count) = (Turn(assigned.load(Relaxed)), waiting.load(Relaxed) + 1);
        loop {
            let oldest = &self.slots().at_scaled(next.position()).turn;
            let turn = oldest.load(Relaxed);
            if turn != FINISHED {
                oldest.store(if count > 0 { turn | BLOCKING } else { turn }, Relaxed);
                break;
            }
            oldest.store(next.0, Relaxed);
            (next, count) = (next.next(), count - 1);
        }
        waiting.store(count, Relaxed);
        assigned.store(next.0, Release);
        Some(cookie)
    }

    /// Loads the count anew, so that the compiler makes one instruction of it.
    #[inline(always)]
    fn assign_one(&self) {
        self.poller.assigned.store(self.poller.assigned.load(Relaxed) + Turn::STEP, Release);
    }

    /// The WQE that a CQE's counter names, its turn and its cookie.
    #[inline(always)]
    fn find<'a>(
        &'a self,
        slots: TableRef<'a, Slot>,
        counter: Scaled,
    ) -> (Scaled, &'a AtomicU64, &'a AtomicU64) {
        let wqe = slots.wrap_scaled(counter);
        // SAFETY: the tables have the same length, to which the position was wrapped.
        unsafe { (wqe, &slots.get_scaled(wqe).turn, self.cookies().get_scaled(wqe)) }
    }
}
