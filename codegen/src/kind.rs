//! What the bits of a field mean.

/// What an element of a field holds.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// A plain number, or bytes if wider than 64 bits.
    Uint,
    /// A number with a unit.
    Unit(Unit),
    /// A value of the named enum.
    Enum(String),
    /// The named layout.
    Layout(String),
    /// A number in two's complement.
    Int,
    /// The exponent of a power of two, with a bias, a sign or a unit.
    Pow2(Pow2),
    /// A length divided by a constant.
    #[non_exhaustive]
    Multiple {
        /// What the length counts.
        unit: Unit,
        /// The length that a field of 1 stands for.
        step: u64,
    },
    /// A bit for each value of the named enum, counted from the least significant. In an array,
    /// each element goes on counting where the one before it ended.
    Set(String),
}

impl Kind {
    /// The type of `width` such bits, as a `.prm` file spells it.
    pub(crate) fn text(&self, width: u32) -> String {
        match self {
            Self::Uint => format!("u{width}"),
            Self::Int => format!("i{width}"),
            Self::Unit(unit) => format!("u{width} as {}", unit.keyword()),
            Self::Enum(name) | Self::Layout(name) => name.clone(),
            Self::Multiple { unit, step } => format!("u{width} as {} / {step}", unit.keyword()),
            Self::Set(name) => format!("u{width} as set({name})"),
            Self::Pow2(power) => {
                let mut text =
                    format!("{}{width} as log2", if power.is_signed { 'i' } else { 'u' });
                text.extend(power.unit.map(|unit| format!("({})", unit.keyword())));
                text.extend((power.bias > 0).then(|| format!(" - {}", power.bias)));
                text + if power.zero_is_none { " or none" } else { "" }
            }
        }
    }

    /// Whether the number that is meant differs from the one that is stored.
    pub(crate) fn is_coded(&self) -> bool {
        matches!(self, Self::Int | Self::Pow2(_) | Self::Multiple { .. } | Self::Set(_))
    }
}

/// How a field stands for a power of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Pow2 {
    /// What the power counts, if the declaration says.
    pub unit: Option<Unit>,
    /// The exponent that a field of 0 stands for.
    pub bias: u32,
    /// Whether the field is in two's complement.
    pub is_signed: bool,
    /// Whether a field of 0 stands for no value at all.
    pub zero_is_none: bool,
}

impl Pow2 {
    /// The least and the greatest exponent that a checked field of `width` bits can stand for.
    pub(crate) fn exponents(&self, width: u32) -> (u32, u32) {
        let least = self.bias - if self.is_signed { 1 << (width - 1) } else { 0 };
        (least + u32::from(self.zero_is_none), least + (1 << width) - 1)
    }
}

/// What a number counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Unit {
    /// The exponent of a power of two.
    Log2,
    /// Bytes.
    Bytes,
    /// Strides of a striding receive queue.
    Strides,
    /// Nanoseconds. Only a [`Pow2`] has this unit.
    Nanoseconds,
}

impl Unit {
    /// The word that names it in a `.prm` file.
    pub fn keyword(self) -> &'static str {
        match self {
            Self::Log2 => "log2",
            Self::Bytes => "bytes",
            Self::Strides => "strides",
            Self::Nanoseconds => "ns",
        }
    }
}
