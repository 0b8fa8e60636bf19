//! `mlx5 prm show`.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use mlx5_codegen::{Count, Enum, Field, Layout, Role, TailCount};
use serde_json::{Value, json};

use crate::output::{Output, manual_place};
use crate::{Verdict, layouts};

#[derive(Debug, clap::Args)]
#[command(override_usage = "mlx5 prm show [OPTIONS] [SOURCE] [NAME]...")]
pub(super) struct Args {
    /// A .prm file, a C header, `-` or `builtin` (the default); then the layouts or enums to show (by default, all layouts)
    #[arg(value_name = "SOURCE, NAME")]
    words: Vec<String>,
    /// Draw each layout dword by bit, as hardware manuals do
    #[arg(long, short)]
    picture: bool,
}

impl Args {
    fn source_and_names(&self) -> (&Path, &[String]) {
        let is_source = |word: &str| {
            word == layouts::BUILTIN || word.contains(['.', '/', '-']) || Path::new(word).is_file()
        };
        match self.words.split_first() {
            Some((first, names)) if is_source(first) => (Path::new(first), names),
            _ => (Path::new(layouts::BUILTIN), &self.words),
        }
    }
}

pub(super) fn run(args: &Args, out: &mut Output) -> Result<Verdict> {
    let (source, names) = args.source_and_names();
    let schema = layouts::load(source)?;
    let (mut chosen, mut enums) = (Vec::new(), Vec::new());
    for name in names {
        match schema.enumeration(name) {
            Some(item) => enums.push(item),
            None => chosen.push(layouts::find(&schema, name)?),
        }
    }
    if names.is_empty() {
        chosen.extend(schema.layouts());
    }

    if out.wants_json() {
        let layouts: Vec<_> = chosen.into_iter().map(layout_json).collect();
        let enums: Vec<_> = enums.into_iter().map(enum_json).collect();
        out.json(&json!({"layouts": layouts, "enums": enums}))?;
        return Ok(Verdict::Fine);
    }
    let mut separator = "";
    for layout in chosen {
        let keyword = if layout.is_union { "union" } else { "layout" };
        writeln!(
            out,
            "{separator}{keyword} {}: {:#x} bits, {} bytes",
            layout.name,
            layout.bits,
            layout.bits.div_ceil(8)
        )?;
        layout.doc.lines().try_for_each(|line| writeln!(out, "  {line}"))?;
        if args.picture && !layout.is_union {
            super::picture::draw(layout, out)?;
        } else {
            print_fields(layout, out)?;
        }
        separator = "\n";
    }
    for item in enums {
        writeln!(out, "{separator}enum {}: u{}", item.name, item.width)?;
        let rows = item.variants.iter().map(|variant| {
            [format!("{:#x}", variant.value), variant.name.clone(), variant.doc.replace('\n', " ")]
        });
        out.table("  ", rows)?;
        separator = "\n";
    }
    Ok(Verdict::Fine)
}

fn print_fields(layout: &Layout, out: &mut Output) -> std::io::Result<()> {
    let heading = ["bit", "byte[bits]", "field", "type", ""].map(str::to_owned);
    let fields = layout.named_fields().map(|field| {
        let name =
            format!("{}{}", field.name, if field.role == Role::Alias { " (alias)" } else { "" });
        [
            format!("{:#x}", field.offset),
            manual_place(field.offset as usize, field.bits() as usize),
            name,
            field.type_text()
                + &counter(field).map_or(String::new(), |name| format!(" count {name}")),
            field.doc.replace('\n', " "),
        ]
    });
    let splits = layout.splits.iter().map(|split| {
        [
            String::new(),
            String::new(),
            format!("{} (split)", split.name),
            split.type_text(),
            split.parts.join(", "),
        ]
    });
    out.table("  ", [heading].into_iter().chain(fields).chain(splits))
}

/// The field that counts the elements of a flexible tail.
fn counter(tail: &Field) -> Option<&str> {
    match &tail.tail_count {
        Some(TailCount::Field(name)) => Some(name),
        _ => None,
    }
}

fn layout_json(layout: &Layout) -> Value {
    let fields = layout.named_fields().map(|field| {
        let count = match field.count {
            Count::One => 1,
            Count::Array(count) => count,
            Count::Flexible => 0,
        };
        let mut described = json!({
            "name": field.name,
            "bit_offset": field.offset,
            "bit_width": field.width,
            "count": count,
            "type": field.type_text(),
            "alias": field.role == Role::Alias,
        });
        if let Some(name) = counter(field) {
            described["counted_by"] = name.into();
        }
        described
    });
    let splits = layout
        .splits
        .iter()
        .map(|split| json!({"name": split.name, "type": split.type_text(), "parts": split.parts}));
    json!({
        "name": layout.name,
        "bits": layout.bits,
        "fields": fields.collect::<Value>(),
        "splits": splits.collect::<Value>(),
    })
}

fn enum_json(item: &Enum) -> Value {
    let variants =
        item.variants.iter().map(|variant| json!({"name": variant.name, "value": variant.value}));
    json!({"name": item.name, "bits": item.width, "variants": variants.collect::<Value>()})
}
