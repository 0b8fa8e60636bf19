//! The walk through a layout and those within it.

use std::collections::HashMap;
use std::ops::Range;
use std::ptr;

use super::{Value, number};
use crate::{Count, Field, Kind, Layout, Role, Schema, Split, TailCount, Unit, limits};

/// The values in `bytes`, with the splits if `joins`. `None` at a limit.
pub(super) fn read<'a>(
    schema: &'a Schema,
    layout: &'a Layout,
    bytes: &'a [u8],
    joins: bool,
) -> Option<Vec<Value<'a>>> {
    let mut reader = Reader { schema, bytes, joins, values: Vec::new(), steps: 0 };
    reader.layout(layout, &Scope { prefix: "", start: 0, is_alias: false, depth: 0 })?;
    Some(reader.values)
}

/// A field's offset, its width and the bits of all its elements.
type Place = (u32, u32, u32);

fn place(field: &Field) -> Place {
    (field.offset, field.width, field.bits())
}

/// Each plain number or log2 of `layout` with the first alias that says how its bits are coded.
fn codings(layout: &Layout) -> HashMap<Place, [&Field; 2]> {
    let aliases = layout.fields.iter().rev().filter(|field| field.role == Role::Alias);
    let coded: HashMap<_, _> =
        aliases.filter(|alias| alias.kind.is_coded()).map(|alias| (place(alias), alias)).collect();
    let owners = layout.fields.iter().filter(|field| {
        field.role == Role::Named && matches!(field.kind, Kind::Uint | Kind::Unit(Unit::Log2))
    });
    owners.filter_map(|owner| Some((place(owner), [owner, *coded.get(&place(owner))?]))).collect()
}

struct Reader<'a> {
    schema: &'a Schema,
    bytes: &'a [u8],
    /// Whether splits are read.
    joins: bool,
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
        let codings = codings(layout);
        for field in layout.named_fields() {
            let kind = match codings.get(&place(field)) {
                Some(&[_, alias]) if ptr::eq(alias, field) => {
                    self.step()?;
                    continue;
                }
                Some(&[owner, alias]) if ptr::eq(owner, field) => &alias.kind,
                _ => &field.kind,
            };
            self.field(layout, field, kind, scope)?;
        }
        let splits = if self.joins { &layout.splits[..] } else { &[] };
        splits.iter().try_for_each(|split| self.split(layout, split, scope))
    }

    /// The bits of the field `name` of `layout`, if it is a number and the bytes hold all of it.
    fn bits_of(&self, layout: &Layout, name: &str, scope: &Scope<'_>) -> Option<Range<usize>> {
        let field = layout.field(name).filter(|field| field.bits() <= 64)?;
        let bits = scope.start + field.offset as usize..scope.start + field.end() as usize;
        (bits.end <= self.bytes.len() * 8).then_some(bits)
    }

    fn split(&mut self, layout: &Layout, split: &'a Split, scope: &Scope<'_>) -> Option<()> {
        self.step()?;
        let parts = split.parts.iter().map(|name| self.bits_of(layout, name, scope));
        let Some(parts) = parts.collect::<Option<Vec<_>>>() else { return Some(()) };
        self.values.push(Value {
            path: format!("{}{}", scope.prefix, split.name),
            bits: parts[0].clone(),
            field: &split.whole,
            is_alias: scope.is_alias,
            kind: &split.kind,
            index: 0,
            joined: Some(number(self.bytes, parts.into_iter().flatten())),
            schema: self.schema,
            bytes: self.bytes,
        });
        Some(())
    }

    fn field(
        &mut self,
        layout: &Layout,
        field: &'a Field,
        kind: &'a Kind,
        scope: &Scope<'_>,
    ) -> Option<()> {
        let (start, width) = (scope.start + field.offset as usize, field.width as usize);
        let available = (self.bytes.len() * 8).saturating_sub(start);
        let path = format!("{}{}", scope.prefix, field.name);
        let count = match field.count {
            _ if width == 0 => return self.step(),
            Count::One => return self.element(field, (kind, 0), path, start..start + width, scope),
            Count::Array(count) => (count as usize).min(available.div_ceil(width)),
            Count::Flexible => {
                let counter = match &field.tail_count {
                    Some(TailCount::Field(name)) => self.bits_of(layout, name, scope),
                    _ => None,
                };
                let stated = counter.map_or(u64::MAX, |bits| number(self.bytes, bits));
                stated.min(available.div_ceil(width) as u64) as usize
            }
        };
        if *kind == Kind::Uint && matches!(width, 1 | 8) {
            let bits = start..start + (count * width).min(available);
            return self.element(field, (kind, 0), path, bits, scope);
        }
        self.step()?;
        (0..count).try_for_each(|index| {
            let start = start + index * width;
            self.element(
                field,
                (kind, index),
                format!("{path}[{index}]"),
                start..start + width,
                scope,
            )
        })
    }

    fn element(
        &mut self,
        field: &'a Field,
        (kind, index): (&'a Kind, usize),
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
            let joined = None;
            self.values.push(Value {
                path,
                bits,
                field,
                is_alias,
                kind,
                index,
                joined,
                schema,
                bytes,
            });
        }
        Some(())
    }

    fn step(&mut self) -> Option<()> {
        self.steps += 1;
        (self.steps <= limits::VALUES).then_some(())
    }
}
