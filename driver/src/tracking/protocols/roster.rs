//! A queue is dropped on one thread while its CQ is polled on another.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use mlx5_prm::u24;

use super::{race, shared};
use crate::ring::{AtomicU64, Extent, fence, widened};
use crate::tracking::{Failures, Roster, Seat, Tag, Wqes};
use crate::values::TransportKind;

const ENTRIES: u64 = 2;
const CONTEXT: u64 = 7;

/// A completion ring that has only its owner bits.
struct Ring {
    owners: [AtomicU64; ENTRIES as usize],
    consumed: AtomicU64,
}

impl Ring {
    fn new() -> Self {
        Self { owners: [1, 1].map(AtomicU64::new), consumed: AtomicU64::new(0) }
    }

    /// The barrier is the hardware's: once one core has seen a write of the device's, all do.
    fn write(&self, index: u64) {
        self.owners[(index % ENTRIES) as usize].store(index / ENTRIES % 2, Release);
        fence(SeqCst);
    }

    fn consume(&self, index: u64) {
        self.consumed.store(index + 1, Release);
    }
}

impl Extent for Arc<Ring> {
    fn consumed(&self) -> u64 {
        self.consumed.load(Acquire)
    }

    fn span(&self, index: u64) -> u64 {
        (self.owners[(index % ENTRIES) as usize].load(Relaxed) == index / ENTRIES % 2).into()
    }
}

/// A queue that takes all of the CQ, and what a poller finds by following its route.
fn seated(roster: &Arc<Roster>) -> (Seat, impl Fn() -> Option<u64> + use<>) {
    let (mut seat, tag) = (roster.reserve(ENTRIES).unwrap(), Arc::new(Tag::for_loom()));
    let failures = Failures::new(Wqes::Kept(HashMap::new()), TransportKind::Rc, false);
    seat.route_sends(&tag, 1, CONTEXT, failures);
    let (route, cq) = (&tag.routes.0.route, roster.id);
    // SAFETY: only the poller's thread calls it, between a CQE's writing and its consumption.
    (seat, move || unsafe { route.follow(cq) }.map(|target| target.context))
}

#[test]
fn a_dropped_queues_last_cqe_finds_it_though_the_ring_laps_during_the_scan() {
    loom::model(|| {
        let (ring, extent) = shared(Ring::new());
        let roster = Roster::new(ENTRIES as u32, extent);
        let (seat, follow) = seated(&roster);
        // Another queue's CQE, and then this one's.
        (0..2).for_each(|index| ring.write(index));
        let poller = move || {
            ring.consume(0);
            ring.write(2);
            let found = follow();
            ring.consume(1);
            ring.consume(2);
            found
        };
        let (found, ()) = race(poller, || drop(seat));
        assert_eq!(found, Some(CONTEXT));
        assert!(roster.reserve(ENTRIES).is_ok(), "its entries are free again");
    });
}

/// Loom fails it if the target is read with nothing to order that before its removal.
#[test]
fn a_cqe_that_a_faulty_device_writes_too_late_finds_the_whole_queue_or_none() {
    loom::model(|| {
        let (ring, extent) = shared(Ring::new());
        let roster = Roster::new(ENTRIES as u32, extent);
        let (seat, follow) = seated(&roster);
        let poller = move || {
            ring.write(0);
            let found = follow();
            ring.consume(0);
            found
        };
        let (found, ()) = race(poller, || {
            drop(seat);
            drop(roster.reserve(0));
        });
        assert!(matches!(found, None | Some(CONTEXT)));
    });
}

#[test]
fn a_widened_consumer_index_is_one_that_the_poller_has_published() {
    const INDICES: [u64; 3] = [3 << 22, 6 << 22, 9 << 22];
    loom::model(|| {
        let (ours, theirs) = shared([0, 0].map(AtomicU64::new));
        let poller = move || {
            let [start, record] = &*theirs;
            for index in INDICES {
                record.store(index % (1 << u24::BITS), Release);
                start.store(index, Release);
            }
        };
        let [start, record] = &*ours;
        let ((), seen) = race(poller, || widened(start, || u24::new(record.load(Acquire) as u32)));
        assert!(seen == 0 || INDICES.contains(&seen), "{seen:#x}");
    });
}
