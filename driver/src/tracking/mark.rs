//! The numbers of a send queue's requests.

use std::ops::{Add, BitOr};

/// A request's number, counted from 1. It never wraps, and leaves room for [`Flags`] below it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Serial(u64);

impl Serial {
    const STEP: u64 = 8;
    /// Before every request.
    pub(crate) const NONE: Self = Self(0);

    #[inline(always)]
    pub(crate) fn previous(self) -> Self {
        Self(self.0 - Self::STEP)
    }

    /// How many requests after `earlier` it comes; 0 if it does not.
    #[inline]
    pub(crate) fn since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0) / Self::STEP
    }
}

impl Add<u64> for Serial {
    type Output = Self;

    #[inline(always)]
    fn add(self, requests: u64) -> Self {
        Self(self.0 + requests * Self::STEP)
    }
}

/// What the poller, or replay, must know of a request beyond its WQE.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Flags(u64);

impl Flags {
    pub(crate) const NONE: Self = Self(0);
    /// Any but the last WQE of a scatter list. It has no cookie, so it is hidden too.
    pub(crate) const PART: Self = Self(1 | Self::HIDDEN.0);
    /// Posted after a call of `fence`.
    pub(crate) const FENCED: Self = Self(2);
    /// An atomic on 4 bytes. Its CQE does not say so.
    pub(crate) const NARROW: Self = Self(4);
    /// The driver's own request, which completes in silence. As the sign bit, it fails the
    /// poller's one comparison and so takes the general path at no cost to the others.
    pub(crate) const HIDDEN: Self = Self(1 << 63);
    /// The user's request, which holds a buffer. It takes the general path as a hidden one does.
    pub(crate) const LENT: Self = Self(1 << 62 | Self::HIDDEN.0);

    #[inline(always)]
    pub(crate) fn when(self, condition: bool) -> Self {
        if condition { self } else { Self::NONE }
    }
}

impl BitOr for Flags {
    type Output = Self;

    #[inline(always)]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// A request's number and its flags, in one word.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Mark(pub(super) u64);

impl Mark {
    #[inline(always)]
    pub(crate) fn new(serial: Serial, flags: Flags) -> Self {
        Self(serial.0 | flags.0)
    }

    /// The mark of the next request, with the same flags.
    #[inline(always)]
    pub(crate) fn next(self) -> Self {
        Self(self.0 + Serial::STEP)
    }

    #[inline(always)]
    pub(crate) fn with(self, flags: Flags) -> Self {
        Self(self.0 | flags.0)
    }

    #[inline(always)]
    pub(crate) fn without(self, flags: Flags) -> Self {
        Self(self.0 & !flags.0)
    }

    #[inline(always)]
    pub(crate) fn serial(self) -> Serial {
        Self(self.0 & !Flags::LENT.0).visible_serial()
    }

    /// As [`Mark::serial`], for a mark that is not hidden.
    #[inline(always)]
    pub(super) fn visible_serial(self) -> Serial {
        Serial(self.0 & !(Serial::STEP - 1))
    }

    #[inline(always)]
    pub(crate) fn has(self, flags: Flags) -> bool {
        self.0 & flags.0 == flags.0
    }

    /// Whether it is of a user's request that comes after `other`.
    #[inline(always)]
    pub(super) fn is_visibly_after(self, other: Self) -> bool {
        self.0.cast_signed() > other.0.cast_signed()
    }

    /// The last mark that a request of this number can have.
    pub(super) fn last_of(serial: Serial) -> Self {
        Self(serial.0 | (Serial::STEP - 1))
    }
}
