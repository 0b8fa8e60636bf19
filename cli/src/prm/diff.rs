//! `mlx5 prm diff`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use mlx5_codegen::{Change, ChangeKind, Field};
use serde_json::{Value, json};

use crate::output::{Output, printable};
use crate::{Verdict, layouts};

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// A C header, a .prm file, `builtin`, or `-` for standard input
    old: PathBuf,
    /// The same, to compare with it
    new: PathBuf,
    /// Compare only these layouts
    #[arg(value_name = "LAYOUT")]
    names: Vec<String>,
    /// Pass over layouts that only one side has
    #[arg(long)]
    common: bool,
}

pub(super) fn run(args: &Args, out: &mut Output) -> Result<Verdict> {
    ensure!(
        [&args.old, &args.new].iter().any(|path| path.as_path() != "-"),
        "only one side can be standard input"
    );
    let (old, new) = (layouts::load(&args.old)?, layouts::load(&args.new)?);
    let names = args
        .names
        .iter()
        .map(|name| Ok(&*layouts::find(&old, name).or_else(|_| layouts::find(&new, name))?.name));
    let names = names.collect::<Result<Vec<_>>>()?;
    let is_shared = |change: &Change<'_>| change.layouts.iter().all(Option::is_some);
    let mut changes = old.diff(&new);
    changes.retain(|change| {
        (names.is_empty() || names.contains(&change.layout()))
            && (!args.common || is_shared(change))
    });
    changes.sort_by_key(|change| (!is_conflict(change), !is_shared(change)));

    if out.wants_json() {
        out.json(&json!({"changes": changes.iter().map(change_json).collect::<Value>()}))?;
        return Ok(Verdict::fine_if(changes.is_empty()));
    }
    let (shared, lone): (Vec<Change<'_>>, Vec<_>) = changes.iter().copied().partition(is_shared);
    let (conflicts, others) = shared.split_at(shared.partition_point(is_conflict));
    print_groups(conflicts, out)?;
    if !conflicts.is_empty() && conflicts.len() < changes.len() {
        writeln!(out, "\nOther differences:")?;
    }
    print_groups(others, out)?;
    for change in lone {
        writeln!(out, "{}: layout {}", printable(change.layout()), change.kind)?;
    }
    if changes.is_empty() {
        writeln!(out, "no differences")?;
    }
    Ok(Verdict::fine_if(changes.is_empty()))
}

/// Whether both sides have the field and put it differently, so that one of them is likely wrong.
fn is_conflict(change: &Change<'_>) -> bool {
    matches!(change.kind, ChangeKind::Moved | ChangeKind::Resized) && change.field().is_some()
}

fn print_groups(changes: &[Change<'_>], out: &mut Output) -> Result<()> {
    for group in changes.chunk_by(|a, b| a.layout() == b.layout()) {
        writeln!(out, "{}", printable(group[0].layout()))?;
        let rows = group.iter().map(|change| {
            [
                change.kind.to_string(),
                change.field().unwrap_or("(the layout)").to_owned(),
                detail(change),
            ]
        });
        out.table("  ", rows)?;
    }
    Ok(())
}

fn detail(change: &Change<'_>) -> String {
    let place = |field: &Field| format!("{} at {:#x}", field.type_text(), field.offset);
    match (change.kind, change.fields) {
        (ChangeKind::Moved, [Some(old), Some(new)]) => {
            format!("from {:#x} to {:#x}", old.offset, new.offset)
        }
        (ChangeKind::Renamed, [Some(old), Some(new)]) => {
            format!("was {}; {}", old.name, place(new))
        }
        (_, [Some(old), Some(new)]) if old.type_text() == new.type_text() && old.bits() == 0 => {
            format!("from {} to {} bits in each element", old.width, new.width)
        }
        (_, [Some(old), Some(new)]) if old.bits() == new.bits() => {
            format!("from {} to {}", old.type_text(), new.type_text())
        }
        (_, [Some(old), Some(new)]) => format!("from {} to {} bits", old.bits(), new.bits()),
        (_, [Some(field), None] | [None, Some(field)]) => place(field),
        (_, [None, None]) => {
            let [old, new] = change.layouts.map(|layout| layout.map_or(0, |layout| layout.bits));
            format!("from {old:#x} to {new:#x} bits")
        }
    }
}

fn change_json(change: &Change<'_>) -> Value {
    let [old, new] = [0, 1].map(|side| match change.fields {
        [None, None] => change.layouts[side].map(|layout| json!({"bits": layout.bits})),
        fields => fields[side].map(
            |field| json!({"name": field.name, "bit_offset": field.offset, "bits": field.bits()}),
        ),
    });
    json!({"layout": change.layout(), "field": change.field(), "kind": change.kind.to_string(), "old": old, "new": new})
}
