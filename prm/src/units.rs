//! Numbers that say what they count.

use core::fmt;

use arbitrary_int::traits::UnsignedInteger;

/// A power of two, held as its exponent.
///
/// ```
/// use mlx5_prm::{Log2, u4};
///
/// assert_eq!(Log2::from_count(256), Some(Log2::new(u4::new(8))));
/// assert_eq!(Log2::<u4>::from_count(100), None);
/// assert_eq!(Log2::<u4>::from_count(1 << 16), None);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Log2<T>(T);

impl<T: Copy> Log2<T> {
    /// Two to the power of `exponent`.
    #[inline(always)]
    pub const fn new(exponent: T) -> Self {
        Self(exponent)
    }

    /// The exponent.
    #[inline(always)]
    pub const fn exponent(self) -> T {
        self.0
    }
}

impl<T: UnsignedInteger> Log2<T> {
    /// `None` unless `count` is a power of two whose exponent fits in `T`.
    #[inline]
    pub fn from_count(count: u64) -> Option<Self> {
        let exponent = count.trailing_zeros();
        (count.is_power_of_two() && u64::from(exponent) <= T::MAX.as_u64())
            .then(|| Self(T::masked_new(exponent)))
    }

    /// The power itself, or `u64::MAX` from an exponent of 64 up.
    #[inline]
    pub fn count(self) -> u64 {
        match self.0.as_u64() {
            exponent @ ..64 => 1 << exponent,
            _ => u64::MAX,
        }
    }
}

impl<T: fmt::Display> fmt::Display for Log2<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "2^{}", self.0)
    }
}

macro_rules! counted {
    ($(#[$doc:meta])* $name:ident, $word:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name<T>(T);

        impl<T: Copy> $name<T> {
            #[doc = concat!("That many ", $word, ".")]
            #[inline(always)]
            pub const fn new(count: T) -> Self {
                Self(count)
            }

            #[doc = concat!("The number of ", $word, ".")]
            #[inline(always)]
            pub const fn get(self) -> T {
                self.0
            }
        }

        impl<T: fmt::Display> fmt::Display for $name<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{} {}", self.0, $word)
            }
        }
    };
}

counted!(
    /// A length in bytes.
    Bytes,
    "bytes"
);
counted!(
    /// A length in strides of a striding receive queue.
    Strides,
    "strides"
);

#[cfg(feature = "arbitrary")]
macro_rules! arbitrary_units {
    ($($name:ident),*) => {$(
        impl<'a, T: arbitrary::Arbitrary<'a>> arbitrary::Arbitrary<'a> for $name<T> {
            fn arbitrary(input: &mut arbitrary::Unstructured<'a>) -> arbitrary::Result<Self> {
                input.arbitrary().map(Self)
            }
        }
    )*};
}
#[cfg(feature = "arbitrary")]
arbitrary_units!(Log2, Bytes, Strides);
