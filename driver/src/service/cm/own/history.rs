//! The requests that are over, so that a late copy of one is not taken for new.

use std::collections::{HashMap, VecDeque};

use mlx5_prm::Mad;

use super::message::Station;

/// How many are remembered. Each takes about 350 bytes.
pub(super) const REMEMBERED: usize = 4096;

/// A request, by its sender, the sender's id for it and its transaction.
pub(super) type Key = (Station, u32, u64);

/// The last [`REMEMBERED`] requests, each with what to tell a peer that sends it again.
#[derive(Debug, Default)]
pub(super) struct History {
    answers: HashMap<Key, Mad>,
    order: VecDeque<Key>,
}

impl History {
    pub(super) fn add(&mut self, key: Key, answer: Mad) {
        if self.answers.insert(key, answer).is_none() {
            self.order.push_back(key);
        }
        if self.order.len() > REMEMBERED {
            self.order.pop_front().map(|oldest| self.answers.remove(&oldest));
        }
    }

    pub(super) fn answer(&self, key: &Key) -> Option<Mad> {
        self.answers.get(key).copied()
    }

    #[cfg(any(test, feature = "fuzzing"))]
    pub(super) fn len(&self) -> usize {
        self.answers.len()
    }
}
