//! Fences on cards that have only relaxed keys. Lists and replies are tried in `fences.rs`.

use std::sync::{Arc, Mutex};

use mlx5::prm::wqe::SendWqe;
use mlx5::prm::{CommandStatus, CqeSyndrome, FenceMode, WqeOpcode};
use mlx5::sim::{CommandFault, Fabric, Profile, Record};
use mlx5::{
    Bytes, Dc, DcTarget, Destination, Endpoint, Inline, PostError, Qp, QpBuilder, Request,
    SrqBuilder, TransportKind,
};

use crate::fences::{only_without_a_fence, relaxed_only};
use crate::rig::*;

/// Each pair of cards of which the second, the target's, has only relaxed keys.
fn pairs(seed: u64) -> [(End, End); 2] {
    [relaxed_only(), Profile::cx8()].map(|near| {
        let fabric = Fabric::stepped(seed);
        (End::new(&fabric, near), End::new(&fabric, relaxed_only()))
    })
}

fn dc(a: &End, b: &End, depth: u32) -> (Qp<Dc>, Destination<Dc>, DcTarget) {
    let inbox = SrqBuilder::new(&b.pd, &b.cq, 1).transport(TransportKind::Dc);
    let inbox = inbox.create_inbox(Bytes::new(0)).unwrap();
    let target = QpBuilder::dc(&b.pd, &b.cq).create_target(&inbox).unwrap();
    let qp = QpBuilder::dc(&a.pd, &a.cq).send_depth(depth).create_initiator().unwrap();
    let sent = Endpoint::from_bytes(&target.endpoint().to_bytes()).unwrap();
    let to = qp.destination(&sent).unwrap();
    (qp, to, target)
}

#[test]
fn writes_to_such_a_card_pass_each_other_unless_fenced_whatever_the_senders_card() {
    for (pair, on_dc) in [(0, false), (1, false), (0, true), (1, true)] {
        only_without_a_fence(|fence, seed| {
            let (a, b) = &mut pairs(seed)[pair];
            let [first, second] =
                [&[1; 8], &[2; 8]].map(|bytes| Request::write(Inline(bytes), b.remote(0, 8)));
            let (mut rc, (mut dc, to, _target)) = (link(a, b, |qp| qp), dc(a, b, 8));
            if on_dc {
                dc.post_to(&to, first).unwrap();
                fence.then(|| dc.fence());
                dc.post_to(&to, second.signalled()).unwrap();
            } else {
                rc.0.post(first).unwrap();
                fence.then(|| rc.0.fence());
                rc.0.post(second.signalled()).unwrap();
            }
            assert_eq!(a.cookies(), [0]);
            b.bytes(0, 8) != [2; 8]
        });
    }
}

#[test]
fn a_fenced_dc_write_waits_for_a_read_from_its_target() {
    for (mut a, b) in pairs(0) {
        let (mut qp, to, _target) = dc(&a, &b, 8);
        let seen = Arc::new(Mutex::new(Vec::new()));
        let wqes = seen.clone();
        a.watch.0.set_trace(move |record| {
            if let Record::Wqe { transport, bytes, .. } = record {
                let wqe = SendWqe::parse(bytes, transport).unwrap();
                let control = wqe.control();
                wqes.lock().unwrap().push((control.opcode(), control.fm(), wqe.payload_len()));
            }
        });
        let write = Request::write(a.slice(0, 4), b.remote(0, 4)).signalled();
        qp.post_to(&to, write.cookie(1)).unwrap();
        qp.fence();
        qp.post_to(&to, write.cookie(2)).unwrap();
        qp.post_to(&to, write.cookie(3)).unwrap();
        assert_eq!(a.cookies(), [1, 2, 3]);
        let (plain, strong) = (FenceMode::NONE, FenceMode::STRONG_ORDERING);
        let (write, fetch) = (WqeOpcode::RDMA_WRITE, WqeOpcode::RDMA_READ);
        let expected =
            [(write, plain, 4), (fetch, strong, 8), (write, strong, 4), (write, plain, 4)];
        assert_eq!(*seen.lock().unwrap(), expected);
    }
}

#[test]
fn the_read_and_its_write_go_together_and_complete_as_one() {
    for depth in 2..5 {
        let [(mut a, b), _] = pairs(0);
        let (mut qp, to, target) = dc(&a, &b, depth);
        let write = |round: u8| Request::write(a.slice(0, 1), b.remote(round.into(), 1));
        let writes = Vec::from_iter((0..9).map(write));
        a.memory.write(0, &[7]).unwrap();
        for &write in &writes[..8] {
            qp.fence();
            let posted = (0..3).any(|_| match qp.post_to(&to, write) {
                Err(PostError::Full) => !a.cookies().is_empty(),
                outcome => outcome.map(|()| true).unwrap(),
            });
            assert!(posted, "the queue is wedged");
        }
        while !qp.drain() {
            assert_eq!(a.cookies(), [0; 0]);
        }
        assert_eq!(b.bytes(0, 9), [7, 7, 7, 7, 7, 7, 7, 7, 0]);

        drop(target);
        qp.fence();
        qp.post_to(&to, writes[8].cookie(9)).unwrap();
        run_out(a.watch.0.fabric());
        let [error] = a.errors().try_into().unwrap();
        assert_eq!(error.cookie(), Some(9));
        assert_ne!(error.syndrome(), Some(CqeSyndrome::WR_FLUSH_ERR));
    }
}

#[test]
fn an_initiator_with_strict_keys_registers_its_word_only_when_it_needs_one() {
    let [_, (mut a, b)] = pairs(0);
    let (_resolver, to, target) = dc(&a, &b, 8);
    let keys = |end: &End| end.watch.0.objects().into_iter().find(|kind| kind.0 == "memory key");
    let before = keys(&a);
    let mut qp = QpBuilder::dc(&a.pd, &a.cq).create_initiator().unwrap();
    let write = Request::write(a.slice(0, 4), b.remote(0, 4)).signalled();
    qp.post_to(&to, write.cookie(1)).unwrap();
    assert_eq!(keys(&a), before);

    qp.fence();
    a.watch.0.add_command_fault(CommandFault::refuse(CommandStatus::BAD_PARAM).repeated());
    assert_eq!(qp.post_to(&to, write.cookie(2)), Err(PostError::OutOfResources));
    assert_refused(qp.destination(&target.endpoint()), "CREATE_MKEY");
    a.watch.0.clear_command_faults();
    // The fence is still due.
    qp.post_to(&to, write.cookie(3)).unwrap();
    assert_eq!(keys(&a), before.map(|(kind, count)| (kind, count + 1)));
    assert_eq!(a.cookies(), [1, 3]);
}
