//! The rules of replay, one at a time.

use std::time::Duration;

use mlx5::prm::wqe::Operation;
use mlx5::prm::{CqeSyndrome, FenceMode};
use mlx5::replay::{Fate, KeyMap, Outstanding, Plan, Receipt, Replay};
use mlx5::sim::{Fabric, LinkFault};
use mlx5::{
    Access, IndirectRegion, Inline, MAX_MESSAGE, Masked, Mtu, PlacementPolicy, PostError, Qp,
    QpBuilder, Rc, RecvQueue, Region, RemoteSlice, Request, Window, put_notify,
};

use crate::hosts::skip_blocks;
use crate::rig::*;

/// A connection with replay, which has receives for 8 empty or short sends.
struct Pair {
    qp: Qp<Rc, Replay>,
    peer: Qp<Rc, Replay>,
    _receives: RecvQueue,
}

struct Scene {
    fabric: Fabric,
    a: End,
    b: End,
}

impl Scene {
    fn new() -> Self {
        let (fabric, a, b) = ends();
        a.memory.write(0, &pattern(1, 8192)).unwrap();
        Self { fabric, a, b }
    }

    fn pair(&self, options: impl Fn(QpBuilder) -> QpBuilder) -> Pair {
        let usual = |qp: QpBuilder| qp.mtu(Mtu::Bytes1024).psn(0).send_depth(16).recv_depth(8);
        let (qp, peer, mut receives) = link(&self.a, &self.b, |qp| options(usual(qp)).replay());
        (0..8).for_each(|n| receives.post(self.b.slice(100_000 + 256 * n, 256), n).unwrap());
        Pair { qp, peer, _receives: receives }
    }

    fn keys(&self) -> KeyMap<'_> {
        let mut keys = KeyMap::new();
        let remote = self.b.memory.remote();
        keys.local(self.a.memory.local(), &self.a.memory).remote(remote, remote);
        keys
    }

    /// Fails the queue, which reports that once, and takes what it leaves.
    fn abort(&mut self, qp: &mut Qp<Rc, Replay>) -> Outstanding {
        qp.fail().unwrap();
        let mut errors = Vec::new();
        while !qp.drain() {
            errors.extend(self.a.errors());
        }
        assert!(matches!(&errors[..], [error] if error.cookie().is_none()), "{errors:?}");
        qp.take_outstanding().unwrap()
    }

    /// Lets `packets` arrive, and nothing come back.
    fn plan_after(&mut self, packets: u64, pair: &mut Pair) -> Plan {
        self.b.watch.0.add_link_fault(LinkFault::drop().only_responses().repeated());
        self.a.watch.0.add_link_fault(LinkFault::drop().after(packets).repeated());
        self.fabric.run_until_idle();
        let (receipt, outstanding) = (pair.peer.receipt().unwrap(), self.abort(&mut pair.qp));
        [&self.a, &self.b].iter().for_each(|end| end.watch.0.clear_link_faults());
        outstanding.plan(receipt, &self.keys()).unwrap()
    }

    fn write(
        &self,
        offset: u64,
        len: u64,
        cookie: u64,
    ) -> Request<mlx5::op::Write, mlx5::LocalSlice> {
        let (local, remote) = (self.a.slice(offset, len), self.b.remote(offset, len));
        Request::write(local, remote).cookie(cookie)
    }
}

/// The cookies that are settled, with their fates, and those that are pending.
fn sorted(plan: &Plan) -> (Vec<(u64, Fate)>, Vec<u64>) {
    let settled = plan.settled().map(|(request, fate)| (request.cookie(), fate));
    (settled.collect(), plan.pending().map(|request| request.cookie()).collect())
}

fn modes(qp: &Qp<Rc, Replay>) -> Vec<u8> {
    controls(qp).iter().map(|control| control.fm().raw().value()).collect()
}

#[test]
fn a_nop_takes_no_packet_and_a_keep_alive_one_and_neither_is_reported() {
    let mut scene = Scene::new();
    let Pair { qp, .. } = &mut scene.pair(|qp| qp.psn(0xff_fffd));
    qp.post(scene.write(0, 2500, 1)).unwrap();
    assert!(!qp.drain());
    qp.keep_alive().unwrap();
    qp.post(Request::send(scene.a.slice(0, 100)).cookie(2)).unwrap();
    assert_eq!(controls(qp).len(), 4);
    let outstanding = scene.abort(qp);

    let pending = |psn| outstanding.plan(Receipt(psn), &scene.keys()).map(|plan| sorted(&plan).1);
    for (psn, want) in
        [(0xff_fffd, &[1, 2][..]), (0xff_ffff, &[1, 2]), (0, &[2]), (1, &[2]), (2, &[])]
    {
        assert_eq!(pending(psn).unwrap(), want, "{psn:#x}");
    }
    for foreign in [0xff_fffc, 3, 0x7f_fffd, 0x100_0000] {
        assert_refused(pending(foreign), "is not of this connection");
    }
}

#[test]
fn an_empty_write_is_the_users_even_where_it_looks_like_a_keep_alive() {
    let mut scene = Scene::new();
    let mut pair = scene.pair(|qp| qp);
    pair.qp.keep_alive().unwrap();
    pair.qp.post(Request::write((), RemoteSlice::new(0, 0, 0)).cookie(1).signalled()).unwrap();
    let mut plan = scene.plan_after(1, &mut pair);
    let mut spare = scene.pair(|qp| qp);
    plan.reissue(&mut spare.qp).unwrap();
    assert_eq!((controls(&spare.qp).len(), scene.a.cookies()), (1, vec![1]));
}

#[test]
fn packets_are_counted_by_the_connections_mtu_and_not_the_ports() {
    let mut scene = Scene::new();
    let qp = scene.a.rc().replay().create_send_only().unwrap();
    let peer = scene.b.rc().replay().mtu(Mtu::Bytes256).create().unwrap();
    let ((qp, peer), _receives) = (connect(qp, peer.0), peer.1);
    let mut pair = Pair { qp, peer, _receives };
    (1..=2).for_each(|cookie| pair.qp.post(scene.write(0, 1024, cookie)).unwrap());
    assert_eq!(sorted(&scene.plan_after(7, &mut pair)), (vec![(1, Fate::Delivered)], vec![2]));
}

#[test]
fn more_packets_may_be_outstanding_than_there_are_sequence_numbers() {
    let mut scene = Scene::new();
    let Pair { qp, .. } = &mut scene.pair(|qp| qp.mtu(Mtu::Bytes256));
    let parts = vec![scene.a.memory.local(); MAX_MESSAGE as usize / MEMORY];
    let huge = IndirectRegion::new(&scene.a.pd, &parts, Access::empty()).unwrap();
    (0..5).for_each(|cookie| qp.post(Request::send(huge.local()).cookie(cookie)).unwrap());
    let mut keys = KeyMap::new();
    keys.local(huge.local(), &huge);
    let plan = scene.abort(qp).plan(Receipt(2 << 22), &keys).unwrap();
    assert_eq!(sorted(&plan), (vec![(0, Fate::Delivered), (1, Fate::Delivered)], vec![2, 3, 4]));
}

#[test]
fn a_list_is_delivered_only_with_its_last_element_and_only_its_rest_goes_again() {
    for (packets, again) in [(0, 4), (1, 3), (2, 3), (3, 2), (4, 1), (5, 0)] {
        let mut scene = Scene::new();
        let mut pair = scene.pair(|qp| qp);
        let list = [(0, 1000), (1000, 2000), (3000, 0)];
        let list = list.map(|(offset, len)| scene.a.transfer(&scene.b, offset, len));
        put_notify(&mut [pair.qp.lane(&list, Inline(b"done"), 7)]).unwrap();
        let mut plan = scene.plan_after(packets, &mut pair);
        let mut spare = scene.pair(|qp| qp);
        plan.reissue(&mut spare.qp).unwrap();
        assert_eq!(controls(&spare.qp).len(), again);

        let mut completed = scene.a.cookies();
        completed.extend(sorted(&plan).0.iter().map(|settled| settled.0));
        let notices = scene.b.outcomes().into_iter().flatten().count();
        assert_eq!((completed, notices), (vec![7], 1));
        assert_eq!(scene.b.bytes(0, 3000), scene.a.bytes(0, 3000));
    }
}

#[test]
fn what_fetches_is_reissued_or_unknowable_and_never_delivered() {
    use Fate::{Delivered, Unknowable};
    let cases: [(u64, &[_], &[u64]); 6] = [
        (0, &[], &[1, 2, 3, 4]),
        // The read has arrived, but its reply has not.
        (1, &[], &[1, 2, 3, 4]),
        // Half of the write may have changed what it was to read.
        (2, &[(1, Unknowable)], &[2, 3, 4]),
        (3, &[(1, Unknowable), (2, Delivered)], &[3, 4]),
        (4, &[(1, Unknowable), (2, Delivered), (3, Unknowable)], &[4]),
        (5, &[(1, Unknowable), (2, Delivered), (3, Unknowable)], &[4]),
    ];
    for (packets, settled, pending) in cases {
        let mut scene = Scene::new();
        let (mut pair, a, b) = (scene.pair(|qp| qp), &scene.a, &scene.b);
        pair.qp.post(Request::read(a.slice(9000, 8), b.remote(0, 8)).cookie(1)).unwrap();
        pair.qp.post(scene.write(0, 2048, 2)).unwrap();
        pair.qp.post(Request::fetch_add(a.slice(9008, 8), b.remote(4096, 8), 1).cookie(3)).unwrap();
        pair.qp.get([a.transfer(b, 5000, 8)], 4).unwrap();
        let mut plan = scene.plan_after(packets, &mut pair);
        assert_eq!(sorted(&plan), (settled.to_vec(), pending.to_vec()), "after {packets}");

        let mut spare = scene.pair(|qp| qp);
        plan.reissue(&mut spare.qp).unwrap();
        assert_eq!(
            (scene.a.cookies(), scene.b.bytes(4096, 8)),
            (vec![4], 1u64.to_ne_bytes().to_vec())
        );
    }
}

#[test]
fn a_send_that_is_late_for_the_receipt_does_not_arrive_twice() {
    let mut scene = Scene::new();
    let mut pair = scene.pair(|qp| qp);
    scene.a.watch.0.add_link_fault(LinkFault::delay(Duration::from_millis(5)));
    pair.qp.post(Request::send(Inline(b"once")).cookie(1).signalled()).unwrap();
    let mut plan = scene.plan_after(1, &mut pair);
    let mut spare = scene.pair(|qp| qp);
    plan.reissue(&mut spare.qp).unwrap();
    run_out(&scene.fabric);
    let arrivals: Vec<_> =
        scene.b.outcomes().into_iter().flatten().map(|done| done.queue()).collect();
    assert_eq!((arrivals, scene.a.cookies()), (vec![spare.peer.number()], vec![1]));
}

/// A card may place writes that lie beyond its receipt. The model does not, so the receipt is set back.
#[test]
fn writes_that_had_landed_beyond_the_receipt_end_in_the_same_order() {
    let mut scene = Scene::new();
    let reordering = |qp: QpBuilder| qp.placement(PlacementPolicy::new());
    let mut pair = scene.pair(reordering);
    for n in 0..4 {
        pair.qp.fence();
        pair.qp.post(Request::write(scene.a.slice(n, 2000), scene.b.remote(0, 2000))).unwrap();
    }
    scene.b.watch.0.add_link_fault(LinkFault::drop().only_responses().repeated());
    scene.fabric.run_until_idle();
    scene.b.watch.0.clear_link_faults();
    assert_ne!(pair.peer.receipt().unwrap(), Receipt(0));

    let mut spare = scene.pair(reordering);
    let outstanding = scene.abort(&mut pair.qp);
    outstanding.plan(Receipt(0), &scene.keys()).unwrap().reissue(&mut spare.qp).unwrap();
    assert!(scene.a.cookies().is_empty());
    assert_eq!(scene.b.bytes(0, 2000), scene.a.bytes(3, 2000));
}

#[test]
fn every_shape_is_read_back_across_the_end_of_a_used_ring_and_of_its_index() {
    let mut scene = Scene::new();
    let options =
        |qp: QpBuilder| qp.max_inline(200).send_slices(3).masked_atomics(true).send_depth(8);
    let (bytes, slices) = (pattern(2, 200), [0, 50, 90].map(|offset| scene.a.slice(offset, 30)));
    let (result, remote) = (scene.a.slice(9000, 8), scene.b.remote(0, 300));
    let word = Masked { value: 0x1122_3344_5566_7788_u64, mask: 0xff00 };
    let post = |qp: &mut Qp<Rc, Replay>| {
        qp.post(Request::masked_compare_swap(result, remote, word, word)).unwrap();
        qp.post(Request::write(Inline(&bytes), remote).immediate(9)).unwrap();
        qp.post(Request::write((), RemoteSlice::new(1, 0, 2)).fenced()).unwrap();
        qp.post(Request::send((Inline(&bytes[..50]), &slices)).solicited().signalled()).unwrap();
    };
    let describe = |qp: &Qp<Rc, Replay>| {
        rung(qp, |wqe| {
            format!(
                "{:?} {:?} {:#x}",
                wqe.operation(),
                wqe.data().collect::<Vec<_>>(),
                wqe.control().fm_ce_se()
            )
        })
    };
    let mut fresh = scene.pair(options);
    post(&mut fresh.qp);
    let want = describe(&fresh.qp);
    drop(fresh);

    let blocks = scene.pair(options).qp.memory().blocks;
    for start in (blocks - 9..blocks).chain([0xffff]) {
        let mut pair =
            scene.pair(|qp| options(qp).send_depth(if start > blocks { 256 } else { 8 }));
        // These leave four blocks of inline bytes each, for a short WQE to end in the middle of.
        for _ in 0..4 {
            pair.qp.post(Request::write(Inline(&[0xff; 200]), remote).signalled()).unwrap();
        }
        scene.a.cookies();
        skip_blocks(&mut pair.qp, &mut scene.a.cq, &scene.fabric, start - 16);
        post(&mut pair.qp);
        let mut plan = scene.plan_after(0, &mut pair);
        let mut spare = scene.pair(options);
        plan.reissue(&mut spare.qp).unwrap();
        assert_eq!(describe(&spare.qp), want, "from block {start}");
        scene.b.outcomes();
        assert_eq!(scene.a.cookies(), [0]);
    }
}

#[test]
fn what_was_strictly_ordered_goes_through_the_new_strict_key() {
    let mut scene = Scene::new();
    let relaxed = |region: &Region| {
        region.share(&scene.b.pd, Access::REMOTE | Access::RELAXED_ORDERING).unwrap()
    };
    let (old, new) = (relaxed(&scene.b.memory), relaxed(&scene.b.memory));
    let (mut pair, local) = (scene.pair(|qp| qp), scene.a.slice(0, 8));
    pair.qp.post(Request::write(local, old.remote())).unwrap();
    pair.qp.fence();
    pair.qp.post(Request::write(local, old.remote())).unwrap();
    pair.qp.post(Request::fetch_add(local, old.remote(), 1)).unwrap();
    pair.qp.post(Request::write(local, scene.b.memory.remote()).signalled()).unwrap();

    let outstanding = scene.abort(&mut pair.qp);
    let mut keys = KeyMap::new();
    keys.local(scene.a.memory.local(), &scene.a.memory);
    keys.remote(old.remote(), new.remote()).remote(scene.b.memory.remote(), new.remote());
    let mut spare = scene.pair(|qp| qp);
    outstanding.plan(Receipt(0), &keys).unwrap().reissue(&mut spare.qp).unwrap();
    let is_relaxed = rung(&spare.qp, |wqe| match wqe.operation() {
        Operation::Write { remote, .. } | Operation::Atomic { remote, .. } => {
            assert_eq!(remote.raddr(), new.remote().address());
            remote.rkey() == new.remote().key()
        }
        _ => panic!("{wqe}"),
    });
    assert_eq!((is_relaxed, scene.a.cookies()), (vec![true, false, false, false], vec![0]));
}

#[test]
fn fences_are_those_that_the_spare_needs() {
    let at = |reorders: bool| {
        move |qp: QpBuilder| if reorders { qp.placement(PlacementPolicy::new()) } else { qp }
    };
    for (failed_reorders, spare_reorders, want) in
        [(false, false, [0, 0, 0, 0]), (true, true, [0, 3, 0, 3]), (false, true, [3, 3, 3, 3])]
    {
        let mut scene = Scene::new();
        let mut pair = scene.pair(at(failed_reorders));
        for fenced in [false, true, false] {
            fenced.then(|| pair.qp.fence());
            pair.qp.post(scene.write(0, 8, 0)).unwrap();
        }
        // No request has taken this one when the connection fails.
        pair.qp.fence();
        let mut plan = scene.plan_after(0, &mut pair);
        assert!(plan.pending().map(|request| request.is_fenced()).eq([false, true, false]));
        let mut spare = scene.pair(at(spare_reorders));
        plan.reissue(&mut spare.qp).unwrap();
        spare.qp.post(scene.write(0, 8, 0)).unwrap();
        assert_eq!(modes(&spare.qp), want);
    }
}

#[test]
fn a_request_that_cannot_move_fails_by_its_cookie_and_leaves_its_fence() {
    let mut scene = Scene::new();
    let options = |qp: QpBuilder| qp.max_key_parts(1).placement(PlacementPolicy::new());
    let (mut pair, a, b) = (scene.pair(options), &scene.a, &scene.b);
    let (gone, mut window) =
        (Region::new(&a.pd, 8, Access::empty()).unwrap(), Window::new(&a.pd).unwrap());
    let unknown = RemoteSlice::new(b.remote(0, 8).address(), 8, 0xbad00);
    let beyond =
        RemoteSlice::new(b.remote(0, 8).address() + MEMORY as u64 - 4, 8, b.remote(0, 8).key());
    pair.qp.post(scene.write(0, 8, 1)).unwrap();
    pair.qp.fence();
    pair.qp.post(Request::write(gone.local(), b.remote(0, 8)).cookie(2)).unwrap();
    let good = a.transfer(b, 0, 8);
    pair.qp.put([good, mlx5::Transfer { remote: unknown, ..good }], 3).unwrap();
    pair.qp.post(Request::read(a.slice(0, 8), beyond).cookie(4)).unwrap();
    pair.qp.post(window.bind(a.slice(0, 8), Access::REMOTE_READ).unwrap().cookie(5)).unwrap();
    pair.qp.post(Request::send_invalidate((), unknown).cookie(6)).unwrap();
    pair.qp.post(scene.write(0, 8, 7).signalled()).unwrap();
    drop(gone);

    let mut plan = scene.plan_after(0, &mut pair);
    let (unmapped, stuck) = (Fate::Unmapped, Fate::NotReplayable);
    let settled = vec![(2, unmapped), (3, unmapped), (4, unmapped), (5, stuck), (6, stuck)];
    assert_eq!(sorted(&plan), (settled, vec![1, 7]));
    let mut spare = scene.pair(options);
    plan.reissue(&mut spare.qp).unwrap();
    assert_eq!(
        (controls(&spare.qp)[1].fm(), scene.a.cookies()),
        (FenceMode::STRONG_ORDERING, vec![7])
    );
}

#[test]
fn a_spare_that_fails_says_so_and_what_it_never_took_goes_to_the_next() {
    let mut scene = Scene::new();
    let mut pair = scene.pair(|qp| qp);
    (1..=8).for_each(|n| pair.qp.post(scene.write(8 * n, 8, n).signalled()).unwrap());
    let mut first = scene.plan_after(1, &mut pair);

    let mut spare = scene.pair(|qp| qp.send_depth(3));
    spare.qp.fail().unwrap();
    assert_eq!(first.reissue(&mut spare.qp), Err(PostError::Full));
    assert_eq!(scene.a.errors()[0].syndrome(), Some(CqeSyndrome::WR_FLUSH_ERR));
    assert_eq!(first.reissue(&mut spare.qp), Err(PostError::Failed));
    assert_eq!(spare.qp.post(scene.write(0, 8, 0)), Err(PostError::Failed));
    assert_eq!(spare.qp.put([scene.a.transfer(&scene.b, 0, 8)], 0), Err(PostError::Failed));
    assert_eq!(put_notify(&mut [spare.qp.lane(&[], (), 0)]), Err(PostError::Failed));

    let (outstanding, keys) = (spare.qp.take_outstanding().unwrap(), scene.keys());
    let mut second = outstanding.plan(spare.peer.receipt().unwrap(), &keys).unwrap();
    second.append(first, &keys);
    let mut last = scene.pair(|qp| qp);
    second.reissue(&mut last.qp).unwrap();
    assert_eq!(scene.a.cookies(), [2, 3, 4, 5, 6, 7, 8]);
    assert_eq!(scene.b.bytes(8, 64), scene.a.bytes(8, 64));
}

#[test]
fn a_spare_that_is_too_small_takes_nothing_and_another_can() {
    let mut scene = Scene::new();
    let mut pair = scene.pair(|qp| qp);
    pair.qp.put([scene.a.transfer(&scene.b, 0, 8); 4], 1).unwrap();
    let mut plan = scene.plan_after(0, &mut pair);
    let (mut small, mut large) = (scene.pair(|qp| qp.send_depth(3)), scene.pair(|qp| qp));
    assert_eq!(plan.reissue(&mut small.qp), Err(PostError::TooLarge));
    plan.reissue(&mut large.qp).unwrap();
    assert_eq!((controls(&small.qp).len(), scene.a.cookies()), (0, vec![1]));
}

#[test]
fn requests_are_taken_once_and_later_ones_are_judged_by_the_same_receipt() {
    let mut scene = Scene::new();
    let mut pair = scene.pair(|qp| qp);
    (1..=2).for_each(|n| pair.qp.post(scene.write(0, 8, n)).unwrap());
    assert_refused(pair.qp.take_outstanding(), "poll the CQ");
    assert_eq!(sorted(&scene.plan_after(1, &mut pair)).1, [2]);

    let receipt = pair.peer.receipt().unwrap();
    let again = pair.qp.take_outstanding().unwrap().plan(receipt, &scene.keys()).unwrap();
    assert_eq!(sorted(&again), (vec![], vec![]));
    pair.qp.post(scene.write(0, 8, 3)).unwrap();
    let late = scene.abort(&mut pair.qp).plan(receipt, &scene.keys()).unwrap();
    assert_eq!(sorted(&late), (vec![], vec![3]));
}

#[test]
fn a_queue_is_reset_only_once_its_requests_are_taken_and_can_then_take_them_back() {
    let mut scene = Scene::new();
    let create = |end: &End| end.rc().replay().create_send_only().unwrap();
    let (mut qp, mut peer) = connect(create(&scene.a), create(&scene.b));
    qp.post(scene.write(0, 3000, 1).signalled()).unwrap();
    for _ in 0..2 {
        qp.fail().unwrap();
        let receipt = peer.receipt().unwrap();
        assert_eq!(scene.a.errors().len(), 1);
        let (error, mut kept) = qp.reset(None).unwrap_err().into_parts();
        assert_refused(Err::<(), _>(error), "take_outstanding");
        let mut plan = kept.take_outstanding().unwrap().plan(receipt, &scene.keys()).unwrap();
        (qp, peer) = connect(kept.reset(None).unwrap(), peer.reset(None).unwrap());
        plan.reissue(&mut qp).unwrap();
    }
    assert_eq!((scene.a.cookies(), scene.b.bytes(0, 3000)), (vec![1], scene.a.bytes(0, 3000)));
}

#[test]
#[allow(unsafe_code)]
fn a_damaged_ring_is_an_error_that_loses_nothing() {
    let mut scene = Scene::new();
    let Pair { qp, .. } = &mut scene.pair(|qp| qp);
    (1..=2).for_each(|n| qp.post(scene.write(0, 8, n).signalled()).unwrap());
    qp.fail().unwrap();
    assert_eq!(scene.a.errors().len(), 1);
    let second = qp.memory().ring.cast::<mlx5::prm::WqeCtrlSeg>().as_ptr().wrapping_byte_add(64);
    // SAFETY: the second block of a ring that the device is done with.
    let intact = unsafe { second.read() };
    for ds in [0, 1, 63] {
        // SAFETY: as above.
        unsafe { second.write(intact.with_ds(mlx5::prm::u6::new(ds))) };
        assert_refused(qp.take_outstanding(), "overwritten at index 1");
    }
    // SAFETY: as above.
    unsafe { second.write(intact) };
    assert_eq!(qp.take_outstanding().unwrap().requests().len(), 2);
}
