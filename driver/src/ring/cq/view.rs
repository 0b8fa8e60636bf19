//! A completion ring as the control path looks at it.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use mlx5_prm::{CqConsumerIndex, CqDoorbellRecord, u24};
use zerocopy::transmute;

use super::{CqMemory, CqRing};
use crate::device::{DmaBuffer, Record};
use crate::ring::sync::{AtomicU64, Line};
use crate::ring::view::address_in;

/// Keeps a completion ring mapped, for any thread to see how far the device has written.
#[derive(Debug)]
pub(crate) struct CqView {
    memory: CqMemory,
    window_start: Arc<Line<AtomicU64>>,
    _owners: (DmaBuffer, Record),
}

// SAFETY: the pointers are into memory that the view keeps, and `&self` only reads it.
unsafe impl Send for CqView {}
// SAFETY: as for `Send`.
unsafe impl Sync for CqView {}

impl CqView {
    /// Prepares a ring that fills `buffer`, which the device must not know yet.
    pub(crate) fn new(
        buffer: DmaBuffer,
        record: Record,
        entry_bytes: usize,
        compressed: bool,
    ) -> Self {
        let entries = (buffer.len() / entry_bytes) as u32;
        let at = address_in(record.page(), record.offset(), CqDoorbellRecord::BYTES);
        let plain = CqMemory::new(0, buffer.as_ptr(), entries, at, NonNull::dangling());
        let memory = CqMemory { entry_bytes, compressed, ..plain };
        // SAFETY: the ring and the record lie within their owners, which no CQ has yet.
        unsafe { memory.clear() };
        Self { memory, window_start: Arc::default(), _owners: (buffer, record) }
    }

    /// The poller's end, once the CQ has a number and a register, which must outlive it.
    ///
    /// # Safety
    ///
    /// The ring that this gives must not be used once the view is gone.
    pub(crate) unsafe fn start(&mut self, cqn: u32, uar_page: NonNull<u8>) -> CqRing {
        // SAFETY: the view keeps the memory, and nothing has polled it.
        let ring = unsafe { CqRing::new(CqMemory { cqn, uar_page, ..self.memory }) };
        self.window_start = ring.window_start();
        ring
    }

    /// Prepares the ring that fills `buffer` to take over from `ring`, whose doorbell record this is.
    ///
    /// # Safety
    ///
    /// The device must not know the buffer yet.
    pub(crate) unsafe fn after(ring: &CqRing, buffer: DmaBuffer, record: Record) -> Self {
        let entries = (buffer.len() / ring.memory().entry_bytes) as u32;
        // SAFETY: that many lie within the buffer.
        let memory = unsafe { ring.prepare(buffer.as_ptr(), entries) };
        Self { memory, window_start: ring.window_start(), _owners: (buffer, record) }
    }

    /// Moves `ring` here, and says whether it has: not until the device has ended its present one.
    ///
    /// # Safety
    ///
    /// The view must be from [`CqView::after`] of this ring, which has not been polled since. No other
    /// thread may be looking at it. Once it has moved, it must not be used when the view is gone.
    pub(crate) unsafe fn take_over(&self, ring: &mut CqRing) -> bool {
        // SAFETY: the view keeps what `prepare` described.
        unsafe { ring.move_to(self.memory) }
    }
}

impl Extent for CqView {
    fn consumed(&self) -> u64 {
        widened(&self.window_start, || {
            // SAFETY: the view keeps the record mapped.
            let word = unsafe { self.memory.consumer_word() }.load(Acquire);
            let word: CqConsumerIndex = transmute!(word);
            word.consumer_index()
        })
    }

    fn span(&self, index: u64) -> u64 {
        // SAFETY: the view keeps the ring mapped.
        unsafe { self.memory.span(index) }
    }
}

/// How far the poller and the device have got in a completion ring, as any thread may ask.
pub(crate) trait Extent: Send + Sync {
    /// How many entries the poller has dealt with and published.
    fn consumed(&self) -> u64;
    /// How many indices the entry at `index` stands for; 0 if the device has not written it.
    fn span(&self, index: u64) -> u64;
}

/// The whole of an index whose low bits `published` gives. The poller publishes an index before it
/// starts a window there, and is never 2^24 past the start of its window.
pub(crate) fn widened(window_start: &AtomicU64, published: impl Fn() -> u24) -> u64 {
    loop {
        let start = window_start.load(Acquire);
        let ahead = published().wrapping_sub(u24::extract_u64(start, 0));
        if window_start.load(Acquire) == start {
            return start + u64::from(ahead);
        }
    }
}
