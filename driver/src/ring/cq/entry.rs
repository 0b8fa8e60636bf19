//! Reading the fields of a CQE that every completion needs, in the fewest instructions.

use mlx5_prm::{Cqe64, CqeFormat, CqeOpcode};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute, transmute_ref};

use crate::ring::table::Scaled;
use crate::ring::vector::{Vector, any_vector};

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
}

/// A CQE's WQE counter as a position, with anything in the low three bits.
#[inline(always)]
pub(crate) fn scaled_counter(cqe: &Cqe64) -> Scaled {
    let bytes = cqe.as_bytes()[Cqe64::WQE_COUNTER.byte_offset()..].first_chunk();
    let word = u32::from_be_bytes(*bytes.expect("two more bytes follow it"));
    Scaled((word >> (u16::BITS - Scaled::STEP.ilog2())) as usize)
}

/// The 32 bytes that an [`EntryCopy`] has before its CQE.
#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Lead(Vector, Vector);

impl Lead {
    /// For bytes that will not be read. It takes no instruction.
    #[inline(always)]
    pub(crate) fn anything() -> Self {
        Self(any_vector(), any_vector())
    }
}

/// A copy of a CQE, with room for data before it. As vectors, the compiler moves it through
/// registers or not at all, where it would copy bytes from one place in memory to the next.
#[derive(IntoBytes, Immutable)]
#[repr(C, packed(8))]
pub(crate) struct EntryCopy(Vector, Vector, Vector, Vector, Vector, Vector);

impl EntryCopy {
    #[inline(always)]
    pub(crate) fn new(lead: Lead, cqe: &Cqe64) -> Self {
        let parts = cqe.as_bytes().as_chunks::<{ size_of::<Vector>() }>().0;
        let part = |at: usize| -> Vector { transmute!(parts[at]) };
        Self(lead.0, lead.1, part(0), part(1), part(2), part(3))
    }

    #[inline(always)]
    pub(crate) fn bytes(&self) -> &[u8] {
        self.as_bytes()
    }

    #[inline(always)]
    pub(crate) fn cqe(&self) -> &Cqe64 {
        let bytes: &[u8; Cqe64::BYTES] = self.as_bytes().last_chunk().expect("the CQE ends it");
        transmute_ref!(bytes)
    }
}
