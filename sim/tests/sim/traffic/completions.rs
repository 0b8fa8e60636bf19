//! Completion queues: overruns, arming, scattering and compression.

use mlx5_prm::zerocopy::IntoBytes;
use mlx5_prm::*;

use super::*;
use crate::end::{RC, Setup};
use crate::scene::{CQ_RING, ENTRIES};

fn nops(end: &mut End, count: u64) {
    for _ in 0..count {
        end.post(Wqe::new(WqeOpcode::NOP));
        end.function.fabric().run_until_idle();
    }
}

fn arm(end: &End, sequence: u8, solicited_only: bool) {
    let arm = (CqArm::new().with_sequence(u2::new(sequence)))
        .with_solicited_only(solicited_only)
        .with_consumer_index(u24::new(end.polled));
    let doorbell = CqDoorbell::new().with_cqn(end.cq).with_arm(arm);
    end.write_uar(UarPage::CQ_DOORBELL.byte_offset(), doorbell.as_bytes());
}

#[test]
fn an_overrun_stops_the_cq_and_its_qp_and_overwrites_nothing() {
    let (_, mut a, _b) = RC.pair();
    nops(&mut a, ENTRIES);
    blameless(&a);
    nops(&mut a, 1);
    violated(&a, "OVERRUN");
    assert_eq!(a.event_types(), [EventType::CQ_ERROR, EventType::WQ_CATAS_ERROR]);
    let status = a.run(&QueryCqIn::new().with_cqn(a.cq)).unwrap().cq_context().status();
    assert_eq!((status, a.state()), (CqStatus::OVERFLOW, QpState::ERR));
    assert_eq!(a.outcomes(), Vec::from_iter((0..ENTRIES as u16).map(|index| (index, OK))));
}

#[test]
fn a_completion_lost_before_a_reset_does_not_stop_the_qp_after_it() {
    let (fabric, mut a, b) = RC.pair();
    nops(&mut a, ENTRIES + 1);
    a.post(Wqe::new(WqeOpcode::NOP));
    a.restart(&b);
    fabric.run_until_idle();
    assert_eq!(a.state(), QpState::RTS);
}

#[test]
fn entries_are_free_only_once_the_consumer_index_says_so() {
    let (_, mut a, _b) = RC.pair();
    nops(&mut a, ENTRIES);
    assert_eq!(a.poll().len() as u64, ENTRIES);
    nops(&mut a, ENTRIES);
    blameless(&a);
    assert_eq!(std::iter::from_fn(|| a.peek()).count() as u64, ENTRIES);
    nops(&mut a, 1);
    violated(&a, "OVERRUN");
}

#[test]
fn a_request_completes_with_a_length_only_if_bytes_came_back() {
    let (_, mut a, mut b) = RC.pair();
    b.receive(b.local(0, 100));
    for wqe in [a.send(0, 100), a.put(&b, 0, 100), a.get(&b, 0, 100), a.increment(&b, 0, 0)] {
        a.post(wqe);
    }
    assert_eq!(Vec::from_iter(a.poll().iter().map(|cqe| cqe.byte_cnt().get())), [0, 0, 100, 8]);
}

#[test]
fn a_cq_that_ignores_overruns_overwrites() {
    let (_, mut a, _b) = Setup { cq: |cqc| cqc.with_oi(true), ..RC }.pair();
    nops(&mut a, ENTRIES + 1);
    let first: Cqe64 = a.read(a.memory + CQ_RING);
    assert_eq!((first.wqe_counter(), first.owner()), (ENTRIES as u16, true));
    blameless(&a);
}

#[test]
fn an_unmapped_cq_stops() {
    let (_, mut a, _b) = RC.pair();
    a.function.unmap(a.memory + CQ_RING, 64);
    nops(&mut a, 1);
    violated(&a, "ACCESS_VIOLATION");
    assert_eq!(a.event_types(), [EventType::CQ_ERROR, EventType::WQ_CATAS_ERROR]);
}

#[test]
fn arming_gives_one_event_and_needs_the_next_sequence_number() {
    let (_, mut a, _b) = RC.pair();
    nops(&mut a, 1);
    assert_eq!(a.event_types(), []);
    // An entry that the consumer has not seen counts at once.
    arm(&a, 0, false);
    assert_eq!(a.event_types(), [EventType::COMPLETION]);
    a.poll();
    arm(&a, 0, false);
    nops(&mut a, 1);
    assert_eq!(a.event_types().len(), 1);
    a.poll();
    arm(&a, 1, false);
    assert_eq!(a.event_types().len(), 1);
    nops(&mut a, 2);
    assert_eq!(a.event_types().len(), 2);
}

#[test]
fn an_unread_completion_is_reported_once() {
    let (_, mut a, _b) = RC.pair();
    nops(&mut a, 2);
    arm(&a, 0, false);
    arm(&a, 1, false);
    assert_eq!(a.event_types().len(), 1);
    nops(&mut a, 2);
    assert_eq!(a.event_types().len(), 2);
    // The second of those came after the event.
    arm(&a, 2, false);
    assert_eq!(a.event_types().len(), 3);
}

#[test]
fn a_moderated_event_waits_for_its_count_or_its_period() {
    let cq = |cqc: Cqc| cqc.with_cq_period(u12::new(100)).with_cq_max_count(3);
    let (fabric, mut a, _b) = Setup { cq, ..RC }.pair();
    arm(&a, 0, false);
    nops(&mut a, 2);
    assert_eq!(a.event_types().len(), 0);
    nops(&mut a, 1);
    assert_eq!((a.event_types().len(), fabric.skip_to_timer()), (1, false));
    a.poll();
    arm(&a, 1, false);
    nops(&mut a, 1);
    let start = fabric.now();
    assert_eq!(a.event_types().len(), 1);
    while fabric.skip_to_timer() {}
    assert_eq!((a.event_types().len(), (fabric.now() - start).as_micros()), (2, 100));
}

#[test]
fn only_a_padded_entry_is_written_whole() {
    let sizes: [(Edit<Cqc>, u8); 2] = [
        (|cqc| cqc.with_cqe_sz(CqeSize::BYTES_128), 0xff),
        (|cqc| cqc.with_cqe_sz(CqeSize::BYTES_128_PADDED), 0),
    ];
    for (cq, first_half) in sizes {
        let (_, mut a, _b) = Setup { cq, ..RC }.pair();
        a.write(a.memory + CQ_RING, &[0xff; Cqe128::BYTES]);
        nops(&mut a, 1);
        let entry: Cqe128 = a.read(a.memory + CQ_RING);
        assert_eq!((entry.scatter_64(), entry.cqe().opcode()), ([first_half; 64], CqeOpcode::REQ));
    }
}

#[test]
fn solicited_arming_waits_for_a_solicited_message_or_an_error() {
    let (_, mut a, mut b) = RC.pair();
    (0..3).for_each(|_| b.receive(b.local(0, 8)));
    arm(&b, 0, true);
    a.post(a.send(0, 8));
    assert_eq!((b.poll().len(), b.event_types().len()), (1, 0));
    a.post(a.send(0, 8).edit(|control| control.with_se(true)));
    assert_eq!((b.poll().len(), b.event_types().len()), (1, 1));
    arm(&b, 1, true);
    b.run(&Qp2errIn::new().with_qpn(b.qpn)).unwrap();
    assert_eq!(b.event_types(), [EventType::COMPLETION; 2]);
}

#[test]
fn scattered_data_goes_to_the_cqe_and_not_to_the_buffer() {
    let qp = |qpc: Qpc| {
        qpc.with_cs_res(ResponderScatter::UP_TO_32B).with_cs_req(RequesterScatter::UP_TO_32B)
    };
    let (_, mut a, mut b) = Setup { qp, ..RC }.pair();
    let sent = a.fill(0, 33);
    for len in [32, 33] {
        b.receive(b.local(0, 64));
        a.post(a.send(0, len));
        let cqe = b.poll()[0];
        match len {
            32 => assert_eq!(
                (cqe.format(), &cqe.scatter_32()[..], b.word(0)),
                (CqeFormat::SCATTER_32, &sent[..32], 0)
            ),
            _ => assert_eq!((cqe.format(), b.bytes(0, 33)), (CqeFormat::PLAIN, sent.clone())),
        }
    }
    a.poll();

    // UCX reads an atomic's result in a CQE as big-endian, whatever the order in memory.
    b.write(b.address(64), &0x0102_u64.to_ne_bytes());
    a.post(a.increment(&b, 64, 64));
    assert_eq!(a.poll()[0].scatter_32()[..8], 0x0102_u64.to_be_bytes());
    assert_eq!((a.word(64), b.word(64)), (0, 0x0103));
}

#[test]
fn like_completions_are_compressed_behind_a_title() {
    let cq = |cqc: Cqc| {
        cqc.with_cqe_comp_en(true).with_cqe_compression_layout(CqeCompressionLayout::ENHANCED)
    };
    let (fabric, mut a, mut b) = Setup { cq, ..RC }.pair();
    for len in 1..=10 {
        b.receive(b.local(0, 64));
        a.post(a.send(0, len));
    }
    fabric.run_until_idle();
    let entry = |slot: u64| b.memory + CQ_RING + slot * Cqe64::BYTES as u64;
    let title: Cqe64 = b.read(entry(0));
    assert_eq!((title.format(), title.byte_cnt().get()), (CqeFormat::PLAIN, 1));
    // A block lies where its first completion would, and takes as many slots as it has.
    for (slot, lengths) in [(1, 2..=8), (8, 9..=10)] {
        let block: CompressedCqe = b.read(entry(slot));
        assert_eq!(block.format(), CqeFormat::COMPRESSED);
        let minis = 0..=usize::from(block.last_mini().value());
        assert!(minis.map(|at| block.minis(at).byte_cnt().get()).eq(lengths));
    }
}

#[test]
fn a_receive_keeps_its_index_in_the_mini_format_that_has_room_for_it() {
    let cq = |cqc: Cqc| {
        (cqc.with_cqe_comp_en(true).with_cqe_compression_layout(CqeCompressionLayout::ENHANCED))
            .with_mini_format(MiniCqeFormat::STRIDE_INDEX)
    };
    let (fabric, mut a, mut b) = Setup { cq, ..RC }.pair();
    for _ in 0..4 {
        b.receive(b.local(0, 64));
        a.post(a.send(0, 8));
    }
    fabric.run_until_idle();
    let block: CompressedCqe = b.read(b.memory + CQ_RING + Cqe64::BYTES as u64);
    assert_eq!([0, 1, 2].map(|at| block.minis(at).stride_index()), [1, 2, 3]);

    let unknown = cq(*a.cq().cq_context()).with_mini_cqe_res_format(u2::new(2));
    let refusal = a.run(&a.cq().with_cq_context(unknown)).unwrap_err();
    assert!(refusal.reason().contains("mini_cqe_res_format"), "{refusal}");
}
