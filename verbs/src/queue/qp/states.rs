//! A QP in firmware: its attributes, and the commands that take it from state to state.

use std::sync::Mutex;

use mlx5::{Feature, GidType, raw};
use mlx5_prm::{
    Ads, AtomicMode, Init2initQpIn, Init2rtrQpIn, Mtu, PmState, Qp2errIn, Qp2rstIn, QpOptParams,
    QpState, Qpc, QueryQpIn, Rst2initQpIn, Rtr2rtsQpIn, Rts2rtsQpIn, Sqerr2rtsQpIn, u3, u5, u20,
    u24,
};

use super::rules;
use crate::abi::*;
use crate::address;
use crate::boundary::{Result, lock};
use crate::context::{Context, PORT};
use crate::host;
use crate::queue::srq::log2;

/// The requester asks for an acknowledgement at least this often, in packets.
const ACK_INTERVAL: u32 = 256;

pub(super) struct Core {
    pub(super) object: raw::Object,
    pub(super) number: u24,
    pub(super) qp_type: u32,
    /// What every transition's context starts from.
    base: Qpc,
    /// All that the program has set, and the state in which the QP was last seen.
    attributes: Mutex<ibv_qp_attr>,
}

/// Copies the attributes in `mask`.
fn merge(known: &mut ibv_qp_attr, attr: &ibv_qp_attr, mask: u32) {
    macro_rules! take {
        ($($attribute:ident $field:ident,)*) => {$(
            if mask & $attribute != 0 {
                known.$field = attr.$field;
            }
        )*};
    }
    take! {
        IBV_QP_ACCESS_FLAGS qp_access_flags,
        IBV_QP_PKEY_INDEX pkey_index,
        IBV_QP_PORT port_num,
        IBV_QP_QKEY qkey,
        IBV_QP_AV ah_attr,
        IBV_QP_PATH_MTU path_mtu,
        IBV_QP_TIMEOUT timeout,
        IBV_QP_RETRY_CNT retry_cnt,
        IBV_QP_RNR_RETRY rnr_retry,
        IBV_QP_RQ_PSN rq_psn,
        IBV_QP_MAX_QP_RD_ATOMIC max_rd_atomic,
        IBV_QP_MIN_RNR_TIMER min_rnr_timer,
        IBV_QP_SQ_PSN sq_psn,
        IBV_QP_MAX_DEST_RD_ATOMIC max_dest_rd_atomic,
        IBV_QP_DEST_QPN dest_qp_num,
    }
}

impl Core {
    /// For a QP that was just `created` with this context, which started from `site`.
    pub(super) fn new(
        object: raw::Object,
        number: u24,
        qp_type: u32,
        site: &Qpc,
        created: &Qpc,
    ) -> Self {
        // Linux repeats all this in each transition.
        let base = Qpc::new()
            .with_st(created.st())
            .with_pm_state(PmState::MIGRATED)
            .with_pd(created.pd())
            .with_cqn_snd(created.cqn_snd())
            .with_cqn_rcv(created.cqn_rcv())
            .with_counter_set_id(site.counter_set_id())
            .with_lag_tx_port_affinity(site.lag_tx_port_affinity());
        Self { object, number, qp_type, base, attributes: Mutex::default() }
    }

    fn is_reliable(&self) -> bool {
        !matches!(self.qp_type, IBV_QPT_UD | IBV_QPT_UC)
    }

    /// Changes the QP, and calls `entered` with its new state before anything else can change it.
    pub(super) fn modify(
        &self,
        context: &Context,
        attr: &ibv_qp_attr,
        mask: u32,
        entered: impl FnOnce(u32),
    ) -> Result {
        let (mut known, mask) = (lock(&self.attributes), rules::relevant(self.qp_type, mask));
        let from = if mask & IBV_QP_CUR_STATE != 0 { attr.cur_qp_state } else { known.qp_state };
        let to = if mask & IBV_QP_STATE != 0 { attr.qp_state } else { from };
        rules::check_transition(self.qp_type, from, to, mask)?;
        rules::check_values(context, attr, mask)?;
        let mut wanted = if to == IBV_QPS_RESET { ibv_qp_attr::default() } else { *known };
        merge(&mut wanted, attr, mask);
        let (qpc, optional) = (self.context(context, &wanted, mask)?, self.optional(mask));

        macro_rules! run {
            ($command:expr) => {
                // SAFETY: a transition changes no ring and no key.
                unsafe { raw::modify(&self.object, &$command.with_qpn(self.number)) }.map(drop)
            };
        }
        if matches!(to, IBV_QPS_RESET | IBV_QPS_ERR) {
            host::hasten(&context.device);
        }
        match (from, to) {
            (_, IBV_QPS_RESET) => run!(Qp2rstIn::new()),
            (_, IBV_QPS_ERR) => run!(Qp2errIn::new()),
            (IBV_QPS_RESET, _) => run!(Rst2initQpIn::new().with_qpc(qpc)),
            (IBV_QPS_INIT, IBV_QPS_INIT) => {
                run!(Init2initQpIn::new().with_qpc(qpc).with_optional(optional))
            }
            (IBV_QPS_INIT, _) => run!(
                Init2rtrQpIn::new().with_qpc(qpc).with_optional(optional.with_rnr_timeout(false))
            ),
            (IBV_QPS_RTR, _) => run!(Rtr2rtsQpIn::new().with_qpc(qpc).with_optional(optional)),
            (IBV_QPS_RTS, _) => run!(Rts2rtsQpIn::new().with_qpc(qpc).with_optional(optional)),
            _ => run!(Sqerr2rtsQpIn::new().with_qpc(qpc).with_optional(optional)),
        }?;
        *known = ibv_qp_attr { qp_state: to, ..wanted };
        entered(to);
        Ok(())
    }

    /// The optional fields that the attributes in `mask` stand for.
    fn optional(&self, mask: u32) -> QpOptParams {
        let has = |attribute| mask & attribute != 0;
        let rights = has(IBV_QP_ACCESS_FLAGS | IBV_QP_MAX_DEST_RD_ATOMIC);
        QpOptParams::new()
            .with_rwe(rights)
            .with_rre(rights && self.is_reliable())
            .with_rae(rights && self.is_reliable())
            .with_pkey_index(has(IBV_QP_PKEY_INDEX))
            .with_pri_port(has(IBV_QP_PORT))
            .with_q_key(has(IBV_QP_QKEY))
            .with_rnr_timeout(has(IBV_QP_MIN_RNR_TIMER))
    }

    /// The context for a transition, which takes from it only the fields that are its own.
    fn context(&self, context: &Context, attr: &ibv_qp_attr, mask: u32) -> Result<Qpc> {
        let mut path = Ads::new()
            .with_vhca_port_num(PORT)
            .with_pkey_index(attr.pkey_index)
            .with_ack_timeout(u5::new(attr.timeout));
        let qpc = self.base.with_next_send_psn(u24::extract_u32(attr.sq_psn, 0));
        if self.qp_type == IBV_QPT_UD {
            let longest = log2(mlx5::Mtu::Bytes4096.bytes());
            let qpc = qpc.with_mtu(Mtu::BYTES_4096).with_log_msg_max(longest).with_q_key(attr.qkey);
            return Ok(qpc.with_primary_address_path(path));
        }
        if mask & IBV_QP_AV != 0 {
            path = self.describe(context, attr, path)?;
        }
        let may = |right| attr.qp_access_flags & right != 0;
        let qpc = qpc
            .with_primary_address_path(path)
            .with_mtu(Mtu::from_raw(u3::new(attr.path_mtu as u8)))
            .with_log_msg_max(log2(mlx5::MAX_MESSAGE as u32))
            .with_remote_qpn(u24::new(attr.dest_qp_num))
            .with_next_rcv_psn(u24::extract_u32(attr.rq_psn, 0))
            .with_rwe(may(IBV_ACCESS_REMOTE_WRITE));
        if !self.is_reliable() {
            return Ok(qpc);
        }
        // A QP that serves no reads has neither of their rights.
        let serves = attr.max_dest_rd_atomic > 0;
        let atomics = serves
            && may(IBV_ACCESS_REMOTE_ATOMIC)
            && context.device.caps().supports(Feature::Atomics);
        // Linux rounds both down.
        let depth = |reads: u8| log2(1 << reads.max(1).ilog2());
        Ok(qpc
            .with_rre(serves && may(IBV_ACCESS_REMOTE_READ))
            .with_rae(atomics)
            .with_atomic_mode(if atomics { AtomicMode::IB_SPEC } else { AtomicMode::NONE })
            .with_log_rra_max(depth(attr.max_dest_rd_atomic))
            .with_log_sra_max(depth(attr.max_rd_atomic))
            .with_min_rnr_nak(u5::new(attr.min_rnr_timer))
            .with_retry_count(u3::new(attr.retry_cnt))
            .with_rnr_retry(u3::new(attr.rnr_retry))
            .with_log_ack_req_freq(log2(ACK_INTERVAL)))
    }

    fn describe(&self, context: &Context, attr: &ibv_qp_attr, port: Ads) -> Result<Ads> {
        // Linux takes the port from the QP, whatever the address says.
        let mut path =
            address::path(&context.device, &ibv_ah_attr { port_num: PORT, ..attr.ah_attr })?;
        let label = path.flow_label;
        if path.gid_type == GidType::RoceV2 && label.value() == 0 {
            // As in Linux, the two numbers then pick the UDP port, and so the way through the network.
            let spread = u64::from(self.number.value()) * u64::from(attr.dest_qp_num);
            path.flow_label = u20::extract_u64(spread ^ spread >> 20 ^ spread >> 40, 0);
        }
        Ok(path.describe(port).with_flow_label(label))
    }

    /// Asks firmware for the state and the sequence numbers.
    pub(super) fn query(&self) -> Result<ibv_qp_attr> {
        let mut known = lock(&self.attributes);
        // SAFETY: a query changes nothing.
        let qpc =
            *unsafe { raw::query(&self.object, &QueryQpIn::new().with_qpn(self.number)) }?.qpc();
        known.qp_state = match qpc.state() {
            QpState::RST => IBV_QPS_RESET,
            QpState::INIT => IBV_QPS_INIT,
            QpState::RTR => IBV_QPS_RTR,
            QpState::RTS => IBV_QPS_RTS,
            QpState::SQD | QpState::SQ_DRAINING => IBV_QPS_SQD,
            QpState::SQER => IBV_QPS_SQE,
            _ => IBV_QPS_ERR,
        };
        Ok(ibv_qp_attr {
            cur_qp_state: known.qp_state,
            path_mtu: qpc.mtu().raw().into(),
            sq_psn: qpc.next_send_psn().value(),
            rq_psn: qpc.next_rcv_psn().value(),
            ..*known
        })
    }
}
