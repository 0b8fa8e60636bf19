//! The allocator of I/O addresses.

use std::collections::BTreeMap;
use std::ops::Range;

/// The free parts of an address space.
#[derive(Debug)]
pub(super) struct AddressSpace {
    /// From start to end. No two touch.
    free: BTreeMap<u64, u64>,
}

impl AddressSpace {
    pub(super) fn new(ranges: impl IntoIterator<Item = Range<u64>>) -> Self {
        let mut space = Self { free: BTreeMap::new() };
        ranges.into_iter().filter(|range| !range.is_empty()).for_each(|range| space.give(range));
        space
    }

    /// Takes the lowest `len` free addresses that start at a multiple of `align`.
    pub(super) fn take(&mut self, len: u64, align: u64) -> Option<u64> {
        let (hole, start) = self.free.iter().find_map(|(&from, &to)| {
            let start = from.checked_next_multiple_of(align)?;
            (start.checked_add(len)? <= to).then_some((from..to, start))
        })?;
        self.free.remove(&hole.start);
        let rests = [(hole.start, start), (start + len, hole.end)];
        self.free.extend(rests.into_iter().filter(|(from, to)| from < to));
        Some(start)
    }

    pub(super) fn give(&mut self, range: Range<u64>) {
        let end = self.free.remove(&range.end).unwrap_or(range.end);
        let before =
            self.free.range(..range.start).next_back().filter(|(_, to)| **to == range.start);
        self.free.insert(before.map_or(range.start, |(&from, _)| from), end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_aligned_and_avoid_holes() {
        let mut space = AddressSpace::new([0x1000..0x5000, 0x9000..0x20000]);
        assert_eq!(space.take(0x1000, 0x4000), Some(0x4000));
        assert_eq!(space.take(0x4000, 0x1000), Some(0x9000));
        assert_eq!(space.take(0x3000, 0x1000), Some(0x1000));
        assert_eq!(space.take(0x20000, 0x1000), None);
        assert_eq!(space.take(u64::MAX, 0x1000), None);
    }

    #[test]
    fn pieces_given_back_in_any_order_join_up() {
        for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
            let mut space = AddressSpace::new(Some(0..30));
            let pieces = [(); 3].map(|()| space.take(10, 1).unwrap());
            order.into_iter().for_each(|i| space.give(pieces[i]..pieces[i] + 10));
            assert_eq!(space.take(30, 1), Some(0));
        }
    }
}
