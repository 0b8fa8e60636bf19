//! What generated types have in common.

use core::fmt::{Debug, Display};

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::CommandOpcode;
use crate::reflect::{EnumInfo, LayoutInfo, Variant};

/// A hardware structure: an array of bytes for which every value is valid.
///
/// ```
/// use mlx5_prm::zerocopy::FromBytes;
/// use mlx5_prm::{Layout, WqeRaddrSeg};
///
/// let bytes = [0, 0, 0, 0, 0, 0, 0x10, 0, 0, 0, 0, 7, 0, 0, 0, 0];
/// let segment = WqeRaddrSeg::ref_from_bytes(&bytes).unwrap();
/// assert_eq!((segment.raddr(), segment.rkey()), (0x1000, 7));
/// assert_eq!(WqeRaddrSeg::INFO.name(), "wqe_raddr_seg");
/// ```
pub trait Layout:
    Copy + Debug + Default + Eq + FromBytes + IntoBytes + Immutable + KnownLayout + Unaligned + 'static
{
    /// Its name, size and fields.
    const INFO: &'static LayoutInfo;
}

/// The input of a firmware command. Its `new` and `default` have the opcode set.
///
/// ```
/// use mlx5_prm::{AllocPdIn, AllocPdOut, Command, CommandOpcode};
///
/// fn room_for_answer<C: Command>(_input: &C) -> C::Output {
///     C::Output::default()
/// }
///
/// let input = AllocPdIn::new();
/// let _: AllocPdOut = room_for_answer(&input);
/// assert_eq!(input.opcode(), CommandOpcode::ALLOC_PD);
/// ```
pub trait Command: Layout {
    /// What the firmware answers with.
    type Output: Layout;
    /// The opcode.
    const OPCODE: CommandOpcode;
}

/// A field's values, of which some have names. The others are kept as they are.
///
/// ```
/// use mlx5_prm::{Enum, WqeOpcode};
///
/// assert_eq!(WqeOpcode::from_raw(0x08), WqeOpcode::RDMA_WRITE);
/// assert_eq!(WqeOpcode::RDMA_WRITE.to_string(), "RDMA_WRITE");
/// assert_eq!(WqeOpcode::from_raw(0x7f).to_string(), "0x7f");
/// assert!(WqeOpcode::from_raw(0x7f).variant().is_none());
/// ```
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
