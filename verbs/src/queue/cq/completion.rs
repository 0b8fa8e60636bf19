//! What a CQE means to verbs.

use mlx5_prm::zerocopy::{IntoBytes, transmute_ref};
use mlx5_prm::{Cqe64, CqeOpcode, CqeSyndrome, ErrCqe};

use crate::abi::*;
use crate::host;
use crate::queue::route::{Kind, Route, Sent};

/// What a completion takes from its request or receive, and not from its CQE.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Outcome {
    pub(crate) wr_id: u64,
    pub(crate) status: u32,
    len: u32,
    kind: Kind,
}

/// Frees the request or receive that a CQE is about, and calls `request` or `receive` if it has
/// succeeded. Says whether it has; if not, it is still to be taken by [`take_failure`].
///
/// # Safety
///
/// The CQE must have just been polled, under its CQ's lock.
#[inline(always)]
unsafe fn take_success<T>(
    cqe: &Cqe64,
    out: &mut T,
    request: impl FnOnce(&mut T, Outcome),
    receive: impl FnOnce(&mut T, Outcome),
) -> bool {
    const RECEIVES: [Kind; 4] = [
        Kind::new(IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_WITH_IMM),
        Kind::new(IBV_WC_RECV, 0),
        Kind::new(IBV_WC_RECV, IBV_WC_WITH_IMM),
        Kind::new(IBV_WC_RECV, IBV_WC_WITH_INV),
    ];

    // SAFETY: the lock is held, and the CQE is taken as what its opcode says.
    unsafe {
        let Some(route) = Route::of(cqe) else { return false };
        if cqe.opcode() == CqeOpcode::REQ {
            let Sent { wr_id, kind, .. } = route.take_request(cqe);
            let len = if kind.len != 0 { kind.len.into() } else { cqe.byte_cnt().get() };
            request(out, Outcome { wr_id, status: IBV_WC_SUCCESS, len, kind });
            return true;
        }
        // The four opcodes of a receive follow each other.
        let nth = cqe.opcode().raw().value().wrapping_sub(CqeOpcode::RESP_WR_IMM.raw().value());
        let Some(&kind) = RECEIVES.get(usize::from(nth)) else { return false };
        let (wr_id, len) = (route.take_receive(cqe), cqe.byte_cnt().get());
        receive(out, Outcome { wr_id, status: IBV_WC_SUCCESS, len, kind });
    }
    true
}

/// Frees the request or receive that has failed, and has it explained.
///
/// # Safety
///
/// As for [`take_success`], which must have declined it.
#[cold]
#[inline(never)]
unsafe fn take_failure(cqe: &Cqe64) -> Outcome {
    // SAFETY: the lock is held, and the CQE is taken as what its opcode says.
    let (wr_id, kind, wqe) = unsafe {
        match (Route::of(cqe), cqe.opcode()) {
            (Some(route), CqeOpcode::REQ_ERR) => {
                let wqe = route.wqes.as_ref().map(|it| (it.copy(cqe.wqe_counter()), it.transport));
                let Sent { wr_id, kind, .. } = route.take_request(cqe);
                (wr_id, kind, wqe)
            }
            (Some(route), CqeOpcode::RESP_ERR) => {
                (route.take_receive(cqe), Kind::new(IBV_WC_RECV, 0), None)
            }
            _ => return Outcome { status: IBV_WC_GENERAL_ERR, ..Outcome::default() },
        }
    };
    let wqe = wqe.as_ref().map(|(bytes, transport)| (&bytes[..], *transport));
    // An explanation that panics must not cost the program its completion.
    let _ = std::panic::catch_unwind(|| host::failed_completion(wr_id, cqe.as_bytes(), wqe));
    Outcome { wr_id, status: status(as_error(cqe).syndrome()), len: 0, kind }
}

fn as_error(cqe: &Cqe64) -> &ErrCqe {
    transmute_ref!(cqe)
}

fn status(syndrome: CqeSyndrome) -> u32 {
    match syndrome {
        CqeSyndrome::LOCAL_LENGTH_ERR => IBV_WC_LOC_LEN_ERR,
        CqeSyndrome::LOCAL_QP_OP_ERR => IBV_WC_LOC_QP_OP_ERR,
        CqeSyndrome::LOCAL_PROT_ERR => IBV_WC_LOC_PROT_ERR,
        CqeSyndrome::WR_FLUSH_ERR => IBV_WC_WR_FLUSH_ERR,
        CqeSyndrome::MW_BIND_ERR => IBV_WC_MW_BIND_ERR,
        CqeSyndrome::BAD_RESP_ERR => IBV_WC_BAD_RESP_ERR,
        CqeSyndrome::LOCAL_ACCESS_ERR => IBV_WC_LOC_ACCESS_ERR,
        CqeSyndrome::REMOTE_INVAL_REQ_ERR => IBV_WC_REM_INV_REQ_ERR,
        CqeSyndrome::REMOTE_ACCESS_ERR => IBV_WC_REM_ACCESS_ERR,
        CqeSyndrome::REMOTE_OP_ERR => IBV_WC_REM_OP_ERR,
        CqeSyndrome::TRANSPORT_RETRY_EXC_ERR => IBV_WC_RETRY_EXC_ERR,
        CqeSyndrome::RNR_RETRY_EXC_ERR => IBV_WC_RNR_RETRY_EXC_ERR,
        CqeSyndrome::REMOTE_ABORTED_ERR => IBV_WC_REM_ABORT_ERR,
        _ => IBV_WC_GENERAL_ERR,
    }
}

impl Outcome {
    /// Frees what a CQE is about.
    ///
    /// # Safety
    ///
    /// The CQE must have just been polled, under its CQ's lock.
    #[inline(always)]
    pub(super) unsafe fn take(&mut self, cqe: &Cqe64) {
        let keep = |out: &mut Self, outcome| *out = outcome;
        // SAFETY: as the caller has it.
        unsafe {
            if !take_success(cqe, self, keep, keep) {
                *self = take_failure(cqe);
            }
        }
    }

    /// The same, into the program's `ibv_wc`. A request's gets no fields that only receives have.
    ///
    /// # Safety
    ///
    /// As for [`Outcome::take`].
    #[inline(always)]
    pub(super) unsafe fn take_into(cqe: &Cqe64, wc: &mut ibv_wc) {
        let common = |wc: &mut ibv_wc, outcome: Self| {
            (wc.wr_id, wc.status, wc.vendor_err) = (outcome.wr_id, outcome.status, 0);
            (wc.opcode, wc.wc_flags) = (outcome.opcode(), outcome.kind.flags.into());
            (wc.byte_len, wc.qp_num) = (outcome.len, cqe.qpn().value());
        };
        let receive = |wc: &mut ibv_wc, outcome: Self| {
            common(wc, outcome);
            (wc.wc_flags, wc.imm_data) = (outcome.received_flags(cqe), outcome.immediate(cqe));
            (wc.src_qp, wc.slid, wc.sl) = (cqe.rqpn().value(), cqe.slid(), cqe.sl().value());
            (wc.pkey_index, wc.dlid_path_bits) = (0, path_bits(cqe));
        };
        // SAFETY: as the caller has it.
        unsafe {
            if !take_success(cqe, wc, common, receive) {
                let outcome = take_failure(cqe);
                common(wc, outcome);
                wc.vendor_err = outcome.vendor_error(cqe);
            }
        }
    }

    #[inline(always)]
    pub(crate) fn opcode(&self) -> u32 {
        self.kind.opcode.into()
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> u32 {
        self.len
    }

    #[inline(always)]
    fn received_flags(&self, cqe: &Cqe64) -> u32 {
        u32::from(self.kind.flags) | if cqe.grh().value() != 0 { IBV_WC_GRH } else { 0 }
    }

    #[inline(always)]
    pub(crate) fn flags(&self, cqe: &Cqe64) -> u32 {
        match self.opcode() & IBV_WC_RECV != 0 && self.status == IBV_WC_SUCCESS {
            true => self.received_flags(cqe),
            false => self.kind.flags.into(),
        }
    }

    /// An immediate value is big-endian, and a key that was invalidated is not.
    #[inline(always)]
    pub(crate) fn immediate(&self, cqe: &Cqe64) -> u32 {
        let value = cqe.imm_inval_pkey();
        if u32::from(self.kind.flags) & IBV_WC_WITH_INV != 0 { value } else { value.to_be() }
    }

    pub(crate) fn vendor_error(&self, cqe: &Cqe64) -> u32 {
        if self.status == IBV_WC_SUCCESS { 0 } else { as_error(cqe).vendor_err_synd().into() }
    }
}

/// The low bits of the LID that a datagram came to.
#[inline(always)]
pub(crate) fn path_bits(cqe: &Cqe64) -> u8 {
    mlx5_prm::u7::extract_u8(cqe.ml_path(), 0).value()
}
