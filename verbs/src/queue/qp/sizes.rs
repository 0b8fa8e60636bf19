//! How large a QP's rings are, and what it is granted. The grants are libmlx5's, so that a program
//! which stays within them here does so on the stock library too.

use mlx5::Feature;
use mlx5::raw::{RecvRing, SendRing};
use mlx5_prm::wqe::{BLOCK_BYTES, SEGMENT_BYTES};
use mlx5_prm::{
    Klm, Mkc, WqeAtomicSeg, WqeAv, WqeCtrlSeg, WqeInlineSeg, WqeRaddrSeg, WqeUmrCtrlSeg, WqeXrcSeg,
};

use crate::abi::*;
use crate::boundary::{Result, lacks, require};
use crate::context::Context;
use crate::queue::send::{ATOMICS, KEY_CHANGES, SENDS, Terms, WRITES, bit};

const READS: u32 = bit(IBV_WR_RDMA_READ);

/// The two rings, which lie in one buffer with the receive ring first.
#[derive(Debug, Clone, Copy)]
pub(super) struct Sizes {
    pub(super) terms: Terms,
    pub(super) send_blocks: u32,
    pub(super) recv_wqes: u32,
    pub(super) recv_stride: usize,
}

/// The opcodes that a type of QP has on this device.
fn opcodes(context: &Context, qp_type: u32) -> u32 {
    let with = |feature, opcodes| if context.device.caps().supports(feature) { opcodes } else { 0 };
    let unreliable =
        SENDS | WRITES | bit(IBV_WR_SEND_WITH_INV) | with(Feature::KeyRequests, KEY_CHANGES);
    match qp_type {
        IBV_QPT_RC | IBV_QPT_XRC_SEND => unreliable | READS | with(Feature::Atomics, ATOMICS),
        IBV_QPT_UC => unreliable,
        IBV_QPT_UD => SENDS,
        _ => 0,
    }
}

/// The most bytes that a WQE with one of these opcodes has before its data.
fn overhead(qp_type: u32, opcodes: u32) -> usize {
    let binding = WqeUmrCtrlSeg::BYTES + Mkc::BYTES + Klm::BYTES.max(BLOCK_BYTES);
    let operands = [
        (WRITES | READS, WqeRaddrSeg::BYTES),
        (ATOMICS, WqeRaddrSeg::BYTES + WqeAtomicSeg::BYTES),
        (KEY_CHANGES, binding),
    ];
    let longest =
        operands.into_iter().filter(|(some, _)| opcodes & some != 0).map(|(_, len)| len).max();
    let address = match qp_type {
        IBV_QPT_UD => WqeAv::BYTES,
        IBV_QPT_XRC_SEND => WqeXrcSeg::BYTES,
        _ => 0,
    };
    WqeCtrlSeg::BYTES + address + longest.unwrap_or(0)
}

impl Sizes {
    pub(super) fn new(context: &Context, attr: &ibv_qp_init_attr_ex) -> Result<Self> {
        let (cap, qp_type, limits) = (attr.cap, attr.qp_type, context.limits);
        let possible = opcodes(context, qp_type);
        let wanted = match attr.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS {
            0 => possible,
            _ => match attr.send_ops_flags & !u64::from(possible) {
                0 => attr.send_ops_flags as u32,
                others => {
                    return Err(lacks(format_args!(
                        "the `send_ops_flags` {others:#x} on this type of QP"
                    )));
                }
            },
        };
        let mut sizes = Self {
            terms: Terms {
                qp_type,
                // `ibv_post_send` may post what was not asked for, unless that needs more room.
                opcodes: if wanted & KEY_CHANGES == 0 { possible & !KEY_CHANGES } else { possible },
                depth: 0,
                max_sge: cap.max_send_sge,
                max_inline: 0,
                always: if attr.sq_sig_all != 0 { IBV_SEND_SIGNALED } else { 0 },
            },
            send_blocks: 1,
            recv_wqes: 0,
            recv_stride: 0,
        };
        if cap.max_send_wr > 0 && qp_type != IBV_QPT_XRC_RECV {
            sizes.size_send_ring(context, cap, overhead(qp_type, wanted))?;
        }
        if cap.max_recv_wr > 0
            && attr.srq.is_null()
            && !matches!(qp_type, IBV_QPT_XRC_SEND | IBV_QPT_XRC_RECV)
        {
            let (most, most_sge) = (limits.qp_wr, limits.srq_sge + 1);
            require(cap.max_recv_wr <= most, format_args!("`max_recv_wr` is at most {most}"))?;
            require(
                cap.max_recv_sge <= most_sge,
                format_args!("`max_recv_sge` is at most {most_sge}"),
            )?;
            sizes.recv_stride = RecvRing::<false>::stride_for(cap.max_recv_sge as usize);
            // The send ring must start on a block.
            sizes.recv_wqes =
                cap.max_recv_wr.next_power_of_two().max((BLOCK_BYTES / sizes.recv_stride) as u32);
        }
        Ok(sizes)
    }

    fn size_send_ring(&mut self, context: &Context, cap: ibv_qp_cap, overhead: usize) -> Result {
        let (limits, terms) = (context.limits, &mut self.terms);
        let gather = cap.max_send_sge as usize * SEGMENT_BYTES;
        let inline = if cap.max_inline_data > 0 {
            cap.max_inline_data as usize + WqeInlineSeg::BYTES
        } else {
            0
        };
        let granted = (overhead + gather.max(inline)).next_multiple_of(BLOCK_BYTES);
        // What a request with data can have before that, whatever was asked for.
        let header = self::overhead(terms.qp_type, terms.opcodes & (WRITES | READS));
        let longest = (limits.send_wqe_bytes as usize).min(SendRing::MAX_SEGMENTS * SEGMENT_BYTES);
        require(
            granted <= limits.send_wqe_bytes as usize && header + gather.max(inline) <= longest,
            format_args!(
                "`max_send_sge` or `max_inline_data` needs more than a WQE's {longest} bytes"
            ),
        )?;
        let data = (granted - overhead).min(longest - header);
        let atomic = self::overhead(terms.qp_type, terms.opcodes & ATOMICS) + SEGMENT_BYTES;
        let blocks = granted.max(header + data).max(atomic).div_ceil(BLOCK_BYTES) as u32;
        let most = limits.qp_wr / blocks;
        require(
            cap.max_send_wr <= most,
            format_args!("with requests of this size, `max_send_wr` is at most {most}"),
        )?;
        self.send_blocks = (cap.max_send_wr * blocks).next_power_of_two();
        terms.depth = (self.send_blocks / blocks) as u16;
        terms.max_inline = data.saturating_sub(WqeInlineSeg::BYTES) as u32;
        Ok(())
    }

    pub(super) fn send_offset(&self) -> usize {
        self.recv_wqes as usize * self.recv_stride
    }

    pub(super) fn record_offset(&self) -> usize {
        self.send_offset() + self.send_blocks as usize * BLOCK_BYTES
    }

    pub(super) fn granted(&self) -> ibv_qp_cap {
        ibv_qp_cap {
            max_send_wr: self.terms.depth.into(),
            max_recv_wr: self.recv_wqes,
            max_send_sge: self.terms.max_sge,
            max_recv_sge: (self.recv_stride / SEGMENT_BYTES) as u32,
            max_inline_data: self.terms.max_inline,
        }
    }
}
