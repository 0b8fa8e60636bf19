//! Bounds on input. Anything larger is refused with a message that names the limit.

/// The longest `.prm` file or C header, in bytes.
pub const SOURCE_BYTES: usize = 16 << 20;

/// The deepest nesting of layouts.
pub const NESTING: usize = 64;

/// The largest layout, in bits.
pub const LAYOUT_BITS: u32 = 16 << 20;

/// The most fields that are read from one run of bytes.
pub const VALUES: usize = 1 << 18;

/// The most bits in a set.
pub const SET_BITS: u32 = 256;
