//! The codes of error completions.

use mlx5_prm::{Cqe64, CqeOpcode, CqeSyndrome, ErrCqe};
use zerocopy::transmute;

use crate::memory::Denied;

/// Syndrome, vendor syndrome and hardware syndrome.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Failure(CqeSyndrome, u8, u8);

impl Failure {
    // Codes seen in logs from real cards.
    pub(super) const FLUSHED: Self = Self(CqeSyndrome::WR_FLUSH_ERR, 0xf9, 0);
    pub(super) const BAD_WQE: Self = Self(CqeSyndrome::LOCAL_QP_OP_ERR, 0x68, 0);
    pub(super) const UMR_UNALIGNED: Self = Self(CqeSyndrome::LOCAL_QP_OP_ERR, 0x68, 0x86);
    pub(super) const UMR_REFUSED: Self = Self(CqeSyndrome::MW_BIND_ERR, 0x78, 0x08);
    pub(super) const UMR_OVERFLOW: Self = Self(CqeSyndrome::MW_BIND_ERR, 0x78, 0x0f);
    pub(super) const SEND_LENGTH: Self = Self(CqeSyndrome::LOCAL_LENGTH_ERR, 0x68, 0);
    pub(super) const REMOTE_ACCESS: Self = Self(CqeSyndrome::REMOTE_ACCESS_ERR, 0x88, 0);
    pub(super) const REMOTE_OPERATION: Self = Self(CqeSyndrome::REMOTE_OP_ERR, 0x89, 0);
    pub(super) const RETRIES: Self = Self(CqeSyndrome::TRANSPORT_RETRY_EXC_ERR, 0x81, 0);
    const UNMAPPED: Self = Self(CqeSyndrome::LOCAL_PROT_ERR, 0x51, 0x02);

    /// The one responder error that UCX survives, by this vendor syndrome.
    pub(super) const ABORTED: Self = Self(CqeSyndrome::REMOTE_ABORTED_ERR, 0x93, 0);

    // The vendor syndromes of these are assumed.
    pub(super) const RNR_RETRIES: Self = Self(CqeSyndrome::RNR_RETRY_EXC_ERR, 0x87, 0);
    pub(super) const REMOTE_INVALID: Self = Self(CqeSyndrome::REMOTE_INVAL_REQ_ERR, 0x8a, 0);
    pub(super) const BAD_RESPONSE: Self = Self(CqeSyndrome::BAD_RESP_ERR, 0, 0);
    pub(super) const RECEIVE_LENGTH: Self = Self(CqeSyndrome::LOCAL_LENGTH_ERR, 0, 0);
    pub(super) const REFUSED_ACCESS: Self = Self(CqeSyndrome::LOCAL_ACCESS_ERR, 0, 0);

    pub(super) fn syndrome(self) -> CqeSyndrome {
        self.0
    }

    /// For a buffer of a send WQE.
    pub(super) fn sending(denied: Denied) -> Self {
        match denied {
            Denied::Key => Self(CqeSyndrome::LOCAL_PROT_ERR, 0x52, 0x93),
            Denied::Range => Self(CqeSyndrome::LOCAL_PROT_ERR, 0x53, 0),
            Denied::Unmapped => Self::UNMAPPED,
        }
    }

    /// For a buffer of a receive WQE.
    pub(super) fn receiving(denied: Denied) -> Self {
        match denied {
            Denied::Key | Denied::Range => Self(CqeSyndrome::LOCAL_PROT_ERR, 0x32, 0x92),
            Denied::Unmapped => Self::UNMAPPED,
        }
    }

    /// Turns the completion that a WQE would have had into its error completion.
    pub(super) fn mark(self, cqe: Cqe64) -> Cqe64 {
        let sending = cqe.opcode() == CqeOpcode::REQ;
        let error: ErrCqe = transmute!(cqe.with_timestamp(0));
        transmute!(
            error
                .with_opcode(if sending { CqeOpcode::REQ_ERR } else { CqeOpcode::RESP_ERR })
                .with_se(sending)
                .with_syndrome(self.0)
                .with_vendor_err_synd(self.1)
                .with_hw_err_synd(self.2)
        )
    }
}
