//! A scene with one QP whose rings are written by hand, so that they can be written wrongly.

use std::ops::Deref;

use mlx5_prm::zerocopy::{Immutable, IntoBytes, transmute};
use mlx5_prm::*;
use mlx5_sim::{Fabric, Profile};

use crate::host::PAGE;
use crate::scene::*;

/// The path MTU of every connection, in bytes.
pub const MTU: u32 = 1024;
/// The Q_Key of every UD QP.
pub const QKEY: u32 = 0x1111_2222;
const SEND_RING: u64 = QP_RING + ENTRIES * WqeDataSeg::BYTES as u64;

/// A send WQE without its index and QP number. It is signalled.
#[derive(Clone, Debug)]
pub struct Wqe {
    /// The first segment.
    pub control: WqeCtrlSeg,
    segments: Vec<u8>,
}

impl Wqe {
    /// A WQE that has only its control segment.
    pub fn new(opcode: WqeOpcode) -> Self {
        let control = WqeCtrlSeg::new().with_opcode(opcode).with_ce(CompletionMode::ALWAYS);
        Self { control, segments: Vec::new() }
    }

    /// Adds a segment.
    pub fn with(mut self, segment: impl IntoBytes + Immutable) -> Self {
        self.segments.extend(segment.as_bytes());
        self
    }

    /// Adds inline data.
    pub fn inline(self, bytes: &[u8]) -> Self {
        let count = Bytes::new(u10::new(bytes.len() as u16));
        let mut wqe = self.with(WqeInlineSeg::new().with_is_inline(true).with_byte_count(count));
        wqe.segments.extend(bytes);
        wqe
    }

    /// Changes the control segment.
    pub fn edit(self, edit: impl FnOnce(WqeCtrlSeg) -> WqeCtrlSeg) -> Self {
        Self { control: edit(self.control), ..self }
    }

    /// Asks for a completion only on error.
    pub fn unsignalled(self) -> Self {
        self.edit(|control| control.with_ce(CompletionMode::ON_ERROR))
    }
}

/// How the two ends of a pair are made.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// The fabric's seed.
    pub seed: u64,
    /// The card.
    pub profile: fn() -> Profile,
    /// The transport.
    pub service: ServiceType,
    /// Applied to the context of every command, each of which takes the fields that concern it.
    pub qp: fn(Qpc) -> Qpc,
    /// Applied to the CQ's context.
    pub cq: fn(Cqc) -> Cqc,
    /// The QP receives from an RMP of this type.
    pub rmp: Option<WqType>,
}

/// Reliable connections on a ConnectX-8. Other setups start from it: `Setup { seed: 7, ..RC }`.
pub const RC: Setup = Setup {
    seed: 0,
    profile: Profile::cx8,
    service: ServiceType::RC,
    qp: |qpc| qpc,
    cq: |cqc| cqc,
    rmp: None,
};
/// Datagram QPs.
pub const UD: Setup = Setup { service: ServiceType::UD, ..RC };
/// DC initiators, with an RMP for [`End::create_dct`].
pub const DC: Setup = Setup { service: ServiceType::DCI, rmp: Some(WqType::LINKED_LIST), ..RC };

impl Setup {
    /// Two connected ends, each on a function of its own.
    pub fn pair(self) -> (Fabric, End, End) {
        let fabric = Fabric::stepped(self.seed);
        let [a, b] = [(); 2].map(|()| self.end(Scene::on(&fabric, (self.profile)())));
        a.connect(&b);
        b.connect(&a);
        (fabric, a, b)
    }

    /// An end whose QP is in the reset state.
    pub fn end(self, mut scene: Scene) -> End {
        scene.run(&DestroyCqIn::new().with_cqn(scene.cq)).unwrap();
        let cq = scene.cq();
        scene.cq = scene.run(&cq.with_cq_context((self.cq)(*cq.cq_context()))).unwrap().cqn();
        let blank = Cqe64::new().with_opcode(CqeOpcode::INVALID);
        scene.write(scene.memory + CQ_RING, &blank.as_bytes().repeat(2 * ENTRIES as usize));

        let rmp = self.rmp.map(|wq_type| scene.create_rmp(wq_type));
        let qp = scene.qp(self.service);
        let mut qpc = (self.qp)(*qp.qpc());
        let mut send_ring = SEND_RING;
        if let Some(rmp) = rmp {
            qpc = qpc.with_rq_type(RqType::SRQ).with_srqn_rmpn_xrqn(rmp);
            send_ring = QP_RING;
        }
        let qpn = scene.run(&qp.with_qpc(qpc)).unwrap().qpn();
        let (key, producer, receives, polled) = Default::default();
        let mut end =
            End { scene, setup: self, qpn, rmp, send_ring, key, producer, receives, polled };
        end.key = end.create_key(|mkc| mkc);
        end
    }
}

/// One end of a pair. It dereferences to its scene.
#[derive(Debug)]
pub struct End {
    scene: Scene,
    setup: Setup,
    /// The QP's number.
    pub qpn: u24,
    /// The RMP's number, if the setup has one.
    pub rmp: Option<u24>,
    send_ring: u64,
    /// A key with every right to the umem.
    pub key: u32,
    /// The index of the next block of the send ring.
    pub producer: u16,
    receives: u16,
    /// How many CQEs have been taken.
    pub polled: u32,
}

impl Deref for End {
    type Target = Scene;

    fn deref(&self) -> &Scene {
        &self.scene
    }
}

/// Objects.
impl End {
    /// Takes the QP from reset to ready to send, towards `peer`.
    pub fn connect(&self, peer: &Self) {
        self.connect_to(peer.qpn, peer.path());
    }

    /// As [`End::connect`], towards any QP on any path.
    pub fn connect_to(&self, qpn: u24, path: Ads) {
        let edit = |qpc: &Qpc| (self.setup.qp)(qpc.with_q_key(QKEY));
        let (init, rts) = (self.to_init(self.qpn), self.to_rts(self.qpn));
        let mut rtr = self.to_rtr(self.qpn, self, qpn);
        rtr.qpc_mut().set_primary_address_path(path);
        self.run(&init.with_qpc(edit(init.qpc()))).unwrap();
        self.run(&rtr.with_qpc(edit(rtr.qpc()))).unwrap();
        self.run(&rts.with_qpc(edit(rts.qpc()))).unwrap();
    }

    /// Resets the QP and its rings.
    pub fn reset_qp(&mut self) {
        self.run(&Qp2rstIn::new().with_qpn(self.qpn)).unwrap();
        self.write(self.memory + QP_RECORD, QpDoorbellRecord::new().as_bytes());
        self.producer = 0;
        self.receives = self.rmp.map_or(0, |_| self.receives);
    }

    /// Resets the QP and its rings, and connects it again.
    pub fn restart(&mut self, peer: &Self) {
        self.reset_qp();
        self.connect(peer);
    }

    /// Another key over the umem, with the context that `edit` gives.
    pub fn create_key(&self, edit: impl FnOnce(Mkc) -> Mkc) -> u32 {
        let command = self.scene.key();
        let mkc = edit(command.memory_key_mkey_entry().with_mkey_7_0(0x42));
        let command = command.with_mkey_umem_valid(mkc.access_mode() == AccessMode::MTT);
        let index = self.run(&command.with_memory_key_mkey_entry(mkc)).unwrap().mkey_index();
        Mkey::new().with_index(index).with_tag(mkc.mkey_7_0()).key()
    }

    /// A DC target with every right, on the end's RMP.
    pub fn create_dct(&self, access_key: u64) -> u24 {
        let mut command = self.dct(self.rmp.unwrap());
        let dctc = command.dct_context_entry_mut();
        *dctc = (dctc.with_dc_access_key(access_key).with_min_rnr_nak(u5::new(1)))
            .with_rae(true)
            .with_atomic_mode(AtomicMode::UP_TO_8B);
        self.run(&command).unwrap().dctn()
    }

    /// The QP's state.
    pub fn state(&self) -> QpState {
        self.query_qp(self.qpn).state()
    }

    /// The type of each event so far.
    pub fn event_types(&self) -> Vec<EventType> {
        self.events(self.eq_ring).iter().map(Eqe::event_type).collect()
    }
}

/// Memory, by offsets into the part of the umem that holds no ring.
impl End {
    /// The address that the function knows a byte by.
    pub fn address(&self, offset: u64) -> u64 {
        self.memory + DATA + offset
    }

    /// Writes bytes that depend on their place and on the function, and gives them.
    pub fn fill(&self, offset: u64, len: u32) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        fastrand::Rng::with_seed(offset << 16 | u64::from(self.path().rlid())).fill(&mut bytes);
        self.write(self.address(offset), &bytes);
        bytes
    }

    /// A copy of these bytes.
    pub fn bytes(&self, offset: u64, len: u32) -> Vec<u8> {
        self.read_bytes(self.address(offset), len as usize)
    }

    /// Eight bytes in the host's order.
    pub fn word(&self, offset: u64) -> u64 {
        u64::from_ne_bytes(self.bytes(offset, 8).try_into().unwrap())
    }

    /// The result of an atomic, which is big-endian until a driver asks for the host's order.
    pub fn fetched(&self, offset: u64) -> u64 {
        u64::from_be(self.word(offset))
    }

    /// A data segment for these bytes.
    pub fn local(&self, offset: u64, len: u32) -> WqeDataSeg {
        let segment = WqeDataSeg::new().with_lkey(self.key).with_addr(self.address(offset));
        segment.with_byte_count(Bytes::new(len))
    }

    /// How a peer names this place.
    pub fn remote(&self, offset: u64) -> WqeRaddrSeg {
        WqeRaddrSeg::new().with_rkey(self.key).with_raddr(self.address(offset))
    }

    /// The way to this end's UD QP.
    pub fn vector(&self) -> WqeAv {
        let path = self.path();
        (WqeAv::new().with_ext(true).with_qkey(QKEY).with_dqp_dct(self.qpn))
            .with_rlid(path.rlid())
            .with_rmac(path.rmac())
            .with_rgid(path.rgid_rip())
            .with_hop_limit(path.hop_limit())
    }
}

/// Well-formed requests, which use the same offset at both ends.
impl End {
    /// A send.
    pub fn send(&self, offset: u64, len: u32) -> Wqe {
        Wqe::new(WqeOpcode::SEND).with(self.local(offset, len))
    }

    /// An RDMA write.
    pub fn put(&self, peer: &Self, offset: u64, len: u32) -> Wqe {
        Wqe::new(WqeOpcode::RDMA_WRITE).with(peer.remote(offset)).with(self.local(offset, len))
    }

    /// An RDMA read.
    pub fn get(&self, peer: &Self, offset: u64, len: u32) -> Wqe {
        Wqe::new(WqeOpcode::RDMA_READ).with(peer.remote(offset)).with(self.local(offset, len))
    }

    /// Adds one to the peer's word at `word`, and fetches it to `result`.
    pub fn increment(&self, peer: &Self, word: u64, result: u64) -> Wqe {
        let wqe = Wqe::new(WqeOpcode::ATOMIC_FA).with(peer.remote(word));
        wqe.with(WqeAtomicSeg::new().with_swap_add(1)).with(self.local(result, 8))
    }

    /// A free key with room for four entries.
    pub fn blank_key(&self, edit: fn(Mkc) -> Mkc) -> u32 {
        self.create_key(|mkc| {
            let mkc = mkc.with_access_mode(AccessMode::KLM).with_translations_octword_size(4);
            edit(mkc.with_umr_en(true).with_free(true).with_en_rinval(true))
        })
    }

    /// Makes `key` stand, from address 0, for the first 8 bytes of `child`'s data.
    pub fn bind(&self, key: u32, child: u32, octowords: u16) -> Wqe {
        let mask = UmrMkeyMask::new().with_free(true).with_len(true).with_start_addr(true);
        let control = (WqeUmrCtrlSeg::new().with_inline(true).with_mkey_mask(mask))
            .with_check_free(UmrFreeCheck::FAIL_IF_IN_USE)
            .with_klm_octowords(octowords);
        let address = if child == key { 0 } else { self.address(0) };
        let entry =
            Klm::new().with_byte_count(Bytes::new(8)).with_mkey(child).with_address(address);
        let wqe = Wqe::new(WqeOpcode::UMR).with(control).with(Mkc::new().with_len(8)).with(entry);
        (1..octowords)
            .fold(wqe, |wqe, _| wqe.with(Klm::new()))
            .edit(|control| control.with_imm(key))
    }
}

/// Rings and doorbells.
impl End {
    /// The address of a block of the send ring.
    pub fn block(&self, index: u16) -> u64 {
        self.memory + self.send_ring + u64::from(index) % ENTRIES * wqe::BLOCK_BYTES as u64
    }

    /// Puts a WQE in the ring, and tells nobody. Gives its control segment.
    pub fn place(&mut self, Wqe { control, segments }: Wqe) -> WqeCtrlSeg {
        let ds = u6::new(1 + segments.len().div_ceil(wqe::SEGMENT_BYTES) as u8);
        let control = control.with_wqe_index(self.producer).with_qpn(self.qpn).with_ds(ds);
        for block in [control.as_bytes(), &segments].concat().chunks(wqe::BLOCK_BYTES) {
            self.write(self.block(self.producer), block);
            self.producer = self.producer.wrapping_add(1);
        }
        control
    }

    fn set_counter(&self, record: u64, word: Field, count: u16) {
        let address = self.memory + record + word.byte_offset() as u64;
        self.write(address, DoorbellCounter::new().with_counter(count).as_bytes());
    }

    /// Writes the send counter of the doorbell record.
    pub fn set_send_record(&self, count: u16) {
        self.set_counter(QP_RECORD, QpDoorbellRecord::SEND, count);
    }

    /// Writes the receive counter of the QP's doorbell record, or of the RMP's.
    pub fn set_receive_record(&self, count: u16) {
        let record = if self.rmp.is_some() { RMP_RECORD } else { QP_RECORD };
        self.set_counter(record, QpDoorbellRecord::RECEIVE, count);
    }

    /// Writes to the doorbell page.
    pub fn write_uar(&self, offset: usize, bytes: &[u8]) {
        self.bar_write(u64::from(self.uar) * PAGE + offset as u64, bytes);
    }

    /// Rings the doorbell for the WQE that starts with `control`.
    pub fn ring(&self, control: WqeCtrlSeg) {
        self.write_uar(UarPage::BLUE_FLAME.byte_offset(), &control.doorbell());
    }

    /// Places a WQE, writes the record and rings.
    pub fn post(&mut self, wqe: Wqe) {
        let control = self.place(wqe);
        self.set_send_record(self.producer);
        self.ring(control);
    }

    /// The address of an RMP's WQE.
    pub fn rmp_wqe(&self, index: u16) -> u64 {
        self.memory + RMP_RING + u64::from(index) % ENTRIES * 32
    }

    /// Posts a receive buffer.
    pub fn receive(&mut self, buffer: WqeDataSeg) {
        let index = self.receives;
        self.receives = index.wrapping_add(1);
        if self.rmp.is_some() {
            let link = WqeSrqNextSeg::new().with_next_wqe_index(self.receives % ENTRIES as u16);
            self.write(self.rmp_wqe(index), &[link.as_bytes(), buffer.as_bytes()].concat());
        } else {
            let slot = u64::from(index) % ENTRIES * WqeDataSeg::BYTES as u64;
            self.write(self.memory + QP_RING + slot, buffer.as_bytes());
        }
        self.set_receive_record(self.receives);
    }

    /// The next entry of a plain CQ, without telling the device that it was taken.
    pub fn peek(&mut self) -> Option<Cqe64> {
        let (lap, slot) = (u64::from(self.polled) / ENTRIES, u64::from(self.polled) % ENTRIES);
        let cqe: Cqe64 = self.read(self.memory + CQ_RING + slot * Cqe64::BYTES as u64);
        let written = cqe.opcode() != CqeOpcode::INVALID && cqe.owner() == (lap % 2 == 1);
        self.polled += u32::from(written);
        written.then_some(cqe)
    }

    /// Runs the fabric until it is idle, and takes every completion.
    pub fn poll(&mut self) -> Vec<Cqe64> {
        self.function.fabric().run_until_idle();
        let cqes = std::iter::from_fn(|| self.peek()).collect();
        let index = CqConsumerIndex::new().with_consumer_index(u24::extract_u32(self.polled, 0));
        self.write(self.memory + CQ_RECORD, index.as_bytes());
        cqes
    }

    /// The counter of each completion, with its syndrome if it is a failure.
    pub fn outcomes(&mut self) -> Vec<(u16, Option<CqeSyndrome>)> {
        let outcome = |cqe: Cqe64| {
            let failed = matches!(cqe.opcode(), CqeOpcode::REQ_ERR | CqeOpcode::RESP_ERR);
            let error: ErrCqe = transmute!(cqe);
            (cqe.wqe_counter(), failed.then(|| error.syndrome()))
        };
        self.poll().into_iter().map(outcome).collect()
    }
}
