//! What posting writes to the doorbell register, and polling to the CQ's record.

use mlx5::prm::CqConsumerIndex;
use mlx5::raw::CqRing;
use mlx5::{Cq, CqBuilder, Inline, Qp, Request};

use crate::rig::*;

/// The first block of the ring, and of the register's first half. On the model that is plain memory.
fn first_blocks(qp: &Qp) -> [[u8; 64]; 2] {
    let memory = qp.memory();
    assert!(memory.blueflame_bytes >= 64);
    // SAFETY: the QP keeps both mapped, and the model is standing still.
    [memory.ring, memory.register].map(|at| unsafe { at.cast().read() })
}

fn record(cq: &Cq) -> *mut CqConsumerIndex {
    cq.memory().record.cast().as_ptr()
}

#[test]
fn a_batch_of_one_goes_by_blueflame_and_a_longer_one_by_eight_bytes() {
    for count in [1, 2] {
        let (_fabric, mut a, b) = ends();
        let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp);
        let mut batch = qp.batch();
        for cookie in 0..count {
            let write = Request::write(a.slice(0, 8), b.remote(0, 8));
            batch.push(write.cookie(cookie).signalled()).unwrap();
        }
        drop(batch);
        let [wqe, register] = first_blocks(&qp);
        assert_eq!(register[..48] == wqe[..48], count == 1);
        assert_eq!(register[8..] == [0; 56], count == 2);
        assert_eq!(a.cookies(), Vec::from_iter(0..count));
    }
}

#[test]
fn a_queue_that_stays_on_its_thread_posts_the_same_and_can_leave_again() {
    let (_fabric, mut a, b) = ends();
    let (qp, _peer, _receives) = link(&a, &b, |qp| qp);
    let write = |bytes, at| Request::write(Inline(bytes), b.remote(at, 4)).cookie(at).signalled();
    let mut qp = qp.stay_on_thread();
    qp.post(write(b"here", 0)).unwrap();
    let [wqe, register] = first_blocks(&qp);
    assert_eq!(register[..40], wqe[..40]);
    qp.get_mut().post(write(b" and", 4)).unwrap();
    let (mut qp, last) = (qp.into_inner(), write(b" far", 8));
    let _qp = std::thread::spawn(move || qp.post(last).map(|()| qp)).join().unwrap().unwrap();
    assert_eq!(a.cookies(), [0, 4, 8]);
    assert_eq!(b.bytes(0, 12), b"here and far");
}

#[test]
fn a_poll_publishes_what_it_took_and_an_empty_one_writes_nothing() {
    let polls: [fn(&mut Cq) -> usize; 2] =
        [|cq| cq.poll().count(), |cq| cq.poll().take(99).count()];
    for (compressed, poll) in [false, true].into_iter().flat_map(|it| polls.map(|poll| (it, poll)))
    {
        let (fabric, mut a, b) = ends();
        a.cq = CqBuilder::new(a.pd.device(), 180).compressed(compressed).create().unwrap();
        let (mut qp, _peer, _receives) = link(&a, &b, |qp| qp.send_depth(64));
        let mut polled = 0;
        // Bursts that end before, at and after the ends of windows and of the ring.
        for burst in [1, 62, 1, 1, 63, 64, 60, 9, 64, 59] {
            (0..burst).for_each(|_| qp.put([], 0).unwrap());
            fabric.run_until_idle();
            assert_eq!(poll(&mut a.cq), burst);
            polled += burst as u32;
            // SAFETY: the record is the CQ's, and the model is standing still.
            unsafe {
                let published = record(&a.cq).replace(CqConsumerIndex::new());
                assert_eq!(published.consumer_index().value(), polled);
                assert_eq!((poll(&mut a.cq), poll(&mut a.cq)), (0, 0));
                assert_eq!(record(&a.cq).replace(published), CqConsumerIndex::new());
            }
        }
    }
}

#[test]
fn a_raw_ring_gives_every_cqe_in_order_over_many_laps() {
    for compressed in [false, true] {
        let (fabric, mut a, mut b) = ends();
        b.cq = CqBuilder::new(b.pd.device(), 50).compressed(compressed).create().unwrap();
        let (theirs, receives) = b.rc().send_depth(2).recv_depth(32).create().unwrap();
        let (mut qp, _peer) = connect(a.rc().create_send_only().unwrap(), theirs);
        // SAFETY: the CQ outlives the ring, and is never polled itself.
        let mut ring = unsafe { CqRing::new(b.cq.memory()) };
        // The safe receive queue never hears of a completion, so its raw ring takes its place.
        // SAFETY: the queue keeps the ring, and posts nothing.
        let mut posts = unsafe { mlx5::raw::RecvRing::<false>::new(receives.memory()) };
        for round in 0..30 {
            for len in 1..=25 {
                // SAFETY: the last round's receives have all completed.
                unsafe { posts.push(b.slice(0, 64)) };
                posts.publish();
                qp.post(Request::send(a.slice(0, len)).signalled_if(len == 25)).unwrap();
            }
            fabric.run_until_idle();
            for len in 1..=25 {
                let (cqe, data) = ring.poll().unwrap();
                let seen = (cqe.wqe_counter(), cqe.byte_cnt().get(), data.len());
                assert_eq!(seen, (25 * round + len - 1, len.into(), 0));
            }
            assert!(ring.poll().is_none() && !ring.has_entry());
            ring.publish();
            assert_eq!(a.completions().len(), 1);
        }
    }
}
