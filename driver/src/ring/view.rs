//! Read access to a send ring for whoever polls its completions.

use std::ptr::NonNull;
use std::sync::Arc;

use mlx5_prm::WqeCtrlSeg;
use mlx5_prm::wqe::BLOCK_BYTES;

use super::copy;
use crate::backend::Span;
use crate::device::DmaBuffer;

/// The address of `len` bytes of a buffer.
///
/// # Panics
///
/// If they are not all in it.
#[inline]
pub(crate) fn address_in(buffer: &Span, offset: usize, len: usize) -> NonNull<u8> {
    assert!(len <= buffer.len() && offset <= buffer.len() - len, "outside the buffer");
    // SAFETY: just checked.
    unsafe { buffer.as_ptr().add(offset) }
}

/// Keeps a send ring mapped, for any thread to copy WQEs from.
#[derive(Debug)]
pub(crate) struct SendView {
    buffer: Arc<DmaBuffer>,
    offset: usize,
    blocks: usize,
}

impl SendView {
    pub(crate) fn new(buffer: Arc<DmaBuffer>, offset: usize, blocks: usize) -> Self {
        Self { buffer, offset, blocks }
    }

    /// A copy of the WQE that starts at `index`, unwrapped.
    pub(crate) fn wqe(&self, index: usize) -> Vec<u8> {
        let mut wqe = self.block(index).to_vec();
        let control = WqeCtrlSeg::from_array(*wqe.first_chunk().expect("a block is longer"));
        let len = control.wqe_bytes().max(WqeCtrlSeg::BYTES);
        for next in 1..len.div_ceil(BLOCK_BYTES) {
            wqe.extend(self.block(index + next));
        }
        wqe.truncate(len);
        wqe
    }

    /// A copy of the block at `index`, which wraps.
    fn block(&self, index: usize) -> [u8; BLOCK_BYTES] {
        let offset = self.offset + index % self.blocks * BLOCK_BYTES;
        let from = address_in(&self.buffer, offset, BLOCK_BYTES);
        let mut block = [0; BLOCK_BYTES];
        // SAFETY: `address_in` checked the range.
        unsafe { copy(from.as_ptr(), block.as_mut_ptr(), BLOCK_BYTES) };
        block
    }
}
