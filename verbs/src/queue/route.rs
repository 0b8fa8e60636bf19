//! What those who post tell those who poll, and how a CQE's `user_index` finds it.
//!
//! A poster fills a slot before it rings, and a poller reads it after the CQE has come. The poller
//! then moves a limit, after which the poster may fill the slot again.

use std::cell::UnsafeCell;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU16};
use std::sync::{Arc, Mutex};

use mlx5::raw::{RecvRing, Umem};
use mlx5_prm::wqe::{BLOCK_BYTES, Transport};
use mlx5_prm::{Cqe64, WqeCtrlSeg, u24};

use super::lock::Lock;
use crate::boundary::{Errno, Result, lock, refuse};
use crate::host::PerProcess;

/// A value for each place of a ring. A clone has the same slots.
#[derive(Clone)]
pub(super) struct Slots<T> {
    slots: Arc<[UnsafeCell<T>]>,
    mask: u32,
}

// SAFETY: whoever uses a slot has it to itself, as this module's comment explains.
unsafe impl<T: Send> Sync for Slots<T> {}
// SAFETY: as for `Sync`.
unsafe impl<T: Send> Send for Slots<T> {}

impl<T: Copy + Default> Slots<T> {
    /// For a ring of `places`, which is 0 or a power of two up to 2^16.
    pub(super) fn new(places: u32) -> Self {
        let places = places.max(1);
        let slots = (0..places).map(|_| UnsafeCell::default()).collect();
        Self { slots, mask: places - 1 }
    }

    /// The slot for an index, which wraps.
    #[inline(always)]
    pub(super) fn at(&self, index: u16) -> *mut T {
        // SAFETY: the mask is less than the length.
        unsafe { self.of_place(u32::from(index) & self.mask) }
    }

    /// The same for a place of the ring, which is known not to need wrapping.
    ///
    /// # Safety
    ///
    /// The ring must have that place.
    #[inline(always)]
    pub(super) unsafe fn of_place(&self, place: u32) -> *mut T {
        // SAFETY: there is a slot for each place.
        unsafe { self.slots.get_unchecked(place as usize) }.get()
    }
}

/// What a request's completion will say, filed under the block where its WQE starts.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Sent {
    pub(super) wr_id: u64,
    pub(super) kind: Kind,
    /// How many requests had been posted with this one.
    pub(super) number: u16,
}

/// The `opcode` and `wc_flags` of a completion.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C, align(4))]
pub(super) struct Kind {
    pub(super) opcode: u8,
    pub(super) flags: u8,
    /// An atomic's `byte_len`, for which libmlx5 does not rely on the CQE.
    pub(super) len: u16,
}

impl Kind {
    pub(super) const fn new(opcode: u32, flags: u32) -> Self {
        Self { opcode: opcode as u8, flags: flags as u8, len: 0 }
    }

    pub(super) const fn with_len(self, len: u16) -> Self {
        Self { len, ..self }
    }
}

/// A shared receive queue's ring. Pollers of any CQ give its WQEs back, so it is all under one lock.
pub(crate) struct SharedRing {
    pub(super) ring: RecvRing<true>,
    pub(super) wr_ids: Slots<u64>,
    pub(super) _memory: Arc<Umem>,
}

/// A send ring, for explaining a request that has failed.
pub(super) struct Wqes {
    pub(super) memory: Arc<Umem>,
    pub(super) offset: usize,
    pub(super) blocks: usize,
    pub(super) transport: Transport,
}

impl Wqes {
    /// A copy of the WQE at `index`, whose room must not have been given back yet.
    pub(super) fn copy(&self, index: u16) -> Vec<u8> {
        let block = |nth: usize| {
            let offset = self.offset + (usize::from(index) + nth) % self.blocks * BLOCK_BYTES;
            // SAFETY: the block lies in the ring, and belongs to a WQE that nobody is writing.
            unsafe { self.memory.as_ptr().add(offset).cast::<[u8; BLOCK_BYTES]>().read() }
        };
        let control = block(0).first_chunk().copied().map(WqeCtrlSeg::from_array);
        let len = control.map_or(0, |control| control.wqe_bytes());
        (0..len.div_ceil(BLOCK_BYTES)).flat_map(block).take(len).collect()
    }
}

/// Where the CQEs with one `user_index` lead.
pub(super) struct Route {
    pub(super) sent: Slots<Sent>,
    /// The count of requests at which the send queue is full.
    pub(super) send_limit: AtomicU16,
    send_depth: AtomicU16,
    pub(super) received: Slots<u64>,
    /// How many receives have completed, which they do in order.
    pub(super) receives_done: AtomicU16,
    pub(super) shared: Option<Arc<Lock<SharedRing>>>,
    pub(super) wqes: Option<Wqes>,
    index: u32,
}

/// The most queues of a process. The table takes memory only where it has been written.
const MOST: usize = 1 << 20;
static ROUTES: [AtomicPtr<Route>; MOST] = [const { AtomicPtr::new(ptr::null_mut()) }; MOST];
/// How many indices have ever been used, and those of them that are free.
static INDICES: PerProcess<Mutex<(u32, Vec<u32>)>> = PerProcess::new();

impl Route {
    pub(super) fn new(
        wqes: Option<Wqes>,
        receives: u32,
        shared: Option<Arc<Lock<SharedRing>>>,
    ) -> Result<Arc<Self>> {
        let (used, free) = &mut *lock(INDICES.get());
        let index = match free.pop() {
            Some(index) => index,
            None if (*used as usize) < MOST => std::mem::replace(used, *used + 1),
            None => return Err(refuse(Errno::NOMEM, format_args!("the process has {MOST} QPs"))),
        };
        let route = Arc::new(Self {
            sent: Slots::new(wqes.as_ref().map_or(0, |wqes| wqes.blocks as u32)),
            send_limit: 0.into(),
            send_depth: 0.into(),
            received: Slots::new(receives),
            receives_done: 0.into(),
            shared,
            wqes,
            index,
        });
        ROUTES[index as usize].store(Arc::as_ptr(&route).cast_mut(), Release);
        Ok(route)
    }

    pub(super) fn user_index(&self) -> u24 {
        u24::new(self.index)
    }

    /// # Safety
    ///
    /// The CQE must be of a CQ whose lock is held while the route is used. A queue takes its CQEs
    /// out under that lock before its route goes.
    #[inline(always)]
    pub(super) unsafe fn of<'a>(cqe: &Cqe64) -> Option<&'a Self> {
        // SAFETY: an entry is null, or points to a route that is alive.
        unsafe { ROUTES[cqe.user_index().value() as usize % MOST].load(Acquire).as_ref() }
    }

    /// For a send queue that is empty, has no CQEs left, and counts its requests from 0.
    pub(super) fn restart_sends(&self, depth: u16) {
        [&self.send_depth, &self.send_limit].iter().for_each(|word| word.store(depth, Relaxed));
    }

    /// Frees the request that a CQE is about, and those before it.
    ///
    /// # Safety
    ///
    /// It must be a request's CQE of this route, and be taken once.
    #[inline(always)]
    pub(super) unsafe fn take_request(&self, cqe: &Cqe64) -> Sent {
        // SAFETY: the slot is the poller's until the limit moves.
        let sent = unsafe { self.sent.at(cqe.wqe_counter()).read() };
        self.send_limit.store(sent.number.wrapping_add(self.send_depth.load(Relaxed)), Release);
        sent
    }

    /// Frees the receive that a CQE is about, and gives its `wr_id`.
    ///
    /// # Safety
    ///
    /// It must be a receive's CQE of this route, and be taken once.
    #[inline(always)]
    pub(super) unsafe fn take_receive(&self, cqe: &Cqe64) -> u64 {
        // SAFETY: the slot is the poller's until the count moves, or the WQE is released.
        unsafe {
            if let Some(shared) = &self.shared {
                let (mut shared, place) = (shared.lock(), cqe.wqe_counter());
                shared.ring.release(place);
                return shared.wr_ids.at(place).read();
            }
            let done = self.receives_done.load(Relaxed);
            let wr_id = self.received.at(done).read();
            self.receives_done.store(done.wrapping_add(1), Release);
            wr_id
        }
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        ROUTES[self.index as usize].store(ptr::null_mut(), Release);
        lock(INDICES.get()).1.push(self.index);
    }
}
