//! Receive queues that are too short, dry or broken.

use std::time::Duration;

use mlx5_prm::zerocopy::IntoBytes;
use mlx5_prm::*;
use mlx5_sim::LinkFault;

use super::*;
use crate::end::{MTU, RC, Setup};
use crate::scene::ENTRIES;
use crate::tap::{Tap, opcode};

const SHARED: Setup = Setup { rmp: Some(WqType::LINKED_LIST), ..RC };

#[test]
fn a_message_longer_than_its_buffer_fails_at_both_ends() {
    let (_, mut a, mut b) = RC.pair();
    (0..2).for_each(|_| b.receive(b.local(0, MTU + 8)));
    a.fill(0, 2 * MTU);
    a.post(a.send(0, MTU + 9));
    assert_eq!(a.outcomes(), [(0, REMOTE_INVALID)]);
    assert_eq!(b.outcomes(), [(0, LENGTH), (1, FLUSHED)]);
    assert_eq!(b.word((MTU + 8).into()), 0);
}

#[test]
fn rnr_retries_wait_as_the_responder_asks_and_run_out() {
    let qp = |qpc: Qpc| qpc.with_rnr_retry(u3::new(2)).with_min_rnr_nak(u5::new(14));
    let (fabric, mut a, b) = Setup { qp, ..RC }.pair();
    let tap = Tap::on(&fabric);
    a.post(a.send(0, 8));
    assert_eq!(eventually(&mut a), [(0, Some(CqeSyndrome::RNR_RETRY_EXC_ERR))]);
    assert_eq!(tap.packets(), [(opcode::SEND_ONLY, 0), (opcode::ACKNOWLEDGE, 0)].repeat(3));
    assert_eq!((fabric.now(), b.state()), (2 * Duration::from_micros(1280), QpState::RTS));
}

#[test]
fn seven_rnr_retries_never_run_out_and_hold_back_later_requests() {
    let (fabric, mut a, mut b) = Setup { qp: |qpc| qpc.with_rnr_retry(u3::new(7)), ..RC }.pair();
    let sent = a.fill(0, 3 * MTU + 8);
    let write = a.put(&b, 0, 3 * MTU);
    a.post(write.edit(|control| control.with_opcode(WqeOpcode::RDMA_WRITE_IMM).with_imm(9)));
    a.post(a.put(&b, (3 * MTU).into(), 8));
    fabric.advance(Duration::from_millis(1));
    assert_eq!((a.outcomes(), b.word((3 * MTU).into())), (vec![], 0));
    b.receive(b.local(0, 8));
    assert_eq!(eventually(&mut a), [(0, OK), (1, OK)]);
    let cqes = b.poll();
    let seen = cqes.iter().map(|cqe| (cqe.opcode(), cqe.imm_inval_pkey(), cqe.byte_cnt().get()));
    assert_eq!(Vec::from_iter(seen), [(CqeOpcode::RESP_WR_IMM, 9, 3 * MTU)]);
    assert_eq!(b.bytes(0, 3 * MTU + 8), sent);
}

#[test]
fn a_receive_record_beyond_the_ring_stops_the_queue() {
    for (setup, event) in [(RC, EventType::WQ_CATAS_ERROR), (SHARED, EventType::SRQ_CATAS_ERROR)] {
        let (_, mut a, b) = setup.pair();
        b.set_receive_record(ENTRIES as u16 + 1);
        a.post(a.send(0, 8));
        assert_eq!(a.outcomes(), [(0, REMOTE_OPERATION)]);
        assert_eq!((b.event_types()[0], b.state()), (event, QpState::ERR));
        violated(&b, "more WQEs than the ring holds");
    }
}

#[test]
fn a_list_is_followed_by_its_links_which_must_stay_in_the_ring() {
    let (_, mut a, mut b) = SHARED.pair();
    (0..3).for_each(|_| b.receive(b.local(0, 8)));
    for (from, to) in [(0, 2), (2, ENTRIES as u16)] {
        b.write(b.rmp_wqe(from), WqeSrqNextSeg::new().with_next_wqe_index(to).as_bytes());
    }
    (0..3).for_each(|_| a.post(a.send(0, 8)));
    assert_eq!(a.outcomes(), [(0, OK), (1, OK), (2, REMOTE_OPERATION)]);
    assert_eq!(b.outcomes(), [(0, OK), (2, OK)]);
    violated(&b, "outside the ring");
}

#[test]
fn a_failed_qp_gives_back_only_the_shared_wqe_that_it_had_begun() {
    let (_, mut a, mut b) = SHARED.pair();
    (0..2).for_each(|_| b.receive(b.local(0, 2 * MTU)));
    a.function.add_link_fault(LinkFault::drop().after(1).repeated());
    a.post(a.send(0, 2 * MTU));
    assert_eq!(b.outcomes(), []);
    b.run(&Qp2errIn::new().with_qpn(b.qpn)).unwrap();
    assert_eq!(
        (b.outcomes(), b.event_types()),
        (vec![(0, FLUSHED)], vec![EventType::SRQ_LAST_WQE])
    );
}

#[test]
fn the_low_water_event_comes_once_below_the_limit() {
    let (_, mut a, mut b) = SHARED.pair();
    (0..4).for_each(|_| b.receive(b.local(0, 8)));
    let context = Rmpc::new().with_state(RmpState::RDY).with_wq(Wq::new().with_lwm(3));
    let arm = (ModifyRmpIn::new().with_rmpn(b.rmp.unwrap()).with_rmp_state(RmpState::RDY))
        .with_bitmask(RmpBitmask::new().with_lwm(true));
    b.run(&arm.with_ctx(context)).unwrap();
    for events in [0, 1, 1, 1] {
        a.post(Wqe::new(WqeOpcode::SEND));
        assert_eq!(b.outcomes().len(), 1);
        assert_eq!(b.event_types(), [EventType::SRQ_RQ_LIMIT].repeat(events));
    }
}

#[test]
fn a_striding_queue_completes_each_packet_and_fills_a_tail_that_is_too_short() {
    let (_, mut a, mut b) = Setup { rmp: Some(WqType::LINKED_LIST_STRIDING), ..RC }.pair();
    (0..2).for_each(|wqe| b.receive(b.local(wqe << 15, 1 << 15)));
    a.post(a.send(0, 31 * MTU + 1));
    a.post(a.send(0, MTU));
    let cqes = b.poll();
    let seen = cqes[30..].iter().map(|cqe| {
        let count = cqe.striding();
        let flags = [count.first(), count.last(), count.filler()].map(u8::from);
        (cqe.wqe_counter(), cqe.stride_index(), count.strides().get().value(), flags)
    });
    assert_eq!(
        Vec::from_iter(seen),
        [
            (0, 480, 16, [0, 0, 0]),
            (0, 496, 1, [0, 1, 0]),
            (0, 497, 15, [0, 0, 1]),
            (1, 0, 16, [1, 1, 0])
        ]
    );
}

#[test]
fn the_first_packet_before_rts_says_that_the_connection_is_established() {
    let fabric = mlx5_sim::Fabric::stepped(0);
    let [mut a, b] = [(); 2].map(|()| RC.end(crate::scene::Scene::on(&fabric, (RC.profile)())));
    a.connect(&b);
    b.run(&b.to_init(b.qpn)).unwrap();
    a.post(a.put(&b, 0, 8));
    assert_eq!((a.outcomes(), b.event_types()), (vec![], vec![]));
    b.run(&b.to_rtr(b.qpn, &a, a.qpn)).unwrap();
    a.post(a.put(&b, 0, 8));
    assert_eq!(eventually(&mut a), [(0, OK), (1, OK)]);
    assert_eq!(b.event_types(), [EventType::COMM_EST]);
}
