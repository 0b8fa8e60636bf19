//! What the capabilities allow a responder, whether it is a QP or a DC target.

use mlx5_prm::{
    AdvRdmaCap, AtomicCaps, AtomicMode, AtomicSize, CapType, CmdHcaCap2, CqeGranularity,
    DpOrdering, Mtu, Strides, Wq, WqType,
};

use super::Firmware;
use super::objects::{Kind, Uid};
use super::rmp::striding;
use crate::profile::Quirk;
use crate::refusal::{Refusal, Result, require};
use crate::transport::Reliable;

pub(super) fn check_mtu(mtu: Mtu) -> Result {
    let known = (Mtu::BYTES_256.raw()..=Mtu::BYTES_4096.raw()).contains(&mtu.raw());
    require(known, "`mtu` is not one of 256 to 4096 bytes")
}

impl Firmware {
    /// Set 0 counts nothing, and needs no allocating.
    pub(super) fn check_counter_set(&self, uid: Uid, id: u8) -> Result {
        match id {
            0 => require(!self.profile.has(Quirk::RefusesCounterSet0), "`counter_set_id` is 0"),
            _ => self.objects.visible(uid, Kind::QCounter, id),
        }
    }

    /// For a context with `rae` set.
    pub(super) fn check_atomic_mode(&self, transport: Reliable, mode: AtomicMode) -> Result {
        require(self.caps.general().atomic(), "`rae` needs `atomic`")?;
        let caps: &AtomicCaps = self.caps.get(CapType::ATOMIC);
        let sizes = transport.pick(caps.qp_sizes(), caps.dc_sizes());
        match mode {
            AtomicMode::NONE => Err(Refusal::bad("`rae` needs an `atomic_mode`")),
            AtomicMode::IB_SPEC | AtomicMode::ONLY_8B => Ok(()),
            // The other modes are the log2 of their largest operand.
            _ => require(
                sizes.contains(AtomicSize::from_raw(mode.raw())),
                "`atomic_mode` exceeds `atomic_size_qp` or `atomic_size_dc`",
            ),
        }
    }

    pub(super) fn check_ordering(
        &self,
        transport: Reliable,
        level: DpOrdering,
        force: bool,
        shared_queue: Option<&Wq>,
    ) -> Result {
        let caps = self.caps.general();
        let can_force = self.caps.get::<CmdHcaCap2>(CapType::GENERAL_2).dp_ordering_force();
        require(!force || can_force, "`dp_ordering_force` needs the capability of that name")?;
        require(
            !force || !self.profile.has(Quirk::RefusesForcedOrder),
            "the order cannot be forced on this path",
        )?;
        let (all, rw) = match transport {
            Reliable::Rc => (caps.dp_ordering_ooo_all_rc(), caps.dp_ordering_ooo_rw_rc()),
            Reliable::Dc => (caps.dp_ordering_ooo_all_dc(), caps.dp_ordering_ooo_rw_dc()),
            Reliable::Xrc => (caps.dp_ordering_ooo_all_xrc(), caps.dp_ordering_ooo_rw_xrc()),
        };
        let cyclic = [WqType::CYCLIC, WqType::CYCLIC_STRIDING];
        match level {
            DpOrdering::IBTA => Ok(()),
            DpOrdering::OOO_RW => require(rw || all, "`dp_ordering` needs `dp_ordering_ooo_rw_*`"),
            DpOrdering::OOO_ALL => {
                require(all, "`dp_ordering` needs `dp_ordering_ooo_all_*`")?;
                let in_ring = shared_queue.is_some_and(|wq| cyclic.contains(&wq.wq_type()));
                require(!in_ring, "sends placed out of order cannot use a cyclic RMP")
            }
            _ => Err(Refusal::bad("both `dp_ordering` bits are set")),
        }
    }

    pub(super) fn check_granularity(
        &self,
        transport: Reliable,
        granularity: CqeGranularity,
        longest: Strides<u16>,
        shared_queue: Option<&Wq>,
    ) -> Result {
        if granularity == CqeGranularity::PER_PACKET {
            return Ok(());
        }
        require(
            granularity == CqeGranularity::PER_MESSAGE,
            "`receive_send_cqe_granularity` is unknown",
        )?;
        let caps: &AdvRdmaCap = self.caps.get(CapType::ADV_RDMA);
        require(
            self.caps.general().adv_rdma()
                && transport.pick(caps.message_based_rc(), caps.message_based_dc()),
            "a CQE per message needs `message_based_qp_and_striding_wq`",
        )?;
        let geometry = shared_queue
            .filter(|wq| wq.wq_type() == WqType::LINKED_LIST_STRIDING)
            .and_then(striding)
            .ok_or(Refusal::bad("a CQE per message needs a striding linked-list RMP"))?;
        let strides = u64::from(longest.get());
        require(
            (1..=geometry.count).contains(&strides),
            "`max_receive_send_message_size` is 0 or more than a WQE's strides",
        )?;
        require(
            longest <= caps.max_receive_send_message_size_stride(),
            "`max_receive_send_message_size` exceeds `max_receive_send_message_size_stride`",
        )?;
        require(
            strides * geometry.size <= caps.max_receive_send_message_size_byte().get().into(),
            "`max_receive_send_message_size` exceeds `max_receive_send_message_size_byte`",
        )
    }
}
