//! A walk over any ring reads each WQE as it would be read unwrapped.

#![no_main]

use mlx5_prm::wqe::{BLOCK_BYTES, SendRing, SendWqe, Transport};

libfuzzer_sys::fuzz_target!(|input: (Transport, u16, u8, &[u8])| {
    let (transport, start, blocks, bytes) = input;
    let bytes = &bytes[..bytes.len().checked_ilog2().map_or(0, |log| 1 << log)];
    let Ok(ring) = SendRing::new(bytes, transport) else { return };
    let mut expected = start;
    for (index, wqe) in ring.walk(start, start.wrapping_add(blocks.into())).flatten() {
        let mut unwrapped = bytes.to_vec();
        unwrapped.rotate_left(usize::from(index) * BLOCK_BYTES % bytes.len());
        assert_eq!((index, Ok(&wqe)), (expected, SendWqe::parse(&unwrapped, transport).as_ref()));
        expected = index.wrapping_add(wqe.blocks());
    }
    assert!(expected.wrapping_sub(start) <= blocks.into());
});
