//! DC.

use std::time::Duration;

use mlx5_prm::*;
use mlx5_sim::{Fabric, LinkFault};

use super::*;
use crate::end::{DC, MTU, Setup};

const ABORTED: Outcome = Some(CqeSyndrome::REMOTE_ABORTED_ERR);
const PATIENCE: Duration = Duration::from_secs(10);
const ACCESS_KEY: u64 = 0x1234_5678_9abc;

pub(super) fn target(end: &End) -> WqeAv {
    end.vector().with_dqp_dct(end.create_dct(ACCESS_KEY)).with_dc_key(ACCESS_KEY)
}

pub(super) fn increment(a: &End, b: &End, target: WqeAv) -> Wqe {
    let wqe = Wqe::new(WqeOpcode::ATOMIC_FA).with(target).with(b.remote(0));
    wqe.with(WqeAtomicSeg::new().with_swap_add(1)).with(a.local(8, 8))
}

#[test]
fn an_initiator_alternates_between_targets_over_a_bad_link() {
    let (_, mut a, b) = DC.pair();
    let targets = [target(&b), target(&b)];
    let late = LinkFault::delay(Duration::from_millis(100));
    for fault in [LinkFault::drop(), LinkFault::duplicate(), late] {
        a.function.add_link_fault(fault.one_in(8));
    }
    (0..32).for_each(|n| a.post(increment(&a, &b, targets[n / 2 % 2])));
    assert_eq!(eventually(&mut a), Vec::from_iter((0..32).map(|n| (2 * n, OK))));
    assert_eq!((b.word(0), a.fetched(8)), (32, 31));
}

#[test]
fn a_wrong_access_key_is_counted_and_stops_only_the_initiator() {
    let (_, mut a, b) = DC.pair();
    let target = target(&b);
    a.post(increment(&a, &b, target.with_dc_key(1)));
    assert_eq!((a.outcomes(), b.word(0)), (vec![(0, REMOTE_ACCESS)], 0));
    let dctc = *b.run(&QueryDctIn::new().with_dctn(target.dqp_dct())).unwrap().dct_context_entry();
    assert_eq!((dctc.dc_access_key_violation_count(), dctc.state()), (1, DctState::ACTIVE));
    a.restart(&b);
    a.post(increment(&a, &b, target));
    assert_eq!((a.outcomes(), b.word(0)), (vec![(0, OK)], 1));
}

#[test]
fn half_a_message_is_aborted_when_its_initiator_starts_again() {
    let (_, mut a, mut b) = DC.pair();
    let send = Wqe::new(WqeOpcode::SEND).with(target(&b)).with(a.local(0, 2 * MTU));
    (0..2).for_each(|_| b.receive(b.local(0, 2 * MTU)));
    a.function.add_link_fault(LinkFault::drop().after(1).repeated());
    a.post(send.clone());
    a.function.fabric().advance(Duration::from_secs(1));
    assert_eq!((a.outcomes(), b.outcomes()), (vec![(0, RETRIES)], vec![]));
    a.function.clear_link_faults();
    a.restart(&b);
    a.post(send);
    assert_eq!(b.outcomes(), [(0, ABORTED), (1, OK)]);
}

/// Has `a` send the first packet of two to a target of `b`, which has two buffers.
fn half_sent(setup: Setup) -> (Fabric, End, End) {
    let (fabric, mut a, mut b) = setup.pair();
    (0..2).for_each(|_| b.receive(b.local(0, 2 * MTU)));
    a.function.add_link_fault(LinkFault::drop().after(1).repeated());
    a.post(Wqe::new(WqeOpcode::SEND).with(target(&b)).with(a.local(0, 2 * MTU)));
    fabric.run_until_idle();
    (fabric, a, b)
}

#[test]
fn a_target_gives_back_the_buffer_of_a_silent_initiator() {
    for gone in [false, true] {
        let (fabric, a, mut b) = half_sent(DC);
        if gone {
            a.function.unplug();
        }
        fabric.advance(PATIENCE - Duration::from_nanos(1));
        assert_eq!(b.outcomes(), []);
        fabric.advance(Duration::from_nanos(1));
        assert_eq!(b.outcomes(), [(0, ABORTED)]);
        assert!(!fabric.skip_to_timer());
    }
}

#[test]
fn an_initiator_that_stops_tells_its_target_at_once() {
    let stops: [fn(&End); 3] = [
        |a| _ = a.run(&Qp2errIn::new().with_qpn(a.qpn)).unwrap(),
        |a| _ = a.run(&Qp2rstIn::new().with_qpn(a.qpn)).unwrap(),
        |a| _ = a.run(&DestroyQpIn::new().with_qpn(a.qpn)).unwrap(),
    ];
    for stop in stops {
        let (fabric, a, mut b) = half_sent(DC);
        a.function.clear_link_faults();
        stop(&a);
        assert_eq!((b.outcomes(), fabric.skip_to_timer()), (vec![(0, ABORTED)], false));
    }
}

#[test]
fn the_rest_of_a_message_that_was_given_up_is_refused() {
    // The initiator tries again after 17 s.
    let qp = |mut qpc: Qpc| {
        qpc.primary_address_path_mut().set_ack_timeout(u5::new(22));
        qpc
    };
    let (_, mut a, mut b) = half_sent(Setup { qp, ..DC });
    a.function.clear_link_faults();
    assert_eq!((eventually(&mut a), b.outcomes()), (vec![(0, REMOTE_INVALID)], vec![(0, ABORTED)]));
}

#[test]
fn a_message_that_is_finished_in_time_leaves_no_timer() {
    let (fabric, mut a, mut b) = half_sent(DC);
    a.function.clear_link_faults();
    assert_eq!((eventually(&mut a), b.outcomes()), (vec![(0, OK)], vec![(0, OK)]));
    assert!(fabric.now() < PATIENCE);
}

#[test]
fn a_drained_target_is_silent() {
    let (_, mut a, b) = DC.pair();
    let target = target(&b);
    b.run(&DrainDctIn::new().with_dctn(target.dqp_dct())).unwrap();
    a.post(increment(&a, &b, target));
    assert_eq!((eventually(&mut a), b.word(0)), (vec![(0, RETRIES)], 0));
    assert_eq!(b.event_types(), [EventType::DCT_DRAINED]);
}
