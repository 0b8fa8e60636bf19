//! Send WQEs, whose segments depend on a QP type that most logs do not give.

use mlx5_prm::wqe::{Address, Data, Error, Operation, SEGMENT_BYTES, SendWqe, Transport};
use mlx5_prm::{Enum, WqeAv, WqeCtrlSeg, WqeOpcode, u6};

use crate::fields::{Fields, Notes};

/// The names that `mlx5 decode --qp-type` takes, and that notes use for the other ways to read a WQE.
pub const QP_TYPES: &[(&str, Transport)] = &[
    ("rc", Transport::Rc),
    ("uc", Transport::Rc),
    ("ud", Transport::Ud),
    ("dc", Transport::Dc),
    ("xrc", Transport::Xrc),
    ("eth", Transport::Ethernet),
];

/// The kind of queue that a WQE was on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Queue {
    Plain(Transport),
    /// `mlx5i_tx_wqe`: an address vector and a segment of padding, then as on Ethernet.
    Ipoib,
}

#[derive(Debug)]
pub(crate) struct Wqe {
    pub(crate) summary: String,
    pub(crate) fields: Fields,
}

/// The control segment that `bytes` start with.
pub(crate) fn control(bytes: &[u8]) -> Option<WqeCtrlSeg> {
    bytes.first_chunk().copied().map(WqeCtrlSeg::from_array)
}

/// Whether bytes with no header look like the start of a WQE.
pub(crate) fn starts_wqe(bytes: &[u8]) -> bool {
    control(bytes).is_some_and(|control| {
        control.opcode() != WqeOpcode::NOP
            && control.opcode().variant().is_some()
            && control.qpn().value() != 0
            && control.wqe_bytes() > WqeCtrlSeg::BYTES
            && (control.signature(), control.dci_stream_channel_id()) == (0, 0)
            && control.fm().variant().is_some()
    })
}

impl Wqe {
    /// Reads as much as `bytes` hold. `None` if that is less than a control segment.
    pub(crate) fn parse(bytes: &[u8], queue: Option<Queue>, notes: &mut Notes) -> Option<Self> {
        let control = control(bytes)?;
        let mut this = Self {
            summary: control.to_string(),
            fields: vec![
                ("opcode", control.opcode().to_u64()),
                ("opmod", control.opmod().into()),
                ("wqe_index", control.wqe_index().into()),
                ("qpn", control.qpn().value().into()),
                ("ds", control.ds().value().into()),
                ("fm_ce_se", control.fm_ce_se().into()),
                ("imm", control.imm().into()),
            ],
        };
        if control.wqe_bytes() == 0 {
            notes.push("`ds` is 0, so the WQE was not filled in yet, or is malformed".into());
            return Some(this);
        }
        if bytes.len() < control.wqe_bytes() {
            let (has, needs) = (bytes.len(), control.wqe_bytes());
            notes.push(format!("only {has} of the WQE's {needs} bytes are there").into());
        }
        let (bytes, transport) = readable(bytes, control, queue);
        let wqe = match transport {
            Some(transport) => SendWqe::parse(&bytes, transport).map(Some),
            None => guess(&bytes, &mut this.fields, notes),
        };
        match wqe {
            Ok(Some(wqe)) => this.add(&wqe),
            Ok(None) => {}
            Err(error) => notes.push(format!("the segments were not read: {error}").into()),
        }
        Some(this)
    }

    fn add(&mut self, wqe: &SendWqe<'_>) {
        self.summary += &segments(wqe);
        match wqe.address() {
            Some(Address::Long(av)) => self.fields.push(("dqp_dct", av.dqp_dct().value().into())),
            Some(Address::Short(av)) => self.fields.push(("dqp_dct", av.dqp_dct().value().into())),
            _ => {}
        }
        match wqe.operation() {
            Operation::Write { remote, .. }
            | Operation::Read { remote }
            | Operation::Atomic { remote, .. } => {
                self.fields.extend([("raddr", remote.raddr()), ("rkey", remote.rkey().into())]);
            }
            Operation::Umr { control, translations, .. } => {
                self.fields.push(("klm_octowords", control.klm_octowords().into()));
                let rounds = translations.strided().map(|(header, _)| header.repeat_count());
                self.fields.extend(rounds.map(|rounds| ("repeat_count", rounds.into())));
            }
            Operation::Copy { source, destination, .. } => self.fields.extend([
                ("byte_count", source.byte_count().get().into()),
                ("lkey", source.lkey().into()),
                ("addr", source.addr()),
                ("dest_lkey", destination.lkey().into()),
                ("dest_addr", destination.addr()),
            ]),
            _ => {}
        }
        self.fields.extend(first_buffer(wqe).into_iter().flatten());
    }
}

fn first_buffer(wqe: &SendWqe<'_>) -> Option<[(&'static str, u64); 3]> {
    wqe.data().find_map(|piece| match piece {
        Data::Pointer(segment) => Some([
            ("byte_count", segment.byte_count().get().into()),
            ("lkey", segment.lkey().into()),
            ("addr", segment.addr()),
        ]),
        Data::Inline(_) => None,
    })
}

/// A copy that the parser takes, and its transport: `ds` covers only what is there, and the opcodes
/// of `mlx5e` that have the segments of a send become one.
fn readable(
    bytes: &[u8],
    control: WqeCtrlSeg,
    queue: Option<Queue>,
) -> (Vec<u8>, Option<Transport>) {
    let mut copy = bytes[..bytes.len().min(control.wqe_bytes())].to_vec();
    let (opcode, transport) = match (control.opcode(), queue) {
        (WqeOpcode::ENHANCED_MPSW, _) => (WqeOpcode::SEND, Some(Transport::Ethernet)),
        (WqeOpcode::DUMP, _) => (WqeOpcode::SEND, Some(Transport::Rc)),
        (opcode @ (WqeOpcode::NOP | WqeOpcode::UMR), _) => (opcode, Some(Transport::Rc)),
        (opcode, Some(Queue::Plain(transport))) => (opcode, Some(transport)),
        (opcode, Some(Queue::Ipoib)) => {
            let ethernet = WqeCtrlSeg::BYTES + WqeAv::BYTES + SEGMENT_BYTES;
            copy.drain(WqeCtrlSeg::BYTES..ethernet.min(copy.len()));
            (opcode, Some(Transport::Ethernet))
        }
        (opcode, None) => (opcode, None),
    };
    let ds = u6::new((copy.len() / SEGMENT_BYTES) as u8);
    copy[..WqeCtrlSeg::BYTES].copy_from_slice(&control.with_opcode(opcode).with_ds(ds).to_array());
    (copy, transport)
}

/// The reading for a connected QP, unless that is absurd and others are not. Then `fields` gets
/// only what those agree on.
fn guess<'a>(
    bytes: &'a [u8],
    fields: &mut Fields,
    notes: &mut Notes,
) -> Result<Option<SendWqe<'a>>, Error> {
    let others: Vec<_> = QP_TYPES
        .iter()
        .filter(|(_, transport)| *transport != Transport::Rc)
        .filter_map(|&(name, transport)| {
            let wqe = SendWqe::parse(bytes, transport).ok()?;
            let only_sends = matches!(transport, Transport::Ud | Transport::Ethernet);
            (!only_sends || matches!(wqe.operation(), Operation::Send { .. }))
                .then_some((name, wqe))
        })
        .collect();
    let likely = || others.iter().filter(|(_, wqe)| wqe.data().count() > 0 && is_sensible(wqe));
    let connected = SendWqe::parse(bytes, Transport::Rc);
    if connected.as_ref().is_ok_and(is_sensible) || likely().count() == 0 {
        if !others.is_empty() {
            let names: Vec<_> = others.iter().map(|(name, _)| *name).collect();
            let note = "the QP type is not given, so the segments are read as rc; --qp-type";
            notes.push(format!("{note} {} would read them differently", names.join(", ")).into());
        }
        return connected.map(Some);
    }
    notes.push("the segments depend on the QP type, which is not given; pass --qp-type".into());
    notes.extend(likely().map(|(name, wqe)| format!("as {name}{}", segments(wqe)).into()));
    let mut buffers = likely().map(|(_, wqe)| first_buffer(wqe));
    let first = buffers.next().flatten();
    fields.extend(first.filter(|_| buffers.all(|other| other == first)).into_iter().flatten());
    Ok(None)
}

/// Drivers leave empty pieces out, so one suggests that another kind of segment was misread.
fn is_sensible(wqe: &SendWqe<'_>) -> bool {
    wqe.data().all(|piece| match piece {
        Data::Pointer(segment) => segment.byte_count().get() != 0,
        Data::Inline(bytes) => !bytes.is_empty(),
    })
}

/// The library's description, without that of the control segment.
fn segments(wqe: &SendWqe<'_>) -> String {
    wqe.to_string().split_off(wqe.control().to_string().len())
}
