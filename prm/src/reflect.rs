//! Layouts, enums and commands as data.
//!
//! [`LAYOUTS`] and [`COMMANDS`] list the built-in ones.
//!
//! ```
//! use mlx5_prm::reflect;
//!
//! let field = reflect::layout("cmd_hca_cap").unwrap().field("log_max_qp_sz").unwrap();
//! assert_eq!((field.bit_offset(), field.bit_width()), (0x88, 8));
//! ```

use core::fmt;

use crate::{COMMANDS, CommandOpcode, Field, LAYOUTS};

/// The built-in layout of this name.
pub fn layout(name: &str) -> Option<&'static LayoutInfo> {
    LAYOUTS.iter().copied().find(|layout| layout.name == name)
}

/// The built-in command with this opcode; of several forms, the one with the shortest input.
pub fn command(opcode: CommandOpcode) -> Option<&'static CommandInfo> {
    COMMANDS
        .iter()
        .filter(|command| command.opcode == opcode)
        .min_by_key(|command| command.input.bits)
}

/// What an element of a field holds.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Kind {
    /// A plain number, or bytes if wider than 64 bits.
    Uint,
    /// The exponent of a power of two.
    Log2,
    /// A length in bytes.
    Bytes,
    /// A length in strides.
    Strides,
    /// A value of an enum.
    Enum(&'static EnumInfo),
    /// Another layout.
    Layout(&'static LayoutInfo),
    /// A number in two's complement.
    Int,
    /// The exponent of a power of two, less a bias.
    Pow2 {
        /// The exponent that 0 stands for.
        bias: u32,
        /// Whether the field is in two's complement.
        is_signed: bool,
    },
    /// A length divided by a constant.
    Multiple {
        /// The length that 1 stands for.
        step: u64,
    },
    /// A bit for each value of an enum. In an array, the elements go on counting.
    Set(&'static EnumInfo),
}

/// A layout or union.
#[derive(Debug)]
pub struct LayoutInfo {
    pub(crate) name: &'static str,
    pub(crate) bits: usize,
    pub(crate) fields: &'static [Field],
}

impl LayoutInfo {
    /// The name, as in the `.prm` file.
    pub const fn name(&self) -> &'static str {
        self.name
    }

    /// The size in bits, without any flexible tail.
    pub const fn bits(&self) -> usize {
        self.bits
    }

    /// The named fields and aliases.
    pub const fn fields(&self) -> &'static [Field] {
        self.fields
    }

    /// The field of this name.
    pub fn field(&self, name: &str) -> Option<&'static Field> {
        self.fields.iter().find(|field| field.name == name)
    }
}

/// An enum.
#[derive(Debug)]
pub struct EnumInfo {
    pub(crate) name: &'static str,
    pub(crate) width: usize,
    pub(crate) variants: &'static [Variant],
}

impl EnumInfo {
    /// The name, as in the `.prm` file.
    pub const fn name(&self) -> &'static str {
        self.name
    }

    /// Bits in a field of this type.
    pub const fn bit_width(&self) -> usize {
        self.width
    }

    /// The named values.
    pub const fn variants(&self) -> &'static [Variant] {
        self.variants
    }

    /// The variant with this value.
    pub fn variant(&self, value: u64) -> Option<&'static Variant> {
        self.variants.iter().find(|variant| variant.value == value)
    }

    /// Shows a value by its name, or else as a number.
    pub(crate) fn fmt(&self, value: u64, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.variant(value) {
            Some(variant) => f.pad(variant.name),
            None => write!(f, "{value:#x}"),
        }
    }
}

/// A named value of an enum.
#[derive(Debug)]
pub struct Variant {
    pub(crate) name: &'static str,
    pub(crate) doc: &'static str,
    pub(crate) value: u64,
}

impl Variant {
    /// The name of its constant, such as `RDMA_WRITE`.
    pub const fn name(&self) -> &'static str {
        self.name
    }

    /// The doc comment.
    pub const fn doc(&self) -> &'static str {
        self.doc
    }

    /// The value.
    pub const fn value(&self) -> u64 {
        self.value
    }
}

/// A firmware command.
#[derive(Debug)]
pub struct CommandInfo {
    pub(crate) opcode: CommandOpcode,
    pub(crate) input: &'static LayoutInfo,
    pub(crate) output: &'static LayoutInfo,
}

impl CommandInfo {
    /// The opcode.
    pub const fn opcode(&self) -> CommandOpcode {
        self.opcode
    }

    /// The layout of its input.
    pub const fn input(&self) -> &'static LayoutInfo {
        self.input
    }

    /// The layout of its output.
    pub const fn output(&self) -> &'static LayoutInfo {
        self.output
    }
}
