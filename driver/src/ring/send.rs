//! The send ring and its doorbell.

use std::ptr::{self, NonNull};
use std::slice;

use mlx5_prm::wqe::{BLOCK_BYTES, SEGMENT_BYTES};
use mlx5_prm::{CompletionMode, DoorbellCounter, FenceMode, WqeAv, WqeCtrlSeg, u6, u24};
use zerocopy::transmute;

use crate::backend::barrier;
use crate::ring::op::Operation;
use crate::ring::{Payload, Request, Segment, put};

pub(crate) const BLOCK_SEGMENTS: usize = BLOCK_BYTES / SEGMENT_BYTES;

// The widest store that every CPU of the architecture has.
#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::{uint64x2_t as Vector, vorrq_u64 as or};
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m128i as Vector, _mm_or_si128 as or};

#[derive(Debug, Clone, Copy, Default)]
#[repr(C, align(64))]
struct Block([Segment; BLOCK_SEGMENTS]);

/// Where a send queue is.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct SendMemory {
    /// The QP's number; 24 bits.
    pub qpn: u32,
    /// The ring, aligned to 64 bytes.
    pub ring: NonNull<u8>,
    /// Its size in blocks of 64 bytes; a power of two.
    pub blocks: u32,
    /// The send counter of the doorbell record, aligned to 4 bytes.
    pub record: NonNull<u8>,
    /// The doorbell register, aligned to its size.
    pub register: NonNull<u8>,
    /// Half the register's size if whole WQEs may be written to it, and else 0.
    pub blueflame_bytes: usize,
}

impl SendMemory {
    /// A queue that rings with 8 bytes only.
    pub fn new(
        qpn: u32,
        ring: NonNull<u8>,
        blocks: u32,
        record: NonNull<u8>,
        register: NonNull<u8>,
    ) -> Self {
        Self { qpn, ring, blocks, record, register, blueflame_bytes: 0 }
    }
}

/// Where the next WQE goes. Read once and handed on, so that no store makes the compiler read it again.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Place {
    index: u16,
    /// Its block in the ring, times [`Place::SCALE`].
    pub(crate) scaled: usize,
    end: usize,
}

impl Place {
    /// The size of a request's record, so that one number addresses both the records and the ring.
    pub(crate) const SCALE: usize = 16;

    /// Whether a WQE of this size would cross the end of the ring.
    #[inline(always)]
    pub(crate) fn wraps(self, segments: usize) -> bool {
        segments > BLOCK_SEGMENTS
            && self.scaled + segments.div_ceil(BLOCK_SEGMENTS) * Self::SCALE > self.end
    }
}

/// Writes WQEs into a send ring, and rings its doorbell.
#[derive(Debug)]
pub struct SendRing {
    ring: NonNull<Block>,
    /// The last block, and the one after it, times [`Place::SCALE`].
    last: usize,
    end: usize,
    /// The index of the next WQE.
    head: u16,
    qpn: u24,
    /// The first 8 bytes of a control segment that holds only the QP's number and, by position,
    /// one of the common sizes.
    addressed: [u64; 2 * BLOCK_SEGMENTS],
    /// The first 8 bytes of the last WQE that was pushed.
    last_pushed: u64,
    record: NonNull<u32>,
    /// The half of the register to write next, as an address: changing halves is then one instruction.
    register: usize,
    blueflame_bytes: usize,
    /// Where a WQE that crosses the end of the ring is put together.
    scratch: Box<[Block; Self::MAX_SEGMENTS.div_ceil(BLOCK_SEGMENTS)]>,
}

// SAFETY: the ring's memory is written only through `&mut self`, and each doorbell leaves the
// core before the call returns.
unsafe impl Send for SendRing {}
// SAFETY: `&self` gives access to no shared memory.
unsafe impl Sync for SendRing {}

#[inline(always)]
fn first_word(control: WqeCtrlSeg) -> u64 {
    u64::from_ne_bytes(control.doorbell())
}

impl SendRing {
    /// The most 16-byte segments that a WQE can have.
    pub const MAX_SEGMENTS: usize = 63;

    /// Starts at index 0.
    ///
    /// # Safety
    ///
    /// The ring, the record and the register must be as [`SendMemory`] describes, stay mapped
    /// while the value lives, and be written by nothing else meanwhile. A register without
    /// BlueFlame may be shared.
    ///
    /// # Panics
    ///
    /// If `blocks` is no power of two, or `qpn` has more than 24 bits.
    pub unsafe fn new(memory: SendMemory) -> Self {
        assert!(memory.blocks.is_power_of_two(), "a ring's size is a power of two");
        let qpn = u24::new(memory.qpn);
        let mut ring = Self {
            ring: memory.ring.cast(),
            last: (memory.blocks as usize - 1) * Place::SCALE,
            end: memory.blocks as usize * Place::SCALE,
            head: 0,
            qpn,
            addressed: std::array::from_fn(|ds| {
                first_word(WqeCtrlSeg::new().with_qpn(qpn).with_ds(u6::new(ds as u8)))
            }),
            last_pushed: 0,
            record: memory.record.cast(),
            register: memory.register.as_ptr().expose_provenance(),
            blueflame_bytes: memory.blueflame_bytes,
            scratch: Box::default(),
        };
        ring.seek(0);
        ring
    }

    /// Where it is.
    pub fn memory(&self) -> SendMemory {
        let register = ptr::with_exposed_provenance_mut(self.register & !self.blueflame_bytes);
        SendMemory {
            qpn: self.qpn.value(),
            ring: self.ring.cast(),
            blocks: (self.end / Place::SCALE) as u32,
            record: self.record.cast(),
            register: NonNull::new(register).expect("a register is not at address 0"),
            blueflame_bytes: self.blueflame_bytes,
        }
    }

    /// The index of the next WQE.
    #[inline(always)]
    pub fn index(&self) -> u16 {
        self.head
    }

    /// Sets the index of the next WQE, and the doorbell record to match.
    pub fn seek(&mut self, index: u16) {
        self.head = index;
        // SAFETY: the record is mapped and aligned.
        unsafe { self.record.write_volatile(self.counter()) };
    }

    /// The size of the WQE for a request, in 16-byte segments.
    #[inline(always)]
    pub fn segments<O: Operation, P: Payload>(
        to: Option<&WqeAv>,
        request: &Request<O, P>,
    ) -> usize {
        let address = to.map_or(0, |_| WqeAv::BYTES / SEGMENT_BYTES);
        1 + address + request.op.segments() + request.payload.segments()
    }

    /// Writes a request and rings, by BlueFlame if it fits. UD and DC need the address vector `to`.
    ///
    /// # Safety
    ///
    /// As for [`SendRing::push`].
    #[inline(always)]
    pub unsafe fn post<O: Operation, P: Payload>(
        &mut self,
        to: Option<&WqeAv>,
        request: Request<O, P>,
    ) {
        // SAFETY: the caller's promise.
        unsafe { self.post_at(self.place(), to, request, || ()) };
    }

    /// Calls `on_signal` if the request is signalled, so that its caller shares the branch.
    ///
    /// # Safety
    ///
    /// As for [`SendRing::push`]; `place` must be the present one.
    #[inline(always)]
    pub(crate) unsafe fn post_at<O: Operation, P: Payload>(
        &mut self,
        place: Place,
        to: Option<&WqeAv>,
        request: Request<O, P>,
        on_signal: impl FnOnce(),
    ) {
        let segments = Self::segments(to, &request);
        // SAFETY: the caller's promise; and each size is one that its method takes.
        unsafe {
            if segments <= BLOCK_SEGMENTS {
                self.post_short::<BLOCK_SEGMENTS, _, _>(place, to, request, on_signal);
            } else if segments <= 2 * BLOCK_SEGMENTS && !place.wraps(segments) {
                self.post_short::<{ 2 * BLOCK_SEGMENTS }, _, _>(place, to, request, on_signal);
            } else {
                request.signalled.then(on_signal);
                let (blocks, first_word) = self.write(place, to, &request);
                let wqe = blocks.cast::<Vector>();
                self.announce(first_word, segments, |i| wqe.add(i).read());
            }
        }
    }

    /// Builds the WQE aside, where the compiler can keep it in vector registers for both the ring
    /// and BlueFlame. Loading it back from the ring would stall the CPU at each segment.
    ///
    /// # Safety
    ///
    /// As for [`SendRing::post_at`]; the WQE's blocks must be `N` segments, and not wrap.
    #[inline(always)]
    unsafe fn post_short<const N: usize, O: Operation, P: Payload>(
        &mut self,
        place: Place,
        to: Option<&WqeAv>,
        request: Request<O, P>,
        on_signal: impl FnOnce(),
    ) {
        let (segments, mut wqe) = (Self::segments(to, &request), [Segment::default(); N]);
        let control = control_of(&request.signalled_if(false));
        let first_word = self.start(&mut wqe[..segments], control, place.index);
        fill(&mut wqe[1..segments], to, &request, self.qpn);
        let mut wqe: [Vector; N] = wqe.map(|segment| transmute!(segment));
        if request.signalled {
            on_signal();
            // SAFETY: every CPU of the architecture has it.
            wqe[0] =
                unsafe { or(wqe[0], transmute!(WqeCtrlSeg::new().with_ce(completion_mode(true)))) };
        }
        let out = self.block(place).cast::<Vector>();
        for (i, segment) in wqe.into_iter().enumerate() {
            if i < segments {
                // SAFETY: the blocks are free. Volatile, or the compiler would store it in pieces.
                unsafe { out.add(i).write_volatile(segment) };
            }
        }
        self.head = place.index.wrapping_add((N / BLOCK_SEGMENTS) as u16);
        self.announce(first_word, if segments == 1 { 1 } else { N }, |i| wqe[i]);
    }

    /// Rings for the one WQE before the head, whose blocks `segment` gives.
    #[inline(always)]
    fn announce(&mut self, first_word: u64, segments: usize, segment: impl Fn(usize) -> Vector) {
        self.publish();
        let half = self.blueflame_bytes;
        // A lone control segment gains nothing from BlueFlame.
        if segments == 1 || segments * SEGMENT_BYTES > half {
            std::hint::cold_path();
            return self.knock(first_word);
        }
        let register = self.register::<Vector>();
        for i in 0..segments.next_multiple_of(BLOCK_SEGMENTS) {
            // SAFETY: the blocks fit in the register's half.
            unsafe { register.add(i).write_volatile(segment(i)) };
        }
        self.leave_register(half);
    }

    /// Writes a request, for a later [`SendRing::ring`].
    ///
    /// # Safety
    ///
    /// The WQE must have at most [`SendRing::MAX_SEGMENTS`], no slice of 2 GiB or more, and fit in
    /// the blocks that the device is done with.
    #[inline(always)]
    pub unsafe fn push<O: Operation, P: Payload>(
        &mut self,
        to: Option<&WqeAv>,
        request: Request<O, P>,
    ) {
        // SAFETY: the caller's promise.
        unsafe { self.push_at(self.place(), to, request, || ()) };
    }

    /// # Safety
    ///
    /// As for [`SendRing::push`]; `place` must be the present one.
    #[inline(always)]
    pub(crate) unsafe fn push_at<O: Operation, P: Payload>(
        &mut self,
        place: Place,
        to: Option<&WqeAv>,
        request: Request<O, P>,
        on_signal: impl FnOnce(),
    ) {
        request.signalled.then(on_signal);
        // SAFETY: the caller's promise.
        self.last_pushed = unsafe { self.write(place, to, &request) }.1;
    }

    #[inline(always)]
    pub(crate) fn place(&self) -> Place {
        self.place_of(self.head)
    }

    #[inline(always)]
    pub(crate) fn place_of(&self, index: u16) -> Place {
        Place { index, scaled: (usize::from(index) * Place::SCALE) & self.last, end: self.end }
    }

    /// Writes a WQE built by hand, for a later [`SendRing::ring`]. Fills in the index, the QP
    /// number and the size of `control`.
    ///
    /// # Safety
    ///
    /// As for [`SendRing::push`]; and whatever the WQE makes the device do must be sound.
    pub unsafe fn push_segments(&mut self, control: WqeCtrlSeg, rest: &[[u8; 16]]) {
        let control = control.with_qpn(u24::new(0));
        // SAFETY: the caller's promise.
        let written = unsafe {
            self.compose(self.place(), control, 1 + rest.len(), |out| out.copy_from_slice(rest))
        };
        self.last_pushed = written.1;
    }

    /// Tells the device of the WQEs pushed since the last doorbell, if there are any.
    #[inline]
    pub fn ring(&mut self) {
        // SAFETY: the record is mapped, and only this ring writes it.
        if unsafe { self.record.read_volatile() } != self.counter() {
            self.publish();
            self.knock(self.last_pushed);
        }
    }

    /// Writes a request of one block at `place`, which is at or past the head, and leaves the head.
    ///
    /// # Safety
    ///
    /// As for [`SendRing::push`].
    #[inline(always)]
    pub(crate) unsafe fn stage<O: Operation, P: Payload>(
        &self,
        place: Place,
        request: &Request<O, P>,
    ) {
        let segments = Self::segments(None, request);
        // SAFETY: the block is free, by the caller's promise.
        let out = &mut unsafe { self.block(place).as_mut() }.0[..segments];
        self.start(out, control_of(request), place.index);
        fill(&mut out[1..], None, request, self.qpn);
    }

    /// Moves the head past staged WQEs, giving the first a fence mode and the last a signal.
    ///
    /// # Safety
    ///
    /// `count` WQEs, at least one, must have been staged from the head on.
    #[inline(always)]
    pub(crate) unsafe fn push_staged(&mut self, count: u16, fence: FenceMode, signalled: bool) {
        // SAFETY: the blocks are still ours, and each starts with a control segment.
        let control =
            |index| unsafe { self.block(self.place_of(index)).cast::<WqeCtrlSeg>().as_mut() };
        control(self.head).set_fm(fence);
        let last = control(self.head.wrapping_add(count - 1));
        last.set_ce(completion_mode(signalled));
        self.last_pushed = first_word(*last);
        self.head = self.head.wrapping_add(count);
    }

    #[inline(always)]
    fn block(&self, place: Place) -> NonNull<Block> {
        // SAFETY: a place is within the ring.
        unsafe { self.ring.byte_add(place.scaled * (BLOCK_BYTES / Place::SCALE)) }
    }

    /// # Safety
    ///
    /// As for [`SendRing::push`].
    #[inline(always)]
    unsafe fn write<O: Operation, P: Payload>(
        &mut self,
        place: Place,
        to: Option<&WqeAv>,
        request: &Request<O, P>,
    ) -> (NonNull<Block>, u64) {
        let (qpn, segments) = (self.qpn, Self::segments(to, request));
        // SAFETY: the caller's promise.
        unsafe {
            self.compose(
                place,
                control_of(request),
                segments,
                #[inline(always)]
                |out| fill(out, to, request, qpn),
            )
        }
    }

    /// Writes a WQE at the head and moves the head past it. Returns where its blocks are adjacent,
    /// and its first 8 bytes.
    ///
    /// # Safety
    ///
    /// As for [`SendRing::push`]; `place` must be the present one.
    #[inline(always)]
    unsafe fn compose(
        &mut self,
        place: Place,
        control: WqeCtrlSeg,
        segments: usize,
        rest: impl FnOnce(&mut [Segment]),
    ) -> (NonNull<Block>, u64) {
        let wraps = place.wraps(segments);
        // SAFETY: the segments are in the scratch space, or in free blocks before the ring's end.
        unsafe {
            let blocks = match wraps {
                true => NonNull::from(&mut *self.scratch).cast(),
                false => self.block(place),
            };
            let out = slice::from_raw_parts_mut(blocks.cast::<Segment>().as_ptr(), segments);
            let first_word = self.start(out, control, place.index);
            rest(&mut out[1..]);
            if wraps {
                self.copy_around(blocks, segments);
            }
            self.head = place.index.wrapping_add(segments.div_ceil(BLOCK_SEGMENTS) as u16);
            (blocks, first_word)
        }
    }

    /// Completes the control segment of the WQE that fills `out`. Returns its first 8 bytes.
    #[inline(always)]
    fn start(&self, out: &mut [Segment], control: WqeCtrlSeg, index: u16) -> u64 {
        let (addressed, size) = match self.addressed.get(out.len()) {
            Some(&sized) => (sized, 0),
            None => (self.addressed[0], out.len() as u8),
        };
        let control = control.with_wqe_index(index).with_ds(u6::extract_u8(size, 0));
        let [first, second]: [u64; 2] = transmute!(control);
        let first = first | addressed;
        put(out, [first, second]);
        first
    }

    /// # Safety
    ///
    /// `from` must hold `segments` segments, for which there is room at the head.
    #[cold]
    unsafe fn copy_around(&self, from: NonNull<Block>, segments: usize) {
        for (i, done) in (0..segments).step_by(BLOCK_SEGMENTS).enumerate() {
            let to = self.block(self.place_of(self.head.wrapping_add(i as u16))).cast::<Segment>();
            let count = (segments - done).min(BLOCK_SEGMENTS);
            // SAFETY: the caller's promise.
            unsafe { to.copy_from_nonoverlapping(from.add(i).cast(), count) };
        }
    }

    #[inline(always)]
    fn counter(&self) -> u32 {
        transmute!(DoorbellCounter::new().with_counter(self.index()))
    }

    /// Makes the WQEs up to the head the device's, ahead of a write to the register.
    #[inline(always)]
    fn publish(&mut self) {
        let counter = self.counter();
        barrier::to_device();
        // SAFETY: the record is mapped and aligned.
        unsafe { self.record.write_volatile(counter) };
        barrier::flush_stores();
    }

    #[inline(always)]
    fn register<T>(&self) -> *mut T {
        ptr::with_exposed_provenance_mut(self.register)
    }

    #[inline(always)]
    fn knock(&mut self, first_word: u64) {
        // SAFETY: the register is mapped and aligned; one 8-byte store is safe on a shared one.
        unsafe { self.register::<u64>().write_volatile(first_word) };
        self.leave_register(self.blueflame_bytes);
    }

    #[inline(always)]
    fn leave_register(&mut self, half: usize) {
        self.register ^= half;
        barrier::flush_stores();
    }
}

#[inline(always)]
fn completion_mode(signalled: bool) -> CompletionMode {
    if signalled { CompletionMode::ALWAYS } else { CompletionMode::ON_ERROR }
}

#[inline(always)]
fn control_of<O: Operation, P>(request: &Request<O, P>) -> WqeCtrlSeg {
    let flags = WqeCtrlSeg::new()
        .with_fm(request.fence)
        .with_ce(completion_mode(request.signalled))
        .with_se(request.solicited);
    request.op.control().with_fm_ce_se(flags.fm_ce_se())
}

/// Writes what follows the control segment.
#[inline(always)]
fn fill<O: Operation, P: Payload>(
    mut out: &mut [Segment],
    to: Option<&WqeAv>,
    request: &Request<O, P>,
    qpn: u24,
) {
    if let Some(&address) = to {
        out = put(out, address);
    }
    let (op, payload) = out.split_at_mut(request.op.segments());
    request.op.write(op, qpn);
    request.payload.write(payload);
}
