//! One CQ for many peers: resizing it, overcommitting it, and choosing where it is.

use std::ops::Range;
use std::time::Duration;

use mlx5::prm::{CommandOpcode, CommandStatus};
use mlx5::sim::{CommandFault, Fabric, LinkLayer, Profile, Quirk};
use mlx5::*;
use mlx5_testkit::rig::*;
use rustix::event::{PollFd, PollFlags, poll};

use crate::cx8_with;

const LONG: Option<Duration> = Some(Duration::from_secs(60));

/// A QP of `a` that completes on `cq`, and its peer.
fn sender(a: &End, cq: &Cq, b: &End, depth: u32) -> (Qp, Qp) {
    let qp = QpBuilder::rc(&a.pd, cq).send_depth(depth).create_send_only().unwrap();
    connect(qp, b.rc().send_depth(2).create_send_only().unwrap())
}

fn ping(qp: &mut Qp, b: &End, cookie: u64) -> Result<(), PostError> {
    qp.post(Request::write((), b.remote(0, 0)).cookie(cookie).signalled())
}

fn cookies(cq: &mut Cq) -> Vec<u64> {
    cq.poll().map(|done| done.unwrap().cookie()).collect()
}

fn umems(end: &End) -> usize {
    end.watch.0.objects().into_iter().find(|(kind, _)| *kind == "umem").unwrap().1
}

#[test]
fn every_completion_comes_once_and_in_order_wherever_a_resize_falls() {
    for (seed, size, compressed) in [
        (1, EntrySize::Bytes64, false),
        (2, EntrySize::Bytes128, false),
        (3, EntrySize::Bytes64, true),
        (4, EntrySize::Bytes128, true),
    ] {
        let (fabric, a, b) = ends_of(&cx8_with(Quirk::CqKeepsSpare), seed);
        let builder = CqBuilder::new(a.pd.device(), 50).entry_size(size).compressed(compressed);
        let (mut cq, mut rng) = (builder.create().unwrap(), fastrand::Rng::with_seed(seed));
        let qp = QpBuilder::rc(&a.pd, &cq).send_depth(56).replies_in_completions(true);
        let (mut qp, _peer) =
            connect(qp.create_send_only().unwrap(), b.rc().create_send_only().unwrap());
        let (bytes, longest) = (pattern(seed, 64), size as u64 / 2);
        b.memory.write(0, &bytes).unwrap();
        let (mut posted, mut polled) = (0, 0);
        for round in 0..150 {
            // Runs of writes are compressed, and reads bring data in their entries.
            for _ in 0..rng.u64(..=56 - (posted - polled)) {
                let read = Request::read(a.slice(0, longest), b.remote(0, longest));
                match posted % 23 {
                    0 => qp.post(read.cookie(posted).signalled()).unwrap(),
                    _ => ping(&mut qp, &b, posted).unwrap(),
                }
                posted += 1;
            }
            if rng.u8(..4) > 0 {
                fabric.run_until_idle();
            }
            if rng.bool() {
                let capacity = [1, 100, 300][rng.usize(..3)];
                cq.resize(capacity).unwrap();
                assert!((capacity..2 * capacity + 72).contains(&cq.capacity()));
            }
            let last = round == 149;
            last.then(|| fabric.run_until_idle());
            for done in cq.poll().take(if last { 100 } else { rng.usize(..50) }) {
                let done = done.unwrap();
                assert_eq!(done.cookie(), polled);
                assert_eq!(done.reply(), (polled % 23 == 0).then(|| &bytes[..longest as usize]));
                polled += 1;
            }
        }
        assert!(polled == posted && posted > 2000, "{polled} of {posted}");
    }
}

#[test]
fn a_cq_grows_for_more_queues_and_shrinks_only_as_far_as_they_allow() {
    let (fabric, a, b) = ends();
    let mut cq = Cq::new(a.pd.device(), 100).unwrap();
    let first = sender(&a, &cq, &b, 100);
    let builder = QpBuilder::rc(&a.pd, &cq).send_depth(1000);
    assert_eq!(builder.create_send_only().unwrap_err().kind(), ErrorKind::CqTooSmall);
    let before = umems(&a);
    cq.resize(1100).unwrap();
    assert_eq!(umems(&a), before, "the old ring is freed");

    let (mut qp, _peer) = sender(&a, &cq, &b, 1000);
    (0..1000).for_each(|cookie| ping(&mut qp, &b, cookie).unwrap());
    fabric.run_until_idle();
    drop((qp, first));
    let error = cq.resize(100).unwrap_err();
    assert!(matches!(error.detail(), Some(Detail::BelowMinimum { minimum: 1100, .. })), "{error}");
    assert_refused(cq.resize(u32::MAX), "log_max_cq_sz");

    // A dropped queue keeps its route until its last completion, which has moved, is polled.
    cq.resize(3000).unwrap();
    assert_eq!(cq.poll().take(999).filter(Result::is_ok).count(), 999);
    assert!(cq.resize(100).is_err());
    assert_eq!(cookies(&mut cq), [999]);
    cq.resize(100).unwrap();
}

#[test]
fn a_refused_resize_changes_nothing() {
    let (fabric, a, b) = ends();
    let mut cq = Cq::new(a.pd.device(), 50).unwrap();
    let (mut qp, _peer) = sender(&a, &cq, &b, 8);
    let (capacity, before) = (cq.capacity(), umems(&a));
    for (cookie, opcode) in (0..).zip([CommandOpcode::CREATE_UMEM, CommandOpcode::MODIFY_CQ]) {
        ping(&mut qp, &b, cookie).unwrap();
        fabric.run_until_idle();
        a.watch.0.add_command_fault(CommandFault::refuse(CommandStatus::BAD_PARAM).only(opcode));
        assert_eq!(cq.resize(500).unwrap_err().kind(), ErrorKind::CommandRefused);
        assert_eq!((cq.capacity(), umems(&a)), (capacity, before));
    }
    cq.resize(500).unwrap();
    assert_eq!(cookies(&mut cq), [0, 1]);
}

#[test]
fn a_resize_under_traffic_loses_no_completion_and_no_wake_up() {
    let fabric = Fabric::threaded();
    let (a, b) = (End::new(&fabric, Profile::cx8()), End::new(&fabric, Profile::cx8()));
    let mut cq = Cq::new(a.pd.device(), 50).unwrap();
    let (mut qp, _peer) = sender(&a, &cq, &b, 40);
    for round in 0..30 {
        let mut expected = round * 40..(round + 1) * 40;
        cq.arm(Wake::Any).unwrap();
        expected.clone().for_each(|cookie| ping(&mut qp, &b, cookie).unwrap());
        cq.resize([500, 50][round as usize % 2]).unwrap();
        while !expected.is_empty() {
            assert!(cq.wait(LONG).unwrap());
            cookies(&mut cq).into_iter().for_each(|it| assert_eq!(Some(it), expected.next()));
        }
    }
}

#[test]
fn an_overcommitted_cq_serves_any_depths_within_its_capacity() {
    let (fabric, a, b) = ends();
    let mut cq = CqBuilder::new(a.pd.device(), 150).overcommit(true).create().unwrap();
    let mut links = [(); 8].map(|()| sender(&a, &cq, &b, 1024));
    for round in 0..10 {
        for (qp, _) in &mut links {
            (0..cq.capacity() / 8).for_each(|_| ping(qp, &b, round).unwrap());
        }
        fabric.run_until_idle();
        assert_refused(cq.resize(1), "at least 184");
        assert_eq!(cookies(&mut cq), [round; 184]);
    }
    cq.resize(1).unwrap();
    cq.health().unwrap();
}

#[test]
fn an_overrun_keeps_what_came_before_and_is_then_an_error_of_its_own() {
    let (fabric, a, b) = ends();
    let mut cq = CqBuilder::new(a.pd.device(), 50).overcommit(true).create().unwrap();
    let (mut qp, peer) = sender(&a, &cq, &b, 256);
    assert!(cq.arm(Wake::Solicited).unwrap());
    (0..200).for_each(|cookie| ping(&mut qp, &b, cookie).unwrap());
    fabric.run_until_idle();
    assert!(a.watch.0.take_violations().iter().any(|it| it.to_string().contains("stopped")));

    let mut descriptor = [PollFd::from_borrowed_fd(cq.descriptor().unwrap(), PollFlags::IN)];
    assert_eq!(poll(&mut descriptor, Some(&LONG.unwrap().try_into().unwrap())), Ok(1));
    assert!(cq.wait(LONG).unwrap());
    assert_eq!(cookies(&mut cq), Vec::from_iter(0..128));
    for error in [cq.wait(LONG).unwrap_err(), cq.health().unwrap_err(), cq.resize(999).unwrap_err()]
    {
        assert!(matches!(error, Error::CqOverrun { cq: number, .. } if number == cq.number()));
        assert_eq!(error.kind(), ErrorKind::CqStopped);
    }
    assert_eq!(qp.query().unwrap().state, QpState::Error);

    // The heir of its number starts afresh.
    let number = cq.number();
    drop((qp, peer, cq));
    let mut heir = Cq::new(a.pd.device(), 50).unwrap();
    assert_eq!((heir.number(), heir.arm(Wake::Any).unwrap()), (number, true));
}

#[test]
fn an_inbox_lends_only_intact_messages_across_a_resize_and_an_overrun() {
    // The short ones travel in their CQEs.
    for len in [20, 100] {
        let (fabric, a, b) = ends();
        let mut cq = CqBuilder::new(a.pd.device(), 150).overcommit(true).create().unwrap();
        let inbox = SrqBuilder::new(&a.pd, &cq, 512).create_inbox(prm::Bytes::new(128)).unwrap();
        let qp = QpBuilder::rc(&a.pd, &cq).create_on(&inbox).unwrap();
        let peer = b.rc().send_depth(512).create_send_only().unwrap();
        let (near, far) = (qp.endpoint(), peer.endpoint());
        let (_qp, mut peer) = (qp.connect(&far).unwrap(), peer.connect(&near).unwrap());
        let bytes = pattern(len, 500);
        b.memory.write(0, &bytes).unwrap();
        let mut send = |offsets: Range<u64>| {
            offsets.for_each(|at| peer.post(Request::send(b.slice(at, len))).unwrap());
            fabric.run_until_idle();
        };
        let message = |done: Result<Completion, _>| done.unwrap().into_message().unwrap();

        send(0..50);
        let mut held = Vec::from_iter(cq.poll().take(10).map(message));
        cq.resize(50).unwrap();
        send(50..400);
        held.extend(cq.poll().map(message));
        assert!(matches!(cq.health(), Err(Error::CqOverrun { .. })));
        assert!(!a.watch.0.take_violations().is_empty());
        assert_eq!(held.len(), 10 + 128);
        for (at, message) in held.iter().enumerate() {
            assert_eq!(inbox.bytes(message), &bytes[at..][..len as usize]);
        }
    }
}

#[test]
fn a_device_tells_its_vectors_its_speed_and_its_node() {
    for link_layer in [LinkLayer::InfiniBand, LinkLayer::Ethernet] {
        let (_fabric, a, _b) = ends_of(&Profile::cx8().with_link_layer(link_layer), 0);
        let device = a.pd.device();
        assert_eq!((device.completion_vectors(), device.numa_node()), (1, None));
        assert_refused(CqBuilder::new(device, 1).vector(1).create(), "vector is 1");
        assert_eq!(device.link_speed().unwrap(), Some(100_000));
        a.watch.0.set_port_up(false);
        assert_eq!(device.link_speed().unwrap(), None);
    }
}
