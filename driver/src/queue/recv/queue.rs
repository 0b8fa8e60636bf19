//! Posting receives.

#![allow(unsafe_code)]

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::ring::{AtomicU64, Buffers, RecvMemory, RecvRing, RecvWriter, Scaled, TableRef};
use crate::tracking::{Slot, Tracker, Turn};
use crate::values::{MAX_MESSAGE, PostError};

/// The checks and the bookkeeping that make a receive ring safe.
#[derive(Debug)]
pub(super) struct Poster<const SHARED: bool> {
    writer: RecvWriter,
    tracker: Arc<Tracker>,
    /// How many of the ring's WQEs may not be outstanding.
    spare: u64,
}

impl<const SHARED: bool> Poster<SHARED> {
    /// # Panics
    ///
    /// If the ring cannot hold `depth` WQEs; a shared ring always keeps one back.
    pub(super) fn new(ring: RecvRing<SHARED>, tracker: Arc<Tracker>, depth: u32) -> Self {
        let wqes = ring.memory().wqes;
        assert!(depth <= wqes - u32::from(SHARED) && tracker.wqes() == wqes as usize);
        Self { writer: ring.into_writer(), tracker, spare: (wqes - depth).into() }
    }

    #[inline(always)]
    pub(super) fn batch(&mut self) -> RecvBatch<'_> {
        let (writer, tracker) = (self.writer, &*self.tracker);
        let (limit, next) = (tracker.assigned().back(self.spare), tracker.posted());
        let (cookies, slots) = (tracker.cookies(), tracker.slots());
        let (position, left) = (cookies.wrap_scaled(next.position()), limit.since(next));
        // SAFETY: both tables are as long as the ring.
        let linked = SHARED.then(|| (slots, unsafe { slots.get_scaled(position) }.wqe()));
        RecvBatch { writer, tracker, cookies, linked, position, left, limit }
    }

    pub(super) fn memory(&self) -> RecvMemory {
        self.writer.memory()
    }

    pub(super) fn outstanding(&self) -> u32 {
        (self.tracker.posted().number() + self.tracker.wqes() as u64
            - self.tracker.assigned().number()) as u32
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
    cookies: TableRef<'a, AtomicU64>,
    /// For a shared ring: the WQE of each turn, and that of the next.
    linked: Option<(TableRef<'a, Slot>, Scaled)>,
    /// Of the next turn, in the tables.
    position: Scaled,
    /// How many turns have room, and the first that has none.
    left: u64,
    limit: Turn,
}

impl RecvBatch<'_> {
    /// Adds a receive into `buffers`, which need [`Access::LOCAL_WRITE`](crate::Access). One with
    /// no buffer, `()`, serves a write with immediate or an empty send.
    ///
    /// # Errors
    ///
    /// [`PostError::Full`] if the queue has no room, [`PostError::TooLarge`] for more slices than
    /// it was made for, and [`PostError::TooLong`] for more than [`MAX_MESSAGE`] bytes.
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
        if self.left == 0 {
            return Err(PostError::Full);
        }
        // Most queues have WQEs of the least size, whose place needs no multiplication.
        // SAFETY: there is room, the buffers fit, and a WQE that holds one has that size.
        unsafe {
            match (self.writer.capacity() == 1, self.linked.is_some()) {
                (true, true) => self.fill(RecvRing::<true>::stride_for(1), buffers, cookie),
                (true, false) => self.fill(RecvRing::<false>::stride_for(1), buffers, cookie),
                (false, _) => self.fill(self.writer.memory().stride, buffers, cookie),
            }
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The next turn must have room, the buffers must fit, and `stride` must be the ring's.
    #[inline(always)]
    unsafe fn fill(&mut self, stride: usize, buffers: impl Buffers, cookie: u64) {
        // SAFETY: the tracker's tables are as long as the ring, and name only its WQEs. The poller
        // has freed this turn's, and on a shared ring the next turn's too.
        unsafe {
            let wqe = self.linked.map_or(self.position, |(_, wqe)| wqe);
            self.cookies.get_scaled(wqe).store(cookie, Relaxed);
            self.writer.write(wqe.times(stride), buffers);
            (self.position, self.left) =
                (self.cookies.wrap_scaled(self.position.next()), self.left - 1);
            if let Some((slots, following)) = &mut self.linked {
                *following = slots.get_scaled(self.position).wqe();
                self.writer.link(wqe.times(stride), slots.get_scaled(*following).link);
            }
        }
    }
}

impl Drop for RecvBatch<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let next = self.limit.back(self.left);
        self.tracker.set_posted(next);
        self.writer.publish(next.number() as u16);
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
    /// The queue pair, which keeps the ring's memory.
    owner: Arc<dyn Any + Send + Sync>,
}

impl RecvQueue {
    pub(crate) fn new(
        ring: RecvRing<false>,
        tracker: Arc<Tracker>,
        depth: u32,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        Self { poster: Poster::new(ring, tracker, depth), owner }
    }

    /// Posts one receive.
    ///
    /// # Errors
    ///
    /// As for [`RecvBatch::push`].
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

    pub(crate) fn belongs_to<T>(&self, owner: &Arc<T>) -> bool {
        std::ptr::addr_eq(Arc::as_ptr(&self.owner), Arc::as_ptr(owner))
    }

    /// Starts over after the device has reset the drained queue.
    pub(crate) fn restart(&mut self) {
        self.poster.tracker.restart();
        self.poster.writer.publish(0);
    }
}

#[cfg(all(test, mlx5_loom))]
mod protocol;
#[cfg(all(test, not(mlx5_loom)))]
mod tests;
