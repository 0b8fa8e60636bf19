//! Compares two sets of layouts.

use std::collections::{HashMap, HashSet};
use std::fmt;

use super::is_filler;
use crate::{Count, Field, Layout, Role, Schema};

/// How a layout or field differs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ChangeKind {
    /// Only the new side has it.
    Added,
    /// Only the old side has it.
    Removed,
    /// The same bits have another name.
    Renamed,
    /// It has another offset.
    Moved,
    /// It has another size.
    Resized,
}

impl fmt::Display for ChangeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Added => "added",
            Self::Removed => "removed",
            Self::Renamed => "renamed",
            Self::Moved => "moved",
            Self::Resized => "resized",
        })
    }
}

/// One difference between two schemas.
///
/// ```
/// use mlx5_codegen::{ChangeKind, Schema, Source};
///
/// let old = Schema::parse(&[Source::new("old.prm", "layout a: 32 { 0 size: u32; }")])?;
/// let new = Schema::parse(&[Source::new("new.prm", "layout a: 32 { 0 length: u32; }")])?;
/// let change = old.diff(&new)[0];
/// assert_eq!((change.kind, change.field()), (ChangeKind::Renamed, Some("length")));
/// # Ok::<(), mlx5_codegen::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Change<'a> {
    /// What happened.
    pub kind: ChangeKind,
    /// The layout on the old side and on the new.
    pub layouts: [Option<&'a Layout>; 2],
    /// The field on the old side and on the new; neither if the change is the layout's own.
    pub fields: [Option<&'a Field>; 2],
}

impl<'a> Change<'a> {
    /// The layout's name.
    pub fn layout(&self) -> &'a str {
        self.layouts.into_iter().flatten().next().map_or("", |layout| &layout.name)
    }

    /// The field's name; the new one if it was renamed.
    pub fn field(&self) -> Option<&'a str> {
        self.fields[1].or(self.fields[0]).map(|field| &*field.name)
    }
}

impl Schema {
    /// What changed from `self` to `new`. Only names and places count: not types, comments or padding.
    pub fn diff<'a>(&'a self, new: &'a Self) -> Vec<Change<'a>> {
        let mut changes = Vec::new();
        let whole = |kind, layouts| Change { kind, layouts, fields: [None; 2] };
        for old in self.layouts() {
            let Some(new) = new.layout(&old.name) else {
                changes.push(whole(ChangeKind::Removed, [Some(old), None]));
                continue;
            };
            let layouts = [Some(old), Some(new)];
            if old.bits != new.bits {
                changes.push(whole(ChangeKind::Resized, layouts));
            }
            changes.extend(field_changes(old, new).into_iter().map(|(kind, fields)| Change {
                kind,
                layouts,
                fields,
            }));
        }
        let added = new.layouts().iter().filter(|layout| self.layout(&layout.name).is_none());
        changes.extend(added.map(|layout| whole(ChangeKind::Added, [None, Some(layout)])));
        changes
    }
}

/// An array and a single field over the same bits have the same size.
fn size(field: &Field) -> (u32, Option<u32>) {
    (field.bits(), (field.count == Count::Flexible).then_some(field.width))
}

fn real_fields(layout: &Layout) -> impl Iterator<Item = &Field> {
    layout.named_fields().filter(|field| !is_filler(field))
}

/// The fields that `other` has no name for. An alias counts only if it alone names its first bit.
fn unmatched<'a>(layout: &'a Layout, other: &Layout) -> Vec<&'a Field> {
    let names: HashSet<_> = real_fields(other).map(|field| &field.name).collect();
    let owners: Vec<_> = layout.fields.iter().filter(|field| field.role == Role::Named).collect();
    let is_second_view = |field: &Field| {
        let owner = owners.get(owners.partition_point(|owner| owner.end() <= field.offset));
        field.role == Role::Alias && owner.is_some_and(|owner| owner.offset <= field.offset)
    };
    real_fields(layout)
        .filter(|field| !names.contains(&field.name) && !is_second_view(field))
        .collect()
}

fn field_changes<'a>(
    old: &'a Layout,
    new: &'a Layout,
) -> Vec<(ChangeKind, [Option<&'a Field>; 2])> {
    let mut changes = Vec::new();
    let by_name: HashMap<_, _> = real_fields(new).map(|field| (&field.name, field)).collect();
    for before in real_fields(old) {
        let Some(&after) = by_name.get(&before.name) else { continue };
        if before.offset != after.offset {
            changes.push((ChangeKind::Moved, [Some(before), Some(after)]));
        }
        if size(before) != size(after) {
            changes.push((ChangeKind::Resized, [Some(before), Some(after)]));
        }
    }

    // All arms of a union share a place, so there the type must agree too.
    let place = |field: &'a Field| (field.offset, size(field), old.is_union.then_some(&field.kind));
    let added = unmatched(new, old);
    let mut free: HashMap<_, _> = added.iter().rev().map(|&field| (place(field), field)).collect();
    let mut renamed = HashSet::new();
    for before in unmatched(old, new) {
        let after = free.remove(&place(before));
        renamed.extend(after.map(|field| &field.name));
        changes.push((
            after.map_or(ChangeKind::Removed, |_| ChangeKind::Renamed),
            [Some(before), after],
        ));
    }
    let added = added.into_iter().filter(|field| !renamed.contains(&field.name));
    changes.extend(added.map(|field| (ChangeKind::Added, [None, Some(field)])));
    changes.sort_by_key(|(_, [before, after])| before.or(*after).map(|field| field.offset));
    changes
}
