//! Fences beyond one write after another: lists, reads, DC, and orders that nobody asked for.

use mlx5::prm::FenceMode;
use mlx5::sim::{Profile, Quirk};
use mlx5::{
    Access, Bytes, Inline, PlacementPolicy, PostError, QpBuilder, Region, Request, SrqBuilder,
    Transfer, TransportKind, Window, put_notify,
};

use crate::rig::*;

/// Holds a litmus test, which says whether it saw a reordering, to both of its sides.
#[track_caller]
pub(crate) fn only_without_a_fence(reorders: impl Fn(bool, u64) -> bool) {
    assert!((0..24).any(|seed| reorders(false, seed)), "the model never reorders");
    assert!(!(0..24).any(|seed| reorders(true, seed)), "the fence does not hold");
}

pub(crate) fn relaxed_only() -> Profile {
    Profile::cx8().with_quirk(Quirk::RelaxedOnly)
}

/// Each reason for disorder: the card, whether a placement policy allows it, and a region's access.
fn disorders() -> [(Profile, bool, Access); 3] {
    [
        (Profile::cx8(), true, Access::empty()),
        (Profile::cx8(), false, Access::RELAXED_ORDERING),
        (relaxed_only(), false, Access::empty()),
    ]
}

fn reordering(qp: QpBuilder) -> QpBuilder {
    qp.placement(PlacementPolicy::new())
}

#[test]
fn every_element_of_a_list_stays_behind_its_fence() {
    for (card, policy, access) in disorders() {
        only_without_a_fence(|fence, seed| {
            let (_fabric, mut a, b) = ends_of(&card, seed);
            let (mut qp, _peer, _receives) =
                link(&a, &b, |qp| if policy { reordering(qp) } else { qp });
            let target = Region::new(&b.pd, 24, Access::REMOTE | access).unwrap();
            qp.post(Request::write(Inline(&[1; 24]), target.remote())).unwrap();
            fence.then(|| qp.fence());
            let word = |at| Transfer {
                local: a.slice(0, 8),
                remote: target.remote().slice(at, 8).unwrap(),
            };
            qp.put([0, 8, 16].map(word), 1).unwrap();
            assert_eq!(a.cookies(), [1]);
            target.to_vec(0, 24).unwrap() != [0; 24]
        });
    }
}

#[test]
fn a_later_reply_lands_later_only_behind_a_fence() {
    for (card, policy, access) in disorders() {
        only_without_a_fence(|fence, seed| {
            let (_fabric, mut a, b) = ends_of(&card, seed);
            let (mut qp, _peer, _receives) =
                link(&a, &b, |qp| if policy { reordering(qp) } else { qp });
            let local = Region::new(&a.pd, 8, Access::LOCAL_WRITE | access).unwrap();
            b.memory.write(8, &[2; 8]).unwrap();
            qp.post(Request::read(local.local(), b.remote(0, 8))).unwrap();
            fence.then(|| qp.fence());
            qp.get([Transfer { local: local.local(), remote: b.remote(8, 8) }], 1).unwrap();
            assert_eq!(a.cookies(), [1]);
            local.to_vec(0, 8).unwrap() != [2; 8]
        });
    }
}

#[test]
fn a_send_carries_what_a_read_brought_only_behind_a_fence() {
    only_without_a_fence(|fence, seed| {
        let (_fabric, mut a, b) = ends_of(&Profile::cx8(), seed);
        let (mut qp, _peer, mut receives) = link(&a, &b, reordering);
        b.memory.write(0, &[1; 8]).unwrap();
        receives.post(b.slice(8, 8), 0).unwrap();
        qp.post(Request::read(a.slice(0, 8), b.remote(0, 8))).unwrap();
        fence.then(|| qp.fence());
        qp.post(Request::send(a.slice(0, 8)).signalled()).unwrap();
        assert_eq!(a.cookies(), [0]);
        b.bytes(8, 8) != [1; 8]
    });
}

#[test]
fn an_initiator_fences_for_a_target_that_reorders() {
    only_without_a_fence(|fence, seed| {
        let (_fabric, mut a, b) = ends_of(&Profile::cx8(), seed);
        let policy = PlacementPolicy::new();
        let inbox = SrqBuilder::new(&b.pd, &b.cq, 1).transport(TransportKind::Dc).placement(policy);
        let inbox = inbox.create_inbox(Bytes::new(0)).unwrap();
        let target = QpBuilder::dc(&b.pd, &b.cq).placement(policy).create_target(&inbox).unwrap();
        let mut qp = QpBuilder::dc(&a.pd, &a.cq).placement(policy).create_initiator().unwrap();
        let to = qp.destination(&target.endpoint()).unwrap();
        qp.post_to(&to, Request::write(Inline(&[1; 8]), b.remote(0, 8))).unwrap();
        fence.then(|| qp.fence());
        qp.post_to(&to, Request::write(Inline(&[2; 8]), b.remote(0, 8)).signalled()).unwrap();
        assert_eq!(a.cookies(), [0]);
        b.bytes(0, 8) != [2; 8]
    });
}

#[test]
fn the_adapters_own_adaptive_routing_is_overridden_or_else_fenced_against() {
    let older_wins = |profile: &Profile, fence: bool, seed| {
        let (_fabric, mut a, b) = ends_of(profile, seed);
        [&a, &b].iter().for_each(|end| end.watch.0.set_adaptive_routing(true));
        let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp);
        qp.post(Request::write(Inline(&[1; 8]), b.remote(0, 8))).unwrap();
        fence.then(|| qp.fence());
        qp.post(Request::write(Inline(&[2; 8]), b.remote(0, 8)).signalled()).unwrap();
        assert_eq!(a.cookies(), [0]);
        b.bytes(0, 8) != [2; 8]
    };
    assert!(!(0..24).any(|seed| older_wins(&Profile::cx8(), false, seed)));
    // ConnectX-5 lacks `dp_ordering_force`.
    only_without_a_fence(|fence, seed| older_wins(&Profile::cx5(), fence, seed));
}

#[test]
fn a_requests_own_mode_adds_to_what_a_fence_or_a_new_key_needs() {
    let (_fabric, a, b) = ends();
    let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp.max_key_parts(1));
    let (write, mut window) = (Request::write((), b.remote(0, 0)), Window::new(&a.pd).unwrap());
    qp.post(Request::read(a.slice(0, 8), b.remote(0, 8))).unwrap();
    qp.fence();
    qp.post(write.fence_mode(FenceMode::INITIATOR_SMALL)).unwrap();
    qp.post(window.bind(a.slice(0, 8), Access::REMOTE_READ).unwrap()).unwrap();
    qp.post(write.fence_mode(FenceMode::FENCE)).unwrap();
    let controls = controls(&qp);
    assert_eq!([controls[1].fm(), controls[3].fm()], [FenceMode::SMALL_AND_FENCE; 2]);
}

#[test]
fn a_lane_needs_room_for_its_notice_and_takes_a_fence_that_is_due() {
    let (_fabric, mut a, b) = ends();
    let (mut qp, _peer, mut receives) = link(&a, &b, |qp| reordering(qp).send_depth(4));
    let list = [a.transfer(&b, 0, 8); 4];
    receives.post((), 0).unwrap();
    qp.fence();
    assert_eq!(put_notify(&mut [qp.lane(&list, (), 1)]), Err(PostError::TooLarge));
    put_notify(&mut [qp.lane(&list[1..], (), 1)]).unwrap();
    let modes: Vec<_> = controls(&qp).iter().map(|control| control.fm().raw().value()).collect();
    assert_eq!((modes, a.cookies()), (vec![3, 0, 0, 0], vec![1]));
}
