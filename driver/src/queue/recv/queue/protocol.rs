//! A receive queue's poster and its poller under loom, as `tracking::protocols` has the others.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use loom::thread;
use mlx5_prm::{DoorbellCounter, WqeSrqNextSeg};

use super::Poster;
use crate::backend::Span;
use crate::ring::{AtomicU64, RecvMemory, RecvRing, Scaled, address_in};
use crate::tracking::Tracker;

const WQES: u32 = 4;
const STRIDE: usize = 32;
const RING: usize = WQES as usize * STRIDE;
const DEPTH: u32 = 3;
/// Enough for the first WQE that completes to be filled again.
const RECEIVES: u64 = 5;

/// The device completes the first two receives in the wrong order.
fn each_receive_gets_its_own_cookie(is_list: bool) {
    loom::model(move || {
        let (span, tracker) = (Span::new(2 * RING).unwrap(), Arc::new(Tracker::new(WQES, is_list)));
        let record = address_in(&span, RING, DoorbellCounter::BYTES);
        // SAFETY: the span outlives both threads, and only the poster writes it.
        let ring = unsafe { RecvRing::new(RecvMemory::new(span.as_ptr(), WQES, STRIDE, record)) };
        let mut poster = Poster::<true>::new(ring, tracker.clone(), DEPTH);
        (0..DEPTH).for_each(|cookie| poster.batch().push((), cookie.into()).unwrap());
        let doorbell = Arc::new(AtomicU64::new(DEPTH.into()));

        let (rung, ring) = (doorbell.clone(), span.clone());
        let poller = thread::spawn(move || {
            let mut head = 0;
            let mut fetch = |turn| {
                while rung.load(Acquire) <= turn {
                    thread::yield_now();
                }
                let wqe = address_in(&ring, head * STRIDE, STRIDE).cast::<WqeSrqNextSeg>();
                // SAFETY: the WQE is posted, so the poster has left it.
                let next = unsafe { wqe.read() }.next_wqe_index().into();
                (std::mem::replace(&mut head, next), turn)
            };
            let complete = |(wqe, turn)| assert_eq!(tracker.complete(Scaled::of(wqe)), Some(turn));
            [fetch(0), fetch(1)].into_iter().rev().for_each(complete);
            (2..RECEIVES).map(fetch).for_each(complete);
        });
        for cookie in DEPTH.into()..RECEIVES {
            while poster.batch().push((), cookie).is_err() {
                thread::yield_now();
            }
            doorbell.store(cookie + 1, Release);
        }
        poller.join().unwrap();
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
