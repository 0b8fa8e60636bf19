//! Sequence numbers, retransmission and duplicates.

use std::time::Duration;

use mlx5_prm::*;
use mlx5_sim::LinkFault;

use super::*;
use crate::end::{MTU, RC, Setup};
use crate::tap::Tap;
use crate::tap::opcode::*;

/// The scene's `ack_timeout` of 14.
const TIMEOUT: Duration = Duration::from_nanos(4096 << 14);

#[test]
fn a_gap_is_asked_for_once_and_needs_no_timeout() {
    let (fabric, mut a, b) = RC.pair();
    let (tap, sent) = (Tap::on(&fabric), a.fill(0, 4 * MTU));
    a.function.add_link_fault(LinkFault::drop().after(1));
    a.post(a.put(&b, 0, 4 * MTU));
    assert_eq!((a.outcomes(), b.bytes(0, 4 * MTU)), (vec![(0, OK)], sent));
    let rest = [(WRITE_MIDDLE, 1), (WRITE_MIDDLE, 2), (WRITE_LAST, 3)];
    let expected =
        [&[(WRITE_FIRST, 0)], &rest[..], &[(ACKNOWLEDGE, 1)], &rest, &[(ACKNOWLEDGE, 3)]];
    assert_eq!(tap.packets(), expected.concat());
}

#[test]
fn silence_ends_after_the_retry_count_and_its_timeouts() {
    let (fabric, mut a, b) = Setup { qp: |qpc| qpc.with_retry_count(u3::new(2)), ..RC }.pair();
    let tap = Tap::on(&fabric);
    b.function.add_link_fault(LinkFault::drop().repeated());
    (0..2).for_each(|_| a.post(a.put(&b, 0, 8)));
    fabric.advance(3 * TIMEOUT - Duration::from_nanos(1));
    assert_eq!(a.outcomes(), []);
    fabric.advance(Duration::from_nanos(1));
    assert_eq!(a.outcomes(), [(0, RETRIES), (1, FLUSHED)]);
    assert_eq!(tap.packets(), [(WRITE_ONLY, 0), (WRITE_ONLY, 1)].repeat(3));
}

#[test]
fn a_timeout_of_zero_waits_for_ever() {
    let qp = |mut qpc: Qpc| {
        qpc.primary_address_path_mut().set_ack_timeout(u5::new(0));
        qpc
    };
    let (fabric, mut a, b) = Setup { qp, ..RC }.pair();
    a.function.add_link_fault(LinkFault::drop());
    a.post(a.put(&b, 0, 8));
    assert_eq!((fabric.skip_to_timer(), a.outcomes(), a.state()), (false, vec![], QpState::RTS));
}

#[test]
fn a_read_resumes_at_its_first_missing_packet() {
    let (fabric, mut a, b) = RC.pair();
    let (tap, held) = (Tap::on(&fabric), b.fill(0, 4 * MTU));
    a.function.add_link_fault(LinkFault::drop().only_responses().after(2));
    a.post(a.get(&b, 0, 4 * MTU));
    assert_eq!((a.outcomes(), a.bytes(0, 4 * MTU)), (vec![(0, OK)], held));
    let reads = tap.packets().into_iter().filter(|packet| packet.0 == READ);
    assert_eq!(Vec::from_iter(reads), [(READ, 0), (READ, 2)]);
}

#[test]
fn a_later_acknowledgement_does_not_complete_a_read_whose_reply_was_lost() {
    let (_, mut a, b) = RC.pair();
    let held = b.fill(0, 8);
    a.function.add_link_fault(LinkFault::drop().only_responses());
    a.post(a.get(&b, 0, 8));
    a.post(a.put(&b, 8, 8));
    assert_eq!((a.outcomes(), a.bytes(0, 8)), (vec![(0, OK), (1, OK)], held));
}

#[test]
fn a_repeated_atomic_gets_its_first_result_and_a_repeated_send_no_buffer() {
    for fault in [LinkFault::duplicate().repeated(), LinkFault::drop().only_responses()] {
        let (_, mut a, mut b) = RC.pair();
        (0..2).for_each(|_| b.receive(b.local(64, 8)));
        a.function.add_link_fault(fault);
        (0..3).for_each(|n| a.post(a.increment(&b, 0, 8 * n)));
        a.post(a.send(64, 8));
        assert_eq!(eventually(&mut a), [(0, OK), (1, OK), (2, OK), (3, OK)]);
        assert_eq!(([0, 8, 16].map(|offset| a.fetched(offset)), b.word(0)), ([0, 1, 2], 3));
        assert_eq!(b.outcomes(), [(0, OK)]);
    }
}

#[test]
fn a_late_copy_of_a_write_does_not_undo_a_later_one() {
    let (_, mut a, b) = RC.pair();
    a.function.add_link_fault(LinkFault::delay(10 * TIMEOUT));
    a.fill(0, 8);
    a.post(a.put(&b, 0, 8));
    a.function.fabric().advance(TIMEOUT);
    assert_eq!(a.outcomes(), [(0, OK)]);
    let later = b.fill(0, 8);
    assert_eq!((eventually(&mut a), b.bytes(0, 8)), (vec![], later));
}

#[test]
fn any_one_packet_may_be_lost_across_the_wrap_of_the_psn() {
    const START: u24 = u24::new(0xff_fffb);
    let setup = Setup { qp: |qpc| qpc.with_next_send_psn(START).with_next_rcv_psn(START), ..RC };
    for lost in 0..14 {
        let (_, mut a, mut b) = setup.pair();
        let (written, read) = (a.fill(0, 3 * MTU), b.fill(4096, 4 * MTU));
        a.function.add_link_fault(LinkFault::drop().after(lost));
        b.receive(b.local(16384, 2 * MTU));
        a.post(a.put(&b, 0, 3 * MTU));
        a.post(a.get(&b, 4096, 4 * MTU));
        a.post(a.increment(&b, 12288, 12288));
        a.post(a.send(0, 2 * MTU));
        assert_eq!(eventually(&mut a), [(0, OK), (1, OK), (2, OK), (3, OK)], "packet {lost}");
        assert_eq!((b.bytes(0, 3 * MTU), a.bytes(4096, 4 * MTU)), (written, read));
        assert_eq!((b.word(12288), b.outcomes()), (1, vec![(0, OK)]));
        let (sender, receiver) = (a.query_qp(a.qpn), b.query_qp(b.qpn));
        let psns = [sender.next_send_psn(), sender.last_acked_psn(), receiver.next_rcv_psn()];
        assert_eq!(psns.map(u32::from), [5, 4, 5]);
        assert_eq!(a.function.traffic().faults, u64::from(lost < 13));
    }
}

#[test]
fn ends_that_disagree_on_the_psn_do_not_talk() {
    let (_, mut a, b) = Setup { qp: |qpc| qpc.with_next_send_psn(u24::new(9)), ..RC }.pair();
    a.fill(0, 8);
    a.post(a.put(&b, 0, 8));
    assert_eq!((eventually(&mut a), b.word(0)), (vec![(0, RETRIES)], 0));
}
