//! Reads bytes through a layout that is known only at run time.

use std::fmt;
use std::ops::Range;

use crate::{Count, Error, Field, Kind, Layout, Role, Schema, Unit, limits};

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
    /// Its bits, counted from the start of the bytes.
    pub bits: Range<usize>,
    /// Its declaration.
    pub field: &'a Field,
    /// Whether it is, or lies in, an alias.
    pub is_alias: bool,
    schema: &'a Schema,
    bytes: &'a [u8],
}

impl Value<'_> {
    /// The value, unless it is wider than 64 bits.
    pub fn number(&self) -> Option<u64> {
        (self.bits.len() <= 64).then(|| number(self.bytes, self.bits.clone()))
    }

    /// Whether no bit is set.
    pub fn is_zero(&self) -> bool {
        !self.bits.clone().any(|offset| bit(self.bytes, offset))
    }
}

/// An enum's name, a number with its unit, or hexadecimal digits.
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

fn number(bytes: &[u8], bits: Range<usize>) -> u64 {
    bits.fold(0, |value, offset| value << 1 | u64::from(bit(bytes, offset)))
}

impl Schema {
    /// Every named field of `layout` that lies wholly within `bytes`, with nested layouts opened.
    ///
    /// A flexible tail runs to the end of the bytes, and an array of bytes is one value. Each arm of
    /// a union is read. Fails past [`limits::VALUES`].
    pub fn values<'a>(
        &'a self,
        layout: &'a Layout,
        bytes: &'a [u8],
    ) -> Result<Vec<Value<'a>>, Error> {
        let mut reader = Reader { schema: self, bytes, values: Vec::new(), steps: 0 };
        match reader.layout(layout, &Scope { prefix: "", start: 0, is_alias: false, depth: 0 }) {
            Some(()) => Ok(reader.values),
            None => Err(Error::in_file(
                &layout.name,
                format_args!(
                    "past the limit of {} values or {} levels",
                    limits::VALUES,
                    limits::NESTING
                ),
            )),
        }
    }

    /// The offsets of the bits that are set in `bytes` but belong to no named field of `layout`.
    pub fn unnamed_bits(&self, layout: &Layout, bytes: &[u8]) -> Result<Vec<usize>, Error> {
        let mut named = vec![false; bytes.len() * 8];
        for value in self.values(layout, bytes)? {
            named[value.bits].fill(true);
        }
        Ok((0..named.len()).filter(|&offset| !named[offset] && bit(bytes, offset)).collect())
    }
}

struct Reader<'a> {
    schema: &'a Schema,
    bytes: &'a [u8],
    values: Vec<Value<'a>>,
    /// Nested unions multiply, so the work is bounded apart from the size.
    steps: usize,
}

struct Scope<'a> {
    prefix: &'a str,
    start: usize,
    is_alias: bool,
    depth: usize,
}

impl<'a> Reader<'a> {
    /// `None` at a limit.
    fn layout(&mut self, layout: &'a Layout, scope: &Scope<'_>) -> Option<()> {
        if scope.depth >= limits::NESTING {
            return None;
        }
        layout.named_fields().try_for_each(|field| self.field(field, scope))
    }

    fn field(&mut self, field: &'a Field, scope: &Scope<'_>) -> Option<()> {
        let (start, width) = (scope.start + field.offset as usize, field.width as usize);
        let available = (self.bytes.len() * 8).saturating_sub(start);
        let path = format!("{}{}", scope.prefix, field.name);
        let count = match field.count {
            _ if width == 0 => return self.step(),
            Count::One => return self.element(field, path, start..start + width, scope),
            Count::Array(count) => (count as usize).min(available.div_ceil(width)),
            Count::Flexible => available.div_ceil(width),
        };
        if field.kind == Kind::Uint && matches!(width, 1 | 8) {
            return self.element(field, path, start..start + (count * width).min(available), scope);
        }
        self.step()?;
        (0..count).try_for_each(|index| {
            let start = start + index * width;
            self.element(field, format!("{path}[{index}]"), start..start + width, scope)
        })
    }

    fn element(
        &mut self,
        field: &'a Field,
        path: String,
        bits: Range<usize>,
        scope: &Scope<'_>,
    ) -> Option<()> {
        self.step()?;
        let (schema, bytes) = (self.schema, self.bytes);
        let is_alias = scope.is_alias || field.role == Role::Alias;
        if let Kind::Layout(name) = &field.kind
            && let Some(inner) = schema.layout(name)
        {
            let prefix = &(path + ".");
            return self.layout(
                inner,
                &Scope { prefix, start: bits.start, is_alias, depth: scope.depth + 1 },
            );
        }
        if !bits.is_empty() && bits.end <= bytes.len() * 8 {
            self.values.push(Value { path, bits, field, is_alias, schema, bytes });
        }
        Some(())
    }

    fn step(&mut self) -> Option<()> {
        self.steps += 1;
        (self.steps <= limits::VALUES).then_some(())
    }
}
