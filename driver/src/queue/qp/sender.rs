//! The checks and the bookkeeping that make a send ring safe.
//!
//! A post has three paths. Below `limit` it needs no look at the poller or at fences. At `limit`,
//! which a pending fence closes, it takes that look, still inline. Only what is wrong, changes a
//! key, has an empty slice or many, or crosses the end of the ring goes to [`Sender::post_in_general`].

#![allow(unsafe_code)]

use std::hint::cold_path;

use mlx5_prm::{FenceMode, WqeAv};

use crate::ring::op::{Class, Nop, Operation};
use crate::ring::{BLOCK_SEGMENTS, Draft, Payload, Place, Request, Ring, SendRing};
use crate::tracking::{Fences, Flags, Mark, SendProgress, Serial};
use crate::values::{MAX_MESSAGE, PostError};

/// How to write a request that has room.
#[derive(Debug, Clone, Copy)]
pub(super) struct Admission {
    pub(super) fence: FenceMode,
    /// Whether a call of `fence` applies to it.
    pub(super) after_fence: bool,
}

#[derive(Debug)]
#[repr(C, align(64))]
pub(crate) struct Sender {
    /// The number of the next request.
    pub(super) next: Serial,
    /// Requests numbered below this need no further look.
    limit: Serial,
    /// What `limit` would be if no fence were pending: the last place, as far as is known.
    room: Serial,
    /// The last signalled request.
    pub(super) signalled: Serial,
    /// The last read, atomic or copy.
    pub(super) fetched: Serial,
    pub(crate) ring: SendRing,
    pub(crate) progress: SendProgress,
    /// How many requests may be outstanding. The ring holds that many of the largest size.
    pub(super) depth: u64,
    /// The same, or 0 while the device would take no request.
    open_depth: u64,
    /// At least one block's worth, or two if requests have addresses.
    max_segments: usize,
    fences: Fences,
    /// Whether a NOP takes the address of the request before it, as UCX's does on DC.
    addresses_nops: bool,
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
        addresses_nops: bool,
    ) -> Self {
        assert!((BLOCK_SEGMENTS..=SendRing::MAX_SEGMENTS).contains(&max_segments));
        assert_eq!(progress.entries.len(), ring.memory().blocks as usize);
        assert!(depth as usize * max_segments.div_ceil(BLOCK_SEGMENTS) <= progress.entries.len());
        Self {
            next: Serial::NONE + 1,
            limit: Serial::NONE,
            room: Serial::NONE,
            signalled: Serial::NONE,
            fetched: Serial::NONE,
            ring,
            progress,
            depth: depth.into(),
            open_depth: depth.into(),
            max_segments,
            fences: Fences::empty(),
            addresses_nops,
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

    /// Posts a request, with the address vector `to` if the transport needs one.
    #[inline(always)]
    pub(super) fn post<O: Operation, P: Payload>(
        &mut self,
        to: Option<&WqeAv>,
        request: Request<O, P>,
        flags: Flags,
        ring: Ring,
    ) -> Result<(), PostError> {
        let flags =
            flags | Flags::NARROW.when(request.op.is_narrow()) | Flags::LENT.when(P::IS_LENT);
        match self.draft(to, &request, P::IS_SLICES) {
            Some(draft) => self.post_draft(draft, &request, flags, ring),
            None => self.post_in_general(to, &mut request.copied(), flags, ring),
        }
    }

    /// The WQE of a request that is ordinary and has no permanent reason to be refused.
    #[inline(always)]
    fn draft<O: Operation, P: Payload>(
        &self,
        to: Option<&WqeAv>,
        request: &Request<O, P>,
        in_registers: bool,
    ) -> Option<Draft<P>> {
        if request.op.class() == Class::Key {
            return None;
        }
        let draft = self.ring.draft(to, request, self.max_segments, in_registers)?;
        request.op.check(draft.len).is_ok().then_some(draft)
    }

    #[inline(always)]
    fn post_draft<O: Operation, P: Payload>(
        &mut self,
        mut draft: Draft<P>,
        request: &Request<O, P>,
        flags: Flags,
        ring: Ring,
    ) -> Result<(), PostError> {
        let (class, number) = (request.op.class(), self.next);
        let mut mark = Mark::new(number, flags);
        if number >= self.limit {
            cold_path();
            // A fence on an orderly queue, with room and nothing to wait for, is the common case.
            let is_simple = self.fences == Fences::DUE
                && number < self.room
                && self.fetched + self.depth <= self.room;
            'refreshed: {
                if !is_simple {
                    let completed = self.progress.completed();
                    if !self.has_room_until(number, completed, request.signalled) {
                        return Err(self.refuse(1, completed));
                    }
                    self.room = completed + self.open_depth;
                    if !self.fences.intersects(Fences::PENDING) {
                        self.limit = self.room;
                        break 'refreshed;
                    }
                    draft.set_fence(self.admission(class, request.fence, completed).fence);
                }
                if self.fences.holds_back(class) {
                    mark = mark.with(Flags::FENCED);
                    request.op.strict_key().into_iter().for_each(|key| draft.set_remote_key(key));
                }
                self.pass_fence(class, self.room);
            }
        }
        self.record(draft.place, number, mark, class, request.cookie);
        let on_signal = || self.signalled = self.next;
        // SAFETY: at most `depth` requests are outstanding with this one, and none is larger than
        // `max_segments`, so the ring has room. Safe code can make slices only of memory that it
        // reaches by copying, and has given up a buffer that it lends.
        unsafe { self.ring.commit(draft, ring, on_signal) };
        self.next = self.next + 1;
        Ok(())
    }

    /// Finds room for the request and takes the fence that is due, or changes nothing.
    #[cold]
    #[inline(never)]
    fn post_in_general<O: Operation, P: Payload>(
        &mut self,
        to: Option<&WqeAv>,
        request: &mut Request<O, P>,
        flags: Flags,
        ring: Ring,
    ) -> Result<(), PostError> {
        if P::MAY_BE_LONG
            && let Some(draft) = self.draft(to, request, false)
        {
            return self.post_draft(draft, request, flags, ring);
        }
        self.check(to, request)?;
        self.reserve(1, request.signalled)?;
        let (class, number, completed) = (request.op.class(), self.next, self.progress.completed());
        let flags = flags | self.admission(class, request.fence, completed).apply(request);
        self.take_fence(class, completed);
        let place = self.ring.place_of(self.ring.index());
        self.record(place, number, Mark::new(number, flags), class, request.cookie);
        if request.signalled {
            self.signalled = number;
        }
        // SAFETY: as in `post_draft`.
        unsafe { self.ring.write_any(to, request, ring) };
        self.next = number + 1;
        Ok(())
    }

    /// Files the next request, which is `number` and goes to `place`.
    #[inline(always)]
    fn record(&mut self, place: Place, number: Serial, mark: Mark, class: Class, cookie: u64) {
        // SAFETY: `new` checked that there is an entry for each block.
        unsafe { self.progress.entries.borrow().get_scaled(place.block) }.set(mark, cookie);
        if matches!(class, Class::Fetch | Class::Copy) {
            self.fetched = number;
        }
    }

    /// The number of the last request posted.
    #[inline(always)]
    pub(super) fn posted(&self) -> Serial {
        self.next.previous()
    }

    /// How to write a request of this class, when the poller has got as far as `completed`.
    #[inline(always)]
    pub(super) fn admission(&self, class: Class, asked: FenceMode, completed: Serial) -> Admission {
        let fetching = if self.fetched > completed { Fences::FETCHING } else { Fences::empty() };
        let fence = (self.fences | fetching).mode(class, asked);
        Admission { fence, after_fence: self.fences.holds_back(class) }
    }

    /// Notes that a request of this class has been given its [`Sender::admission`].
    #[inline(always)]
    pub(super) fn take_fence(&mut self, class: Class, completed: Serial) {
        self.room = completed + self.open_depth;
        self.pass_fence(class, self.room);
    }

    #[inline(always)]
    fn pass_fence(&mut self, class: Class, room: Serial) {
        self.fences = self.fences.after(class);
        self.limit = if self.fences.intersects(Fences::PENDING) { Serial::NONE } else { room };
    }

    #[inline]
    pub(super) fn fence(&mut self) {
        self.fences |= Fences::DUE;
        self.limit = Serial::NONE;
    }

    /// Whether a fence is due, which it then no longer is.
    pub(crate) fn take_fence_due(&mut self) -> bool {
        let is_due = self.fences.contains(Fences::DUE);
        self.fences -= Fences::DUE;
        is_due
    }

    /// What fences must reckon with: [`Fences::MAY_REORDER`] and [`Fences::RELAXED_ONLY`].
    pub(crate) fn disorder(&self) -> Fences {
        self.fences - Fences::PENDING
    }

    pub(super) fn set_disorder(&mut self, disorder: Fences) {
        self.fences = self.fences & Fences::PENDING | disorder;
    }

    /// Whether it reckons with all of this already.
    #[inline(always)]
    pub(super) fn knows(&self, disorder: Fences) -> bool {
        self.fences.contains(disorder)
    }

    /// Reckons with a further peer's disorder from now on.
    #[inline(always)]
    pub(super) fn add_disorder(&mut self, disorder: Fences) {
        self.fences |= disorder;
    }

    /// Whether `count` more requests can go without a look at the poller or at fences.
    #[inline(always)]
    pub(super) fn is_clear_for(&self, count: u64) -> bool {
        self.posted() + count < self.limit
    }

    /// How many more requests would fit once the one numbered `completed` has completed.
    #[inline]
    fn free_after(&self, completed: Serial) -> u64 {
        self.depth.saturating_sub(self.posted().since(completed))
    }

    /// Whether the requests up to `last` fit, that one `signalled` or not.
    ///
    /// The queue is never left full without a signalled request in it, so there is always either
    /// a completion to come or room for the NOP that asks for one.
    #[inline(always)]
    pub(super) fn has_room_until(&self, last: Serial, completed: Serial, signalled: bool) -> bool {
        let end = completed + self.open_depth;
        if last < end {
            return true;
        }
        cold_path();
        last == end && (if signalled { last } else { self.signalled }) > completed
    }

    /// Finds room for `count` requests that must go together, the last of them `signalled` or not.
    #[inline]
    pub(super) fn reserve(&mut self, count: u64, signalled: bool) -> Result<(), PostError> {
        if count > self.depth {
            return Err(PostError::TooLarge);
        }
        let completed = self.progress.completed();
        match self.has_room_until(self.posted() + count, completed, signalled) {
            true => Ok(()),
            false => Err(self.refuse(count, completed)),
        }
    }

    /// Says why `count` requests had no room when the poller had got to `completed`, and sees to it
    /// that polling the CQ will make it.
    #[cold]
    #[inline(never)]
    pub(super) fn refuse(&mut self, count: u64, completed: Serial) -> PostError {
        if self.open_depth == 0 {
            return PostError::Failed;
        }
        self.ring.ring();
        if self.signalled <= completed || self.free_after(self.signalled) < count {
            self.ask_for_completion(completed);
        }
        PostError::Full
    }

    /// Posts a hidden, signalled NOP, unless the last request is signalled or the queue is full.
    #[cold]
    fn ask_for_completion(&mut self, completed: Serial) {
        if self.signalled == self.posted() || self.free_after(completed) == 0 {
            return;
        }
        let (head, entries) = (self.ring.index(), &self.progress.entries);
        let earlier = (1..=entries.len()).map(|back| head.wrapping_sub(back as u16));
        let mut last = earlier.filter(|&at| entries.at(at.into()).mark().serial() == self.posted());
        let to =
            self.addresses_nops.then(|| last.next()).flatten().map(|at| self.ring.address_at(at));
        let (number, place) = (self.next, self.ring.place_of(head));
        self.record(place, number, Mark::new(number, Flags::HIDDEN), Class::Nop, 0);
        (self.signalled, self.next) = (number, number + 1);
        // SAFETY: a request is free, and a NOP has one block and touches no memory.
        unsafe { self.ring.post(to.as_ref(), Request::new(Nop, ()).signalled()) };
    }

    /// Asks for a completion of all that was posted, and says whether it has been polled.
    pub(super) fn drain(&mut self) -> bool {
        self.ring.ring();
        if self.progress.reported() == self.posted() {
            return true;
        }
        self.ask_for_completion(self.progress.completed());
        false
    }

    /// Refuses every request until [`Sender::restart`]. The queue must be drained.
    pub(super) fn close(&mut self) {
        (self.open_depth, self.limit, self.room) = (0, Serial::NONE, Serial::NONE);
    }

    /// Starts over after the device has reset the drained queue.
    pub(super) fn restart(&mut self) {
        self.progress.forget_failure();
        self.ring.seek(0);
        (self.signalled, self.limit, self.open_depth) = (self.posted(), Serial::NONE, self.depth);
        self.fences -= Fences::PENDING;
    }
}

impl Admission {
    /// Gives the request its fence mode and its form behind a fence, and the flag for its mark.
    #[inline(always)]
    fn apply<O: Operation, P>(self, request: &mut Request<O, P>) -> Flags {
        request.fence = self.fence;
        if self.after_fence {
            request.op = request.op.after_fence();
        }
        Flags::FENCED.when(self.after_fence)
    }
}
