//! Posting receives, to a QP's own ring or to a shared one.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use mlx5::raw::{self, RecvMemory, RecvRing};
use mlx5::{Buffers, LocalSlice};

use super::route::{Route, SharedRing};
use crate::abi::{ibv_recv_wr, ibv_sge};
use crate::boundary::{Errno, Result, caught, refuse, require};

/// More entries than any WQE holds.
const MOST_SLICES: usize = 128;

/// A scatter entry as a slice, if it is neither empty nor too long for a segment.
///
/// # Safety
///
/// The program answers for what the device does with the memory.
#[inline(always)]
pub(super) unsafe fn ordinary(entry: &ibv_sge) -> Option<LocalSlice> {
    // SAFETY: as the program answers for it.
    (entry.length.cast_signed() > 0)
        .then(|| unsafe { raw::local_slice(entry.addr, entry.length.into(), entry.lkey) })
}

/// The entries of a list that the program gave.
///
/// # Safety
///
/// Unless `count` is 0, `first` must be null or point to that many.
pub(crate) unsafe fn list<'a, T>(first: *const T, count: impl TryInto<usize>) -> Result<&'a [T]> {
    match count.try_into() {
        Ok(0) => Ok(&[]),
        // SAFETY: the program says that there are so many.
        Ok(count) if !first.is_null() => Ok(unsafe { std::slice::from_raw_parts(first, count) }),
        _ => Err(refuse(Errno::INVAL, "a request's list is null, or has a negative length")),
    }
}

/// Calls `with` with the slices of at most [`MOST_SLICES`] entries, less those that are empty.
///
/// # Safety
///
/// As for [`ordinary`].
pub(super) unsafe fn with_slices<T>(
    entries: &[ibv_sge],
    with: impl FnOnce(&[LocalSlice]) -> Result<T>,
) -> Result<T> {
    let (mut slices, mut count) = ([const { std::mem::MaybeUninit::uninit() }; MOST_SLICES], 0);
    for entry in entries.iter().filter(|entry| entry.length != 0) {
        // SAFETY: the program answers for the memory.
        let slice = unsafe { ordinary(entry) };
        slices[count]
            .write(slice.ok_or_else(|| refuse(Errno::INVAL, "a scatter entry has 2 GiB or more"))?);
        count += 1;
    }
    // SAFETY: that many have been written.
    with(unsafe { slices[..count].assume_init_ref() })
}

/// Either kind of receive ring.
pub(crate) trait Receives: Sized {
    fn has_room(&self) -> bool;

    /// Fails unless it takes a receive of so many entries now, room aside.
    fn admit(&self, entries: usize) -> Result;

    /// # Safety
    ///
    /// There must be room, and the buffers must have been admitted.
    unsafe fn push(&mut self, wr_id: u64, buffers: impl Buffers);

    fn publish(&mut self);

    /// Posts a list of receives, as `ibv_post_recv` does. One entry must be admitted.
    ///
    /// # Safety
    ///
    /// The arguments must be as the manual page says.
    #[inline(always)]
    unsafe fn post(&mut self, first: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> c_int {
        // SAFETY: the list and its entries are the program's to get right.
        unsafe {
            let rest = self.push_ordinary(first);
            if !rest.is_null() {
                return self.post_any(rest, bad);
            }
        }
        self.publish();
        0
    }

    /// Writes receives for as long as each has one buffer and there is room, and gives the rest of the
    /// list. It works on a copy of the queue, which the compiler can keep in registers.
    ///
    /// # Safety
    ///
    /// As for [`Receives::post`].
    #[inline(never)]
    unsafe fn push_ordinary(&mut self, mut next: *mut ibv_recv_wr) -> *mut ibv_recv_wr {
        // SAFETY: the list and its entries are the program's to get right. Nothing here unwinds, so the
        // queue is back in its place before anything else can use it.
        unsafe {
            let mut queue = ManuallyDrop::new(ptr::read(self));
            while let Some(work) = next.as_ref()
                && work.num_sge == 1
                && queue.has_room()
                && let Some(slice) = ordinary(&*work.sg_list)
            {
                queue.push(work.wr_id, slice);
                next = work.next;
            }
            ptr::write(self, ManuallyDrop::into_inner(queue));
        }
        next
    }

    /// The same for any receives.
    ///
    /// # Safety
    ///
    /// As for [`Receives::post`].
    #[inline(never)]
    unsafe fn post_any(&mut self, mut next: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> c_int {
        // SAFETY: the list and its entries are the program's to get right.
        let outcome = caught(|| unsafe {
            while let Some(work) = next.as_ref() {
                let entries = list(work.sg_list, work.num_sge)?;
                self.admit(entries.len())?;
                if !self.has_room() {
                    return Err(Errno::NOMEM.into());
                }
                with_slices(entries, |slices| {
                    self.push(work.wr_id, slices);
                    Ok(())
                })?;
                next = work.next;
            }
            Ok(())
        });
        self.publish();
        // SAFETY: the program gave the place for this.
        unsafe { blame(outcome, next, bad) }
    }
}

/// The result of posting a list that was refused, if at all, at `work`.
///
/// # Safety
///
/// `bad` must be null or writable.
pub(crate) unsafe fn blame<T>(outcome: Result, work: *mut T, bad: *mut *mut T) -> c_int {
    let Err(failure) = outcome else { return 0 };
    if !bad.is_null() {
        // SAFETY: it is writable.
        unsafe { bad.write(work) };
    }
    failure.raise()
}

fn check_entries(entries: usize, most: usize) -> Result {
    require(
        entries <= most,
        format_args!("a receive has {entries} scatter entries, and its queue takes {most}"),
    )
}

/// A QP's own receive queue.
pub(crate) struct Receiver {
    ring: RecvRing<false>,
    route: Arc<Route>,
    posted: u16,
    /// 0 in the RESET state, so that the queue seems full.
    depth: u16,
}

impl Receiver {
    pub(super) fn new(ring: RecvRing<false>, route: Arc<Route>) -> Self {
        Self { ring, route, posted: 0, depth: 0 }
    }

    pub(crate) fn memory(&self) -> RecvMemory {
        self.ring.memory()
    }

    pub(super) fn open(&mut self) {
        self.depth = self.ring.memory().wqes as u16;
    }

    /// For a QP that has been reset, and has no CQEs left.
    pub(super) fn reset(&mut self) {
        self.ring.seek(0, 0);
        (self.posted, self.depth) = (0, 0);
        self.route.receives_done.store(0, Relaxed);
    }
}

impl Receives for Receiver {
    #[inline(always)]
    fn has_room(&self) -> bool {
        self.posted.wrapping_sub(self.route.receives_done.load(Acquire)) < self.depth
    }

    fn admit(&self, entries: usize) -> Result {
        require(self.depth > 0, "a receive was posted to a QP in the RESET state")?;
        check_entries(entries, self.ring.capacity())
    }

    #[inline(always)]
    unsafe fn push(&mut self, wr_id: u64, buffers: impl Buffers) {
        // SAFETY: with room, the WQE and its slot are free.
        unsafe {
            self.route.received.of_place(self.ring.next_place()).write(wr_id);
            self.ring.push(buffers);
        }
        self.posted = self.posted.wrapping_add(1);
    }

    #[inline(always)]
    fn publish(&mut self) {
        self.ring.publish();
    }
}

impl Receives for SharedRing {
    #[inline(always)]
    fn has_room(&self) -> bool {
        !self.ring.is_full()
    }

    fn admit(&self, entries: usize) -> Result {
        check_entries(entries, self.ring.capacity())
    }

    #[inline(always)]
    unsafe fn push(&mut self, wr_id: u64, buffers: impl Buffers) {
        // SAFETY: with room, the WQE and its slot are free.
        unsafe {
            self.wr_ids.of_place(self.ring.next_place()).write(wr_id);
            self.ring.push(buffers);
        }
    }

    #[inline(always)]
    fn publish(&mut self) {
        self.ring.publish();
    }
}
