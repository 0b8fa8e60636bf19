//! Reads bytes through a layout that is known only at run time.

mod reader;

use std::fmt;
use std::ops::Range;

use crate::{Error, Field, Kind, Layout, Schema, Unit, limits};

/// The value of one field that holds no other.
///
/// ```
/// use mlx5_codegen::{Schema, Source};
///
/// let text = "layout queue: 0x20 { 0x00 _: u24; 0x18 log_size: u8 as log2; }";
/// let schema = Schema::parse(&[Source::new("queue.prm", text)])?;
/// let (layout, bytes) = (schema.layout("queue").unwrap(), [0x80, 0, 0, 10]);
///
/// let value = &schema.values(layout, &bytes)?[0];
/// assert_eq!(format!("{} = {value}", value.path), "log_size = 10 (1024)");
/// assert_eq!(schema.unnamed_bits(layout, &bytes)?, [0]);
/// # Ok::<(), mlx5_codegen::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Value<'a> {
    /// The names that lead to it, such as `qpc.primary_address_path.rlid` or `pas[2]`.
    pub path: String,
    /// Its bits, counted from the start of the bytes. For a split, those of its first part.
    pub bits: Range<usize>,
    /// Its declaration.
    pub field: &'a Field,
    /// Whether it is, or lies in, an alias.
    pub is_alias: bool,
    /// The field's kind, or that of an alias which says how the same bits are coded.
    kind: &'a Kind,
    /// Its position, if it is an element of an array.
    index: usize,
    /// For a split, its parts together.
    joined: Option<u64>,
    schema: &'a Schema,
    bytes: &'a [u8],
}

impl Value<'_> {
    /// The value as it is stored, unless it is wider than 64 bits.
    pub fn number(&self) -> Option<u64> {
        let stored = || (self.bits.len() <= 64).then(|| number(self.bytes, self.bits.clone()));
        self.joined.or_else(stored)
    }

    /// Whether no bit is set.
    pub fn is_zero(&self) -> bool {
        let stored = || !self.bits.clone().any(|offset| bit(self.bytes, offset));
        self.joined.map_or_else(stored, |value| value == 0)
    }

    /// Whether it is a split, which only [`Schema::values_and_splits`] gives.
    pub fn is_split(&self) -> bool {
        self.joined.is_some()
    }

    /// What a coded number stands for, such as `8192 bytes`, `-2` or `CMD | PAGE_REQUEST`.
    ///
    /// `None` unless its type is signed, a set, a multiple, or a log2 with more than its width.
    pub fn meaning(&self) -> Option<String> {
        let (value, width) = (self.number()?, self.field.width);
        let signed = || (value << (64 - width)).cast_signed() >> (64 - width);
        match self.kind {
            Kind::Int => Some(signed().to_string()),
            Kind::Multiple { unit, step } => {
                let length = u128::from(value) * u128::from(*step);
                Some(match length {
                    ..0x10_0000 => format!("{length} {}", unit.keyword()),
                    _ => format!("{length:#x} {}", unit.keyword()),
                })
            }
            Kind::Pow2(power) if power.zero_is_none && value == 0 => Some("none".to_owned()),
            Kind::Pow2(power) => {
                let stored = if power.is_signed { signed() } else { value.cast_signed() };
                let mut text = match stored + i64::from(power.bias) {
                    exponent @ 0..64 => (1_u64 << exponent).to_string(),
                    exponent => format!("2^{exponent}"),
                };
                text.extend(power.unit.map(|unit| format!(" {}", unit.keyword())));
                Some(text)
            }
            Kind::Set(_) if value == 0 => Some("none".to_owned()),
            Kind::Set(name) => {
                let first = self.index as u64 * u64::from(width);
                let members =
                    (0..u64::from(width)).filter(|bit| value >> bit & 1 != 0).map(|bit| {
                        let named =
                            self.schema.enumeration(name).and_then(|e| e.variant(first + bit));
                        named.map_or(format!("bit {}", first + bit), |it| {
                            it.name.to_ascii_uppercase()
                        })
                    });
                Some(members.collect::<Vec<_>>().join(" | "))
            }
            _ => None,
        }
    }
}

/// An enum's name, a number with its unit or its meaning, or hexadecimal digits.
impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(value) = self.number() else {
            let byte = |start: usize| number(self.bytes, start..self.bits.end.min(start + 8));
            return self
                .bits
                .clone()
                .step_by(8)
                .try_for_each(|start| write!(f, "{:02x}", byte(start)));
        };
        if let Kind::Enum(name) = &self.field.kind
            && let Some(variant) = self.schema.enumeration(name).and_then(|e| e.variant(value))
        {
            return write!(f, "{} ({value:#x})", variant.name.to_ascii_uppercase());
        }
        match (self.meaning(), self.kind) {
            (Some(meaning), Kind::Pow2(_)) => return write!(f, "{value} ({meaning})"),
            (Some(meaning), _) if value < 10 => return write!(f, "{value} ({meaning})"),
            (Some(meaning), _) => return write!(f, "{value:#x} ({meaning})"),
            (None, _) => {}
        }
        match &self.field.kind {
            Kind::Unit(Unit::Log2) if (1..64).contains(&value) => {
                write!(f, "{value} ({})", 1_u64 << value)
            }
            Kind::Unit(unit @ (Unit::Bytes | Unit::Strides)) => {
                write!(f, "{value} {}", unit.keyword())
            }
            _ if value < 10 => write!(f, "{value}"),
            _ => write!(f, "{value:#x}"),
        }
    }
}

fn bit(bytes: &[u8], offset: usize) -> bool {
    bytes[offset / 8] << (offset % 8) & 0x80 != 0
}

fn number(bytes: &[u8], bits: impl Iterator<Item = usize>) -> u64 {
    bits.fold(0, |value, offset| value << 1 | u64::from(bit(bytes, offset)))
}

impl Schema {
    /// Every named field of `layout` that lies wholly within `bytes`, with nested layouts opened.
    ///
    /// A flexible tail runs to its `count` or the end of the bytes, and an array of bytes is one
    /// value. Each arm of a union is read. An alias that only says how one field is coded gives
    /// that field its [meaning](Value::meaning), and is no value itself.
    ///
    /// # Errors
    ///
    /// If the layout has more than [`limits::VALUES`] values, or is nested deeper than
    /// [`limits::NESTING`].
    pub fn values<'a>(
        &'a self,
        layout: &'a Layout,
        bytes: &'a [u8],
    ) -> Result<Vec<Value<'a>>, Error> {
        self.read(layout, bytes, false)
    }

    /// As [`Schema::values`], with the splits of each layout after its fields.
    ///
    /// # Errors
    ///
    /// As for [`Schema::values`].
    pub fn values_and_splits<'a>(
        &'a self,
        layout: &'a Layout,
        bytes: &'a [u8],
    ) -> Result<Vec<Value<'a>>, Error> {
        self.read(layout, bytes, true)
    }

    fn read<'a>(
        &'a self,
        layout: &'a Layout,
        bytes: &'a [u8],
        joins: bool,
    ) -> Result<Vec<Value<'a>>, Error> {
        reader::read(self, layout, bytes, joins).ok_or_else(|| {
            let (values, levels) = (limits::VALUES, limits::NESTING);
            let limit = format!("past the limit of {values} values or {levels} levels");
            Error::in_file(&layout.name, limit)
        })
    }

    /// The offsets of the bits that are set in `bytes` but belong to no named field of `layout`.
    ///
    /// # Errors
    ///
    /// As for [`Schema::values`].
    pub fn unnamed_bits(&self, layout: &Layout, bytes: &[u8]) -> Result<Vec<usize>, Error> {
        let mut named = vec![false; bytes.len() * 8];
        for value in self.values(layout, bytes)? {
            named[value.bits].fill(true);
        }
        Ok((0..named.len()).filter(|&offset| !named[offset] && bit(bytes, offset)).collect())
    }
}
