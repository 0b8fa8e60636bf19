//! The allocator of I/O addresses. No call looks at more than two holes, however many there are.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// The free parts of an address space. No two touch.
#[derive(Debug, Default)]
pub(super) struct AddressSpace {
    /// From start to end.
    by_start: BTreeMap<u64, u64>,
    /// Length and start.
    by_len: BTreeSet<(u64, u64)>,
}

impl AddressSpace {
    pub(super) fn new(ranges: impl IntoIterator<Item = Range<u64>>) -> Self {
        let mut space = Self::default();
        ranges.into_iter().filter(|range| !range.is_empty()).for_each(|range| space.give(range));
        space
    }

    /// Takes `len` addresses that start `phase` past a multiple of `align`, a power of two.
    ///
    /// They come from the smallest hole that is long enough or, if that one lies wrongly, from the
    /// smallest that has room wherever it lies.
    pub(super) fn take(&mut self, len: u64, align: u64, phase: u64) -> Option<u64> {
        let (hole, start) = [len, len.saturating_add(align - 1)].into_iter().find_map(|least| {
            let &(room, from) = self.by_len.range((least, 0)..).next()?;
            let skipped = phase.wrapping_sub(from) % align;
            (skipped <= room - len).then(|| (from..from + room, from + skipped))
        })?;
        self.remove(hole.start);
        self.insert(hole.start..start);
        self.insert(start + len..hole.end);
        Some(start)
    }

    pub(super) fn give(&mut self, range: Range<u64>) {
        let end = self.remove(range.end).unwrap_or(range.end);
        let start = match self.by_start.range(..range.start).next_back() {
            Some((&from, &to)) if to == range.start => from,
            _ => range.start,
        };
        self.remove(start);
        self.insert(start..end);
    }

    fn insert(&mut self, hole: Range<u64>) {
        if !hole.is_empty() {
            self.by_start.insert(hole.start, hole.end);
            self.by_len.insert((hole.end - hole.start, hole.start));
        }
    }

    /// Gives the end of the hole that started there.
    fn remove(&mut self, start: u64) -> Option<u64> {
        self.by_start.remove(&start).inspect(|end| _ = self.by_len.remove(&(end - start, start)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_aligned_and_avoid_holes() {
        let mut space = AddressSpace::new([0x1000..0x5000, 0x9000..0x20000]);
        assert_eq!(space.take(0x1000, 0x4000, 0), Some(0x4000));
        assert_eq!(space.take(0x4000, 0x1000, 0), Some(0x9000));
        assert_eq!(space.take(0x1000, 0x8000, 0x6000), Some(0xe000));
        assert_eq!(space.take(0x3000, 0x1000, 0), Some(0x1000));
        assert_eq!(space.take(0x20000, 0x1000, 0), None);
        assert_eq!(space.take(u64::MAX, 0x1000, 0), None);
    }

    /// A search through the holes would come to the one that fits exactly.
    #[test]
    fn holes_that_lie_wrongly_are_passed_over_without_a_search() {
        let misaligned = (0..1000).map(|index| 64 * index + 1..64 * index + 17);
        let roomy = 1 << 30;
        let mut space =
            AddressSpace::new(misaligned.chain([1 << 20..(1 << 20) + 16, roomy..2 * roomy]));
        assert_eq!(space.take(16, 16, 0), Some(roomy));
    }

    #[test]
    fn pieces_never_overlap_and_join_up_again_in_any_order() {
        let (mut rng, mut space) =
            (fastrand::Rng::with_seed(1), AddressSpace::new(Some(0..1 << 24)));
        let mut taken = Vec::<Range<u64>>::new();
        for _ in 0..3000 {
            let (len, align) = (rng.u64(1..100), 1 << rng.u32(..8));
            let phase = rng.u64(..align);
            let start = space.take(len, align, phase).unwrap();
            assert_eq!(start % align, phase);
            assert!(taken.iter().all(|other| other.end <= start || start + len <= other.start));
            taken.push(start..start + len);
            while taken.len() > 200 {
                space.give(taken.swap_remove(rng.usize(..taken.len())));
            }
        }
        taken.into_iter().for_each(|range| space.give(range));
        assert_eq!((space.by_start.len(), space.by_len.len()), (1, 1));
        assert_eq!(space.take(1 << 24, 1, 0), Some(0));
    }
}
