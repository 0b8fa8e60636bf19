//! Telling the device of new WQEs: the doorbell record, and then the register.

use std::ptr::{self, NonNull};

use mlx5_prm::DoorbellCounter;
use mlx5_prm::wqe::SEGMENT_BYTES;
use zerocopy::transmute;

use crate::backend::barrier;
use crate::ring::vector::{BLOCK_SEGMENTS, Vector};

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

    #[inline(always)]
    pub(super) fn record(&mut self, head: u16) {
        let counter = transmute!(DoorbellCounter::new().with_counter(head));
        barrier::to_device();
        // SAFETY: the record is mapped and aligned.
        unsafe { self.record.write_volatile(counter) };
    }

    /// Makes the WQEs up to `head` the device's, and rings with the first 8 bytes of the last.
    #[inline(always)]
    pub(super) fn ring(&mut self, head: u16, first_word: u64) {
        self.record(head);
        barrier::flush_stores();
        self.knock(first_word);
    }

    /// As [`Doorbell::ring`], for one WQE of `segments`, which goes to the register whole if it
    /// fits. `block` gives its blocks in turn, and `control` is its first segment.
    #[inline(always)]
    pub(super) fn ring_alone(
        &mut self,
        ring: Ring,
        head: u16,
        control: Vector,
        segments: usize,
        mut block: impl FnMut() -> [Vector; BLOCK_SEGMENTS],
    ) {
        self.record(head);
        barrier::flush_stores();
        let half = self.half;
        // A lone control segment gains nothing from BlueFlame.
        if segments == 1 || segments * SEGMENT_BYTES > half {
            std::hint::cold_path();
            let [first_word, _]: [u64; 2] = transmute!(control);
            return self.knock(first_word);
        }
        let register = self.register;
        let mut to = ptr::with_exposed_provenance_mut::<Vector>(register);
        let end = to.wrapping_add(segments);
        loop {
            for segment in block() {
                // SAFETY: a half is whole blocks, and holds those of the WQE.
                unsafe { to.write_volatile(segment) };
                to = to.wrapping_add(1);
            }
            if to >= end {
                break;
            }
        }
        self.register = register ^ half;
        match ring {
            Ring::NowOnThisThread => barrier::gather_stores(),
            Ring::Now | Ring::Later => barrier::flush_stores(),
        }
    }

    #[inline(always)]
    fn knock(&mut self, first_word: u64) {
        // SAFETY: the register is mapped and aligned; one 8-byte store is safe on a shared one.
        unsafe {
            ptr::with_exposed_provenance_mut::<u64>(self.register).write_volatile(first_word)
        };
        self.register ^= self.half;
        barrier::flush_stores();
    }
}
