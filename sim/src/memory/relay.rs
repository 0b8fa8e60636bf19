//! Copying to and from the mapping of a file that anybody may shorten.
//!
//! A card is given pinned pages, which stay whatever becomes of their file. The model has only the
//! process's own mapping, where touching a page that the file has lost raises SIGBUS. So the kernel
//! does the touching, in a system call, and there the same page is only an error.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::{MemfdFlags, memfd_create};

/// The most bytes that pass through the relay at once.
const PIECE: usize = 64 << 10;

/// A scratch file, into which the kernel copies bytes and out of which it copies them again.
#[derive(Debug)]
pub(super) struct Relay(OwnedFd);

impl Relay {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self(memfd_create("mlx5-sim-relay", MemfdFlags::CLOEXEC)?))
    }

    /// Copies `len` bytes, and says whether every page was there.
    ///
    /// # Safety
    ///
    /// No reference may cover the bytes at `to`.
    pub(super) unsafe fn copy(&self, from: *const u8, to: *mut u8, len: usize) -> bool {
        let fd = self.0.as_raw_fd();
        (0..len).step_by(PIECE).all(|at| {
            let (from, to, len) = (from.wrapping_add(at), to.wrapping_add(at), PIECE.min(len - at));
            // SAFETY: the kernel checks both ranges, and writes only within the caller's `to`.
            unsafe {
                libc::pwrite(fd, from.cast(), len, 0) == len.cast_signed()
                    && libc::pread(fd, to.cast(), len, 0) == len.cast_signed()
            }
        })
    }
}
