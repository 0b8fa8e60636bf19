//! Which queue a CQE belongs to.
//!
//! QP numbers come back, and a dropped queue leaves CQEs behind. So a CQE is routed by its
//! `user_index`, a [`Tag`] of our own, which is the place of the queue's two [`Route`]s. All CQs
//! of the process share one table of routes. It grows by chunks and never moves or shrinks, so a
//! poller follows any tag, even a garbled one, with no lock and no bounds check.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::ring::{AtomicU64, Line, UnsafeCell, acquire};

/// Names a CQ in the routes that lead from it. No two CQs of a process ever have the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct CqId(u64);

impl CqId {
    /// How many kinds of target a route can tell apart.
    const KINDS: u64 = 8;

    pub(super) fn new() -> Self {
        static NEXT: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(CqId::KINDS);
        Self(NEXT.fetch_add(Self::KINDS, Relaxed))
    }
}

/// What a poller needs of one side of a queue. It is all zeros while it is vacant.
///
/// The control path fills it before the queue exists. It empties it in two steps, as
/// [`Roster`](super::Roster) describes, so that no poller is reading it by the second.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct Route<T> {
    /// The [`CqId`] plus the kind of the target; 0 while no poller may read the target.
    owner: AtomicU64,
    target: UnsafeCell<MaybeUninit<T>>,
}

// SAFETY: pollers share the target and the control path moves it, but never at the same time.
unsafe impl<T: Send + Sync> Sync for Route<T> {}

impl<T> Route<T> {
    /// # Safety
    ///
    /// The route must be vacant, and the caller must hold its tag.
    pub(super) unsafe fn open(&self, cq: CqId, kind: u64, target: T) {
        assert!(kind < CqId::KINDS);
        // SAFETY: nobody reads the target of a vacant route.
        self.target.with_mut(|place| unsafe { place.write(MaybeUninit::new(target)) });
        self.owner.store(cq.0 + kind, Release);
    }

    /// The kind of its target if it leads from `cq`, and else a number that is no kind.
    #[inline(always)]
    pub(super) fn kind(&self, cq: CqId) -> u64 {
        acquire(&self.owner, |owner| owner.wrapping_sub(cq.0))
    }

    /// Whether [`Route::kind`] is 0, in fewer instructions.
    #[inline(always)]
    pub(super) fn is_plain(&self, cq: CqId) -> bool {
        acquire(&self.owner, |owner| owner == cq.0)
    }

    /// # Safety
    ///
    /// The caller must be the poller for which [`Route::kind`] gave a kind, after it saw a CQE that
    /// it has not yet consumed. The reference is good until it consumes that CQE.
    #[inline(always)]
    pub(super) unsafe fn target(&self) -> &T {
        // SAFETY: the route was open, and is not emptied until that CQE has been consumed.
        self.target.with(|target| unsafe { (*target).assume_init_ref() })
    }

    /// The target, if the route leads from `cq`.
    ///
    /// # Safety
    ///
    /// The caller must be the poller of `cq`; the rest is as for [`Route::target`].
    #[inline(always)]
    pub(super) unsafe fn follow(&self, cq: CqId) -> Option<&T> {
        // SAFETY: the route has a kind for this poller.
        (self.kind(cq) < CqId::KINDS).then(|| unsafe { self.target() })
    }

    /// Keeps later CQEs from the target.
    pub(super) fn close(&self) {
        self.owner.store(0, Relaxed);
    }

    /// # Safety
    ///
    /// The route must have been opened and closed, and its poller must since have consumed every
    /// CQE that was written before the closing.
    pub(super) unsafe fn empty(&self) -> T {
        // SAFETY: the target is there, and the poller is done with it.
        self.target.with_mut(|target| unsafe { (*target).assume_init_read() })
    }
}

/// The route of a send queue: one cache line, which only its poller writes.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct SendRoute<T> {
    pub(super) route: Route<T>,
    /// The mark of the last request whose place in the ring is free again.
    pub(super) freed: AtomicU64,
}

/// A send route and a receive route that no other queue has.
pub(super) type Pair<S, R> = (&'static Line<SendRoute<S>>, &'static Route<R>);

/// Loom's atomics cannot outlast one run of a test, so each run has routes of its own.
#[cfg(mlx5_loom)]
pub(super) fn leak<S, R>() -> Pair<S, R> {
    fn vacant<T>() -> Route<T> {
        Route { owner: AtomicU64::new(0), target: UnsafeCell::new(MaybeUninit::uninit()) }
    }
    let send = Line(SendRoute { route: vacant(), freed: AtomicU64::new(0) });
    (Box::leak(Box::new(send)), Box::leak(Box::new(vacant())))
}
