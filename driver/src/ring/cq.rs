//! The completion ring: ownership, the consumer index, and compressed blocks.

use std::ptr::NonNull;
use std::sync::Arc;

use mlx5_prm::{
    CompressedCqe, CqArm, CqConsumerIndex, CqDoorbell, CqDoorbellRecord, Cqe64, CqeFormat,
    CqeOpcode, UarPage, u2, u24,
};
use zerocopy::{IntoBytes, transmute};

use super::{address_in, copy};
use crate::backend::barrier;
use crate::device::{DmaBuffer, Record, Register};

/// The consumer index is published at least this often.
const WINDOW: u32 = 64;

const OWNER: u8 = Cqe64::new().with_owner(true).op_own();

/// Where a completion queue is.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct CqMemory {
    /// The CQ's number.
    pub cqn: u32,
    /// The ring.
    pub ring: NonNull<u8>,
    /// How many entries it has; a power of two.
    pub entries: u32,
    /// The bytes of each: 64, or 128 with the CQE in the second half.
    pub entry_bytes: usize,
    /// The doorbell record: the consumer index, then the arming word.
    pub record: NonNull<u8>,
    /// The UAR page through which it is armed.
    pub uar_page: NonNull<u8>,
}

/// A completion ring as any thread may look at it.
#[derive(Debug)]
pub(crate) struct CqView {
    buffer: DmaBuffer,
    record: Record,
    entries: u32,
    entry_bytes: usize,
    compressed: bool,
}

impl CqView {
    /// Entries that the ring needs beyond those its queues reserve: the poller frees a request
    /// before it publishes the consumer index, by up to a window and a compressed block.
    pub(crate) const SPARE: u32 = WINDOW + 8;

    /// Marks every entry as unwritten, and resets the record.
    pub(crate) fn new(
        buffer: DmaBuffer,
        record: Record,
        entries: u32,
        entry_bytes: usize,
        compressed: bool,
    ) -> Self {
        assert!(entries.is_power_of_two() && entries > Self::SPARE);
        assert!(entry_bytes.is_multiple_of(Cqe64::BYTES) && entry_bytes > 0);
        address_in(&buffer, 0, entries as usize * entry_bytes);
        let view = Self { buffer, record, entries, entry_bytes, compressed };
        let unwritten = Cqe64::new()
            .with_opcode(CqeOpcode::INVALID)
            .with_owner(true)
            .with_validity_iteration_count(u8::MAX);
        // The first arming has sequence number 0, so the record must start with another.
        let unarmed = CqDoorbellRecord::new().with_arm(CqArm::new().with_sequence(u2::new(2)));
        // SAFETY: the ring and the record are mapped, and the device does not know them yet.
        unsafe {
            (0..entries).for_each(|index| view.cqe(index).write(unwritten));
            view.record().cast().write(unarmed);
        }
        view
    }

    pub(crate) fn memory(&self, cqn: u32, uar_page: NonNull<u8>) -> CqMemory {
        let (ring, record) = (self.buffer.as_ptr(), self.record());
        CqMemory {
            cqn,
            ring,
            entries: self.entries,
            entry_bytes: self.entry_bytes,
            record,
            uar_page,
        }
    }

    pub(crate) fn entries(&self) -> u32 {
        self.entries
    }

    /// Whether the poller has dealt with every CQE that was written before this call.
    pub(crate) fn is_drained(&self) -> bool {
        // SAFETY: the record is mapped and aligned.
        let word = unsafe { self.consumer_word().read_volatile() };
        let published: CqConsumerIndex = transmute!(word);
        // A compressed ring counts more laps than the published index holds, unless it is small.
        let laps = (1u32 << 24) / self.entries;
        let known = u8::try_from(laps - 1).unwrap_or(u8::MAX);
        !self.is_written(published.consumer_index().value(), known)
    }

    fn record(&self) -> NonNull<u8> {
        address_in(self.record.page(), self.record.offset(), CqDoorbellRecord::BYTES)
    }

    fn consumer_word(&self) -> NonNull<u32> {
        // SAFETY: within the record.
        unsafe { self.record().add(CqDoorbellRecord::CONSUMER.byte_offset()).cast() }
    }

    #[inline]
    fn cqe(&self, index: u32) -> NonNull<Cqe64> {
        let end = ((index & (self.entries - 1)) as usize + 1) * self.entry_bytes;
        // SAFETY: `new` checked that the ring is in the buffer.
        unsafe { self.buffer.as_ptr().add(end - Cqe64::BYTES).cast() }
    }

    #[inline]
    fn lap(&self, index: u32) -> u8 {
        (index >> self.entries.trailing_zeros()) as u8
    }

    /// Whether the device has written entry `index`, going by the bits `known` of its lap.
    #[inline]
    fn is_written(&self, index: u32, known: u8) -> bool {
        let (field, bits) = match self.compressed {
            true => (Cqe64::VALIDITY_ITERATION_COUNT, known),
            false => (Cqe64::OP_OWN, OWNER),
        };
        // SAFETY: within the entry.
        let byte = unsafe { self.cqe(index).cast::<u8>().add(field.byte_offset()).read_volatile() };
        (byte ^ self.lap(index)) & bits == 0
    }
}

/// What the entry at the cursor is, at a glance.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ready {
    /// Not written yet.
    No,
    /// A request succeeded, and the CQE holds no data.
    Sent,
    /// A receive succeeded, and the CQE holds no data.
    Received,
    /// Only [`CqRing::current`] can tell.
    Unknown,
}

/// A compressed block that is being read, and the CQE that gives its entries their other fields.
#[derive(Debug, Default)]
struct Expansion {
    /// Also holds the counter of the last receive given out.
    title: Cqe64,
    block: CompressedCqe,
    /// How many entries of `block` are done; 0 between blocks.
    done: u8,
}

/// A CQE's WQE counter, in the forms that take the fewest instructions to get.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Counter(u32);

impl Counter {
    #[inline(always)]
    pub(crate) fn of(cqe: &Cqe64) -> Self {
        let bytes = cqe.as_bytes()[Cqe64::WQE_COUNTER.byte_offset()..].first_chunk();
        Self(u32::from_le_bytes(*bytes.expect("two more bytes follow it")))
    }

    /// The counter times 16, with anything in the low four bits.
    #[inline(always)]
    pub(crate) fn times_16(self) -> usize {
        (self.0.swap_bytes() >> 12) as usize
    }

    /// The counter with its bytes swapped, with anything in the high half.
    #[inline(always)]
    pub(crate) fn swapped(self) -> u32 {
        self.0
    }

    #[inline(always)]
    pub(crate) fn get(self) -> u16 {
        (self.swapped() as u16).swap_bytes()
    }
}

/// A copy of where a [`CqRing`] is, which a loop keeps in a register.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Cursor(*const Cqe64);

// SAFETY: only its ring reads through it.
unsafe impl Send for Cursor {}
// SAFETY: as for `Send`.
unsafe impl Sync for Cursor {}

/// The poller's end of a completion ring.
///
/// It walks a pointer through one window at a time, within which the ring does not wrap and the
/// owner bit does not change. A compressed ring has empty windows, so it is never glanced at.
#[derive(Debug)]
pub(crate) struct CqRing {
    at: *const Cqe64,
    window_end: *const Cqe64,
    entry_bytes: usize,
    /// Of `entry_bytes`.
    shift: u32,
    /// What turns an address in this window, shifted, into its index.
    bias: u32,
    /// The owner bit of a written entry in this window.
    owner: u8,
    consumer_word: NonNull<u32>,
    expansion: Expansion,
    view: Arc<CqView>,
}

// SAFETY: the pointers are into memory that `view` keeps, and are used only through `&mut self`
// or to read.
unsafe impl Send for CqRing {}
// SAFETY: as for `Send`.
unsafe impl Sync for CqRing {}

impl CqRing {
    /// There must be only one for a view.
    pub(crate) fn new(view: Arc<CqView>) -> Self {
        let mut ring = Self {
            at: std::ptr::null(),
            window_end: std::ptr::null(),
            entry_bytes: view.entry_bytes,
            shift: view.entry_bytes.trailing_zeros(),
            bias: 0,
            owner: 0,
            consumer_word: view.consumer_word(),
            expansion: Expansion::default(),
            view,
        };
        ring.move_to(0);
        ring
    }

    pub(crate) fn view(&self) -> &CqView {
        &self.view
    }

    /// The index of the first entry that is not done with.
    #[inline(always)]
    pub(crate) fn index(&self) -> u32 {
        self.bias.wrapping_add((self.at.addr() >> self.shift) as u32)
    }

    /// Gives the entries before the cursor back to the device.
    #[inline(always)]
    pub(crate) fn publish(&mut self) {
        let index = u24::extract_u32(self.index(), 0);
        let word = transmute!(CqConsumerIndex::new().with_consumer_index(index));
        barrier::from_device();
        // SAFETY: the record is mapped and aligned.
        unsafe { self.consumer_word.write_volatile(word) };
    }

    /// Whether [`CqRing::current`] would give something.
    pub(crate) fn has_entry(&self) -> bool {
        self.expansion.done > 0 || self.view.is_written(self.index(), u8::MAX)
    }

    /// Asks for an event once there is an entry at the cursor, as libmlx5's `mlx5_arm_cq` does.
    pub(crate) fn arm(&mut self, request: CqArm, cqn: u24, register: &Register) {
        let request = request.with_consumer_index(u24::extract_u32(self.index(), 0));
        let doorbell = CqDoorbell::new().with_arm(request).with_cqn(cqn);
        // SAFETY: the record and the UAR page are mapped, and both places are aligned.
        unsafe {
            let word = self.view.record().add(CqDoorbellRecord::ARM.byte_offset());
            word.cast::<u32>().write_volatile(transmute!(request));
            // The device may read the record instead of the doorbell.
            barrier::flush_stores();
            let place = register.page().add(UarPage::CQ_DOORBELL.byte_offset());
            place.cast::<u64>().write_volatile(transmute!(doorbell));
        }
        // Or the doorbell could stay in a write-combining buffer while this thread sleeps.
        barrier::flush_stores();
    }

    #[inline(always)]
    pub(crate) fn cursor(&self) -> Cursor {
        Cursor(self.at)
    }

    /// Looks at the entry at the cursor and, if it is `Sent` or `Received`, copies it. Follow
    /// those two with [`CqRing::step`] or [`CqRing::current`].
    ///
    /// # Safety
    ///
    /// `cursor` must be this ring's present one.
    #[inline(always)]
    pub(crate) unsafe fn glance(&mut self, Cursor(at): &mut Cursor) -> (Ready, Cqe64) {
        const SENT: u8 = Cqe64::new().with_opcode(CqeOpcode::REQ).op_own();
        // The four opcodes of a receive follow each other, so they differ from the first in two bits.
        const FIRST: u8 = Cqe64::new().with_opcode(CqeOpcode::RESP_WR_IMM).op_own();
        const LAST: u8 = Cqe64::new().with_opcode(CqeOpcode::RESP_SEND_INV).with_se(true).op_own();

        if *at >= self.window_end {
            std::hint::cold_path();
            let Some(first) = self.next_window() else { return (Ready::Unknown, Cqe64::new()) };
            *at = first.as_ptr();
        }
        // SAFETY: `at` is an entry of the ring.
        let op_own = unsafe { at.cast::<u8>().add(Cqe64::OP_OWN.byte_offset()).read_volatile() };
        let ready = match op_own ^ self.owner {
            SENT => Ready::Sent,
            byte if byte.wrapping_sub(FIRST) & !(LAST - FIRST) == 0 => Ready::Received,
            byte if byte & OWNER != 0 => return (Ready::No, Cqe64::new()),
            _ => return (Ready::Unknown, Cqe64::new()),
        };
        barrier::from_device();
        // SAFETY: the entry is ours until the consumer index passes it.
        (ready, unsafe { at.read() })
    }

    /// Moves past the entry that [`CqRing::glance`] copied.
    ///
    /// # Safety
    ///
    /// `cursor` must be the one that it was given.
    #[inline(always)]
    pub(crate) unsafe fn step(&mut self, cursor: &mut Cursor) {
        cursor.0 = cursor.0.wrapping_byte_add(self.entry_bytes);
        self.at = cursor.0;
    }

    /// The next completion, whatever its form. [`CqRing::advance`] moves past it.
    #[inline]
    pub(crate) fn current(&mut self) -> Option<Cqe64> {
        if self.expansion.done > 0 {
            return Some(self.expanded());
        }
        self.next_window();
        if !self.view.is_written(self.index(), u8::MAX) {
            return None;
        }
        barrier::from_device();
        // SAFETY: the entry is ours until the consumer index passes it.
        let cqe = unsafe { self.at.read() };
        if self.view.compressed && cqe.format() == CqeFormat::COMPRESSED {
            self.expansion.block = transmute!(cqe);
            return Some(self.expanded());
        }
        self.expansion.block = CompressedCqe::new();
        Some(cqe)
    }

    /// The `len` bytes of data that `cqe`, which is current, holds; `None` if it cannot hold them.
    pub(crate) fn scattered(&self, cqe: &Cqe64, len: usize) -> Option<[u8; Cqe64::BYTES]> {
        let mut data = [0; Cqe64::BYTES];
        match cqe.format() {
            CqeFormat::SCATTER_32 => {
                data.get_mut(..len)?.copy_from_slice(cqe.scatter_32_ref().get(..len)?);
            }
            CqeFormat::SCATTER_64 if self.entry_bytes > Cqe64::BYTES && len <= Cqe64::BYTES => {
                // SAFETY: a 128-byte entry starts that far before its CQE.
                unsafe { copy(self.at.sub(1).cast(), data.as_mut_ptr(), len) };
            }
            _ => return None,
        }
        Some(data)
    }

    /// Moves past `cqe`, which [`CqRing::current`] gave.
    #[inline]
    pub(crate) fn advance(&mut self, cqe: &Cqe64) {
        if !self.view.compressed {
            self.at = self.at.wrapping_byte_add(self.entry_bytes);
            return;
        }
        let index = self.index();
        let Expansion { title, block, done } = &mut self.expansion;
        *title = *cqe;
        let mut entries = 1;
        if block.format() == CqeFormat::COMPRESSED {
            *done += 1;
            if *done < Self::block_len(block) {
                return;
            }
            entries = std::mem::take(done).into();
        }
        // A block stands for entries that the device skips. Left alone for 256 laps, one of them
        // would pass for written.
        for skipped in (1..entries).map(|i| index.wrapping_add(i)) {
            let field = Cqe64::VALIDITY_ITERATION_COUNT.byte_offset();
            // SAFETY: within an entry that is ours until the consumer index passes it.
            unsafe {
                self.view
                    .cqe(skipped)
                    .cast::<u8>()
                    .add(field)
                    .write_volatile(self.view.lap(skipped))
            };
        }
        self.move_to(index.wrapping_add(entries));
    }

    fn block_len(block: &CompressedCqe) -> u8 {
        const MOST: u8 = (CompressedCqe::VALIDITY_ITERATION_COUNT.byte_offset() / 8) as u8;
        (block.last_mini().value() + 1).min(MOST)
    }

    /// The CQE that the next entry of the compressed block stands for.
    fn expanded(&self) -> Cqe64 {
        let Expansion { title, block, done } = &self.expansion;
        let mini = block.minis(usize::from(*done));
        let cqe = title.with_format(CqeFormat::PLAIN).with_byte_cnt(mini.byte_cnt());
        match title.opcode() {
            CqeOpcode::REQ => {
                cqe.with_wqe_counter(mini.wqe_counter()).with_wqe_opcode(mini.wqe_opcode())
            }
            _ => cqe.with_wqe_counter(title.wqe_counter().wrapping_add(1)),
        }
    }

    /// If the cursor has come to the end of a window, starts the next and gives its first entry.
    #[inline]
    fn next_window(&mut self) -> Option<NonNull<Cqe64>> {
        if self.at != self.window_end || self.view.compressed {
            return None;
        }
        self.move_to(self.index());
        NonNull::new(self.at.cast_mut())
    }

    /// Starts a window at `index`, and publishes that as the consumer index.
    #[inline]
    fn move_to(&mut self, index: u32) {
        let len = if self.view.compressed { 0 } else { WINDOW as usize };
        self.at = self.view.cqe(index).as_ptr();
        self.window_end = self.at.wrapping_byte_add(len * self.entry_bytes);
        self.bias = index.wrapping_sub((self.at.addr() >> self.shift) as u32);
        self.owner = self.view.lap(index) & OWNER;
        self.publish();
    }
}
