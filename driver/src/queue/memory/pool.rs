//! Buffers of one size, cut from one region.

#![allow(unsafe_code)]

use std::sync::Arc;

use super::Region;
use crate::device::Pd;
use crate::ring::LINE;
use crate::tracking::{Buffer, Place, Stock};
use crate::values::{Access, Error, MAX_MESSAGE, Result, at_most};

/// Registered [`Buffer`]s that are written in place and [lent](crate::Qp::lend) to requests.
///
/// Clones are the same pool, and any thread may take from it. Peers cannot reach its memory, which
/// stays registered until the pool and all of its buffers are dropped.
///
/// ```
/// use mlx5::{BufferPool, Device, Pd};
///
/// let pool = BufferPool::new(&Pd::new(&Device::open("sim")?)?, 64, 4096)?;
/// let mut buffer = pool.take().expect("all 64 are free");
/// buffer.set_len(5)?;
/// buffer.copy_from_slice(b"hello");
/// assert_eq!(pool.available(), 63);
/// drop(buffer);
/// assert_eq!(pool.available(), 64);
/// # Ok::<(), mlx5::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct BufferPool(Arc<Stock>);

impl BufferPool {
    /// Allocates and registers `count` zeroed buffers of `capacity` bytes. Each starts a cache line.
    ///
    /// # Errors
    ///
    /// If either number is 0 or `capacity` is more than [`MAX_MESSAGE`], and as for [`Region::new`].
    pub fn new(pd: &Pd, count: u32, capacity: usize) -> Result<Self> {
        if count == 0 || capacity == 0 {
            return Err(Error::at_least("the number and the capacity of a pool's buffers", 1));
        }
        at_most("the capacity of a buffer", capacity as u64, MAX_MESSAGE, "log_max_msg")?;
        let spacing = capacity.next_multiple_of(LINE);
        let region = Arc::new(Region::new(pd, spacing * count as usize, Access::LOCAL_WRITE)?);
        let places = (0..count as usize).rev().map(|at| region.place(at * spacing, 0, capacity));
        // SAFETY: the places are apart, and the region, which has no remote rights, goes nowhere else.
        Ok(Self(Arc::new(unsafe { Stock::new(region.clone(), places) }?)))
    }

    /// A buffer at its full length, or `None` if all are out. It has the bytes that its last user left.
    #[inline]
    pub fn take(&self) -> Option<Buffer> {
        self.0.take()
    }

    /// How many buffers are in it now.
    pub fn available(&self) -> usize {
        self.0.len()
    }
}

impl Region {
    /// # Panics
    ///
    /// If `len` is more than `capacity`, or that many bytes from `offset` on are not in the region.
    #[inline]
    pub(crate) fn place(&self, offset: usize, len: usize, capacity: usize) -> Place {
        let room = self.slice(offset as u64, capacity as u64);
        let slice = room.and_then(|room| room.slice(0, len as u64)).expect("a buffer is in bounds");
        // SAFETY: the offset is within the region, or at its end.
        Place { start: unsafe { self.as_ptr().add(offset) }, slice, capacity }
    }
}
