//! RoCE v2 framing: the InfiniBand transport headers inside UDP.
//!
//! RC and UD follow the standard. DC and masked atomics, whose real formats are not published,
//! use manufacturer-specific opcodes with headers of the model's own.

use std::net::SocketAddrV4;

use bitfield_struct::bitfield;

use super::packet::{
    Address, Atomic, Body, Disorder, Extra, Global, Packet, Part, Psn, Route, Service, Session,
    Verdict,
};
use crate::memory::keys::Buffer;

/// The UDP port of RoCE v2.
pub(crate) const PORT: u16 = 4791;
/// The length of the GRH that precedes a datagram in its receive buffer.
pub(crate) const GRH_LEN: usize = 40;

const IPV4_LEN: usize = 20;
const UDP_LEN: usize = 8;
const BTH_LEN: usize = 12;
const ICRC_LEN: usize = 4;
const MAX_PAYLOAD: usize = 4096;
const UDP: u8 = 17;
pub(crate) const DEFAULT_PKEY: u16 = 0xffff;

/// The base transport header.
#[bitfield(u128, order = Msb)]
struct Bth {
    #[bits(3)]
    transport: u8,
    #[bits(5)]
    operation: u8,
    solicited: bool,
    migrated: bool,
    #[bits(2)]
    pad: u8,
    #[bits(4)]
    version: u8,
    pkey: u16,
    __: u8,
    #[bits(24)]
    destination_qp: u32,
    ack_request: bool,
    #[bits(7)]
    __: u8,
    #[bits(24)]
    psn: u32,
    /// Not sent: no integer has twelve bytes.
    __: u32,
}

mod transport {
    pub(super) const RC: u8 = 0;
    pub(super) const UD: u8 = 3;
    pub(super) const VENDOR_DC: u8 = 6;
    pub(super) const VENDOR_RC: u8 = 7;
}

mod operation {
    /// Six opcodes each: first, middle, last, last with immediate, only, only with immediate.
    pub(super) const SEND: u8 = 0x00;
    pub(super) const WRITE: u8 = 0x06;
    pub(super) const READ: u8 = 0x0c;
    /// Four opcodes: first, middle, last, only.
    pub(super) const READ_RESPONSE: u8 = 0x0d;
    pub(super) const ACKNOWLEDGE: u8 = 0x11;
    pub(super) const ATOMIC_RESPONSE: u8 = 0x12;
    pub(super) const COMPARE_SWAP: u8 = 0x13;
    pub(super) const FETCH_ADD: u8 = 0x14;
    pub(super) const SEND_LAST_INVALIDATE: u8 = 0x16;
    pub(super) const SEND_ONLY_INVALIDATE: u8 = 0x17;
    pub(super) const VENDOR_COMPARE_SWAP: u8 = 0x1e;
    pub(super) const VENDOR_FETCH_ADD: u8 = 0x1f;
}

/// First, last and immediate, for each of the six opcodes of a send or write.
const MESSAGE: [(bool, bool, bool); 6] = [
    (true, false, false),
    (false, false, false),
    (false, true, false),
    (false, true, true),
    (true, true, false),
    (true, true, true),
];
const RESPONSE: [(bool, bool); 4] = [(true, false), (false, false), (false, true), (true, true)];
/// The AETH syndrome of an ACK that gives no credit count.
const ACK: u8 = 0x1f;
const RNR_NAK: u8 = 0x20;
const NAK: u8 = 0x60;
const NAKS: [Verdict; 4] = [
    Verdict::OutOfSequence,
    Verdict::InvalidRequest,
    Verdict::AccessError,
    Verdict::OperationError,
];

fn position<T: PartialEq>(table: &[T], entry: T) -> u8 {
    table.iter().position(|other| *other == entry).expect("the table has every form") as u8
}

/// Appends a body's extended headers and returns its operation code.
fn encode_body(body: Body, out: &mut Vec<u8>) -> u8 {
    fn reth(remote: Buffer, out: &mut Vec<u8>) {
        out.extend(remote.address.to_be_bytes());
        out.extend(remote.key.to_be_bytes());
        out.extend(remote.len.to_be_bytes());
    }
    let message = |base, part: Part, extra, out: &mut Vec<u8>| {
        if let Extra::Immediate(word) | Extra::Invalidate(word) = extra {
            out.extend(word.to_be_bytes());
        }
        match extra {
            Extra::Invalidate(_) if part.first => operation::SEND_ONLY_INVALIDATE,
            Extra::Invalidate(_) => operation::SEND_LAST_INVALIDATE,
            _ => base + position(&MESSAGE, (part.first, part.last, extra != Extra::None)),
        }
    };
    match body {
        Body::Send { part, extra } => message(operation::SEND, part, extra, out),
        Body::Write { part, remote, extra } => {
            if part.first {
                reth(remote, out);
            }
            message(operation::WRITE, part, extra, out)
        }
        Body::Read(remote) => {
            reth(remote, out);
            operation::READ
        }
        Body::Atomic { remote, operation } => {
            reth(remote, out);
            if !operation.is_masked() {
                // The standard atomic header has no length.
                out.truncate(out.len() - 4);
            }
            let (code, operands): (_, &[u64]) = match operation {
                Atomic::CompareSwap { swap, compare } => {
                    (operation::COMPARE_SWAP, &[swap, compare])
                }
                Atomic::FetchAdd { add } => (operation::FETCH_ADD, &[add, 0]),
                Atomic::MaskedCompareSwap { swap, compare, swap_mask, compare_mask } => {
                    (operation::VENDOR_COMPARE_SWAP, &[swap, compare, swap_mask, compare_mask])
                }
                Atomic::MaskedFetchAdd { add, boundary } => {
                    (operation::VENDOR_FETCH_ADD, &[add, boundary])
                }
            };
            out.extend(operands.iter().flat_map(|operand| operand.to_be_bytes()));
            code
        }
        Body::ReadResponse(part) => {
            if part.first || part.last {
                out.extend([ACK, 0, 0, 0]);
            }
            operation::READ_RESPONSE + position(&RESPONSE, (part.first, part.last))
        }
        Body::AtomicResponse(value) => {
            out.extend([ACK, 0, 0, 0]);
            out.extend(value.to_be_bytes());
            operation::ATOMIC_RESPONSE
        }
        Body::Acknowledge(verdict) => {
            let syndrome = match verdict {
                Verdict::Ack => ACK,
                Verdict::NotReady { timer } => RNR_NAK + timer,
                nak => NAK + position(&NAKS, nak),
            };
            out.extend([syndrome, 0, 0, 0]);
            operation::ACKNOWLEDGE
        }
    }
}

/// The UDP payload that carries a packet between two sockets.
pub(crate) fn encode(packet: &Packet, from: SocketAddrV4, to: SocketAddrV4) -> Vec<u8> {
    let mut out = Vec::with_capacity(packet.payload.len() + 96);
    out.resize(BTH_LEN, 0);
    let transport = match (packet.service, packet.body) {
        (Service::Connected, Body::Atomic { operation, .. }) if operation.is_masked() => {
            transport::VENDOR_RC
        }
        (Service::Connected, _) => transport::RC,
        (Service::Datagram { qkey }, _) => {
            out.extend([qkey, packet.source_qp].map(u32::to_be_bytes).as_flattened());
            transport::UD
        }
        (Service::Dynamic(session), _) => {
            out.extend([session.access_key, session.number].map(u64::to_be_bytes).as_flattened());
            let words = [session.first_psn.value(), packet.source_qp];
            out.extend(words.map(u32::to_be_bytes).as_flattened());
            transport::VENDOR_DC
        }
    };
    let pad = packet.payload.len().next_multiple_of(4) - packet.payload.len();
    let bth = Bth::new()
        .with_transport(transport)
        .with_operation(encode_body(packet.body, &mut out))
        .with_solicited(packet.solicited)
        .with_migrated(true)
        .with_pad(pad as u8)
        .with_pkey(DEFAULT_PKEY)
        .with_destination_qp(packet.destination_qp)
        .with_ack_request(transport != transport::UD && !packet.body.is_response())
        .with_psn(packet.psn.value());
    out[..BTH_LEN].copy_from_slice(&bth.into_bits().to_be_bytes()[..BTH_LEN]);
    out.extend_from_slice(&packet.payload);
    out.resize(out.len() + pad, 0);
    out.extend(icrc(&out, from, to));
    out
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*bytes)
    }

    fn u32(&mut self) -> Option<u32> {
        self.take().map(u32::from_be_bytes)
    }

    fn u64(&mut self) -> Option<u64> {
        self.take().map(u64::from_be_bytes)
    }

    fn reth(&mut self) -> Option<Buffer> {
        Some(Buffer { address: self.u64()?, key: self.u32()?, len: self.u32()? })
    }

    fn body(&mut self, code: u8) -> Option<Body> {
        Some(match code {
            operation::SEND..operation::READ => {
                let (first, last, immediate) = MESSAGE[usize::from(code % operation::WRITE)];
                let (part, write) = (Part { first, last }, code >= operation::WRITE);
                let remote = if write && first { self.reth()? } else { Buffer::default() };
                let extra = if immediate { Extra::Immediate(self.u32()?) } else { Extra::None };
                if write { Body::Write { part, remote, extra } } else { Body::Send { part, extra } }
            }
            operation::SEND_LAST_INVALIDATE | operation::SEND_ONLY_INVALIDATE => Body::Send {
                part: Part { first: code == operation::SEND_ONLY_INVALIDATE, last: true },
                extra: Extra::Invalidate(self.u32()?),
            },
            operation::READ => Body::Read(self.reth()?),
            operation::READ_RESPONSE..operation::ACKNOWLEDGE => {
                let (first, last) = RESPONSE[usize::from(code - operation::READ_RESPONSE)];
                if first || last {
                    self.u32()?;
                }
                Body::ReadResponse(Part { first, last })
            }
            operation::ACKNOWLEDGE => Body::Acknowledge(match self.take::<4>()?[0] {
                ..=ACK => Verdict::Ack,
                syndrome @ RNR_NAK..0x40 => Verdict::NotReady { timer: syndrome - RNR_NAK },
                syndrome => *NAKS.get(usize::from(syndrome.checked_sub(NAK)?))?,
            }),
            operation::ATOMIC_RESPONSE => Body::AtomicResponse(self.u32().and(self.u64())?),
            operation::COMPARE_SWAP | operation::FETCH_ADD => {
                let remote = Buffer { address: self.u64()?, key: self.u32()?, len: 8 };
                let operation = match (code, self.u64()?, self.u64()?) {
                    (operation::FETCH_ADD, add, _) => Atomic::FetchAdd { add },
                    (_, swap, compare) => Atomic::CompareSwap { swap, compare },
                };
                Body::Atomic { remote, operation }
            }
            operation::VENDOR_COMPARE_SWAP => Body::Atomic {
                remote: self.reth()?,
                operation: Atomic::MaskedCompareSwap {
                    swap: self.u64()?,
                    compare: self.u64()?,
                    swap_mask: self.u64()?,
                    compare_mask: self.u64()?,
                },
            },
            operation::VENDOR_FETCH_ADD => Body::Atomic {
                remote: self.reth()?,
                operation: Atomic::MaskedFetchAdd { add: self.u64()?, boundary: self.u64()? },
            },
            _ => return None,
        })
    }
}

/// The packet in a UDP payload, unless it is malformed or fails its invariant CRC.
pub(crate) fn decode(datagram: &[u8], from: SocketAddrV4, to: SocketAddrV4) -> Option<Packet> {
    let (covered, crc) = datagram.split_last_chunk::<ICRC_LEN>()?;
    let mut reader = Reader(covered);
    let mut bth = [0; 16];
    bth[..BTH_LEN].copy_from_slice(&reader.take::<BTH_LEN>()?);
    let bth = Bth::from_bits(u128::from_be_bytes(bth));
    if bth.version() != 0 || bth.pkey() != DEFAULT_PKEY || *crc != icrc(covered, from, to) {
        return None;
    }
    let (service, source_qp) = match bth.transport() {
        transport::RC | transport::VENDOR_RC => (Service::Connected, 0),
        transport::UD => (Service::Datagram { qkey: reader.u32()? }, reader.u32()?),
        transport::VENDOR_DC => {
            let (access_key, number, first_psn) =
                (reader.u64()?, reader.u64()?, Psn::new(reader.u32()?));
            (Service::Dynamic(Session { access_key, number, first_psn }), reader.u32()?)
        }
        _ => return None,
    };
    let body = reader.body(bth.operation())?;
    let payload = &reader.0[..reader.0.len().checked_sub(bth.pad().into())?];
    let well_formed = match (service, body) {
        (Service::Datagram { .. }, Body::Send { part, extra }) => {
            part == Part::ONLY && !matches!(extra, Extra::Invalidate(_))
        }
        (Service::Datagram { .. }, _) => false,
        (_, Body::Send { .. } | Body::Write { .. } | Body::ReadResponse(_)) => true,
        _ => payload.is_empty(),
    };
    (well_formed && payload.len() <= MAX_PAYLOAD && source_qp < 1 << 24).then(|| Packet {
        route: Route::local(Address(*from.ip()), Address(*to.ip())),
        service,
        source_qp,
        destination_qp: bth.destination_qp(),
        psn: Psn::new(bth.psn()),
        solicited: bth.solicited(),
        disorder: Disorder::None,
        body,
        payload: payload.to_vec(),
    })
}

fn ipv4_header(
    from: [u8; 4],
    to: [u8; 4],
    class: u8,
    hops: u8,
    udp_payload: usize,
) -> [u8; IPV4_LEN] {
    let [len_high, len_low] = ((IPV4_LEN + UDP_LEN + udp_payload) as u16).to_be_bytes();
    // No identification, do not fragment.
    let words = [[0x45, class, len_high, len_low], [0, 0, 0x40, 0], [hops, UDP, 0, 0], from, to];
    let mut header: [u8; IPV4_LEN] = words.as_flattened().try_into().expect("five words");
    let sum: u32 =
        header.as_chunks().0.iter().map(|&pair| u32::from(u16::from_be_bytes(pair))).sum();
    header[10..12].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
    header
}

/// The IPv4 and UDP headers before a UDP payload of `len` bytes.
pub(crate) fn ip_headers(
    from: SocketAddrV4,
    to: SocketAddrV4,
    len: usize,
) -> [u8; IPV4_LEN + UDP_LEN] {
    let mut headers = [0; IPV4_LEN + UDP_LEN];
    let (ip, udp) = headers.split_at_mut(IPV4_LEN);
    ip.copy_from_slice(&ipv4_header(from.ip().octets(), to.ip().octets(), 0, 64, len));
    udp.copy_from_slice(
        [from.port(), to.port(), (UDP_LEN + len) as u16, 0].map(u16::to_be_bytes).as_flattened(),
    );
    headers
}

/// The invariant CRC: over all from the IP header on, with the fields that routers change as ones.
/// A UDP socket hides the IP identification, which is taken to be zero.
fn icrc(covered: &[u8], from: SocketAddrV4, to: SocketAddrV4) -> [u8; ICRC_LEN] {
    let mut headers = ip_headers(from, to, covered.len() + ICRC_LEN);
    // Type of service, time to live, and the two checksums.
    for variant in [1, 8, 10, 11, 26, 27] {
        headers[variant] = 0xff;
    }
    let mut crc = crc32fast::Hasher::new();
    // The absent local route header, and the congestion byte of the BTH, count as ones too.
    for part in [&[0xff; 8][..], &headers, &covered[..4], &[0xff], &covered[5..]] {
        crc.update(part);
    }
    crc.finalize().to_le_bytes()
}

/// The 40 bytes before a received datagram: a GRH or IPv6 header, or an IPv4 header at their end.
pub(crate) fn grh(global: &Global, payload: usize, immediate: bool) -> [u8; GRH_LEN] {
    const DETH_LEN: usize = 8;
    const INFINIBAND: u8 = 0x1b;
    let len =
        BTH_LEN + DETH_LEN + 4 * usize::from(immediate) + payload.next_multiple_of(4) + ICRC_LEN;
    let mut grh = [0; GRH_LEN];
    match (global.source.to_ipv4_mapped(), global.destination.to_ipv4_mapped()) {
        (Some(from), Some(to)) if global.over_udp => {
            let header = ipv4_header(
                from.octets(),
                to.octets(),
                global.traffic_class,
                global.hop_limit,
                len,
            );
            grh[GRH_LEN - IPV4_LEN..].copy_from_slice(&header);
        }
        _ => {
            let (len, next) =
                if global.over_udp { (len + UDP_LEN, UDP) } else { (len, INFINIBAND) };
            let flow = 6 << 28 | u32::from(global.traffic_class) << 20 | global.flow_label;
            let parts: [&[u8]; 5] = [
                &flow.to_be_bytes(),
                &(len as u16).to_be_bytes(),
                &[next, global.hop_limit],
                &global.source.octets(),
                &global.destination.octets(),
            ];
            grh.copy_from_slice(&parts.concat());
        }
    }
    grh
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_body_survives_framing_and_no_damaged_datagram_does() {
        let (a, b) = (Address::loopback(1), Address::loopback(2));
        let (from, to) = (SocketAddrV4::new(a.0, PORT), SocketAddrV4::new(b.0, PORT));
        let remote = Buffer { address: 0x1122_3344_5566_7788, key: 0x1234, len: 8 };
        let mut bodies = vec![Body::Read(remote), Body::AtomicResponse(7)];
        for (first, last, immediate) in MESSAGE {
            let (part, extra) =
                (Part { first, last }, if immediate { Extra::Immediate(9) } else { Extra::None });
            let remote = if first { remote } else { Buffer::default() };
            bodies.extend([
                Body::Send { part, extra },
                Body::Write { part, remote, extra },
                Body::ReadResponse(part),
            ]);
            bodies.extend(last.then_some(Body::Send { part, extra: Extra::Invalidate(3) }));
        }
        bodies.extend(
            NAKS.into_iter()
                .chain([Verdict::Ack, Verdict::NotReady { timer: 31 }])
                .map(Body::Acknowledge),
        );
        let atomics = [
            Atomic::CompareSwap { swap: 1, compare: 2 },
            Atomic::FetchAdd { add: 3 },
            Atomic::MaskedCompareSwap { swap: 1, compare: 2, swap_mask: 3, compare_mask: 4 },
            Atomic::MaskedFetchAdd { add: 5, boundary: 6 },
        ];
        bodies.extend(atomics.map(|operation| Body::Atomic { remote, operation }));
        let session = Session { access_key: 1, number: 2, first_psn: Psn::new(3) };
        for body in bodies {
            for (service, source_qp) in [(Service::Connected, 0), (Service::Dynamic(session), 5)] {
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
