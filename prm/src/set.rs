//! Sets that a field holds as one bit for each value of an enum.

use core::fmt;
use core::marker::PhantomData;

use crate::Enum;
use crate::reflect::EnumInfo;

/// Enough for the widest set that the DSL allows.
const WORDS: usize = 4;

/// A set of those values of `E` that are below `BITS`, which is at most 256.
///
/// Every value that `E` has a name for is among them. Bits without a name are kept.
///
/// ```
/// use mlx5_prm::{CreateEqIn, EventType};
///
/// let command = CreateEqIn::new().with_events([EventType::CMD, EventType::CQ_ERROR].into());
/// assert_eq!(command.event_bitmask(0), 0x410);
/// assert!(command.events().contains(EventType::CMD));
/// assert_eq!(format!("{:?}", command.events()), "{CQ_ERROR, CMD}");
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct BitSet<E, const BITS: u32>(pub(crate) [u64; WORDS], PhantomData<E>);

impl<E: Enum, const BITS: u32> BitSet<E, BITS> {
    /// The empty set.
    #[inline(always)]
    pub const fn new() -> Self {
        const { assert!(BITS <= WORDS as u32 * u64::BITS, "a set has at most 256 bits") };
        Self([0; WORDS], PhantomData)
    }

    /// Whether it has no member, named or not.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0 == [0; WORDS]
    }

    /// Whether `member` is in it. A value that has no bit never is.
    #[inline]
    pub fn contains(&self, member: E) -> bool {
        self.has_bit(member.to_u64())
    }

    /// A copy that has `member` too.
    ///
    /// # Panics
    /// If `member` is a value without a name, from `BITS` up.
    #[inline]
    #[must_use]
    pub fn with(mut self, member: E) -> Self {
        let bit = member.to_u64();
        assert!(bit < BITS.into(), "the set has no bit for this value");
        self.0[bit as usize / 64] |= 1 << (bit % 64);
        self
    }

    fn has_bit(&self, bit: u64) -> bool {
        bit < BITS.into() && self.0[bit as usize / 64] >> (bit % 64) & 1 != 0
    }
}

impl<E: Enum, const BITS: u32> Default for BitSet<E, BITS> {
    fn default() -> Self {
        Self::new()
    }
}

/// Panics where [`BitSet::with`] does.
impl<E: Enum, const BITS: u32> FromIterator<E> for BitSet<E, BITS> {
    fn from_iter<I: IntoIterator<Item = E>>(members: I) -> Self {
        members.into_iter().fold(Self::new(), Self::with)
    }
}

/// Panics where [`BitSet::with`] does.
impl<E: Enum, const BITS: u32, const N: usize> From<[E; N]> for BitSet<E, BITS> {
    fn from(members: [E; N]) -> Self {
        members.into_iter().collect()
    }
}

macro_rules! from_masks {
    ($($mask:ty),*) => {$(
        /// Bit N of the mask, from the least significant, stands for the value N.
        impl<E: Enum> From<$mask> for BitSet<E, { <$mask>::BITS }> {
            #[inline]
            fn from(mask: $mask) -> Self {
                Self([mask.into(), 0, 0, 0], PhantomData)
            }
        }
    )*};
}
from_masks!(u8, u16, u32, u64);

impl<E: Enum, const BITS: u32> fmt::Debug for BitSet<E, BITS> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt_members(E::INFO, (0..BITS.into()).filter(|&bit| self.has_bit(bit)), f)
    }
}

pub(crate) fn fmt_members(
    info: &EnumInfo,
    members: impl Iterator<Item = u64>,
    f: &mut fmt::Formatter<'_>,
) -> fmt::Result {
    f.debug_set().entries(members.map(|bit| fmt::from_fn(move |f| info.fmt(bit, f)))).finish()
}
