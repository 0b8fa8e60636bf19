//! Reading the fields of a CQE that every completion needs, in the fewest instructions.

use mlx5_prm::{Cqe64, CqeFormat, CqeOpcode};
use zerocopy::IntoBytes;

use crate::ring::table::Scaled;

pub(super) const OWNER: u8 = Cqe64::new().with_owner(true).op_own();

/// A CQE's last byte, with its owner bit cleared if the device has written it in this lap.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Glance(pub(super) u8);

impl Glance {
    const SENT: Cqe64 = Cqe64::new().with_opcode(CqeOpcode::REQ);
    // The four opcodes of a receive follow each other, so they differ from the first in two bits.
    const FIRST: Cqe64 = Cqe64::new().with_opcode(CqeOpcode::RESP_WR_IMM);
    const LAST: Cqe64 = Cqe64::new().with_opcode(CqeOpcode::RESP_SEND_INV).with_se(true);

    #[inline(always)]
    pub(crate) fn is_unwritten(self) -> bool {
        self.0 & OWNER != 0
    }

    /// Whether a request has succeeded, and the CQE has this format.
    #[inline(always)]
    pub(crate) fn is_sent(self, format: CqeFormat) -> bool {
        self.0 == Self::SENT.with_format(format).op_own()
    }

    /// Whether a receive has succeeded, and the CQE has this format.
    #[inline(always)]
    pub(crate) fn is_received(self, format: CqeFormat) -> bool {
        let varying = Self::LAST.op_own() - Self::FIRST.op_own();
        self.0.wrapping_sub(Self::FIRST.with_format(format).op_own()) & !varying == 0
    }

    /// Of a receive that has succeeded: whether a write with immediate used it up.
    #[inline(always)]
    pub(crate) fn is_write(self) -> bool {
        self.0 < Cqe64::new().with_opcode(CqeOpcode::RESP_SEND).op_own()
    }
}

/// A CQE's WQE counter times 16, with anything in the low four bits.
#[inline(always)]
pub(crate) fn scaled_counter(cqe: &Cqe64) -> Scaled {
    let bytes = cqe.as_bytes()[Cqe64::WQE_COUNTER.byte_offset()..].first_chunk();
    let word = u32::from_be_bytes(*bytes.expect("two more bytes follow it"));
    Scaled((word >> (u16::BITS - Scaled::STEP.ilog2())) as usize)
}
