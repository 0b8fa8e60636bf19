//! Counters count what goes wrong on a link.

use mlx5::sim::LinkFault;
use mlx5::{CounterSet, Counters, Device, Inline, Mtu, QpBuilder, Request};

use crate::rig::*;

/// The counters that are not zero.
fn counted(counters: Counters) -> Vec<(&'static str, u32)> {
    counters.iter().filter(|&(_, count)| count > 0).collect()
}

fn sets(a: &End, b: &End) -> [CounterSet; 2] {
    [a, b].map(|end| CounterSet::new(end.pd.device()).unwrap())
}

#[test]
fn each_fault_of_a_link_moves_its_own_counters() {
    const WRITE: (&str, u32) = ("rx_write_requests", 1);
    const READ: (&str, u32) = ("rx_read_requests", 1);
    type Moved = &'static [(&'static str, u32)];
    // A request of three packets, which is a write unless it reads.
    let cases: [(LinkFault, bool, Moved, Moved); 6] = [
        (LinkFault::drop().one_in(0), false, &[], &[WRITE]),
        (LinkFault::drop(), false, &[("packet_seq_err", 1)], &[("out_of_sequence", 1), WRITE]),
        (LinkFault::drop().after(2), false, &[("local_ack_timeout_err", 1)], &[WRITE]),
        (LinkFault::duplicate(), false, &[], &[("duplicate_request", 1), WRITE]),
        (
            LinkFault::drop().only_responses(),
            false,
            &[("local_ack_timeout_err", 1)],
            &[("duplicate_request", 3), WRITE],
        ),
        (
            LinkFault::drop().only_responses(),
            true,
            &[("implied_nak_seq_err", 1)],
            &[("duplicate_request", 1), READ],
        ),
    ];
    for (fault, reads, requester, responder) in cases {
        let (fabric, mut a, b) = ends();
        let [ours, theirs] = sets(&a, &b);
        let new = |end: &End, set| end.rc().mtu(Mtu::Bytes1024).counters(set).create_send_only();
        let (mut qp, _peer) = connect(new(&a, &ours).unwrap(), new(&b, &theirs).unwrap());
        a.watch.0.add_link_fault(fault);
        let (local, remote) = (a.slice(0, 3000), b.remote(0, 3000));
        match reads {
            true => qp.post(Request::read(local, remote).signalled()).unwrap(),
            false => qp.post(Request::write(local, remote).signalled()).unwrap(),
        }
        run_out(&fabric);
        assert_eq!(a.cookies(), [0]);
        let moved = [&ours, &theirs].map(|set| counted(set.read().unwrap()));
        assert_eq!(moved, [requester, responder], "{fault:?}");
        assert_eq!(ours.read().unwrap().retries(), requester.len() as u64);
        assert_eq!(counted(a.pd.device().counters().unwrap().queues), []);
    }
}

#[test]
fn a_queue_without_a_set_counts_in_its_ports() {
    let (fabric, mut a, b) = ends();
    let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp.rnr_retries(3));
    qp.post(Request::send(())).unwrap();
    run_out(&fabric);
    assert_eq!(a.errors().len(), 1);
    let [ours, theirs] = [&a, &b].map(|end| end.pd.device().counters().unwrap());
    assert_eq!(counted(ours.queues), [("rnr_nak_retry_err", 3), ("req_cqe_error", 1)]);
    assert_eq!(counted(theirs.queues), [("out_of_buffer", 4)]);
    assert_eq!((ours.sent_packets, ours.received_packets), (4, 4));
    assert_eq!((theirs.received_bytes, theirs.sent_bytes), (ours.sent_bytes, ours.received_bytes));
}

#[test]
fn datagrams_are_counted_where_they_are_dropped() {
    let (fabric, a, b) = ends();
    b.watch.0.set_pkeys(&[0xffff, 0x8001]);
    let ud = |end: &End| QpBuilder::ud(&end.pd, &end.cq);
    let (mut qp, _) = ud(&a).create().unwrap();
    let targets = [ud(&b).create().unwrap(), ud(&b).pkey(1).create().unwrap()];
    let [unready, foreign] =
        targets.each_ref().map(|(to, _)| qp.destination(&to.endpoint()).unwrap());
    for (to, port_up) in [(&unready, true), (&foreign, true), (&unready, false)] {
        a.watch.0.set_port_up(port_up);
        qp.post_to(to, Request::send(Inline(b"lost"))).unwrap();
        run_out(&fabric);
    }
    let [ours, theirs] = [&a, &b].map(|end| end.pd.device().counters().unwrap());
    assert_eq!((ours.sent_packets, ours.send_errors), (2, 1));
    assert_eq!((theirs.received_packets, theirs.receive_errors), (1, 1));
    assert_eq!(counted(theirs.queues), [("out_of_buffer", 1)]);
}

#[test]
fn a_set_lives_as_long_as_its_queues_and_serves_only_its_device() {
    let (_fabric, a, _b) = ends();
    let before = a.watch.0.objects();
    let count = || a.watch.0.objects().into_iter().find(|kind| kind.0 == "Q counter").unwrap().1;
    let qp = a.rc().counters(&CounterSet::new(a.pd.device()).unwrap()).create_send_only().unwrap();
    assert_eq!(count(), 2);
    drop(qp);
    assert_eq!(count(), 1, "{before:?}");
    let foreign = CounterSet::new(&Device::open("sim").unwrap()).unwrap();
    assert_refused(a.rc().counters(&foreign).create_send_only(), "different devices");
}
