//! A queue pair in firmware, and the commands that take it from state to state.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use mlx5_prm::{
    Ads, AtomicMode, Init2initQpIn, Init2rtrQpIn, Log2, PmState, Qp2errIn, Qp2rstIn,
    QpExtOptParams, QpOptParams, Qpc, QpcExt, QueryQpIn, Rst2initQpIn, Rtr2rtsQpIn, Sqerr2rtsQpIn,
    u3, u4, u24,
};

use super::options::ENDLESS;
use super::setup::Setup;
use crate::device::{Device, FirmwareObject, Watch};
use crate::values::{
    Access, Addressing, Endpoint, Error, GidType, MAX_MESSAGE, Mtu, Path, PeerKey, Result, Subject,
    log, log2, priority,
};

/// The requester asks for an acknowledgement at least this often, in packets.
const ACK_INTERVAL: u32 = 256;

/// The firmware object, which a queue pair's send and receive sides share.
#[derive(Debug)]
pub(crate) struct Core {
    pub(crate) object: FirmwareObject,
    number: u24,
    /// The domain, the send CQ and the receive CQ that it was created with.
    parents: [u24; 3],
    on_srq: bool,
    /// Whether it may have taken a message since it was created or reset.
    has_listened: AtomicBool,
    resets: AtomicU32,
    /// From its first key request on.
    pub(super) watch: OnceLock<Arc<Watch>>,
}

impl Drop for Core {
    fn drop(&mut self) {
        // Nobody is left to try again, so a device that was only busy gets a second chance here.
        let left = self.leave_srq().or_else(|_| self.leave_srq());
        if let Err(error @ Error::Command { .. }) = left {
            log!(warn, "QP {:#x} may take a buffer of its SRQ with it: {error}", self.number);
        }
    }
}

impl Core {
    /// For a QP that was just `created` with this context.
    pub(super) fn new(object: FirmwareObject, created: &Qpc, setup: &Setup, on_srq: bool) -> Self {
        let number = setup.endpoint.number;
        object.device().set_context(Subject::Qp(number), setup.options.context);
        let parents = [created.pd(), created.cqn_snd(), created.cqn_rcv()];
        Self {
            object,
            number: u24::new(number),
            parents,
            on_srq,
            has_listened: false.into(),
            resets: 0.into(),
            watch: OnceLock::new(),
        }
    }

    pub(super) fn device(&self) -> &Device {
        self.object.device()
    }

    #[cfg(feature = "tokio")]
    pub(super) fn send_cq(&self) -> u24 {
        self.parents[1]
    }

    pub(super) fn is_on_srq(&self) -> bool {
        self.on_srq
    }

    /// How often it has been reset, which tells one of its connections from the next.
    pub(super) fn resets(&self) -> u32 {
        self.resets.load(Ordering::Relaxed)
    }

    /// What every transition's context starts from.
    fn context(&self, setup: &Setup) -> Qpc {
        let properties = setup.endpoint.transport.properties();
        if !properties.follows_linux {
            return Qpc::new();
        }
        let [pd, send_cq, receive_cq] = self.parents;
        let context = Qpc::new()
            .with_st(setup.service_type())
            .with_pm_state(PmState::MIGRATED)
            .with_pd(pd)
            .with_cqn_snd(send_cq)
            // Not the CQ that only stands beside a placeholder.
            .with_cqn_rcv(if properties.names_an_srq { u24::new(0) } else { receive_cq });
        if properties.addressing == Addressing::Connected {
            return context;
        }
        // For datagrams Linux says this each time too, whatever the port's MTU.
        let (mtu, path) = match setup.options.management {
            true => (Mtu::Bytes256, Ads::new().with_vhca_port_num(setup.local.port)),
            false => (Mtu::Bytes4096, Ads::new()),
        };
        context
            .with_primary_address_path(path)
            .with_mtu(mtu.field())
            .with_log_msg_max(log2(mtu.bytes()))
    }

    /// From RST to INIT.
    pub(super) fn initialize(&self, setup: &Setup) -> Result<()> {
        let properties = setup.endpoint.transport.properties();
        let affinity = self.device().next_port(setup.affinity_ports);
        let context = (self.context(setup))
            .with_pm_state(PmState::MIGRATED)
            .with_primary_address_path(port(setup))
            .with_lag_tx_port_affinity(affinity.unwrap_or_default())
            .with_counter_set_id(setup.counter_set)
            .with_rwe(match properties.addressing {
                Addressing::Connected => setup.granted.contains(Access::REMOTE_WRITE),
                Addressing::PerRequest => false,
            })
            .with_q_key(match properties.key {
                PeerKey::Queue => setup.endpoint.key as u32,
                PeerKey::Access | PeerKey::Unused => 0,
            });
        self.object.modify(&Rst2initQpIn::new().with_qpn(self.number).with_qpc(context))?;
        if setup.options.copies { self.allow_copies() } else { Ok(()) }
    }

    /// In INIT, as libmlx5's `qp_enable_mmo`.
    fn allow_copies(&self) -> Result<()> {
        let command = (Init2initQpIn::new().with_qpn(self.number).with_qpc_ext(true))
            .with_optional_ext(QpExtOptParams::new().with_mmo(true));
        self.object.modify_with(&command, &QpcExt::new().with_mmo(true).to_array()).map(drop)
    }

    /// From INIT to RTS, for a queue that has no peer of its own.
    pub(super) fn start(&self, setup: &Setup) -> Result<()> {
        self.start_receiving(setup, None)?;
        self.start_sending(setup, None)
    }

    /// From INIT to RTR.
    pub(super) fn start_receiving(
        &self,
        setup: &Setup,
        peer: Option<(&Endpoint, &Path)>,
    ) -> Result<()> {
        let (context, optional) = self.receiving(setup, peer);
        let command = Init2rtrQpIn::new().with_optional(optional).with_qpc(context);
        self.object.modify(&command.with_qpn(self.number))?;
        self.has_listened.store(true, Ordering::Relaxed);
        Ok(())
    }

    fn receiving(&self, setup: &Setup, peer: Option<(&Endpoint, &Path)>) -> (Qpc, QpOptParams) {
        let Setup { options, endpoint, placement, granted, .. } = setup;
        let properties = endpoint.transport.properties();
        let (mut context, mut optional) = (self.context(setup), QpOptParams::new());
        if properties.writes {
            context
                .set_mtu(peer.map_or(endpoint.mtu, |(peer, _)| peer.mtu.min(endpoint.mtu)).field());
            context.set_log_msg_max(log2(MAX_MESSAGE as u32));
        }
        if let Some((peer, path)) = peer {
            context = context
                .with_primary_address_path(path.describe(port(setup)))
                .with_remote_qpn(u24::new(peer.number))
                .with_next_rcv_psn(u24::new(peer.psn))
                .with_rwe(granted.contains(Access::REMOTE_WRITE));
            optional = optional.with_rwe(true).with_pkey_index(setup.names_partition);
        }
        if properties.reliable.is_none() {
            return (context, optional);
        }
        let atomic_mode = options.atomic_mode(self.device().caps());
        let context = context
            .with_atomic_mode(atomic_mode)
            .with_rae(atomic_mode != AtomicMode::NONE && granted.contains(Access::REMOTE_ATOMIC))
            .with_dp_ordering(placement.dp_ordering())
            .with_dp_ordering_force(placement.forced);
        let optional = optional.with_rae(true);
        if peer.is_none() {
            let path = match setup.local.gid_type {
                GidType::InfiniBand => Ads::new().with_sl(u4::new(setup.service_level)),
                GidType::RoceV1 | GidType::RoceV2 => {
                    Ads::new().with_eth_prio(priority(setup.service_level))
                }
            };
            let context = context.with_pm_state(PmState::MIGRATED).with_primary_address_path(path);
            return (context, optional);
        }
        let context = context
            .with_log_rra_max(log2(endpoint.read_depth.into()))
            .with_min_rnr_nak(options.rnr_delay_code())
            .with_rre(granted.contains(Access::REMOTE_READ));
        (context, optional.with_rre(true))
    }

    /// From RTR to RTS.
    pub(super) fn start_sending(&self, setup: &Setup, peer: Option<&Endpoint>) -> Result<()> {
        let command = Rtr2rtsQpIn::new().with_qpc(self.sending(setup, peer));
        self.object.modify(&command.with_qpn(self.number)).map(drop)
    }

    fn sending(&self, setup: &Setup, peer: Option<&Endpoint>) -> Qpc {
        let (Setup { options, endpoint, .. }, context) = (setup, self.context(setup));
        let context = context.with_next_send_psn(u24::new(endpoint.psn));
        let Some(reliable) = endpoint.transport.properties().reliable else { return context };
        let (served, context) = match peer {
            Some(peer) => (peer.read_depth, context),
            None => (u8::MAX, context.with_pm_state(PmState::MIGRATED)),
        };
        let most = (reliable.max_reads)(self.device().caps().general());
        let reads = setup.reads_issued.unwrap_or(served.min(setup.most_reads)).max(1);
        let reads = most.min(reads.into());
        context
            .with_log_sra_max(Log2::new(u3::new(reads.ilog2() as u8)))
            .with_retry_count(u3::new(options.retries))
            .with_rnr_retry(u3::new(options.rnr_retries.unwrap_or(ENDLESS)))
            .with_log_ack_req_freq(log2(ACK_INTERVAL))
            .with_primary_address_path(Ads::new().with_ack_timeout(options.ack_timeout_code()))
    }

    /// From any state to ERR.
    pub(crate) fn fail(&self) -> Result<()> {
        self.object.modify(&Qp2errIn::new().with_qpn(self.number)).map(drop)
    }

    /// Only a flush gives an SRQ back a buffer that a message is halfway through, and the flush may
    /// outlast the command that starts it.
    fn leave_srq(&self) -> Result<()> {
        if !self.on_srq {
            return Ok(());
        }
        self.fail()?;
        match self.has_listened.load(Ordering::Relaxed) {
            true => {
                self.device().await_last_receive(self.number.value(), || self.query().map(drop))
            }
            false => Ok(()),
        }
    }

    /// From any state to RST. If it fails, the QP is as it was or in ERR.
    pub(super) fn reset(&self) -> Result<()> {
        self.leave_srq()?;
        self.object.modify(&Qp2rstIn::new().with_qpn(self.number))?;
        self.has_listened.store(false, Ordering::Relaxed);
        self.resets.fetch_add(1, Ordering::Relaxed);
        self.device().outdate_events(Subject::Qp(self.number.value()));
        Ok(())
    }

    /// From SQERR to RTS.
    pub(super) fn resume(&self, setup: &Setup) -> Result<()> {
        let command = Sqerr2rtsQpIn::new().with_qpc(self.context(setup));
        self.object.modify(&command.with_qpn(self.number)).map(drop)
    }

    pub(crate) fn query(&self) -> Result<Qpc> {
        Ok(*self.object.query(&QueryQpIn::new().with_qpn(self.number))?.qpc())
    }
}

fn port(setup: &Setup) -> Ads {
    Ads::new().with_vhca_port_num(setup.local.port).with_pkey_index(setup.pkey_index)
}
