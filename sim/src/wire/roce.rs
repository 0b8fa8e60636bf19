//! RoCE v2 framing: the InfiniBand transport headers inside UDP.
//!
//! RC, UC, UD and XRC follow the standard. DC and masked atomics, whose real formats are not
//! published, use manufacturer-specific opcodes with headers of the model's own. So does a datagram
//! whose IP address is not that of its group. All are declared in `layouts/transport.prm`.

use std::net::{Ipv6Addr, SocketAddrV4};

use mlx5_prm::{u2, u5, u24};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::headers::{
    Aeth, AethKind, AtomicAckEth, AtomicEth, Bth, BthOperation as Op, BthService, Deth, Immdt,
    NakCode, Reth, VendorCompareSwapEth, VendorDceth, VendorFetchAddEth, VendorGroupEth,
    VendorXrcEth, Xrceth,
};
use super::ip::{self, Envelope, GRH_LEN};
use super::packet::{
    Address, Atomic, Body, DEFAULT_PKEY, Disorder, Extra, Global, Packet, Part, Route, Service,
    Session, Verdict, is_group,
};
use crate::memory::keys::Buffer;

const MAX_PAYLOAD: usize = 4096;
/// Payloads are padded to a multiple of this.
const DWORD: usize = size_of::<u32>();
/// An acknowledgement that gives no credit count.
const ACK: Aeth = Aeth::new().with_kind(AethKind::ACK).with_value(u5::new(0x1f));

type Icrc = [u8; DWORD];

/// The kinds of message that may span packets.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Message {
    Send,
    Write,
    Reply,
}

/// What an opcode says of the word that ends a message's headers.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Word {
    None,
    Immediate,
    Invalidate,
}

const FIRST: Part = Part { first: true, last: false };
const MIDDLE: Part = Part { first: false, last: false };
const LAST: Part = Part { first: false, last: true };

const MESSAGES: [(Op, (Message, Part, Word)); 18] = [
    (Op::SEND_FIRST, (Message::Send, FIRST, Word::None)),
    (Op::SEND_MIDDLE, (Message::Send, MIDDLE, Word::None)),
    (Op::SEND_LAST, (Message::Send, LAST, Word::None)),
    (Op::SEND_LAST_IMMEDIATE, (Message::Send, LAST, Word::Immediate)),
    (Op::SEND_LAST_INVALIDATE, (Message::Send, LAST, Word::Invalidate)),
    (Op::SEND_ONLY, (Message::Send, Part::ONLY, Word::None)),
    (Op::SEND_ONLY_IMMEDIATE, (Message::Send, Part::ONLY, Word::Immediate)),
    (Op::SEND_ONLY_INVALIDATE, (Message::Send, Part::ONLY, Word::Invalidate)),
    (Op::WRITE_FIRST, (Message::Write, FIRST, Word::None)),
    (Op::WRITE_MIDDLE, (Message::Write, MIDDLE, Word::None)),
    (Op::WRITE_LAST, (Message::Write, LAST, Word::None)),
    (Op::WRITE_LAST_IMMEDIATE, (Message::Write, LAST, Word::Immediate)),
    (Op::WRITE_ONLY, (Message::Write, Part::ONLY, Word::None)),
    (Op::WRITE_ONLY_IMMEDIATE, (Message::Write, Part::ONLY, Word::Immediate)),
    (Op::READ_RESPONSE_FIRST, (Message::Reply, FIRST, Word::None)),
    (Op::READ_RESPONSE_MIDDLE, (Message::Reply, MIDDLE, Word::None)),
    (Op::READ_RESPONSE_LAST, (Message::Reply, LAST, Word::None)),
    (Op::READ_RESPONSE_ONLY, (Message::Reply, Part::ONLY, Word::None)),
];

const NAKS: [(NakCode, Verdict); 4] = [
    (NakCode::OUT_OF_SEQUENCE, Verdict::OutOfSequence),
    (NakCode::INVALID_REQUEST, Verdict::InvalidRequest),
    (NakCode::ACCESS_ERROR, Verdict::AccessError),
    (NakCode::OPERATION_ERROR, Verdict::OperationError),
];

fn code<C: Copy, M: PartialEq>(table: &[(C, M)], meaning: M) -> C {
    table.iter().find(|row| row.1 == meaning).expect("the table has every form").0
}

fn meaning<C: PartialEq, M: Copy>(table: &[(C, M)], code: C) -> Option<M> {
    table.iter().find(|row| row.0 == code).map(|row| row.1)
}

struct Writer(Vec<u8>);

impl Writer {
    fn put(&mut self, header: impl IntoBytes + Immutable) -> &mut Self {
        self.0.extend_from_slice(header.as_bytes());
        self
    }

    fn range(&mut self, Buffer { address, key, len }: Buffer) -> &mut Self {
        self.put(Reth::new().with_address(address).with_key(key).with_length(len))
    }

    fn message(&mut self, message: Message, part: Part, extra: Extra) -> Op {
        let (word, value) = match extra {
            Extra::None => return code(&MESSAGES, (message, part, Word::None)),
            Extra::Immediate(value) => (Word::Immediate, value),
            Extra::Invalidate(key) => (Word::Invalidate, key),
        };
        self.put(Immdt::new().with_value(value));
        code(&MESSAGES, (message, part, word))
    }

    fn atomic(&mut self, remote: Buffer, operation: Atomic) -> Op {
        let standard = AtomicEth::new().with_address(remote.address).with_key(remote.key);
        match operation {
            Atomic::CompareSwap { swap, compare } => {
                self.put(standard.with_swap_add(swap).with_compare(compare));
                Op::COMPARE_SWAP
            }
            Atomic::FetchAdd { add } => {
                self.put(standard.with_swap_add(add));
                Op::FETCH_ADD
            }
            Atomic::MaskedCompareSwap { swap, compare, swap_mask, compare_mask } => {
                let values = VendorCompareSwapEth::new().with_swap(swap).with_compare(compare);
                self.range(remote)
                    .put(values.with_swap_mask(swap_mask).with_compare_mask(compare_mask));
                Op::VENDOR_COMPARE_SWAP
            }
            Atomic::MaskedFetchAdd { add, boundary } => {
                self.range(remote)
                    .put(VendorFetchAddEth::new().with_add(add).with_boundary(boundary));
                Op::VENDOR_FETCH_ADD
            }
        }
    }

    /// Appends a body's extended headers, and returns its operation.
    fn body(&mut self, body: Body) -> Op {
        match body {
            Body::Send { part, extra } => self.message(Message::Send, part, extra),
            Body::Write { part, remote, extra } => {
                if part.first {
                    self.range(remote);
                }
                self.message(Message::Write, part, extra)
            }
            Body::Read(remote) => {
                self.range(remote);
                Op::READ
            }
            Body::Atomic { remote, operation } => self.atomic(remote, operation),
            Body::Disconnect => Op::VENDOR_DISCONNECT,
            Body::ReadResponse(part) => {
                if part != MIDDLE {
                    self.put(ACK);
                }
                self.message(Message::Reply, part, Extra::None)
            }
            Body::AtomicResponse(value) => {
                self.put(ACK).put(AtomicAckEth::new().with_original(value));
                Op::ATOMIC_RESPONSE
            }
            Body::Acknowledge(verdict) => {
                self.put(match verdict {
                    Verdict::Ack => ACK,
                    Verdict::NotReady { timer } => {
                        Aeth::new().with_kind(AethKind::NOT_READY).with_value(u5::new(timer))
                    }
                    nak => Aeth::new().with_kind(AethKind::NAK).with_nak(code(&NAKS, nak)),
                });
                Op::ACKNOWLEDGE
            }
        }
    }
}

/// The UDP payload that carries a packet between two sockets.
pub(crate) fn encode(packet: &Packet, from: SocketAddrV4, to: SocketAddrV4) -> Vec<u8> {
    const LONGEST_HEADERS: usize =
        Bth::BYTES + VendorDceth::BYTES + Reth::BYTES + VendorCompareSwapEth::BYTES;
    let mut out = Writer(Vec::with_capacity(LONGEST_HEADERS + packet.payload.len() + 2 * DWORD));
    out.put(Bth::new());
    let source_qp = u24::new(packet.source_qp);
    let masked = matches!(packet.body, Body::Atomic { operation, .. } if operation.is_masked());
    let mut headers = Writer(Vec::new());
    let operation = headers.body(packet.body);
    let (service, operation) = match packet.service {
        Service::Connected if masked => (BthService::VENDOR_RC, operation),
        Service::Connected => (BthService::RC, operation),
        Service::Unacknowledged => (BthService::UC, operation),
        Service::Extended { srq } if masked => {
            out.put(VendorXrcEth::new().with_operation(operation).with_srq(srq));
            (BthService::VENDOR_RC, Op::VENDOR_XRC)
        }
        Service::Extended { srq } => {
            if !packet.body.is_response() {
                out.put(Xrceth::new().with_srq(srq));
            }
            (BthService::XRC, operation)
        }
        Service::Datagram { qkey } => {
            let mut opcode = (BthService::UD, operation);
            if let Some(group) = packet.route.group().filter(|&gid| gid != to.ip().to_ipv6_mapped())
            {
                out.put(VendorGroupEth::new().with_operation(operation).with_group(group.octets()));
                opcode = (BthService::VENDOR_RC, Op::VENDOR_GROUP);
            }
            out.put(Deth::new().with_qkey(qkey).with_source_qp(source_qp));
            opcode
        }
        Service::Dynamic(Session { access_key, number, first_psn }) => {
            let header = VendorDceth::new().with_access_key(access_key).with_session(number);
            out.put(header.with_first_psn(first_psn.into()).with_source_qp(source_qp));
            (BthService::VENDOR_DC, operation)
        }
    };
    out.0.extend(headers.0);
    let acknowledged =
        !matches!(packet.service, Service::Datagram { .. } | Service::Unacknowledged);
    let pad = packet.payload.len().next_multiple_of(DWORD) - packet.payload.len();
    let bth = Bth::new()
        .with_service(service)
        .with_operation(operation)
        .with_solicited(packet.solicited)
        .with_migrated(true)
        .with_pad(u2::new(pad as u8))
        .with_pkey(DEFAULT_PKEY)
        .with_destination_qp(u24::new(packet.destination_qp))
        .with_ack_request(acknowledged && !packet.body.is_response())
        .with_psn(packet.psn.into());
    let Writer(mut out) = out;
    out.extend_from_slice(&packet.payload);
    out.resize(out.len() + pad, 0);
    let (first, rest) = out.split_at_mut(Bth::BYTES);
    first.copy_from_slice(bth.as_bytes());
    let crc = icrc(bth, rest, from, to);
    out.extend(crc);
    out
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn take<T: FromBytes>(&mut self) -> Option<T> {
        let header;
        (header, self.0) = T::read_from_prefix(self.0).ok()?;
        Some(header)
    }

    /// The service and the sender of a datagram.
    fn datagram(&mut self) -> Option<(Service, u32)> {
        let header: Deth = self.take()?;
        Some((Service::Datagram { qkey: header.qkey() }, header.source_qp().value()))
    }

    fn range(&mut self) -> Option<Buffer> {
        let header: Reth = self.take()?;
        Some(Buffer { address: header.address(), key: header.key(), len: header.length() })
    }

    fn message(&mut self, (message, part, word): (Message, Part, Word)) -> Option<Body> {
        let remote =
            if message == Message::Write && part.first { self.range()? } else { Buffer::default() };
        let extra = match word {
            Word::None => Extra::None,
            Word::Immediate => Extra::Immediate(self.take::<Immdt>()?.value()),
            Word::Invalidate => Extra::Invalidate(self.take::<Immdt>()?.value()),
        };
        match message {
            Message::Send => Some(Body::Send { part, extra }),
            Message::Write => Some(Body::Write { part, remote, extra }),
            Message::Reply if part == MIDDLE => Some(Body::ReadResponse(part)),
            Message::Reply => self.take::<Aeth>().map(|_| Body::ReadResponse(part)),
        }
    }

    fn body(&mut self, operation: Op) -> Option<Body> {
        Some(match operation {
            Op::READ => Body::Read(self.range()?),
            Op::ACKNOWLEDGE => {
                let header: Aeth = self.take()?;
                Body::Acknowledge(match header.kind() {
                    AethKind::ACK => Verdict::Ack,
                    AethKind::NOT_READY => Verdict::NotReady { timer: header.value().value() },
                    AethKind::NAK => meaning(&NAKS, header.nak())?,
                    _ => return None,
                })
            }
            Op::ATOMIC_RESPONSE => {
                self.take::<Aeth>()?;
                Body::AtomicResponse(self.take::<AtomicAckEth>()?.original())
            }
            Op::COMPARE_SWAP | Op::FETCH_ADD => {
                let header: AtomicEth = self.take()?;
                let remote = Buffer {
                    address: header.address(),
                    key: header.key(),
                    len: size_of::<u64>() as u32,
                };
                let operation = match operation {
                    Op::FETCH_ADD => Atomic::FetchAdd { add: header.swap_add() },
                    _ => Atomic::CompareSwap { swap: header.swap_add(), compare: header.compare() },
                };
                Body::Atomic { remote, operation }
            }
            Op::VENDOR_COMPARE_SWAP => {
                let (remote, header): (_, VendorCompareSwapEth) = (self.range()?, self.take()?);
                let operation = Atomic::MaskedCompareSwap {
                    swap: header.swap(),
                    compare: header.compare(),
                    swap_mask: header.swap_mask(),
                    compare_mask: header.compare_mask(),
                };
                Body::Atomic { remote, operation }
            }
            Op::VENDOR_FETCH_ADD => {
                let (remote, header): (_, VendorFetchAddEth) = (self.range()?, self.take()?);
                let operation =
                    Atomic::MaskedFetchAdd { add: header.add(), boundary: header.boundary() };
                Body::Atomic { remote, operation }
            }
            Op::VENDOR_DISCONNECT => Body::Disconnect,
            _ => self.message(meaning(&MESSAGES, operation)?)?,
        })
    }
}

/// The packet in a UDP payload, unless it is malformed or fails its invariant CRC.
pub(crate) fn decode(datagram: &[u8], from: SocketAddrV4, to: SocketAddrV4) -> Option<Packet> {
    let (covered, crc): (_, &Icrc) = datagram.split_last_chunk()?;
    let mut reader = Reader(covered);
    let bth: Bth = reader.take()?;
    if bth.version().value() != 0
        || bth.pkey() != DEFAULT_PKEY
        || *crc != icrc(bth, reader.0, from, to)
    {
        return None;
    }
    let (mut operation, mut group) = (bth.operation(), None);
    let (service, source_qp) = match bth.service() {
        BthService::VENDOR_RC if operation == Op::VENDOR_XRC => {
            let header: VendorXrcEth = reader.take()?;
            operation = header.operation();
            (Service::Extended { srq: header.srq() }, 0)
        }
        BthService::VENDOR_RC if operation == Op::VENDOR_GROUP => {
            let header: VendorGroupEth = reader.take()?;
            operation = header.operation();
            group = Some(Some(Ipv6Addr::from(header.group())).filter(|&gid| is_group(gid))?);
            reader.datagram()?
        }
        BthService::RC | BthService::VENDOR_RC => (Service::Connected, 0),
        BthService::UC => (Service::Unacknowledged, 0),
        BthService::XRC => {
            let responses = Op::READ_RESPONSE_FIRST.raw()..=Op::ATOMIC_RESPONSE.raw();
            let header =
                if responses.contains(&operation.raw()) { Xrceth::new() } else { reader.take()? };
            (Service::Extended { srq: header.srq() }, 0)
        }
        BthService::UD => reader.datagram()?,
        BthService::VENDOR_DC => {
            let header: VendorDceth = reader.take()?;
            let (access_key, number) = (header.access_key(), header.session());
            let session = Session { access_key, number, first_psn: header.first_psn().into() };
            (Service::Dynamic(session), header.source_qp().value())
        }
        _ => return None,
    };
    let body = reader.body(operation)?;
    let payload = &reader.0[..reader.0.len().checked_sub(bth.pad().value().into())?];
    let well_formed = match (service, body) {
        (Service::Datagram { .. }, Body::Send { part, extra }) => {
            part == Part::ONLY && !matches!(extra, Extra::Invalidate(_))
        }
        (Service::Unacknowledged, Body::Send { extra, .. } | Body::Write { extra, .. }) => {
            !matches!(extra, Extra::Invalidate(_))
        }
        (Service::Datagram { .. } | Service::Unacknowledged, _)
        | (Service::Connected | Service::Extended { .. }, Body::Disconnect) => false,
        (_, Body::Send { .. } | Body::Write { .. } | Body::ReadResponse(_)) => true,
        _ => payload.is_empty(),
    };
    let (from, to) = (Address(*from.ip()), Address(*to.ip()));
    let global = group.map(|destination| Global {
        source: from.gid(),
        destination,
        traffic_class: 0,
        hop_limit: ip::HOP_LIMIT,
        flow_label: 0,
        over_udp: false,
    });
    (well_formed && payload.len() <= MAX_PAYLOAD).then(|| Packet {
        route: Route { global, ..Route::local(from, to) },
        service,
        source_qp,
        destination_qp: bth.destination_qp().value(),
        psn: bth.psn().into(),
        solicited: bth.solicited(),
        disorder: Disorder::None,
        body,
        payload: payload.to_vec(),
    })
}

/// The invariant CRC of a packet, given what follows its base header. A UDP socket hides the IP
/// identification, which is taken to be zero.
fn icrc(bth: Bth, rest: &[u8], from: SocketAddrV4, to: SocketAddrV4) -> Icrc {
    /// Stands for InfiniBand's local route header, which RoCE lacks.
    const ABSENT: u64 = u64::MAX;
    let mut crc = crc32fast::Hasher::new();
    crc.update(ABSENT.as_bytes());
    Envelope::new(from, to, Bth::BYTES + rest.len() + size_of::<Icrc>()).hash(&mut crc);
    crc.update(bth.with_congestion(u8::MAX).as_bytes());
    crc.update(rest);
    crc.finalize().to_le_bytes()
}

/// The global header that precedes a datagram of `payload` bytes in its receive buffer.
pub(crate) fn grh(global: &Global, payload: usize, immediate: bool) -> [u8; GRH_LEN] {
    let headers = Bth::BYTES + Deth::BYTES + if immediate { Immdt::BYTES } else { 0 };
    ip::grh(global, headers + payload.next_multiple_of(DWORD) + size_of::<Icrc>())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::packet::Psn;

    #[test]
    fn every_body_survives_framing_and_no_damaged_datagram_does() {
        let (a, b) = (Address::loopback(1), Address::loopback(2));
        let (from, to) = ip::sockets(&Route::local(a, b)).into();
        let remote = Buffer { address: 0x1122_3344_5566_7788, key: 0x1234, len: 8 };
        let mut bodies = vec![Body::Read(remote), Body::AtomicResponse(7)];
        bodies.extend(MESSAGES.map(|(_, (message, part, word))| {
            let extra = match word {
                Word::None => Extra::None,
                Word::Immediate => Extra::Immediate(9),
                Word::Invalidate => Extra::Invalidate(3),
            };
            let remote = if part.first { remote } else { Buffer::default() };
            match message {
                Message::Send => Body::Send { part, extra },
                Message::Write => Body::Write { part, remote, extra },
                Message::Reply => Body::ReadResponse(part),
            }
        }));
        let verdicts =
            NAKS.iter().map(|nak| nak.1).chain([Verdict::Ack, Verdict::NotReady { timer: 31 }]);
        bodies.extend(verdicts.map(Body::Acknowledge));
        let atomics = [
            Atomic::CompareSwap { swap: 1, compare: 2 },
            Atomic::FetchAdd { add: 3 },
            Atomic::MaskedCompareSwap { swap: 1, compare: 2, swap_mask: 3, compare_mask: 4 },
            Atomic::MaskedFetchAdd { add: 5, boundary: 6 },
        ];
        bodies.extend(atomics.map(|operation| Body::Atomic { remote, operation }));
        let session = Session { access_key: 1, number: 2, first_psn: Psn::new(3) };
        for body in bodies {
            let srq = u24::new(if body.is_response() { 0 } else { 0x12_3456 });
            let mut services = vec![
                (Service::Connected, 0),
                (Service::Extended { srq }, 0),
                (Service::Dynamic(session), 5),
            ];
            if let Body::Send { extra, .. } | Body::Write { extra, .. } = body
                && !matches!(extra, Extra::Invalidate(_))
            {
                services.push((Service::Unacknowledged, 0));
            }
            for (service, source_qp) in services {
                let carries =
                    matches!(body, Body::Send { .. } | Body::Write { .. } | Body::ReadResponse(_));
                let packet = Packet {
                    route: Route::local(a, b),
                    service,
                    source_qp,
                    destination_qp: 0xab_cdef,
                    psn: Psn::new(0xff_fffe),
                    solicited: true,
                    disorder: Disorder::None,
                    body,
                    payload: if carries { vec![1, 2, 3, 4, 5] } else { vec![] },
                };
                let datagram = encode(&packet, from, to);
                assert_eq!(decode(&datagram, from, to), Some(packet));
                for len in 0..datagram.len() {
                    assert_eq!(decode(&datagram[..len], from, to), None);
                }
            }
        }
    }
}
