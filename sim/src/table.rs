//! Objects by number.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Deref;

/// A table indexed by object number. The firmware keeps numbers low, so it stays dense.
pub(crate) struct Table<T>(Vec<Option<Box<T>>>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Table<T> {
    pub(crate) fn insert(&mut self, number: u32, object: T) {
        let at = number as usize;
        self.0.resize_with(self.0.len().max(at + 1), || None);
        self.0[at] = Some(Box::new(object));
    }

    pub(crate) fn remove(&mut self, number: u32) -> Option<Box<T>> {
        self.0.get_mut(number as usize)?.take()
    }

    pub(crate) fn get(&self, number: u32) -> Option<&T> {
        self.0.get(number as usize)?.as_deref()
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &T> {
        self.0.iter().flatten().map(Box::as_ref)
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut().flatten().map(Box::as_mut)
    }

    pub(crate) fn get_mut(&mut self, number: u32) -> Option<&mut T> {
        self.0.get_mut(number as usize)?.as_deref_mut()
    }
}

/// A set of numbers in no order, to be gone through by position. Each change takes constant time.
#[derive(Default)]
pub(crate) struct Roster {
    numbers: Vec<u32>,
    positions: HashMap<u32, usize>,
}

impl Roster {
    /// Returns whether the number is new.
    pub(crate) fn insert(&mut self, number: u32) -> bool {
        let Entry::Vacant(entry) = self.positions.entry(number) else { return false };
        entry.insert(self.numbers.len());
        self.numbers.push(number);
        true
    }

    /// The last number takes this one's position.
    pub(crate) fn remove(&mut self, number: u32) {
        let Some(at) = self.positions.remove(&number) else { return };
        self.numbers.swap_remove(at);
        if let Some(&moved) = self.numbers.get(at) {
            self.positions.insert(moved, at);
        }
    }
}

impl Deref for Roster {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        &self.numbers
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_roster_is_a_set_that_knows_where_each_number_is() {
        let (mut roster, mut set) = (Roster::default(), BTreeSet::new());
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let number = rng.u32(..40);
            if rng.bool() {
                assert_eq!(roster.insert(number), set.insert(number));
            } else {
                roster.remove(number);
                set.remove(&number);
            }
            assert_eq!(BTreeSet::from_iter(roster.iter().copied()), set);
            assert_eq!((roster.len(), roster.positions.len()), (set.len(), set.len()));
            assert!(roster.positions.iter().all(|(&number, &at)| roster[at] == number));
        }
    }
}
