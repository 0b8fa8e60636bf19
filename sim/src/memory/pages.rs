//! A buffer made of equal pages, as page lists and umems describe one.

use std::sync::Arc;

use super::dma::{Dma, DmaFault};

/// Log2 of the adapter's page, the unit of every `log_page_size` but a memory key's.
pub(crate) const LOG_PAGE: u8 = 12;

/// By default, a buffer of no bytes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Pages {
    addresses: Arc<[u64]>,
    log_size: u8,
    /// Where the buffer starts, counted from the start of the first page.
    start: u64,
    len: u64,
}

impl Pages {
    /// The buffer from `start` to the end of the last page, if `start` is inside the pages.
    pub(crate) fn new(addresses: Arc<[u64]>, log_size: u8, start: u64) -> Option<Self> {
        let end = (addresses.len() as u64).checked_mul(1 << log_size)?;
        let len = end.checked_sub(start).filter(|&len| len > 0)?;
        Some(Self { addresses, log_size, start, len })
    }

    /// A part of the buffer, if it is all inside.
    pub(crate) fn slice(&self, offset: u64, len: u64) -> Option<Self> {
        (offset.checked_add(len)? <= self.len).then(|| Self {
            start: self.start + offset,
            len,
            ..self.clone()
        })
    }

    /// The address of a byte of the buffer, and how many bytes its page has from there on.
    pub(crate) fn locate(&self, offset: u64) -> (u64, u64) {
        let at = self.start + offset;
        let size = 1 << self.log_size;
        let within = at & (size - 1);
        (self.addresses[(at >> self.log_size) as usize].wrapping_add(within), size - within)
    }

    /// Like `locate`, for an offset that may lie outside. The run ends with the buffer.
    pub(crate) fn try_locate(&self, offset: u64) -> Option<(u64, u64)> {
        let (iova, run) = (offset < self.len).then(|| self.locate(offset))?;
        Some((iova, run.min(self.len - offset)))
    }

    pub(crate) fn address(&self, offset: u64) -> u64 {
        self.locate(offset).0
    }

    pub(crate) fn read(
        &self,
        dma: &Dma,
        mut offset: u64,
        mut bytes: &mut [u8],
    ) -> Result<(), DmaFault> {
        while !bytes.is_empty() {
            let (iova, run) = self.locate(offset);
            let (part, rest) = bytes.split_at_mut(run.min(bytes.len() as u64) as usize);
            dma.read(iova, part)?;
            offset += part.len() as u64;
            bytes = rest;
        }
        Ok(())
    }
}
