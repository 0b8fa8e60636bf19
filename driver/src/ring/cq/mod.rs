//! The completion ring: ownership, the consumer index, and compressed blocks.

mod entry;
mod memory;
mod resize;
mod view;

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

pub(crate) use entry::{EntryCopy, Lead, scaled_counter};
pub use memory::CqMemory;
use mlx5_prm::cqe::Cqe;
use mlx5_prm::{
    Bytes, CompressedCqe, CqArm, CqConsumerIndex, CqDoorbell, CqDoorbellRecord, Cqe64, Cqe128,
    CqeFormat, UarPage, u2, u24,
};
#[cfg(mlx5_loom)]
pub(crate) use view::widened;
pub(crate) use view::{CqView, Extent};
use zerocopy::{IntoBytes, transmute};

use self::entry::{Glance, OWNER};
use super::sync::{AtomicU64, Line};
use crate::backend::barrier;

/// The bits of a word that a consumer index leaves.
const BELOW_INDEX: u32 = u64::BITS - u24::BITS as u32;

/// A copy of where a [`CqRing`] is, which a loop keeps in a register.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Cursor(*mut Cqe64);

// SAFETY: only its ring, which is `Send` and `Sync`, reads through it.
unsafe impl Send for Cursor {}
// SAFETY: as for `Send`.
unsafe impl Sync for Cursor {}

/// The value of some bits of a byte. It is aligned, so that one instruction copies it.
#[derive(Debug, Clone, Copy)]
#[repr(C, align(2))]
struct Pattern {
    bits: u8,
    value: u8,
}

impl Pattern {
    const ANY: Self = Self { bits: 0, value: 0 };
}

/// A window of a compressed ring, copied out with its blocks expanded.
#[derive(Debug)]
#[repr(C, align(64))]
struct Expansion {
    entries: [Cqe128; CqRing::WINDOW],
    /// The last completion, from which a block's completions take their other fields.
    title: Cqe64,
}

/// Reads a completion ring, and gives its entries back to the device.
///
/// ```
/// use mlx5::raw::CqRing;
///
/// let cq = mlx5::Cq::new(&mlx5::Device::open("sim")?, 256)?;
/// // SAFETY: the CQ outlives the ring, is new, and is never polled itself.
/// let mut ring = unsafe { CqRing::new(cq.memory()) };
/// while let Some((cqe, _data)) = ring.poll() {
///     println!("WQE {} of QP {} is done", cqe.wqe_counter(), cqe.qpn());
/// }
/// ring.publish();
/// # Ok::<(), mlx5::Error>(())
/// ```
// It walks a pointer through one window at a time, within which the ring does not wrap and the
// owner bit does not change. The windows of a compressed ring lie in `expansion`.
#[derive(Debug)]
pub struct CqRing {
    at: *mut Cqe64,
    window_end: *mut Cqe64,
    /// Where the cursor was when the consumer index was last published, unless that was at the end
    /// of a window. There is nothing to do until its last byte is as `awaited`. An idle
    /// compressed ring points it so that this byte is the next entry's lap. The awaited bits
    /// are the owner's for just as long as a window is open.
    watched: *mut Cqe64,
    awaited: Pattern,
    /// The owner bit of a written entry in this window.
    owner: Pattern,
    /// Of an entry's bytes.
    shift: u32,
    /// What turns an address in this window, shifted, into its index.
    bias: u64,
    /// The same in one step: an address times the first plus the second has the low 24 bits of its
    /// index as its highest.
    to_record: (u64, u64),
    /// Where a window cannot just follow the last: at the end of the ring, or anywhere in a
    /// compressed one.
    lap_end: *mut Cqe64,
    /// The end of a window, no later than `lap_end`, at which `next_window_unless_paused` refuses.
    pause: *mut Cqe64,
    window_bytes: usize,
    memory: CqMemory,
    /// The index at which the window starts, by which other threads widen the consumer index.
    window_start: Arc<Line<AtomicU64>>,
    /// A leaked box, for a compressed ring; else null.
    expansion: *mut Expansion,
}

// SAFETY: the ring's memory is written only through `&mut self`.
unsafe impl Send for CqRing {}
// SAFETY: `&self` only reads.
unsafe impl Sync for CqRing {}

impl Drop for CqRing {
    fn drop(&mut self) {
        if !self.expansion.is_null() {
            // SAFETY: it is the box that `new` leaked.
            drop(unsafe { Box::from_raw(self.expansion) });
        }
    }
}

impl CqRing {
    /// The most entries of a window. The consumer index is published at least this often.
    pub(crate) const WINDOW: usize = 64;
    /// Entries that a ring needs beyond the completions that it is to hold: the consumer index
    /// lags behind what has been polled by up to a window and a compressed block.
    pub const SPARE: u32 = Self::WINDOW as u32 + 8;

    /// Starts at index 0.
    ///
    /// # Safety
    ///
    /// The ring, the record and the UAR page must be as [`CqMemory`] describes, and stay mapped
    /// while the value is used. Nothing else may poll the ring meanwhile.
    ///
    /// # Panics
    ///
    /// If `entries` or `entry_bytes` is out of range.
    pub unsafe fn new(memory: CqMemory) -> Self {
        memory.check();
        let blank = || Expansion { entries: [Cqe128::new(); Self::WINDOW], title: Cqe64::new() };
        // As at the end of a lap before the first.
        let (shift, end) = (memory.entry_bytes.trailing_zeros(), memory.end());
        Self {
            at: end,
            window_end: end,
            watched: memory.cqe(0),
            awaited: Pattern::ANY,
            owner: Pattern { bits: OWNER, value: 0 },
            shift,
            bias: ((end.addr() >> shift) as u64).wrapping_neg(),
            to_record: (1 << (BELOW_INDEX - shift), 0),
            lap_end: end,
            pause: end,
            window_bytes: Self::WINDOW.min(memory.entries as usize) << shift,
            memory,
            window_start: Arc::default(),
            expansion: if memory.compressed {
                Box::into_raw(blank().into())
            } else {
                ptr::null_mut()
            },
        }
    }

    /// Where it is.
    pub fn memory(&self) -> CqMemory {
        self.memory
    }

    /// Takes the next completion, with any compression undone, if there is one. The bytes are the
    /// entry's room for data if the CQE says that it holds some, and are otherwise empty.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<(&Cqe64, &[u8])> {
        #[cold]
        #[inline(never)]
        fn out_of_line<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        let mut cursor = self.cursor();
        if self.is_window_done(cursor) {
            cursor = out_of_line(|| self.next_window(1))?;
        }
        // SAFETY: the cursor is the present one, within its window; and the entry is written.
        unsafe {
            if self.glance(cursor).is_unwritten() {
                return None;
            }
            let at = cursor;
            self.step(&mut cursor);
            Some((self.cqe(at), self.data(at)))
        }
    }

    /// Gives the entries that have been polled back to the device. Polling does so too, at every
    /// 64th entry.
    #[inline(always)]
    pub fn publish(&mut self) {
        self.publish_at(self.cursor());
    }

    /// How many entries have been polled.
    pub fn polled(&self) -> u64 {
        self.index(self.cursor())
    }

    /// Whether there is something to poll.
    pub fn has_entry(&self) -> bool {
        // SAFETY: the ring is mapped while `self` is used.
        unsafe { self.memory.span(self.index(self.cursor())) > 0 }
    }

    /// Asks for an event once there is something to poll, as libmlx5's `mlx5_arm_cq` does. Only
    /// the low two bits of `events`, the number that the queue has raised so far, matter.
    pub fn arm(&mut self, events: u64, solicited_only: bool) {
        let request = CqArm::new()
            .with_sequence(u2::extract_u64(events, 0))
            .with_solicited_only(solicited_only)
            .with_consumer_index(u24::extract_u64(self.index(self.cursor()), 0));
        let CqMemory { cqn, record, uar_page, .. } = self.memory;
        let doorbell = CqDoorbell::new().with_arm(request).with_cqn(u24::extract_u32(cqn, 0));
        // SAFETY: the record and the UAR page are mapped, and both places are aligned.
        unsafe {
            let word = record.add(CqDoorbellRecord::ARM.byte_offset());
            word.cast::<u32>().write_volatile(transmute!(request));
            // The device may read the record instead of the doorbell.
            barrier::flush_stores();
            let place = uar_page.add(UarPage::CQ_DOORBELL.byte_offset());
            place.cast::<u64>().write_volatile(transmute!(doorbell));
        }
        // Or the doorbell could stay in a write-combining buffer while this thread sleeps.
        barrier::flush_stores();
    }

    pub(super) fn window_start(&self) -> Arc<Line<AtomicU64>> {
        self.window_start.clone()
    }

    #[inline(always)]
    pub(crate) fn cursor(&self) -> Cursor {
        Cursor(self.at)
    }

    #[inline(always)]
    fn index(&self, Cursor(at): Cursor) -> u64 {
        self.bias.wrapping_add((at.addr() >> self.shift) as u64)
    }

    /// As [`CqRing::publish`], given the present cursor. An idle ring's record is left alone, so
    /// that its cache line can stay with the device.
    #[inline(always)]
    pub(crate) fn publish_at(&mut self, cursor: Cursor) {
        if cursor.0 != self.watched {
            self.publish_anyway(cursor);
        }
    }

    /// The same, for a caller that expects the cursor to have moved.
    #[inline(always)]
    pub(crate) fn publish_anyway(&mut self, cursor: Cursor) {
        if self.is_window_done(cursor) {
            std::hint::cold_path();
            return self.publish_window();
        }
        self.watched = cursor.0;
        let (scale, offset) = self.to_record;
        self.record(
            (cursor.0.addr() as u64).wrapping_mul(scale).wrapping_add(offset) >> BELOW_INDEX,
        );
    }

    /// Publishes the index at the end of a window, unless it is so already.
    #[inline(never)]
    fn publish_window(&mut self) {
        self.close_window();
    }

    #[inline(always)]
    fn close_window(&mut self) {
        if self.awaited.bits == OWNER {
            let index = self.index(self.cursor());
            // What `watched` points to is about to be the device's.
            self.awaited = Pattern::ANY;
            self.record(index);
            self.window_start.store(index, Release);
        }
    }

    #[inline(always)]
    fn record(&mut self, index: u64) {
        let word = CqConsumerIndex::new().with_consumer_index(u24::extract_u64(index, 0));
        barrier::from_device();
        // SAFETY: the record is mapped while `self` is used.
        unsafe { self.memory.consumer_word() }.store(transmute!(word), Release);
    }

    #[inline(always)]
    pub(crate) fn is_window_done(&self, cursor: Cursor) -> bool {
        cursor.0 == self.window_end
    }

    /// Whether it is certain at a glance that there is nothing to poll or to publish.
    #[inline(always)]
    pub(crate) fn is_idle(&self) -> bool {
        // SAFETY: the byte lies in the ring or in the expansion.
        let byte = unsafe {
            self.watched.cast::<u8>().wrapping_add(Cqe64::OP_OWN.byte_offset()).read_volatile()
        };
        byte & self.awaited.bits != self.awaited.value
    }

    /// Looks at an entry's last byte. If that shows it written, the rest may be read.
    ///
    /// # Safety
    ///
    /// `cursor` must lie within the present window, and not before the ring's own.
    #[inline(always)]
    pub(crate) unsafe fn glance(&self, Cursor(at): Cursor) -> Glance {
        // SAFETY: the window's entries are mapped.
        let last = unsafe { at.cast::<u8>().add(Cqe64::OP_OWN.byte_offset()).read_volatile() };
        barrier::from_device();
        Glance(last ^ self.owner.value)
    }

    /// # Safety
    ///
    /// A [glance](CqRing::glance) must have shown the entry written. The reference is good until
    /// the consumer index is next published.
    #[inline(always)]
    pub(crate) unsafe fn cqe<'a>(&self, Cursor(at): Cursor) -> &'a Cqe64 {
        // SAFETY: the device leaves a written entry alone until the consumer index passes it.
        unsafe { &*at }
    }

    /// The room for data in the entry, if its CQE's format says that it holds some.
    ///
    /// # Safety
    ///
    /// As for [`CqRing::cqe`].
    #[inline(always)]
    pub(crate) unsafe fn data<'a>(&self, cursor: Cursor) -> &'a [u8] {
        // SAFETY: the entry is written, and one of 128 bytes starts a CQE's length before its CQE.
        unsafe {
            match self.cqe(cursor).format() {
                CqeFormat::SCATTER_32 => self.cqe(cursor).scatter_32_ref(),
                CqeFormat::SCATTER_64 if self.memory.entry_bytes == Cqe128::BYTES => {
                    (*cursor.0.sub(1)).as_bytes()
                }
                _ => &[],
            }
        }
    }

    /// Replaces the entry's byte count by a plain length, where the device leaves something else.
    ///
    /// # Safety
    ///
    /// As for [`CqRing::cqe`]; no reference to the entry may be used afterwards.
    #[inline(always)]
    pub(crate) unsafe fn set_len(&self, Cursor(at): Cursor, len: u32) {
        // SAFETY: the entry is the poller's, and other threads read only its last two bytes.
        unsafe {
            let field = at.byte_add(Cqe64::BYTE_CNT.byte_offset());
            let count = Cqe64::new().with_byte_cnt(Bytes::new(len));
            let bytes = &count.as_bytes()[Cqe64::BYTE_CNT.byte_offset()..][..size_of::<u32>()];
            field.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        }
    }

    /// Moves past a written entry.
    ///
    /// # Safety
    ///
    /// `cursor` must be the present one, and within its window.
    #[inline(always)]
    pub(crate) unsafe fn step(&mut self, cursor: &mut Cursor) {
        cursor.0 = cursor.0.wrapping_byte_add(self.memory.entry_bytes);
        self.at = cursor.0;
    }

    /// The CQEs of the present window that are written and not yet taken.
    #[inline]
    pub(crate) fn ahead(&self) -> impl Iterator<Item = &Cqe64> {
        let step = |at: &*mut Cqe64| Some(at.wrapping_byte_add(self.memory.entry_bytes));
        let window = std::iter::successors(Some(self.at), step).map(Cursor);
        // SAFETY: the cursors stay within the window, and stop at the first unwritten entry.
        window.map_while(|at| unsafe {
            (!self.is_window_done(at) && !self.glance(at).is_unwritten()).then(|| self.cqe(at))
        })
    }

    /// Publishes the consumer index and starts the next window, once the present one is done.
    /// Gives its first entry, or `None` if a compressed ring has nothing to put in it. The next
    /// pause is after at most `windows`.
    #[inline(always)]
    pub(crate) fn next_window(&mut self, windows: usize) -> Option<Cursor> {
        self.close_window();
        let first = if self.at == self.lap_end {
            self.next_lap()
        } else {
            self.open_window(self.window_bytes);
            Some(self.cursor())
        };
        self.pause = self.at.wrapping_byte_add(windows * self.window_bytes).min(self.lap_end);
        first
    }

    /// The same in a few instructions, unless this is the pause. Says whether it did.
    #[inline(always)]
    pub(crate) fn next_window_unless_paused(&mut self) -> bool {
        let goes_on = self.at != self.pause;
        if goes_on {
            self.close_window();
            self.open_window(self.window_bytes);
        }
        goes_on
    }

    #[inline(always)]
    fn open_window(&mut self, bytes: usize) {
        (self.watched, self.awaited) = (self.at, self.owner);
        self.window_end = self.at.wrapping_byte_add(bytes);
    }

    #[inline]
    fn next_lap(&mut self) -> Option<Cursor> {
        let index = self.index(self.cursor());
        let (first, bytes) = if !self.memory.compressed {
            self.owner.value = self.memory.lap(index) & OWNER;
            (self.memory.cqe(index), self.window_bytes)
        } else if self.has_entry() {
            let (first, end) = self.expand(index);
            self.lap_end = end;
            (first, end.addr() - first.addr())
        } else {
            let lap = self.memory.ending(index).wrapping_byte_sub(Cqe64::OP_OWN.byte_offset());
            self.watched = lap.cast();
            self.awaited = Pattern { bits: u8::MAX, value: self.memory.lap(index) };
            return None;
        };
        self.at = first;
        self.open_window(bytes);
        self.bias = index.wrapping_sub((first.addr() >> self.shift) as u64);
        self.to_record.1 = self.bias << BELOW_INDEX;
        Some(self.cursor())
    }

    /// Fills the expansion from the entry at `index` on, and gives its first CQE and its end.
    #[inline(always)]
    fn expand(&mut self, index: u64) -> (*mut Cqe64, *mut Cqe64) {
        let memory = self.memory;
        // SAFETY: a compressed ring has the box, and with the window done nothing refers to it.
        let Expansion { entries, title } = unsafe { &mut *self.expansion };
        let first = entries.as_mut_ptr().cast::<Cqe64>();
        let first = first.wrapping_byte_add(memory.entry_bytes - Cqe64::BYTES);
        // It stops at the end of the ring, so the lap stays the same; and leaves room for a block.
        let (lap, step, slot) = (memory.lap(index), memory.entry_bytes, memory.slot(index));
        let most =
            (memory.entries as usize - slot).min(Self::WINDOW + 1 - CompressedCqe::MINIS.count());
        let (mut from, mut to) = (memory.cqe(index), first);
        let end = first.wrapping_byte_add(most * step);
        // SAFETY: `from` stays within the ring, and an entry is read only once it is written.
        // Before `end`, the expansion has room for it, or for a whole block.
        unsafe {
            while to < end && CqMemory::ending_of(from).validity_iteration_count() == lap {
                barrier::from_device();
                if (*from).format() == CqeFormat::COMPRESSED
                    && let Ok(Cqe::Compressed(block)) = Cqe::parse((*from).as_bytes())
                {
                    let at = index + (to.byte_offset_from_unsigned(first) >> self.shift) as u64;
                    let last = if to == first { *title } else { *to.byte_sub(step) };
                    for (skipped, cqe) in (0..).zip(block.expand(&last)) {
                        to.write(cqe);
                        (from, to) = (from.wrapping_byte_add(step), to.wrapping_byte_add(step));
                        if skipped > 0 {
                            memory.mark_skipped(at + skipped);
                        }
                    }
                    continue;
                }
                if (*from).format() == CqeFormat::SCATTER_64 && step == Cqe128::BYTES {
                    to.sub(1).write(from.sub(1).read());
                }
                to.write(from.read());
                (*to).set_owner(false);
                (from, to) = (from.wrapping_byte_add(step), to.wrapping_byte_add(step));
            }
            if to != first {
                *title = *to.wrapping_byte_sub(step);
            }
        }
        (first, to)
    }
}
