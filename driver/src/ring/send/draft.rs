//! The inlined way from a request to its WQE.
//!
//! The WQE is first built in vector registers, as far as it fits. That frees the ordinary ones
//! before the queue is looked at, and gives BlueFlame its copy: loading the WQE back from the ring
//! would stall the CPU at each segment that was stored in pieces.

use mlx5_prm::{FenceMode, WqeAv, WqeCtrlSeg, WqeRaddrSeg, u6};
use zerocopy::transmute;

use super::{
    Place, Ring, SendRing, after, completion_mode, control_of, fill_header, header_segments,
};
use crate::ring::request::op::Operation;
use crate::ring::request::{Payload, Request};
use crate::ring::sync::opaque;
use crate::ring::vector::{
    BLOCK_SEGMENTS, Block, Segment, Vector, data_segment, indexed_control, settled, store_block,
    vector, xor,
};
use crate::values::MAX_MESSAGE;

/// The segments that a draft holds, and how many of them may be slices.
const SHORT: usize = 2 * BLOCK_SEGMENTS;
const SLICES: usize = 4;
const AFTER_ADDRESS: usize = (WqeCtrlSeg::BYTES + WqeAv::BYTES) / size_of::<Segment>();

/// A WQE that is ready for the next place of its ring, but for its signal.
#[derive(Debug)]
pub(crate) struct Draft<P> {
    pub(crate) place: Place,
    /// The bytes of the payload.
    pub(crate) len: u64,
    segments: usize,
    /// The segments before the payload.
    header: usize,
    has_address: bool,
    /// Those segments, and the payload's unless it is `rest`.
    built: [Vector; SHORT],
    rest: Option<P>,
    signalled: bool,
    fence: FenceMode,
}

impl<P> Draft<P> {
    #[inline(always)]
    pub(crate) fn set_fence(&mut self, fence: FenceMode) {
        let change = FenceMode::from_raw(self.fence.raw() ^ fence.raw());
        self.built[0] = settled(xor(self.built[0], vector(WqeCtrlSeg::new().with_fm(change))));
        self.fence = fence;
    }

    /// For a WQE that has a remote address.
    #[inline(always)]
    pub(crate) fn set_remote_key(&mut self, key: u32) {
        // Constant indices, or the draft would have to be in memory.
        let rekeyed = |segment: Vector| {
            settled(vector(WqeRaddrSeg::from_array(transmute!(settled(segment))).with_rkey(key)))
        };
        match self.has_address {
            false => self.built[1] = rekeyed(self.built[1]),
            true => self.built[AFTER_ADDRESS] = rekeyed(self.built[AFTER_ADDRESS]),
        }
    }
}

impl SendRing {
    /// Drafts a request whose payload is ordinary, if its WQE has at most `most` segments (a
    /// block's worth or more; two with an address) and does not cross the end of the ring. With `in_registers`, the
    /// payload must be a few slices.
    #[inline(always)]
    pub(crate) fn draft<O: Operation, P: Payload>(
        &self,
        to: Option<&WqeAv>,
        request: &Request<O, P>,
        most: usize,
        in_registers: bool,
    ) -> Option<Draft<P>> {
        let (payload, header) = (request.payload, header_segments(to, request));
        let (count, place) = (payload.ordinary_segments(), self.place_of(self.head));
        let (segments, slices) = (header + count, SHORT.checked_sub(header)?.min(SLICES));
        let fits = |blocks: usize| segments <= most && place.block.plus(blocks - 1) <= self.last;
        let fits_two = || (to.is_some() || segments <= most) && place.block != self.last;
        let mut built = [vector(Segment::default()); SHORT];
        let (mut len, mut bits) = (0u64, 0);
        if in_registers {
            if P::MAY_BE_LONG && count == 0 {
                return None;
            }
            for index in 0..=slices {
                let Some(slice) = payload.nth_slice(index) else { break };
                if index == slices {
                    return None;
                }
                // An empty slice sets every bit, and one that could make the sum wrap sets a high one.
                (len, bits) = (len.wrapping_add(slice.len), bits | slice.len.wrapping_sub(1));
                built[header + index] =
                    settled(data_segment(slice.address, slice.len as u32, slice.key));
            }
            let bits = if count > 1 || P::MAY_BE_LONG { bits | len } else { bits };
            if bits >= MAX_MESSAGE || (segments > BLOCK_SEGMENTS && !fits_two()) {
                return None;
            }
        } else {
            len = fits((segments - 1) / BLOCK_SEGMENTS + 1).then(|| payload.ordinary_bytes())??;
        }

        let mut middle = [Segment::default(); SHORT];
        fill_header(&mut middle[1..header], to, request, self.qpn);
        for index in 1..header {
            built[index] = settled(vector(middle[index]));
        }
        // The parts have no bit in common.
        let placed = indexed_control(place.index);
        let size = vector(WqeCtrlSeg::new().with_ds(u6::extract_u64(segments as u64, 0)));
        built[0] = settled(xor(
            xor(placed, self.addressed),
            xor(vector(control_of(request, false)), size),
        ));
        Some(Draft {
            place,
            len,
            segments,
            header,
            has_address: to.is_some(),
            built,
            rest: (!in_registers).then_some(payload),
            signalled: request.signalled,
            fence: request.fence,
        })
    }

    /// Calls `on_signal` if the request is signalled, so that its caller shares the branch.
    ///
    /// # Safety
    ///
    /// As for [`SendRing::push`]; and the ring must be where it was when it made the draft.
    #[inline(always)]
    pub(crate) unsafe fn commit<P: Payload>(
        &mut self,
        draft: Draft<P>,
        ring: Ring,
        on_signal: impl FnOnce(),
    ) {
        let Draft { place, segments, header, mut built, rest, .. } = draft;
        if draft.signalled {
            on_signal();
            built[0] = xor(built[0], vector(WqeCtrlSeg::new().with_ce(completion_mode(true))));
        }
        let (out, head) = (self.block(place), after(place.index, segments));
        // The device ignores what follows a WQE in its block, so that need not be cleared.
        let most = if P::MAY_BE_LONG { header + SLICES } else { segments };
        let padded: [Vector; SHORT] =
            std::array::from_fn(|at| if at < most { built[at] } else { built[0] });
        let [first, second]: [Block; 2] = transmute!(padded);
        // SAFETY: the WQE's blocks are free and adjacent. Nothing reads a block past the WQE's end.
        unsafe {
            let stored = match rest {
                Some(_) => header,
                // Whatever is built, if the WQE's blocks hold it: that takes one branch in place of several.
                None if P::MAY_BE_LONG => (header + SLICES).min(SHORT),
                None => segments,
            };
            for (at, segment) in built.into_iter().enumerate() {
                if at < stored && (at < BLOCK_SEGMENTS || segments > BLOCK_SEGMENTS) {
                    out.cast::<Vector>().add(at).write_volatile(segment);
                }
            }
            if let Some(payload) = rest {
                payload.write_ordinary(out.cast().add(header));
            }
        }
        self.head = head;
        if ring == Ring::Later {
            self.last_pushed = place.index;
            return;
        }
        // SAFETY: the register has room for the WQE's blocks, which lie within the ring.
        self.doorbell.ring_alone(
            ring,
            (head, built[0], segments),
            #[inline(always)]
            |register| unsafe {
                if rest.is_none() {
                    store_block(register, first);
                    if segments > BLOCK_SEGMENTS {
                        store_block(register.add(1), second);
                    }
                    return;
                }
                let loaded =
                    |at| if at < header { built[at] } else { out.cast::<Vector>().add(at).read() };
                store_block(register, std::array::from_fn(loaded));
                let mut done = 1;
                while done * BLOCK_SEGMENTS < segments {
                    store_block(register.add(done), out.add(done).read());
                    if segments <= SHORT {
                        break;
                    }
                    // Or the compiler would unroll the loop, which runs three times at most.
                    done = opaque(done as u64 + 1) as usize;
                }
            },
        );
    }
}
