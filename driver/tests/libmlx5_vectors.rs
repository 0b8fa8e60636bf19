//! The ring writers against WQEs that libmlx5 wrote, and the parser on each of them.
//!
//! `MLX5_WQE_VECTORS` names another file of the form that `tests/peer/README.md` describes.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use mlx5::op::Operation;
use mlx5::prm::wqe::{self, Address, Data, ReceiveQueue, ReceiveWqe, SendWqe, Transport};
use mlx5::prm::{FenceMode, MmoOpaque, WqeAv, WqeSrqNextSeg, WqeXrcSeg, u4, u7, u20, u24};
use mlx5::raw::{self, Path, RecvMemory, RecvRing, SendMemory, SendRing};
use mlx5::{Access, Gid, GidType, InlineList, LocalSlice, Payload, RemoteSlice, Request, Rows};
use serde_json::Value;

const BLUEFLAME_BYTES: usize = 256;

/// Memory with the alignment of a doorbell register.
struct Memory(Vec<Chunk>);

#[derive(Clone, Copy)]
#[repr(C, align(512))]
struct Chunk([u8; 512]);

impl Memory {
    fn filled(len: usize, byte: u8) -> Self {
        Self(vec![Chunk([byte; 512]); len.div_ceil(512)])
    }

    fn start(&mut self) -> NonNull<u8> {
        NonNull::new(self.0.as_mut_ptr().cast()).unwrap()
    }

    fn bytes(&self) -> Vec<u8> {
        self.0.iter().flat_map(|chunk| chunk.0).collect()
    }

    fn counter(&self) -> u64 {
        u32::from_be_bytes(*self.0[0].0.first_chunk().unwrap()).into()
    }
}

fn number(value: &Value) -> u64 {
    let from_text = || u64::from_str_radix(value.as_str()?.strip_prefix("0x")?, 16).ok();
    value.as_u64().or_else(from_text).unwrap_or_else(|| panic!("{value} is no number"))
}

fn hex(value: &Value) -> Vec<u8> {
    let text = value.as_str().unwrap();
    (0..text.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(&text[at..at + 2], 16).unwrap())
        .collect()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn local(address: &Value, len: &Value, key: &Value) -> LocalSlice {
    // SAFETY: no device reads these rings.
    unsafe { raw::local_slice(number(address), number(len), number(key) as u32) }
}

fn slices(vector: &Value) -> Vec<LocalSlice> {
    list(&vector["sges"])
        .iter()
        .map(|sge| local(&sge["addr"], &sge["length"], &sge["lkey"]))
        .collect()
}

/// What the WQE must describe of `slices`: libmlx5 leaves out the empty ones.
fn pointers(vector: &Value) -> Vec<(u64, u64, u32)> {
    let all = slices(vector).into_iter().filter(|slice| !slice.is_empty());
    all.map(|slice| (slice.address(), slice.len(), slice.key())).collect()
}

fn assert_same_wqe(vector: &Value, mut ours: Vec<u8>) {
    for range in list(&vector["dont_care"]) {
        ours[number(&range[0]) as usize..number(&range[1]) as usize].fill(0);
    }
    assert_eq!(ours, hex(&vector["wqe"]), "{vector}");
}

fn address_vector(vector: &Value) -> Option<WqeAv> {
    let handle = vector.get("ah")?;
    let mut path =
        Path::new(if handle["link"] == "ib" { GidType::InfiniBand } else { GidType::RoceV2 });
    path.service_level = u4::new(number(&handle["sl"]) as u8);
    if path.gid_type == GidType::InfiniBand {
        path.lid = number(&handle["dlid"]) as u16;
        path.source_path_bits = u7::new(number(&handle["src_path_bits"]) as u8);
    } else {
        path.mac = hex(&handle["dmac"]).try_into().unwrap();
    }
    if let Some(grh) = handle.get("grh") {
        path.gid = Some(Gid(hex(&grh["dgid"]).try_into().unwrap()));
        path.gid_index = number(&grh["sgid_index"]) as u8;
        path.flow_label = u20::new(number(&grh["flow_label"]) as u32);
        path.hop_limit = number(&grh["hop_limit"]) as u8;
        path.traffic_class = number(&grh["traffic_class"]) as u8;
    }
    let (queue, key) = match vector.get("qkey") {
        Some(qkey) => (&vector["remote_qpn"], number(qkey) << 32),
        None => (&vector["remote_dctn"], number(&vector["dc_key"])),
    };
    Some(path.address_vector(u24::new(number(queue) as u32), key))
}

fn xrc_srq(vector: &Value) -> Option<u24> {
    vector.get("remote_srqn").map(|srq| u24::new(number(srq) as u32))
}

fn post<O: Operation, P: Payload>(ring: &mut SendRing, vector: &Value, request: Request<O, P>) {
    let mut request = request.signalled_if(vector["signalled"] == true);
    if vector["solicited"] == true {
        request = request.solicited();
    }
    if vector["fence"] == true {
        request = request.fenced();
    } else if vector["after_umr"] == true {
        request = request.fence_mode(FenceMode::INITIATOR_SMALL);
    }
    let to = address_vector(vector);
    // SAFETY: the ring is empty, and no device reads it.
    unsafe {
        match (xrc_srq(vector), vector.get("stream").map(number)) {
            (Some(srq), _) => ring.post(None, raw::to_xrc_srq(request, srq)),
            (_, Some(stream)) => ring.post(to.as_ref(), raw::on_stream(request, stream as u16)),
            (None, None) => ring.post(to.as_ref(), request),
        }
    }
}

fn access(rights: &Value) -> Access {
    let mut access = Access::empty();
    access.set(Access::LOCAL_WRITE, rights["local_write"] == true);
    access.set(Access::REMOTE_READ, rights["remote_read"] == true);
    access.set(Access::REMOTE_WRITE, rights["remote_write"] == true);
    access.set(Access::REMOTE_ATOMIC, rights["remote_atomic"] == true);
    access
}

/// The address, key, length and pitch of each part of a strided key.
fn rows(map: &Value) -> Vec<[u64; 4]> {
    let part = |part: &Value| {
        let [address, key, len, skip] =
            ["addr", "lkey", "length", "skip"].map(|name| number(&part[name]));
        [address, key, len, len + skip]
    };
    list(&map["rows"]).iter().map(part).collect()
}

fn post_operation(ring: &mut SendRing, vector: &Value, payload: impl Payload) {
    let field = |name: &str| number(&vector[name]);
    let remote = || RemoteSlice::new(field("remote_addr"), u64::MAX, field("rkey") as u32);
    let slices = slices(vector);
    match vector["op"].as_str().unwrap() {
        "send" => post(ring, vector, Request::send(payload)),
        "send_imm" => post(ring, vector, Request::send(payload).immediate(field("imm") as u32)),
        "send_inv" => {
            let window = RemoteSlice::new(0, 0, field("invalidate_rkey") as u32);
            post(ring, vector, Request::send_invalidate(payload, window));
        }
        "write" => post(ring, vector, Request::write(payload, remote())),
        "write_imm" => {
            post(ring, vector, Request::write(payload, remote()).immediate(field("imm") as u32))
        }
        "read" => post(ring, vector, Request::read(slices.as_slice(), remote())),
        "cmp_swap" => post(
            ring,
            vector,
            Request::compare_swap(slices[0], remote(), field("compare"), field("swap")),
        ),
        "fetch_add" => post(ring, vector, Request::fetch_add(slices[0], remote(), field("add"))),
        "local_inv" => {
            // SAFETY: no device has the key.
            post(ring, vector, unsafe { raw::invalidate(field("invalidate_rkey") as u32) })
        }
        "bind_mw" => {
            let bind = &vector["bind"];
            let memory = local(&bind["addr"], &bind["length"], &bind["mr_lkey"]);
            let start = if bind["zero_based"] == true { 0 } else { memory.address() };
            let window = RemoteSlice::new(start, memory.len(), number(&bind["new_rkey"]) as u32);
            // SAFETY: no device has the key.
            post(ring, vector, unsafe {
                raw::bind(number(&bind["mw_rkey"]) as u32, window, memory, access(bind))
            });
        }
        "map_rows" => {
            let map = &vector["map"];
            let parts = Vec::from_iter(rows(map).into_iter().map(|[address, key, len, pitch]| {
                Rows::new(local(&address.into(), &u64::MAX.into(), &key.into()), len, pitch)
                    .unwrap()
            }));
            let [key, count] = ["key", "count"].map(|name| number(&map[name]) as u32);
            // SAFETY: no device has the key.
            post(ring, vector, unsafe { raw::map_rows(key, &parts, count, access(map)) });
        }
        // SAFETY: no device reads the ring.
        "copy" => post(ring, vector, unsafe { raw::copy(slices[0], slices[1], slices[2]) }),
        other => panic!("unknown operation {other}"),
    }
}

/// Posts into a ring full of `stale` bytes, so that a byte left unwritten shows.
fn write_send(vector: &Value, stale: u8) {
    let (blocks, index) = (number(&vector["ring_size"]) as usize, number(&vector["pi"]) as u16);
    let [mut ring, mut record, mut register] =
        [blocks * 64, 4, 512].map(|len| Memory::filled(len, stale));
    let qpn = number(&vector["qpn"]) as u32;
    let mut memory =
        SendMemory::new(qpn, ring.start(), blocks as u32, record.start(), register.start());
    memory.blueflame_bytes = BLUEFLAME_BYTES;
    // SAFETY: the memory outlives the writer's last use.
    let mut writer = unsafe { SendRing::new(memory) };
    writer.seek(index);
    let pieces: Vec<_> = list(&vector["inline"]).iter().map(hex).collect();
    match vector.get("inline") {
        Some(_) => post_operation(
            &mut writer,
            vector,
            InlineList(&pieces.iter().map(Vec::as_slice).collect::<Vec<_>>()),
        ),
        None => post_operation(&mut writer, vector, slices(vector).as_slice()),
    }

    let mut ring = ring.bytes()[..blocks * 64].to_vec();
    let in_ring = wqe::SendRing::new(&ring, transport(vector)).unwrap().get(index).unwrap();
    parse_send(vector, &in_ring);
    ring.rotate_left(usize::from(index) % blocks * 64);
    let (ours, rest) = ring.split_at(hex(&vector["wqe"]).len());
    assert_same_wqe(vector, ours.to_vec());
    // The rest of its last block is the WQE's too, and the device does not read it.
    let rest = &rest[ours.len().next_multiple_of(64) - ours.len()..];
    assert!(rest.iter().all(|&byte| byte == stale), "wrote past the WQE: {vector}");
    assert_eq!(record.counter(), number(&vector["dbrec"]), "{vector}");

    let (register, rung) = (register.bytes(), number(&vector["mmio_bytes"]) as usize);
    let shared = rung.min(ours.len());
    assert_eq!(register[..shared], ours[..shared], "doorbell of {vector}");
    assert!(register[rung..].iter().all(|&byte| byte == stale), "doorbell of {vector}");
}

fn transport(vector: &Value) -> Transport {
    match vector["qp_type"].as_str().unwrap() {
        "rc" | "uc" => Transport::Rc,
        "xrc" => Transport::Xrc,
        "ud" => Transport::Ud,
        _ => Transport::Dc,
    }
}

fn parse_send(vector: &Value, wqe: &SendWqe<'_>) {
    let control = wqe.control();
    let mut found = vec![("qpn", control.qpn().value().into()), ("pi", control.wqe_index().into())];
    let mut buffers = Vec::new();
    let (op, remote, immediate) = match wqe.operation() {
        wqe::Operation::Send { immediate } => ("send", None, immediate),
        wqe::Operation::Write { remote, immediate } => ("write", Some(remote), immediate),
        wqe::Operation::Read { remote } => ("read", Some(remote), None),
        wqe::Operation::SendInvalidate { rkey } => {
            found.push(("invalidate_rkey", rkey.into()));
            ("send_inv", None, None)
        }
        wqe::Operation::Atomic { remote, atomic: wqe::Atomic::CompareSwap { compare, swap } } => {
            found.extend([("compare", compare), ("swap", swap)]);
            ("cmp_swap", Some(remote), None)
        }
        wqe::Operation::Atomic { remote, atomic: wqe::Atomic::FetchAdd { add } } => {
            found.push(("add", add));
            ("fetch_add", Some(remote), None)
        }
        wqe::Operation::Umr { mkey, context, .. } if context.free() => {
            found.push(("invalidate_rkey", mkey.into()));
            ("local_inv", None, None)
        }
        wqe::Operation::Umr { mkey, translations, .. } if vector["op"] == "map_rows" => {
            let (map, (header, entries)) = (&vector["map"], translations.strided().unwrap());
            let want = ["key", "count"].map(|name| number(&map[name]) as u32);
            assert_eq!([mkey, header.repeat_count()], want, "{vector}");
            let parts = entries.map(|entry| {
                let [len, pitch] =
                    [entry.byte_count(), entry.stride()].map(|bytes| bytes.get().into());
                [entry.va(), entry.memkey().into(), len, pitch]
            });
            assert_eq!(Vec::from_iter(parts), rows(map), "{vector}");
            ("map_rows", None, None)
        }
        wqe::Operation::Copy { metadata, source, destination } => {
            buffers
                .extend([source, destination].map(|at| (at.addr(), at.length().into(), at.lkey())));
            buffers.push((metadata.local_address(), MmoOpaque::BYTES as u64, metadata.local_key()));
            ("copy", None, None)
        }
        wqe::Operation::Umr { mkey, context, .. } => {
            let want = ["mw_rkey", "length"].map(|name| number(&vector["bind"][name]));
            assert_eq!([mkey.into(), context.len()], want, "{vector}");
            ("bind_mw", None, None)
        }
        other => panic!("{other:?} from {vector}"),
    };
    assert_eq!(vector["op"], format!("{op}{}", immediate.map_or("", |_| "_imm")), "{vector}");
    found.extend(immediate.map(|value| ("imm", value.into())));
    found.extend(
        remote.into_iter().flat_map(|at| [("remote_addr", at.raddr()), ("rkey", at.rkey().into())]),
    );
    for (name, value) in found {
        assert_eq!(value, number(&vector[name]), "{name} of {vector}");
    }
    let (to, srq) = (address_vector(vector), xrc_srq(vector));
    let srq = srq.map(|number| WqeXrcSeg::new().with_xrc_srqn(number));
    let address = to.as_ref().map(Address::Long).or(srq.as_ref().map(Address::Xrc));
    assert_eq!(wqe.address(), address, "{vector}");
    let stream = u64::from(control.dci_stream_channel_id());
    assert_eq!(stream, vector.get("stream").map_or(0, number), "{vector}");

    let mut inline = Vec::new();
    for data in wqe.data() {
        match data {
            Data::Inline(bytes) => inline.extend(bytes.bytes()),
            Data::Pointer(at) => buffers.push((at.addr(), at.length().into(), at.lkey())),
        }
    }
    assert_eq!(
        inline,
        list(&vector["inline"]).iter().flat_map(hex).collect::<Vec<_>>(),
        "{vector}"
    );
    assert_eq!(buffers, pointers(vector), "{vector}");
}

fn write_receive<const SHARED: bool>(vector: &Value, stale: u8) {
    let [wqes, stride, slot] =
        ["ring_size", "stride", "wqe_index"].map(|name| number(&vector[name]) as usize);
    let [mut ring, mut record] = [wqes * stride, 4].map(|len| Memory::filled(len, stale));
    let start = ring.start();
    // SAFETY: the memory outlives the writer's last use, and no device reads it.
    unsafe {
        let mut writer =
            RecvRing::<SHARED>::new(RecvMemory::new(start, wqes as u32, stride, record.start()));
        if SHARED {
            let link =
                WqeSrqNextSeg::new().with_next_wqe_index(number(&vector["next_wqe_index"]) as u16);
            start.add(slot * stride).cast().write(link);
        }
        writer.seek(number(&vector["pi"]) as u16, slot as u16);
        assert_eq!(writer.push(slices(vector).as_slice()) as usize, slot, "{vector}");
        writer.publish();
    }
    assert_same_wqe(vector, ring.bytes()[slot * stride..][..stride].to_vec());
    assert_eq!(record.counter(), number(&vector["dbrec"]), "{vector}");

    let bytes = hex(&vector["wqe"]);
    let wqe =
        ReceiveWqe::parse(&bytes, if SHARED { ReceiveQueue::Shared } else { ReceiveQueue::Own })
            .unwrap();
    let buffers = wqe.buffers().iter().map(|at| (at.addr(), at.length().into(), at.lkey()));
    assert_eq!(buffers.collect::<Vec<_>>(), pointers(vector), "{vector}");
    assert_eq!(
        wqe.next_index().map(u64::from),
        vector.get("next_wqe_index").map(number),
        "{vector}"
    );
}

#[test]
fn every_vector_is_written_and_read_back() {
    let text = match std::env::var_os("MLX5_WQE_VECTORS") {
        Some(path) => {
            std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("{path:?}: {error}"))
        }
        None => include_str!("vectors/libmlx5_wqes.jsonl").into(),
    };
    let mut count = 0;
    for vector in serde_json::Deserializer::from_str(&text).into_iter::<Value>() {
        let vector = vector.unwrap();
        let write = match vector["queue"].as_str().unwrap() {
            "rq" => write_receive::<false>,
            "srq" => write_receive::<true>,
            _ => {
                parse_send(
                    &vector,
                    &SendWqe::parse(&hex(&vector["wqe"]), transport(&vector)).unwrap(),
                );
                write_send
            }
        };
        write(&vector, 0x00);
        write(&vector, 0xff);
        count += 1;
    }
    assert!(count > 0, "the file has no vector");
    println!("{count} vectors agree");
}
