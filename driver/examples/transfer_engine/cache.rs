//! The pages of a cache, and what they are to hold.

pub(crate) const PAGE: u64 = 8 << 10;
pub(crate) const PAGES: u64 = 128;
/// The pages of the longest sequence.
pub(crate) const LONGEST: usize = 40;

/// The numbers of the pages that no sequence has.
pub(crate) struct FreePages(Vec<u64>);

impl FreePages {
    pub(crate) fn new() -> Self {
        Self((0..PAGES).collect())
    }

    /// Takes pages from all over the cache, as a long-running allocator would.
    pub(crate) fn take(&mut self, count: usize) -> Option<Vec<u64>> {
        let rest = self.0.len().checked_sub(count)?;
        fastrand::shuffle(&mut self.0);
        Some(self.0.split_off(rest))
    }

    pub(crate) fn give_back(&mut self, pages: Vec<u64>) {
        self.0.extend(pages);
    }
}

/// Stands in for computing a sequence's pages, in order.
pub(crate) fn contents(sequence: u64) -> impl Iterator<Item = Vec<u8>> {
    let mut rng = fastrand::Rng::with_seed(sequence);
    std::iter::repeat_with(move || {
        let mut page = vec![0; PAGE as usize];
        rng.fill(&mut page);
        page
    })
}
