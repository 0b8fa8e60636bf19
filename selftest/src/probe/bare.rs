//! Hand-made commands, keys and WQEs, each wrapped so that no experiment can misuse it.
#![allow(unsafe_code)]

use std::sync::atomic::{Ordering, fence};

use anyhow::{Result, ensure};
use mlx5::prm::zerocopy::{FromBytes, IntoBytes, transmute};
use mlx5::prm::*;
use mlx5::raw::{self, AsObject, Object, SendRing, Umem};
use mlx5::{Cq, Device, LocalSlice, Pd, Qp, RemoteSlice, SrqHandle, Transport};

use crate::rig::patiently;

/// In a key's `qpn`: the key is not tied to one QP.
const ANY_QP: u24 = u24::new(0xff_ffff);
/// An indirect key's entries come in whole blocks.
const KLMS_PER_BLOCK: usize = wqe::BLOCK_BYTES / Klm::BYTES;

/// A command that reaches no memory and changes nothing that a handle relies on.
pub(super) trait Harmless: Command {}

impl Harmless for QueryQpIn {}
impl Harmless for Rst2initQpIn {}
impl Harmless for Init2rtrQpIn {}
impl Harmless for Rtr2rtsQpIn {}

pub(super) fn query<T: Transport>(qp: &Qp<T>) -> Result<Qpc> {
    let command = QueryQpIn::new().with_qpn(u24::new(qp.number()));
    // SAFETY: a query changes nothing.
    Ok(*unsafe { raw::query(qp, &command) }?.qpc())
}

pub(super) fn modify<C: Harmless>(object: &impl AsObject, command: &C) -> Result<()> {
    // SAFETY: the command is harmless.
    unsafe { raw::modify(object, command) }?;
    Ok(())
}

/// Takes a QP on which nothing has been posted back to reset, and through these three contexts to
/// ready again.
pub(super) fn restart<T: Transport>(
    qp: &Qp<T>,
    [init, rtr, rts]: [Qpc; 3],
    optional: QpOptParams,
) -> Result<()> {
    let (qpn, now) = (u24::new(qp.number()), query(qp)?);
    ensure!((now.hw_sq_wqebb_counter(), now.hw_rq_counter()) == (0, 0), "the QP has been used");
    // SAFETY: a reset takes the rings back to their start, where they still are.
    unsafe { raw::modify(qp, &Qp2rstIn::new().with_qpn(qpn)) }?;
    modify(qp, &Rst2initQpIn::new().with_qpn(qpn).with_qpc(init))?;
    modify(qp, &Init2rtrQpIn::new().with_qpn(qpn).with_optional(optional).with_qpc(rtr))?;
    modify(qp, &Rtr2rtsQpIn::new().with_qpn(qpn).with_qpc(rts))
}

/// Connects an unused RC QP again to the same peer, with its context as `edit` leaves it.
pub(super) fn reconnect(qp: &Qp<mlx5::Rc>, edit: impl FnOnce(Qpc) -> Qpc) -> Result<()> {
    let old = edit(query(qp)?);
    let path = *old.primary_address_path();
    let port =
        Ads::new().with_vhca_port_num(path.vhca_port_num()).with_pkey_index(path.pkey_index());
    let init = (Qpc::new().with_pm_state(PmState::MIGRATED).with_primary_address_path(port))
        .with_counter_set_id(old.counter_set_id())
        .with_lag_tx_port_affinity(old.lag_tx_port_affinity())
        .with_rre(true)
        .with_rwe(true);
    let rtr = (Qpc::new().with_primary_address_path(path).with_mtu(old.mtu()))
        .with_log_msg_max(old.log_msg_max())
        .with_remote_qpn(old.remote_qpn())
        .with_next_rcv_psn(old.next_rcv_psn())
        .with_log_rra_max(old.log_rra_max())
        .with_min_rnr_nak(old.min_rnr_nak())
        .with_dp_ordering(old.dp_ordering())
        .with_dp_ordering_force(old.dp_ordering_force());
    let rts = (Qpc::new()
        .with_primary_address_path(Ads::new().with_ack_timeout(path.ack_timeout())))
    .with_next_send_psn(old.next_send_psn())
    .with_log_sra_max(old.log_sra_max())
    .with_retry_count(old.retry_count())
    .with_rnr_retry(old.rnr_retry())
    .with_log_ack_req_freq(old.log_ack_req_freq());
    restart(qp, [init, rtr, rts], QpOptParams::new())
}

/// Creates and destroys a QP that only receives, from `srq`. It never leaves the reset state.
pub(super) fn try_receiver(
    pd: &Pd,
    cq: &Cq,
    srq: &SrqHandle,
    model: &Qpc,
    service: ServiceType,
    longest: Option<Strides<u16>>,
) -> Result<()> {
    let (ring, record) = (Umem::new(pd.device(), 4096)?, Umem::new(pd.device(), 64)?);
    let cqn = u24::new(cq.number());
    let context = (Qpc::new().with_st(service).with_pm_state(PmState::MIGRATED).with_no_sq(true))
        .with_pd(u24::new(pd.number()))
        .with_uar_page(model.uar_page())
        .with_ts_format(model.ts_format())
        .with_cqn_snd(cqn)
        .with_cqn_rcv(cqn)
        .with_rq_type(RqType::SRQ)
        .with_srqn_rmpn_xrqn(u24::new(srq.number()))
        .with_dbr_umem_id(record.id());
    let mut command = CreateQpExtIn::new().with_qpc(context).with_wq_umem_id(ring.id());
    if let Some(longest) = longest {
        let extension =
            QpcExt::new().with_receive_send_cqe_granularity(CqeGranularity::PER_MESSAGE);
        command = command
            .with_qpc_ext(true)
            .with_qpc_data_extension(extension.with_max_receive_send_message_size(longest));
    }
    // SAFETY: in the reset state a QP touches nothing, and it keeps its two umems.
    let (mut qp, _) = unsafe { Object::create(pd.device(), &command, &[]) }?;
    qp.keep((ring, record));
    Ok(())
}

/// A context that any card accepts, for a key of `pd`.
fn key_context(pd: &Pd) -> Mkc {
    let relaxed = pd.device().caps().general().mkc_order_write_after_write_ro_only();
    Mkc::new()
        .with_pd(u24::new(pd.number()))
        .with_qpn(ANY_QP)
        .with_lr(true)
        .with_relaxed_ordering_write(relaxed)
}

fn key_of(output: CreateMkeyOut) -> u32 {
    Mkey::new().with_index(output.mkey_index()).key()
}

/// A key over a umem of its own, which peers may write.
pub(super) struct UmemKey {
    pub(super) remote: RemoteSlice,
    start: std::ptr::NonNull<u8>,
    _key: Object,
}

impl UmemKey {
    /// `address` gives the key's start from the memory's own.
    pub(super) fn new(pd: &Pd, len: usize, address: impl FnOnce(u64) -> u64) -> Result<Self> {
        let umem = Umem::new(pd.device(), len)?;
        let start = umem.as_ptr();
        let address = address(start.addr().get() as u64);
        let context = key_context(pd).with_access_mode(AccessMode::MTT).with_lw(true).with_rw(true);
        let command = CreateMkeyIn::new()
            .with_memory_key_mkey_entry(context.with_start_addr(address).with_len(len as u64))
            .with_mkey_umem_id(umem.id());
        // SAFETY: the key reaches only the umem, which it keeps, and to which no reference is made.
        let (mut key, output) = unsafe { Object::create(pd.device(), &command, &[]) }?;
        key.keep(umem);
        Ok(Self { remote: RemoteSlice::new(address, len as u64, key_of(output)), start, _key: key })
    }

    /// A copy of the memory, as words.
    pub(super) fn words(&self) -> impl Iterator<Item = u64> {
        // SAFETY: the umem is page-aligned, this long, and kept by the key.
        (0..self.remote.len() as usize / size_of::<u64>())
            .map(|at| unsafe { self.start.cast::<u64>().add(at).read_volatile() })
    }
}

/// An indirect key that is free, so that it leads to no memory.
pub(super) struct BlankKey {
    value: u32,
    _key: Object,
}

impl BlankKey {
    pub(super) fn new(pd: &Pd, edit: impl FnOnce(Mkc) -> Mkc) -> Result<Self> {
        let context = (edit(key_context(pd)).with_access_mode(AccessMode::KLM))
            .with_free(true)
            .with_umr_en(true)
            .with_translations_octword_size(KLMS_PER_BLOCK as u32);
        let command = CreateMkeyIn::new().with_memory_key_mkey_entry(context);
        // SAFETY: an indirect key reaches memory only through other keys, with their rights.
        let (key, output) = unsafe { Object::create(pd.device(), &command, &[]) }?;
        Ok(Self { value: key_of(output), _key: key })
    }
}

/// The send queue of a fresh QP, written by hand. Each WQE is signalled, and waited for in the
/// CQ's ring, which must be the QP's alone and is never polled.
pub(super) struct Bench<'a> {
    ring: SendRing,
    cq: &'a Cq,
    posted: usize,
}

impl<'a> Bench<'a> {
    pub(super) fn new(qp: &'a mut Qp<mlx5::Rc>, cq: &'a Cq) -> Self {
        // SAFETY: the QP, which keeps the memory, is borrowed for as long, so nothing else posts.
        Self { ring: unsafe { SendRing::new(qp.memory()) }, cq, posted: 0 }
    }

    /// The ring has room for `rest`, as it is empty, if the QP was made with room for such a WQE.
    fn post(&mut self, control: WqeCtrlSeg, rest: &[u8]) -> Result<()> {
        let (segments, _) = rest.as_chunks();
        let fits =
            rest.len() + WqeCtrlSeg::BYTES <= self.ring.memory().blocks as usize * wqe::BLOCK_BYTES;
        ensure!(fits && entries(self.cq).len() == self.posted, "the send queue has no room");
        // SAFETY: every earlier WQE has completed. This one names memory only by safe slices.
        unsafe { self.ring.push_segments(control.with_ce(CompletionMode::ALWAYS), segments) };
        self.ring.ring();
        self.posted += 1;
        Ok(())
    }

    fn run(&mut self, control: WqeCtrlSeg, rest: &[u8]) -> Result<()> {
        self.post(control, rest)?;
        succeeded(&awaited(self.cq, self.posted)?[self.posted - 1])
    }

    pub(super) fn nop(&mut self) -> Result<()> {
        self.run(WqeCtrlSeg::new().with_opcode(WqeOpcode::NOP), &[])
    }

    /// As `nop`, without waiting.
    pub(super) fn post_nop(&mut self) -> Result<()> {
        self.post(WqeCtrlSeg::new().with_opcode(WqeOpcode::NOP), &[])
    }

    /// Makes `key` stand for `memory`, with a mask that does or does not name the atomic right.
    pub(super) fn bind(
        &mut self,
        key: &BlankKey,
        memory: LocalSlice,
        names_atomic: bool,
    ) -> Result<()> {
        let mask = UmrMkeyMask::new().with_free(true).with_len(true).with_start_addr(true);
        let header = (WqeUmrCtrlSeg::new().with_inline(true).with_translation_offset_en(true))
            .with_mkey_mask(mask.with_rr(true).with_a(names_atomic))
            .with_klm_octowords(KLMS_PER_BLOCK as u16);
        let mut entries = [Klm::new(); KLMS_PER_BLOCK];
        entries[0] = (Klm::new().with_mkey(memory.key()).with_address(memory.address()))
            .with_byte_count(Bytes::new(memory.len().try_into()?));
        let context = Mkc::new().with_len(memory.len());
        let control = WqeCtrlSeg::new().with_opcode(WqeOpcode::UMR).with_imm(key.value);
        self.run(control, &[header.as_bytes(), context.as_bytes(), entries.as_bytes()].concat())
    }
}

/// What the device has written on its first lap of a CQ of plain 64-byte entries, including what
/// polling would keep to itself.
pub(super) fn entries(cq: &Cq) -> Vec<Cqe64> {
    let memory = cq.memory();
    assert_eq!(memory.entry_bytes, Cqe64::BYTES);
    // SAFETY: the entry lies in the ring, which the CQ keeps, and any bytes are a `Cqe64`.
    let read = |at: u32| unsafe { memory.ring.cast::<Cqe64>().add(at as usize).read_volatile() };
    let count =
        (0..memory.entries).take_while(|&at| read(at).opcode() != CqeOpcode::INVALID).count();
    // An entry's other bytes are valid only when read after its last.
    fence(Ordering::SeqCst);
    (0..count as u32).map(read).collect()
}

/// The CQ's [`entries`], once there are at least so many.
pub(super) fn awaited(cq: &Cq, count: usize) -> Result<Vec<Cqe64>> {
    patiently("a completion", || Ok(Some(entries(cq)).filter(|all| all.len() >= count)))
}

pub(super) fn as_error(cqe: &Cqe64) -> Option<ErrCqe> {
    matches!(cqe.opcode(), CqeOpcode::REQ_ERR | CqeOpcode::RESP_ERR).then(|| transmute!(*cqe))
}

/// An error's three codes.
pub(super) fn codes(error: &ErrCqe) -> String {
    let (vendor, hardware) = (error.vendor_err_synd(), error.hw_err_synd());
    format!("{}, vendor syndrome {vendor:#x}, hardware syndrome {hardware:#x}", error.syndrome())
}

pub(super) fn succeeded(cqe: &Cqe64) -> Result<()> {
    as_error(cqe).map_or(Ok(()), |error| Err(anyhow::anyhow!(codes(&error))))
}

/// The port's register PAOS.
pub(super) fn port_status(device: &Device) -> Result<PaosReg> {
    let command = AccessRegisterIn::new()
        .with_op_mod(AccessRegisterOp::READ)
        .with_register_id(RegisterId::PAOS);
    let input = [command.as_bytes(), PaosReg::new().with_local_port(1).as_bytes()].concat();
    let mut output = [0; AccessRegisterOut::BYTES + PaosReg::BYTES];
    // SAFETY: reading a register changes nothing.
    unsafe { raw::execute_bytes(device, &input, &mut output) }?;
    Ok(PaosReg::read_from_suffix(&output).expect("the output has room for it").1)
}

/// One of the ways in which a driver that has the function to itself claims the port's MAC.
#[derive(Clone, Copy)]
pub(super) enum Claim {
    UnicastList,
    /// The first in the table, which is the driver's.
    L2Entry,
}

impl Claim {
    pub(super) fn set(self, device: &Device, mac: Option<[u8; 6]>) -> Result<()> {
        let address = mac.map(|mac| MacAddressLayout::new().with_mac_addr(mac));
        let input = match (self, address) {
            (Self::UnicastList, _) => {
                let mut command = ModifyNicVportContextIn::new();
                command.field_select_mut().set_addresses_list(true);
                command.nic_vport_context_mut().set_allowed_list_size(address.is_some().into());
                [command.as_bytes(), address.as_slice().as_bytes()].concat()
            }
            (Self::L2Entry, Some(address)) => {
                SetL2TableEntryIn::new().with_mac_address(address).as_bytes().into()
            }
            (Self::L2Entry, None) => DeleteL2TableEntryIn::new().as_bytes().into(),
        };
        // SAFETY: these decide only which frames reach the function.
        Ok(unsafe { raw::execute_bytes(device, &input, CommandOut::new().as_mut_bytes()) }?)
    }
}
