//! The host memory that firmware borrows.
//!
//! A card keeps its contexts there and takes megabytes. The model keeps nothing there and asks for
//! little, but it does ask at each stage, and again as objects multiply.

use std::collections::BTreeSet;

use mlx5_prm::CommandStatus;

use super::PAGE;
use crate::memory::dma::Dma;
use crate::refusal::{Result, require, require_or};

/// Needed before `SET_HCA_CAP`.
pub(super) const BOOT_PAGES: usize = 6;
/// Needed before `INIT_HCA`, the boot pages included.
pub(super) const INIT_PAGES: usize = BOOT_PAGES + 26;
const OBJECTS_PER_BATCH: usize = 1024;
const BATCH: usize = 4;
/// Written to each page, which shows up a driver that lends memory it is using.
const SCRIBBLE: [u8; 64] = [0xf7; 64];

/// How many pages running firmware wants with so many objects.
pub(super) fn wanted(objects: usize) -> usize {
    INIT_PAGES + objects / OBJECTS_PER_BATCH * BATCH
}

#[derive(Debug, Default)]
pub(super) struct Borrowed {
    pages: BTreeSet<u64>,
    /// The most pages that a request event has aimed for.
    asked_for: usize,
}

impl Borrowed {
    pub(super) fn len(&self) -> usize {
        self.pages.len()
    }

    /// How many more pages to ask for to have `wanted`, counting those already asked for as come.
    pub(super) fn ask(&mut self, wanted: usize) -> usize {
        let more = wanted.saturating_sub(self.asked_for.max(self.len()));
        self.asked_for = self.asked_for.max(wanted);
        more
    }

    pub(super) fn give(&mut self, dma: &Dma, given: impl ExactSizeIterator<Item = u64>) -> Result {
        let count = given.len();
        let given: BTreeSet<u64> = given.collect();
        require(given.iter().all(|page| page.is_multiple_of(PAGE)), "a page is not aligned")?;
        require(given.len() == count && given.is_disjoint(&self.pages), "a page is given twice")?;
        let reachable = given.iter().all(|&page| dma.check_write(page, PAGE as usize).is_ok())
            && given.iter().all(|&page| dma.write(page, &SCRIBBLE).is_ok());
        require_or(reachable, CommandStatus::BAD_RESOURCE, "a page is not mapped for writing")?;
        self.pages.extend(given);
        Ok(())
    }

    /// Gives back up to `most` pages, of those beyond `keep`.
    pub(super) fn take(&mut self, most: usize, keep: usize) -> impl Iterator<Item = u64> {
        let count = most.min(self.len().saturating_sub(keep));
        self.asked_for = 0;
        std::iter::from_fn(|| self.pages.pop_last()).take(count)
    }
}
