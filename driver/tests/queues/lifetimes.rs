//! Attempts on the safety argument from safe code.

use std::mem::forget;
use std::panic::{AssertUnwindSafe, catch_unwind};

use mlx5::prm::CqeSyndrome;
use mlx5::{Access, Bytes, Cq, Inline, Pd, QpBuilder, Region, Request, SrqBuilder, Transfer};

use crate::rig::*;

fn orders(count: usize) -> Vec<Vec<usize>> {
    (0..count).fold(vec![vec![]], |orders, next| {
        let insert = |order: Vec<usize>| {
            (0..=next).map(move |at| [&order[..at], &[next], &order[at..]].concat())
        };
        orders.into_iter().flat_map(insert).collect()
    })
}

/// After each drop, new regions and a new connection take the numbers that came free. Nothing of
/// the old traffic may reach them.
#[test]
fn objects_go_in_every_order_with_requests_in_flight() {
    const LEN: u64 = 3 * 4096;
    let (fabric, mut a, mut b) = ends();
    let mut reused = 0;
    for (round, order) in orders(6).into_iter().enumerate() {
        let region = |end: &End| Region::new(&end.pd, LEN as usize, Access::REMOTE).unwrap();
        let (source, target, cq) = (region(&a), region(&b), Cq::new(a.pd.device(), 8).unwrap());
        source.write(0, &[0xee; LEN as usize]).unwrap();
        let (peer, mut receives) = b.rc().send_depth(2).recv_depth(2).create().unwrap();
        let qp =
            QpBuilder::rc(&a.pd, &cq).send_depth(8).rnr_retries(1).retries(1).create_send_only();
        let (mut qp, peer) = connect(qp.unwrap(), peer);
        for _ in 0..2 {
            receives.post(target.local(), 1).unwrap();
            qp.post(Request::write(source.local(), target.remote()).signalled()).unwrap();
            qp.post(Request::send(source.local()).signalled()).unwrap();
            qp.post(Request::read(source.local(), target.remote()).signalled()).unwrap();
        }
        let old_numbers =
            [qp.number(), peer.number(), source.local().key() >> 8, target.local().key() >> 8];
        let objects: [Box<dyn Send>; 6] = [
            Box::new(source),
            Box::new(target),
            Box::new(cq),
            Box::new(qp),
            Box::new(peer),
            Box::new(receives),
        ];
        let mut objects = objects.map(Some);

        let mut heirs = Vec::new();
        for at in order {
            (0..round % 3).for_each(|_| _ = fabric.step());
            objects[at] = None;
            let (qp, peer, mut receives) = link(&a, &b, |qp| qp.send_depth(2).recv_depth(1));
            let (here, there) = (region(&a), region(&b));
            receives.post(there.local(), 2).unwrap();
            let numbers =
                [qp.number(), peer.number(), here.local().key() >> 8, there.local().key() >> 8];
            reused += numbers.iter().zip(old_numbers).filter(|&(new, old)| *new == old).count();
            heirs.push((here, there, qp, peer, receives));
        }
        run_out(&fabric);
        for (here, there, ..) in &heirs {
            assert!(
                [here, there]
                    .iter()
                    .all(|region| region.to_vec(0, LEN as usize).unwrap() == [0; LEN as usize])
            );
        }
        assert!(a.outcomes().is_empty());
        for outcome in b.outcomes() {
            assert_eq!(
                outcome.map_or_else(|error| error.cookie(), |done| Some(done.cookie())),
                Some(1)
            );
        }
    }
    assert_eq!(reused, 720 * 4, "the model gives each number out again at once");
}

#[test]
fn a_slice_that_outlives_its_region_reaches_no_later_one_of_the_same_key() {
    let (_fabric, mut a, b) = ends();
    let region = |end: &End| Region::new(&end.pd, 4096, Access::REMOTE).unwrap();
    let heir_of = |end: &End, key| {
        std::iter::repeat_with(|| region(end)).take(100_000).find(|new| new.local().key() == key)
    };
    let (stale_local, stale_remote) = (region(&a).local(), region(&b).remote());
    let heirs = [heir_of(&a, stale_local.key()).unwrap(), heir_of(&b, stale_remote.key()).unwrap()];
    b.memory.write(0, &[1; 4096]).unwrap();

    let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp);
    qp.post(Request::read(stale_local, b.memory.remote())).unwrap();
    assert_eq!(a.errors()[0].syndrome(), Some(CqeSyndrome::LOCAL_PROT_ERR));
    let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp);
    qp.post(Request::write(Inline(&[1]), stale_remote)).unwrap();
    assert_eq!(a.errors()[0].syndrome(), Some(CqeSyndrome::REMOTE_ACCESS_ERR));
    assert!(heirs.iter().all(|heir| heir.to_vec(0, 4096).unwrap() == [0; 4096]));
}

#[test]
fn the_slices_of_another_device_or_domain_are_refused() {
    let (_fabric, mut a, b) = ends();
    let other_domain =
        Region::new(&Pd::new(a.pd.device()).unwrap(), 64, Access::LOCAL_WRITE).unwrap();
    b.memory.write(100, &[1; 64]).unwrap();
    for foreign in [b.slice(0, 64), other_domain.local()] {
        let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp);
        qp.post(Request::read(foreign, b.remote(100, 64))).unwrap();
        assert_eq!(a.errors()[0].syndrome(), Some(CqeSyndrome::LOCAL_PROT_ERR));
    }
    assert_eq!([a.bytes(0, 64), b.bytes(0, 64), other_domain.to_vec(0, 64).unwrap()], [[0; 64]; 3]);
}

#[test]
fn a_dropped_queues_completions_do_not_go_to_the_heir_of_its_number() {
    let (fabric, mut a, b) = ends();
    let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp.send_depth(4));
    (1..=4)
        .for_each(|n| qp.post(Request::write((), b.remote(0, 0)).cookie(n).signalled()).unwrap());
    fabric.run_until_idle();
    let number = qp.number();
    drop(qp);

    let (mut heir, _peer, _receives) = link(&a, &b, |qp| qp.send_depth(4));
    assert_eq!(heir.number(), number);
    heir.post(Request::write((), b.remote(0, 0)).cookie(5).signalled()).unwrap();
    assert!(a.cq.poll().map(|done| done.unwrap().cookie()).eq(1..=4));
    assert!(!heir.drain());
    assert_eq!(a.cookies(), [5]);
}

/// A queue with two CQs may take its tag from either's count, so each CQ gets both roles.
#[test]
fn a_poll_that_is_under_way_does_not_take_a_new_queue_for_a_dropped_one() {
    let (fabric, a, b) = ends();
    let mut kept = Vec::new();
    for round in 0..8 {
        let mut cqs = [0; 2].map(|_| Cq::new(b.pd.device(), 16).unwrap());
        cqs.rotate_left(round % 2);
        let [polled, other] = cqs.each_ref().map(Cq::handle);
        let inbox = SrqBuilder::new(&b.pd, &polled, 2).create_inbox(Bytes::new(64)).unwrap();
        let dropped = QpBuilder::rc(&b.pd, &polled).send_depth(2).create_on(&inbox).unwrap();

        let mut poll = cqs[0].poll();
        drop(dropped);
        let builder = QpBuilder::rc(&b.pd, &other).recv_cq(&polled).send_depth(2).recv_depth(2);
        let (new, mut receives) = builder.create().unwrap();
        let (mut qp, _new) = connect(a.rc().send_depth(2).create_send_only().unwrap(), new);
        receives.post(b.slice(0, 8), 9).unwrap();
        qp.post(Request::send(a.slice(0, 8))).unwrap();
        fabric.run_until_idle();

        let completion = poll.next().unwrap().unwrap();
        let cookie = completion.cookie();
        assert!(completion.into_message().is_none(), "it lent a buffer that the device holds");
        assert_eq!(cookie, 9);
        drop(poll);
        kept.push(cqs);
    }
}

#[test]
fn forgotten_guards_lose_nothing() {
    let (fabric, mut a, mut b) = ends();
    a.cq = Cq::new(a.pd.device(), 8).unwrap();
    let (mut qp, _peer, mut receives) = link(&a, &b, |qp| qp.send_depth(8).recv_depth(2));
    for n in 0..300 {
        let mut abandoned = receives.batch();
        abandoned.push(b.slice(100, 8), u64::MAX).unwrap();
        forget(abandoned);
        receives.post(b.slice(0, 8), n).unwrap();

        let mut batch = qp.batch();
        batch.push(Request::write(Inline(&[n as u8]), b.remote(50, 1))).unwrap();
        forget(batch);
        qp.post(Request::send(Inline(&[n as u8])).cookie(n).signalled()).unwrap();
        fabric.run_until_idle();
        let mut poll = a.cq.poll();
        assert_eq!(poll.next().unwrap().unwrap().cookie(), n);
        forget(poll);
        assert_eq!(
            (b.cookies(), b.bytes(0, 1), b.bytes(50, 1)),
            (vec![n], vec![n as u8], vec![n as u8])
        );
    }
    assert_eq!(b.bytes(100, 8), [0; 8]);
}

/// Claims one length, and yields another.
struct Liar(usize, std::vec::IntoIter<Transfer>);

impl Iterator for Liar {
    type Item = Transfer;

    fn next(&mut self) -> Option<Transfer> {
        self.1.next()
    }
}

impl ExactSizeIterator for Liar {
    fn len(&self) -> usize {
        self.0
    }
}

#[test]
fn a_list_that_panics_or_lies_cannot_overrun_the_ring() {
    let (_fabric, mut a, b) = ends();
    let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp.send_depth(8));
    let element = a.transfer(&b, 0, 8);
    let panicking =
        (0..4).map(|n| if n < 3 { element } else { std::panic::resume_unwind(Box::new(())) });
    assert!(catch_unwind(AssertUnwindSafe(|| qp.put(panicking, 1))).is_err());
    assert!(controls(&qp).is_empty() && qp.drain());

    qp.put(Liar(2, vec![element; 1000].into_iter()), 2).unwrap();
    qp.put(Liar(5, vec![element; 1].into_iter()), 3).unwrap();
    assert_eq!((controls(&qp).len(), a.cookies()), (3, vec![2, 3]));
}

#[test]
fn a_message_is_readable_only_through_its_own_inbox_and_is_never_overwritten() {
    let (fabric, mut a, mut b) = ends();
    let inbox = |b: &End| SrqBuilder::new(&b.pd, &b.cq, 1).create_inbox(Bytes::new(4096)).unwrap();
    let (own, mut other) = (inbox(&b), inbox(&b));
    let qp = a.rc().rnr_retries(1).create_send_only().unwrap();
    let (mut qp, _peer) = connect(qp, b.rc().create_on(&own).unwrap());
    qp.post(Request::send(Inline(b"first"))).unwrap();
    let message = b.completions().remove(0).into_message().unwrap();
    let held = own.bytes(&message);

    qp.post(Request::send(Inline(b"again"))).unwrap();
    run_out(&fabric);
    assert_eq!(
        (held, a.errors()[0].syndrome()),
        (&b"first"[..], Some(CqeSyndrome::RNR_RETRY_EXC_ERR))
    );
    assert!(!other.owns(&message));
    assert!(catch_unwind(AssertUnwindSafe(|| other.bytes(&message).len())).is_err());
    assert!(catch_unwind(AssertUnwindSafe(|| other.release(message))).is_err());
}

#[test]
fn everything_is_given_back() {
    let (_fabric, mut a, b) = ends();
    let before = a.watch.0.objects();
    let inbox = SrqBuilder::new(&a.pd, &a.cq, 4).create_inbox(Bytes::new(64)).unwrap();
    let target = QpBuilder::dc(&a.pd, &a.cq).create_target(&inbox).unwrap();
    let queues = (
        link(&a, &b, |qp| qp),
        a.rc().create_on(&inbox).unwrap(),
        mlx5::Window::new(&a.pd).unwrap(),
    );
    assert!(a.outcomes().is_empty());
    assert_ne!(a.watch.0.objects(), before);
    drop((inbox, target, queues));
    assert!(a.outcomes().is_empty());
    assert_eq!(a.watch.0.objects(), before);
}
