//! A queue pair in firmware, and the commands that take it from state to state.

use std::hash::{BuildHasher, RandomState};

use mlx5_prm::{
    Ads, AtomicMode, Init2rtrQpIn, Log2, PmState, Qp2errIn, Qp2rstIn, QpOptParams, Qpc, QueryQpIn,
    Rst2initQpIn, Rtr2rtsQpIn, Sqerr2rtsQpIn, u3, u4, u24,
};

use super::Options;
use crate::device::{Device, FirmwareObject, Pd};
use crate::values::{
    Endpoint, GidType, LocalAddress, MAX_MESSAGE, Mtu, Path, PeerKey, Placement, Resolved, Result,
    TransportKind, log2, priority,
};

const DEFAULT_QKEY: u64 = 0x1111_1111;
/// The requester asks for an acknowledgement at least this often, in packets.
const ACK_INTERVAL: u32 = 256;
/// In `rnr_retry`: for ever.
const ENDLESS: u8 = 7;

/// What a queue pair or DC target was created with.
#[derive(Debug)]
pub(super) struct Setup {
    pub(super) options: Options,
    pub(super) local: LocalAddress,
    pub(super) placement: Resolved,
    pub(super) endpoint: Endpoint,
    pub(super) has_recv_queue: bool,
}

impl Setup {
    /// Checks the options. The endpoint lacks only its number.
    pub(super) fn new(pd: &Pd, options: &Options, transport: TransportKind) -> Result<Self> {
        let caps = pd.device().caps();
        options.check(caps, transport)?;
        let placement = Resolved::new(caps, transport, options.placement)?;
        let local = pd.device().local_address(options.gid_index)?;
        let endpoint = Endpoint {
            mtu: options.mtu.map_or(local.mtu, |mtu| mtu.min(local.mtu)),
            key: match transport.properties().key {
                PeerKey::Unused => 0,
                PeerKey::Queue => options.key.unwrap_or(DEFAULT_QKEY),
                PeerKey::Access => options.key.unwrap_or_else(random),
            },
            read_depth: options.responder_depth(caps),
            placement: match placement.may_reorder {
                true => placement.level.max(Placement::ReadsAndWrites),
                false => Placement::InOrder,
            },
            relaxed_only: transport.properties().reliable.is_some()
                && caps.general().mkc_order_write_after_write_ro_only(),
            ..Endpoint::at(&local, transport, 0)
        };
        let mut setup =
            Self { options: *options, local, placement, endpoint, has_recv_queue: false };
        setup.renew_psn();
        Ok(setup)
    }

    /// A fresh number keeps the packets of an earlier connection from passing for this one's.
    pub(super) fn renew_psn(&mut self) {
        if self.endpoint.transport == TransportKind::Rc {
            let fresh = || u24::extract_u64(random(), 0).value();
            self.endpoint.psn = self.options.psn.unwrap_or_else(fresh);
        }
    }

    pub(super) fn path_to(&self, device: &Device, peer: &Endpoint) -> Result<Path> {
        peer.check_for(self.endpoint.transport)?;
        super::path::path_to(device, &self.local, self.endpoint.number, &self.options, peer)
    }

    fn port(&self) -> Ads {
        Ads::new().with_vhca_port_num(self.local.port)
    }
}

fn random() -> u64 {
    RandomState::new().hash_one(())
}

pub(super) fn mtu_field(mtu: Mtu) -> mlx5_prm::Mtu {
    mlx5_prm::Mtu::from_raw(u3::new(mtu as u8))
}

/// The firmware object, which a queue pair's send and receive sides share.
#[derive(Debug)]
pub(crate) struct Core {
    pub(crate) object: FirmwareObject,
    number: u24,
    on_srq: bool,
}

impl Drop for Core {
    fn drop(&mut self) {
        // Only a flush gives the SRQ back a buffer that a message is halfway through. If the
        // device refuses, destroying the QP is all that is left to do.
        if self.on_srq {
            _ = self.fail();
        }
    }
}

impl Core {
    pub(super) fn new(object: FirmwareObject, number: u32, on_srq: bool) -> Self {
        Self { object, number: u24::new(number), on_srq }
    }

    pub(super) fn device(&self) -> &Device {
        self.object.device()
    }

    /// From RST to INIT.
    pub(super) fn initialize(&self, setup: &Setup) -> Result<()> {
        let context =
            Qpc::new().with_pm_state(PmState::MIGRATED).with_primary_address_path(setup.port());
        let context = match setup.endpoint.transport {
            TransportKind::Rc => context.with_rwe(true),
            TransportKind::Ud => context.with_q_key(setup.endpoint.key as u32),
            TransportKind::Dc => context,
        };
        self.object.modify(&Rst2initQpIn::new().with_qpn(self.number).with_qpc(context)).map(drop)
    }

    /// From INIT to RTS. Only RC has a `peer`.
    pub(super) fn start(&self, setup: &Setup, peer: Option<&Endpoint>) -> Result<()> {
        let (context, optional) = self.receiving(setup, peer)?;
        let command = Init2rtrQpIn::new().with_optional(optional).with_qpc(context);
        self.object.modify(&command.with_qpn(self.number))?;
        let command = Rtr2rtsQpIn::new().with_qpc(self.sending(setup, peer));
        self.object.modify(&command.with_qpn(self.number)).map(drop)
    }

    fn receiving(&self, setup: &Setup, peer: Option<&Endpoint>) -> Result<(Qpc, QpOptParams)> {
        let Setup { options, endpoint, placement, .. } = setup;
        if endpoint.transport == TransportKind::Ud {
            // As Linux sets them, whatever the port's MTU.
            let context =
                Qpc::new().with_mtu(mtu_field(Mtu::Bytes4096)).with_log_msg_max(log2(4096));
            return Ok((context, QpOptParams::new()));
        }
        let atomic_mode = options.atomic_mode(self.device().caps());
        let context = Qpc::new()
            .with_mtu(mtu_field(peer.map_or(endpoint.mtu, |peer| peer.mtu.min(endpoint.mtu))))
            .with_log_msg_max(log2(MAX_MESSAGE as u32))
            .with_atomic_mode(atomic_mode)
            .with_rae(atomic_mode != AtomicMode::NONE)
            .with_dp_ordering(placement.dp_ordering())
            .with_dp_ordering_force(placement.forced);
        let optional = QpOptParams::new().with_rae(true);
        let Some(peer) = peer else {
            let path = match setup.local.gid_type {
                GidType::InfiniBand => Ads::new().with_sl(u4::new(options.service_level)),
                _ => Ads::new().with_eth_prio(priority(options.service_level)),
            };
            let context = context.with_pm_state(PmState::MIGRATED).with_primary_address_path(path);
            return Ok((context, optional));
        };
        let context = context
            .with_primary_address_path(setup.path_to(self.device(), peer)?.describe(setup.port()))
            .with_remote_qpn(u24::new(peer.number))
            .with_next_rcv_psn(u24::new(peer.psn))
            .with_log_rra_max(log2(endpoint.read_depth.into()))
            .with_min_rnr_nak(options.rnr_delay_code())
            .with_rre(true)
            .with_rwe(true);
        Ok((context, optional.with_rre(true).with_rwe(true)))
    }

    fn sending(&self, setup: &Setup, peer: Option<&Endpoint>) -> Qpc {
        let Setup { options, endpoint, .. } = setup;
        if endpoint.transport == TransportKind::Ud {
            return Qpc::new();
        }
        let caps = self.device().caps().general();
        let (most, served, context) = match peer {
            Some(peer) => (caps.log_max_ra_req_qp(), peer.read_depth, Qpc::new()),
            None => {
                (caps.log_max_ra_req_dc(), u8::MAX, Qpc::new().with_pm_state(PmState::MIGRATED))
            }
        };
        let reads = most.count().min(served.min(endpoint.read_depth).into());
        context
            .with_next_send_psn(u24::new(endpoint.psn))
            .with_log_sra_max(Log2::new(u3::new(reads.ilog2() as u8)))
            .with_retry_count(u3::new(options.retries))
            .with_rnr_retry(u3::new(options.rnr_retries.unwrap_or(ENDLESS)))
            .with_log_ack_req_freq(log2(ACK_INTERVAL))
            .with_primary_address_path(Ads::new().with_ack_timeout(options.ack_timeout_code()))
    }

    /// From any state to ERR.
    pub(super) fn fail(&self) -> Result<()> {
        self.object.modify(&Qp2errIn::new().with_qpn(self.number)).map(drop)
    }

    /// From any state to RST, by way of a flush.
    pub(super) fn reset(&self) -> Result<()> {
        if self.on_srq {
            self.fail()?;
        }
        self.object.modify(&Qp2rstIn::new().with_qpn(self.number)).map(drop)
    }

    /// From SQERR to RTS.
    pub(super) fn resume(&self) -> Result<()> {
        self.object.modify(&Sqerr2rtsQpIn::new().with_qpn(self.number)).map(drop)
    }

    pub(super) fn query(&self) -> Result<Qpc> {
        Ok(*self.object.query(&QueryQpIn::new().with_qpn(self.number))?.qpc())
    }
}
