//! The report on one card.

use std::collections::BTreeSet;
use std::io::Write;

use anyhow::Result;
use mlx5::sim::Profile;
use mlx5_codegen::{Schema, Value};
use serde_json::json;

use super::page::{Filter, Page, value_json, value_text};
use super::{card, features};
use crate::Verdict;
use crate::output::{Output, manual_place};

/// What is shown of one page.
struct Section<'a> {
    page: Page<'a>,
    fields: Vec<[Value<'a>; 2]>,
    unnamed: [BTreeSet<usize>; 2],
}

pub(super) fn print(
    card: &Profile,
    schema: &Schema,
    filter: &Filter,
    with_zeros: bool,
    out: &mut Output,
) -> Result<Verdict> {
    let mut sections = Vec::new();
    for page in card.page_types().map(|which| Page::new(card, which, schema)) {
        let (fields, whole) = (page.fields(filter)?, filter.takes_whole(&page));
        if whole || !fields.is_empty() {
            let unnamed = if whole { page.unnamed_bits()? } else { Default::default() };
            sections.push(Section { page, fields, unnamed });
        }
    }
    if out.wants_json() {
        let mut document = card::identity(card);
        document["features"] = features::summary(card)
            .map(|(name, denial)| {
                let field = denial.map(|denial| denial.field);
                json!({"name": name, "supported": field.is_none(), "denied_by": field})
            })
            .collect();
        document["pages"] = sections.iter().map(Section::json).collect();
        out.json(&document)?;
        return Ok(Verdict::fine_if(!sections.is_empty()));
    }

    writeln!(out, "{}", card::title(card))?;
    let with_zeros = with_zeros || !filter.is_empty();
    for section in sections.iter().filter(|section| with_zeros || !section.page.is_blank()) {
        section.print_fields(with_zeros, out)?;
    }
    if sections.is_empty() {
        writeln!(out, "\nNo page or field has such a name.")?;
    }
    // These two come last, where a terminal leaves them in sight.
    print_unnamed(&sections, filter, out)?;
    if filter.is_empty() {
        writeln!(out, "\nDriver features")?;
        let rows = features::summary(card).map(|(name, denial)| match denial {
            None => ["yes".into(), name.into(), String::new()],
            Some(denial) => ["no".into(), name.into(), denial.to_string()],
        });
        out.table("  ", rows)?;
    }
    Ok(Verdict::fine_if(!sections.is_empty()))
}

fn print_unnamed(sections: &[Section<'_>], filter: &Filter, out: &mut Output) -> Result<()> {
    let mut rows = vec![["page", "bits", "byte[bits]", "current", "maximum"].map(String::from)];
    for Section { page, unnamed: [current, maximum], .. } in sections {
        let offsets: Vec<_> = current.union(maximum).copied().collect();
        // Neighbours in one dword make one row.
        for run in offsets.chunk_by(|bit, next| bit + 1 == *next && !next.is_multiple_of(32)) {
            let digits = |set: &BTreeSet<usize>| -> String {
                run.iter().map(|bit| if set.contains(bit) { '1' } else { '0' }).collect()
            };
            let bits = match run {
                [first, .., last] => format!("{first:#x}..={last:#x}"),
                _ => format!("{:#x}", run[0]),
            };
            let place = manual_place(run[0], run.len());
            rows.push([page.name(), bits, place, digits(current), digits(maximum)]);
        }
    }
    if rows.len() > 1 {
        writeln!(out, "\nSet bits that no layout names")?;
        out.table("  ", rows)?;
    } else if filter.is_empty() {
        writeln!(out, "\nEvery set bit has a name.")?;
    }
    Ok(())
}

impl Section<'_> {
    fn print_fields(&self, with_zeros: bool, out: &mut Output) -> Result<()> {
        writeln!(out, "\n{}", self.page.heading())?;
        let shown: Vec<_> = (self.fields.iter())
            .filter(|values| with_zeros || !values.iter().all(Value::is_zero))
            .map(|[current, maximum]| {
                let offset = format!("{:#x}", current.bits.start);
                [offset, current.path.clone(), value_text(current), value_text(maximum)]
            })
            .collect();
        if !shown.is_empty() {
            let heading = ["bit", "field", "current", "maximum"].map(String::from);
            out.table("  ", [heading].into_iter().chain(shown))?;
        }
        Ok(())
    }

    fn json(&self) -> serde_json::Value {
        let fields = self.fields.iter().map(|[current, maximum]| {
            json!({
                "name": current.path,
                "bit_offset": current.bits.start,
                "bit_width": current.bits.len(),
                "current": value_json(current),
                "maximum": value_json(maximum),
            })
        });
        json!({
            "type": self.page.number(),
            "name": self.page.name(),
            "layout": self.page.layout().map(|layout| &layout.name),
            "fields": fields.collect::<serde_json::Value>(),
            "unnamed_bits": {"current": self.unnamed[0], "maximum": self.unnamed[1]},
        })
    }
}
