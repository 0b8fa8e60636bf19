//! What a receive ring's poster and the poller of its CQ tell each other.
//!
//! WQEs are posted in turns, counted from 0. The poller gives each WQE that is finished a later
//! turn: on a list the next that has none, at once, and on a cyclic ring the one a lap later, once
//! all before it are finished too. A WQE is outstanding if its turn has been posted. So on a list a
//! completion costs the same in any order. Every cache line here has one writer.

#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::ring::{AtomicU16, AtomicU64, Line, Table, TableRef};

/// In a cyclic ring's `turns`: the oldest WQE, with finished ones waiting behind it.
const BLOCKING: u64 = 1 << 62;
/// In a cyclic ring's `turns`: finished, and waiting for those before it.
const FINISHED: u64 = 1 << 61;

/// Its three tables are as long as the ring.
#[derive(Debug)]
pub(crate) struct Tracker {
    /// By WQE. Written by the poster.
    cookies: Table<AtomicU64>,
    /// By WQE: the turn in which it was or will be posted. For the poller alone.
    turns: Table<AtomicU64>,
    /// By turn: the WQE that it fills. Written by the poller, and only for a list.
    order: Table<AtomicU16>,
    wqes: u64,
    pub(super) is_list: bool,
    /// How many turns have been posted. Written by the poster, ahead of the doorbell record.
    posted: Line<AtomicU64>,
    poller: Line<PollerWords>,
}

#[derive(Debug)]
struct PollerWords {
    /// How many turns have a WQE.
    assigned: AtomicU64,
    /// How many WQEs are [`FINISHED`].
    waiting: AtomicU64,
}

impl Tracker {
    pub(crate) fn new(wqes: u32, is_list: bool) -> Self {
        let len = wqes as usize;
        Self {
            cookies: Table::zeroed(len),
            turns: Table::new(len, |wqe| AtomicU64::new(wqe as u64)),
            order: Table::new(len, |turn| AtomicU16::new(turn as u16)),
            wqes: wqes.into(),
            is_list,
            posted: Line::default(),
            poller: Line(PollerWords { assigned: AtomicU64::new(wqes.into()), waiting: 0.into() }),
        }
    }

    /// The length of the ring. Every WQE that [`Tracker::order`] names is less.
    pub(crate) fn wqes(&self) -> usize {
        self.cookies.len()
    }

    #[inline(always)]
    pub(crate) fn cookies(&self) -> TableRef<'_, AtomicU64> {
        self.cookies.borrow()
    }

    #[inline(always)]
    pub(crate) fn order(&self) -> TableRef<'_, AtomicU16> {
        self.order.borrow()
    }

    #[inline(always)]
    pub(crate) fn posted(&self) -> u64 {
        self.posted.load(Acquire)
    }

    #[inline(always)]
    pub(crate) fn set_posted(&self, posted: u64) {
        self.posted.store(posted, Release);
    }

    /// How many turns have a WQE that is free to be filled, or has been.
    #[inline(always)]
    pub(crate) fn assigned(&self) -> u64 {
        self.poller.assigned.load(Acquire)
    }

    /// Starts over, for a cyclic ring that has nothing outstanding.
    pub(crate) fn restart(&self) {
        self.set_posted(0);
        self.turns.iter().zip(0..).for_each(|(turn, first)| turn.store(first, Relaxed));
        self.poller.assigned.store(self.wqes, Release);
    }

    /// Frees the WQE of a list that a CQE's counter names and gives its cookie, if it is outstanding.
    #[inline(always)]
    pub(super) fn complete_on_list(&self, counter: u16) -> Option<u64> {
        let (wqe, turn, cookie) = self.find(counter);
        if turn.load(Relaxed) >= self.posted() {
            return None;
        }
        let (cookie, next) = (cookie.load(Relaxed), self.poller.assigned.load(Relaxed));
        turn.store(next, Relaxed);
        // SAFETY: the tables have the same length.
        let place = unsafe { self.order.borrow().get(self.turns.borrow().wrap(next as usize)) };
        place.store(wqe as u16, Relaxed);
        self.poller.assigned.store(next + 1, Release);
        Some(cookie)
    }

    /// The same on a cyclic ring, if the WQE is the oldest and none waits behind it.
    #[inline(always)]
    pub(crate) fn complete_oldest(&self, counter: u16) -> Option<u64> {
        let (_, turn, cookie) = self.find(counter);
        let (last, next) = (turn.load(Relaxed), self.poller.assigned.load(Relaxed));
        if last >= self.posted() || last + self.wqes != next {
            return None;
        }
        let cookie = cookie.load(Relaxed);
        turn.store(next, Relaxed);
        self.poller.assigned.store(next + 1, Release);
        Some(cookie)
    }

    /// Frees the WQE that a CQE's counter names and gives its cookie, if it is outstanding.
    #[inline]
    pub(crate) fn complete(&self, counter: u16) -> Option<u64> {
        if self.is_list {
            return self.complete_on_list(counter);
        }
        let (_, turn, cookie) = self.find(counter);
        if turn.load(Relaxed) & !BLOCKING >= self.posted() {
            return None;
        }
        let (cookie, PollerWords { assigned, waiting }) = (cookie.load(Relaxed), &*self.poller);
        turn.store(FINISHED, Relaxed);
        let (mut next, mut count) = (assigned.load(Relaxed), waiting.load(Relaxed) + 1);
        loop {
            let oldest = self.turns.at(next as usize);
            let turn = oldest.load(Relaxed);
            if turn != FINISHED {
                oldest.store(if count > 0 { turn | BLOCKING } else { turn }, Relaxed);
                break;
            }
            oldest.store(next, Relaxed);
            (next, count) = (next + 1, count - 1);
        }
        waiting.store(count, Relaxed);
        assigned.store(next, Release);
        Some(cookie)
    }

    /// The WQE that a CQE's counter names, its turn and its cookie.
    #[inline(always)]
    fn find(&self, counter: u16) -> (usize, &AtomicU64, &AtomicU64) {
        let wqe = self.turns.borrow().wrap(counter.into());
        // SAFETY: the tables have the same length, to which the index was wrapped.
        unsafe { (wqe, self.turns.borrow().get(wqe), self.cookies.borrow().get(wqe)) }
    }
}
