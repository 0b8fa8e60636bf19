//! Every Markdown page of the checkout, for the tests that check them. The rules for a page are in
//! `docs/testing.md`.

use std::path::{Path, PathBuf};

/// A Markdown file.
#[derive(Debug)]
pub struct Page {
    /// Where it is, from the top of the checkout.
    pub path: &'static str,
    /// Its code blocks, in any language.
    pub blocks: &'static [Block],
    /// The text of its headings.
    pub headings: &'static [&'static str],
    /// Where its links lead.
    pub links: &'static [&'static str],
}

/// A code block.
#[derive(Debug)]
pub struct Block {
    /// The line of its opening fence.
    pub line: usize,
    /// What follows that fence, such as `rust`.
    pub tag: &'static str,
    /// What is between the fences.
    pub text: &'static str,
}

/// All of them, in the order of their paths.
pub const PAGES: &[Page] = include!(concat!(env!("OUT_DIR"), "/pages.rs"));

/// The file with this path from the top of the checkout.
pub fn in_checkout(path: impl AsRef<Path>) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}
