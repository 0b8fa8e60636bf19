//! Faults of the link, and runs from a seed.

use std::time::Duration;

use mlx5_prm::*;
use mlx5_sim::LinkFault;

use super::*;
use crate::end::{MTU, RC, Setup};
use crate::tap::Tap;

#[test]
fn a_cut_lets_exactly_its_packets_through() {
    let (_, mut a, b) = RC.pair();
    let sent = a.fill(0, 5 * MTU);
    b.function.add_link_fault(LinkFault::drop().after(3).repeated());
    a.post(a.put(&b, 0, 5 * MTU));
    assert_eq!(eventually(&mut a), [(0, RETRIES)]);
    assert_eq!(b.bytes(0, 5 * MTU), [&sent[..3 * MTU as usize], &[0; 2 * MTU as usize]].concat());
    assert_eq!(b.query_qp(b.qpn).next_rcv_psn().value(), 3);
}

#[test]
fn without_responses_a_request_fails_although_it_took_effect() {
    let (_, mut a, b) = RC.pair();
    a.function.add_link_fault(LinkFault::drop().only_responses().repeated());
    a.post(a.increment(&b, 0, 0));
    assert_eq!((eventually(&mut a), b.word(0)), (vec![(0, RETRIES)], 1));
    let traffic = a.function.traffic();
    assert_eq!((traffic.packets, traffic.faults), (16, 8));
}

#[test]
fn a_mended_link_carries_the_retry() {
    let (_, mut a, b) = RC.pair();
    a.function.add_link_fault(LinkFault::drop().repeated());
    a.post(a.put(&b, 0, 8));
    assert_eq!(a.outcomes(), []);
    a.function.clear_link_faults();
    assert_eq!(eventually(&mut a), [(0, OK)]);
}

#[test]
fn a_delay_takes_its_time() {
    let (fabric, mut a, b) = RC.pair();
    a.function.add_link_fault(LinkFault::delay(Duration::from_micros(5)).repeated());
    a.post(a.put(&b, 0, 8));
    fabric.advance(Duration::from_micros(9));
    assert_eq!(a.outcomes(), []);
    fabric.advance(Duration::from_micros(1));
    assert_eq!(a.outcomes(), [(0, OK)]);
}

#[test]
fn corruption_changes_one_byte_and_nobody_notices() {
    let (_, mut a, b) = RC.pair();
    let held = b.fill(0, 2 * MTU);
    a.function.add_link_fault(LinkFault::corrupt());
    a.post(a.get(&b, 0, 2 * MTU));
    assert_eq!(a.outcomes(), [(0, OK)]);
    assert_eq!(a.bytes(0, 2 * MTU).iter().zip(held).filter(|(got, want)| *got != want).count(), 1);
}

#[test]
fn a_port_that_is_down_passes_nothing_either_way() {
    let (_, mut a, mut b) = RC.pair();
    b.function.set_port_up(false);
    a.post(a.increment(&b, 0, 8));
    b.post(b.increment(&a, 0, 8));
    assert_eq!((a.outcomes(), a.word(0), b.word(0)), (vec![], 0, 0));
    b.function.set_port_up(true);
    assert_eq!((eventually(&mut a), b.outcomes()), (vec![(0, OK)], vec![(0, OK)]));
    assert_eq!(b.event_types(), [EventType::PORT_CHANGE; 2]);
}

#[test]
fn a_peer_that_leaves_the_fabric_is_silent() {
    let (_, mut a, b) = RC.pair();
    a.post(a.put(&b, 0, 8));
    drop(b);
    assert_eq!(eventually(&mut a), [(0, RETRIES)]);
}

/// Runs mixed traffic both ways over a bad link, checks all of it, and gives the capture.
fn stormy(seed: u64) -> Vec<u8> {
    const ROUNDS: u16 = 8;
    let qp = |qpc: Qpc| qpc.with_dp_ordering(DpOrdering::OOO_RW).with_rnr_retry(u3::new(7));
    let (fabric, a, b) = Setup { seed, qp, ..RC }.pair();
    let tap = Tap::on(&fabric);
    let late = LinkFault::delay(Duration::from_micros(30));
    for fault in [LinkFault::drop(), LinkFault::duplicate(), late] {
        a.function.add_link_fault(fault.one_in(16));
    }
    let mut ends = [a, b];
    let mut expected = Vec::new();
    for (round, side) in (0..u64::from(ROUNDS)).flat_map(|round| [(round, 0), (round, 1)]) {
        let [near, far] = ends.get_disjoint_mut([side, 1 - side]).unwrap();
        let [write, read, send] = [1, 2, 3].map(|n| (2 * round + side as u64) << 14 | n << 12);
        let len = 1 + round as u32 * 500;
        expected.push((1 - side, write, near.fill(write, len)));
        expected.push((side, read, far.fill(read, len)));
        expected.push((1 - side, send, near.fill(send, len)));
        expected.push((side, 8 + 8 * round, round.to_be_bytes().into()));
        far.receive(far.local(send, len));
        near.post(near.put(far, write, len));
        near.post(near.get(far, read, len));
        near.post(near.increment(far, 0, 8 + 8 * round));
        near.post(near.send(send, len));
    }
    for end in &mut ends {
        while fabric.skip_to_timer() {}
        let cqes = end.poll();
        for (opcode, count) in [(CqeOpcode::REQ, 4 * ROUNDS), (CqeOpcode::RESP_SEND, ROUNDS)] {
            let counters = cqes.iter().filter(|cqe| cqe.opcode() == opcode).map(Cqe64::wqe_counter);
            assert!(counters.eq(0..count), "seed {seed}: {cqes:?}");
        }
        assert_eq!(end.word(0), u64::from(ROUNDS));
        blameless(end);
    }
    for (side, offset, bytes) in expected {
        assert!(ends[side].bytes(offset, bytes.len() as u32) == bytes, "seed {seed}, {offset:#x}");
    }
    tap.file()
}

#[test]
fn everything_arrives_once_over_a_bad_link_and_the_seed_decides_how() {
    let runs = Vec::from_iter((0..24).map(stormy));
    assert!(runs.windows(2).all(|pair| pair[0] != pair[1]));
    assert!(runs[7] == stormy(7));
}

#[test]
fn under_roce_v2_the_code_point_comes_from_the_dscp_field() {
    let profile = || mlx5_sim::Profile::cx8().with_link_layer(mlx5_sim::LinkLayer::Ethernet);
    let (_, mut a, b) = crate::end::Setup { profile, ..RC }.pair();
    let lossless = |to: &End| to.path().with_dscp(u6::new(26));
    a.reset_qp();
    a.connect_to(b.qpn, lossless(&b));
    a.function.add_link_fault(LinkFault::drop().repeated().except_dscp(26));
    let sent = a.fill(0, 8);
    a.post(a.put(&b, 0, 8));
    assert_eq!((a.outcomes(), b.bytes(0, 8)), (vec![], sent), "only the acknowledgement is lost");
}
