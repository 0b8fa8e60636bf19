//! Memory keys in use.

use mlx5_prm::zerocopy::IntoBytes;
use mlx5_prm::*;

use super::*;
use crate::end::{MTU, RC};
use crate::scene::{DATA, UMEM};

/// Keys that do not give the end's QP the first 8 bytes of its data, though they have every right.
const UNUSABLE: [fn(&End) -> u32; 7] = [
    |end| end.key ^ 1,
    |end| end.key + 0x100,
    |end| end.create_key(|mkc| mkc.with_pd(end.run(&AllocPdIn::new()).unwrap().pd())),
    |end| end.create_key(|mkc| mkc.with_qpn(u24::new(0xabc))),
    |end| end.create_key(|mkc| mkc.with_len(DATA + 7)),
    |end| end.create_key(|mkc| mkc.with_start_addr(end.address(4096))),
    |end| {
        let key = end.create_key(|mkc| mkc);
        end.run(&DestroyMkeyIn::new().with_mkey_index(Mkey::new().with_key(key).index())).unwrap();
        key
    },
];

/// A write, a read and an atomic, each with the rights that it cannot do without: local, remote.
const OPERATIONS: [(WqeOpcode, Edit<Mkc>, Edit<Mkc>); 3] = [
    (WqeOpcode::RDMA_WRITE, |mkc| mkc.with_lr(false), |mkc| mkc.with_rw(false)),
    (WqeOpcode::RDMA_READ, |mkc| mkc.with_lw(false), |mkc| mkc.with_rr(false)),
    (WqeOpcode::ATOMIC_FA, |mkc| mkc.with_lw(false), |mkc| mkc.with_a(false)),
];

fn request(opcode: WqeOpcode, local: WqeDataSeg, remote: WqeRaddrSeg) -> Wqe {
    let wqe = Wqe::new(opcode).with(remote);
    match opcode {
        WqeOpcode::ATOMIC_FA => wqe.with(WqeAtomicSeg::new().with_swap_add(1)).with(local),
        _ => wqe.with(local),
    }
}

/// Each unusable key, and then one that lacks a right.
fn bad_key(end: &End, case: usize, without_right: Edit<Mkc>) -> u32 {
    UNUSABLE.get(case).map_or_else(|| end.create_key(without_right), |key| key(end))
}

#[test]
fn a_bad_local_key_is_a_protection_error() {
    for (opcode, without_right, _) in OPERATIONS {
        for case in 0..=UNUSABLE.len() {
            let (_, mut a, b) = RC.pair();
            let (before, key) = (a.fill(0, 8), bad_key(&a, case, without_right));
            a.post(request(opcode, a.local(0, 8).with_lkey(key), b.remote(0)));
            assert_eq!(a.outcomes(), [(0, PROTECTION)], "{opcode}, key {case}");
            assert_eq!((a.bytes(0, 8), b.state()), (before, QpState::RTS));
        }
    }
}

#[test]
fn a_bad_remote_key_stops_both_ends_and_moves_no_byte() {
    for (opcode, _, without_right) in OPERATIONS {
        for case in 0..=UNUSABLE.len() {
            let (_, mut a, b) = RC.pair();
            let (before, key) = ((a.fill(0, 8), b.fill(0, 8)), bad_key(&b, case, without_right));
            a.post(request(opcode, a.local(0, 8), b.remote(0).with_rkey(key)));
            assert_eq!(a.outcomes(), [(0, REMOTE_ACCESS)], "{opcode}, key {case}");
            assert_eq!((a.bytes(0, 8), b.bytes(0, 8)), before);
            assert_eq!((a.state(), b.state()), (QpState::ERR, QpState::ERR));
            assert_eq!(b.event_types(), [EventType::WQ_ACCESS_ERROR]);
        }
    }
}

#[test]
fn a_bad_receive_key_is_reported_at_both_ends() {
    for case in 0..=UNUSABLE.len() {
        let (_, mut a, mut b) = RC.pair();
        b.receive(b.local(0, 8).with_lkey(bad_key(&b, case, |mkc| mkc.with_lw(false))));
        a.post(a.send(0, 8));
        assert_eq!(
            (a.outcomes(), b.outcomes()),
            (vec![(0, REMOTE_OPERATION)], vec![(0, PROTECTION)])
        );
    }
}

#[test]
fn a_long_write_is_checked_whole_at_its_first_packet() {
    let (_, mut a, b) = RC.pair();
    let offset = UMEM - DATA - u64::from(3 * MTU);
    a.fill(0, 3 * MTU + 1);
    a.post(request(WqeOpcode::RDMA_WRITE, a.local(0, 3 * MTU + 1), b.remote(offset)));
    assert_eq!((a.outcomes(), b.word(offset)), (vec![(0, REMOTE_ACCESS)], 0));
}

#[test]
fn an_empty_write_or_read_needs_no_key() {
    let (_, mut a, _b) = RC.pair();
    for opcode in [WqeOpcode::RDMA_WRITE, WqeOpcode::RDMA_READ] {
        a.post(Wqe::new(opcode).with(WqeRaddrSeg::new()));
    }
    assert_eq!(a.outcomes(), [(0, OK), (1, OK)]);
}

#[test]
fn a_good_key_does_not_reach_unmapped_memory() {
    let (_, mut a, b) = RC.pair();
    b.function.unmap(b.address(0), 4096);
    a.post(a.put(&b, 0, 8));
    assert_eq!(a.outcomes(), [(0, REMOTE_ACCESS)]);

    let (_, mut a, b) = RC.pair();
    a.function.unmap(a.address(0), 4096);
    a.post(a.put(&b, 0, 8));
    assert_eq!(a.outcomes(), [(0, PROTECTION)]);
}

fn through(a: &End, key: u32) -> Wqe {
    request(WqeOpcode::RDMA_WRITE, a.local(0, 8), WqeRaddrSeg::new().with_rkey(key))
}

#[test]
fn a_key_works_from_its_umr_until_the_peer_invalidates_it() {
    let (_, mut a, mut b) = RC.pair();
    let (sent, key) = (a.fill(0, 8), b.blank_key(|mkc| mkc));
    b.post(b.bind(key, b.key, 4));
    assert_eq!(b.outcomes(), [(0, OK)]);
    b.receive(b.local(8, 8));
    a.post(through(&a, key));
    a.post(Wqe::new(WqeOpcode::SEND_INVAL).edit(|control| control.with_imm(key)));
    a.post(through(&a, key));
    assert_eq!(a.outcomes(), [(0, OK), (1, OK), (2, REMOTE_ACCESS)]);
    let cqe = b.poll()[0];
    assert_eq!((cqe.opcode(), cqe.imm_inval_pkey()), (CqeOpcode::RESP_SEND_INV, key));
    assert_eq!(b.bytes(0, 8), sent);
}

#[test]
fn a_wqe_that_could_race_with_its_keys_umr_needs_a_small_fence() {
    for (fence, waits, races) in [
        (FenceMode::NONE, false, true),
        (FenceMode::FENCE, false, true),
        (FenceMode::INITIATOR_SMALL, false, false),
        (FenceMode::NONE, true, false),
    ] {
        let (fabric, mut a, b) = RC.pair();
        let key = a.blank_key(|mkc| mkc);
        a.post(a.bind(key, a.key, 4));
        if waits {
            fabric.run_until_idle();
        }
        let source = a.local(0, 8).with_lkey(key).with_addr(0);
        let write = request(WqeOpcode::RDMA_WRITE, source, b.remote(0));
        a.post(write.edit(|control| control.with_fm(fence)));
        assert_eq!(a.outcomes(), [(0, OK), (3, OK)]);
        if races { violated(&a, "no small fence") } else { blameless(&a) }
    }
}

#[test]
fn only_a_key_that_allows_it_can_be_invalidated_by_the_peer() {
    let (_, mut a, mut b) = RC.pair();
    b.receive(b.local(0, 8));
    a.post(Wqe::new(WqeOpcode::SEND_INVAL).edit(|control| control.with_imm(b.key)));
    assert_eq!(a.outcomes(), [(0, REMOTE_ACCESS)]);
    assert_eq!(b.outcomes(), [(0, Some(CqeSyndrome::LOCAL_ACCESS_ERR))]);
}

#[test]
fn a_bad_umr_has_the_syndromes_of_real_cards() {
    let cases: [(Edit<Mkc>, u16, [u8; 4]); 4] = [
        (|mkc| mkc.with_umr_en(false), 4, [0x08, 0, 0x78, 0x06]),
        (|mkc| mkc.with_free(false), 4, [0x08, 0, 0x78, 0x06]),
        (|mkc| mkc, 8, [0x0f, 0, 0x78, 0x06]),
        (|mkc| mkc, 3, [0x86, 0, 0x68, 0x02]),
    ];
    for (edit, octowords, syndromes) in cases {
        let (_, mut a, _b) = RC.pair();
        a.post(a.bind(a.blank_key(edit), a.key, octowords));
        assert_eq!(a.poll()[0].as_bytes()[52..56], syndromes);
    }
}

#[test]
fn a_key_that_leads_to_itself_leads_nowhere() {
    let (_, mut a, mut b) = RC.pair();
    let key = b.blank_key(|mkc| mkc);
    b.post(b.bind(key, key, 4));
    assert_eq!(b.outcomes(), [(0, OK)]);
    a.post(through(&a, key));
    assert_eq!(a.outcomes(), [(0, REMOTE_ACCESS)]);
}
