//! The send ring.
//!
//! An ordinary request goes by way of a [`Draft`], in inlined code. One that has an empty
//! slice, or that crosses the end of the ring, is put together aside and copied in.

mod doorbell;
mod draft;

use std::ptr::NonNull;

pub(crate) use doorbell::Ring;
pub(crate) use draft::Draft;
use mlx5_prm::wqe::{BLOCK_BYTES, SEGMENT_BYTES};
use mlx5_prm::{CompletionMode, FenceMode, WqeAv, WqeCtrlSeg, u6, u24};
use zerocopy::transmute;

use self::doorbell::Doorbell;
use super::request::op::Operation;
use super::request::{Payload, Request, put};
use super::sync::opaque;
use super::table::Scaled;
use super::vector::{
    BLOCK_SEGMENTS, Block, HAS_SHUFFLE, Segment, Vector, indexed_control, store_block, vector, xor,
};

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

/// Where a WQE goes. Read once and handed on, so that no store makes the compiler read it again.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Place {
    index: u16,
    /// Its block, within the ring.
    pub(crate) block: Scaled,
}

/// Writes WQEs into a send ring, and rings its doorbell.
#[derive(Debug)]
#[repr(C)]
pub struct SendRing {
    ring: NonNull<Block>,
    /// The last block.
    last: Scaled,
    doorbell: Doorbell,
    /// The index of the next WQE.
    head: u16,
    /// The index of the last WQE that was pushed.
    last_pushed: u16,
    qpn: u24,
    /// A control segment that holds only the QP's number.
    addressed: Vector,
}

// SAFETY: the ring's memory is written only through `&mut self`, and each doorbell leaves the
// core before the call returns, or before the queue can leave the thread.
unsafe impl Send for SendRing {}
// SAFETY: the device does not write the ring, and `&self` only reads it, but for `stage`, whose
// caller has the queue to itself.
unsafe impl Sync for SendRing {}

impl SendRing {
    /// The most 16-byte segments that a WQE can have.
    pub const MAX_SEGMENTS: usize = mlx5_prm::u6::MASK as usize;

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
            last: Scaled::of(memory.blocks as usize - 1),
            // SAFETY: the record and the register are this ring's for as long as it lives.
            doorbell: unsafe {
                Doorbell::new(memory.record, memory.register, memory.blueflame_bytes)
            },
            head: 0,
            last_pushed: 0,
            qpn,
            addressed: vector(WqeCtrlSeg::new().with_qpn(qpn)),
        };
        ring.seek(0);
        ring
    }

    /// Where it is.
    pub fn memory(&self) -> SendMemory {
        SendMemory {
            qpn: self.qpn.value(),
            ring: self.ring.cast(),
            blocks: self.last.index() as u32 + 1,
            record: self.doorbell.record.cast(),
            register: self.doorbell.register(),
            blueflame_bytes: self.doorbell.half,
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
        self.doorbell.reset(index);
    }

    /// The size of the WQE for a request, in 16-byte segments.
    #[inline(always)]
    pub fn segments<O: Operation, P: Payload>(
        to: Option<&WqeAv>,
        request: &Request<O, P>,
    ) -> usize {
        header_segments(to, request) + request.payload.segments()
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
        // SAFETY: the caller has found room for the WQE.
        unsafe { self.write(to, request, Ring::Now) };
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
        let is_short = to.is_none()
            && P::IS_SLICES
            && !P::MAY_BE_LONG
            && Self::segments(None, &request) <= BLOCK_SEGMENTS;
        // SAFETY: the caller has found room for the WQE.
        unsafe {
            match is_short && !HAS_SHUFFLE {
                true => self.push_in_words(&request),
                false => self.write(to, request, Ring::Later),
            }
        }
    }

    /// Writes a WQE of one block from ordinary registers. That is the shorter way if no doorbell needs
    /// it in vector registers, and no shuffle would swap its bytes.
    ///
    /// # Safety
    ///
    /// As for [`SendRing::push`].
    #[inline(always)]
    unsafe fn push_in_words<O: Operation, P: Payload>(&mut self, request: &Request<O, P>) {
        let (header, segments) = (header_segments(None, request), Self::segments(None, request));
        let place = self.place_of(self.head);
        // SAFETY: the caller knows the block to be free.
        let out = unsafe { self.block(place).cast::<[Segment; BLOCK_SEGMENTS]>().as_mut() };
        request.payload.write(&mut out[header..segments]);
        fill_header(&mut out[1..header], None, request, self.qpn);
        let control = control_of(request, request.signalled).with_ds(u6::new(segments as u8));
        let [first, second]: [u64; 2] = transmute!(control.with_wqe_index(place.index));
        let [addressed, _]: [u64; 2] = transmute!(self.addressed);
        out[0] = transmute!([first | addressed, second]);
        (self.last_pushed, self.head) = (place.index, place.index.wrapping_add(1));
    }

    /// Writes a WQE built by hand, for a later [`SendRing::ring`]. Fills in the index, the QP
    /// number and the size of `control`.
    ///
    /// # Safety
    ///
    /// As for [`SendRing::push`]; and whatever the WQE makes the device do must be sound.
    pub unsafe fn push_segments(&mut self, control: WqeCtrlSeg, rest: &[[u8; 16]]) {
        let (index, segments) = (self.head, 1 + rest.len());
        let size = u6::extract_u8(segments as u8, 0);
        let control = control.with_qpn(self.qpn).with_wqe_index(index).with_ds(size).to_array();
        for (at, segment) in std::iter::once(&control).chain(rest).enumerate() {
            let block = self.block(self.place_of(index.wrapping_add((at / BLOCK_SEGMENTS) as u16)));
            // SAFETY: the WQE's blocks are free.
            unsafe { block.cast::<Segment>().add(at % BLOCK_SEGMENTS).write(*segment) };
        }
        (self.last_pushed, self.head) = (index, after(index, segments));
    }

    /// Tells the device of the WQEs pushed since the last doorbell, if there are any. A single one
    /// goes by BlueFlame if it fits.
    #[inline]
    pub fn ring(&mut self) {
        let recorded = self.doorbell.recorded();
        if recorded != self.head {
            if recorded == self.last_pushed {
                return self.ring_for_one();
            }
            // SAFETY: the block is in the ring.
            let first_word = unsafe { self.block(self.place_of(self.last_pushed)).cast().read() };
            self.doorbell.ring(self.head, first_word);
        }
    }

    /// Rings for the one WQE that has been pushed since the last doorbell.
    #[inline(never)]
    fn ring_for_one(&mut self) {
        let Self { ring, last, head, last_pushed, .. } = *self;
        // SAFETY: a wrapped position is a block of the ring.
        let block =
            |at: Scaled| unsafe { ring.byte_add(at.within(last).times(BLOCK_BYTES)).read() };
        let mut at = Scaled::of(last_pushed.into());
        let first = block(at);
        let control = first[0];
        let segments = WqeCtrlSeg::from_array(transmute!(control)).ds().value().into();
        self.doorbell.ring_alone(Ring::Now, (head, control, segments), |register| {
            // SAFETY: the register has room for the WQE's blocks.
            let store = |nth: usize, block| unsafe { store_block(register.add(nth), block) };
            store(0, first);
            let mut done = 1;
            while done * BLOCK_SEGMENTS < segments {
                at = at.next();
                store(done, block(at));
                if segments <= 2 * BLOCK_SEGMENTS {
                    break;
                }
                // Or the compiler would prepare for many rounds, where there is mostly one.
                done = opaque(done as u64 + 1) as usize;
            }
        });
    }

    /// # Safety
    ///
    /// As for [`SendRing::push`].
    #[inline(always)]
    unsafe fn write<O: Operation, P: Payload>(
        &mut self,
        to: Option<&WqeAv>,
        request: Request<O, P>,
        ring: Ring,
    ) {
        // SAFETY: there is room, and nothing has moved the ring since the draft was made.
        unsafe {
            match self.draft(to, &request, Self::MAX_SEGMENTS, P::IS_SLICES) {
                Some(draft) => self.commit(draft, ring, || ()),
                None => self.write_any(to, &request.copied(), ring),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`SendRing::push`].
    #[cold]
    #[inline(never)]
    pub(crate) unsafe fn write_any<O: Operation, P: Payload>(
        &mut self,
        to: Option<&WqeAv>,
        request: &Request<O, P>,
        ring: Ring,
    ) {
        let mut rest = [Segment::default(); Self::MAX_SEGMENTS];
        let rest = &mut rest[..Self::segments(to, request) - 1];
        let (header, payload) = rest.split_at_mut(header_segments(to, request) - 1);
        fill_header(header, to, request, self.qpn);
        request.payload.write(payload);
        // SAFETY: the caller has found room for the WQE.
        unsafe { self.push_segments(control_of(request, request.signalled), rest) };
        if ring != Ring::Later {
            self.ring();
        }
    }

    #[inline(always)]
    pub(crate) fn place_of(&self, index: u16) -> Place {
        Place { index, block: Scaled::of(index.into()).within(self.last) }
    }

    /// The address vector of the WQE at `index`, on a transport that has one.
    pub(crate) fn address_at(&self, index: u16) -> WqeAv {
        // SAFETY: a control segment and an address vector fill a block of the ring.
        unsafe { self.block(self.place_of(index)).byte_add(WqeCtrlSeg::BYTES).cast().read() }
    }

    /// Writes a request of one block at `place`, which is at or past the head, and leaves the head.
    ///
    /// # Safety
    ///
    /// As for [`SendRing::push`]; and no other thread may be using the ring.
    #[inline(always)]
    pub(crate) unsafe fn stage<O: Operation, P: Payload>(
        &self,
        place: Place,
        request: &Request<O, P>,
    ) {
        let (header, segments) = (header_segments(None, request), Self::segments(None, request));
        // SAFETY: the caller knows the block to be free.
        let out = unsafe { self.block(place).cast::<[Segment; BLOCK_SEGMENTS]>().as_mut() };
        let control = control_of(request, request.signalled).with_ds(u6::new(segments as u8));
        out[0] =
            transmute!(xor(xor(indexed_control(place.index), self.addressed), vector(control)));
        fill_header(&mut out[1..header], None, request, self.qpn);
        request.payload.write(&mut out[header..segments]);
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
        let last = self.head.wrapping_add(count - 1);
        control(self.head).set_fm(fence);
        control(last).set_ce(completion_mode(signalled));
        (self.last_pushed, self.head) = (last, last.wrapping_add(1));
    }

    #[inline(always)]
    fn block(&self, place: Place) -> NonNull<Block> {
        // SAFETY: a place is within the ring.
        unsafe { self.ring.byte_add(place.block.times(BLOCK_BYTES)) }
    }
}

/// The index that follows a WQE of `segments` at `index`.
#[inline(always)]
fn after(index: u16, segments: usize) -> u16 {
    index.wrapping_add(((segments - 1) / BLOCK_SEGMENTS) as u16).wrapping_add(1)
}

#[inline(always)]
fn completion_mode(signalled: bool) -> CompletionMode {
    if signalled { CompletionMode::ALWAYS } else { CompletionMode::ON_ERROR }
}

#[inline(always)]
fn control_of<O: Operation, P>(request: &Request<O, P>, signalled: bool) -> WqeCtrlSeg {
    let flags = WqeCtrlSeg::new()
        .with_fm(request.fence)
        .with_ce(completion_mode(signalled))
        .with_se(request.solicited);
    request.op.control().with_fm_ce_se(flags.fm_ce_se())
}

/// The segments before the payload.
#[inline(always)]
fn header_segments<O: Operation, P>(to: Option<&WqeAv>, request: &Request<O, P>) -> usize {
    1 + to.map_or(0, |_| WqeAv::BYTES / SEGMENT_BYTES) + request.op.segments()
}

/// Writes what lies between the control segment and the payload.
#[inline(always)]
fn fill_header<O: Operation, P>(
    mut out: &mut [Segment],
    to: Option<&WqeAv>,
    request: &Request<O, P>,
    qpn: u24,
) {
    if let Some(&address) = to {
        out = put(out, address);
    }
    request.op.write(out, qpn);
}
