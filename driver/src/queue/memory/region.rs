//! Registered memory.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use super::registered::Registered;
use crate::backend::{Memory, Span};
use crate::device::Pd;
use crate::ring;
use crate::values::{Access, LocalSlice, OutOfBounds, RemoteSlice, Result, check_range};

/// Memory that the device may reach.
///
/// The device or a peer may write it at any time, so the program reaches it only by copying.
/// Dropping the region first ends all access: requests in flight then fail with a protection
/// error, and touch nothing.
///
/// ```
/// use mlx5::{Access, Device, Pd, Region};
///
/// let pd = Pd::new(&Device::open("sim")?)?;
/// let region = Region::new(&pd, 4096, Access::REMOTE_READ)?;
/// region.write(100, b"hello")?;
/// assert_eq!(region.to_vec(100, 5)?, b"hello");
///
/// let for_a_request = region.slice(100, 5)?;
/// let for_a_peer = region.remote().to_bytes();
/// # Ok::<(), mlx5::Error>(())
/// ```
#[derive(Debug)]
pub struct Region {
    keys: Registered,
    memory: Span,
}

impl Region {
    /// Allocates and registers `len` zeroed bytes, starting on a page boundary.
    pub fn new(pd: &Pd, len: usize, access: Access) -> Result<Self> {
        Self::over(pd, Span::new(len)?, access)
    }

    /// Registers the same memory again, with other rights or on another device. The memory lives
    /// until both regions are dropped.
    pub fn share(&self, pd: &Pd, access: Access) -> Result<Self> {
        Self::over(pd, self.memory.clone(), access)
    }

    /// `memory` must be writable, and safe code must have no other way to it than a region.
    pub(super) fn over(pd: &Pd, memory: Span, access: Access) -> Result<Self> {
        Ok(Self { keys: Registered::new(pd, Memory::Host(&memory), access)?, memory })
    }

    /// The length in bytes, which is never 0.
    #[expect(clippy::len_without_is_empty, reason = "a region is never empty")]
    pub fn len(&self) -> u64 {
        self.keys.whole.len
    }

    /// All of it, for requests.
    #[inline(always)]
    pub fn local(&self) -> LocalSlice {
        self.keys.whole
    }

    /// `len` bytes from `offset` on, for requests.
    #[inline(always)]
    pub fn slice(&self, offset: u64, len: u64) -> Result<LocalSlice, OutOfBounds> {
        self.keys.whole.slice(offset, len)
    }

    /// All of it, for a peer's requests. The rights are those that the region was made with.
    pub fn remote(&self) -> RemoteSlice {
        self.keys.remote()
    }

    /// Copies bytes out. Those that the device is writing meanwhile may be old or new.
    pub fn read(&self, offset: u64, into: &mut [u8]) -> Result<(), OutOfBounds> {
        let from = self.at(offset, into.len())?;
        // SAFETY: `at` checked the range, and `into` is ours.
        unsafe { ring::copy(from.as_ptr(), into.as_mut_ptr(), into.len()) };
        Ok(())
    }

    /// As [`Region::read`], into a new vector.
    pub fn to_vec(&self, offset: u64, len: usize) -> Result<Vec<u8>, OutOfBounds> {
        self.at(offset, len)?;
        let mut bytes = vec![0; len];
        self.read(offset, &mut bytes).map(|()| bytes)
    }

    /// Copies bytes in.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), OutOfBounds> {
        let to = self.at(offset, bytes.len())?;
        // SAFETY: `at` checked the range, to which safe code can hold no reference.
        unsafe { ring::copy(bytes.as_ptr(), to.as_ptr(), bytes.len()) };
        Ok(())
    }

    /// The first byte, for access in place. Whoever dereferences it must know that the device is
    /// not writing those bytes.
    pub fn as_ptr(&self) -> NonNull<u8> {
        self.memory.as_ptr()
    }

    pub(crate) fn memory(&self) -> &Span {
        &self.memory
    }

    fn at(&self, offset: u64, len: usize) -> Result<NonNull<u8>, OutOfBounds> {
        check_range(offset, len as u64, self.len())?;
        // SAFETY: within the buffer, or at its end.
        Ok(unsafe { self.memory.as_ptr().add(offset as usize) })
    }
}

impl AsRef<LocalSlice> for Region {
    fn as_ref(&self) -> &LocalSlice {
        &self.keys.whole
    }
}
