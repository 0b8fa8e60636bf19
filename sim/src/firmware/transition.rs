//! The QP state machine: what each transition takes from its command.
//!
//! A transition reads its required fields, and those optional ones that `opt_param_mask` names.
//! It ignores the rest of the context. The optional sets are those of Linux's `mlx5/qp.c`.

use mlx5_prm::{CommandStatus, Field, PmState, QpOptParams, QpState, Qpc, Wq};
use zerocopy::IntoBytes;

use super::Firmware;
use super::objects::Uid;
use super::port::check_port_number;
use super::rules::check_mtu;
use crate::engine::Port;
use crate::profile::Quirk;
use crate::refusal::{Result, require, require_or};
use crate::transport::{Reliable, Role, Transport};

/// A transition that comes with a context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Transition {
    RstToInit,
    InitToInit,
    InitToRtr,
    RtrToRts,
    RtsToRts,
    SqerToRts,
    SqdToRts,
}

impl Transition {
    fn states(self) -> (QpState, QpState) {
        match self {
            Self::RstToInit => (QpState::RST, QpState::INIT),
            Self::InitToInit => (QpState::INIT, QpState::INIT),
            Self::InitToRtr => (QpState::INIT, QpState::RTR),
            Self::RtrToRts => (QpState::RTR, QpState::RTS),
            Self::RtsToRts => (QpState::RTS, QpState::RTS),
            Self::SqerToRts => (QpState::SQER, QpState::RTS),
            Self::SqdToRts => (QpState::SQD, QpState::RTS),
        }
    }

    fn optional(self, transport: Transport) -> QpOptParams {
        let (reliable, writes) = (transport.reliable().is_some(), transport.writes());
        let usual = QpOptParams::new()
            .with_rre(reliable)
            .with_rwe(writes)
            .with_rae(reliable)
            .with_q_key(!writes);
        let running = usual.with_rnr_timeout(reliable);
        match self {
            Self::RstToInit => QpOptParams::new(),
            Self::InitToInit => {
                usual.with_pkey_index(true).with_pri_port(true).with_lag_tx_aff(writes)
            }
            Self::InitToRtr => usual.with_pkey_index(true).with_lag_tx_aff(writes),
            Self::RtrToRts => running.with_pm_state(writes),
            Self::RtsToRts => running.with_pm_state(writes).with_counter_set_id(true),
            Self::SqerToRts | Self::SqdToRts => running,
        }
    }

    /// Those of the elsewhere optional fields that this transition requires.
    fn implied(self, transport: Transport) -> QpOptParams {
        let reliable = transport.reliable().is_some();
        match self {
            Self::RstToInit => {
                Self::InitToInit.optional(transport).with_lag_tx_aff(true).with_counter_set_id(true)
            }
            Self::InitToRtr => QpOptParams::new().with_rnr_timeout(reliable),
            _ => QpOptParams::new(),
        }
    }
}

/// A context on its way through a transition.
pub(super) struct Change<'a> {
    pub(super) firmware: &'a Firmware,
    pub(super) port: &'a Port,
    pub(super) uid: Uid,
    pub(super) shared_queue: Option<&'a Wq>,
    pub(super) given: &'a Qpc,
    pub(super) qpc: Qpc,
}

impl Change<'_> {
    /// The context after the transition.
    pub(super) fn apply(mut self, transition: Transition, optional: QpOptParams) -> Result<Qpc> {
        let (from, to) = transition.states();
        let wrong_state = "the QP is not in the state that the transition starts from";
        require_or(self.qpc.state() == from, CommandStatus::BAD_QP_STATE, wrong_state)?;
        let kind = Transport::accepted(self.qpc.st());
        let transport = kind.reliable();
        let bits = |params: QpOptParams| params.bits();
        require(
            bits(optional) & !bits(transition.optional(kind)) == 0,
            "`opt_param_mask` names a field that this transition cannot set",
        )?;

        require(
            !optional.counter_set_id() || self.firmware.caps.general().rts2rts_qp_counters_set_id(),
            "changing the counters needs `rts2rts_qp_counters_set_id`",
        )?;

        self.check_repeats()?;
        let chosen = bits(optional) | bits(transition.implied(kind));
        self.take_optional(QpOptParams::new().with_bits(chosen), transport)?;
        match transition {
            Transition::RstToInit => {
                require(
                    !self.given.rlky() || !self.uid.is_user(),
                    "`rlky` is for the driver alone",
                )?;
                self.take(&[Qpc::RLKY]);
                if kind.writes() {
                    self.take_migration_state()?;
                }
            }
            Transition::InitToRtr => self.ready_to_receive(transport)?,
            Transition::RtrToRts => self.ready_to_send(transport)?,
            _ => {}
        }
        if self.firmware.profile.has(Quirk::BondIgnoresAffinity) {
            self.qpc.set_lag_tx_port_affinity(Default::default());
        }
        Ok(self.qpc.with_state(to))
    }

    /// There is no path migration. Linux says so both at creation and here, and rdma-core's tests
    /// say it only at creation, leaving the field zero here.
    fn take_migration_state(&mut self) -> Result {
        let given = self.given.pm_state();
        let state = if given.raw().value() == 0 { self.qpc.pm_state() } else { given };
        self.qpc.set_pm_state(state);
        require(state == PmState::MIGRATED, "`pm_state` is not `migrated`")
    }

    fn check_repeats(&self) -> Result {
        let (given, held, transport) = (self.given, &self.qpc, Transport::accepted(self.qpc.st()));
        let parents = |qpc: &Qpc| (qpc.st(), qpc.pd(), qpc.cqn_snd(), qpc.cqn_rcv());
        let ordinary = transport.sends_datagrams() && transport.role == Role::Ordinary;
        require(
            given.pd().value() == 0
                || !(ordinary && self.firmware.profile.has(Quirk::UdRefusesRepeats)),
            "a UD transition names a `pd`",
        )?;
        let repeats = parents(given) == parents(held)
            && given.pm_state() == PmState::MIGRATED
            && check_mtu(given.mtu()).is_ok()
            && given.log_msg_max().count() > 1;
        require(
            repeats || !(ordinary && self.firmware.profile.has(Quirk::UdRepeatsFields)),
            "a UD transition lacks `st`, `pm_state`, `pd`, a CQ, `mtu` or `log_msg_max`",
        )
    }

    fn take(&mut self, fields: &[Field]) {
        for field in fields {
            let value = field.read(self.given.as_bytes());
            let copied = value.and_then(|value| field.write(self.qpc.as_mut_bytes(), value));
            copied.expect("a number in the QP context");
        }
    }

    fn take_optional(&mut self, chosen: QpOptParams, transport: Option<Reliable>) -> Result {
        let (given, firmware) = (self.given, self.firmware);
        let path = given.primary_address_path();
        if chosen.pri_port() {
            check_port_number(path.vhca_port_num())?;
            self.qpc.primary_address_path_mut().set_vhca_port_num(path.vhca_port_num());
        }
        if chosen.pkey_index() {
            firmware.check_pkey_index(path.pkey_index())?;
            self.qpc.primary_address_path_mut().set_pkey_index(path.pkey_index());
        }
        if chosen.pm_state() {
            require(given.pm_state() == PmState::MIGRATED, "`pm_state` is not `migrated`")?;
        }
        if chosen.lag_tx_aff() {
            firmware.check_affinity(given.lag_tx_port_affinity())?;
        }
        if chosen.counter_set_id() {
            firmware.check_counter_set(self.uid, given.counter_set_id())?;
        }
        if let Some(transport) = transport.filter(|_| chosen.rae() && given.rae()) {
            firmware.check_atomic_mode(transport, given.atomic_mode())?;
        }
        for (is_chosen, fields) in [
            (chosen.pm_state(), &[Qpc::PM_STATE][..]),
            (chosen.counter_set_id(), &[Qpc::COUNTER_SET_ID]),
            (chosen.lag_tx_aff(), &[Qpc::LAG_TX_PORT_AFFINITY]),
            (chosen.q_key(), &[Qpc::Q_KEY]),
            (chosen.rnr_timeout(), &[Qpc::MIN_RNR_NAK]),
            (chosen.rre(), &[Qpc::RRE]),
            (chosen.rwe(), &[Qpc::RWE]),
            (chosen.rae(), &[Qpc::RAE, Qpc::ATOMIC_MODE]),
        ] {
            if is_chosen {
                self.take(fields);
            }
        }
        Ok(())
    }

    fn ready_to_receive(&mut self, transport: Option<Reliable>) -> Result {
        let (given, caps) = (self.given, self.firmware.caps.general());
        check_mtu(given.mtu())?;
        require(given.log_msg_max() <= caps.log_max_msg(), "`log_msg_max` exceeds `log_max_msg`")?;
        self.take(&[Qpc::MTU, Qpc::LOG_MSG_MAX]);
        if Transport::accepted(self.qpc.st()).is_connected() {
            let (path, held) = (*given.primary_address_path(), *self.qpc.primary_address_path());
            self.firmware.check_path(self.port, &path)?;
            self.qpc.set_primary_address_path(path.with_pkey_index(held.pkey_index()));
            self.take(&[Qpc::REMOTE_QPN, Qpc::NEXT_RCV_PSN]);
        }
        let Some(transport) = transport else { return Ok(()) };

        let (level, force) = (given.dp_ordering(), given.dp_ordering_force());
        self.firmware.check_ordering(transport, level, force, self.shared_queue)?;
        self.take(&[Qpc::DP_ORDERING_0, Qpc::DP_ORDERING_1, Qpc::DP_ORDERING_FORCE]);

        let (path, held) = (*given.primary_address_path(), *self.qpc.primary_address_path());
        match transport {
            Reliable::Rc | Reliable::Xrc => {}
            // Its destinations are in its WQEs.
            Reliable::Dc => {
                let path = held.with_sl(path.sl()).with_eth_prio(path.eth_prio());
                self.qpc.set_primary_address_path(path);
                return Ok(());
            }
        }
        require(
            given.log_rra_max().count() <= caps.log_max_ra_res_qp().count(),
            "`log_rra_max` exceeds `log_max_ra_res_qp`",
        )?;
        self.take(&[Qpc::LOG_RRA_MAX]);
        Ok(())
    }

    fn ready_to_send(&mut self, transport: Option<Reliable>) -> Result {
        let (given, caps) = (self.given, self.firmware.caps.general());
        self.take(&[Qpc::NEXT_SEND_PSN]);
        let Some(transport) = transport else { return Ok(()) };
        let most = transport.pick(caps.log_max_ra_req_qp(), caps.log_max_ra_req_dc());
        require(
            given.log_sra_max().count() <= most.count(),
            "`log_sra_max` exceeds `log_max_ra_req_*`",
        )?;
        self.take(&[Qpc::LOG_SRA_MAX, Qpc::RETRY_COUNT, Qpc::RNR_RETRY, Qpc::LOG_ACK_REQ_FREQ]);
        let path = self.qpc.primary_address_path_mut();
        path.set_ack_timeout(given.primary_address_path().ack_timeout());
        path.set_log_rtm(given.primary_address_path().log_rtm());
        Ok(())
    }
}
