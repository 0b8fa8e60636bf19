//! A UAR page as plain memory, for a driver in the same process.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use mlx5_prm::UarPage;

const WORD: usize = size_of::<u64>();

#[repr(align(4096))]
struct Page([AtomicU64; UarPage::BYTES / WORD]);

/// Doorbell registers that the driver stores to and the model empties. The page is held by a raw
/// pointer, because moving a `Box` would claim that nobody else points into it.
pub(crate) struct Registers(NonNull<Page>);

// SAFETY: the page is owned, and holds only atomics.
unsafe impl Send for Registers {}

impl Registers {
    pub(crate) fn new() -> Self {
        Self(NonNull::from(Box::leak(Box::new(Page([const { AtomicU64::new(0) }; _])))))
    }

    pub(crate) fn start(&self) -> NonNull<u8> {
        self.0.cast()
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the page lives until `drop`.
        &unsafe { self.0.as_ref() }.0[offset / WORD]
    }

    /// Whether `take` would give something at any of these offsets.
    pub(crate) fn holds_any(&self, offsets: &[usize]) -> bool {
        offsets.iter().any(|&offset| self.word(offset).load(Ordering::Relaxed) != 0)
    }

    /// What was last stored to the eight bytes at `offset`, if anything was since the last call.
    /// Later reads see what the driver wrote before it.
    pub(crate) fn take(&self, offset: usize) -> Option<[u8; WORD]> {
        let word = self.word(offset);
        (word.load(Ordering::Relaxed) != 0).then(|| word.swap(0, Ordering::AcqRel).to_ne_bytes())
    }
}

impl Drop for Registers {
    fn drop(&mut self) {
        // SAFETY: `new` leaked this box, and `Function::uar_page` lends it no longer than this.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
