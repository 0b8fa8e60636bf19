//! Numbered shares of blocks that many queues use: pages of records, UARs, memory for rings.
//!
//! Taking a share and giving it back each change one entry of two sorted tables, whatever has come
//! and gone before. A block goes with its last share.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::{Arc, Mutex};

use crate::values::{Result, lock};

pub(super) struct Pool<T>(Arc<Mutex<State<T>>>);

struct State<T> {
    /// By age.
    blocks: BTreeMap<u64, Block<T>>,
    /// The blocks that have a free share. The oldest is filled first, so that the others empty.
    open: BTreeSet<u64>,
    made: u64,
    taken: usize,
}

struct Block<T> {
    resource: Arc<T>,
    shares: usize,
    /// No share from this one on has had a user yet.
    untouched: usize,
    returned: Vec<usize>,
}

/// One share of a block.
pub(super) struct Share<T> {
    pub(super) resource: Arc<T>,
    pub(super) index: usize,
    /// Whether it has had another user.
    pub(super) reused: bool,
    block: u64,
    pool: Pool<T>,
}

impl<T> Default for Pool<T> {
    fn default() -> Self {
        let (blocks, open) = Default::default();
        Self(Arc::new(Mutex::new(State { blocks, open, made: 0, taken: 0 })))
    }
}

impl<T> Clone for Pool<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Pool<T> {
    /// How many shares are in use.
    pub(super) fn taken(&self) -> usize {
        lock(&self.0).taken
    }

    /// Takes a free share, or else the first of a block that `make` gives with its number of shares.
    pub(super) fn take(&self, make: impl FnOnce() -> Result<(T, usize)>) -> Result<Share<T>> {
        let mut state = lock(&self.0);
        let age = match state.open.first() {
            Some(&age) => age,
            None => {
                // Nobody is to wait for firmware in order to give a share back.
                drop(state);
                let (resource, shares) = make()?;
                state = lock(&self.0);
                state.add(resource, shares)
            }
        };
        let State { blocks, open, taken, .. } = &mut *state;
        let block = blocks.get_mut(&age).expect("an open block exists");
        let returned = block.returned.pop();
        let index = returned.unwrap_or(block.untouched);
        block.untouched += usize::from(returned.is_none());
        if block.returned.is_empty() && block.untouched == block.shares {
            open.remove(&age);
        }
        *taken += 1;
        let (resource, reused) = (block.resource.clone(), returned.is_some());
        Ok(Share { resource, index, reused, block: age, pool: self.clone() })
    }
}

impl<T> State<T> {
    fn add(&mut self, resource: T, shares: usize) -> u64 {
        self.made += 1;
        let block = Block { resource: resource.into(), shares, untouched: 0, returned: Vec::new() };
        self.blocks.insert(self.made, block);
        self.open.insert(self.made);
        self.made
    }
}

/// The share's own hold on the resource is the last, so firmware is asked after the lock is free.
impl<T> Drop for Share<T> {
    fn drop(&mut self) {
        let State { blocks, open, taken, .. } = &mut *lock(&self.pool.0);
        let block = blocks.get_mut(&self.block).expect("a block outlives its shares");
        block.returned.push(self.index);
        *taken -= 1;
        if block.returned.len() == block.untouched {
            blocks.remove(&self.block);
            open.remove(&self.block);
        } else {
            open.insert(self.block);
        }
    }
}

impl<T: fmt::Debug> fmt::Debug for Share<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "share {} of {:?}", self.index, self.resource)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn no_share_has_two_users_and_the_tables_hold_only_what_lives() {
        let (pool, mut rng) = (Pool::default(), fastrand::Rng::with_seed(1));
        let (mut live, mut in_use, mut seen) = (Vec::new(), HashSet::new(), HashSet::new());
        for step in 0..20_000 {
            // The population rises and falls.
            if live.is_empty() || rng.u8(..10) < if step / 1000 % 2 == 0 { 7 } else { 3 } {
                let full = lock(&pool.0).blocks.len() * 4 == live.len();
                let share = pool.take(|| Ok((step, 4))).unwrap();
                let name = (*share.resource, share.index);
                assert_eq!(name.0 == step, full, "a block is made only when all are full");
                assert!(share.index < 4 && in_use.insert(name));
                assert_eq!(share.reused, !seen.insert(name));
                live.push(share);
            } else {
                let share = live.swap_remove(rng.usize(..live.len()));
                in_use.remove(&(*share.resource, share.index));
            }
            let state = lock(&pool.0);
            assert!(state.open.len() <= state.blocks.len() && state.blocks.len() <= live.len());
            assert_eq!(state.taken, live.len());
        }
    }
}
