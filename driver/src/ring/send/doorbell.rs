//! Telling the device of new WQEs: the doorbell record, and then the register.

use std::ptr::{self, NonNull};

use mlx5_prm::DoorbellCounter;
use mlx5_prm::wqe::SEGMENT_BYTES;
use zerocopy::transmute;

use crate::backend::barrier;
use crate::ring::vector::{Block, Vector};

/// When a request is rung.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ring {
    Now,
    /// Now, on a queue that stays on this thread until [`barrier::flush_stores`] has run. A
    /// BlueFlame copy then needs no barrier after it: it fills whole write-combining buffers, which
    /// leave the core by themselves, and the barrier before the next doorbell keeps the two in order.
    NowOnThisThread,
    /// With a later one.
    Later,
}

#[derive(Debug)]
pub(super) struct Doorbell {
    pub(super) record: NonNull<u32>,
    /// The half of the register to write next, as an address: changing halves is then one instruction.
    register: usize,
    /// The bytes of a half; 0 without BlueFlame.
    pub(super) half: usize,
}

impl Doorbell {
    /// # Safety
    ///
    /// As for [`SendRing::new`](super::SendRing::new).
    pub(super) unsafe fn new(record: NonNull<u8>, register: NonNull<u8>, half: usize) -> Self {
        Self { record: record.cast(), register: register.as_ptr().expose_provenance(), half }
    }

    pub(super) fn register(&self) -> NonNull<u8> {
        let register = ptr::with_exposed_provenance_mut(self.register & !self.half);
        NonNull::new(register).expect("a register is not at address 0")
    }

    /// The index up to which the device has been told of WQEs.
    #[inline(always)]
    pub(super) fn recorded(&self) -> u16 {
        // SAFETY: the record is mapped and aligned, and only this doorbell writes it.
        let counter: DoorbellCounter = transmute!(unsafe { self.record.read_volatile() });
        counter.counter()
    }

    /// Clears what an earlier user left in the record.
    pub(super) fn reset(&mut self, head: u16) {
        let counter = transmute!(DoorbellCounter::new().with_counter(head));
        // SAFETY: the record is mapped and aligned.
        unsafe { self.record.write_volatile(counter) };
    }

    #[inline(always)]
    fn record(&mut self, head: u16) {
        barrier::to_device();
        // SAFETY: the record is mapped and aligned, and the counter lies within it.
        unsafe {
            let counter = self.record.byte_add(DoorbellCounter::COUNTER.byte_offset());
            counter.cast::<u16>().write_volatile(head.to_be());
        }
        barrier::flush_stores();
    }

    /// Makes the WQEs up to `head` the device's, and rings with the first 8 bytes of the last.
    #[inline(always)]
    pub(super) fn ring(&mut self, head: u16, first_word: u64) {
        self.record(head);
        self.knock(first_word);
    }

    /// As [`Doorbell::ring`], for one WQE of `segments` that starts with `control`. If it fits in
    /// the register, `copy` is to write its blocks there, whole and in order.
    #[inline(always)]
    pub(super) fn ring_alone(
        &mut self,
        ring: Ring,
        (head, control, segments): (u16, Vector, usize),
        copy: impl FnOnce(*mut Block),
    ) {
        self.record(head);
        let half = self.half;
        // A lone control segment gains nothing from BlueFlame.
        if segments == 1 || segments * SEGMENT_BYTES > half {
            std::hint::cold_path();
            let [first_word, _]: [u64; 2] = transmute!(control);
            return self.knock(first_word);
        }
        copy(self.next_half());
        match ring {
            Ring::NowOnThisThread => barrier::gather_stores(),
            Ring::Now | Ring::Later => barrier::flush_stores(),
        }
        self.change_half(half);
    }

    #[inline(always)]
    fn next_half<T>(&self) -> *mut T {
        // SAFETY: it is a field. Volatile, as in `change_half`.
        ptr::with_exposed_provenance_mut(unsafe { (&raw const self.register).read_volatile() })
    }

    #[inline(always)]
    fn change_half(&mut self, half: usize) {
        let register = &raw mut self.register;
        // SAFETY: it is a field. Volatile, so that it stays in memory and this is one instruction.
        unsafe { register.write_volatile(register.read_volatile() ^ half) };
    }

    #[inline(always)]
    fn knock(&mut self, first_word: u64) {
        // SAFETY: the register is mapped and aligned. A shared one is not write-combining, so
        // each thread's 8 bytes arrive whole.
        unsafe { self.next_half::<u64>().write_volatile(first_word) };
        barrier::flush_stores();
        self.change_half(self.half);
    }
}
