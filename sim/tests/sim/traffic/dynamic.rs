//! DC.

use std::time::Duration;

use mlx5_prm::*;
use mlx5_sim::LinkFault;

use super::*;
use crate::end::{DC, MTU};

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
    assert_eq!((eventually(&mut a), b.outcomes()), (vec![(0, RETRIES)], vec![]));
    a.function.clear_link_faults();
    a.restart(&b);
    a.post(send);
    assert_eq!(b.outcomes(), [(0, Some(CqeSyndrome::REMOTE_ABORTED_ERR)), (1, OK)]);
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
