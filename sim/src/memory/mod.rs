//! Host memory as the function sees it.

pub(crate) mod dma;
pub(crate) mod pages;
pub(crate) mod registers;
