//! Fences: the mode that each request gets, and what the model's reordering makes of them.

use mlx5::prm::FenceMode;
use mlx5::sim::Profile;
use mlx5::{
    Access, Inline, Lane, Placement, PlacementPolicy, PostError, Preference, Qp, QpBuilder, Region,
    RemoteSlice, Request, put_notify,
};

use crate::rig::*;

const SEEDS: u64 = 24;

fn at(level: Placement) -> impl Fn(QpBuilder) -> QpBuilder {
    let allowed = |needs| if level >= needs { Preference::Yes } else { Preference::No };
    let policy = PlacementPolicy::new()
        .adaptive_routing(allowed(Placement::ReadsAndWrites))
        .direct_placement(allowed(Placement::All));
    move |qp| qp.placement(policy)
}

fn modes(qp: &Qp) -> Vec<u8> {
    controls(qp).iter().map(|control| control.fm().raw().value()).collect()
}

#[test]
fn a_fence_posts_nothing_and_costs_the_least_that_will_do() {
    for (level, want) in [
        (Placement::InOrder, [0, 0, 0, 0, 0, 2, 0, 2, 2]),
        (Placement::ReadsAndWrites, [0, 0, 0, 3, 0, 3, 0, 2, 3]),
        (Placement::All, [0, 0, 0, 3, 0, 3, 0, 2, 3]),
    ] {
        let (_fabric, a, b) = ends();
        let (mut qp, _peer, _receives) = link(&a, &b, at(level));
        assert_eq!(qp.placement(), level);
        let (write, read) = (
            Request::write(a.slice(0, 8), b.remote(0, 8)),
            Request::read(a.slice(0, 8), b.remote(0, 8)),
        );
        qp.post(write).unwrap();
        qp.fence();
        qp.fence();
        assert_eq!(modes(&qp), [0]);
        qp.keep_alive().unwrap();
        qp.post(Request::send(())).unwrap();
        qp.post(write).unwrap();
        qp.post(read).unwrap();
        qp.fence();
        qp.post(write).unwrap();
        qp.post(write).unwrap();
        qp.fence();
        qp.post(Request::send(())).unwrap();
        qp.post(read).unwrap();
        assert_eq!(modes(&qp), want, "{level}");
    }
}

#[test]
fn an_in_order_queue_fences_for_a_peer_that_reorders() {
    let (_fabric, a, b) = ends();
    let peer = at(Placement::All)(b.rc()).create_send_only().unwrap();
    let (mut qp, _peer) = connect(a.rc().create_send_only().unwrap(), peer);
    qp.fence();
    qp.post(Request::write((), b.remote(0, 0))).unwrap();
    assert_eq!(controls(&qp)[0].fm(), FenceMode::STRONG_ORDERING);
}

#[test]
fn turning_off_what_a_card_lacks_succeeds_and_demanding_it_does_not() {
    let (_fabric, a, _b) = ends_of(&Profile::cx5(), 0);
    let create = |direct| {
        a.rc().placement(PlacementPolicy::new().direct_placement(direct)).create_send_only()
    };
    create(Preference::No).unwrap();
    assert_refused(create(Preference::Yes), "dp_ordering_ooo_all");
}

/// On how many seeds the older of two writes to one place wins, with `between` posted between them.
fn older_wins(level: Placement, access: Access, between: impl Fn(&mut Qp)) -> usize {
    let lost = |&seed: &u64| {
        let (_fabric, mut a, b) = ends_of(&Profile::cx8(), seed);
        let (mut qp, _peer, mut receives) = link(&a, &b, at(level));
        let target = Region::new(&b.pd, 8, Access::REMOTE | access).unwrap();
        receives.post((), 0).unwrap();
        qp.post(Request::write(Inline(&[1; 8]), target.remote())).unwrap();
        between(&mut qp);
        qp.post(Request::write(Inline(&[2; 8]), target.remote()).signalled()).unwrap();
        assert_eq!(a.cookies(), [0]);
        target.to_vec(0, 8).unwrap() != [2; 8]
    };
    (0..SEEDS).filter(lost).count()
}

#[test]
fn writes_pass_each_other_without_a_fence_and_never_with_one() {
    assert_eq!(older_wins(Placement::InOrder, Access::empty(), |_| {}), 0);
    for (level, access) in [
        (Placement::InOrder, Access::RELAXED_ORDERING),
        (Placement::ReadsAndWrites, Access::empty()),
        (Placement::All, Access::empty()),
        (Placement::All, Access::RELAXED_ORDERING),
    ] {
        assert!(older_wins(level, access, |_| {}) > 0, "{level}, {access:?}");
        assert_eq!(older_wins(level, access, |qp| qp.fence()), 0, "{level}, {access:?}");
        let fence_and_send = |qp: &mut Qp| {
            qp.fence();
            qp.post(Request::send(())).unwrap();
        };
        assert_eq!(older_wins(level, access, fence_and_send), 0, "{level}, {access:?}");
    }
}

#[test]
fn a_read_sees_a_later_write_without_a_fence_and_never_with_one() {
    let sees_it = |fence: bool, seed| {
        let (_fabric, mut a, b) = ends_of(&Profile::cx8(), seed);
        let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp);
        qp.post(Request::read(a.slice(0, 8), b.remote(0, 8))).unwrap();
        if fence {
            qp.fence();
        }
        qp.post(Request::write(Inline(&[1; 8]), b.remote(0, 8)).signalled()).unwrap();
        assert_eq!(a.cookies(), [0]);
        a.bytes(0, 8) != [0; 8]
    };
    assert!((0..SEEDS).any(|seed| sees_it(false, seed)));
    assert!(!(0..SEEDS).any(|seed| sees_it(true, seed)));
}

#[test]
fn a_notice_is_never_seen_before_its_writes() {
    for seed in 0..SEEDS {
        let (fabric, a, mut b) = ends_of(&Profile::cx8(), seed);
        let (mut qp, _peer, mut receives) = link(&a, &b, at(Placement::All));
        let bytes = pattern(seed, 40_000);
        a.memory.write(0, &bytes).unwrap();
        receives.post((), 0).unwrap();
        let list: Vec<_> = (0..4).map(|n| a.transfer(&b, n * 10_000, 10_000)).collect();
        put_notify(&mut [qp.lane(&list, (), 0)]).unwrap();
        while b.cq.poll().next().is_none() {
            assert!(fabric.step());
        }
        assert!(b.bytes(0, bytes.len()) == bytes, "seed {seed}");
    }
}

/// With all but the oldest complete, as many can be posted again as with libmlx5.
#[test]
fn direct_placement_doubles_a_queues_own_receive_ring() {
    let (_fabric, _a, b) = ends();
    for (level, room) in [(Placement::ReadsAndWrites, 8), (Placement::All, 16)] {
        let (_qp, mut receives) = at(level)(b.rc()).recv_depth(8).create().unwrap();
        let posted = (0..).take_while(|&cookie| receives.post((), cookie).is_ok()).count();
        assert_eq!((posted as u32, receives.memory().wqes), (room, room));
    }
    assert_refused(at(Placement::All)(b.rc()).recv_depth(1 << 15).create(), "recv_depth");
}

/// A lane of another transport, which notes what it is asked to do.
struct Foreign {
    ordered: bool,
    verdict: Result<(), PostError>,
    calls: Vec<&'static str>,
}

impl Lane for Foreign {
    fn notice_follows_writes(&self) -> bool {
        self.ordered
    }

    fn check(&mut self) -> Result<(), PostError> {
        self.verdict
    }

    fn put(&mut self) -> Result<(), PostError> {
        self.calls.push("put");
        Ok(())
    }

    fn notify(&mut self, fenced: bool) -> Result<(), PostError> {
        self.calls.push(if fenced { "fenced notice" } else { "notice" });
        Ok(())
    }
}

#[test]
fn notices_are_fenced_only_if_some_lane_needs_it_and_no_fence_is_left() {
    for (ordered, call, notice_mode) in [(true, "notice", 0), (false, "fenced notice", 3)] {
        let (_fabric, a, b) = ends();
        let (mut qp, _peer, _receives) = link(&a, &b, at(Placement::All));
        let list = [a.transfer(&b, 0, 8); 2];
        let mut foreign = Foreign { ordered, verdict: Err(PostError::Full), calls: Vec::new() };
        assert_eq!(
            put_notify(&mut [&mut qp.lane(&list, (), 0) as &mut dyn Lane, &mut foreign]),
            Err(PostError::Full)
        );
        let bad = [mlx5::Transfer { remote: RemoteSlice::new(0, 0, 0), ..list[0] }];
        assert_eq!(
            put_notify(&mut [&mut foreign as &mut dyn Lane, &mut qp.lane(&bad, (), 0)]),
            Err(PostError::OutOfBounds)
        );

        foreign.verdict = Ok(());
        put_notify(&mut [&mut qp.lane(&list, (), 0) as &mut dyn Lane, &mut foreign]).unwrap();
        qp.post(Request::write((), b.remote(0, 0))).unwrap();
        assert_eq!((foreign.calls, modes(&qp)), (vec!["put", call], vec![0, 0, notice_mode, 0]));
    }
}
