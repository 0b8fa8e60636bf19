//! Finds the mistakes that a C compiler lets through.

use std::collections::HashMap;

use super::Finding;
use crate::check::bits::{DWORD, bits, misplacement};
use crate::{Diagnostic, Error, Field, Header, Kind, Layout, Schema, Source};

impl Header {
    /// Misnamed `reserved_at_` fields, odd sizes, misplaced fields and whatever could not be read,
    /// in order of line. Included files are not judged.
    pub fn lint(&self) -> Vec<Finding> {
        let layouts = self.schema().layouts();
        // A type declared in place may count its `reserved_at_` names from the start of its parent.
        let mut origins = HashMap::new();
        for layout in layouts.iter().rev() {
            let origin = origins.get(&layout.name).copied().unwrap_or(0);
            for field in &layout.fields {
                if let Kind::Layout(inner) = &field.kind
                    && self.inline.contains(inner)
                {
                    origins.insert(inner, origin + field.offset);
                }
            }
        }

        let mut findings = self.unread().to_vec();
        for layout in layouts.iter().filter(|layout| layout.location.file() == self.name) {
            let slip =
                slips(layout, origins.get(&layout.name).copied().unwrap_or(0), &mut findings);
            let follows = |location: &crate::Location| {
                slip.as_ref()
                    .filter(|lines| lines.contains(&location.line()))
                    .map(|lines| lines.start)
            };
            if !layout.bits.is_multiple_of(DWORD) {
                let problem =
                    format!("is {:#x} bits long, which is no multiple of 32", layout.bits);
                let follows =
                    slip.as_ref().filter(|lines| lines.end == usize::MAX).map(|lines| lines.start);
                findings.push(Finding {
                    follows,
                    ..Finding::new(&layout.name, None, &layout.location, problem)
                });
            }
            for field in layout.named_fields() {
                if let Some(problem) = misplacement(field) {
                    let finding =
                        Finding::new(&layout.name, Some(&field.name), &field.location, problem);
                    findings.push(Finding { follows: follows(&field.location), ..finding });
                }
            }
        }
        findings.sort_by_key(|finding| {
            (finding.follows.unwrap_or(finding.location.line()), finding.follows.is_some())
        });
        findings
    }
}

/// A `reserved_at_` field, and how many bits after the place in its name it lies.
struct Anchor<'a> {
    field: &'a Field,
    drift: i64,
}

fn anchors(layout: &Layout, origin: u32) -> Vec<Anchor<'_>> {
    let anchor = |field| {
        let Field { name, offset, .. } = field as &Field;
        let claimed = u32::from_str_radix(name.strip_prefix("reserved_at_")?, 16).ok()?;
        let drift =
            if claimed == origin + offset { 0 } else { i64::from(*offset) - i64::from(claimed) };
        Some(Anchor { field, drift })
    };
    layout.fields.iter().filter_map(anchor).collect()
}

/// Reports misnamed anchors. Returns the lines that the first lasting slip affects.
fn slips(
    layout: &Layout,
    origin: u32,
    findings: &mut Vec<Finding>,
) -> Option<std::ops::Range<usize>> {
    let anchors = anchors(layout, origin);
    let (mut first_slip, mut position) = (None, 0_usize);
    for run in anchors.chunk_by(|a, b| a.drift == b.drift) {
        let (before, after) = (
            position.checked_sub(1).map(|index| &anchors[index]),
            anchors.get(position + run.len()),
        );
        position += run.len();
        let (first, line) = (&run[0], run[0].field.location.line());
        if first.drift == 0 {
            continue;
        }
        let place = |anchor: &Anchor<'_>| {
            let side = if anchor.drift < 0 { "before" } else { "after" };
            format!(
                "is at {:#x}, {} {side} its name says",
                anchor.field.offset,
                bits(anchor.drift.unsigned_abs() as u32)
            )
        };
        let finding = |anchor: &Anchor<'_>, problem| {
            Finding::new(&layout.name, Some(&anchor.field.name), &anchor.field.location, problem)
        };

        // One wrong name among right ones is stale, as is a last one in a layout of a proper size.
        let previous_drift = before.map_or(0, |anchor| anchor.drift);
        let recovers = after
            .map_or(layout.bits.is_multiple_of(DWORD), |anchor| anchor.drift == previous_drift);
        if run.len() == 1 && recovers {
            let verdict = if after.is_some() {
                "later offsets agree, so the name may just be stale"
            } else {
                "the name is stale or an earlier width is wrong"
            };
            findings.push(finding(first, format!("{}; {verdict}", place(first))));
            continue;
        }
        let since = before.map_or("the start of the layout".to_owned(), |anchor| {
            format!("`{}` on line {}", anchor.field.name, anchor.field.location.line())
        });
        let change = first.drift - previous_drift;
        let (amount, fault) =
            (bits(change.unsigned_abs() as u32), if change < 0 { "missing" } else { "too many" });
        findings.push(finding(
            first,
            format!("{}; offsets slip here, with {amount} {fault} since {since}", place(first)),
        ));
        for anchor in &run[1..] {
            let problem = format!("{}, after the slip on line {line}", place(anchor));
            findings.push(Finding { follows: Some(line), ..finding(anchor, problem) });
        }
        let recovery = anchors[position..]
            .iter()
            .find(|anchor| anchor.drift == 0)
            .filter(|_| first_slip.is_none());
        first_slip.get_or_insert(
            line..recovery.map_or(usize::MAX, |anchor| anchor.field.location.line()),
        );
    }
    first_slip
}

impl Schema {
    /// The mistakes that keep a `.prm` file from compiling, given that it may use the types of `self`.
    ///
    /// Fails if the file cannot be parsed at all, or is past a limit.
    pub fn lint_dependent(&self, source: &Source) -> Result<Vec<Finding>, Error> {
        let Err(error) = self.parse_dependent(std::slice::from_ref(source)) else {
            return Ok(Vec::new());
        };
        let finding = |diagnostic: &Diagnostic| {
            let (layout, field) = *diagnostic.subject.clone()?;
            let (location, message) =
                (diagnostic.location()?.clone(), diagnostic.message().to_owned());
            Some(Finding { layout, field, location, message, follows: None })
        };
        error.diagnostics().iter().map(finding).collect::<Option<_>>().ok_or(error)
    }
}
