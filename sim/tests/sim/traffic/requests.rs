//! Send WQEs, good and malformed.

use mlx5_prm::zerocopy::{IntoBytes, transmute};
use mlx5_prm::*;
use mlx5_sim::LinkFault;

use super::*;
use crate::end::{MTU, RC, Setup};
use crate::scene::{ENTRIES, log};

#[test]
fn a_wqe_may_mix_inline_data_with_pointers_and_wrap_the_ring() {
    let (_, mut a, b) = RC.pair();
    for _ in 0..ENTRIES - 1 {
        a.post(Wqe::new(WqeOpcode::NOP).unsignalled());
    }
    assert_eq!(a.outcomes(), []);
    let (head, tail) = ([7; 108], a.fill(0, 2 * MTU));
    let write = Wqe::new(WqeOpcode::RDMA_WRITE).with(b.remote(0));
    a.post(write.inline(&head).with(a.local(0, 2 * MTU)));
    assert_eq!(a.outcomes(), [(63, OK)]);
    assert_eq!(b.bytes(0, 108 + 2 * MTU), [&head[..], &tail].concat());
    blameless(&a);
}

#[test]
fn a_wrong_control_segment_fails_in_its_turn_and_flushes_the_rest() {
    let flaws: [(Edit<WqeCtrlSeg>, &str); 8] = [
        (|control| control.with_ds(u6::new(0)), "`ds`"),
        (|control| control.with_ds(u6::new(63)), "`ds`"),
        (|control| control.with_ds(u6::new(1)), "malformed"),
        (|control| control.with_wqe_index(65), "`wqe_index`"),
        (|control| control.with_qpn(u24::new(0xabc)), "`qpn`"),
        (|control| control.with_opcode(WqeOpcode::TAG_MATCHING), "malformed"),
        (|control| control.with_opcode(WqeOpcode::ATOMIC_MASKED_FA), "malformed"),
        (|control| control.with_fm(FenceMode::from_raw(u3::new(5))), "fence"),
    ];
    for (flaw, cause) in flaws {
        let (_, mut a, b) = RC.pair();
        let (first, _) = (a.fill(0, 8), a.fill(8, 16));
        a.post(a.put(&b, 0, 8));
        let control = a.place(a.put(&b, 8, 8).unsignalled());
        a.write(a.block(1), flaw(control).as_bytes());
        a.post(a.put(&b, 16, 8).unsignalled());
        assert_eq!(a.outcomes()[..2], [(0, OK), (1, MALFORMED)], "{cause}");
        assert_eq!((b.bytes(0, 8), b.word(8), b.word(16)), (first, 0, 0));
        assert_eq!((a.state(), b.state()), (QpState::ERR, QpState::RTS));
        violated(&a, cause);
    }
}

#[test]
fn segments_must_suit_the_opcode() {
    const OVERLONG: WqeInlineSeg =
        WqeInlineSeg::new().with_is_inline(true).with_byte_count(Bytes::new(u10::new(13)));
    let wqes: [Request; 3] = [
        |_, b| Wqe::new(WqeOpcode::RDMA_READ).with(b.remote(0)).inline(&[0; 8]),
        |_, _| Wqe::new(WqeOpcode::SEND).with(OVERLONG),
        |_, b| Wqe::new(WqeOpcode::ATOMIC_CS).with(b.remote(0)),
    ];
    for wqe in wqes {
        let (_, mut a, b) = RC.pair();
        a.post(wqe(&a, &b));
        assert_eq!(a.outcomes(), [(0, MALFORMED)]);
        assert_eq!(b.function.traffic().packets, 0);
        violated(&a, "malformed");
    }
}

#[test]
fn lengths_are_checked_before_anything_is_sent() {
    let wqes: [Request; 3] = [
        // A count of 0 means 2 GiB.
        |a, b| a.put(b, 0, 0),
        |a, b| a.get(b, 0, 4097),
        |a, b| a.increment(b, 0, 0).with(a.local(8, 8)),
    ];
    for wqe in wqes {
        let (_, mut a, b) = Setup { qp: |qpc| qpc.with_log_msg_max(log(4096)), ..RC }.pair();
        a.post(wqe(&a, &b));
        assert_eq!(a.outcomes(), [(0, LENGTH)]);
        assert_eq!(b.function.traffic().packets, 0);
    }
}

#[test]
fn an_error_completion_has_the_bytes_of_a_real_one() {
    let (_, mut a, b) = RC.pair();
    let write = Wqe::new(WqeOpcode::RDMA_WRITE).with(b.remote(0).with_rkey(0xdead));
    a.post(write.with(a.local(0, 8)).unsignalled());
    a.post(a.send(0, 8).unsignalled());
    let cqes = a.poll();
    let [_, high, low] = a.qpn.to_be_bytes();
    // The signature, in the last byte but one, is left out.
    let ends = cqes.iter().map(|cqe| cqe.with_signature(0).to_array()[52..].to_vec());
    assert_eq!(
        ends.collect::<Vec<_>>(),
        [
            [0, 0, 0x88, 0x13, 0x08, 0, high, low, 0, 0, 0, 0xd2],
            [0, 0, 0xf9, 0x05, 0x0a, 0, high, low, 0, 1, 0, 0xd2]
        ]
    );
    for (index, cqe) in (0..).zip(cqes) {
        assert_eq!(cqe.as_bytes().iter().fold(0, |sum, byte| sum ^ byte), 0xff ^ index);
    }
}

#[test]
fn the_error_state_flushes_both_queues_and_whatever_is_posted_later() {
    let (_, mut a, b) = RC.pair();
    a.function.add_link_fault(LinkFault::drop().repeated());
    a.post(Wqe::new(WqeOpcode::SEND).inline(&[1; 100]).unsignalled());
    a.post(a.get(&b, 0, 8));
    a.receive(a.local(0, 8));
    assert_eq!(a.outcomes(), []);
    a.run(&Qp2errIn::new().with_qpn(a.qpn)).unwrap();
    let cqes = a.poll().into_iter().map(|cqe| -> ErrCqe { transmute!(cqe) });
    let (sent, received) = (CqeOpcode::REQ_ERR, CqeOpcode::RESP_ERR);
    assert_eq!(
        Vec::from_iter(cqes.map(|cqe| (cqe.opcode(), cqe.wqe_counter(), Some(cqe.syndrome())))),
        [(sent, 0, FLUSHED), (sent, 2, FLUSHED), (received, 0, FLUSHED)]
    );
    a.post(a.send(0, 8));
    a.receive(a.local(0, 8));
    assert_eq!(eventually(&mut a), [(3, FLUSHED), (1, FLUSHED)]);
    blameless(&a);
}

#[test]
fn a_reset_completes_nothing_and_starts_the_ring_again() {
    let (_, mut a, b) = RC.pair();
    a.function.add_link_fault(LinkFault::drop());
    a.post(a.put(&b, 0, 8));
    assert_eq!(a.outcomes(), []);
    a.restart(&b);
    assert_eq!(eventually(&mut a), []);
    a.post(a.put(&b, 0, 8));
    assert_eq!(a.outcomes(), [(0, OK)]);
    blameless(&a);
}

#[test]
fn a_wqe_that_is_reused_before_its_completion_is_caught() {
    let (_, mut a, b) = RC.pair();
    a.function.add_link_fault(LinkFault::drop());
    a.post(a.put(&b, 0, 8));
    assert_eq!(a.outcomes(), []);
    a.write(a.block(0) + WqeCtrlSeg::BYTES as u64, b.remote(8).as_bytes());
    assert_eq!(eventually(&mut a), [(0, MALFORMED)]);
    violated(&a, "changed before it completed");
}

#[test]
fn a_retransmission_reads_the_payload_again() {
    let (_, mut a, b) = RC.pair();
    a.function.add_link_fault(LinkFault::drop());
    a.post(a.put(&b, 0, 8));
    assert_eq!(a.outcomes(), []);
    let later = a.fill(0, 8);
    assert_eq!(eventually(&mut a), [(0, OK)]);
    assert_eq!(b.bytes(0, 8), later);
}

#[test]
fn the_responder_refuses_what_its_qp_does_not_allow() {
    let cases: [(Edit<Qpc>, Request); 5] = [
        (|qpc| qpc.with_rwe(false), |a, b| a.put(b, 0, 8)),
        (|qpc| qpc.with_rre(false), |a, b| a.get(b, 0, 8)),
        (|qpc| qpc.with_rae(false), |a, b| a.increment(b, 0, 0)),
        (|qpc| qpc, |a, b| a.increment(b, 4, 0)),
        (
            |qpc| qpc.with_atomic_mode(AtomicMode::IB_SPEC),
            |a, b| {
                let wqe = Wqe::new(WqeOpcode::ATOMIC_MASKED_FA).with(b.remote(0));
                let wqe = wqe.with(WqeMaskedFa32Seg::new().with_add(1)).with(a.local(0, 4));
                wqe.edit(|control| control.with_opmod(MaskedAtomicSize::BYTES_4.raw()))
            },
        ),
    ];
    for (qp, wqe) in cases {
        let (_, mut a, b) = Setup { qp, ..RC }.pair();
        a.fill(0, 8);
        a.post(wqe(&a, &b));
        assert_eq!(a.outcomes(), [(0, REMOTE_INVALID)]);
        assert_eq!((b.word(0), b.state()), (0, QpState::ERR));
        assert_eq!(b.event_types(), [EventType::WQ_INVAL_REQ_ERROR]);
    }
}

#[test]
fn ends_that_disagree_on_mtu_or_read_depth_fail() {
    let mismatched = |qp: Edit<Qpc>| {
        let fabric = mlx5_sim::Fabric::stepped(0);
        let [a, b] = [RC, Setup { qp, ..RC }]
            .map(|setup| setup.end(crate::scene::Scene::on(&fabric, (setup.profile)())));
        a.connect(&b);
        b.connect(&a);
        (a, b)
    };
    let (mut a, b) = mismatched(|qpc| qpc.with_mtu(Mtu::BYTES_512));
    a.post(a.put(&b, 0, MTU));
    assert_eq!(a.outcomes(), [(0, REMOTE_INVALID)]);

    let (mut a, b) = mismatched(|qpc| qpc.with_mtu(Mtu::BYTES_512));
    a.post(a.get(&b, 0, MTU));
    assert_eq!(a.outcomes(), [(0, Some(CqeSyndrome::BAD_RESP_ERR))]);

    let (mut a, b) = mismatched(|qpc| qpc.with_log_rra_max(log(2)));
    (0..3).for_each(|_| a.post(a.get(&b, 0, 8)));
    assert_eq!(a.outcomes(), [(0, OK), (1, OK), (2, REMOTE_INVALID)]);
}

#[test]
fn a_control_segment_that_asks_for_more_than_the_model_does_is_malformed() {
    let cases: [(Edit<WqeCtrlSeg>, _); 2] = [
        (|control| control.with_opmod(1), "no `opmod`"),
        (|control| control.with_ce(CompletionMode::ON_FIRST_ERROR), "only the first error"),
    ];
    for (edit, rule) in cases {
        let (_, mut a, b) = RC.pair();
        a.post(a.put(&b, 0, 8).edit(edit));
        assert_eq!(a.outcomes(), [(0, MALFORMED)]);
        violated(&a, rule);
    }
}
