//! An RDMA write built from arbitrary segments parses back to them.

#![no_main]

use mlx5_prm::wqe::{Address, Data, Operation, SEGMENT_BYTES, SendWqe, Transport};
use mlx5_prm::{
    Bytes, WqeAv, WqeCtrlSeg, WqeDataSeg, WqeInlineSeg, WqeOpcode, WqeRaddrSeg, u6, u10, u31,
};

#[derive(Debug, PartialEq, arbitrary::Arbitrary)]
enum Piece {
    Inline(Vec<u8>),
    Pointer { length: u31, lkey: u32, address: u64 },
}

#[derive(Debug, arbitrary::Arbitrary)]
struct Write {
    control: WqeCtrlSeg,
    av: Option<WqeAv>,
    remote: WqeRaddrSeg,
    pieces: Vec<Piece>,
}

/// `None` if it does not fit in one WQE.
fn build(write: &Write) -> Option<Vec<u8>> {
    let mut rest = Vec::new();
    rest.extend(write.av.iter().flat_map(|av| av.with_ext(true).to_array()));
    rest.extend(write.remote.to_array());
    for piece in &write.pieces {
        match *piece {
            Piece::Inline(ref bytes) => {
                let length = Bytes::new(u10::try_new(bytes.len().try_into().ok()?).ok()?);
                rest.extend(
                    WqeInlineSeg::new().with_is_inline(true).with_byte_count(length).to_array(),
                );
                rest.extend(bytes);
                rest.resize(rest.len().next_multiple_of(SEGMENT_BYTES), 0xff);
            }
            Piece::Pointer { length, lkey, address } => {
                let segment = WqeDataSeg::new().with_byte_count(Bytes::new(length.value()));
                rest.extend(segment.with_lkey(lkey).with_addr(address).to_array());
            }
        }
    }
    let ds = u6::try_new((1 + rest.len() / SEGMENT_BYTES).try_into().ok()?).ok()?;
    Some(
        [&write.control.with_opcode(WqeOpcode::RDMA_WRITE_IMM).with_ds(ds).to_array()[..], &rest]
            .concat(),
    )
}

libfuzzer_sys::fuzz_target!(|write: Write| {
    let Some(bytes) = build(&write) else { return };
    let wqe =
        SendWqe::parse(&bytes, if write.av.is_some() { Transport::Dc } else { Transport::Rc })
            .unwrap();
    assert_eq!(wqe.address(), write.av.map(|av| av.with_ext(true)).as_ref().map(Address::Long));
    assert_eq!(
        wqe.operation(),
        Operation::Write { remote: &write.remote, immediate: Some(write.control.imm()) }
    );
    let pieces = wqe.data().map(|piece| match piece {
        Data::Inline(bytes) => Piece::Inline(bytes.bytes().collect()),
        Data::Pointer(segment) => Piece::Pointer {
            length: u31::new(segment.byte_count().get()),
            lkey: segment.lkey(),
            address: segment.addr(),
        },
    });
    assert_eq!(pieces.collect::<Vec<_>>(), write.pieces);
});
