//! What a dropped queue leaves in its CQ, and what that costs the others.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use mlx5::sim::Record;
use mlx5::{Cq, Detail, Inline, QpBuilder, Request};

use crate::rig::*;

#[test]
fn its_room_is_free_at_once_unless_it_left_completions() {
    let (fabric, a, b) = ends();
    let mut cq = Cq::new(a.pd.device(), 100).unwrap();
    let whole = QpBuilder::rc(&a.pd, &cq).send_depth(cq.capacity() - 10);
    for _ in 0..20 {
        drop(whole.create_send_only().unwrap());
    }
    let (mut qp, _peer) =
        connect(whole.create_send_only().unwrap(), b.rc().create_send_only().unwrap());
    qp.put([], 5).unwrap();
    fabric.run_until_idle();
    drop(qp);

    let refusal = whole.create_send_only().unwrap_err();
    assert!(matches!(refusal.detail(), Some(Detail::CqTooSmall { polling_helps: true, .. })));
    assert_eq!(Vec::from_iter(cq.poll().map(|done| done.unwrap().cookie())), [5]);
    whole.create_send_only().unwrap();
}

#[test]
fn its_completions_and_errors_keep_its_context_when_an_heir_has_its_number() {
    let (fabric, mut a, b) = ends();
    let mut numbers = Vec::new();
    for context in 1..=3 {
        let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp.send_depth(8).context(context));
        qp.post(Request::write(Inline(b"fine"), b.remote(0, 4)).signalled()).unwrap();
        // The key is the other card's.
        qp.post(Request::write(b.slice(0, 4), b.remote(0, 4))).unwrap();
        fabric.run_until_idle();
        numbers.push(qp.number());
    }
    assert_eq!(numbers, [numbers[0]; 3]);
    let contexts = a.outcomes().into_iter().map(|outcome| match outcome {
        Ok(done) => Ok(done.context()),
        // The ring is gone, but not the WQE that failed.
        Err(error) => Err(error.wqe().and(error.context())),
    });
    let expected = (1..=3).flat_map(|context| [Ok(context), Err(Some(context))]);
    assert_eq!(Vec::from_iter(contexts), Vec::from_iter(expected));
}

#[test]
fn its_completion_survives_whatever_part_of_the_ring_is_polled_before_it() {
    let (fabric, a, b) = ends();
    let mut cq = Cq::new(a.pd.device(), 180).unwrap();
    let builder = QpBuilder::rc(&a.pd, &cq);
    let pair = |depth| {
        let ours = builder.clone().send_depth(depth).create_send_only().unwrap();
        connect(ours, b.rc().send_depth(2).create_send_only().unwrap())
    };
    let (mut busy, _peer) = pair(170);
    for first in (0..170).step_by(13) {
        let (mut short, _peer) = pair(2);
        while busy.put([], 0).is_ok() {}
        fabric.run_until_idle();
        short.put([], 7).unwrap();
        fabric.run_until_idle();
        drop(short);
        assert_eq!(cq.poll().take(first).count(), first);
        while busy.put([], 0).is_ok() {}
        fabric.run_until_idle();
        // Each creation and drop frees what it takes to be drained.
        drop(pair(2));
        let cookies = cq.poll().map(|done| done.unwrap().cookie());
        assert_eq!(Vec::from_iter(cookies.filter(|&cookie| cookie != 0)), [7]);
    }
}

#[test]
fn neither_posting_nor_polling_runs_a_command_for_it() {
    let (fabric, mut a, b) = ends();
    let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp.send_depth(4));
    for _ in 0..50 {
        let (mut gone, ..) = link(&a, &b, |qp| qp.send_depth(2).recv_depth(2));
        gone.fail().unwrap();
        gone.post(Request::send(())).unwrap();
        fabric.run_until_idle();
    }
    let commands = Arc::new(AtomicU32::new(0));
    let counter = commands.clone();
    a.watch.0.set_trace(move |record| {
        counter.fetch_add(matches!(record, Record::Command { .. }).into(), Relaxed);
    });

    assert_eq!(a.errors().len(), 50);
    while qp.post(Request::write(Inline(b"x"), b.remote(0, 1))).is_ok() {}
    assert_eq!((a.completions().len(), qp.drain(), commands.load(Relaxed)), (0, true, 0));
    drop(qp);
    assert!(commands.load(Relaxed) > 0, "the trace sees commands");
}

/// So many that the poller looks ahead in its ring.
#[test]
fn a_crowd_completes_once_each_while_some_of_it_is_dropped() {
    const CROWD: u64 = 2400;
    let (fabric, a, _b) = ends();
    let mut cq = Cq::new(a.pd.device(), 2 * CROWD as u32).unwrap();
    let builder = QpBuilder::rc(&a.pd, &cq).send_depth(2);
    let mut crowd = Vec::from_iter((0..CROWD).map(|context| {
        let qp = builder.clone().context(context).create_send_only().unwrap();
        let itself = qp.endpoint();
        (context, qp.connect(&itself).unwrap())
    }));
    crowd.iter_mut().for_each(|(context, qp)| qp.put([], !*context).unwrap());
    fabric.run_until_idle();
    crowd.retain(|(context, _)| context % 16 != 0);

    let polled = cq.poll().map(Result::unwrap).map(|done| (done.context(), done.cookie()));
    let mut polled = Vec::from_iter(polled);
    polled.sort_unstable();
    assert_eq!(polled, Vec::from_iter((0..CROWD).map(|context| (context, !context))));
}
