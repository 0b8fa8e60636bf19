//! Strided keys.

use mlx5_prm::*;

use super::*;
use crate::end::RC;

/// Three rounds of 8 bytes in every 10 from offset 0, and of 3 in every 100 from offset 64.
fn map(end: &End, key: u32, len: u64, edit: Edit<WqeUmrRepeatBlockSeg>) -> Wqe {
    let mask = UmrMkeyMask::new().with_free(true).with_len(true).with_start_addr(true);
    let control = WqeUmrCtrlSeg::new().with_inline(true).with_mkey_mask(mask).with_klm_octowords(4);
    let header = (WqeUmrRepeatBlockSeg::new().with_op(KlmOperation::REPEAT).with_num_ent(2))
        .with_repeat_count(3)
        .with_byte_count(Bytes::new(11));
    let entry = |offset, len, stride| {
        (WqeUmrRepeatEntSeg::new().with_memkey(end.key).with_va(end.address(offset)))
            .with_byte_count(Bytes::new(len))
            .with_stride(Bytes::new(stride))
    };
    (Wqe::new(WqeOpcode::UMR).edit(|control| control.with_imm(key)))
        .with(control)
        .with(Mkc::new().with_len(len))
        .with(edit(header))
        .with([entry(0, 8, 10), entry(64, 3, 100), WqeUmrRepeatEntSeg::new()])
}

fn write(b: &End, key: u32, from: u64, len: u32) -> Wqe {
    let local = WqeDataSeg::new().with_lkey(key).with_addr(from).with_byte_count(Bytes::new(len));
    Wqe::new(WqeOpcode::RDMA_WRITE).with(b.remote(0)).with(local)
}

#[test]
fn every_range_of_a_strided_key_has_the_bytes_of_its_rounds() {
    let (_, mut a, b) = RC.pair();
    let (key, bytes) = (a.blank_key(|mkc| mkc), a.fill(0, 300));
    let round =
        |round: usize| [&bytes[10 * round..][..8], &bytes[64 + 100 * round..][..3]].concat();
    let whole = Vec::from_iter((0..3).flat_map(round));
    a.post(map(&a, key, 40, |header| header));
    assert_eq!(a.outcomes(), [(0, OK)]);
    for from in 0..whole.len() {
        let len = (whole.len() - from) as u32;
        a.post(write(&b, key, from as u64, len));
        assert_eq!((a.outcomes()[0].1, &b.bytes(0, len)[..]), (OK, &whole[from..]));
    }
    // The key's length reaches further than its rounds do.
    a.post(write(&b, key, 33, 1));
    assert_eq!(a.outcomes()[0].1, PROTECTION);
}

#[test]
fn a_header_that_contradicts_its_entries_fails_the_request() {
    let flaws: [Edit<WqeUmrRepeatBlockSeg>; 2] =
        [|header| header.with_num_ent(4), |header| header.with_byte_count(Bytes::new(12))];
    for flaw in flaws {
        let (_, mut a, _b) = RC.pair();
        a.post(map(&a, a.blank_key(|mkc| mkc), 33, flaw));
        assert_eq!(a.outcomes(), [(0, Some(CqeSyndrome::MW_BIND_ERR))]);
    }
}
