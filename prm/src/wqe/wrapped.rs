//! Bytes that may continue at the start of their ring.

use super::{Error, SEGMENT_BYTES};
use crate::Layout;

/// Bytes in a ring: one run, or two if they cross its end.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wrapped<'a> {
    /// Empty only if `second` is too.
    first: &'a [u8],
    second: &'a [u8],
}

impl<'a> Wrapped<'a> {
    pub(super) fn new(first: &'a [u8], second: &'a [u8]) -> Self {
        if first.is_empty() {
            Self { first: second, second: first }
        } else {
            Self { first, second }
        }
    }

    /// The two runs, in order. The second is empty unless the bytes cross the ring's end.
    pub fn as_slices(&self) -> (&'a [u8], &'a [u8]) {
        (self.first, self.second)
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.first.len() + self.second.len()
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.first.is_empty()
    }

    /// The bytes, in order.
    pub fn bytes(&self) -> impl Iterator<Item = u8> + Clone + use<'a> {
        self.first.iter().chain(self.second).copied()
    }

    /// The bytes as an array of layouts, such as the [`Klm`](crate::Klm)s of a UMR.
    pub fn entries<T: Layout>(&self) -> impl Iterator<Item = T> + use<'a, T> {
        let mut rest = *self;
        core::iter::from_fn(move || rest.take_copy().ok().filter(|_| size_of::<T>() > 0))
    }

    /// Splits off the first `count` bytes.
    pub(super) fn take_bytes(&mut self, count: usize) -> Option<Self> {
        let (taken, rest) = match self.first.split_at_checked(count) {
            Some((taken, rest)) => (Self::new(taken, &[]), Self::new(rest, self.second)),
            None => {
                let (taken, rest) = self.second.split_at_checked(count - self.first.len())?;
                (Self::new(self.first, taken), Self::new(rest, &[]))
            }
        };
        *self = rest;
        Some(taken)
    }

    /// Splits off `length` bytes that follow `header` bytes, and the padding up to a whole segment.
    pub(super) fn take_inline(&mut self, header: usize, length: usize) -> Result<Self, Error> {
        let overrun = Error::InlineOverrun { length, available: self.len().saturating_sub(header) };
        let mut padded =
            self.take_bytes((header + length).next_multiple_of(SEGMENT_BYTES)).ok_or(overrun)?;
        padded.take_bytes(header).and_then(|_| padded.take_bytes(length)).ok_or(overrun)
    }

    /// Borrows the next segment, which must be one that never straddles two blocks.
    pub(super) fn peek<T: Layout>(&self) -> Result<&'a T, Error> {
        T::ref_from_prefix(self.first).map(|(segment, _)| segment).map_err(|_| missing::<T>())
    }

    /// Like `peek`, and steps over the segment.
    pub(super) fn take<T: Layout>(&mut self) -> Result<&'a T, Error> {
        let segment = self.peek()?;
        *self = Self::new(&self.first[size_of::<T>()..], self.second);
        Ok(segment)
    }

    /// Copies out the next segment, wherever it lies.
    pub(super) fn take_copy<T: Layout>(&mut self) -> Result<T, Error> {
        let Self { first, second } = self.take_bytes(size_of::<T>()).ok_or(missing::<T>())?;
        let mut segment = T::new_zeroed();
        let (start, end) = segment.as_mut_bytes().split_at_mut(first.len());
        start.copy_from_slice(first);
        end.copy_from_slice(second);
        Ok(segment)
    }
}

fn missing<T: Layout>() -> Error {
    Error::MissingSegment(T::INFO.name())
}

/// Compares the bytes, wherever they wrap.
impl PartialEq for Wrapped<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.bytes().eq(other.bytes())
    }
}

impl Eq for Wrapped<'_> {}
