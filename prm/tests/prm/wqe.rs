//! The WQE parser against literal bytes.

use mlx5_prm::wqe::*;
use mlx5_prm::{Klm, WqeOpcode};
use proptest::prelude::*;

use crate::{hex, seeded};

const REMOTE: &str = "00000000 00001000 00000077 00000000";
const POINTER: &str = "00000008 00000055 00000000 00002000";
const SHORT_AV: &str = "00000000 0000abcd 00000099 00000005";

/// A WQE of QP 0x42 whose `ds` covers exactly `segments`.
fn wqe(opmod_and_opcode: [u8; 2], segments: &[&str]) -> Vec<u8> {
    let ([opmod, opcode], rest) = (opmod_and_opcode, hex(&segments.concat()));
    let ds = 1 + rest.len() / 16;
    [hex(&format!("{opmod:02x}0007{opcode:02x} 000042{ds:02x} 00000000 000000ee")), rest].concat()
}

/// The text after the control segment's.
fn read(bytes: &[u8], transport: Transport) -> String {
    let text = SendWqe::parse(bytes, transport).unwrap().to_string();
    text.split_once(", ").map_or(String::new(), |(_, rest)| rest.to_owned())
}

#[test]
fn the_control_segment_is_spelt_out() {
    let bytes = hex("00123400 00004201 0000008a 00000000");
    assert_eq!(
        SendWqe::parse(&bytes, Transport::Dc).unwrap().to_string(),
        "NOP qpn 0x42 index 0x1234 ds 1 signalled solicited fence SMALL_AND_FENCE"
    );
}

#[test]
fn every_connected_operation() {
    let (remote, pointer) = ("remote 0x1000 rkey 0x77", "8 bytes at 0x2000 lkey 0x55");
    let two = "00000000 00000001 00000000 00000002";
    let four = "00000001 00000002 00000003 00000004";
    let cases: [(_, &[&str], _); 12] = [
        ([0, 0x0a], &[POINTER], pointer.to_owned()),
        ([0, 0x0b], &[], "immediate 0xee".to_owned()),
        ([0, 0x01], &[], "invalidate 0xee".to_owned()),
        ([0, 0x08], &[REMOTE], remote.to_owned()),
        ([0, 0x09], &[REMOTE], format!("{remote}, immediate 0xee")),
        ([0, 0x10], &[REMOTE, POINTER, POINTER], format!("{remote}, {pointer}, {pointer}")),
        ([0, 0x11], &[REMOTE, two, POINTER], format!("{remote}, compare 0x2 swap 0x1, {pointer}")),
        ([0, 0x12], &[REMOTE, two], format!("{remote}, add 0x1")),
        ([8, 0x14], &[REMOTE, four], format!("{remote}, 4-byte compare 0x2/0x4 swap 0x1/0x3")),
        (
            [9, 0x14],
            &[REMOTE, two, four],
            format!("{remote}, 8-byte compare 0x2/0x300000004 swap 0x1/0x100000002"),
        ),
        ([8, 0x15], &[REMOTE, four], format!("{remote}, 4-byte add 0x1 boundary 0x2")),
        ([9, 0x15], &[REMOTE, two], format!("{remote}, 8-byte add 0x1 boundary 0x2")),
    ];
    for (opcode, segments, expected) in cases {
        assert_eq!(read(&wqe(opcode, segments), Transport::Rc), expected);
    }
}

#[test]
fn inline_data_is_padded_and_pointers_may_follow() {
    let inline = "8000000d 01020304 05060708 090a0b0c 0dffffff ffffffff ffffffff ffffffff";
    let bytes = wqe([0, 0x0a], &[inline, POINTER]);
    assert_eq!(
        read(&bytes, Transport::Rc),
        "13 bytes inline 0102030405060708090a0b0c0d, 8 bytes at 0x2000 lkey 0x55"
    );
    assert_eq!(SendWqe::parse(&bytes, Transport::Rc).unwrap().payload_len(), 21);
}

#[test]
fn a_byte_count_of_zero_is_two_gibibytes() {
    let bytes = wqe([0, 0x0a], &["00000000 00000055 00000000 00002000"]);
    assert_eq!(SendWqe::parse(&bytes, Transport::Rc).unwrap().payload_len(), 1 << 31);
}

#[test]
fn each_transports_address() {
    let long = "00000011 00000000 80000099 0000c001 00000000 020000000001 0040 00000000 00000000 00000000 0000ffff 0a000001";
    let ethernet = "00000000 00000000 00000000 0003aabb cc000000 00000000 00000000 00000000";
    let cases = [
        (Transport::Dc, SHORT_AV, "to 0x99 key 0xabcd lid 0x5"),
        (Transport::Ud, long, "to 0x99 key 0x1100000000 mac 02:00:00:00:00:01 gid ::ffff:10.0.0.1"),
        (Transport::Xrc, "00000033 00000000 00000000 00000000", "to srq 0x33"),
        (Transport::Ethernet, ethernet, "headers 3 bytes inline aabbcc"),
    ];
    for (transport, address, expected) in cases {
        assert_eq!(
            read(&wqe([0, 0x0a], &[address, POINTER]), transport),
            format!("{expected}, 8 bytes at 0x2000 lkey 0x55")
        );
    }
}

#[test]
fn a_umr_has_its_mask_context_and_translations() {
    let control = format!("80000000 00010000 00000000 20000001 {}", "00".repeat(32));
    let context = format!("40000000 {}", "00".repeat(60));
    let bytes = wqe([0, 0x25], &[&control, &context, POINTER]);
    assert!(
        read(&bytes, Transport::Rc)
            .starts_with("mkey 0xee, sets free len from mkc { free: 1, .. }")
    );
    let operation = SendWqe::parse(&bytes, Transport::Rc).unwrap().operation();
    let Operation::Umr { translations: Translations::Inline(entries), .. } = operation else {
        panic!("{operation:?}")
    };
    assert_eq!(entries.entries::<Klm>().map(|klm| klm.mkey()).collect::<Vec<_>>(), [0x55]);
}

#[test]
fn each_malformed_wqe_has_its_error() {
    let inline = "8000000d 00000000 00000000 00000000";
    let cases = [
        (vec![0; 15], Error::Truncated { needed: 16, available: 15 }),
        (vec![0; 64], Error::MissingSegment("wqe_ctrl_seg")),
        (wqe([0, 0x08], &[REMOTE])[..31].to_vec(), Error::Truncated { needed: 32, available: 31 }),
        // What follows `ds` is left from an older WQE.
        ([wqe([0, 0x08], &[]), hex(REMOTE)].concat(), Error::MissingSegment("wqe_raddr_seg")),
        (wqe([0, 0x0a], &[inline]), Error::InlineOverrun { length: 13, available: 12 }),
        (wqe([0, 0x10], &[REMOTE, inline, inline]), Error::UnexpectedInline(WqeOpcode::RDMA_READ)),
        (wqe([10, 0x15], &[REMOTE, REMOTE]), Error::UnsupportedAtomicSize(10)),
        (wqe([0, 0x77], &[]), Error::UnsupportedOpcode(WqeOpcode::from_raw(0x77))),
    ];
    for (bytes, error) in cases {
        assert_eq!(SendWqe::parse(&bytes, Transport::Rc), Err(error));
    }
}

/// A ring of `blocks` blocks with `wqe` at `index`.
fn ring(blocks: usize, index: u16, wqe: &[u8]) -> Vec<u8> {
    let mut ring = wqe.to_vec();
    ring.resize(blocks * BLOCK_BYTES, 0);
    ring.rotate_right(usize::from(index) % blocks * BLOCK_BYTES);
    ring
}

#[test]
fn operands_may_straddle_the_end_of_the_ring() {
    let operands = "00000000 00000001 00000000 00000002 00000000 00000003 00000000 00000004";
    let bytes = ring(4, 3, &wqe([9, 0x14], &[SHORT_AV, REMOTE, operands, POINTER]));
    let operation = SendRing::new(&bytes, Transport::Dc).unwrap().get(3).unwrap().operation();
    let expected =
        Atomic::MaskedCompareSwap { bytes: 8, swap: 1, compare: 2, swap_mask: 3, compare_mask: 4 };
    assert!(matches!(operation, Operation::Atomic { atomic, .. } if atomic == expected));
}

#[test]
fn a_walk_crosses_the_ring_and_the_index_wrap() {
    let mut long = wqe([0, 0x0a], &[POINTER; 4]);
    long.resize(2 * BLOCK_BYTES, 0);
    let bytes = ring(4, 0xffff, &[long, wqe([0, 0x00], &[])].concat());
    let ring = SendRing::new(&bytes, Transport::Rc).unwrap();
    let indices =
        |end| ring.walk(0xffff, end).map(|step| step.map(|(index, _)| index)).collect::<Vec<_>>();
    assert_eq!(indices(2), [Ok(0xffff), Ok(1)]);
    assert_eq!(indices(0), [Err(Error::PastProducer(0xffff))]);
    assert_eq!(indices(9), [Ok(0xffff), Ok(1), Err(Error::MissingSegment("wqe_ctrl_seg"))]);
    assert_eq!(SendRing::new(&bytes[..192], Transport::Rc).unwrap_err(), Error::BadRingSize(192));
}

#[test]
fn a_receive_ends_at_its_terminator() {
    let bytes = hex(&[
        "00000009 00000000 00000000 00000000",
        POINTER,
        "00000000 00000100 00000000 00000000",
        POINTER,
    ]
    .concat());
    let shared = ReceiveWqe::parse(&bytes, ReceiveQueue::Shared).unwrap();
    assert_eq!(
        (shared.to_string(), shared.capacity()),
        ("RECEIVE next 0x9, 8 bytes at 0x2000 lkey 0x55".to_owned(), 8)
    );
    let own = |index| {
        ReceiveWqe::parse_in_ring(&bytes, 16, index, ReceiveQueue::Own).unwrap().buffers().len()
    };
    assert_eq!([own(0xfffd), own(0xfffe)], [1, 0]);
    assert_eq!(ReceiveWqe::parse(&bytes[..24], ReceiveQueue::Own), Err(Error::BadStride(24)));
    assert_eq!(
        ReceiveWqe::parse_in_ring(&bytes, 0, 0, ReceiveQueue::Own),
        Err(Error::BadStride(0))
    );
}

#[test]
fn a_copy_has_no_address_on_any_transport_and_only_one_engine_is_known() {
    let segments =
        ["00000000 00000011 00000000 00000040", POINTER, "00000008 00000066 00000000 00003000"];
    for transport in [Transport::Rc, Transport::Dc] {
        assert_eq!(
            read(&wqe([1, 0x2f], &segments), transport),
            "copy 8 bytes at 0x2000 lkey 0x55 to 8 bytes at 0x3000 lkey 0x66"
        );
    }
    let parsed = |bytes: Vec<u8>| SendWqe::parse(&bytes, Transport::Rc).map(drop);
    assert_eq!(parsed(wqe([2, 0x2f], &segments)), Err(Error::UnsupportedOpcode(WqeOpcode::MMO)));
    assert_eq!(parsed(wqe([1, 0x2f], &segments[..2])), Err(Error::MissingSegment("wqe_data_seg")));
}

#[test]
fn the_rows_of_a_strided_key_are_spelt_out() {
    const ZEROS: &str = "00000000 00000000 00000000 00000000";
    let start = [&["80000000 00040000 00000000 00000000"][..], &[ZEROS; 6]].concat();
    let rows = [
        "00000008 00000400 00000003 00000001",
        "000a0008 00000055 00000000 00002000",
        ZEROS,
        ZEROS,
    ];
    let text = read(&wqe([0, 0x25], &[&start[..], &rows].concat()), Transport::Rc);
    assert!(text.ends_with(", 3 rounds, 8 bytes of every 10 from 0x2000 lkey 0x55"), "{text}");
}

proptest! {
    #![proptest_config(proptest::test_runner::Config { cases: 2000, ..seeded() })]

    #[test]
    fn wrapping_never_changes_the_reading(
        opcode in prop::sample::select(&[0, 1, 8, 9, 0xa, 0xb, 0x10, 0x11, 0x12, 0x14, 0x15, 0x25][..]),
        (opmod, ds, index) in (8..10_u8, 0..17_u8, any::<u16>()),
        mut bytes in prop::collection::vec(prop::sample::select(&[0, 0, 0, 0x15, 0x80][..]), 256),
        transport in prop::sample::select(&[Transport::Rc, Transport::Ud, Transport::Xrc, Transport::Ethernet][..]),
    ) {
        (bytes[0], bytes[3], bytes[7]) = (opmod, opcode, ds);
        let wrapped = ring(4, index, &bytes);
        let (flat, wrapped) = (SendWqe::parse(&bytes, transport), SendRing::new(&wrapped, transport).unwrap().get(index));
        prop_assert_eq!(&flat, &wrapped);
        prop_assert_eq!(flat.map(|wqe| wqe.to_string()), wrapped.map(|wqe| wqe.to_string()));
    }
}
