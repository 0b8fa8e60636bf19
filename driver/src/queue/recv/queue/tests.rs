//! The tracker and its poster against a device that knows only the ring and the doorbell record.

#![allow(unsafe_code)]

use std::sync::Arc;

use fastrand::Rng;
use mlx5_prm::{DoorbellCounter, WqeDataSeg, WqeSrqNextSeg};
use zerocopy::FromBytes;

use super::{Poster, RecvBatch};
use crate::device::{Device, DmaBuffer};
use crate::ring::{RecvMemory, RecvRing, Scaled, address_in};
use crate::tracking::Tracker;
use crate::values::{LocalSlice, PostError};

const STRIDE: usize = 32;

/// A WQE that the device has taken and not completed.
#[derive(Debug, Clone, Copy)]
struct Taken {
    counter: u16,
    /// Its buffer's address, which is also its cookie and the number of its turn.
    address: u64,
}

trait Posts {
    fn batch(&mut self) -> RecvBatch<'_>;
    fn outstanding(&self) -> u32;
}

impl<const SHARED: bool> Posts for Poster<SHARED> {
    fn batch(&mut self) -> RecvBatch<'_> {
        Poster::batch(self)
    }

    fn outstanding(&self) -> u32 {
        Poster::outstanding(self)
    }
}

struct Rig {
    /// Both kinds of ring are posted to through a batch.
    poster: Box<dyn Posts>,
    tracker: Arc<Tracker>,
    /// The ring, and then the record.
    buffer: Arc<DmaBuffer>,
    is_list: bool,
    wqes: u32,
    depth: u32,
    posted: u64,
    /// How many WQEs the device has taken, and the index of the next.
    fetched: u64,
    head: u16,
    taken: Vec<Taken>,
    /// By index: whether the WQE is taken.
    busy: Vec<bool>,
}

impl Rig {
    fn new(device: &Device, is_list: bool, wqes: u32, depth: u32) -> Self {
        let bytes = wqes as usize * STRIDE;
        let buffer = Arc::new(DmaBuffer::new(device, bytes + 4, false).unwrap());
        let memory = RecvMemory::new(buffer.as_ptr(), wqes, STRIDE, address_in(&buffer, bytes, 4));
        let tracker = Arc::new(Tracker::new(wqes, is_list));
        // SAFETY: the rig keeps the buffer, and only reads it.
        let poster: Box<dyn Posts> = unsafe {
            match is_list {
                true => {
                    Box::new(Poster::new(RecvRing::<true>::new(memory), tracker.clone(), depth))
                }
                false => {
                    Box::new(Poster::new(RecvRing::<false>::new(memory), tracker.clone(), depth))
                }
            }
        };
        let (taken, busy) = (Vec::new(), vec![false; wqes as usize]);
        let (posted, fetched, head) = (0, 0, 0);
        Self { poster, tracker, buffer, is_list, wqes, depth, posted, fetched, head, taken, busy }
    }

    fn read<T: FromBytes>(&self, index: usize, offset: usize) -> T {
        let at = address_in(&self.buffer, index * STRIDE + offset, size_of::<T>());
        // SAFETY: in the buffer, which no other thread has.
        unsafe { at.cast().read_unaligned() }
    }

    fn index(&self, counter: u16) -> usize {
        usize::from(counter) % self.wqes as usize
    }

    fn address(&self, index: usize) -> u64 {
        self.read::<WqeDataSeg>(index, if self.is_list { WqeSrqNextSeg::BYTES } else { 0 }).addr()
    }

    /// A list has room for each WQE that has completed, and a ring only up to the oldest that has not.
    fn post(&mut self) {
        let outstanding = match self.is_list {
            true => self.posted - self.fetched + self.taken.len() as u64,
            false => self.posted - self.taken.first().map_or(self.fetched, |wqe| wqe.address),
        };
        assert_eq!(u64::from(self.poster.outstanding()), outstanding);
        let buffer = LocalSlice { address: self.posted, len: 1, key: 1 };
        let result = self.poster.batch().push(buffer, self.posted);
        let has_room = outstanding < self.depth.into();
        assert_eq!(result, if has_room { Ok(()) } else { Err(PostError::Full) });
        self.posted += u64::from(has_room);
    }

    /// Takes the next WQE, if one is posted, and reads its link at once.
    fn fetch(&mut self) -> bool {
        let record = self.read::<DoorbellCounter>(self.wqes as usize, 0).counter();
        assert_eq!(record, self.posted as u16);
        if self.fetched == self.posted {
            return false;
        }
        let (counter, index) = (self.head, self.index(self.head));
        assert!(!std::mem::replace(&mut self.busy[index], true), "WQE {index} is taken twice");
        assert_eq!(self.address(index), self.fetched, "the links lead to another WQE");
        self.taken.push(Taken { counter, address: self.fetched });
        self.head = match self.is_list {
            true => self.read::<WqeSrqNextSeg>(index, 0).next_wqe_index(),
            false => counter.wrapping_add(1),
        };
        self.fetched += 1;
        true
    }

    /// Takes a CQE as the poller does: by the fast path if that will have it.
    fn cqe(&self, counter: u16, random: &mut Rng) -> Option<u64> {
        let fast = (!self.is_list && random.u8(..4) > 0)
            .then(|| self.tracker.complete_oldest(Scaled::of(counter.into())));
        fast.flatten().or_else(|| self.tracker.complete(Scaled::of(counter.into())))
    }

    fn complete(&mut self, which: usize, random: &mut Rng) {
        let Taken { counter, address } = self.taken.remove(which);
        let index = self.index(counter);
        assert_eq!(self.address(index), address, "a WQE that the device held was written");
        assert_eq!(self.cqe(counter, random), Some(address));
        assert_eq!(self.cqe(counter, random), None, "a duplicate was accepted");
        self.busy[index] = false;
    }

    /// Once the device has taken all that is posted, any other WQE is a stray.
    fn stray(&mut self, random: &mut Rng) {
        while self.fetch() {}
        let counter = random.u16(..);
        if !self.busy[self.index(counter)] {
            assert_eq!(self.cqe(counter, random), None);
        }
    }

    /// Of each 16 completions, `disorder` are of any WQE and the rest of the oldest.
    fn step(&mut self, disorder: u8, random: &mut Rng) {
        match random.u8(..16) {
            0..5 => self.post(),
            5..10 => _ = self.fetch(),
            10 => self.stray(random),
            _ if self.taken.is_empty() => {}
            _ if random.u8(..16) < disorder => {
                self.complete(random.usize(..self.taken.len()), random);
            }
            _ => self.complete(0, random),
        }
    }
}

#[test]
fn completions_in_any_order_give_their_cookies_and_keep_the_links_right() {
    let device = Device::open("sim").unwrap();
    let mut random = Rng::with_seed(1);
    for (is_list, wqes) in [1, 2, 4, 8, 512].into_iter().flat_map(|n| [(false, n), (true, n)]) {
        let most = wqes - u32::from(is_list);
        for depth in [most, most.div_ceil(2)] {
            let mut rig = Rig::new(&device, is_list, wqes, depth);
            for disorder in [0, 1, 16, 0, 4, 0] {
                (0..random.u32(..=2 * depth)).for_each(|_| rig.post());
                (0..2000).for_each(|_| rig.step(disorder, &mut random));
            }
            assert!(depth == 0 || rig.fetched > u64::from(2 * wqes).max(1000));
        }
    }
}

#[test]
fn the_largest_rings_fill_and_pass_the_wrap_of_the_counter() {
    let device = Device::open("sim").unwrap();
    let mut random = Rng::with_seed(2);
    for is_list in [false, true] {
        let wqes = 1 << 15;
        let mut rig = Rig::new(&device, is_list, wqes, wqes - u32::from(is_list));
        (0..=wqes).for_each(|_| rig.post());
        while rig.fetched < 70_000 {
            while rig.taken.len() < 8 && rig.fetch() {}
            rig.complete(random.usize(..rig.taken.len()), &mut random);
            (0..2).for_each(|_| rig.post());
        }
    }
}

/// Disorder must not leave a cyclic ring on the general path for good.
#[test]
fn once_nothing_waits_the_fast_path_is_back() {
    let device = Device::open("sim").unwrap();
    let (mut random, mut rig) = (Rng::with_seed(3), Rig::new(&device, false, 16, 15));
    (0..1000).for_each(|_| rig.step(16, &mut random));
    while rig.fetch() || !rig.taken.is_empty() {
        rig.complete(rig.taken.len() - 1, &mut random);
    }
    for _ in 0..32 {
        rig.post();
        rig.fetch();
        let Taken { counter, address } = rig.taken.remove(0);
        assert_eq!(rig.tracker.complete_oldest(Scaled::of(counter.into())), Some(address));
        let index = rig.index(counter);
        rig.busy[index] = false;
    }
}
