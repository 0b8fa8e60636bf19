//! What a receive ring's poster and the poller of its CQ tell each other.
//!
//! WQEs are posted in turns, and a table as long as the ring says which WQE each turn fills. The
//! turns from `freed` up to `posted` are outstanding. While WQEs complete in the order of their
//! turns the table never changes, and neither do the links of a list: completing one is a
//! comparison and an increment. One that completes early marks the turns that then need more.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::ring::{Counter, RecvLinks, Table, TableRef};

#[derive(Debug)]
pub(crate) struct Turn {
    /// Written by the poster; and by the poller, while the turn is outstanding.
    pub(crate) cookie: AtomicU64,
    /// Of its WQE in the ring, in bytes. Written by the poller.
    pub(crate) offset: AtomicU32,
    /// The index of its WQE with its bytes swapped, as in a CQE, and the flags below. For the poller alone.
    wqe: AtomicU32,
}

impl Turn {
    /// Turns are counted in these steps, so that a count is also an offset into the table.
    pub(crate) const STEP: u64 = size_of::<Self>() as u64;
    /// Freeing it takes more than an increment.
    const DETOUR: u32 = 1 << 16;
    /// On a cyclic ring: complete, and waiting for the turns before it.
    const DONE: u32 = 1 << 17;

    fn index(&self) -> u16 {
        (self.wqe.load(Relaxed) as u16).swap_bytes()
    }

    /// Also clears the flags.
    fn set_index(&self, index: u16) {
        self.wqe.store(index.swap_bytes().into(), Relaxed);
    }

    fn has(&self, flag: u32) -> bool {
        self.wqe.load(Relaxed) & flag != 0
    }

    fn mark(&self, flag: u32) {
        self.wqe.store(self.wqe.load(Relaxed) | flag, Relaxed);
    }
}

/// What becomes of a WQE that completes early. Written by the poller.
#[derive(Debug)]
enum Disorder {
    /// It changes places with the oldest, and is free at once.
    List { links: RecvLinks, places: Table<AtomicU32> },
    /// It waits for those before it.
    Cyclic { waiting: AtomicU32 },
}

#[derive(Debug)]
pub(crate) struct Tracker {
    turns: Table<Turn>,
    /// The bits of a CQE's counter that are the WQE's index.
    mask: u16,
    /// The same, with its bytes swapped.
    swapped_mask: u32,
    stride: u32,
    /// Written by the poster, ahead of the doorbell record.
    posted: AtomicU64,
    /// Written by the poller.
    freed: AtomicU64,
    disorder: Disorder,
}

impl Tracker {
    pub(crate) fn list(wqes: u32, stride: usize, links: RecvLinks) -> Self {
        let places = Table::new(wqes as usize, |index| AtomicU32::new(index as u32));
        Self { disorder: Disorder::List { links, places }, ..Self::cyclic(wqes, stride) }
    }

    pub(crate) fn cyclic(wqes: u32, stride: usize) -> Self {
        let turn = |index| Turn {
            cookie: 0.into(),
            offset: AtomicU32::new((index * stride) as u32),
            wqe: AtomicU32::new((index as u16).swap_bytes().into()),
        };
        let mask = (wqes - 1) as u16;
        Self {
            turns: Table::new(wqes as usize, turn),
            mask,
            swapped_mask: mask.swap_bytes().into(),
            stride: stride as u32,
            posted: 0.into(),
            freed: 0.into(),
            disorder: Disorder::Cyclic { waiting: 0.into() },
        }
    }

    /// Whether every turn's offset is that of a WQE in a ring of this shape, now and later.
    pub(crate) fn is_for(&self, wqes: u32, stride: usize) -> bool {
        (self.turns.len(), self.stride as usize) == (wqes as usize, stride)
    }

    #[inline(always)]
    pub(crate) fn turns(&self) -> TableRef<'_, Turn> {
        self.turns.borrow()
    }

    #[inline(always)]
    pub(crate) fn posted(&self) -> u64 {
        self.posted.load(Acquire)
    }

    #[inline(always)]
    pub(crate) fn set_posted(&self, posted: u64) {
        self.posted.store(posted, Release);
    }

    #[inline(always)]
    pub(crate) fn freed(&self) -> u64 {
        self.freed.load(Acquire)
    }

    /// Starts over, for a cyclic ring that has nothing outstanding.
    pub(crate) fn restart(&self) {
        self.set_posted(0);
        self.freed.store(0, Release);
    }

    /// Frees the WQE that a CQE's counter names and gives its cookie, if that is simple.
    #[inline(always)]
    pub(crate) fn complete_in_order(&self, counter: Counter) -> Option<u64> {
        let oldest = self.freed.load(Relaxed);
        let turn = self.turn(oldest);
        if oldest >= self.posted()
            || turn.wqe.load(Relaxed) != counter.swapped() & self.swapped_mask
        {
            return None;
        }
        let cookie = turn.cookie.load(Relaxed);
        self.freed.store(oldest + Turn::STEP, Release);
        Some(cookie)
    }

    /// Frees the WQE that a CQE's counter names and gives its cookie, if it is outstanding.
    #[inline(always)]
    pub(crate) fn complete(&self, counter: Counter) -> Option<u64> {
        self.complete_in_order(counter).or_else(|| self.complete_in_general(counter.get()))
    }

    /// As [`Tracker::complete`], but leaves the WQE outstanding.
    #[inline]
    pub(crate) fn cookie(&self, counter: u16) -> Option<u64> {
        self.find(counter).map(|at| self.turn(at).cookie.load(Relaxed))
    }

    #[inline(always)]
    fn turn(&self, at: u64) -> &Turn {
        self.turns().at_offset(at as usize)
    }

    /// The turn of the WQE that a CQE's counter names, if it is outstanding.
    #[inline]
    fn find(&self, counter: u16) -> Option<u64> {
        let place = match &self.disorder {
            Disorder::List { places, .. } => places.at(counter.into()).load(Relaxed),
            Disorder::Cyclic { .. } => counter.into(),
        };
        let oldest = self.freed.load(Relaxed);
        let ahead = u64::from(place).wrapping_sub(oldest / Turn::STEP) & u64::from(self.mask);
        let at = oldest + ahead * Turn::STEP;
        (at < self.posted() && !self.turn(at).has(Turn::DONE)).then_some(at)
    }

    fn complete_in_general(&self, counter: u16) -> Option<u64> {
        let (at, mut oldest) = (self.find(counter)?, self.freed.load(Relaxed));
        let cookie = self.turn(at).cookie.load(Relaxed);
        match &self.disorder {
            Disorder::List { links, places } => {
                let index = counter & self.mask;
                let assign = |at: u64, index: u16| {
                    self.turn(at).set_index(index);
                    self.turn(at).offset.store(u32::from(index) * self.stride, Relaxed);
                    places.at(index.into()).store((at / Turn::STEP) as u32, Relaxed);
                };
                if at != oldest {
                    assign(at, self.turn(oldest).index());
                    self.turn(at).cookie.store(self.turn(oldest).cookie.load(Relaxed), Relaxed);
                    // The links to these turns' WQEs are now wrong. Each is mended when the turn is
                    // freed, as the device may until then be reading the WQE that holds it.
                    for stale in [oldest + Turn::STEP, at, at + Turn::STEP] {
                        self.turn(stale).mark(Turn::DETOUR);
                    }
                }
                assign(oldest, index);
                links.link(self.turn(oldest.wrapping_sub(Turn::STEP)).index(), index);
                oldest += Turn::STEP;
            }
            Disorder::Cyclic { waiting } => {
                self.turn(at).mark(Turn::DONE);
                let mut count = waiting.load(Relaxed) + 1;
                while let turn = self.turn(oldest)
                    && turn.has(Turn::DONE)
                {
                    turn.set_index(turn.index());
                    (oldest, count) = (oldest + Turn::STEP, count - 1);
                }
                if count > 0 {
                    self.turn(oldest).mark(Turn::DETOUR);
                }
                waiting.store(count, Relaxed);
            }
        }
        self.freed.store(oldest, Release);
        Some(cookie)
    }
}
