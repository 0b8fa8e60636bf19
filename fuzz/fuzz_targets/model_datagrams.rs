//! Sends packets over loopback to a function that has requests in flight and receives posted.
//!
//! Each is a valid one, near the PSN that the function expects, with some fields changed. All but a
//! few get the right invariant CRC.

#![no_main]

use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::sync::LazyLock;

use arbitrary::Arbitrary;
use etherparse::{IpDscp, IpEcn, IpNumber, Ipv4Header, UdpHeader};
use headers::{BthOperation as Op, *};
use mlx5_fuzz::model::{self, Queues};
use mlx5_fuzz::{Changes, Length, Steps, pick};
use mlx5_prm::zerocopy::IntoBytes;
use mlx5_prm::{Enum, Layout, QpState, ServiceType, u2, u5, u24};
use mlx5_sim::{Fabric, LinkLayer, Profile, Udp};
use mlx5_testkit::end::{End, MTU, QKEY};
use mlx5_testkit::host::Host;
use mlx5_testkit::scene::Scene;

#[allow(dead_code)]
mod headers {
    include!(concat!(env!("OUT_DIR"), "/headers.rs"));
}

/// The function's only peer, whose port it shares.
static PEER: LazyLock<UdpSocket> =
    LazyLock::new(|| UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap());
/// The MAC that spells the peer's address.
const PEER_MAC: [u8; 6] = [2, 0, 127, 0, 0, 1];
const ACCESS_KEY: u64 = 1;

#[derive(Debug, Arbitrary)]
struct Input {
    queues: Queues,
    steps: Steps<Step>,
}

#[derive(Debug, Arbitrary)]
enum Step {
    Packet(Packet),
    /// As many packets as a message of this length takes.
    Message {
        packet: Packet,
        len: Length,
    },
    /// An RDMA read, which few of all packets would be.
    Read(Packet),
    Post {
        request: Request,
        len: Length,
    },
    Bytes {
        bytes: [u8; 24],
        len: u8,
        is_sealed: bool,
    },
    Wait,
}

#[derive(Debug, Arbitrary)]
enum Request {
    Send,
    Write,
    Read,
    Atomic,
}

#[derive(Debug, Clone, Arbitrary)]
struct Packet {
    operation: u8,
    /// From the PSN that is expected.
    skew: Option<Option<i8>>,
    /// Otherwise it is what suits the operation.
    payload: Option<Option<Length>>,
    /// Of the remote range.
    len: Length,
    verdict: u8,
    session: bool,
    /// The header to change, where 0 is the base header.
    target: u8,
    changes: Changes,
}

struct Run {
    end: End,
    service: ServiceType,
    dct: Option<u24>,
    /// The PSNs of the next request and of the next response.
    psns: [u32; 2],
}

/// A packet's bytes, with the header changed whose turn it is.
struct Writer<'a> {
    bytes: Vec<u8>,
    next: u8,
    packet: &'a Packet,
    known: [u64; 3],
}

impl Writer<'_> {
    fn put<L: Layout>(&mut self, header: L) {
        let is_target = self.next == self.packet.target % 4;
        let header =
            if is_target { self.packet.changes.apply(header, &self.known) } else { header };
        self.bytes.extend(header.as_bytes());
        self.next += 1;
    }
}

fn connect(end: &End) {
    end.connect_to(end.qpn, end.path().with_rmac(PEER_MAC));
}

impl Run {
    fn new(queues: Queues) -> Self {
        let (setup, udp) =
            (queues.setup(), Udp::loopback().port(PEER.local_addr().unwrap().port()));
        let profile = Profile::cx8().with_link_layer(LinkLayer::Ethernet);
        let mut host = Host::take(Fabric::stepped(0).add_udp(profile, udp).unwrap());
        host.start();
        let mut end = setup.end(Scene::of(host));
        model::narrow(&mut end);
        connect(&end);
        (0..4).for_each(|_| end.receive(end.local(8192, 32 << 10)));
        let dct = (setup.service == ServiceType::DCI).then(|| end.create_dct(ACCESS_KEY));
        Self { end, service: setup.service, dct, psns: [0; 2] }
    }

    /// A QP that has failed would ignore the rest of the input.
    fn revive(&mut self) {
        let end = &mut self.end;
        if end.state() == QpState::ERR {
            end.reset_qp();
            connect(end);
            if end.rmp.is_none() {
                (0..2).for_each(|_| end.receive(end.local(8192, 4096)));
            }
            self.psns = [0; 2];
        }
    }

    fn encode(&mut self, packet: &Packet, op: Op, payload: u32, range: u32) -> Vec<u8> {
        let is_response =
            (Op::READ_RESPONSE_FIRST.raw()..=Op::ATOMIC_RESPONSE.raw()).contains(&op.raw());
        let is_masked = matches!(op, Op::VENDOR_COMPARE_SWAP | Op::VENDOR_FETCH_ADD);
        let psn = self.psns[usize::from(is_response)]
            .wrapping_add_signed(packet.skew.flatten().unwrap_or(0).into());
        let packets = if op == Op::READ { range.div_ceil(MTU).max(1) } else { 1 };
        self.psns[usize::from(is_response)] +=
            if packet.skew.flatten().is_none() { packets } else { 0 };

        let end = &self.end;
        let service = match self.service {
            ServiceType::UD => BthService::UD,
            ServiceType::DCI => BthService::VENDOR_DC,
            _ if is_masked => BthService::VENDOR_RC,
            _ => BthService::RC,
        };
        let pad = payload.next_multiple_of(4) - payload;
        let bth = (Bth::new().with_service(service).with_operation(op).with_pkey(u16::MAX))
            .with_pad(u2::new(pad as u8))
            .with_destination_qp(self.dct.filter(|_| !is_response).unwrap_or(end.qpn))
            .with_psn(u24::extract_u32(psn, 0));
        let known = [end.key.into(), end.qpn.into(), end.address(model::COVERED - 8)];
        let mut out = Writer { bytes: Vec::new(), next: 0, packet, known };
        out.put(bth);
        match service {
            BthService::UD => out.put(Deth::new().with_qkey(QKEY)),
            BthService::VENDOR_DC => out.put(
                VendorDceth::new().with_access_key(ACCESS_KEY).with_session(packet.session.into()),
            ),
            _ => {}
        }
        let reth =
            |len| Reth::new().with_address(end.address(0)).with_key(end.key).with_length(len);
        let kind =
            *pick(&[AethKind::ACK, AethKind::NAK, AethKind::NOT_READY], packet.verdict).unwrap();
        match op {
            Op::WRITE_FIRST | Op::READ => out.put(reth(range)),
            Op::WRITE_ONLY | Op::WRITE_ONLY_IMMEDIATE => out.put(reth(payload)),
            Op::COMPARE_SWAP | Op::FETCH_ADD => {
                out.put(AtomicEth::new().with_address(end.address(0)).with_key(end.key))
            }
            _ if is_masked => out.put(reth(if packet.session { 4 } else { 8 })),
            Op::ACKNOWLEDGE => {
                out.put(Aeth::new().with_kind(kind).with_value(u5::new(packet.verdict / 64)))
            }
            _ if is_response && op != Op::READ_RESPONSE_MIDDLE => out.put(Aeth::new()),
            _ => {}
        }
        match op {
            Op::SEND_LAST_IMMEDIATE
            | Op::SEND_ONLY_IMMEDIATE
            | Op::WRITE_LAST_IMMEDIATE
            | Op::WRITE_ONLY_IMMEDIATE
            | Op::SEND_LAST_INVALIDATE
            | Op::SEND_ONLY_INVALIDATE => out.put(Immdt::new()),
            Op::ATOMIC_RESPONSE => out.put(AtomicAckEth::new()),
            Op::VENDOR_COMPARE_SWAP => out.put(VendorCompareSwapEth::new()),
            Op::VENDOR_FETCH_ADD => out.put(VendorFetchAddEth::new()),
            _ => {}
        }
        out.bytes.resize(out.bytes.len() + (payload + pad) as usize, 7);
        out.bytes
    }

    fn packet(&mut self, packet: &Packet) {
        let variant = pick(Op::INFO.variants(), packet.operation).unwrap();
        let suitable = match variant.name() {
            name if name.ends_with("FIRST") || name.ends_with("MIDDLE") => MTU,
            name if name.contains("LAST") || name.contains("ONLY") => packet.len.get() % MTU,
            _ => 0,
        };
        let op = Op::from_raw(u5::new(variant.value() as u8));
        let bytes = self.encode(
            packet,
            op,
            packet.payload.flatten().map_or(suitable, Length::get),
            packet.len.get(),
        );
        self.deliver(bytes, true);
    }

    /// Only the last packet has the changes.
    fn message(&mut self, packet: &Packet, len: u32) {
        let forms = [
            [Op::SEND_ONLY, Op::SEND_FIRST, Op::SEND_MIDDLE, Op::SEND_LAST],
            [Op::WRITE_ONLY_IMMEDIATE, Op::WRITE_FIRST, Op::WRITE_MIDDLE, Op::WRITE_LAST_IMMEDIATE],
            [Op::WRITE_ONLY, Op::WRITE_FIRST, Op::WRITE_MIDDLE, Op::WRITE_LAST],
            [
                Op::READ_RESPONSE_ONLY,
                Op::READ_RESPONSE_FIRST,
                Op::READ_RESPONSE_MIDDLE,
                Op::READ_RESPONSE_LAST,
            ],
        ];
        let [only, first, middle, last] = *pick(&forms, packet.operation).unwrap();
        let plain = Packet { changes: Changes::default(), skew: None, ..packet.clone() };
        let whole = len.saturating_sub(1) / MTU;
        for number in 0..whole {
            let bytes = self.encode(&plain, if number == 0 { first } else { middle }, MTU, len);
            self.deliver(bytes, true);
        }
        let bytes =
            self.encode(packet, if whole == 0 { only } else { last }, len - whole * MTU, len);
        self.deliver(bytes, true);
    }

    fn deliver(&mut self, mut datagram: Vec<u8>, is_sealed: bool) {
        let function = self.end.function.clone();
        let to = function.udp_address().unwrap();
        if is_sealed {
            seal(&mut datagram, to);
        }
        self.end.poll();
        let before = function.traffic();
        PEER.send_to(&datagram, to).unwrap();
        while function.traffic() == before {
            std::thread::yield_now();
            function.fabric().step();
        }
    }

    fn post(&mut self, request: &Request, len: u32) {
        let end = &mut self.end;
        let wqe = match request {
            _ if self.service != ServiceType::RC => return,
            Request::Send => end.send(0, len),
            Request::Write => end.put(end, 0, len),
            Request::Read => end.get(end, 0, len),
            Request::Atomic => end.increment(end, 0, 0),
        };
        end.post(wqe);
    }
}

/// Appends the invariant CRC, which takes as ones all that a router may change.
fn seal(datagram: &mut Vec<u8>, to: SocketAddrV4) {
    let length = (UdpHeader::LEN + datagram.len() + size_of::<u32>()) as u16;
    let ip = Ipv4Header::new(
        length,
        u8::MAX,
        IpNumber::UDP,
        Ipv4Addr::LOCALHOST.octets(),
        to.ip().octets(),
    );
    let ip = Ipv4Header {
        dscp: IpDscp::MAX,
        ecn: IpEcn::THREE,
        header_checksum: u16::MAX,
        ..ip.unwrap()
    };
    let udp = UdpHeader {
        source_port: to.port(),
        destination_port: to.port(),
        length,
        checksum: u16::MAX,
    };
    let mut masked = datagram.clone();
    _ = Bth::CONGESTION.write(&mut masked, u8::MAX.into());
    let covered = [u64::MAX.as_bytes(), &ip.to_bytes(), &udp.to_bytes(), &masked].concat();
    datagram.extend(crc32fast::hash(&covered).to_le_bytes());
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let mut run = Run::new(input.queues);
    for step in &input.steps.0 {
        match step {
            Step::Packet(packet) => run.packet(packet),
            Step::Message { packet, len } => run.message(packet, len.get()),
            Step::Read(packet) => {
                let bytes = run.encode(packet, Op::READ, 0, packet.len.get());
                run.deliver(bytes, true);
            }
            Step::Post { request, len } => run.post(request, len.get()),
            Step::Bytes { bytes, len, is_sealed } => {
                run.deliver(bytes[..usize::from(len % 25)].into(), *is_sealed)
            }
            Step::Wait => _ = run.end.function.fabric().skip_to_timer(),
        }
        run.revive();
    }
    model::check(&run.end);
});
