//! What the benchmarks share.

#![allow(dead_code, unused_imports, reason = "each benchmark uses a part")]

mod card;
mod count;

pub(crate) use card::Card;
pub(crate) use count::{Counts, count, count_system_calls};
