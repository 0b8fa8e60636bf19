//! Posting receives.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::tracker::{Slot, Tracker};
use crate::qp::Core;
use crate::raw::{RecvCursor, RecvMemory, RecvRing, Table};
use crate::{Buffers, MAX_MESSAGE, PostError};

/// The checks and the bookkeeping that make a receive ring safe.
#[derive(Debug)]
pub(super) struct Poster<const SHARED: bool> {
    ring: RecvRing<SHARED>,
    slots: Table<Slot>,
    tracker: Tracker,
    /// How many WQEs may be outstanding.
    depth: u64,
}

impl<const SHARED: bool> Poster<SHARED> {
    /// # Panics
    ///
    /// If the ring cannot hold `depth` WQEs; a shared ring always keeps one back.
    pub(super) fn new(ring: RecvRing<SHARED>, tracker: Tracker, depth: u32) -> Self {
        let (slots, wqes) = (tracker.slots().table.clone(), ring.memory().wqes);
        assert!(depth <= wqes - u32::from(SHARED) && slots.len() == wqes as usize);
        Self { ring, slots, tracker, depth: depth.into() }
    }

    #[inline(always)]
    pub(super) fn batch(&mut self) -> RecvBatch<'_, SHARED> {
        RecvBatch { cursor: self.ring.cursor(), limit: self.limit(), poster: self }
    }

    pub(super) fn memory(&self) -> RecvMemory {
        self.ring.memory()
    }

    pub(super) fn outstanding(&self) -> u32 {
        (self.ring.cursor().posted - self.tracker.slots().freed()) as u32
    }

    #[inline(always)]
    fn limit(&self) -> u64 {
        self.tracker.slots().freed() + self.depth
    }
}

/// Receives that are handed to the device together, when this is dropped. It has the room that
/// the queue had when it was made.
#[derive(Debug)]
#[must_use]
pub struct RecvBatch<'a, const SHARED: bool> {
    poster: &'a mut Poster<SHARED>,
    cursor: RecvCursor,
    limit: u64,
}

impl<const SHARED: bool> RecvBatch<'_, SHARED> {
    /// Adds a receive into `buffers`, which need [`Access::LOCAL_WRITE`](crate::Access). One with
    /// no buffer, `()`, serves a write with immediate or an empty send.
    #[inline(always)]
    pub fn push(&mut self, buffers: impl Buffers, cookie: u64) -> Result<(), PostError> {
        let segments = buffers.segments();
        if buffers.bytes() > MAX_MESSAGE {
            return Err(PostError::TooLong);
        }
        // The first test lets the compiler drop the second for a single slice.
        if segments > 1 && segments > self.poster.ring.capacity() {
            return Err(PostError::TooLarge);
        }
        if self.cursor.posted >= self.limit {
            return Err(PostError::Full);
        }
        // SAFETY: the poller has freed this turn's WQE, and the buffers fit it.
        let slot = unsafe { self.poster.ring.push_at(&mut self.cursor, buffers) };
        // SAFETY: the table is as long as the ring.
        unsafe { self.poster.slots.at_unchecked(slot) }.cookie.store(cookie, Relaxed);
        Ok(())
    }
}

impl<const SHARED: bool> Drop for RecvBatch<'_, SHARED> {
    #[inline(always)]
    fn drop(&mut self) {
        self.poster.tracker.slots().set_posted(self.cursor.posted);
        self.poster.ring.publish_at(self.cursor);
    }
}

/// A queue pair's own receive queue. It may go to another thread than the [`Qp`](crate::Qp); the
/// queue pair lives until both are dropped.
///
/// ```
/// use mlx5::{PostError, RecvQueue, Region};
///
/// fn fill(queue: &mut RecvQueue, region: &Region) -> Result<(), PostError> {
///     let mut batch = queue.batch();
///     (0..16).try_for_each(|n| batch.push(region.slice(n * 256, 256)?, n))
/// }
/// ```
#[derive(Debug)]
pub struct RecvQueue {
    poster: Poster<false>,
    pub(crate) core: Arc<Core>,
}

impl RecvQueue {
    /// `core` keeps the ring's memory.
    pub(crate) fn new(
        ring: RecvRing<false>,
        tracker: Tracker,
        depth: u32,
        core: Arc<Core>,
    ) -> Self {
        Self { poster: Poster::new(ring, tracker, depth), core }
    }

    /// Posts one receive; see [`RecvBatch::push`].
    #[inline(always)]
    pub fn post(&mut self, buffers: impl Buffers, cookie: u64) -> Result<(), PostError> {
        self.batch().push(buffers, cookie)
    }

    /// Starts posting several receives together.
    #[inline(always)]
    pub fn batch(&mut self) -> RecvBatch<'_, false> {
        self.poster.batch()
    }

    /// How many receives take up room: those from the oldest on whose completion has not been polled.
    pub fn outstanding(&self) -> u32 {
        self.poster.outstanding()
    }

    /// Where it is; see [`raw`](crate::raw).
    pub fn memory(&self) -> RecvMemory {
        self.poster.memory()
    }

    /// Starts over after the device has reset the drained queue.
    pub(crate) fn restart(&mut self) {
        self.poster.tracker.slots().restart();
        self.poster.ring.seek(0, 0);
    }
}
