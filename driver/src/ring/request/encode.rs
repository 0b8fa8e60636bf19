//! What every kind of request tells the ring that writes it. Nothing outside the crate can name
//! [`Encode`], which seals [`Operation`].

use mlx5_prm::{WqeCtrlSeg, u24};

use crate::device::Lease;
use crate::ring::vector::Segment;
use crate::values::PostError;

/// Anything that a reliable connection can do.
pub trait Operation: Encode {}

/// What ordering and packet counting need to know of an operation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Send,
    Write,
    /// A read or an atomic.
    Fetch,
    /// A local copy. It has no packets, and later requests can pass it as they can a read.
    Copy,
    /// Changes a local memory key.
    Key,
    Nop,
}

/// How an operation goes into a WQE.
pub trait Encode: Copy {
    fn class(&self) -> Class;

    /// The key that it changes.
    #[inline(always)]
    fn lease(&self) -> Option<Lease> {
        None
    }

    /// The same, but naming a key that does not exist.
    fn without_key(self) -> Self {
        self
    }

    /// Its part of the control segment.
    fn control(&self) -> WqeCtrlSeg;

    /// How many segments come between the address and the payload.
    #[inline(always)]
    fn segments(&self) -> usize {
        0
    }

    /// Fills those segments, for the QP numbered `_qpn`.
    #[inline(always)]
    fn write(&self, _out: &mut [Segment], _qpn: u24) {}

    /// Whether it can go with a payload of `_len` bytes.
    #[inline(always)]
    fn check(&self, _len: u64) -> Result<(), PostError> {
        Ok(())
    }

    /// Whether it is an atomic on 4 bytes.
    #[inline(always)]
    fn is_narrow(&self) -> bool {
        false
    }

    /// For a write: the key that [`Encode::after_fence`] gives it.
    #[inline(always)]
    fn strict_key(&self) -> Option<u32> {
        None
    }

    /// The form that it takes behind a fence.
    #[inline(always)]
    fn after_fence(self) -> Self {
        self
    }
}
