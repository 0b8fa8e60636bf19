//! Registered memory.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;

use super::registered::{PeerAddress, Registered};
use super::word::{Word, WordValue};
use crate::backend::{Memory, Span};
use crate::device::Pd;
use crate::ring;
use crate::values::{
    Access, Error, LocalSlice, OutOfBounds, Refused, RemoteSlice, Result, check_range,
};

/// Memory that the device may reach.
///
/// The device or a peer may write it at any time, so the program reaches it only by copying, or
/// as atomic [words](Region::words). [`RegionBuilder`](crate::RegionBuilder) has more ways to make one.
///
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
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] if `len` is 0 or beyond all memory, [`Error::Unsupported`] if the
    /// device lacks what `access` needs, [`Error::MemlockLimit`] if the process may not pin that
    /// much, or another [device error](crate::Error#device-errors).
    pub fn new(pd: &Pd, len: usize, access: Access) -> Result<Self> {
        Self::over(pd, Span::new(len)?, access, PeerAddress::Fresh)
    }

    /// Registers the same memory again, with other rights or on another device. The memory lives
    /// until both regions are dropped. If peers know this one by a virtual or chosen address, they
    /// know the new one by the same.
    ///
    /// # Errors
    ///
    /// As for [`Region::new`].
    pub fn share(&self, pd: &Pd, access: Access) -> Result<Self> {
        Self::over(pd, self.memory.clone(), access, self.keys.peer_address())
    }

    /// `memory` must be writable, and safe code must have no other way to it than a region.
    pub(super) fn over(
        pd: &Pd,
        memory: Span,
        access: Access,
        address: PeerAddress,
    ) -> Result<Self> {
        Ok(Self { keys: Registered::new(pd, Memory::Host(&memory), access, address)?, memory })
    }

    pub(super) fn over_vec(
        pd: &Pd,
        mut bytes: Vec<u8>,
        access: Access,
        address: PeerAddress,
    ) -> Result<Self, Refused<Vec<u8>>> {
        let start = NonNull::new(bytes.as_mut_ptr()).expect("a vector's pointer is never null");
        let (len, owner) = (bytes.len(), Arc::new(bytes));
        // SAFETY: the vector keeps its bytes in place. Nothing goes through it while it is shared.
        let memory = unsafe { Span::borrowed(start, len, owner.clone()) };
        memory.and_then(|memory| Self::over(pd, memory, access, address)).map_err(|error| {
            let bytes = Arc::try_unwrap(owner).unwrap_or_else(|_kept| {
                // The device has kept a key, and so keeps these bytes.
                let mut copy = vec![0; len];
                // SAFETY: `_kept` has `len` bytes at `start`.
                unsafe { ring::copy(start.as_ptr(), copy.as_mut_ptr(), len) };
                copy
            });
            Refused::new(error, bytes)
        })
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
    ///
    /// # Errors
    ///
    /// [`OutOfBounds`] if the range does not lie within the region.
    #[inline(always)]
    pub fn slice(&self, offset: u64, len: u64) -> Result<LocalSlice, OutOfBounds> {
        self.keys.whole.slice(offset, len)
    }

    /// All of it, for a peer's requests. The rights are those that the region was made with.
    pub fn remote(&self) -> RemoteSlice {
        self.keys.remote
    }

    /// Copies bytes out. Those that the device is writing meanwhile may be old or new.
    ///
    /// # Errors
    ///
    /// [`OutOfBounds`] if the range does not lie within the region. Nothing is copied then.
    #[inline]
    pub fn read(&self, offset: u64, into: &mut [u8]) -> Result<(), OutOfBounds> {
        let from = self.at(offset, into.len())?;
        // SAFETY: `at` checked the range, and `into` is ours.
        unsafe { ring::copy(from.as_ptr(), into.as_mut_ptr(), into.len()) };
        Ok(())
    }

    /// As [`Region::read`], into a new vector.
    ///
    /// # Errors
    ///
    /// [`OutOfBounds`] if the range does not lie within the region.
    pub fn to_vec(&self, offset: u64, len: usize) -> Result<Vec<u8>, OutOfBounds> {
        self.at(offset, len)?;
        let mut bytes = vec![0; len];
        self.read(offset, &mut bytes).map(|()| bytes)
    }

    /// Copies bytes in.
    ///
    /// # Errors
    ///
    /// [`OutOfBounds`] if the range does not lie within the region. Nothing is copied then.
    #[inline]
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), OutOfBounds> {
        let to = self.at(offset, bytes.len())?;
        // SAFETY: `at` checked the range, to which safe code can refer only as words.
        unsafe { ring::copy(bytes.as_ptr(), to.as_ptr(), bytes.len()) };
        Ok(())
    }

    /// `count` words from `offset` on, to read and write in place. Views of any sizes may overlap.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] if they do not all lie in the region, or the first one's pointer
    /// is no multiple of its size.
    #[inline]
    pub fn words<T: WordValue>(&self, offset: u64, count: usize) -> Result<&[Word<T>]> {
        let first = self.at(offset, count.saturating_mul(size_of::<T>()))?.cast::<Word<T>>();
        if !first.is_aligned() {
            return Err(misaligned(offset, size_of::<T>()));
        }
        // SAFETY: the words are aligned and within memory that `self` keeps, any bits are a value, and
        // they are cells that all others reach by atomic accesses too.
        Ok(unsafe { slice::from_raw_parts(first.as_ptr(), count) })
    }

    /// One of [`Region::words`].
    ///
    /// # Errors
    ///
    /// As for [`Region::words`].
    #[inline]
    pub fn word<T: WordValue>(&self, offset: u64) -> Result<&Word<T>> {
        self.words(offset, 1).map(|words| &words[0])
    }

    /// The first byte, for access in place. Whoever dereferences it must know that the device is
    /// not writing those bytes.
    pub fn as_ptr(&self) -> NonNull<u8> {
        self.memory.as_ptr()
    }

    pub(crate) fn memory(&self) -> &Span {
        &self.memory
    }

    #[inline]
    fn at(&self, offset: u64, len: usize) -> Result<NonNull<u8>, OutOfBounds> {
        check_range(offset, len as u64, self.len())?;
        // SAFETY: within the buffer, or at its end.
        Ok(unsafe { self.memory.as_ptr().add(offset as usize) })
    }
}

#[cold]
fn misaligned(offset: u64, size: usize) -> Error {
    Error::invalid(format!("the byte at offset {offset} is not aligned for a word of {size} bytes"))
}

impl AsRef<LocalSlice> for Region {
    fn as_ref(&self) -> &LocalSlice {
        &self.keys.whole
    }
}
