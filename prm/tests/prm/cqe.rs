//! The CQE parser against literal bytes.

use mlx5_prm::cqe::{CompletionRing, Cqe, Error};
use mlx5_prm::{Cqe64, CqeOpcode, CqeSize, WqeOpcode};

use crate::hex;

/// A 64-byte entry that starts and ends with the given bytes.
fn entry(start: &str, end: &str) -> Vec<u8> {
    let (mut bytes, end) = (hex(start), hex(end));
    bytes.resize(64 - end.len(), 0);
    [bytes, end].concat()
}

/// An entry of QP 0x42 with counter 7, from its byte count and last two bytes.
fn completion(start: &str, byte_count: &str, last: &str) -> Vec<u8> {
    entry(start, &format!("000000ee 00000000 {byte_count} 00000000 00000000 10000042 0007 {last}"))
}

fn read(entry: &[u8]) -> String {
    Cqe::parse(entry).unwrap().to_string()
}

#[test]
fn each_kind_of_entry() {
    assert_eq!(
        read(&completion("", "00000020", "0000")),
        "REQ qpn 0x42 counter 0x7 RDMA_READ, 32 bytes"
    );
    assert_eq!(
        read(&completion("", "00000020", "0031")),
        "RESP_SEND_IMM qpn 0x42 counter 0x7 immediate 0xee, 32 bytes"
    );
    assert_eq!(
        read(&entry("", "9300 5204 0a000042 0007 00d0")),
        "REQ_ERR qpn 0x42 counter 0x7 SEND, LOCAL_PROT_ERR vendor 0x52 hardware 0x93"
    );
    assert_eq!(Cqe::parse(&entry("", "fff1")), Ok(Cqe::Invalid));
    assert_eq!(Cqe::parse(&entry("", "50")), Err(Error::UnsupportedOpcode(CqeOpcode::RESIZE_CQ)));
    assert_eq!(Cqe::parse(&[0; 65]), Err(Error::BadLength(65)));
}

#[test]
fn scattered_data_is_bounded_by_its_room() {
    let scattered = |entry: &[u8]| match Cqe::parse(entry)? {
        Cqe::Success { scattered, .. } => Ok(scattered.map(<[u8]>::to_vec)),
        other => panic!("{other:?}"),
    };
    assert_eq!(scattered(&completion("010203", "00000003", "0024")), Ok(Some(vec![1, 2, 3])));
    assert_eq!(scattered(&completion("010203", "00010003", "0024")), Ok(Some(vec![1, 2, 3])));
    assert_eq!(
        scattered(&completion("", "00000021", "0024")),
        Err(Error::ScatterOverrun { length: 33, room: 32 })
    );
    let wide = completion("", "00000040", "0028");
    assert_eq!(scattered(&[vec![9; 64], wide.clone()].concat()), Ok(Some(vec![9; 64])));
    assert_eq!(scattered(&wide), Err(Error::ScatterOverrun { length: 64, room: 0 }));
}

#[test]
fn a_block_takes_the_rest_from_the_completion_before_it() {
    let bytes = entry("0010 08 00 00000001  0020 0a 00 00000002", "1c");
    let Ok(Cqe::Compressed(block)) = Cqe::parse(&bytes) else { panic!() };
    let expand = |last| {
        let title = Cqe64::from_array(completion("", "00000020", last).try_into().unwrap());
        block
            .expand(&title)
            .map(|cqe| {
                (cqe.qpn().value(), cqe.wqe_counter(), cqe.wqe_opcode(), cqe.byte_cnt().get())
            })
            .collect::<Vec<_>>()
    };
    assert_eq!(
        expand("0000"),
        [(0x42, 0x10, WqeOpcode::RDMA_WRITE, 1), (0x42, 0x20, WqeOpcode::SEND, 2)]
    );
    assert_eq!(
        expand("0020").iter().map(|cqe| (cqe.1, cqe.3)).collect::<Vec<_>>(),
        [(8, 1), (9, 2)]
    );
    assert_eq!(Cqe::parse(&entry("", "7c")), Err(Error::BlockOverrun(8)));
}

#[test]
fn a_ring_knows_new_entries_by_owner_or_by_lap() {
    let bytes = [entry("", "0101"), entry("", "0200")].concat();
    let ring = CompletionRing::new(&bytes, CqeSize::BYTES_64).unwrap();
    let new = |ring: CompletionRing<'_>| {
        (0..6).filter(|&index| ring.get(index).unwrap().is_some()).collect::<Vec<_>>()
    };
    assert_eq!(new(ring), [1, 2, 5]);
    assert_eq!(new(ring.with_compression()), [2, 5]);
    assert_eq!(
        CompletionRing::new(&bytes[..64], CqeSize::BYTES_128).unwrap_err(),
        Error::BadRingSize(64)
    );
}
