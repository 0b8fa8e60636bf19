//! A completion ring as the control path looks at it.

use std::ptr::NonNull;

use mlx5_prm::CqDoorbellRecord;

use super::CqMemory;
use crate::device::{DmaBuffer, Record};
use crate::ring::view::address_in;

/// Keeps a completion ring mapped, for any thread to see how far the device has written.
#[derive(Debug)]
pub(crate) struct CqView {
    memory: CqMemory,
    _owners: (DmaBuffer, Record),
}

// SAFETY: the pointers are into memory that the view keeps, and `&self` only reads it.
unsafe impl Send for CqView {}
// SAFETY: as for `Send`.
unsafe impl Sync for CqView {}

impl CqView {
    /// Prepares a ring that fills `buffer`, which the device must not know yet.
    pub(crate) fn new(
        buffer: DmaBuffer,
        record: Record,
        entry_bytes: usize,
        compressed: bool,
    ) -> Self {
        let entries = (buffer.len() / entry_bytes) as u32;
        let at = address_in(record.page(), record.offset(), CqDoorbellRecord::BYTES);
        let plain = CqMemory::new(0, buffer.as_ptr(), entries, at, NonNull::dangling());
        let memory = CqMemory { entry_bytes, compressed, ..plain };
        // SAFETY: the ring and the record lie within their owners, which no CQ has yet.
        unsafe { memory.clear() };
        Self { memory, _owners: (buffer, record) }
    }

    /// Where it is, once it has a number and a UAR page.
    pub(crate) fn memory(&self, cqn: u32, uar_page: NonNull<u8>) -> CqMemory {
        CqMemory { cqn, uar_page, ..self.memory }
    }

    /// How many indices the entry at `index` stands for; 0 if the device has not written it.
    pub(crate) fn span(&self, index: u64) -> u64 {
        // SAFETY: the view keeps the ring mapped.
        unsafe { self.memory.span(index) }
    }
}
