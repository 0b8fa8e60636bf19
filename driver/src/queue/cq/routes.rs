//! Which queue a CQE belongs to, and how many entries each queue may fill.
//!
//! QP numbers come back, and a dropped queue leaves CQEs behind. So a CQE is routed by its
//! `user_index`, a tag of our own. The tag, the route and the reserved entries stay taken until
//! the CQ has been polled past the queue's destruction.
//!
//! A route's place in the table is its tag modulo the table's size. The table is kept less than
//! half full, so that some tag is free in both CQs of a queue that has two.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use mlx5_prm::{Cqe64, u24};
use zerocopy::IntoBytes;

use super::CqHandle;
use crate::device::Numbered;
use crate::ring::{CqView, Table};
use crate::tracking::{RecvRoute, SendProgress, Tracker};
use crate::values::{Error, Result, lock};

/// Tags lie below this, the `user_index` of a queue that has none.
const TAGS: u32 = 0xff_ffff;

/// A tag's bytes go into the big-endian `user_index` in reverse, so that reading it swaps nothing.
fn user_index(tag: u32) -> u24 {
    u24::new(tag.swap_bytes() >> 8)
}

pub(super) fn tag_of(cqe: &Cqe64) -> u32 {
    cqe.user_index().value().swap_bytes() >> 8
}

/// The tag above the CQE's reserved byte before it, which one load gives.
#[inline(always)]
pub(super) fn tag_word(cqe: &Cqe64) -> u32 {
    const START: usize = Cqe64::USER_INDEX.byte_offset() - 1;
    u32::from_le_bytes(std::array::from_fn(|byte| cqe.as_bytes()[START + byte]))
}

/// The sides of one queue pair that complete on one CQ.
#[derive(Debug, Clone)]
#[repr(align(64))]
pub(super) struct Route {
    /// The [`tag_word`] of its CQEs, if their reserved byte is 0.
    pub(super) word: u32,
    pub(super) send: SendProgress,
    pub(super) recv: RecvRoute,
    /// Of `recv`.
    pub(super) posted: Arc<Tracker>,
}

impl Route {
    fn new(tag: u32, send: SendProgress, recv: RecvRoute) -> Self {
        Self { word: tag << 8, send, posted: recv.posted().clone(), recv }
    }

    /// [`TAGS`] if it is vacant.
    fn tag(&self) -> u32 {
        self.word >> 8
    }

    pub(super) fn is_for(&self, tag: u32) -> bool {
        self.tag() == tag && tag != TAGS
    }
}

/// Completes no CQE.
impl Default for Route {
    fn default() -> Self {
        Self::new(TAGS, SendProgress::default(), RecvRoute::None)
    }
}

/// One side's needs of a CQ.
#[derive(Debug)]
pub(crate) struct Claim {
    pub(crate) cq: CqHandle,
    pub(crate) entries: u64,
    pub(crate) send: Option<SendProgress>,
    pub(crate) recv: RecvRoute,
}

/// Entries reserved in a CQ, and perhaps a route. Drop it only once the queue is destroyed.
#[derive(Debug)]
pub(crate) struct Attachment {
    cq: CqHandle,
    entries: u64,
    tag: Option<u32>,
}

impl Attachment {
    /// Reserves entries for a shared receive queue, whose CQEs come by the routes of its users.
    pub(crate) fn reserve(cq: &CqHandle, entries: u64) -> Result<Self> {
        let routes = &cq.0.routes;
        let mut state = lock(&routes.state);
        state.make_room(entries, &routes.view)?;
        state.reserved += entries;
        Ok(Self { cq: cq.clone(), entries, tag: None })
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let routes = &self.cq.0.routes;
        let mut state = lock(&routes.state);
        state.leaving.push(Leaving { tag: self.tag, entries: self.entries, gone_at: None });
        state.reap_if_drained(&routes.view);
        routes.changed.store(true, Relaxed);
    }
}

/// Routes a new queue's CQEs, on one CQ or two. Returns the `user_index` to give it.
pub(crate) fn attach(first: Claim, second: Option<Claim>) -> Result<Numbered> {
    let mut claims = match second {
        Some(second) if second.cq.is(&first.cq) => {
            vec![Claim { entries: first.entries + second.entries, recv: second.recv, ..first }]
        }
        second => [first].into_iter().chain(second).collect(),
    };
    claims.sort_by_key(|claim| Arc::as_ptr(&claim.cq.0));
    let mut states: Vec<_> = claims.iter().map(|claim| lock(&claim.cq.0.routes.state)).collect();
    for (state, claim) in states.iter_mut().zip(&claims) {
        state.make_room(claim.entries, &claim.cq.0.routes.view)?;
    }
    let from = states[0].next_tag;
    let tag = (from..TAGS)
        .chain(0..from)
        .find(|&tag| states.iter().all(|state| state.is_free(tag)))
        .ok_or_else(|| Error::invalid("the CQ has too many queues"))?;

    let attachments = states.iter_mut().zip(&claims).map(|(state, claim)| {
        state.reserved += claim.entries;
        let send = claim.send.clone().unwrap_or_default();
        state.add(Route::new(tag, send, claim.recv.clone()));
        claim.cq.0.routes.changed.store(true, Relaxed);
        Attachment { cq: claim.cq.clone(), entries: claim.entries, tag: Some(tag) }
    });
    Ok(Numbered::new(user_index(tag), Vec::from_iter(attachments)))
}

/// The routes as the control path keeps them. The poller has a copy of its own.
#[derive(Debug)]
pub(super) struct Routes {
    /// Whether the poller should call [`Routes::update`].
    changed: AtomicBool,
    state: Mutex<State>,
    view: Arc<CqView>,
}

#[derive(Debug)]
struct State {
    reserved: u64,
    /// The tag at each place of the table.
    tags: Vec<Option<u32>>,
    tags_taken: usize,
    next_tag: u32,
    /// Routes that the poller has not yet copied.
    added: HashMap<u32, Route>,
    /// Tags whose routes the poller is to forget.
    removed: HashSet<u32>,
    leaving: Vec<Leaving>,
}

/// A destroyed queue that may still have CQEs in the ring.
#[derive(Debug)]
struct Leaving {
    tag: Option<u32>,
    entries: u64,
    /// The ring index by which they are gone for certain, once the poller has seen this.
    gone_at: Option<u32>,
}

impl Routes {
    pub(super) fn new(view: Arc<CqView>) -> Self {
        let state = State {
            reserved: 0,
            tags: vec![None; 4],
            tags_taken: 0,
            next_tag: 0,
            added: HashMap::new(),
            removed: HashSet::new(),
            leaving: Vec::new(),
        };
        Self { changed: AtomicBool::new(false), state: Mutex::new(state), view }
    }

    #[inline(always)]
    pub(super) fn has_changed(&self) -> bool {
        self.changed.load(Relaxed)
    }

    /// Brings the table of a poller that has come to ring index `index` up to date.
    #[cold]
    pub(super) fn update(&self, table: &mut Table<Route>, index: u32) {
        let mut state = lock(&self.state);
        state.reap_if_drained(&self.view);
        state.reap(|leaving| {
            let gone_at = *leaving.gone_at.get_or_insert(index.wrapping_add(self.view.entries()));
            index.wrapping_sub(gone_at).cast_signed() >= 0
        });

        for tag in std::mem::take(&mut state.removed) {
            *table.at_mut(tag) = Route::default();
        }
        if table.len() < state.tags.len() {
            let nothing = Route::default();
            let old = std::mem::replace(table, Table::new(state.tags.len(), |_| nothing.clone()));
            for route in old.iter().filter(|route| route.tag() != TAGS) {
                *table.at_mut(route.tag()) = route.clone();
            }
        }
        for (tag, route) in std::mem::take(&mut state.added) {
            *table.at_mut(tag) = route;
        }
        self.changed.store(!state.leaving.is_empty(), Relaxed);
    }
}

impl State {
    fn place(&self, tag: u32) -> usize {
        tag as usize % self.tags.len()
    }

    /// A poll that is under way updates its table only for a tag that it lacks. Given one that it
    /// has yet to forget, it would send the new queue's CQEs by the old route.
    fn is_free(&self, tag: u32) -> bool {
        self.tags[self.place(tag)].is_none() && !self.removed.contains(&tag)
    }

    /// Sees to it that there are `entries` free entries, and room for another tag.
    fn make_room(&mut self, entries: u64, view: &CqView) -> Result<()> {
        self.reap_if_drained(view);
        let capacity = u64::from(view.entries() - CqView::SPARE);
        let free = capacity - self.reserved;
        if entries > free {
            let held: u64 = self.leaving.iter().map(|leaving| leaving.entries).sum();
            return Err(Error::cq_too_small(entries, free, capacity, held));
        }
        if 2 * (self.tags_taken + 1) >= self.tags.len() {
            let doubled = vec![None; 2 * self.tags.len()];
            for tag in std::mem::replace(&mut self.tags, doubled).into_iter().flatten() {
                let place = self.place(tag);
                self.tags[place] = Some(tag);
            }
        }
        Ok(())
    }

    fn add(&mut self, route: Route) {
        let place = self.place(route.tag());
        self.tags[place] = Some(route.tag());
        self.tags_taken += 1;
        self.next_tag = route.tag() + 1;
        self.added.insert(route.tag(), route);
    }

    fn reap_if_drained(&mut self, view: &CqView) {
        if !self.leaving.is_empty() && view.is_drained() {
            self.reap(|_| true);
        }
    }

    /// Frees what the leaving queues held, for those that have no CQE left.
    fn reap(&mut self, mut is_gone: impl FnMut(&mut Leaving) -> bool) {
        let gone: Vec<_> = self.leaving.extract_if(.., |leaving| is_gone(leaving)).collect();
        for leaving in gone {
            self.reserved -= leaving.entries;
            let Some(tag) = leaving.tag else { continue };
            let place = self.place(tag);
            self.tags[place] = None;
            self.tags_taken -= 1;
            if self.added.remove(&tag).is_none() {
                self.removed.insert(tag);
            }
        }
    }
}
