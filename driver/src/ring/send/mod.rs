//! The send ring.
//!
//! An ordinary request is written straight into the ring by inlined code. One that has an empty
//! slice, or that crosses the end of the ring, is put together aside and copied in.

mod doorbell;

use std::ptr::NonNull;

pub(crate) use doorbell::Ring;
use mlx5_prm::wqe::{BLOCK_BYTES, SEGMENT_BYTES};
use mlx5_prm::{CompletionMode, FenceMode, WqeAv, WqeCtrlSeg, u6, u24};
use zerocopy::transmute;

use self::doorbell::Doorbell;
use super::request::op::Operation;
use super::request::{Payload, Request, put};
use super::table::Scaled;
use super::vector::{BLOCK_SEGMENTS, Segment, Vector, or};

/// A WQE of up to this many segments, whose size is a constant, is built in registers.
const SHORT: usize = 2 * BLOCK_SEGMENTS;

type Block = [Vector; BLOCK_SEGMENTS];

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
    /// The first 8 bytes of a control segment that holds only the QP's number and, by position,
    /// one of the common sizes.
    addressed: [u64; SHORT + 1],
}

// SAFETY: the ring's memory is written only through `&mut self`, and each doorbell leaves the
// core before the call returns, or before the queue can leave the thread.
unsafe impl Send for SendRing {}
// SAFETY: `&self` only reads the ring, which the device does not write.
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
            last: Scaled::of(memory.blocks as usize - 1),
            // SAFETY: the record and the register are this ring's for as long as it lives.
            doorbell: unsafe {
                Doorbell::new(memory.record, memory.register, memory.blueflame_bytes)
            },
            head: 0,
            last_pushed: 0,
            qpn,
            addressed: std::array::from_fn(|ds| {
                first_word(WqeCtrlSeg::new().with_qpn(qpn).with_ds(u6::new(ds as u8)))
            }),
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
        self.doorbell.record(index);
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
        // SAFETY: the caller has found room for the WQE.
        unsafe { self.write(to, request, Ring::Later) };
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
        if recorded == self.last_pushed && recorded != self.head {
            return self.ring_for_one();
        }
        if recorded != self.head {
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
        let control = block(at)[0];
        let segments = WqeCtrlSeg::from_array(transmute!(control)).ds().value().into();
        self.doorbell.ring_alone(Ring::Now, head, control, segments, || {
            let this = block(at);
            at = at.next();
            this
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
        // SAFETY: there is room, and the place and the payload suit the method that gets them.
        unsafe {
            match self.place_for(to, &request, Self::MAX_SEGMENTS) {
                Some(place) if request.payload.ordinary_bytes().is_some() => {
                    self.write_ordinary(place, to, request, ring, || ());
                }
                _ => self.write_any(to, &request.copied(), ring),
            }
        }
    }

    /// The next place, if a request whose payload is ordinary fits there without crossing the end
    /// of the ring, and has at most `most` segments. That is a block's worth or more.
    #[inline(always)]
    pub(crate) fn place_for<O: Operation, P: Payload>(
        &self,
        to: Option<&WqeAv>,
        request: &Request<O, P>,
        most: usize,
    ) -> Option<Place> {
        let segments = header_segments(to, request) + request.payload.ordinary_segments();
        let place = self.place_of(self.head);
        // The first test lets the compiler drop the others for a WQE that always has one block.
        let is_one = P::HAS_FIXED_SIZE && segments <= BLOCK_SEGMENTS;
        let fits = || place.block.plus((segments - 1) / BLOCK_SEGMENTS) <= self.last;
        (is_one || (segments <= most && fits())).then_some(place)
    }

    /// Calls `on_signal` if the request is signalled, so that its caller shares the branch.
    ///
    /// # Safety
    ///
    /// As for [`SendRing::push`]; the payload must be ordinary, and `place` must have come from
    /// [`SendRing::place_for`] for this request.
    #[inline(always)]
    pub(crate) unsafe fn write_ordinary<O: Operation, P: Payload>(
        &mut self,
        place: Place,
        to: Option<&WqeAv>,
        request: Request<O, P>,
        ring: Ring,
        on_signal: impl FnOnce(),
    ) {
        let header = header_segments(to, &request);
        let segments = header + request.payload.ordinary_segments();
        let out = self.block(place).cast::<Vector>();
        let head = after(place.index, segments);
        let is_short = P::HAS_FIXED_SIZE && segments <= SHORT;
        if ring == Ring::Later || !is_short {
            // SAFETY: the WQE's blocks are free and adjacent.
            unsafe {
                let control = control_of(&request, false);
                let out = std::slice::from_raw_parts_mut(out.cast::<Segment>().as_ptr(), header);
                self.start(out, control, place.index, segments, is_short);
                fill_header(&mut out[1..], to, &request, self.qpn);
                if request.signalled {
                    on_signal();
                    out[0] = control_of(&request, true)
                        .with_doorbell(out[0].first_chunk().copied().expect("it is longer"))
                        .to_array();
                }
            }
            // SAFETY: as above.
            unsafe { request.payload.write_ordinary(out.add(header).cast()) };
            self.head = head;
            if ring == Ring::Later {
                self.last_pushed = place.index;
                return;
            }
            let mut from = out.cast::<Block>();
            // SAFETY: the doorbell reads only the WQE's blocks.
            unsafe {
                return self.doorbell.ring_alone(ring, head, out.read(), segments, || {
                    let this = from.read();
                    from = from.add(1);
                    this
                });
            }
        }

        // Built aside, where the compiler keeps it in vector registers for both the ring and
        // BlueFlame. Loading it back from the ring would stall the CPU at each segment.
        let mut wqe = [Segment::default(); SHORT];
        self.start(&mut wqe, control_of(&request, false), place.index, segments, true);
        fill_header(&mut wqe[1..header], to, &request, self.qpn);
        // SAFETY: the payload's segments lie within the array.
        unsafe { request.payload.write_ordinary(NonNull::from(&mut wqe[header..]).cast()) };
        let mut wqe: [Vector; SHORT] = wqe.map(|segment| transmute!(segment));
        if request.signalled {
            on_signal();
            let signal = WqeCtrlSeg::new().with_ce(completion_mode(true));
            // SAFETY: every CPU of the architecture has it.
            wqe[0] = unsafe { or(wqe[0], transmute!(signal)) };
        }
        for (i, segment) in wqe.into_iter().enumerate() {
            if i < segments {
                // SAFETY: the blocks are free. Volatile, or the compiler would store it in pieces.
                unsafe { out.add(i).write_volatile(segment) };
            }
        }
        self.head = head;
        let [mut first, second]: [Block; 2] = transmute!(wqe);
        self.doorbell
            .ring_alone(ring, head, wqe[0], segments, || std::mem::replace(&mut first, second));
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
    /// As for [`SendRing::push`].
    #[inline(always)]
    pub(crate) unsafe fn stage<O: Operation, P: Payload>(
        &self,
        place: Place,
        request: &Request<O, P>,
    ) {
        let (header, segments) = (header_segments(None, request), Self::segments(None, request));
        // SAFETY: the caller knows the block to be free.
        let out = unsafe { self.block(place).cast::<[Segment; BLOCK_SEGMENTS]>().as_mut() };
        self.start(out, control_of(request, request.signalled), place.index, segments, true);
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

    /// Completes the control segment of a WQE of `segments`, and puts it at the start of `out`.
    #[inline(always)]
    fn start(
        &self,
        out: &mut [Segment],
        control: WqeCtrlSeg,
        index: u16,
        segments: usize,
        is_short: bool,
    ) {
        let (addressed, size) = if is_short {
            (self.addressed[segments], 0)
        } else {
            (self.addressed[0], segments as u8)
        };
        let control = control.with_wqe_index(index).with_ds(u6::extract_u8(size, 0));
        let [first, second]: [u64; 2] = transmute!(control);
        put(out, [first | addressed, second]);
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
