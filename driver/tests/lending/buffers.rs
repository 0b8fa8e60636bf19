//! A buffer comes back with its completion, and never sooner.

use mlx5::prm::{CommandOpcode, CommandStatus, CqeSyndrome};
use mlx5::sim::CommandFault;
use mlx5::*;
use mlx5_testkit::rig::*;

use crate::filled;

fn pool(end: &End, count: u32) -> BufferPool {
    BufferPool::new(&end.pd, count, 3000).unwrap()
}

#[test]
fn each_completion_brings_its_own_buffer_among_requests_of_other_kinds() {
    let (fabric, mut a, mut b) = ends();
    let (mut qp, _peer, mut receives) = link(&a, &b, |qp| qp.send_depth(5));
    let (pool, mut rng) = (pool(&a, 8), fastrand::Rng::with_seed(1));
    b.memory.write(100_000, &pattern(0, 3000)).unwrap();
    let mut expected = std::collections::VecDeque::new();
    for cookie in 1..600 {
        let (len, at) = (rng.usize(..=3000), cookie % 16 * 4096);
        let (bytes, kind) = (pattern(cookie, len), rng.u8(..5));
        let mut buffer = Some(filled(&pool, &bytes));
        if kind == 0 {
            receives.post(b.slice(at, 3000), cookie).unwrap();
        }
        loop {
            let ours = buffer.take().unwrap();
            let posted = match kind {
                0 => qp.lend(Request::send(()).cookie(cookie), ours),
                1 => qp.batch().lend(Request::write((), b.remote(at, 3000)).cookie(cookie), ours),
                2 => qp.lend(Request::read((), b.remote(100_000, 3000)).cookie(cookie), ours),
                _ => match qp.post(Request::write((), b.remote(0, 0))) {
                    Ok(()) => break,
                    Err(_) => qp.lend(Request::write((), b.remote(at, 3000)).cookie(cookie), ours),
                },
            };
            let Err(NotLent { error, buffer: back, .. }) = posted else {
                expected.push_back((cookie, kind, bytes));
                break;
            };
            assert_eq!((error, &*back), (PostError::Full, &*bytes));
            buffer = Some(back);
            assert_eq!(pool.available(), 7 - expected.len());
            fabric.run_until_idle();
            assert_eq!(pool.available(), 7 - expected.len(), "only polling gives one back");
            for mut done in a.completions() {
                let (cookie, kind, bytes): (u64, u8, Vec<u8>) = expected.pop_front().unwrap();
                let (back, len) = (done.take_buffer().unwrap(), bytes.len());
                assert_eq!((done.cookie(), done.take_buffer().is_none()), (cookie, true));
                match kind {
                    2 => assert_eq!(*back, pattern(0, 3000)[..len]),
                    _ => assert_eq!([&*back, &b.bytes(cookie % 16 * 4096, len)], [&*bytes; 2]),
                }
            }
            b.completions();
        }
    }
    assert_eq!(a.completions().len(), expected.len());
    assert_eq!(pool.available(), 8);
}

#[test]
fn a_short_reply_that_came_in_its_completion_is_in_the_buffer_too() {
    for (size, len) in [(EntrySize::Bytes64, 32), (EntrySize::Bytes128, 64)] {
        let (_fabric, mut a, b) = ends();
        a.cq = CqBuilder::new(a.pd.device(), 256).entry_size(size).create().unwrap();
        let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp.replies_in_completions(true));
        let bytes = pattern(1, len);
        b.memory.write(0, &bytes).unwrap();
        qp.lend(Request::read((), b.remote(0, 64)), filled(&pool(&a, 1), &vec![0; len])).unwrap();
        let mut done = a.completions().remove(0);
        assert_eq!(done.reply(), Some(&*bytes));
        assert_eq!(*done.take_buffer().unwrap(), *bytes);
    }
}

#[test]
fn compressed_completions_bring_their_buffers() {
    let (_fabric, mut a, b) = ends();
    a.cq = CqBuilder::new(a.pd.device(), 256).compressed(true).create().unwrap();
    let ((mut qp, _peer, _receives), pool) = (link(&a, &b, |qp| qp), pool(&a, 100));
    (0..100)
        .for_each(|n| qp.lend(Request::write((), b.remote(0, 1)), filled(&pool, &[n])).unwrap());
    let back = a.completions().into_iter().map(|mut done| done.take_buffer().unwrap()[0]);
    assert!(back.eq(0..100));
}

#[test]
fn datagrams_and_dc_requests_lend_too() {
    let (_fabric, mut a, mut b) = ends();
    let pool = pool(&a, 2);
    let mut ud = QpBuilder::ud(&a.pd, &a.cq).create().unwrap().0;
    let (peer, mut receives) = QpBuilder::ud(&b.pd, &b.cq).create().unwrap();
    receives.post(b.slice(0, 100), 0).unwrap();
    let to = ud.destination(&peer.endpoint()).unwrap();
    ud.lend_to(&to, Request::send(()), filled(&pool, b"datagram")).unwrap();
    assert_eq!(*a.completions()[0].take_buffer().unwrap(), *b"datagram");
    assert_eq!((b.completions().len(), b.bytes(Grh::BYTES as u64, 8)), (1, b"datagram".to_vec()));

    let srq = SrqBuilder::new(&b.pd, &b.cq, 4).create().unwrap();
    let target = QpBuilder::dc(&b.pd, &b.cq).create_target(&srq).unwrap();
    let mut dc = QpBuilder::dc(&a.pd, &a.cq).create_initiator().unwrap();
    let to = dc.destination(&target.endpoint()).unwrap();
    dc.lend_to(&to, Request::read((), b.remote(Grh::BYTES as u64, 8)), filled(&pool, &[0; 4]))
        .unwrap();
    assert_eq!(*a.completions()[0].take_buffer().unwrap(), *b"data");
}

#[test]
fn uc_and_xrc_lend_too() {
    let (_fabric, mut a, b) = ends();
    let pool = pool(&a, 1);
    let [uc, peer] =
        [&a, &b].map(|end| QpBuilder::uc(&end.pd, &end.cq).create_send_only().unwrap());
    let (near, far) = (uc.endpoint(), peer.endpoint());
    let (mut uc, _peer) = (uc.connect(&far).unwrap(), peer.connect(&near).unwrap());
    uc.lend(Request::write((), b.remote(0, 2)), filled(&pool, b"uc")).unwrap();
    assert_eq!(*a.completions()[0].take_buffer().unwrap(), *b"uc");

    let domain = XrcDomain::new(b.pd.device()).unwrap();
    let srq = SrqBuilder::new(&b.pd, &b.cq, 4).xrc_domain(&domain).create().unwrap();
    let xrc = QpBuilder::xrc(&a.pd, &a.cq).create_sender().unwrap();
    let peer = QpBuilder::xrc(&b.pd, &b.cq).create_receiver(&domain).unwrap();
    let (near, far) = (xrc.endpoint(), peer.endpoint());
    let (mut xrc, _peer) = (xrc.connect(&far).unwrap(), peer.connect(&near).unwrap());
    let to = XrcSrqNumber::new(srq.handle().number()).unwrap();
    xrc.lend_to(to, Request::read((), b.remote(0, 2)), filled(&pool, b"..")).unwrap();
    assert_eq!(*a.completions()[0].take_buffer().unwrap(), *b"uc");
}

#[test]
fn a_failed_request_and_those_flushed_behind_it_give_theirs_back_once() {
    let (_fabric, mut a, b) = ends();
    let ((mut qp, _peer, _receives), pool) = (link(&a, &b, |qp| qp), pool(&a, 3));
    let refused = qp.lend(Request::write((), b.remote(0, 1)), filled(&pool, b"long")).unwrap_err();
    assert_eq!((refused.error, &*refused.buffer), (PostError::OutOfBounds, &b"long"[..]));
    drop(refused);

    for n in 0..3 {
        let request = Request::write((), RemoteSlice::new(8, 1, 0xbad)).cookie(n.into());
        qp.lend(request, filled(&pool, &[n])).unwrap();
    }
    let errors = a.errors();
    assert!(errors.iter().map(CompletionError::cookie).eq([0, 1, 2].map(Some)));
    assert_eq!((pool.available(), &errors[1]), (0, &errors[1].clone()));
    assert_eq!(*errors[1].clone().take_buffer().unwrap(), [1]);
    assert!(errors[1].take_buffer().is_none());
    drop(errors);
    assert_eq!(pool.available(), 3);
}

#[test]
fn a_lent_completion_holds_no_message_and_others_hold_no_buffer() {
    let (_fabric, mut a, b) = ends();
    let ((mut qp, _peer, _receives), pool) = (link(&a, &b, |qp| qp), pool(&a, 1));
    qp.lend(Request::write((), b.remote(0, 1)), filled(&pool, b"x")).unwrap();
    qp.post(Request::write((), b.remote(0, 0)).signalled()).unwrap();
    let [lent, mut plain] = a.completions().try_into().unwrap();
    assert!(plain.take_buffer().is_none() && lent.into_message().is_none());
    assert_eq!(pool.available(), 1);
}

#[test]
fn only_a_successful_destroy_frees_a_buffer_without_its_completion() {
    let (fabric, mut a, b) = ends();
    let pool = pool(&a, 4);
    let lend =
        |qp: &mut Qp| qp.lend(Request::read((), b.remote(0, 1)), filled(&pool, b"x")).unwrap();

    // The receive queue keeps the queue pair in being.
    let (qp, receives) = a.rc().create().unwrap();
    let (mut qp, _peer) = connect(qp, b.rc().create_send_only().unwrap());
    lend(&mut qp);
    fabric.run_until_idle();
    lend(&mut qp);
    drop(qp);
    assert_eq!(pool.available(), 2);
    drop(receives);
    assert_eq!(pool.available(), 4);
    assert!(a.completions()[0].take_buffer().is_none());

    let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp);
    lend(&mut qp);
    let refusal = CommandFault::refuse(CommandStatus::BAD_RESOURCE_STATE);
    a.watch.0.add_command_fault(refusal.only(CommandOpcode::DESTROY_QP));
    drop(qp);
    assert_eq!(pool.available(), 3);

    let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp);
    lend(&mut qp);
    std::mem::forget(qp);
    assert_eq!(pool.available(), 2);
}

#[test]
fn an_overrun_keeps_the_buffers_whose_completions_were_lost() {
    let (_fabric, mut a, b) = ends();
    a.cq = CqBuilder::new(a.pd.device(), 50).overcommit(true).create().unwrap();
    let ((mut qp, _peer, _receives), pool) = (link(&a, &b, |qp| qp.send_depth(256)), pool(&a, 200));
    (0..200)
        .for_each(|n| qp.lend(Request::write((), b.remote(0, 1)), filled(&pool, &[n])).unwrap());
    assert_eq!(a.completions().len(), 128);
    assert!(!a.watch.0.take_violations().is_empty());
    assert_eq!((pool.available(), qp.outstanding()), (128, 72));
    drop(qp);
    assert_eq!(pool.available(), 200);
}

#[test]
fn a_peer_that_learns_a_buffers_key_cannot_reach_it() {
    for write in [false, true] {
        let (_fabric, mut a, mut b) = ends();
        let ((mut qp, mut peer, _receives), pool) = (link(&a, &b, |qp| qp), pool(&a, 1));
        qp.lend(Request::write((), b.remote(0, 6)), filled(&pool, b"secret")).unwrap();
        let stolen = rung(&qp, |wqe| match wqe.data().next().unwrap() {
            prm::wqe::Data::Pointer(it) => RemoteSlice::new(it.addr(), 6, it.lkey()),
            inline => panic!("{inline:?}"),
        })[0];
        let buffer = a.completions()[0].take_buffer().unwrap();
        match write {
            true => peer.post(Request::write(Inline(b"forged"), stolen)).unwrap(),
            false => peer.post(Request::read(b.slice(8, 6), stolen)).unwrap(),
        }
        assert_eq!(b.errors()[0].syndrome(), Some(CqeSyndrome::REMOTE_ACCESS_ERR));
        assert_eq!(*buffer, *b"secret");
    }
}

#[test]
fn buffers_are_apart_and_outlive_their_pool() {
    let (_fabric, mut a, b) = ends();
    let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp);
    for (count, capacity) in [(0, 1), (1, 0), (1, usize::MAX), (u32::MAX, 1 << 30)] {
        assert!(BufferPool::new(&a.pd, count, capacity).is_err());
    }
    let before = a.watch.0.objects();
    let pool = BufferPool::new(&a.pd, 5, 65).unwrap();
    let mut all = Vec::from_iter(std::iter::from_fn(|| pool.take()));
    (0..).zip(&mut all).for_each(|(n, buffer)| buffer.fill(n));
    assert!(all.iter().map(|buffer| buffer.to_vec()).eq((0..5).map(|n| vec![n; 65])));
    assert!(all[0].set_len(66).is_err() && all[0].len() == 65);

    drop(pool);
    qp.lend(Request::write((), b.remote(0, 65)), all.pop().unwrap()).unwrap();
    drop(all);
    a.completions();
    assert_eq!((b.bytes(0, 65), a.watch.0.objects()), (vec![4; 65], before));
}

#[test]
fn a_batch_fences_as_a_queue_does() {
    let (_fabric, a, b) = ends();
    let modes = [false, true].map(|in_batch| {
        let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp);
        let (read, flag) =
            (Request::read(a.slice(0, 8), b.remote(0, 8)), Request::write((), b.remote(0, 0)));
        if in_batch {
            let mut batch = qp.batch();
            batch.push(read).unwrap();
            batch.fence();
            batch.push(flag).unwrap();
        } else {
            qp.post(read).unwrap();
            qp.fence();
            qp.post(flag).unwrap();
        }
        assert_eq!(qp.outstanding(), 2);
        controls(&qp)[1].fm()
    });
    assert!(modes[0] == modes[1] && modes[0] != prm::FenceMode::NONE, "{modes:?}");
}
