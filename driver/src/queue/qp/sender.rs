//! The checks and the bookkeeping that make a send ring safe.
//!
//! A request takes the fast path when it is not the last that fits and no fence is due. Everything
//! else happens in [`Sender::post_in_general`], which a pending fence forces by closing `limit`.

#![allow(unsafe_code)]

use mlx5_prm::{FenceMode, WqeAv};

use crate::ring::op::{Class, Nop, Operation};
use crate::ring::{BLOCK_SEGMENTS, Payload, Place, Request, SendRing};
use crate::tracking::{Mark, SendProgress};
use crate::values::{MAX_MESSAGE, PostError};

/// How to write a request that took the slow path.
#[derive(Debug, Clone, Copy)]
pub(super) struct Admission {
    pub(super) fence: FenceMode,
    /// Whether a call of `fence` applies to it.
    pub(super) after_fence: bool,
}

/// Whether a request is rung at once.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ring {
    Now,
    Later,
}

#[derive(Debug)]
pub(crate) struct Sender {
    pub(crate) ring: SendRing,
    pub(crate) progress: SendProgress,
    /// The number of the next request.
    pub(super) next: u64,
    /// Requests numbered below this need no further look.
    limit: u64,
    /// The number of the last signalled request.
    pub(super) signalled: u64,
    /// The number of the last read or atomic.
    pub(super) fetched: u64,
    /// How many requests may be outstanding. The ring holds that many of the largest size.
    pub(super) depth: u64,
    /// At least one block's worth.
    max_segments: usize,
    /// Whether either end may place data out of order.
    pub(crate) may_reorder: bool,
    pub(super) fence_due: bool,
    /// Whether the last request changed a key, which the next must wait for.
    key_changed: bool,
    /// Whether the device would take no request.
    pub(super) closed: bool,
}

impl Sender {
    /// # Panics
    ///
    /// If the ring cannot hold `depth` WQEs of `max_segments`.
    pub(super) fn new(
        ring: SendRing,
        progress: SendProgress,
        depth: u32,
        max_segments: usize,
        may_reorder: bool,
    ) -> Self {
        assert!((BLOCK_SEGMENTS..=SendRing::MAX_SEGMENTS).contains(&max_segments));
        assert_eq!(progress.entries.len(), ring.memory().blocks as usize);
        assert!(depth as usize * max_segments.div_ceil(BLOCK_SEGMENTS) <= progress.entries.len());
        Self {
            ring,
            progress,
            next: Mark::STEP,
            limit: 0,
            signalled: 0,
            fetched: 0,
            depth: depth.into(),
            max_segments,
            may_reorder,
            fence_due: false,
            key_changed: false,
            closed: false,
        }
    }

    /// The permanent reasons to refuse a request.
    #[inline(always)]
    pub(crate) fn check<O: Operation, P: Payload>(
        &self,
        to: Option<&WqeAv>,
        request: &Request<O, P>,
    ) -> Result<(), PostError> {
        let len = request.payload.bytes();
        if len > MAX_MESSAGE {
            return Err(PostError::TooLong);
        }
        request.op.check(len)?;
        let segments = SendRing::segments(to, request);
        // The first test lets the compiler drop the second for a WQE of one block.
        if segments > BLOCK_SEGMENTS && segments > self.max_segments {
            return Err(PostError::TooLarge);
        }
        Ok(())
    }

    /// Posts a request, with the address vector `to` if the transport needs one, and with
    /// [`Mark`] flags.
    #[inline(always)]
    pub(super) fn post<O: Operation, P: Payload>(
        &mut self,
        to: Option<&WqeAv>,
        request: Request<O, P>,
        flags: u64,
        ring: Ring,
    ) -> Result<(), PostError> {
        let number = self.next;
        if number < self.limit
            && request.payload.is_ordinary()
            && let place = self.ring.place()
            && !place.wraps(SendRing::segments(to, &request))
        {
            self.check(to, &request)?;
            self.commit(to, request, place, number, flags, ring);
            return Ok(());
        }
        // A copy made here, or the fast path too would keep the request in memory.
        let Request { op, payload, cookie, signalled, solicited, fence } = request;
        let request = Request { op, payload, cookie, signalled, solicited, fence };
        self.post_in_general(to, request, flags, ring)
    }

    /// Finds room for the request and takes the fence that is due, or changes nothing.
    #[cold]
    #[inline(never)]
    fn post_in_general<O: Operation, P: Payload>(
        &mut self,
        to: Option<&WqeAv>,
        mut request: Request<O, P>,
        mut flags: u64,
        ring: Ring,
    ) -> Result<(), PostError> {
        self.check(to, &request)?;
        self.reserve(1, request.signalled)?;
        let admission = self.admission(request.op.class(), request.fence);
        self.take_fence(request.op.class());
        request.fence = admission.fence;
        if admission.after_fence {
            flags |= Mark::FENCED;
            request.op = request.op.after_fence();
        }
        self.commit(to, request, self.ring.place(), self.next, flags, ring);
        Ok(())
    }

    /// Posts a request that has been checked and has room, as the next `number` at the next `place`.
    #[inline(always)]
    fn commit<O: Operation, P: Payload>(
        &mut self,
        to: Option<&WqeAv>,
        request: Request<O, P>,
        place: Place,
        number: u64,
        flags: u64,
        ring: Ring,
    ) {
        let on_signal = || self.signalled = number;
        match request.op.class() {
            Class::Fetch => self.fetched = number,
            Class::Key => (self.key_changed, self.limit) = (true, 0),
            Class::Send | Class::Write | Class::Nop => {}
        }
        // SAFETY: there is an entry for each block. At most `depth` requests are outstanding with
        // this one, and `check` bounds the size of each, so the ring has room. Safe code can make
        // slices only of memory that it reaches by copying.
        unsafe {
            self.progress
                .entries
                .at_offset_unchecked(place.scaled)
                .set(number | flags, request.cookie);
            match ring {
                Ring::Now => self.ring.post_at(place, to, request, on_signal),
                Ring::Later => self.ring.push_at(place, to, request, on_signal),
            }
        }
        self.next += Mark::STEP;
    }

    /// The number of the last request posted.
    #[inline(always)]
    pub(super) fn posted(&self) -> u64 {
        self.next - Mark::STEP
    }

    /// The cheapest fence mode that keeps every promise made to a request of this class.
    #[inline]
    pub(super) fn admission(&self, class: Class, asked: FenceMode) -> Admission {
        let after_fence = self.fence_due && class != Class::Nop;
        let touches_remote = matches!(class, Class::Write | Class::Fetch);
        let awaits_fetch = after_fence && self.fetched > self.progress.completed();
        let fence = match (asked, self.key_changed, awaits_fetch) {
            _ if after_fence && touches_remote && self.may_reorder => FenceMode::STRONG_ORDERING,
            (FenceMode::NONE, true, false) => FenceMode::INITIATOR_SMALL,
            (FenceMode::NONE, false, true) => FenceMode::FENCE,
            (FenceMode::NONE, true, true)
            | (FenceMode::FENCE, true, _)
            | (FenceMode::INITIATOR_SMALL, _, true) => FenceMode::SMALL_AND_FENCE,
            _ => asked,
        };
        Admission { fence, after_fence }
    }

    /// Notes that a request of this class has been given its [`Sender::admission`].
    ///
    /// A send leaves the fence for the next write: nothing else would hold that write back.
    #[inline]
    pub(super) fn take_fence(&mut self, class: Class) {
        self.key_changed = false;
        self.fence_due &= !matches!(class, Class::Write | Class::Fetch);
        let room = self.progress.completed() + self.depth * Mark::STEP;
        self.limit = if self.fence_due { 0 } else { room };
    }

    #[inline]
    pub(super) fn fence(&mut self) {
        (self.fence_due, self.limit) = (true, 0);
    }

    /// Whether a fence is due, which it then no longer is.
    pub(crate) fn take_fence_due(&mut self) -> bool {
        std::mem::take(&mut self.fence_due)
    }

    /// Whether `count` more requests can go without a look at the poller or at fences.
    #[inline(always)]
    pub(super) fn is_clear_for(&self, count: u64) -> bool {
        self.posted() + count * Mark::STEP < self.limit
    }

    /// How many more requests would fit once the one numbered `completed` has completed.
    #[inline]
    fn free_after(&self, completed: u64) -> u64 {
        self.depth.saturating_sub(self.posted().saturating_sub(completed) / Mark::STEP)
    }

    /// Whether `count` requests fit, the last of them `signalled` or not.
    ///
    /// The queue is never left full without a signalled request in it, so there is always either
    /// a completion to come or room for the NOP that asks for one.
    #[inline]
    pub(super) fn has_room(&self, count: u64, signalled: bool) -> bool {
        let completed = self.progress.completed();
        let free = self.free_after(completed);
        free > count || (free == count && (signalled || self.signalled > completed))
    }

    /// Finds room for `count` requests that must go together, the last of them `signalled` or not.
    #[inline]
    pub(super) fn reserve(&mut self, count: u64, signalled: bool) -> Result<(), PostError> {
        if count > self.depth {
            return Err(PostError::TooLarge);
        }
        if self.closed {
            return Err(PostError::Failed);
        }
        if !self.has_room(count, signalled) {
            self.prepare_room(count);
            return Err(PostError::Full);
        }
        Ok(())
    }

    /// Sees to it that polling the CQ will make room for `count` requests.
    #[cold]
    pub(super) fn prepare_room(&mut self, count: u64) {
        self.ring.ring();
        let completed = self.progress.completed();
        if self.signalled <= completed || self.free_after(self.signalled) < count {
            self.ask_for_completion(self.free_after(completed));
        }
    }

    /// Posts a hidden, signalled NOP, unless the last request is signalled or none is `free`.
    fn ask_for_completion(&mut self, free: u64) {
        if self.signalled == self.posted() || free == 0 {
            return;
        }
        // The one NOP that is known to go to a DC initiator, UCX's, has an address.
        let to = self.progress.dc_address(self.posted(), self.ring.index());
        self.next += Mark::STEP;
        self.signalled = self.posted();
        self.progress.entries.at(self.ring.index().into()).set_mark(self.posted() | Mark::HIDDEN);
        // SAFETY: a request is free, and a NOP has one block and touches no memory.
        unsafe { self.ring.post(to.as_ref(), Request::new(Nop, ()).signalled()) };
    }

    /// Asks for a completion of all that was posted, and says whether it has been polled.
    pub(super) fn drain(&mut self) -> bool {
        self.ring.ring();
        if self.progress.reported() == self.posted() {
            return true;
        }
        self.ask_for_completion(self.free_after(self.progress.completed()));
        false
    }

    /// Refuses every request until [`Sender::restart`]. The queue must be drained.
    #[expect(dead_code)]
    pub(super) fn close(&mut self) {
        (self.closed, self.limit) = (true, 0);
    }

    /// Starts over after the device has reset the drained queue.
    pub(super) fn restart(&mut self) {
        self.progress.forget_failure();
        self.ring.seek(0);
        (self.signalled, self.limit) = (self.posted(), 0);
        (self.fence_due, self.key_changed, self.closed) = (false, false, false);
    }
}
