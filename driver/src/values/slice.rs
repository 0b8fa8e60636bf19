//! Descriptions of registered bytes, ours and a peer's.

use std::hint::cold_path;

/// A range does not lie within the region or slice that it was to be cut from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("{len} bytes at offset {offset} do not fit in {size} bytes")]
#[non_exhaustive]
pub struct OutOfBounds {
    /// Where the range starts.
    pub offset: u64,
    /// Its length.
    pub len: u64,
    /// The length of what it was to be cut from.
    pub size: u64,
}

#[inline(always)]
pub(crate) fn check_range(offset: u64, len: u64, size: u64) -> Result<(), OutOfBounds> {
    match offset.checked_add(len) {
        Some(end) if end <= size => Ok(()),
        _ => {
            cold_path();
            Err(OutOfBounds { offset, len, size })
        }
    }
}

/// Bytes of a local region: one scatter or gather element.
///
/// A slice does not keep its region alive, and costs nothing to copy. Once the region is dropped,
/// a request that uses the slice completes with a protection error.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
// Without padding, which the compiler would spend instructions on carrying to the slow path.
#[repr(C, packed(4))]
pub struct LocalSlice {
    pub(crate) address: u64,
    pub(crate) len: u64,
    pub(crate) key: u32,
}

impl LocalSlice {
    /// `len` bytes of this slice, from `offset` on.
    ///
    /// # Errors
    ///
    /// [`OutOfBounds`] if the range does not lie within the slice.
    #[inline(always)]
    pub fn slice(&self, offset: u64, len: u64) -> Result<Self, OutOfBounds> {
        check_range(offset, len, self.len)?;
        Ok(Self { address: self.address.wrapping_add(offset), len, key: self.key })
    }

    /// The length in bytes.
    #[inline(always)]
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether the length is zero.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The address by which the device knows the first byte. It is not a pointer.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The local key.
    pub fn key(&self) -> u32 {
        self.key
    }
}

/// Bytes that a peer has opened to remote access.
///
/// The peer gets it from [`Region::remote`](crate::Region::remote) and sends it over, for example
/// as [`RemoteSlice::to_bytes`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RemoteSlice {
    pub(crate) address: u64,
    pub(crate) len: u64,
    pub(crate) key: u32,
    /// The same bytes without PCI relaxed ordering; `key` itself if it has none.
    pub(crate) strict_key: u32,
}

impl RemoteSlice {
    /// Describes memory that a peer registered through another stack, such as verbs.
    ///
    /// A [fence](crate::Qp::fence) takes `key` to be strictly ordered. If the peer registered with
    /// relaxed ordering, add its [strict key](Self::with_strict_key), or if it has none, set
    /// [`Endpoint::relaxed_only`](crate::Endpoint::relaxed_only) before connecting.
    pub fn new(address: u64, len: u64, key: u32) -> Self {
        Self { address, len, key, strict_key: key }
    }

    /// Adds a second key of the peer's for the same addresses, without relaxed ordering. Atomics and
    /// fenced writes go through it.
    #[must_use]
    pub fn with_strict_key(self, strict_key: u32) -> Self {
        Self { strict_key, ..self }
    }

    /// The key for atomics and fenced writes. It is [`key`](Self::key) unless that is relaxed and has
    /// a strict twin. Give this one to a peer that takes one key and counts on the order of writes.
    pub fn strict_key(&self) -> u32 {
        self.strict_key
    }

    /// `len` bytes of this slice, from `offset` on.
    ///
    /// # Errors
    ///
    /// [`OutOfBounds`] if the range does not lie within the slice.
    #[inline(always)]
    pub fn slice(&self, offset: u64, len: u64) -> Result<Self, OutOfBounds> {
        check_range(offset, len, self.len)?;
        Ok(Self { address: self.address.wrapping_add(offset), len, ..*self })
    }

    /// The length in bytes.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The address by which the peer's device knows the first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The remote key.
    pub fn key(&self) -> u32 {
        self.key
    }

    #[inline(always)]
    pub(crate) fn strict(self) -> Self {
        Self { key: self.strict_key, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_that_overflows_is_out_of_bounds() {
        let slice = RemoteSlice::new(0x1000, 16, 7);
        assert_eq!(slice.slice(16, 0), Ok(RemoteSlice::new(0x1010, 0, 7)));
        for (offset, len) in [(17, 0), (9, 8), (0, 17), (u64::MAX, 2), (2, u64::MAX)] {
            assert_eq!(slice.slice(offset, len), Err(OutOfBounds { offset, len, size: 16 }));
        }
    }
}
