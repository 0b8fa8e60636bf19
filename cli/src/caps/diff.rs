//! The differences between two cards.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

use anyhow::Result;
use mlx5::sim::Profile;
use mlx5_codegen::Schema;
use serde_json::{Value, json};

use super::card;
use super::page::{Filter, Page, SETS, value_json, value_text};
use crate::Verdict;
use crate::output::Output;

/// A field, or an unnamed bit, that differs in at least one set of values.
struct Change {
    offset: usize,
    field: Option<String>,
    /// For each set, the old and the new value: as text, and as JSON.
    values: [[(String, Value); 2]; 2],
}

impl Change {
    fn differs_in(&self, set: usize) -> bool {
        self.values[set][0] != self.values[set][1]
    }

    fn row(&self) -> [String; 4] {
        let [current, maximum] = [0, 1].map(|set| match &self.values[set] {
            [(old, _), (new, _)] if self.differs_in(set) => format!("{old} -> {new}"),
            [(same, _), _] => same.clone(),
        });
        let field = self.field.as_deref().unwrap_or("(unnamed)");
        [format!("{:#x}", self.offset), field.into(), current, maximum]
    }

    fn json(&self, page: &Page<'_>) -> impl Iterator<Item = Value> {
        (0..2).filter(|&set| self.differs_in(set)).map(|set| {
            let [(_, old), (_, new)] = &self.values[set];
            json!({
                "page": page.name(),
                "field": self.field,
                "bit_offset": self.offset,
                "set": SETS[set],
                "old": old,
                "new": new,
            })
        })
    }
}

fn changes(old: &Page<'_>, new: &Page<'_>, filter: &Filter) -> Result<Vec<Change>> {
    let mut changes = Vec::new();
    for (old, new) in old.fields(filter)?.into_iter().zip(new.fields(filter)?) {
        let values = [0, 1]
            .map(|set| [&old[set], &new[set]].map(|value| (value_text(value), value_json(value))));
        changes.push(Change {
            offset: old[0].bits.start,
            field: Some(old[0].path.clone()),
            values,
        });
    }
    if filter.takes_whole(old) {
        let sides = [old.unnamed_bits()?, new.unnamed_bits()?];
        let offsets: BTreeSet<_> = sides.iter().flatten().flatten().collect();
        for &offset in offsets {
            let values = [0, 1].map(|set| {
                let bits = sides.each_ref().map(|side| u8::from(side[set].contains(&offset)));
                bits.map(|bit| (bit.to_string(), json!(bit)))
            });
            changes.push(Change { offset, field: None, values });
        }
    }
    changes.retain(|change| change.differs_in(0) || change.differs_in(1));
    changes.sort_by_key(|change| change.offset);
    Ok(changes)
}

pub(super) fn print(
    old: &Profile,
    new: &Profile,
    schema: &Schema,
    filter: &Filter,
    out: &mut Output,
) -> Result<Verdict> {
    let types = old.page_types().chain(new.page_types());
    let (mut pages, mut is_matched) = (Vec::new(), false);
    for which in types.map(|which| (which.raw(), which)).collect::<BTreeMap<_, _>>().into_values() {
        let [old, new] = [old, new].map(|card| Page::new(card, which, schema));
        is_matched |= filter.takes_whole(&old) || !old.fields(filter)?.is_empty();
        let changes = changes(&old, &new, filter)?;
        if !changes.is_empty() {
            pages.push((new, changes));
        }
    }
    anyhow::ensure!(is_matched, "no page or field has such a name");

    if out.wants_json() {
        let changes = pages
            .iter()
            .flat_map(|(page, changes)| changes.iter().flat_map(move |change| change.json(page)));
        out.json(&json!({
            "old": card::identity(old),
            "new": card::identity(new),
            "changes": changes.collect::<Value>(),
        }))?;
        return Ok(Verdict::fine_if(pages.is_empty()));
    }
    writeln!(out, "from {}\nto   {}", card::title(old), card::title(new))?;
    for (page, changes) in &pages {
        writeln!(out, "\n{}", page.heading())?;
        let heading = ["bit", "field", SETS[0], SETS[1]].map(String::from);
        out.table("  ", [heading].into_iter().chain(changes.iter().map(Change::row)))?;
    }
    if pages.is_empty() {
        writeln!(out, "\nNo capability differs.")?;
    }
    Ok(Verdict::fine_if(pages.is_empty()))
}
