//! Finds the mistakes that a C compiler lets through.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::gaps::{self, Anchor};
use super::{Finding, is_filler};
use crate::check::bits::{DWORD, bits, is_proper_size, misplacement};
use crate::{Diagnostic, Error, Field, Header, Kind, Layout, Role, Schema, Source};

impl Header {
    /// Misnamed `reserved_at_` fields, odd sizes, misplaced fields and whatever could not be read,
    /// in order of line. Included files are not judged.
    ///
    /// One mistake has one finding whose [`follows`](Finding::follows) is `None`.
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

        let own = layouts.iter().filter(|layout| layout.location.file() == self.name);
        let allows_decimal = gaps::allows_decimal(own.clone());
        let nested = layouts.iter().flat_map(|layout| &layout.fields).map(|field| &field.kind);
        let mut lint = Lint {
            header: self,
            findings: self.unread().to_vec(),
            odd: HashMap::new(),
            nested: nested.collect(),
        };
        // C defines a type before its use, so a layout's parts are judged before it.
        for layout in own {
            let origin = origins.get(&layout.name).copied().unwrap_or(0);
            lint.layout(layout, &gaps::anchors(layout, origin, allows_decimal));
        }
        lint.findings.sort_by_key(|finding| {
            (finding.follows.unwrap_or(finding.location.line()), finding.follows.is_some())
        });
        lint.findings
    }
}

struct Lint<'a> {
    header: &'a Header,
    findings: Vec<Finding>,
    /// For each layout of an odd size, the line of the finding that explains that.
    odd: HashMap<&'a str, usize>,
    /// The types of all fields.
    nested: HashSet<&'a Kind>,
}

/// Fields that one mistake has moved.
struct Slip {
    /// The line of its finding.
    cause: usize,
    /// Their offsets. The end is `u32::MAX` if the layout's own end has moved too.
    offsets: Range<u32>,
}

impl<'a> Lint<'a> {
    fn layout(&mut self, layout: &'a Layout, anchors: &[Anchor<'_>]) {
        let inherited = self.pointers(layout).or_else(|| self.inherited(layout));
        let mut slips = self.slips(layout, anchors, inherited.as_ref());
        slips.extend(inherited);
        let cause =
            |offset| slips.iter().find(|it| it.offsets.contains(&offset)).map(|it| it.cause);

        if !is_proper_size(layout.bits) && !self.is_packet_header(layout) {
            let problem = format!("is {:#x} bits long, which is no multiple of 32", layout.bits);
            let follows = cause(u32::MAX - 1);
            self.odd.insert(&layout.name, follows.unwrap_or(layout.location.line()));
            let finding = Finding::new(&layout.name, None, &layout.location, problem);
            self.findings.push(Finding { follows, ..finding });
        }
        for field in layout.named_fields().filter(|field| !is_filler(field)) {
            if let Some(problem) = misplacement(field) {
                let finding =
                    Finding::new(&layout.name, Some(&field.name), &field.location, problem);
                self.findings.push(Finding { follows: cause(field.offset), ..finding });
            }
        }
    }

    /// Bytes for the wire, such as an Ethernet header's 18, have no gap and stand alone.
    fn is_packet_header(&self, layout: &Layout) -> bool {
        layout.bits.is_multiple_of(16)
            && layout.fields.iter().all(|field| field.role == Role::Named)
            && !["_in", "_out"].iter().any(|end| layout.name.ends_with(end))
            && !self.nested.contains(&Kind::Layout(layout.name.clone()))
    }

    /// Reports the members that are pointers, and returns what the first one moves.
    fn pointers(&mut self, layout: &Layout) -> Option<Slip> {
        let mut first = None;
        for field in layout.fields.iter().filter(|it| self.header.is_pointer(&layout.name, it)) {
            let problem = "is a pointer, so it takes 8 bits whatever it points to";
            let Field { name, location, offset, .. } = field;
            self.findings.push(Finding::new(&layout.name, Some(name), location, problem));
            first.get_or_insert(Slip { cause: location.line(), offsets: offset + 1..u32::MAX });
        }
        first
    }

    /// What the first nested layout of an odd size moves.
    fn inherited(&self, layout: &Layout) -> Option<Slip> {
        layout.fields.iter().find_map(|field| {
            let Kind::Layout(inner) = &field.kind else { return None };
            Some(Slip { cause: *self.odd.get(&**inner)?, offsets: field.offset + 1..u32::MAX })
        })
    }

    /// Reports misnamed anchors, and returns the slips among them.
    fn slips(
        &mut self,
        layout: &Layout,
        anchors: &[Anchor<'_>],
        inherited: Option<&Slip>,
    ) -> Vec<Slip> {
        let mut slips: Vec<Slip> = Vec::new();
        // The last anchor whose name is to be believed.
        let mut trusted: Option<&Anchor<'_>> = None;
        for (index, anchor) in anchors.iter().enumerate() {
            let Anchor { field, drift } = *anchor;
            let (settled, later) = (trusted.map_or(0, |it| it.drift), &anchors[index + 1..]);
            let is_slip = drift != settled && drift != 0 && lasts(layout, drift, settled, later);
            if let Some(open) = slips.last_mut().filter(|_| settled != 0 && (drift == 0 || is_slip))
            {
                open.offsets.end = field.offset;
            }
            let (verdict, follows) = if drift == 0 {
                trusted = Some(anchor);
                continue;
            } else if let Some(slip) = slips.last().filter(|_| drift == settled) {
                (format!(", after the slip on line {}", slip.cause), Some(slip.cause))
            } else if is_slip {
                let start = trusted.map_or(0, |it| it.field.offset);
                let within =
                    inherited.filter(|it| (start..=field.offset).contains(&it.offsets.start));
                let follows = within.map(|slip| slip.cause);
                let cause = follows.unwrap_or(field.location.line());
                slips.push(Slip { cause, offsets: start..u32::MAX });
                (slip_verdict(drift, trusted, later), follows)
            } else if later.first().is_some_and(|next| next.drift == settled) {
                ("; later offsets agree, so the name may just be stale".to_owned(), None)
            } else {
                ("; the name is stale or an earlier width is wrong".to_owned(), None)
            };
            // A stale name within a slip is measured without what the slip adds to it.
            let slip = slips.last().filter(|_| settled != 0 && drift != settled && !is_slip);
            let (own, apart) = slip.map_or((drift, String::new()), |slip| {
                (drift - settled, format!(" even without the slip on line {}", slip.cause))
            });
            let side = if own < 0 { "before" } else { "after" };
            let distance = bits(own.unsigned_abs() as u32);
            let problem = format!(
                "is at {:#x}, {distance} {side} its name says{apart}{verdict}",
                field.offset
            );
            let finding = Finding::new(&layout.name, Some(&field.name), &field.location, problem);
            self.findings.push(Finding { follows, ..finding });
            if is_slip || drift == settled {
                trusted = Some(anchor);
            }
        }
        slips
    }
}

/// Whether a new `drift` is borne out, by a later name or by the layout's size. One stale name may
/// lie between.
fn lasts(layout: &Layout, drift: i64, settled: i64, later: &[Anchor<'_>]) -> bool {
    let is_off = |bits: i64| bits % i64::from(DWORD) != 0;
    let size_agrees =
        is_off(drift - settled) && is_off(drift) && !is_off(i64::from(layout.bits) - drift);
    match later {
        [] => size_agrees,
        [next, ..] if next.drift == drift => true,
        [next, ..] if next.drift == settled || next.drift == 0 => false,
        [_] => size_agrees,
        [_, after, ..] => after.drift == drift,
    }
}

fn slip_verdict(drift: i64, trusted: Option<&Anchor<'_>>, later: &[Anchor<'_>]) -> String {
    let named =
        |it: &Anchor<'_>| format!("`{}` on line {}", it.field.name, it.field.location.line());
    let since = trusted.map_or("the start of the layout".to_owned(), named);
    let change = drift - trusted.map_or(0, |it| it.drift);
    let fault = if change < 0 { "missing" } else { "too many" };
    let mut verdict = format!(
        "; offsets slip here, with {} {fault} since {since}",
        bits(change.unsigned_abs() as u32)
    );
    if let Some(right) = later.iter().find(|it| it.drift != drift).filter(|it| it.drift == 0) {
        verdict += &format!(", unless the names are stale: {} is right again", named(right));
    }
    verdict
}

impl Schema {
    /// The mistakes that keep a `.prm` file from compiling, given that it may use the types of `self`.
    ///
    /// # Errors
    ///
    /// If the file has a syntax error, or is beyond one of the [`limits`](crate::limits).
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
