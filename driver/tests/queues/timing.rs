//! Timestamps, moderation and padded entries.

use std::time::Duration;

use mlx5::sim::LinkFault;
use mlx5::{CqBuilder, EntrySize, Request, Wake};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::rig::*;

#[test]
fn a_timestamp_says_when_the_device_completed_and_not_when_it_was_polled() {
    const DELAY: Duration = Duration::from_micros(70);
    let (fabric, mut a, b) = ends();
    assert_refused(a.cq.poll_timed(), "CqBuilder::timestamps");
    let builder = CqBuilder::new(a.pd.device(), 256).timestamps(true);
    assert_refused(builder.clone().compressed(true).create(), "compressed");
    a.cq = builder.create().unwrap();
    let (mut qp, _peer, _) = link(&a, &b, |qp| qp);
    a.watch.0.add_link_fault(LinkFault::delay(DELAY));
    let posted = a.pd.device().clock().unwrap();
    qp.post(Request::write(a.slice(0, 8), b.remote(0, 8)).cookie(4).signalled()).unwrap();
    fabric.advance(Duration::from_secs(5));
    let (completion, at) = a.cq.poll_timed().unwrap().next().unwrap().unwrap();
    assert_eq!((completion.cookie(), at.since(posted)), (4, DELAY));
    assert_eq!(a.pd.device().clock().unwrap().since(posted), Duration::from_secs(5));
}

#[test]
fn moderation_holds_the_event_back_and_not_the_completion() {
    const PERIOD: Duration = Duration::from_micros(300);
    // The count, how many requests complete, and whether their event is held back.
    for (count, requests, held) in [(3, 2, true), (3, 3, false), (0, 1, false)] {
        let (fabric, mut a, b) = ends();
        let (mut qp, _peer, _) = link(&a, &b, |qp| qp);
        a.cq.moderate(count, PERIOD - Duration::from_nanos(1)).unwrap();
        assert!(a.cq.arm(Wake::Any).unwrap());
        for _ in 0..requests {
            qp.post(Request::write((), b.remote(0, 0)).signalled()).unwrap();
        }
        assert_eq!(a.cookies().len(), requests);
        let device = a.pd.device().clone();
        let mut woken = || {
            device.health().unwrap();
            let descriptor = PollFd::from_borrowed_fd(a.cq.descriptor().unwrap(), PollFlags::IN);
            poll(&mut [descriptor], Some(&Timespec::default())).unwrap() == 1
        };
        fabric.advance(PERIOD - Duration::from_nanos(1));
        assert_eq!(woken(), !held);
        fabric.advance(Duration::from_nanos(1));
        assert!(woken());
    }
    let (_fabric, a, _b) = ends();
    assert_refused(a.cq.moderate(2, Duration::from_micros(4096)), "4095");
    assert_refused(a.cq.moderate(2, Duration::MAX), "4095");
}

#[test]
fn a_padded_cq_carries_replies_and_can_be_resized() {
    let (_fabric, mut a, b) = ends();
    let builder = CqBuilder::new(a.pd.device(), 256).padded(true);
    assert_refused(builder.create(), "128 bytes");
    a.cq = builder.entry_size(EntrySize::Bytes128).create().unwrap();
    let (mut qp, _peer, _) = link(&a, &b, |qp| qp.replies_in_completions(true));
    b.memory.write(0, &pattern(1, 64)).unwrap();
    a.cq.resize(2000).unwrap();
    qp.post(Request::read(a.slice(0, 64), b.remote(0, 64)).signalled()).unwrap();
    assert_eq!(a.completions()[0].reply().unwrap(), pattern(1, 64));
}
