//! Turns a syntax tree into a [`Schema`], or into the list of its mistakes.

pub(crate) mod bits;
mod meaning;
mod names;
pub(crate) mod nesting;

use std::collections::{HashMap, HashSet};

use crate::syntax::{CommandDecl, FieldDecl, Item, LayoutDecl, SplitDecl, Type, signed_width};
use crate::{
    Command, Count, Diagnostic, Enum, Error, Field, Kind, Layout, Location, Role, Schema, Split,
    limits,
};

/// The enum whose variants give commands their opcodes.
const OPCODES: &str = "command_opcode";

pub(crate) fn check(base: &Schema, items: &[Item]) -> Result<Schema, Error> {
    let mut checker =
        Checker { types: HashMap::new(), enums: HashMap::new(), mistakes: Vec::new() };
    checker.declare(base, items);
    names::check_items(items, &mut checker.mistakes);

    let mut schema = Schema::default();
    for item in items {
        match item {
            Item::Enum(item) => {
                checker.enumeration(item);
                schema.add_enum(item.clone());
            }
            Item::Layout(decl) => schema.add_layout(checker.layout(decl)),
            Item::Command(_) => {}
        }
    }
    let mut inputs = HashSet::new();
    for item in items {
        let Item::Command(decl) = item else { continue };
        if !inputs.insert(&decl.input) {
            let message = format!("`{}` is already the input of another command", decl.input);
            checker.mistakes.push(Diagnostic::new(&decl.location, message));
        }
        match command(base, &schema, decl) {
            Ok(command) => schema.add_command(command),
            Err(message) => checker.mistakes.push(Diagnostic::new(&decl.location, message)),
        }
    }
    checker.mistakes.extend(nesting::check(&schema));
    attribute(items, &mut checker.mistakes);
    Error::unless_empty(checker.mistakes).map(|()| schema)
}

/// Tells each mistake which declaration it lies in.
fn attribute(items: &[Item], mistakes: &mut [Diagnostic]) {
    if mistakes.is_empty() {
        return;
    }
    let mut declarations = HashMap::new();
    for item in items {
        let (name, location, members): (_, _, Vec<_>) = match item {
            Item::Enum(item) => (
                &item.name,
                &item.location,
                item.variants.iter().map(|variant| (&variant.name, &variant.location)).collect(),
            ),
            Item::Layout(decl) => {
                let fields = decl.fields.iter().map(|field| (&field.name, &field.location));
                let splits = decl.splits.iter().map(|split| (&split.name, &split.location));
                (&decl.name, &decl.location, fields.chain(splits).collect())
            }
            Item::Command(decl) => (&decl.name, &decl.location, Vec::new()),
        };
        declarations.insert((location.file(), location.span.start), (name, None));
        for (member, location) in members {
            declarations.insert((location.file(), location.span.start), (name, Some(member)));
        }
    }
    for mistake in mistakes.iter_mut().filter(|mistake| !mistake.is_limit) {
        let found = mistake.location().and_then(|at| declarations.get(&(at.file(), at.span.start)));
        mistake.subject = found.map(|&(item, member)| Box::new((item.clone(), member.cloned())));
    }
}

struct Checker<'a> {
    /// Every named type in scope, with its width. Sizes are declared, so none depends on another.
    types: HashMap<&'a str, (u32, Kind)>,
    enums: meaning::Greatest<'a>,
    mistakes: Vec<Diagnostic>,
}

impl<'a> Checker<'a> {
    fn declare(&mut self, base: &'a Schema, items: &'a [Item]) {
        let as_enum = |item: &'a Enum| (&*item.name, (item.width, Kind::Enum(item.name.clone())));
        let as_layout = |name: &'a str, bits| (name, (bits, Kind::Layout(name.to_owned())));
        self.types.extend(base.enums().iter().map(as_enum));
        self.types.extend(base.layouts().iter().map(|layout| as_layout(&layout.name, layout.bits)));
        self.types.extend(items.iter().filter_map(|item| match item {
            Item::Enum(item) => Some(as_enum(item)),
            Item::Layout(decl) => Some(as_layout(&decl.name, decl.bits)),
            Item::Command(_) => None,
        }));
        self.enums.extend(base.enums().iter().map(meaning::greatest));
        for item in items {
            match item {
                Item::Enum(item) => self.enums.extend([meaning::greatest(item)]),
                Item::Layout(decl) => drop(self.enums.remove(&*decl.name)),
                Item::Command(_) => {}
            }
        }
    }

    fn report(&mut self, location: &Location, message: String) {
        self.mistakes.push(Diagnostic::new(location, message));
    }

    fn enumeration(&mut self, item: &Enum) {
        let Enum { name, width, .. } = item;
        if *width > 64 {
            self.report(&item.location, format!("enum `{name}` has {width} bits; the most is 64"));
        }
        names::check_variants(item, &mut self.mistakes);
        let mut seen = HashMap::new();
        for variant in &item.variants {
            let (path, value) = (format!("`{name}.{}`", variant.name), variant.value);
            let needed = u64::BITS - value.leading_zeros();
            if needed > *width {
                let message = format!(
                    "{path} is too large: {value:#x} takes {needed} bits, but the enum has {width}"
                );
                self.report(&variant.location, message);
            }
            if let Some(first) = seen.insert(value, &variant.name) {
                self.report(
                    &variant.location,
                    format!("{path} repeats the value {value:#x} of `{first}`"),
                );
            }
        }
    }

    fn layout(&mut self, decl: &LayoutDecl) -> Layout {
        let mut layout = Layout {
            name: decl.name.clone(),
            doc: decl.doc.clone(),
            bits: decl.bits,
            is_union: decl.is_union,
            fields: decl.fields.iter().filter_map(|field| self.field(decl, field)).collect(),
            splits: Vec::new(),
            location: decl.location.clone(),
        };
        // A field of unknown width would only add a false gap to the real mistake.
        if layout.fields.len() == decl.fields.len() {
            bits::check(&layout, &mut self.mistakes);
            layout.splits =
                decl.splits.iter().filter_map(|split| self.split(&layout, split)).collect();
            self.meanings(&layout);
        }
        names::check_members(&layout, &mut self.mistakes);
        layout
    }

    fn meanings(&mut self, layout: &Layout) {
        let by_name = layout.named_fields().map(|field| (&*field.name, field)).collect();
        for field in layout.fields.iter().chain(layout.splits.iter().map(|split| &split.whole)) {
            let checked = meaning::check_kind(field, &self.enums)
                .and_then(|()| meaning::check_tail(layout, &by_name, field));
            if let Err(problem) = checked {
                self.report(&field.location, format!("`{}.{}` {problem}", layout.name, field.name));
            }
        }
    }

    fn resolve(&mut self, path: &str, element: &Type, location: &Location) -> Option<(u32, Kind)> {
        match element {
            Type::Number(width, kind) if (1..=limits::LAYOUT_BITS).contains(width) => {
                Some((*width, kind.clone()))
            }
            Type::Number(..) => {
                self.report(location, format!("`{path}` has a width that no number can have"));
                None
            }
            Type::Named(name) => {
                let signed = signed_width(name).filter(|width| (1..=64).contains(width));
                let declared = self.types.get(name.as_str()).cloned();
                let found = declared.or(signed.map(|width| (width, Kind::Int)));
                if found.is_none() {
                    self.report(location, format!("`{path}` has the unknown type `{name}`"));
                }
                found
            }
        }
    }

    fn field(&mut self, layout: &LayoutDecl, decl: &FieldDecl) -> Option<Field> {
        let path = format!("{}.{}", layout.name, decl.name);
        let (width, kind) = self.resolve(&path, &decl.element, &decl.location)?;
        if let Count::Array(count) = decl.count {
            if count == 0 {
                self.report(
                    &decl.location,
                    format!("`{path}` has no elements; write a flexible tail as `[type]`"),
                );
                return None;
            }
            if width.checked_mul(count).is_none_or(|bits| bits > limits::LAYOUT_BITS) {
                let limit = limits::LAYOUT_BITS >> 20;
                self.mistakes.push(Diagnostic::limit(
                    &decl.location,
                    format!("`{path}` is past the limit of {limit} Mbit for a layout"),
                ));
                return None;
            }
        }
        Some(Field {
            name: decl.name.clone(),
            doc: decl.doc.clone(),
            offset: decl.offset,
            width,
            count: decl.count,
            kind,
            tail_count: decl.tail_count.clone(),
            role: decl.role,
            location: decl.location.clone(),
        })
    }

    fn split(&mut self, layout: &Layout, decl: &SplitDecl) -> Option<Split> {
        let path = format!("{}.{}", layout.name, decl.name);
        let (width, kind) = self.resolve(&path, &decl.value, &decl.location)?;
        let whole = Field {
            name: decl.name.clone(),
            doc: decl.doc.clone(),
            offset: 0,
            width,
            count: Count::One,
            kind: kind.clone(),
            tail_count: None,
            role: Role::Alias,
            location: decl.location.clone(),
        };
        let split = Split {
            whole,
            name: decl.name.clone(),
            doc: decl.doc.clone(),
            width,
            kind,
            parts: decl.parts.clone(),
            location: decl.location.clone(),
        };
        if let Err(problem) = bits::check_split(layout, &split) {
            self.report(&decl.location, format!("`{path}` {problem}"));
        }
        Some(split)
    }
}

fn command(base: &Schema, schema: &Schema, decl: &CommandDecl) -> Result<Command, String> {
    let CommandDecl { name, input, output, .. } = decl;
    let named = || {
        let opcodes = schema.enumeration(OPCODES).or(base.enumeration(OPCODES))?;
        Some(opcodes.variants.iter().find(|variant| variant.name == *name)?.value)
    };
    let opcode = decl.opcode.or_else(named).ok_or_else(|| {
        format!(
            "`{name}` is not in `{OPCODES}`; give its opcode, as in `command {name} = 0x123: ...`"
        )
    })?;
    let opcode = u16::try_from(opcode)
        .map_err(|_| format!("the opcode {opcode:#x} of `{name}` is wider than 16 bits"))?;

    // The input must be ours, because its `new` is what sets the opcode.
    let sides = [
        (input, schema.layout(input), "opcode", 16),
        (output, schema.layout(output).or(base.layout(output)), "status", 8),
    ];
    for (side, layout, first, width) in sides {
        let layout =
            layout.ok_or_else(|| format!("command `{name}` has the unknown layout `{side}`"))?;
        if !layout.starts_with(first, width) {
            return Err(format!(
                "command `{name}` needs `{side}` to start with a field `{first}` of {width} bits"
            ));
        }
    }
    Ok(Command {
        name: name.clone(),
        opcode,
        input: input.clone(),
        output: output.clone(),
        location: decl.location.clone(),
    })
}
