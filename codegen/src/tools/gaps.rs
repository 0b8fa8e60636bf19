//! What the names of gaps, such as `reserved_at_40`, say about where they lie.

use crate::check::bits::DWORD;
use crate::{Field, Layout};

/// A header with this many names that are right only in hexadecimal has made its choice.
const MANY: usize = 100;

/// A gap whose name gives an offset, and how many bits after that offset it lies.
pub(super) struct Anchor<'a> {
    pub(super) field: &'a Field,
    pub(super) drift: i64,
}

/// A gap, with its drift under each way to read its name.
struct Gap<'a> {
    field: &'a Field,
    hexadecimal: i64,
    decimal: Option<i64>,
    /// The name's number, if it has only decimal digits.
    number: Option<u32>,
}

impl Gap<'_> {
    fn is_only_decimal(&self) -> bool {
        self.decimal == Some(0) && self.hexadecimal != 0
    }

    fn is_wrong(&self) -> bool {
        self.decimal != Some(0) && self.hexadecimal != 0
    }

    /// Manuals number the bits of a dword from 31 down.
    fn names_its_top_bit(&self) -> bool {
        self.is_wrong() && self.number == Some(DWORD - 1 - self.field.offset % DWORD)
    }
}

/// A name may also count from `origin` bits before the layout.
fn gaps(layout: &Layout, origin: u32) -> Vec<Gap<'_>> {
    let gap = |field| {
        let Field { name, offset, .. } = field as &Field;
        let digits = name.strip_prefix("reserved_at_")?;
        let drift = |claimed: u32| match claimed == origin + offset {
            true => 0,
            false => i64::from(*offset) - i64::from(claimed),
        };
        let (hexadecimal, number) = (u32::from_str_radix(digits, 16).ok()?, digits.parse().ok());
        Some(Gap { field, hexadecimal: drift(hexadecimal), decimal: number.map(drift), number })
    };
    layout.fields.iter().filter_map(gap).collect()
}

/// Whether a header's names may be decimal. A single such name among many is a slip of the pen.
pub(super) fn allows_decimal<'a>(layouts: impl Iterator<Item = &'a Layout>) -> bool {
    let all: Vec<_> = layouts.flat_map(|layout| gaps(layout, 0)).collect();
    let hexadecimal = all.iter().filter(|gap| gap.hexadecimal == 0 && gap.decimal != Some(0));
    hexadecimal.count() < MANY || all.iter().filter(|gap| gap.is_only_decimal()).count() > 1
}

/// The gaps of `layout` whose names give offsets, each read in the way that is kindest to it.
pub(super) fn anchors(layout: &Layout, origin: u32, allows_decimal: bool) -> Vec<Anchor<'_>> {
    let mut gaps = gaps(layout, origin);
    let are_numbered = gaps.len() > 2
        && gaps.iter().filter(|gap| gap.is_wrong()).count() + 1 >= gaps.len()
        && gaps[0].number.is_some_and(|first| {
            first < 2 && gaps.iter().zip(first..).all(|(gap, next)| gap.number == Some(next))
        });
    if are_numbered {
        return Vec::new();
    } else if gaps.iter().filter(|gap| gap.names_its_top_bit()).count() > 1 {
        gaps.retain(|gap| !gap.names_its_top_bit());
    }

    let decimal = |gap: &Gap<'_>| gap.decimal.filter(|_| allows_decimal).unwrap_or(gap.hexadecimal);
    let slips = |drift: &dyn Fn(&Gap<'_>) -> i64| {
        let drifts: Vec<_> = [0].into_iter().chain(gaps.iter().map(drift)).collect();
        drifts.windows(2).filter(|pair| pair[0] != pair[1] && pair[1] != 0).count()
    };
    let is_decimal = slips(&decimal) < slips(&|gap| gap.hexadecimal);
    let readings = |gap: &Gap<'_>| match is_decimal {
        true => [decimal(gap), gap.hexadecimal],
        false => [gap.hexadecimal, decimal(gap)],
    };
    let (mut previous, mut correction) = (0, 0);
    let anchors = gaps.iter().enumerate().map(|(index, gap)| {
        // A slip can make a name right in the other base by chance; its neighbours then give it away.
        let [usual, other] = readings(gap);
        let next = gaps.get(index + 1).filter(|next| next.is_wrong());
        let is_shared =
            |drift| drift == previous || next.is_some_and(|next| readings(next)[0] == drift);
        let is_other = usual != 0 && !is_shared(usual) && (other == 0 || is_shared(other));
        let drift = if is_other { other } else { usual };
        // Names may count on in hexadecimal from a decimal one. They are off by as much as it is.
        if drift != previous {
            correction = if is_decimal && is_other && drift != 0 { usual - other } else { 0 };
        }
        previous = drift;
        Anchor { field: gap.field, drift: drift + correction }
    });
    anchors.collect()
}
