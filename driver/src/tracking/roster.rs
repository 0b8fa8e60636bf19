//! The queues of one CQ: how many entries each may fill, and when a dropped one is gone for good.
//!
//! All of this is the control path's work. The poller only counts the entries that it has consumed.
//!
//! A destroyed queue has written its last CQE, so its CQEs lie before the index that the device
//! has then reached. Once the poller is past that index, the queue's entries are free and its
//! routes are closed. A faulty device could still name it in a later CQE, and the poller could be
//! following the route just as it closes. So the routes are emptied only once the poller is also
//! past the index that the device had reached at the closing. On an idle CQ both happen at once.

#![allow(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::{Arc, Mutex};

use super::progress::{Entry, Failures, SendProgress, SendTarget};
use super::receives::RecvTarget;
use super::routes::CqId;
use super::tags::Tag;
use crate::ring::{Extent, Table, fence};
use crate::values::{Error, Result, lock};

/// The most entries that the tables of one allocation have together, unless one table has more.
const SLAB_ENTRIES: usize = 1 << 14;

pub(crate) struct Roster {
    pub(super) id: CqId,
    /// How many seats are taken, by which the poller judges whether to prefetch.
    pub(super) seats: AtomicUsize,
    state: Mutex<State>,
}

struct State {
    capacity: u64,
    /// Whether queues may reserve more than that.
    overcommits: bool,
    extent: Box<dyn Extent>,
    reserved: u64,
    /// The part of `reserved` that `leaving` holds.
    held: u64,
    /// An index that the device is known to have reached.
    produced: u64,
    /// Destroyed queues, oldest first, each with the index before which its CQEs lie.
    leaving: VecDeque<(u64, Tenant)>,
    /// Queues whose routes are closed, each with the index from which no poller follows them.
    closed: VecDeque<(u64, Tenant)>,
    /// Unused tables for send queues, by length.
    spare: HashMap<usize, Vec<Table<Entry>>>,
}

/// What one queue has of a CQ.
#[derive(Debug, Default)]
struct Tenant {
    entries: u64,
    sends: Option<(Arc<Tag>, SendProgress)>,
    receives: Option<Arc<Tag>>,
}

impl Tenant {
    fn close(&self) {
        self.sends.iter().for_each(|(tag, _)| tag.routes.0.route.close());
        self.receives.iter().for_each(|tag| tag.routes.1.close());
    }

    /// Gives the table of its send queue.
    ///
    /// # Safety
    ///
    /// As for [`Route::empty`](super::routes::Route::empty).
    unsafe fn empty(self) -> Option<Table<Entry>> {
        // SAFETY: a tenant holds the tag of each route that it has opened.
        unsafe {
            self.receives.iter().for_each(|tag| drop(tag.routes.1.empty()));
            self.sends.map(|(tag, _)| tag.routes.0.route.empty().entries)
        }
    }
}

impl Roster {
    pub(crate) fn new(capacity: u32, extent: impl Extent + 'static) -> Arc<Self> {
        Arc::new(Self {
            id: CqId::new(),
            seats: AtomicUsize::new(0),
            state: Mutex::new(State {
                capacity: capacity.into(),
                overcommits: false,
                extent: Box::new(extent),
                reserved: 0,
                held: 0,
                produced: 0,
                leaving: VecDeque::new(),
                closed: VecDeque::new(),
                spare: HashMap::new(),
            }),
        })
    }

    /// Lets queues reserve any number of entries from now on.
    pub(crate) fn overcommit(&self) {
        lock(&self.state).overcommits = true;
    }

    /// Has `exchange` move the CQ to a ring for `capacity` completions, in which each unread CQE is
    /// one index later. No other thread looks at either ring meanwhile.
    pub(super) fn resize<E: Extent + 'static>(
        &self,
        capacity: u32,
        exchange: impl FnOnce() -> Result<E>,
    ) -> Result<()> {
        let state = &mut *lock(&self.state);
        self.reap(state);
        let unread = self.produced(state) - state.extent.consumed();
        let least = if state.overcommits { unread } else { unread.max(state.reserved) };
        if u64::from(capacity) < least {
            return Err(Error::at_least("the capacity, for what the CQ has now,", least));
        }
        (state.extent, state.capacity) = (Box::new(exchange()?), capacity.into());
        state.produced += 1;
        state.leaving.iter_mut().chain(&mut state.closed).for_each(|(index, _)| *index += 1);
        Ok(())
    }

    /// Reserves entries for a new queue.
    pub(crate) fn reserve(self: &Arc<Self>, entries: u64) -> Result<Seat> {
        let mut state = lock(&self.state);
        self.reap(&mut state);
        let free = state.capacity.saturating_sub(state.reserved);
        if entries > free && !state.overcommits {
            return Err(Error::cq_too_small(entries, free, state.capacity, state.held));
        }
        state.reserved += entries;
        self.seats.fetch_add(1, Relaxed);
        Ok(Seat { roster: self.clone(), tenant: Tenant { entries, ..Tenant::default() } })
    }

    /// An index past every CQE that was written before this call. Each entry is looked at about
    /// once, however often this is asked.
    fn produced(&self, state: &mut State) -> u64 {
        loop {
            let mut index = state.produced.max(state.extent.consumed());
            while let span @ 1.. = state.extent.span(index) {
                index += span;
            }
            state.produced = index;
            // An entry of a later lap looks unwritten too, but only if the poller has passed it.
            fence(Acquire);
            if state.extent.consumed() <= index {
                return index;
            }
        }
    }

    fn reap(&self, state: &mut State) {
        let consumed = state.extent.consumed();
        let is_past = |(index, _): &mut (u64, Tenant)| *index <= consumed;
        let gone: Vec<_> = std::iter::from_fn(|| state.leaving.pop_front_if(is_past)).collect();
        if !gone.is_empty() {
            gone.iter().for_each(|(_, tenant)| tenant.close());
            // A poller that has still found a route open did so for a CQE that the scan will find.
            fence(SeqCst);
            let produced = self.produced(state);
            for (_, tenant) in gone {
                state.reserved -= tenant.entries;
                state.held -= tenant.entries;
                state.closed.push_back((produced, tenant));
            }
        }
        while let Some((_, tenant)) = state.closed.pop_front_if(is_past) {
            // SAFETY: the poller has consumed all that was written before the closing.
            if let Some(table) = unsafe { tenant.empty() } {
                table.iter().for_each(Entry::clear);
                state.spare.entry(table.len()).or_default().push(table);
            }
        }
    }
}

impl Drop for Roster {
    fn drop(&mut self) {
        let State { leaving, closed, .. } = &mut *lock(&self.state);
        for (_, tenant) in leaving.drain(..).chain(closed.drain(..)) {
            tenant.close();
            // SAFETY: the poller keeps the roster, so it is gone.
            drop(unsafe { tenant.empty() });
        }
    }
}

impl fmt::Debug for Roster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Roster").field("seats", &self.seats).finish_non_exhaustive()
    }
}

/// Entries reserved in a CQ, and the routes that lead from it to one queue. Drop it only once the
/// queue is destroyed.
#[derive(Debug)]
pub(crate) struct Seat {
    roster: Arc<Roster>,
    tenant: Tenant,
}

impl Seat {
    /// Opens the send route of `tag`, for a ring of `blocks`.
    pub(crate) fn route_sends(
        &mut self,
        tag: &Arc<Tag>,
        blocks: usize,
        context: u64,
        failures: Failures,
    ) -> SendProgress {
        let entries = {
            let mut state = lock(&self.roster.state);
            let spare = state.spare.entry(blocks).or_default();
            if spare.is_empty() {
                // As many as there are queues, so that a CQ with one queue wastes nothing.
                let count = self.roster.seats.load(Relaxed).min(SLAB_ENTRIES / blocks).max(1);
                spare.extend(Table::many(count, blocks, |_| Entry::default()));
            }
            spare.pop().expect("it was just filled")
        };
        let (route, failures) = (tag.routes.0, Arc::new(failures));
        let target = SendTarget { entries: entries.clone(), context, failures: failures.clone() };
        route.freed.store(0, Relaxed);
        // SAFETY: a tag is new for each queue, which opens each of its routes once.
        unsafe { route.route.open(self.roster.id, 0, target) };
        let progress = SendProgress::new(entries, &route.freed, failures);
        assert!(self.tenant.sends.replace((tag.clone(), progress.clone())).is_none());
        progress
    }

    /// Opens the receive route of `tag`.
    pub(crate) fn route_receives(&mut self, tag: &Arc<Tag>, target: RecvTarget) {
        // SAFETY: as in `route_sends`.
        unsafe { tag.routes.1.open(self.roster.id, target.queue.kind(), target) };
        assert!(self.tenant.receives.replace(tag.clone()).is_none());
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let tenant = std::mem::take(&mut self.tenant);
        // So that the queue's ring goes now, and not when the CQ has been polled.
        tenant.sends.iter().for_each(|(_, progress)| progress.let_go_of_ring());
        self.roster.seats.fetch_sub(1, Relaxed);
        let mut state = lock(&self.roster.state);
        let produced = self.roster.produced(&mut state);
        state.held += tenant.entries;
        state.leaving.push_back((produced, tenant));
        self.roster.reap(&mut state);
    }
}
