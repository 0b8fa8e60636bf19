//! What the model reorders, and what it never does.

use mlx5_prm::*;

use super::*;
use crate::end::{MTU, RC, Setup};

const SEEDS: u64 = 12;
const UNORDERED: Setup = Setup { qp: |qpc| qpc.with_dp_ordering(DpOrdering::OOO_RW), ..RC };

fn write(value: u64, remote: WqeRaddrSeg) -> Wqe {
    Wqe::new(WqeOpcode::RDMA_WRITE).with(remote).inline(&value.to_ne_bytes())
}

/// Whether, under some seed, a write with this fence is overtaken by the one before it.
fn overtaken(setup: Setup, fence: FenceMode, prepare: fn(&End, &End) -> [u32; 2]) -> bool {
    (0..SEEDS).any(|seed| {
        let (_, mut a, b) = Setup { seed, ..setup }.pair();
        let [first, second] = prepare(&a, &b).map(|key| b.remote(0).with_rkey(key));
        a.post(write(1, first));
        a.post(write(2, second).edit(|control| control.with_fm(fence)));
        assert_eq!(a.outcomes(), [(0, OK), (1, OK)]);
        b.word(0) == 1
    })
}

#[test]
fn writes_pass_each_other_only_above_level_0_and_without_strong_ordering() {
    let plain = |_: &End, b: &End| [b.key; 2];
    assert!(!overtaken(RC, FenceMode::NONE, plain));
    assert!(overtaken(UNORDERED, FenceMode::NONE, plain));
    assert!(overtaken(UNORDERED, FenceMode::SMALL_AND_FENCE, plain));
    assert!(!overtaken(UNORDERED, FenceMode::STRONG_ORDERING, plain));
}

#[test]
fn adaptive_routing_reorders_unless_the_level_is_forced() {
    let routed = |a: &End, b: &End| {
        [a, b].iter().for_each(|end| end.function.set_adaptive_routing(true));
        [b.key; 2]
    };
    assert!(overtaken(RC, FenceMode::NONE, routed));
    let forced = Setup { qp: |qpc| qpc.with_dp_ordering_force(true), ..RC };
    assert!(!overtaken(forced, FenceMode::NONE, routed));
}

#[test]
fn a_strict_key_stays_behind_relaxed_ones() {
    fn relaxed(end: &End) -> u32 {
        end.create_key(|mkc| mkc.with_relaxed_ordering_write(true))
    }
    assert!(overtaken(RC, FenceMode::NONE, |_, b| [relaxed(b); 2]));
    assert!(!overtaken(RC, FenceMode::NONE, |_, b| [relaxed(b), b.key]));
}

#[test]
fn a_read_sees_earlier_writes_and_without_a_fence_later_ones() {
    for (fence, seen) in [(FenceMode::NONE, 2), (FenceMode::FENCE, 1)] {
        let (_, mut a, b) = RC.pair();
        a.post(write(1, b.remote(0)));
        a.post(a.get(&b, 0, 8));
        a.post(write(2, b.remote(0)).edit(|control| control.with_fm(fence)));
        assert_eq!((a.outcomes().len(), a.word(0)), (3, seen));
    }
}

#[test]
fn a_completion_never_comes_before_data_although_the_last_byte_may() {
    let mut last_came_early = false;
    for seed in 0..SEEDS {
        let (fabric, mut a, mut b) = Setup { seed, ..RC }.pair();
        b.function.set_scrambled_messages(true);
        let sent = a.fill(0, 8 * MTU);
        b.receive(b.local(0, 8));
        a.post(a.put(&b, 0, 8 * MTU));
        while fabric.step() {
            let landed = b.bytes(0, 8 * MTU);
            last_came_early |= landed != sent && landed.ends_with(&sent[sent.len() - 8..]);
            assert!(a.peek().is_none() || landed == sent);
        }
        let sent = a.fill(8192, 8 * MTU);
        a.post(a.put(&b, 8192, 8 * MTU));
        a.post(Wqe::new(WqeOpcode::SEND));
        while b.peek().is_none() {
            assert!(fabric.step());
        }
        assert!(b.bytes(8192, 8 * MTU) == sent);
    }
    assert!(last_came_early);
}

#[test]
fn only_the_highest_level_takes_shared_wqes_out_of_order() {
    let levels: [(Edit<Qpc>, bool); 2] =
        [(UNORDERED.qp, true), (|qpc| qpc.with_dp_ordering(DpOrdering::OOO_ALL), false)];
    for (qp, in_order) in levels {
        let (_, mut a, mut b) = Setup { qp, rmp: Some(WqType::LINKED_LIST), ..RC }.pair();
        for len in 1..=16 {
            b.receive(b.local(0, 16));
            a.post(a.send(0, len));
        }
        let cqes = b.poll();
        assert!(cqes.iter().map(|cqe| cqe.byte_cnt().get()).eq(1..=16));
        assert_eq!(cqes.iter().map(Cqe64::wqe_counter).eq(0..16), in_order);
    }
}
