//! A running function with one of each basic object, and commands that it accepts.

use std::ops::Deref;

use mlx5_prm::arbitrary_int::traits::UnsignedInteger;
use mlx5_prm::zerocopy::IntoBytes;
use mlx5_prm::*;
use mlx5_sim::{Fabric, Profile};

use crate::host::{Host, PAGE, list};

/// The size of the scene's umem.
pub const UMEM: u64 = 1 << 20;
/// The offset in the umem of the CQ's doorbell record.
pub const CQ_RECORD: u64 = 0;
/// The offset of a QP's doorbell record.
pub const QP_RECORD: u64 = 64;
/// The offset of the doorbell record of an RMP, which is a shared receive queue.
pub const RMP_RECORD: u64 = 128;
/// The offset of the CQ's ring.
pub const CQ_RING: u64 = PAGE;
/// The offset of a QP's rings.
pub const QP_RING: u64 = 3 * PAGE;
/// The offset of an RMP's ring.
pub const RMP_RING: u64 = 5 * PAGE;
/// The offset from which the umem is free for data.
pub const DATA: u64 = 16 * PAGE;
/// The entries of the EQ, the CQ, each work queue and the RMP.
pub const ENTRIES: u64 = 64;
/// The GID of every scene on Ethernet.
pub const ROCE_GID: [u8; 16] = std::net::Ipv4Addr::new(192, 0, 2, 1).to_ipv6_mapped().octets();

/// The logarithm of a power of two.
pub fn log<T: UnsignedInteger>(count: u64) -> Log2<T> {
    Log2::from_count(count).unwrap()
}

/// A host with the objects that queues need.
///
/// A method with a noun for its name gives a valid command, for a test to change and [run](Host::run).
#[derive(Debug)]
#[non_exhaustive]
pub struct Scene {
    /// The scene dereferences to it.
    pub host: Host,
    /// The protection domain.
    pub pd: u24,
    /// The doorbell page.
    pub uar: u24,
    /// An event queue that is subscribed to every event but finished commands.
    pub eq: u8,
    /// The address of its ring.
    pub eq_ring: u64,
    /// The registered memory that holds the other rings, their records and the data.
    pub umem: u32,
    /// The address of the umem's first byte.
    pub memory: u64,
    /// The completion queue.
    pub cq: u24,
}

impl Deref for Scene {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Scene {
    /// A scene on a stepped fabric of its own.
    pub fn new(profile: Profile) -> Self {
        Self::on(&Fabric::stepped(0), profile)
    }

    /// A scene on a new function of `fabric`. On Ethernet, RoCE is on and GID 0 is [`ROCE_GID`].
    pub fn on(fabric: &Fabric, profile: Profile) -> Self {
        Self::of(Host::boot(fabric, profile))
    }

    /// A scene on a host that has started.
    pub fn of(mut host: Host) -> Self {
        let caps = host.run(&QueryHcaCapIn::new()).unwrap();
        let ethernet = caps.capability().cmd_hca_cap().port_type() == PortType::ETH;
        let pd = host.run(&AllocPdIn::new()).unwrap().pd();
        let uar = host.run(&AllocUarIn::new()).unwrap().uar();
        let (eq_ring, memory) = (host.alloc(PAGE), host.alloc(UMEM));
        let mut scene = Self { host, pd, uar, eq: 0, eq_ring, umem: 0, memory, cq: u24::new(0) };
        let polled = CreateEqIn::new().with_events([EventType::CMD, EventType::COMPLETION].into());
        scene.eq = scene.create_eq(eq_ring, !polled.event_bitmask(0));
        scene.umem = scene.create_umem(0, true);
        scene.cq = scene.run(&scene.cq()).unwrap().cqn();
        if ethernet {
            scene.set_roce(true);
            scene.run(&scene.roce_address()).unwrap();
        }
        scene
    }

    /// Switches RoCE on or off.
    pub fn set_roce(&self, on: bool) {
        let mut command = ModifyNicVportContextIn::new();
        command.field_select_mut().set_roce_en(true);
        command.nic_vport_context_mut().set_roce_en(on);
        self.run(&command).unwrap();
    }

    /// Sets GID 0.
    pub fn roce_address(&self) -> SetRoceAddressIn {
        let vport = *self.run(&QueryNicVportContextIn::new()).unwrap().nic_vport_context();
        let entry = RoceAddrLayout::new()
            .with_source_l3_address(ROCE_GID)
            .with_source_mac(vport.permanent_address().mac_addr())
            .with_roce_version(RoceVersion::V2)
            .with_roce_l3_type(RoceL3Type::IPV4);
        SetRoceAddressIn::new().with_roce_address(entry)
    }

    /// An EQ for the events whose bits are set. Its list of pages must follow.
    pub fn eq(&self, events: u64) -> CreateEqIn {
        let eqc = Eqc::new().with_log_eq_size(log(ENTRIES)).with_uar_page(self.uar);
        CreateEqIn::new().with_eq_context_entry(eqc).with_event_bitmask(0, events)
    }

    /// An EQ that every user context may refer to.
    pub fn create_eq(&self, ring: u64, events: u64) -> u8 {
        self.write(
            ring,
            Eqe::new().with_owner(true).as_bytes().repeat(ENTRIES as usize).as_slice(),
        );
        self.run_with(&self.eq(events).with_uid(0xffff), &list(&[ring])).unwrap().eq_number()
    }

    /// The events written on an EQ's first lap.
    pub fn events(&self, ring: u64) -> Vec<Eqe> {
        let entries = (0..ENTRIES).map(|index| self.read::<Eqe>(ring + index * Eqe::BYTES as u64));
        entries.take_while(|event| !event.owner()).collect()
    }

    /// A umem of one large page over `memory`.
    pub fn create_umem(&self, uid: u16, writable: bool) -> u32 {
        let umem = Umem::new().with_log_page_size(log(UMEM / PAGE)).with_num_of_mtt(1);
        let page = Mtt::new().with_ptag(self.memory).with_rd_en(true).with_wr_en(writable);
        let command = CreateUmemIn::new().with_uid(uid).with_umem(umem);
        self.run_with(&command, page.as_bytes()).unwrap().umem_id().value()
    }

    /// A CQ at [`CQ_RING`].
    pub fn cq(&self) -> CreateCqIn {
        let cqc = Cqc::new()
            .with_log_cq_size(log(ENTRIES))
            .with_uar_page(self.uar)
            .with_c_eqn(self.eq)
            .with_dbr_umem_valid(true)
            .with_dbr_umem_id(self.umem)
            .with_dbr_addr(CQ_RECORD);
        CreateCqIn::new()
            .with_cq_context(cqc)
            .with_cq_umem_valid(true)
            .with_cq_umem_id(self.umem)
            .with_cq_umem_offset(CQ_RING)
    }

    /// A key with every right to the whole umem, at its I/O address.
    pub fn key(&self) -> CreateMkeyIn {
        let mkc = Mkc::new()
            .with_access_mode(AccessMode::MTT)
            .with_pd(self.pd)
            .with_qpn(u24::new(0xff_ffff))
            .with_start_addr(self.memory)
            .with_len(UMEM)
            .with_lr(true)
            .with_lw(true)
            .with_rr(true)
            .with_rw(true)
            .with_a(true);
        CreateMkeyIn::new()
            .with_memory_key_mkey_entry(mkc)
            .with_mkey_umem_valid(true)
            .with_mkey_umem_id(self.umem)
    }

    /// A QP with, unless it is a DC initiator, a receive queue of one segment a WQE.
    pub fn qp(&self, service: ServiceType) -> CreateQpIn {
        let initiator = service == ServiceType::DCI;
        let qpc = Qpc::new()
            .with_st(service)
            .with_pm_state(PmState::MIGRATED)
            .with_pd(self.pd)
            .with_uar_page(self.uar)
            .with_cqn_snd(self.cq)
            .with_cqn_rcv(self.cq)
            .with_log_sq_size(log(ENTRIES))
            .with_rq_type(if initiator { RqType::ZERO_LENGTH } else { RqType::REGULAR })
            .with_log_rq_size(log(if initiator { 1 } else { ENTRIES }))
            .with_dbr_umem_valid(true)
            .with_dbr_umem_id(self.umem)
            .with_dbr_addr(QP_RECORD);
        CreateQpIn::new()
            .with_qpc(qpc)
            .with_wq_umem_valid(true)
            .with_wq_umem_id(self.umem)
            .with_wq_umem_offset(QP_RING)
    }

    /// Runs [`Scene::qp`], and gives the number.
    pub fn create_qp(&self, service: ServiceType) -> u24 {
        self.run(&self.qp(service)).unwrap().qpn()
    }

    /// An RMP at [`RMP_RING`]. A striding one has 512 strides of 64 bytes a WQE.
    pub fn rmp(&self, wq_type: WqType) -> CreateRmpIn {
        let wq = Wq::new()
            .with_wq_type(wq_type)
            .with_pd(self.pd)
            .with_log_wq_sz(log(ENTRIES))
            .with_log_wq_stride(log(32))
            .with_dbr_umem_valid(true)
            .with_dbr_umem_id(self.umem)
            .with_dbr_addr(RMP_RECORD)
            .with_wq_umem_valid(true)
            .with_wq_umem_id(self.umem)
            .with_wq_umem_offset(RMP_RING);
        CreateRmpIn::new().with_ctx(Rmpc::new().with_state(RmpState::RDY).with_wq(wq))
    }

    /// Runs [`Scene::rmp`], and gives the number.
    pub fn create_rmp(&self, wq_type: WqType) -> u24 {
        self.run(&self.rmp(wq_type)).unwrap().rmpn()
    }

    /// A DC target that receives from this RMP.
    pub fn dct(&self, rmp: u24) -> CreateDctIn {
        let dctc = Dctc::new()
            .with_pd(self.pd)
            .with_cqn(self.cq)
            .with_srqn_xrqn(rmp)
            .with_port(1)
            .with_mtu(Mtu::BYTES_1024)
            .with_rre(true)
            .with_rwe(true);
        CreateDctIn::new().with_dct_context_entry(dctc)
    }

    /// The path to this scene's port.
    pub fn path(&self) -> Ads {
        let lid = self.run(&QueryHcaVportContextIn::new()).unwrap().hca_vport_context().lid();
        let mac = self.roce_address().roce_address().source_mac();
        let path = Ads::new().with_vhca_port_num(1).with_rlid(lid).with_rmac(mac);
        path.with_rgid_rip(ROCE_GID).with_udp_sport(0xc000).with_hop_limit(64)
    }

    /// The first transition. It grants every right, for a QP that has such things.
    pub fn to_init(&self, qpn: u24) -> Rst2initQpIn {
        let qpc = Qpc::new()
            .with_pm_state(PmState::MIGRATED)
            .with_primary_address_path(Ads::new().with_vhca_port_num(1))
            .with_rre(true)
            .with_rwe(true)
            .with_rae(true)
            .with_atomic_mode(AtomicMode::UP_TO_8B);
        Rst2initQpIn::new().with_qpn(qpn).with_qpc(qpc)
    }

    /// The transition to ready to receive.
    pub fn to_rtr(&self, qpn: u24, peer: &Self, peer_qpn: u24) -> Init2rtrQpIn {
        let qpc = Qpc::new()
            .with_mtu(Mtu::BYTES_1024)
            .with_log_msg_max(log(1 << 30))
            .with_remote_qpn(peer_qpn)
            .with_log_rra_max(log(16))
            .with_min_rnr_nak(u5::new(1))
            .with_primary_address_path(peer.path());
        Init2rtrQpIn::new().with_qpn(qpn).with_qpc(qpc)
    }

    /// The transition to ready to send.
    pub fn to_rts(&self, qpn: u24) -> Rtr2rtsQpIn {
        let qpc = Qpc::new()
            .with_log_sra_max(log(16))
            .with_retry_count(u3::new(7))
            .with_rnr_retry(u3::new(6))
            .with_primary_address_path(Ads::new().with_ack_timeout(u5::new(14)));
        Rtr2rtsQpIn::new().with_qpn(qpn).with_qpc(qpc)
    }

    /// Takes a QP from reset to ready to send.
    pub fn connect(&self, qpn: u24, peer: &Self, peer_qpn: u24) {
        self.run(&self.to_init(qpn)).unwrap();
        self.run(&self.to_rtr(qpn, peer, peer_qpn)).unwrap();
        self.run(&self.to_rts(qpn)).unwrap();
    }

    /// A QP's context, as it is now.
    pub fn query_qp(&self, qpn: u24) -> Qpc {
        *self.run(&QueryQpIn::new().with_qpn(qpn)).unwrap().qpc()
    }
}
