//! Receiving an unreliable datagram.

use mlx5_prm::{CqeOpcode, CqeStridingCount, u2};

use super::{Rejection, Target};
use crate::engine::Core;
use crate::memory::Order;
use crate::wire::ip::GRH_LEN;
use crate::wire::packet::{Body, Disorder, Extra, Packet};
use crate::wire::roce;

impl Target {
    /// Returns whether the QP is still sound. A datagram that finds no WQE is dropped.
    pub(in crate::engine) fn accept_datagram(
        &mut self,
        core: &mut Core,
        packet: &Packet,
        management: bool,
    ) -> bool {
        let Body::Send { extra, .. } = packet.body else { return true };
        let len = (GRH_LEN + packet.payload.len()) as u32;
        let mut slot = match self.claim(core, len, Disorder::None) {
            Ok(slot) => slot,
            Err(refusal) => return !matches!(refusal, Rejection::Reported(_)),
        };
        let (placement, global) = (Some((self.stream(), Order::ByKey)), packet.route.global);
        let immediate = extra != Extra::None;
        // Without a global header, its room in the buffer is left as it was.
        let placed =
            self.scatter(core, (slot, GRH_LEN as u32), &packet.payload, placement).and_then(|()| {
                let header =
                    global.map(|global| roce::grh(&global, packet.payload.len(), immediate));
                header.map_or(Ok(()), |header| self.scatter(core, (slot, 0), &header, placement))
            });
        if let Err(failure) = placed {
            self.fail(core, slot, failure);
            return false;
        }
        self.shrink(core, &mut slot, len);
        let cqe =
            (self.cqe(core, slot, len, CqeStridingCount::new().with_first(true).with_last(true)))
                .with_opcode(if immediate {
                    CqeOpcode::RESP_SEND_IMM
                } else {
                    CqeOpcode::RESP_SEND
                })
                .with_imm_inval_pkey(if management { packet.route.pkey.into() } else { 0 })
                .with_grh(u2::new(global.is_some().into()));
        self.deliver(core, packet, extra, cqe.into());
        true
    }
}
