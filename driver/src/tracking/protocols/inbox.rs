//! Messages are dropped on one thread while their inbox is polled on another. No buffer may be
//! left with neither of them.

use mlx5_prm::{Bytes, Cqe64, CqeOpcode, CqeStridingCount, DoorbellCounter, Strides, u13};

use super::{race, wait_until};
use crate::backend::Span;
use crate::ring::{Gated, RecvMemory, RecvRing, address_in};
use crate::tracking::outcome::Outcome;
use crate::tracking::shelf::WQE_BYTES;
use crate::tracking::{Geometry, Lender, Message, Shelf};
use crate::values::{LocalSlice, Striding, Topology};

const WQES: u32 = 4;
const BUFFERS: u16 = 3;
const RING: usize = WQES as usize * WQE_BYTES;
const RECEIVED: Cqe64 = Cqe64::new().with_opcode(CqeOpcode::RESP_SEND);

struct Rig {
    lender: Lender,
    _shelf: Gated<Shelf>,
    /// The ring, and then the record.
    ring: Span,
}

impl Rig {
    fn new(topology: Topology) -> Self {
        let (ring, buffers) = (Span::new(2 * RING).unwrap(), Span::new(4096).unwrap());
        let record = address_in(&ring, RING, DoorbellCounter::BYTES);
        let memory = RecvMemory::new(ring.as_ptr(), WQES, WQE_BYTES, record);
        let (geometry, local) = (
            Geometry::new(topology, BUFFERS.into(), 64),
            LocalSlice { address: 0, len: 4096, key: 0 },
        );
        // SAFETY: the rig keeps the ring, and drops the shelf first.
        let shelf = unsafe { Shelf::new(RecvRing::new(memory), local, geometry) };
        let (lender, shelf) = Lender::new(shelf, buffers, geometry, 0).unwrap();
        Self { lender, _shelf: shelf, ring }
    }

    /// Takes a CQE as a poller does, which comes back later if it finds the shelf busy.
    fn take(&self, cqe: Cqe64) -> Option<Message> {
        let mut outcome = Outcome::Later;
        wait_until(|| {
            outcome = self.lender.succeed(&cqe, &[]);
            !matches!(outcome, Outcome::Later)
        });
        match outcome {
            Outcome::Done((loan, len)) => Some(Message { pass: self.lender.pass, loan, len }),
            Outcome::Silent => None,
            other => panic!("{other:?}"),
        }
    }

    /// How many buffers have gone back to the device.
    fn reposted(&self) -> u16 {
        let record = address_in(&self.ring, RING, DoorbellCounter::BYTES);
        // SAFETY: the record is mapped, and only one of loom's threads runs at a time.
        unsafe { record.cast::<DoorbellCounter>().read() }.counter() - BUFFERS
    }
}

#[test]
fn buffers_that_wait_for_a_stalled_wqe_are_posted_whoever_comes_last() {
    loom::model(|| {
        let rig = Rig::new(Topology::Cyclic);
        let later = [1, 2].map(|wqe| rig.take(RECEIVED.with_wqe_counter(wqe)));
        let ((), held) = race(move || drop(later), || rig.take(RECEIVED));
        assert_eq!(rig.reposted(), 2);
        drop(held);
        assert_eq!(rig.reposted(), 3);
    });
}

#[test]
fn a_buffer_is_posted_once_whether_its_filler_or_its_last_message_comes_last() {
    loom::model(|| {
        let rig = Rig::new(Topology::MessageBased(Striding::new(Bytes::new(64), Strides::new(4))));
        let count = |strides| CqeStridingCount::new().with_strides(Strides::new(u13::new(strides)));
        let message = rig.take(RECEIVED.with_striding(count(1).with_length(Bytes::new(64))));
        let filler = RECEIVED.with_stride_index(1).with_striding(count(3).with_filler(true));
        let ((), taken) = race(move || drop(message.unwrap()), || rig.take(filler));
        assert!(taken.is_none());
        assert_eq!(rig.reposted(), 1);
    });
}

#[test]
fn two_threads_give_messages_back_to_one_list() {
    loom::model(|| {
        let rig = Rig::new(Topology::List);
        let [first, second] = [0, 1].map(|wqe| rig.take(RECEIVED.with_wqe_counter(wqe)));
        race(move || drop(first), || drop(second));
        assert_eq!(rig.reposted(), 2);
        let mut offsets = [2, 3].map(|wqe| rig.take(RECEIVED.with_wqe_counter(wqe)).unwrap());
        offsets.sort_by_key(Message::extent);
        assert!(matches!(offsets.each_ref().map(|message| message.extent().0), [0 | 64, 128]));
    });
}
