//! Holding sizes against the device's limits.

use mlx5_prm::Log2;

use crate::values::{Error, Result};

/// Refuses a `value` above `most`, which follows from `capability`.
pub(crate) fn at_most(what: &str, value: u64, most: u64, capability: &str) -> Result<()> {
    if value > most {
        return Err(Error::over_limit(what, value, most, Some(capability)));
    }
    Ok(())
}

/// The log2 field for a power of two that has been held against its limit.
pub(crate) fn log2<T: mlx5_prm::arbitrary_int::traits::UnsignedInteger>(count: u32) -> Log2<T> {
    Log2::from_count(count.into()).expect("a power of two within the field's range")
}
