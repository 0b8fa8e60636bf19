//! Posting receives.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::queue::qp::Core;
use crate::ring::{Buffers, RecvMemory, RecvRing, RecvWriter, TableRef};
use crate::tracking::{Tracker, Turn};
use crate::values::{MAX_MESSAGE, PostError};

/// The checks and the bookkeeping that make a receive ring safe.
#[derive(Debug)]
pub(super) struct Poster {
    writer: RecvWriter,
    tracker: Arc<Tracker>,
    /// How many WQEs may be outstanding, in [steps](Turn::STEP).
    depth: u64,
}

impl Poster {
    /// # Panics
    ///
    /// If the ring cannot hold `depth` WQEs; a shared ring always keeps one back.
    pub(super) fn new<const SHARED: bool>(
        ring: RecvRing<SHARED>,
        tracker: Arc<Tracker>,
        depth: u32,
    ) -> Self {
        let RecvMemory { wqes, stride, .. } = ring.memory();
        assert!(depth <= wqes - u32::from(SHARED) && tracker.is_for(wqes, stride));
        Self { writer: ring.into_writer(), tracker, depth: u64::from(depth) * Turn::STEP }
    }

    #[inline(always)]
    pub(super) fn batch(&mut self) -> RecvBatch<'_> {
        let (writer, tracker) = (self.writer, &*self.tracker);
        let limit = tracker.freed() + self.depth;
        RecvBatch { writer, tracker, turns: tracker.turns(), next: tracker.posted(), limit }
    }

    pub(super) fn memory(&self) -> RecvMemory {
        self.writer.memory()
    }

    pub(super) fn outstanding(&self) -> u32 {
        ((self.tracker.posted() - self.tracker.freed()) / Turn::STEP) as u32
    }
}

/// Receives that are handed to the device together, when this is dropped. It has the room that
/// the queue had when it was made.
#[derive(Debug)]
#[must_use]
pub struct RecvBatch<'a> {
    // Copies, so that a loop keeps them in registers.
    writer: RecvWriter,
    tracker: &'a Tracker,
    turns: TableRef<'a, Turn>,
    next: u64,
    limit: u64,
}

impl RecvBatch<'_> {
    /// Adds a receive into `buffers`, which need [`Access::LOCAL_WRITE`](crate::Access). One with
    /// no buffer, `()`, serves a write with immediate or an empty send.
    #[inline(always)]
    pub fn push(&mut self, buffers: impl Buffers, cookie: u64) -> Result<(), PostError> {
        let segments = buffers.segments();
        if buffers.bytes() > MAX_MESSAGE {
            return Err(PostError::TooLong);
        }
        // The first test lets the compiler drop the second for a single slice.
        if segments > 1 && segments > self.writer.capacity() {
            return Err(PostError::TooLarge);
        }
        if self.next >= self.limit {
            return Err(PostError::Full);
        }
        let turn = self.turns.at_offset(self.next as usize);
        // SAFETY: the tracker is this ring's, the poller has freed this turn's WQE, and the buffers
        // fit it.
        unsafe { self.writer.write(turn.offset.load(Relaxed) as usize, buffers) };
        turn.cookie.store(cookie, Relaxed);
        self.next += Turn::STEP;
        Ok(())
    }
}

impl Drop for RecvBatch<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.tracker.set_posted(self.next);
        self.writer.publish((self.next / Turn::STEP) as u16);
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
    poster: Poster,
    pub(crate) core: Arc<Core>,
}

impl RecvQueue {
    /// `core` keeps the ring's memory.
    pub(crate) fn new(
        ring: RecvRing<false>,
        tracker: Arc<Tracker>,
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
    pub fn batch(&mut self) -> RecvBatch<'_> {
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
        self.poster.tracker.restart();
        self.poster.writer.publish(0);
    }
}

#[cfg(test)]
mod tests;
