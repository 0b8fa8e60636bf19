//! A receive queue's poster and its poller under loom, as `tracking::protocols` has the others.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use mlx5_prm::{DoorbellCounter, WqeSrqNextSeg};

use super::Poster;
use crate::backend::Span;
use crate::ring::{AtomicU64, RecvMemory, RecvRing, Scaled, address_in};
use crate::tracking::Tracker;
use crate::tracking::protocols::race;

const WQES: u32 = 4;
const STRIDE: usize = 32;
const RING: usize = WQES as usize * STRIDE;
const DEPTH: u32 = 3;
/// Enough for the first WQE that completes to be filled again.
const RECEIVES: u64 = 5;

/// The device, which follows the ring's links, and the poller.
struct Consumer {
    ring: Span,
    tracker: Arc<Tracker>,
    head: usize,
    fetched: u64,
}

impl Consumer {
    /// The next WQE, and the cookie that it must have.
    fn fetch(&mut self) -> (usize, u64) {
        let wqe = address_in(&self.ring, self.head * STRIDE, STRIDE).cast::<WqeSrqNextSeg>();
        // SAFETY: the WQE is posted, so the poster has left it.
        let next = unsafe { wqe.read() }.next_wqe_index().into();
        self.fetched += 1;
        (std::mem::replace(&mut self.head, next), self.fetched - 1)
    }

    fn complete(&self, (wqe, cookie): (usize, u64)) {
        assert_eq!(self.tracker.complete(Scaled::of(wqe)), Some(cookie));
    }

    fn catch_up(&mut self, posted: u64) {
        while self.fetched < posted {
            let receive = self.fetch();
            self.complete(receive);
        }
    }
}

/// The device completes the first two receives in the wrong order. Neither thread waits for the
/// other, which would give loom too many orders to try; what is left is done after the race.
fn each_receive_gets_its_own_cookie(is_list: bool) {
    loom::model(move || {
        let (span, tracker) = (Span::new(2 * RING).unwrap(), Arc::new(Tracker::new(WQES, is_list)));
        let record = address_in(&span, RING, DoorbellCounter::BYTES);
        // SAFETY: the span outlives both threads, and only the poster writes it.
        let ring = unsafe { RecvRing::new(RecvMemory::new(span.as_ptr(), WQES, STRIDE, record)) };
        let mut poster = Poster::<true>::new(ring, tracker.clone(), DEPTH);
        let doorbell = Arc::new(AtomicU64::new(0));
        let mut posted = 0;
        let mut fill = || {
            let mut batch = poster.batch();
            while posted < RECEIVES && batch.push((), posted).is_ok() {
                posted += 1;
            }
            drop(batch);
            doorbell.store(posted, Release);
        };
        fill();

        let rung = doorbell.clone();
        let mut consumer = Consumer { ring: span.clone(), tracker, head: 0, fetched: 0 };
        let poller = move || {
            let first = [consumer.fetch(), consumer.fetch()];
            first.into_iter().rev().for_each(|receive| consumer.complete(receive));
            consumer.catch_up(rung.load(Acquire));
            consumer
        };
        let (mut consumer, ()) = race(poller, &mut fill);
        fill();
        consumer.catch_up(RECEIVES);
        assert_eq!(poster.outstanding(), 0);
    });
}

#[test]
fn on_a_list() {
    each_receive_gets_its_own_cookie(true);
}

#[test]
fn on_a_cyclic_ring() {
    each_receive_gets_its_own_cookie(false);
}
