//! Numbers that a field holds in a code of its own: as a biased exponent, or divided by a constant.

use core::fmt;
use core::marker::PhantomData;
use core::time::Duration;

use crate::{Bytes, Strides};

/// What a [`Pow2`] or a [`Multiple`] counts: `u64`, [`Bytes`], [`Strides`] or a [`Duration`].
pub trait Quantity: Copy + fmt::Debug {
    /// That many of its unit.
    fn from_units(units: u64) -> Self;

    /// How many of its unit it is, or `u64::MAX` if it is more.
    fn to_units(self) -> u64;
}

macro_rules! quantities {
    ($($type:ty: $from:expr, $to:expr;)*) => {$(
        impl Quantity for $type {
            #[inline]
            fn from_units(units: u64) -> Self {
                $from(units)
            }

            #[inline]
            fn to_units(self) -> u64 {
                $to(self)
            }
        }
    )*};
}

quantities! {
    u64: u64::from, u64::from;
    Bytes<u64>: Bytes::new, Bytes::get;
    Strides<u64>: Strides::new, Strides::get;
    Duration: Duration::from_nanos, nanoseconds;
}

fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// A power of two of `Q`, whose exponent is from `MIN` to `MAX`.
///
/// It is the number that is meant. The field's accessors apply the bias and the sign.
///
/// ```
/// use mlx5_prm::{Pow2, Strides, Wq};
///
/// let queue = Wq::new().with_strides_per_wqe(Pow2::new(Strides::new(8)).unwrap());
/// assert_eq!(queue.log_wqe_num_of_strides().value(), 10);
/// assert_eq!(queue.strides_per_wqe().get(), Strides::new(8));
/// assert_eq!(Wq::new().stride_size().get().to_string(), "64 bytes");
/// ```
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Pow2<Q, const MIN: u32, const MAX: u32>(pub(crate) u32, pub(crate) PhantomData<Q>);

impl<Q: Quantity, const MIN: u32, const MAX: u32> Pow2<Q, MIN, MAX> {
    /// The least that the field can say.
    pub const MIN: Self = Self(MIN, PhantomData);

    /// `None` unless `value` is a power of two that the field can say.
    #[inline]
    pub fn new(value: Q) -> Option<Self> {
        let units = value.to_units();
        Self::from_exponent(units.trailing_zeros()).filter(|_| units.is_power_of_two())
    }

    /// The least that the field can say and that is at least `value`, if there is one.
    #[inline]
    pub fn at_least(value: Q) -> Option<Self> {
        Self::from_exponent(value.to_units().checked_next_power_of_two()?.ilog2().max(MIN))
    }

    /// Two to the power of `exponent`, if the field can say that.
    #[inline]
    pub const fn from_exponent(exponent: u32) -> Option<Self> {
        if MIN <= exponent && exponent <= MAX { Some(Self(exponent, PhantomData)) } else { None }
    }

    /// The true exponent, without the field's bias.
    #[inline(always)]
    pub const fn exponent(self) -> u32 {
        self.0
    }

    /// The power itself, or `u64::MAX` of its unit from an exponent of 64 up.
    #[inline]
    pub fn get(self) -> Q {
        Q::from_units(1_u64.checked_shl(self.0).unwrap_or(u64::MAX))
    }
}

impl<Q: Quantity, const MIN: u32, const MAX: u32> fmt::Debug for Pow2<Q, MIN, MAX> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "2^{}", self.0)
    }
}

/// A multiple of `STEP` of `Q`, whose number of steps fits in `BITS` bits.
///
/// ```
/// use mlx5_prm::{Bytes, InitialSeg, Multiple};
///
/// let address = Multiple::new(Bytes::new(0x1_2345_6000)).unwrap();
/// let registers = InitialSeg::new().with_cmdq_phy_addr(address);
/// assert_eq!(registers.cmdq_phy_addr_63_32(), 1);
/// assert_eq!(registers.cmdq_phy_addr_31_12().value(), 0x23456);
/// ```
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Multiple<Q, const STEP: u64, const BITS: u32>(pub(crate) u64, pub(crate) PhantomData<Q>);

impl<Q: Quantity, const STEP: u64, const BITS: u32> Multiple<Q, STEP, BITS> {
    /// `None` unless `value` is a multiple of `STEP` that the field can say.
    #[inline]
    pub fn new(value: Q) -> Option<Self> {
        let units = value.to_units();
        let steps = units.checked_div(STEP)?;
        let fits = units.is_multiple_of(STEP) && steps.unbounded_shr(BITS) == 0;
        fits.then_some(Self(steps, PhantomData))
    }

    /// The number that the field holds.
    #[inline(always)]
    pub const fn steps(self) -> u64 {
        self.0
    }

    /// The number that is meant.
    #[inline]
    pub fn get(self) -> Q {
        Q::from_units(self.0 * STEP)
    }
}

impl<Q: Quantity, const STEP: u64, const BITS: u32> fmt::Debug for Multiple<Q, STEP, BITS> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}
