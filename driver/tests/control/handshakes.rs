//! Settings that two ends agree on once their queue pairs exist.

use std::time::Duration;

use mlx5::prm::{CommandOpcode, CommandStatus, CqeSyndrome};
use mlx5::sim::{CommandFault, LinkLayer, Profile};
use mlx5::*;
use mlx5_testkit::rig::*;

use crate::site::context;

const NONE: ConnectOptions = ConnectOptions::new();

/// A QP of `a`, and its peer on `b` with a receive queue.
fn agree(a: &End, ours: ConnectOptions, b: &End, theirs: ConnectOptions) -> (Qp, Qp, RecvQueue) {
    let (qp, (peer, receives)) = (a.rc().create_send_only().unwrap(), b.rc().create().unwrap());
    let (to_a, to_b) = (qp.endpoint_with(&ours).unwrap(), peer.endpoint_with(&theirs).unwrap());
    let (qp, peer) = (qp.connect_with(&to_b, &ours), peer.connect_with(&to_a, &theirs));
    let (qp, peer) = (qp.unwrap(), peer.unwrap());
    assert_eq!((qp.endpoint(), peer.endpoint()), (to_a, to_b));
    (qp, peer, receives)
}

#[test]
fn every_setting_reaches_the_device_and_lasts_for_one_connection() {
    let (_fabric, mut a, b) = ends_of(&Profile::cx8().with_link_layer(LinkLayer::Ethernet), 0);
    let agreed = (NONE.psn(77).mtu(Mtu::Bytes512).service_level(3))
        .traffic_class(40)
        .hop_limit(9)
        .flow_label(0x12345)
        .ack_timeout_code(14)
        .retries(3)
        .rnr_delay_code(12)
        .rnr_retries(2)
        .reads_issued(7)
        .reads_served(3);
    let seen = |qp: &Qp| {
        let (qpc, path) = (context(qp), *context(qp).primary_address_path());
        let reads = [qpc.log_sra_max().count(), qpc.log_rra_max().count()].map(|count| count as u8);
        let waits = [path.ack_timeout().value(), qpc.min_rnr_nak().value()];
        let retries = [qpc.retry_count().value(), qpc.rnr_retry().value()];
        (reads, waits, retries, [path.tclass(), path.hop_limit()], path.eth_prio().value())
    };
    let (mut qp, _peer, _receives) = agree(&a, agreed, &b, agreed);
    assert_eq!(seen(&qp), ([4, 4], [14, 12], [3, 2], [40, 9], 3));
    let path = *context(&qp).primary_address_path();
    assert_eq!(path.flow_label().value(), 0x12345);
    qp.post(Request::write(a.slice(0, 2048), b.remote(0, 2048)).signalled()).unwrap();
    assert_eq!((a.cookies(), qp.query().unwrap().next_send_psn), (vec![0], 77 + 4));

    let (qp, _peer) = connect(qp.reset(None).unwrap(), b.rc().create_send_only().unwrap());
    assert_eq!(seen(&qp), seen(&link(&a, &b, |qp| qp).0));
    assert!(qp.endpoint().mtu > Mtu::Bytes512 && qp.endpoint().psn != 77);
}

#[test]
fn what_is_left_out_stays_as_the_builder_had_it() {
    let (_fabric, a, b) = ends();
    let qp = a.rc().retries(2).read_depth(4).service_level(5).create_send_only().unwrap();
    let (told, peer) = (qp.endpoint(), b.rc().create_send_only().unwrap());
    let agreed = NONE.rnr_retries(7).ack_timeout(Duration::from_millis(67));
    let qp = qp.connect_with(&peer.endpoint(), &agreed).unwrap();
    let (qpc, path) = (context(&qp), *context(&qp).primary_address_path());
    assert_eq!((qp.endpoint(), qpc.next_send_psn().value()), (told, told.psn));
    assert_eq!((qpc.retry_count().value(), qpc.log_sra_max().count()), (2, 4));
    assert_eq!((qpc.rnr_retry().value(), path.ack_timeout().value()), (7, 14));
    assert_eq!((path.sl().value(), path.grh()), (5, false));

    let (qp, ..) = agree(&a, NONE.gid_index(0), &b, NONE);
    assert!(context(&qp).primary_address_path().grh(), "naming a GID asks for route headers");
}

#[test]
fn a_partition_can_be_chosen_when_connecting() {
    let (fabric, mut a, b) = ends();
    a.watch.0.set_pkeys(&[0x8001, 0x8002]);
    b.watch.0.set_pkeys(&[0x8002]);
    for (ours, arrives) in [(NONE, false), (NONE.pkey(2), true)] {
        let (mut qp, _peer, _receives) = agree(&a, ours, &b, NONE);
        qp.post(Request::write((), b.remote(0, 0)).signalled()).unwrap();
        run_out(&fabric);
        assert_eq!(a.outcomes()[0].is_ok(), arrives);
    }
}

#[test]
fn a_foreign_peer_gets_as_many_reads_as_were_agreed() {
    let (_fabric, a, b) = ends();
    let mut peer = Endpoint::new(TransportKind::Rc, 5, Mtu::Bytes1024);
    peer.lid = b.pd.device().port().unwrap().lid;
    for (agreed, issued) in [
        (NONE, 1),
        (NONE.read_depth(8), 8),
        (NONE.reads_issued(0), 1),
        (NONE.reads_issued(255), 16),
    ] {
        let qp = a.rc().create_send_only().unwrap().connect_with(&peer, &agreed).unwrap();
        assert_eq!(context(&qp).log_sra_max().count(), issued);
    }
}

#[test]
fn the_peer_may_do_only_what_it_was_granted() {
    let (_fabric, mut a, b) = ends();
    let (local, remote) = (a.slice(0, 8), b.remote(0, 8));
    for (theirs, allowed) in [
        (NONE, [true, true, true]),
        (NONE.peer_access(Access::LOCAL_WRITE), [false, false, false]),
        (NONE.peer_access(Access::REMOTE_WRITE), [true, false, false]),
        (NONE.peer_access(Access::REMOTE_READ), [false, true, false]),
        (NONE.peer_access(Access::REMOTE_ATOMIC), [false, false, true]),
        (NONE.reads_served(0), [true, false, false]),
    ] {
        let outcomes = [0, 1, 2].map(|kind| {
            let (mut qp, _peer, _receives) = agree(&a, NONE.reads_served(0), &b, theirs);
            match kind {
                0 => qp.post(Request::write(local, remote).signalled()),
                1 => qp.post(Request::read(local, remote).signalled()),
                _ => qp.post(Request::fetch_add(local, remote, 1).signalled()),
            }
            .unwrap();
            a.outcomes()[0].is_ok()
        });
        assert_eq!(outcomes, allowed, "{theirs:?}");
    }
}

#[test]
fn a_keep_alive_can_suit_the_peers_rights_and_still_finds_it_gone() {
    let (fabric, mut a, mut b) = ends();
    for (request, rights) in [
        (KeepAlive::Write, Access::REMOTE_WRITE),
        (KeepAlive::Read, Access::REMOTE_READ),
        (KeepAlive::Send, Access::empty()),
    ] {
        let (mut qp, peer, mut receives) = agree(&a, NONE, &b, NONE.peer_access(rights));
        receives.post(b.slice(0, 8), 5).unwrap();
        qp.keep_alive_by(request).unwrap();
        assert!(a.outcomes().is_empty() && qp.drain(), "{request:?}");
        assert_eq!(b.cookies().len(), usize::from(request == KeepAlive::Send));

        drop((peer, receives));
        qp.keep_alive_by(request).unwrap();
        run_out(&fabric);
        let [error] = a.errors().try_into().unwrap();
        assert_eq!(error.cookie(), None);
        assert_eq!(error.syndrome(), Some(CqeSyndrome::TRANSPORT_RETRY_EXC_ERR));
    }
}

#[test]
fn a_fence_holds_through_a_foreign_relaxed_key_once_the_driver_is_told_of_it() {
    // Each remedy, and none.
    for (strict_key, relaxed_only) in [(true, false), (false, true), (false, false)] {
        let passes = |seed| {
            let (_fabric, mut a, b) = ends_of(&Profile::cx8(), seed);
            let region = Region::new(&b.pd, 8, Access::REMOTE | Access::RELAXED_ORDERING).unwrap();
            let (qp, peer) = (a.rc().create_send_only().unwrap(), b.rc().create_send_only());
            let (told, peer) = (region.remote(), peer.unwrap());
            let mut endpoint = peer.endpoint();
            endpoint.relaxed_only = relaxed_only;
            let _peer = peer.connect(&qp.endpoint()).unwrap();
            let mut qp = qp.connect(&endpoint).unwrap();
            let mut remote = RemoteSlice::new(told.address(), 8, told.key());
            if strict_key {
                remote = remote.with_strict_key(told.strict_key());
            }
            qp.post(Request::write(Inline(&[1; 8]), remote)).unwrap();
            qp.fence();
            qp.post(Request::write(Inline(&[2; 8]), remote).signalled()).unwrap();
            assert_eq!(a.cookies(), [0]);
            region.to_vec(0, 8).unwrap() != [2; 8]
        };
        assert_eq!((0..24).any(passes), !strict_key && !relaxed_only);
    }
}

#[test]
fn a_keep_alive_leaves_a_fence_for_the_next_request() {
    let (_fabric, a, b) = ends();
    let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp.placement(PlacementPolicy::new()));
    qp.fence();
    qp.keep_alive_by(KeepAlive::Read).unwrap();
    qp.post(Request::write((), b.remote(0, 0))).unwrap();
    let modes = Vec::from_iter(controls(&qp).iter().map(|control| control.fm()));
    assert_eq!(modes, [prm::FenceMode::NONE, prm::FenceMode::STRONG_ORDERING]);
}

#[test]
fn a_bad_setting_is_named_and_the_queue_pair_comes_back() {
    let (_fabric, a, b) = ends();
    let (mut qp, peer) = (a.rc().create_send_only().unwrap(), b.rc().create_send_only().unwrap());
    for (agreed, words) in [
        (NONE.psn(1 << 24), "psn"),
        (NONE.retries(8), "retries"),
        (NONE.rnr_retries(8), "rnr_retries is 8, and can be at most 7"),
        (NONE.ack_timeout_code(32), "ack_timeout_code"),
        (NONE.rnr_delay_code(32), "rnr_delay_code"),
        (NONE.service_level(16), "service_level"),
        (NONE.flow_label(1 << 20), "flow_label"),
        (NONE.reads_served(255), "log_max_ra_res_qp"),
        (NONE.gid_index(200), "GID index 200"),
        (NONE.pkey(9), "not in partition"),
    ] {
        assert_refused(qp.endpoint_with(&agreed), words);
        let error;
        (error, qp) = qp.connect_with(&peer.endpoint(), &agreed).unwrap_err().into_parts();
        assert_refused(Err::<(), _>(error), words);
    }
    connect(qp, peer);
}

#[test]
fn a_half_connected_queue_pair_never_keeps_the_rights_of_an_earlier_try() {
    let (_fabric, a, b) = ends();
    let to_b = b.rc().create_send_only().unwrap().endpoint();
    let halfway = |qp: Unconnected| {
        let fault = CommandFault::refuse(CommandStatus::RESOURCE_BUSY);
        a.watch.0.add_command_fault(fault.only(CommandOpcode::RTR2RTS_QP));
        qp.connect_with(&to_b, &NONE.psn(1)).unwrap_err().into_parts().1
    };
    let closed = NONE.peer_access(Access::empty());
    let qp = halfway(a.rc().create_send_only().unwrap()).connect_with(&to_b, &closed).unwrap();
    assert!(!context(&qp).rwe());

    let (qp, _receives) = a.rc().create().unwrap();
    let (error, qp) = halfway(qp).connect_with(&to_b, &closed).unwrap_err().into_parts();
    assert_refused(Err::<(), _>(error), "with the same options");
    assert_eq!(qp.connect_with(&to_b, &NONE.psn(1)).unwrap().query().unwrap().next_send_psn, 1);
}
