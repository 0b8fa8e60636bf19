//! Keeping a key request from the heir of its key.
//!
//! A UMR names its key by index alone, and firmware gives the index of a destroyed key to the next
//! one, which may be the kernel's. A request is `Copy` and may sit in a program, or in a ring, for
//! any time. So two things must hold.
//!
//! - A request is posted only while its key lives. It carries a [`Lease`], which says whether it does.
//! - A key is destroyed only when no queue can still run a request for it. Each post is noted, and
//!   the key's [`Tenancy`] stops the queues that have not come to theirs.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::{fmt, mem};

use super::{Device, FirmwareObject};
use crate::values::{lock, log};

/// A place in a send queue.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Position {
    /// The request's number, which never wraps.
    pub(crate) request: u64,
    /// The ring index after its WQE.
    pub(crate) end: u16,
}

/// What a key needs of a queue that has been given a request for it.
pub(crate) trait SendQueue: Send + Sync {
    /// Whether the request is known to be over, without asking the device.
    fn has_completed(&self, at: Position) -> bool;

    /// Sees to it that the request has run or never will, and says whether that worked.
    fn settle(&self, at: Position) -> bool;
}

/// A QP as keys see it. It holds nothing once the QP has been destroyed.
pub(crate) struct Watch {
    /// See [`key_space`].
    space: usize,
    state: Mutex<Option<Watched>>,
}

struct Watched {
    queue: Arc<dyn SendQueue>,
    /// Dropped keys that must outlive the QP, as it could not be stopped.
    orphans: Vec<Arc<FirmwareObject>>,
}

/// Dropped once the QP has been destroyed.
struct Vigil(Arc<Watch>);

impl Drop for Vigil {
    fn drop(&mut self) {
        let watched = lock(&self.0.state).take();
        drop(watched);
    }
}

impl fmt::Debug for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watch").finish_non_exhaustive()
    }
}

impl Watch {
    pub(crate) fn new(qp: &FirmwareObject, queue: impl SendQueue + 'static) -> Arc<Self> {
        let watched = Watched { queue: Arc::new(queue), orphans: Vec::new() };
        let watch = Arc::new(Self { space: key_space(qp.device()), state: Some(watched).into() });
        qp.0.keep(Vigil(watch.clone()));
        watch
    }

    fn has_completed(&self, at: Position) -> bool {
        lock(&self.state).as_ref().is_none_or(|watched| watched.queue.has_completed(at))
    }

    fn settle(&self, at: Position, key: &Arc<FirmwareObject>) {
        // Not under the lock, which posting takes.
        let queue = lock(&self.state).as_ref().map(|watched| watched.queue.clone());
        if queue.is_some_and(|queue| !queue.has_completed(at) && !queue.settle(at))
            && let Some(watched) = &mut *lock(&self.state)
        {
            log!(
                warn,
                "a QP with a request for a dropped key cannot be stopped, so the key lives as long as the QP"
            );
            watched.orphans.push(key.clone());
        }
    }
}

/// What is known of the key that has the slot. Slots are reused and never freed, so there are as
/// many as there have been such keys at one time.
#[derive(Default)]
struct Slot {
    /// How many keys have had it and gone.
    generation: u64,
    /// See [`key_space`].
    space: usize,
    /// Requests that may not have completed, oldest first.
    posts: Vec<(Arc<Watch>, Position)>,
}

static VACANT: Mutex<Vec<&'static Mutex<Slot>>> = Mutex::new(Vec::new());

/// Differs between two live devices, unless they adopted one domain and so share its keys. Within a
/// device, the card itself refuses a request from another domain.
fn key_space(device: &Device) -> usize {
    device.0.backend.adopted_domain().unwrap_or(Arc::as_ptr(&device.0).addr())
}

/// A request's claim to a key, which ends when the key's handle is dropped.
#[derive(Clone, Copy)]
pub struct Lease {
    slot: &'static Mutex<Slot>,
    generation: u64,
}

impl Lease {
    /// Calls `post` with whether that QP may change the key, and notes where it put such a request.
    pub(crate) fn post<E>(
        self,
        watch: &Arc<Watch>,
        post: impl FnOnce(bool) -> Result<Position, E>,
    ) -> Result<(), E> {
        // Held throughout, so that a drop on another thread comes wholly before or after.
        let mut slot = lock(self.slot);
        if (slot.generation, slot.space) != (self.generation, watch.space) {
            drop(slot);
            return post(false).map(drop);
        }
        let (at, posts) = (post(true)?, &mut slot.posts);
        match posts.last_mut() {
            Some((last, earlier)) if Arc::ptr_eq(last, watch) => *earlier = at,
            _ => {
                if posts.len() == posts.capacity() {
                    posts.retain(|(watch, at)| !watch.has_completed(*at));
                    posts.reserve(posts.len());
                }
                posts.push((watch.clone(), at));
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").finish_non_exhaustive()
    }
}

/// A key that requests can change. Dropping it ends their leases and then destroys it.
#[derive(Debug)]
pub(crate) struct Tenancy {
    lease: Lease,
    key: Arc<FirmwareObject>,
}

impl Tenancy {
    pub(crate) fn new(key: FirmwareObject) -> Self {
        let slot = lock(&VACANT).pop().unwrap_or_else(|| Box::leak(Box::default()));
        let mut state = lock(slot);
        state.space = key_space(key.device());
        Self { lease: Lease { slot, generation: state.generation }, key: key.into() }
    }

    pub(crate) fn lease(&self) -> Lease {
        self.lease
    }

    pub(crate) fn device(&self) -> &Device {
        self.key.device()
    }
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        // A child of `fork` destroys nothing, and another thread may have held the locks.
        if self.device().backend().is_err() {
            return;
        }
        let posts = {
            let mut slot = lock(self.lease.slot);
            slot.generation += 1;
            mem::take(&mut slot.posts)
        };
        lock(&VACANT).push(self.lease.slot);
        let mut seen = HashSet::new();
        let latest = posts.iter().rev().filter(|(watch, _)| seen.insert(Arc::as_ptr(watch)));
        latest.for_each(|(watch, at)| watch.settle(*at, &self.key));
    }
}
