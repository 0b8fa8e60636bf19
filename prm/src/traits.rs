//! What generated types have in common.

use core::fmt::{Debug, Display};

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::CommandOpcode;
use crate::reflect::{EnumInfo, LayoutInfo, Variant};

/// A hardware structure: an array of bytes for which every value is valid.
pub trait Layout:
    Copy + Debug + Default + Eq + FromBytes + IntoBytes + Immutable + KnownLayout + Unaligned + 'static
{
    /// Its name, size and fields.
    const INFO: &'static LayoutInfo;
}

/// The input of a firmware command. Its `new` and `default` have the opcode set.
pub trait Command: Layout {
    /// What the firmware answers with.
    type Output: Layout;
    /// The opcode.
    const OPCODE: CommandOpcode;
}

/// A field's values, of which some have names. The others are kept as they are.
pub trait Enum: Copy + Debug + Display + Eq + 'static {
    /// Its name, width and named values.
    const INFO: &'static EnumInfo;

    /// The value as a number.
    fn to_u64(self) -> u64;

    /// The value's name and description, if it has any.
    fn variant(self) -> Option<&'static Variant> {
        Self::INFO.variant(self.to_u64())
    }
}
