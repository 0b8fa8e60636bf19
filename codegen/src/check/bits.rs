//! Checks that every bit of a layout belongs to exactly one field, in a place that can be accessed.

use crate::{Count, Diagnostic, Field, Kind, Layout, Role, Split};

pub(crate) const DWORD: u32 = 32;

/// Whole dwords, or an entry of one or two bytes that shares a dword with others.
pub(crate) fn is_proper_size(bits: u32) -> bool {
    bits.is_multiple_of(DWORD) || matches!(bits, 8 | 16)
}

pub(super) fn check(layout: &Layout, mistakes: &mut Vec<Diagnostic>) {
    if !is_proper_size(layout.bits) {
        let message = format!(
            "`{}` is {:#x} bits long, which is no whole number of dwords",
            layout.name, layout.bits
        );
        mistakes.push(Diagnostic::new(&layout.location, message));
    }
    let owners: Vec<_> = layout.fields.iter().filter(|field| field.role != Role::Alias).collect();
    if layout.is_union {
        mistakes.extend(owners.iter().filter_map(|arm| oversized_arm(layout, arm)));
    } else {
        check_tiling(layout, &owners, mistakes);
    }
    for field in layout.named_fields() {
        let stray = || (field.role == Role::Alias).then(|| stray_alias(layout, &owners, field))?;
        if let Some(problem) = misplacement(field).or_else(stray) {
            mistakes.push(Diagnostic::new(
                &field.location,
                format!("{} {problem}", path(layout, field)),
            ));
        }
    }
}

fn path(layout: &Layout, field: &Field) -> String {
    match field.role {
        Role::Reserved => format!("the reserved range of `{}` at {:#x}", layout.name, field.offset),
        _ => format!("`{}.{}`", layout.name, field.name),
    }
}

pub(crate) fn bits(count: u32) -> String {
    format!("{count} bit{}", if count == 1 { "" } else { "s" })
}

fn oversized_arm(layout: &Layout, arm: &Field) -> Option<Diagnostic> {
    (arm.bits() > layout.bits).then(|| {
        let message = format!(
            "{} is too large: it takes {:#x} bits, but the union has {:#x}",
            path(layout, arm),
            arm.bits(),
            layout.bits
        );
        Diagnostic::new(&arm.location, message)
    })
}

fn check_tiling(layout: &Layout, owners: &[&Field], mistakes: &mut Vec<Diagnostic>) {
    match owners.first() {
        None if layout.bits > 0 => {
            let message = format!(
                "wrong total: `{}` is declared as {:#x} bits but has no fields",
                layout.name, layout.bits
            );
            mistakes.push(Diagnostic::new(&layout.location, message));
        }
        Some(first) if first.offset > 0 => {
            let message = format!(
                "gap of {}: {} comes first, so it should be at 0x0, not {:#x}",
                bits(first.offset),
                path(layout, first),
                first.offset
            );
            mistakes.push(Diagnostic::new(&first.location, message));
        }
        _ => {}
    }
    for (index, field) in owners.iter().enumerate() {
        let next = owners.get(index + 1);
        let (start, end) = (field.offset, field.end());
        let expected_end = next.map_or(layout.bits, |next| next.offset);
        if field.count == Count::Flexible && next.is_some() {
            let message =
                format!("{} is a flexible tail, so it must come last", path(layout, field));
            mistakes.push(Diagnostic::new(&field.location, message));
        } else if end != expected_end {
            let taken = format!("{} takes bits {start:#x}..{end:#x}", path(layout, field));
            let message = match next {
                None => format!(
                    "wrong total: {taken}, but the layout is declared to end at {expected_end:#x}"
                ),
                Some(next) => {
                    let fault = if end < expected_end { "gap" } else { "overlap" };
                    let size = bits(end.abs_diff(expected_end));
                    format!(
                        "{fault} of {size}: {taken}, but the next field, `{}`, starts at {expected_end:#x}",
                        next.name
                    )
                }
            };
            let label = match expected_end.checked_sub(start) {
                Some(room) => format!("expected {}, found {}", bits(room), field.bits()),
                None => "fields go in order of offset".to_owned(),
            };
            mistakes.push(Diagnostic::new(&field.location, message).label(label));
        }
    }
}

/// Why no accessor can be generated for `field` where it lies, if that is so.
pub(crate) fn misplacement(field: &Field) -> Option<String> {
    let Field { offset, width, .. } = *field;
    if let Kind::Layout(name) = &field.kind {
        let unit = if matches!(width, 8 | 16) { width } else { DWORD };
        return (!offset.is_multiple_of(unit)).then(|| {
            format!("is misaligned: the layout `{name}` must start on a multiple of {unit} bits, such as {:#x}, not at {offset:#x}", offset - offset % unit)
        });
    }
    if width > 64 {
        return (field.kind != Kind::Uint)
            .then(|| format!("has {width} bits; a number has at most 64"));
    }
    // The elements' positions within a dword repeat after 32 of them.
    let elements = match field.count {
        Count::One => 1,
        Count::Array(count) => count.min(DWORD),
        Count::Flexible => DWORD,
    };
    let (reach, what) =
        if width <= DWORD { (DWORD, "crosses a dword") } else { (2 * DWORD, "spans three dwords") };
    let start = (0..elements)
        .map(|index| offset + index * width)
        .find(|start| start % DWORD + width > reach)?;
    Some(format!(
        "{what}: it takes bits {start:#x}..{:#x}, but must end by {:#x}",
        start + width,
        start - start % DWORD + reach
    ))
}

/// An alias joins whole fields or picks part of one. Anything else is a slip in its offset or width.
fn stray_alias(layout: &Layout, owners: &[&Field], alias: &Field) -> Option<String> {
    let (start, end) = (alias.offset, alias.end());
    let taken = format!("takes bits {start:#x}..{end:#x}");
    if end > layout.bits {
        return Some(format!("{taken}, but the layout ends at {:#x}", layout.bits));
    }
    let owner_of = |bit: u32| owners.get(owners.partition_point(|owner| owner.end() <= bit));
    let (first, last) = (owner_of(start)?, owner_of(end.max(start + 1) - 1)?);
    let starts_well = first.offset == start || first.role == Role::Reserved;
    let ends_well = last.end() == end || last.role == Role::Reserved;
    let fits = end <= first.end() || (starts_well && ends_well);
    (!fits).then(|| {
        format!("{taken}, but the fields it joins take {:#x}..{:#x}", first.offset, last.end())
    })
}

pub(super) fn check_split(layout: &Layout, split: &Split) -> Result<(), String> {
    if split.width > 64 || split.parts.len() > 64 || matches!(split.kind, Kind::Layout(_)) {
        return Err("must be a number or an enum of at most 64 bits".to_owned());
    }
    let mut parts: Vec<&Field> = Vec::new();
    for name in &split.parts {
        let part = layout.field(name).ok_or_else(|| format!("has the unknown part `{name}`"))?;
        if part.count != Count::One || part.kind != Kind::Uint {
            return Err(format!("has the part `{name}`, which is not a plain number"));
        }
        if parts.iter().any(|other| other.offset < part.end() && part.offset < other.end()) {
            return Err(format!("uses the bits of `{name}` twice"));
        }
        parts.push(part);
    }
    let total: u32 = parts.iter().map(|part| part.width).sum();
    if total != split.width {
        return Err(format!("has {}, but its parts have {total}", bits(split.width)));
    }
    Ok(())
}
