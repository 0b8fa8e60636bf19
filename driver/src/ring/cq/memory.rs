//! Where a completion ring is, and which of its entries the device has written.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU32};

use mlx5_prm::{
    CompressedCqe, CqArm, CqDoorbellRecord, Cqe64, Cqe128, CqeFormat, CqeOpcode, Field, u2,
};
use zerocopy::{IntoBytes, transmute};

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
    /// Whether the device may pack several completions into an entry, in the enhanced layout.
    pub compressed: bool,
}

/// The last two bytes of a CQE, which say whether it is written and what it is.
const ENDING: Field = Cqe64::VALIDITY_ITERATION_COUNT;

impl CqMemory {
    /// An uncompressed queue of 64-byte entries.
    pub fn new(
        cqn: u32,
        ring: NonNull<u8>,
        entries: u32,
        record: NonNull<u8>,
        uar_page: NonNull<u8>,
    ) -> Self {
        Self { cqn, ring, entries, entry_bytes: Cqe64::BYTES, record, uar_page, compressed: false }
    }

    /// Marks every entry as unwritten and resets the record, as a new queue needs.
    ///
    /// # Safety
    ///
    /// The ring and the record must be as described, and the device must not know them yet.
    ///
    /// # Panics
    ///
    /// If `entries` or `entry_bytes` is out of range.
    pub unsafe fn clear(&self) {
        self.check();
        let unwritten = Cqe64::new()
            .with_opcode(CqeOpcode::INVALID)
            .with_owner(true)
            .with_validity_iteration_count(u8::MAX);
        // The first arming has sequence number 0, so the record must start with another.
        let unarmed = CqDoorbellRecord::new().with_arm(CqArm::new().with_sequence(u2::new(2)));
        // SAFETY: every entry is in the ring, and nobody else uses the memory yet.
        unsafe {
            (0..self.entries).for_each(|index| self.cqe(index.into()).write(unwritten));
            self.record.cast().write(unarmed);
        }
    }

    pub(super) fn check(&self) {
        assert!(self.entries.is_power_of_two(), "a ring's size is a power of two");
        assert!(matches!(self.entry_bytes, Cqe64::BYTES | Cqe128::BYTES), "not an entry's size");
    }

    /// # Safety
    ///
    /// The record must be mapped for as long as the reference is used.
    #[inline(always)]
    pub(super) unsafe fn consumer_word(&self) -> &AtomicU32 {
        // SAFETY: the word is aligned, and the program reaches it only through this.
        unsafe {
            AtomicU32::from_ptr(
                self.record.add(CqDoorbellRecord::CONSUMER.byte_offset()).cast().as_ptr(),
            )
        }
    }

    /// The CQE of the entry at an index that never wraps.
    #[inline]
    pub(super) fn cqe(&self, index: u64) -> *mut Cqe64 {
        let end = (self.slot(index) + 1) * self.entry_bytes;
        self.ring.as_ptr().wrapping_add(end - Cqe64::BYTES).cast()
    }

    /// Where the CQE of an entry after the last would be.
    pub(super) fn end(&self) -> *mut Cqe64 {
        self.cqe(0).wrapping_byte_add(self.entries as usize * self.entry_bytes)
    }

    #[inline]
    pub(super) fn slot(&self, index: u64) -> usize {
        (index as u32 & (self.entries - 1)) as usize
    }

    #[inline]
    pub(super) fn lap(&self, index: u64) -> u8 {
        (index >> self.entries.trailing_zeros()) as u8
    }

    /// How many indices the entry at `index` stands for: 0 if the device has not written it, and
    /// more than 1 for a compressed block. Any thread may ask.
    ///
    /// # Safety
    ///
    /// The ring must be mapped.
    #[inline]
    pub(super) unsafe fn span(&self, index: u64) -> u64 {
        // SAFETY: the entry is in the ring.
        let (cqe, lap) = (unsafe { Self::ending_of(self.cqe(index)) }, self.lap(index));
        if !self.compressed {
            return (cqe.owner() == (lap % 2 == 1)).into();
        }
        let block: CompressedCqe = transmute!(cqe);
        let minis = usize::from(block.last_mini().value()) + 1;
        match cqe.format() {
            _ if cqe.validity_iteration_count() != lap => 0,
            CqeFormat::COMPRESSED if minis <= CompressedCqe::MINIS.count() => minis as u64,
            _ => 1,
        }
    }

    /// A CQE that has only the last two bytes of this one. One load gets both of the same lap.
    ///
    /// # Safety
    ///
    /// `cqe` must be an entry's of a mapped ring.
    #[inline(always)]
    pub(super) unsafe fn ending_of(cqe: *mut Cqe64) -> Cqe64 {
        // SAFETY: they are two aligned bytes of the entry.
        let ending = unsafe { AtomicU16::from_ptr(cqe.byte_add(ENDING.byte_offset()).cast()) };
        let mut cqe = Cqe64::new();
        cqe.as_mut_bytes()[ENDING.byte_offset()..].copy_from_slice(ending.load(Relaxed).as_bytes());
        cqe
    }

    /// Makes an entry that a compressed block has skipped look written in this lap. Left alone for
    /// 256 laps, it would pass for new.
    ///
    /// # Safety
    ///
    /// The ring must be mapped, and the consumer index must not have passed the entry.
    #[inline]
    pub(super) unsafe fn mark_skipped(&self, index: u64) {
        let cqe = Cqe64::new().with_validity_iteration_count(self.lap(index));
        let ending = cqe.as_bytes().last_chunk().expect("a CQE is longer");
        // SAFETY: two aligned bytes of an entry, which the device leaves alone until the consumer
        // index has passed it. Other threads may be asking for its span.
        unsafe { AtomicU16::from_ptr(self.ending(index)) }
            .store(u16::from_ne_bytes(*ending), Relaxed);
    }

    #[inline]
    pub(super) fn ending(&self, index: u64) -> *mut u16 {
        self.cqe(index).wrapping_byte_add(ENDING.byte_offset()).cast()
    }
}
