//! Which strides of an inbox a message, a filler or an error has taken.

use crate::ring::{LINE, Scaled, opaque};

/// Strides of one buffer that are not the device's. It is one word, so that a completion that may
/// hold one costs the others next to nothing.
///
/// The low half is the first stride's offset, in cache lines. The high half is the position of the
/// buffer's WQE, with flags below it and, unless it is a whole buffer, the count of strides above.
#[derive(Debug, Clone, Copy)]
pub(super) struct Loan(pub(super) u64);

/// The most memory that an inbox can have.
pub(crate) const MAX_INBOX_BYTES: u64 = (LINE as u64) << u32::BITS;

/// How a loan goes back to the device.
#[derive(Debug, Clone, Copy)]
pub(super) enum Return {
    /// A whole buffer of a list, with the WQE that it frees.
    List(Scaled),
    /// A whole buffer of a cyclic ring.
    Cyclic,
    /// Some strides of the buffer of this WQE.
    Strides(Scaled, u32),
}

impl Loan {
    /// The message does not start one of the sender's.
    pub(super) const LACKS_START: u32 = 1;
    /// The message does not end one of the sender's.
    pub(super) const LACKS_END: u32 = 2;
    const STRIDING: u32 = 4;
    /// Only whole buffers are on a cyclic ring, and those lack nothing, so this needs no bit of its own.
    const CYCLIC: u32 = 1;
    const FLAGS: u32 = Scaled::STEP as u32 - 1;
    /// Past the position of any WQE of a shared queue.
    const COUNT_UNIT: u32 = (Scaled::STEP as u32) << 15;

    /// The whole buffer of `wqe`, which is `lines` cache lines into the inbox's memory.
    #[inline(always)]
    pub(super) fn whole(lines: u32, wqe: Scaled, is_cyclic: bool) -> Self {
        let high =
            wqe.times(Scaled::STEP) as u64 | u64::from(if is_cyclic { Self::CYCLIC } else { 0 });
        Self(high << u32::BITS | u64::from(lines))
    }

    /// Part of a whole buffer of a list: `strides`, which are fewer than 2^14, from `offset` on.
    #[inline(always)]
    pub(super) fn part(self, offset: u32, strides: u32, lacks: u32) -> Self {
        let high = u64::from(strides * Self::COUNT_UNIT + Self::STRIDING + lacks);
        Self(self.0 + (high << u32::BITS) + u64::from(offset / LINE as u32))
    }

    #[inline(always)]
    pub(super) fn lines(self) -> u32 {
        self.0 as u32
    }

    #[inline(always)]
    pub(super) fn offset(self) -> usize {
        // Or the compiler would shift first, and mask with a constant that takes a register.
        opaque(self.lines().into()) as usize * LINE
    }

    #[inline(always)]
    pub(super) fn way_back(self) -> Return {
        let high = (self.0 >> u32::BITS) as u32;
        if high & Self::FLAGS == 0 {
            Return::List(Scaled::from_scaled(high as usize))
        } else if high & Self::STRIDING == 0 {
            Return::Cyclic
        } else {
            let wqe = (high % Self::COUNT_UNIT) & !Self::FLAGS;
            Return::Strides(Scaled::from_scaled(wqe as usize), high / Self::COUNT_UNIT)
        }
    }

    /// Of a whole buffer.
    #[inline(always)]
    pub(super) fn is_cyclic(self) -> bool {
        (self.0 >> u32::BITS) as u32 & Self::CYCLIC != 0
    }

    /// Whether it is some strides that have this `LACKS` flag.
    #[inline(always)]
    pub(super) fn lacks(self, flag: u32) -> bool {
        (self.0 >> u32::BITS) as u32 & (Self::STRIDING | flag) == Self::STRIDING | flag
    }
}
