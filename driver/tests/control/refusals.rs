//! Each command of each operation refused in turn, and what a reset must leave behind it.

use std::time::Duration;

use mlx5::prm::{CommandOpcode, CommandStatus};
use mlx5::sim::{CommandFault, LinkFault, Quirk};
use mlx5::*;
use mlx5_testkit::rig::*;

use crate::{cx8_with, reaches};

const BUSY: CommandStatus = CommandStatus::RESOURCE_BUSY;

/// Runs `operation` with its command number `step` refused. It must fail just if it has so many.
fn refusing<T, E>(end: &End, step: u32, operation: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    end.watch.0.add_command_fault(CommandFault::refuse(BUSY).after(step));
    let result = operation();
    assert_eq!(result.is_err(), end.watch.0.clear_command_faults() == 0);
    result
}

/// Tries steps until `was_refused` says that there are no more, and gives their number.
fn steps(mut was_refused: impl FnMut(u32) -> bool) -> u32 {
    (0..).find(|&step| !was_refused(step)).unwrap()
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Receives {
    None,
    Own,
    Shared,
}

fn create(end: &End, receives: Receives) -> (Unconnected, Option<RecvQueue>) {
    match receives {
        Receives::None => (end.rc().create_send_only().unwrap(), None),
        Receives::Own => end.rc().create().map(|(qp, queue)| (qp, Some(queue))).unwrap(),
        Receives::Shared => {
            let srq = SrqBuilder::new(&end.pd, &end.cq, 4).create().unwrap();
            (end.rc().create_on(&srq).unwrap(), None)
        }
    }
}

/// Whether a request that is accepted completes. One that is refused counts as not lost, too.
fn loses_nothing(end: &mut End, posted: Result<(), PostError>) -> bool {
    run_out(end.watch.0.fabric());
    matches!((posted, end.outcomes().len()), (Ok(()), 1) | (Err(PostError::Failed), 0))
}

#[test]
fn a_refused_connect_goes_on_with_the_same_peer_and_keeps_what_came_meanwhile() {
    let count = steps(|step| {
        let (_fabric, mut a, mut b) = ends();
        let (qp, mut receives) = a.rc().create().unwrap();
        let peer = b.rc().create_send_only().unwrap();
        let to_peer = peer.endpoint();
        let mut peer = peer.connect(&qp.endpoint()).unwrap();
        receives.post((), 7).unwrap();
        let Err(refused) = refusing(&a, step, || qp.connect(&to_peer)) else { return false };
        let (_, qp) = refused.into_parts();
        assert_eq!(qp.half_connected_to(), (step == 1).then_some(to_peer));

        peer.post(Request::send(()).signalled()).unwrap();
        a.watch.0.fabric().run_until_idle();
        let mut qp = qp.connect(&to_peer).unwrap();
        run_out(a.watch.0.fabric());
        assert_eq!((a.cookies(), b.cookies()), (vec![7], vec![0]));
        assert!(reaches(&mut qp, &mut a, &b) && reaches(&mut peer, &mut b, &a));
        true
    });
    assert_eq!(count, 2);
}

#[test]
fn a_half_connected_qp_turns_to_another_peer_or_says_that_it_cannot() {
    for (receives, commands) in [(Receives::None, 4), (Receives::Shared, 5), (Receives::Own, 0)] {
        let count = steps(|step| {
            let (_fabric, mut a, b) = ends();
            let (qp, _queue) = create(&a, receives);
            let [first, second] = [(); 2].map(|()| b.rc().create_send_only().unwrap());
            let (_, qp) =
                refusing(&a, 1, || qp.connect(&first.endpoint())).unwrap_err().into_parts();
            let to_second = second.endpoint();
            let _second = second.connect(&qp.endpoint()).unwrap();
            if receives == Receives::Own {
                let (error, qp) = qp.connect(&to_second).unwrap_err().into_parts();
                assert!(error.to_string().contains("half connected"), "{error}");
                qp.connect(&first.endpoint()).unwrap();
                return false;
            }
            let tried = refusing(&a, step, || qp.connect(&to_second));
            let was_refused = tried.is_err();
            let mut qp =
                tried.or_else(|refused| refused.into_parts().1.connect(&to_second)).unwrap();
            assert!(reaches(&mut qp, &mut a, &b));
            was_refused
        });
        assert_eq!(count, commands, "{receives:?}");
    }
}

#[test]
fn a_refused_reset_loses_no_post_and_can_be_repeated() {
    for (receives, commands) in [(Receives::None, 2), (Receives::Own, 2), (Receives::Shared, 3)] {
        let count = steps(|step| {
            let (_fabric, mut a, b) = ends();
            let (qp, mut queue) = create(&a, receives);
            let (mut qp, _peer) = connect(qp, b.rc().create_send_only().unwrap());
            assert!(reaches(&mut qp, &mut a, &b));
            let Err(refused) = refusing(&a, step, || qp.reset(queue.as_mut())) else {
                return false;
            };
            let (_, mut qp) = refused.into_parts();

            let write = Request::write((), b.remote(0, 0)).signalled();
            assert!(loses_nothing(&mut a, qp.post(write)), "{receives:?}, step {step}");
            assert!(loses_nothing(&mut a, qp.put([], 0)));
            let pushed = qp.batch().push(write);
            assert!(loses_nothing(&mut a, pushed));
            if let Some(queue) = &mut queue {
                let posted = queue.post((), 0);
                qp.fail().unwrap();
                assert!(loses_nothing(&mut a, posted));
            }
            assert!(qp.drain());
            let qp = qp.reset(queue.as_mut()).unwrap();
            let (mut qp, _peer) = connect(qp, b.rc().create_send_only().unwrap());
            assert!(reaches(&mut qp, &mut a, &b));
            true
        });
        assert_eq!(count, commands, "{receives:?}");
    }
}

#[test]
fn a_refused_recovery_loses_no_post_and_can_be_repeated() {
    let count = steps(|step| {
        let (_fabric, mut a, b) = ends();
        let srq = SrqBuilder::new(&b.pd, &b.cq, 4).transport(TransportKind::Dc).create().unwrap();
        let target = QpBuilder::dc(&b.pd, &b.cq).create_target(&srq).unwrap();
        let mut qp = QpBuilder::dc(&a.pd, &a.cq).create_initiator().unwrap();
        let to = qp.destination(&target.endpoint()).unwrap();
        qp.fail().unwrap();
        let was_refused = refusing(&a, step, || qp.recover()).is_err();
        let write = Request::write((), b.remote(0, 0)).signalled();
        assert!(loses_nothing(&mut a, qp.post_to(&to, write)), "step {step}");
        qp.recover().unwrap();
        qp.post_to(&to, write).unwrap();
        assert_eq!(a.cookies(), [0]);
        was_refused
    });
    assert_eq!(count, 4);

    let (_fabric, mut a, b) = ends_of(&cx8_with(Quirk::UdRepeatsFields), 0);
    let (mut qp, _receives) = QpBuilder::ud(&a.pd, &a.cq).create().unwrap();
    let to = qp.destination(&qp.endpoint()).unwrap();
    qp.post_to(&to, Request::send(b.slice(0, 8)).signalled()).unwrap();
    assert_eq!(a.errors().len(), 1);
    refusing(&a, 0, || qp.recover()).unwrap_err();
    assert_eq!(qp.query().unwrap().state, QpState::SendError);
    qp.recover().unwrap();
    qp.post_to(&to, Request::send(()).signalled()).unwrap();
    assert_eq!(a.cookies(), [0]);
}

#[test]
fn a_refused_receipt_is_the_same_when_asked_for_again() {
    let count = steps(|step| {
        let (_fabric, mut a, b) = ends();
        let (mut qp, peer, _receives) = link(&a, &b, |qp| qp.psn(10));
        assert!(reaches(&mut qp, &mut a, &b));
        let first = refusing(&b, step, || peer.receipt());
        assert_eq!(peer.receipt().unwrap().0, 11);
        first.is_err()
    });
    assert_eq!(count, 2);
}

/// A QP of `b` that is halfway through the one buffer of its SRQ.
fn halfway(a: &End, b: &End, srq: &mut Srq) -> (Qp, Qp) {
    let peer = b.rc().mtu(Mtu::Bytes256).create_on(srq).unwrap();
    let (mut qp, peer) = connect(a.rc().create_send_only().unwrap(), peer);
    srq.post(b.slice(0, 1024), 7).unwrap();
    a.watch.0.add_link_fault(LinkFault::drop().after(1).repeated());
    qp.post(Request::send(a.slice(0, 1024))).unwrap();
    a.watch.0.fabric().run_until_idle();
    a.watch.0.clear_link_faults();
    (qp, peer)
}

#[test]
fn a_qp_gives_its_srq_the_buffer_back_whichever_command_of_its_drop_is_refused() {
    let count = steps(|step| {
        let (_fabric, a, mut b) = ends();
        let mut srq = SrqBuilder::new(&b.pd, &b.cq, 1).create().unwrap();
        let (_qp, peer) = halfway(&a, &b, &mut srq);
        b.watch.0.add_command_fault(CommandFault::refuse(BUSY).after(step));
        drop(peer);
        assert_eq!((b.errors().len(), srq.outstanding()), (1, 0), "step {step}");
        b.watch.0.clear_command_faults() == 0
    });
    assert!(count > 4);
}

#[test]
fn the_flush_outlasts_its_command_and_is_waited_for_even_without_its_event() {
    let quirks = [None, Some(Quirk::InstantFlush), Some(Quirk::NoLastWqeEvent)];
    for quirk in quirks {
        let (_fabric, a, mut b) = ends_of(&quirk.map_or(sim::Profile::cx8(), cx8_with), 0);
        let mut srq = SrqBuilder::new(&b.pd, &b.cq, 1).create().unwrap();
        for _ in 0..3 {
            let (_qp, peer) = halfway(&a, &b, &mut srq);
            peer.fail().unwrap();
            let at_once = b.cq.poll().count();
            assert_eq!(at_once == 1, quirk == Some(Quirk::InstantFlush));
            let _unconnected = peer.reset(None).unwrap();
            assert_eq!((at_once + b.cq.poll().count(), srq.outstanding()), (1, 0));
        }
    }
}

#[test]
fn the_model_loses_the_buffer_of_a_qp_that_does_not_wait() {
    let (_fabric, a, mut b) = ends();
    let mut srq = SrqBuilder::new(&b.pd, &b.cq, 1).create().unwrap();
    let (_qp, peer) = halfway(&a, &b, &mut srq);
    peer.fail().unwrap();
    let reset = prm::Qp2rstIn::new().with_qpn(prm::u24::new(peer.number()));
    // SAFETY: the QP has nothing posted, and is only dropped afterwards.
    unsafe { raw::modify(&peer, &reset) }.unwrap();
    assert_eq!((b.outcomes().len(), srq.outstanding()), (0, 1));
}

#[test]
fn a_target_is_gone_although_a_step_of_its_drop_was_refused() {
    for opcode in [CommandOpcode::DRAIN_DCT, CommandOpcode::QUERY_DCT, CommandOpcode::DESTROY_DCT] {
        let (_fabric, mut a, mut b) = ends();
        let mut srq =
            SrqBuilder::new(&b.pd, &b.cq, 4).transport(TransportKind::Dc).create().unwrap();
        let builder = QpBuilder::dc(&b.pd, &b.cq);
        let old = builder.create_target(&srq).unwrap();
        let number = old.endpoint().number;
        b.watch.0.add_command_fault(CommandFault::refuse(BUSY).only(opcode));
        let mut qp = QpBuilder::dc(&a.pd, &a.cq).create_initiator().unwrap();
        let to_old = qp.destination(&old.endpoint()).unwrap();
        drop(old);

        let new = builder.create_target(&srq).unwrap();
        assert_eq!(new.endpoint().number, number, "{opcode}");
        (0..2).for_each(|cookie| srq.post((), cookie).unwrap());
        for to in [qp.destination(&new.endpoint()).unwrap(), to_old] {
            qp.post_to(&to, Request::send(()).signalled()).unwrap();
        }
        run_out(a.watch.0.fabric());
        let reached = Vec::from_iter(a.outcomes().iter().map(Result::is_ok));
        assert_eq!((reached, b.cookies()), (vec![true, false], vec![0]), "{opcode}");
    }
}

#[test]
fn a_destination_does_not_reach_the_heir_of_its_target() {
    let (fabric, mut a, b) = ends();
    let srq = SrqBuilder::new(&b.pd, &b.cq, 4).transport(TransportKind::Dc).create().unwrap();
    let builder = QpBuilder::dc(&b.pd, &b.cq);
    let old = builder.create_target(&srq).unwrap().endpoint();
    let heir = builder.create_target(&srq).unwrap();
    assert_eq!(heir.endpoint().number, old.number);
    let mut qp = QpBuilder::dc(&a.pd, &a.cq).create_initiator().unwrap();
    let to = qp.destination(&old).unwrap();
    qp.post_to(&to, Request::write(Inline(b"old"), b.remote(0, 3)).signalled()).unwrap();
    run_out(&fabric);
    assert_eq!((a.errors().len(), b.bytes(0, 3)), (1, vec![0; 3]));
}

#[test]
fn a_late_acknowledgement_completes_nothing_after_any_number_of_resets() {
    for resets in 1..=5 {
        let (fabric, mut a, mut b) = ends();
        let (mut qp, mut peer, mut receives) = link(&a, &b, |qp| qp.psn(100));
        receives.post((), 0).unwrap();
        a.watch.0.add_link_fault(LinkFault::delay(Duration::from_micros(500)).only_responses());
        qp.post(Request::send(()).signalled()).unwrap();
        fabric.run_until_idle();
        qp.fail().unwrap();
        assert_eq!((a.errors().len(), b.cookies().len()), (1, 1));
        for _ in 0..resets {
            (qp, peer) = connect(qp.reset(None).unwrap(), peer.reset(Some(&mut receives)).unwrap());
        }

        receives.post((), 0).unwrap();
        a.watch.0.add_link_fault(LinkFault::drop());
        qp.post(Request::send(()).signalled()).unwrap();
        run_out(&fabric);
        assert_eq!((a.cookies().len(), b.cookies().len()), (1, 1));
    }
}
