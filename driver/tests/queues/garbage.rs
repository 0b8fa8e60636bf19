//! CQEs that no sound device writes.

use mlx5::prm::{Cqe64, CqeFormat, CqeOpcode, CqeStridingCount, u13, u24};
use mlx5::{
    Bytes, Completion, CompletionError, Cq, CqBuilder, Request, SrqBuilder, Strides, Striding,
    Topology,
};

use crate::rig::*;

/// Writes a CQE in place of a model that stands still, and polls.
fn feed(cq: &mut Cq, cqe: Cqe64) -> Vec<Result<Completion, CompletionError>> {
    let memory = cq.memory();
    // SAFETY: the record and the entry are the CQ's, and the entry has been polled.
    unsafe {
        let consumed = memory.record.cast::<mlx5::prm::CqConsumerIndex>().read();
        let index = consumed.consumer_index().value();
        let lap = (index / memory.entries) as u8;
        let cqe = cqe.with_owner(lap % 2 == 1).with_validity_iteration_count(lap);
        memory.ring.cast().add((index % memory.entries) as usize).write(cqe);
    }
    cq.poll().collect()
}

#[track_caller]
fn is_refused(cq: &mut Cq, cqe: Cqe64, words: &str) {
    let error = feed(cq, cqe).remove(0).unwrap_err();
    assert_eq!((error.syndrome(), error.cookie()), (None, None));
    assert_refused(Err::<(), _>(error), words);
}

const STRIDING: Striding = Striding::new(Bytes::new(64), Strides::new(16));

#[test]
fn each_kind_of_lie_is_a_typed_error_and_changes_nothing() {
    let (_fabric, mut a, b) = ends();
    let (mut peer, _qp, _receives) = link(&a, &b, |qp| qp);
    let srq = SrqBuilder::new(&a.pd, &a.cq, 2).prefer(&[Topology::MessageBased(STRIDING)]);
    let inbox = srq.create_inbox(Bytes::new(256)).unwrap();
    let (receiver, _sender) =
        connect(a.rc().create_on(&inbox).unwrap(), b.rc().create_send_only().unwrap());
    let of = |qp: &mlx5::Qp| Cqe64::new().with_user_index(u24::new(qp.query().unwrap().user_index));
    let (sent, received) = (of(&peer), of(&receiver).with_opcode(CqeOpcode::RESP_SEND));
    peer.post(Request::send(()).cookie(7).signalled()).unwrap();
    let strides = |first, count, len| {
        let count = CqeStridingCount::new()
            .with_strides(Strides::new(u13::new(count)))
            .with_length(Bytes::new(len));
        received.with_stride_index(first).with_striding(count)
    };

    for (cqe, words) in [
        (sent.with_user_index(u24::new(0x1234)), "names no queue"),
        (sent.with_wqe_counter(9), "no outstanding WQE"),
        (sent.with_opcode(CqeOpcode::REQ_ERR).with_wqe_counter(9), "no outstanding WQE"),
        (sent.with_opcode(CqeOpcode::RESP_SEND), "no outstanding WQE"),
        (sent.with_opcode(CqeOpcode::RESIZE_CQ), "opcode"),
        (sent.with_format(CqeFormat::COMPRESSED), "compressed"),
        (sent.with_format(CqeFormat::SCATTER_64), "more data"),
        (strides(0, 1, 65), "within its buffer"),
        (strides(16, 1, 1), "within its buffer"),
        (strides(0, 17, 1), "within its buffer"),
        (strides(0, 1, 1).with_wqe_counter(5), "no outstanding WQE"),
    ] {
        is_refused(&mut a.cq, cqe, words);
    }
    assert_eq!(feed(&mut a.cq, sent).remove(0).unwrap().cookie(), 7);
    is_refused(&mut a.cq, sent, "no outstanding WQE");
    assert!(feed(&mut a.cq, strides(0, 10, 640)).remove(0).is_ok());
    is_refused(&mut a.cq, strides(6, 10, 640), "no outstanding WQE");
    // The model knows nothing of those CQEs, so it must not see the queues again.
    std::mem::forget((a, peer, receiver));
}

#[test]
fn a_cqe_for_part_of_a_list_completes_nothing() {
    let (_fabric, mut a, b) = ends();
    let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp);
    let sent = Cqe64::new().with_user_index(u24::new(qp.query().unwrap().user_index));
    qp.put([a.transfer(&b, 0, 8); 2], 7).unwrap();

    // The first WQE has no cookie of its own, only that of whatever had its place before.
    assert!(feed(&mut a.cq, sent).is_empty());
    assert_eq!(feed(&mut a.cq, sent.with_wqe_counter(1)).remove(0).unwrap().cookie(), 7);
    std::mem::forget((a, qp));
}

#[test]
fn random_cqes_never_panic_or_reach_outside_a_buffer() {
    let topologies = [
        Topology::List,
        Topology::Cyclic,
        Topology::MessageBased(STRIDING),
        Topology::PerPacket(STRIDING),
    ];
    let mut accepted = 0;
    for (seed, topology) in (0..12).zip(topologies.into_iter().cycle()) {
        let (_fabric, mut a, b) = ends();
        let compressed = seed >= 8 && seed % 4 < 2;
        a.cq = CqBuilder::new(a.pd.device(), 150).compressed(compressed).create().unwrap();
        let mut inbox = SrqBuilder::new(&a.pd, &a.cq, 4)
            .prefer(&[topology])
            .create_inbox(Bytes::new(256))
            .unwrap();
        let builder = a.rc().send_depth(8).recv_depth(8);
        let (own, mut receives) = builder.create().unwrap();
        let (mut qp, on_srq) = connect(own, builder.create_on(&inbox).unwrap());
        let tags = [&qp, &on_srq].map(|qp| qp.query().unwrap().user_index);

        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..5000 {
            _ = (
                qp.post(Request::send(a.slice(0, 8)).signalled()),
                receives.post(a.slice(0, 8), 0),
            );
            let mut bytes = [0; 64];
            random.fill(&mut bytes);
            // Mostly small numbers, or hardly a CQE would get past the first check.
            let mask = random.choice([0xff, 0x03, 0x01, 0x00]).unwrap();
            bytes[..63]
                .iter_mut()
                .for_each(|byte| *byte &= if random.u8(..3) == 0 { mask } else { 0 });
            let mut cqe =
                Cqe64::from_array(bytes).with_user_index(u24::new(tags[random.usize(..2)]));
            cqe.set_wqe_counter(random.u16(..70));
            for completion in feed(&mut a.cq, cqe).into_iter().flatten() {
                accepted += 1;
                assert!(completion.reply().is_none_or(|reply| reply.len() <= 32));
                if let Some(message) = completion.into_message() {
                    assert!(inbox.bytes(&message).len() <= 1024);
                    inbox.release(message);
                }
            }
            inbox.refill();
        }
        std::mem::forget((a, b, qp, on_srq, receives));
    }
    assert!(accepted > 500, "only {accepted} got through, so little was tested");
}
