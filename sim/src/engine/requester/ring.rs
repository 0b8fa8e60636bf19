//! A send ring, as the device reads it.

use mlx5_prm::wqe::BLOCK_BYTES;
use mlx5_prm::{DoorbellCounter, QpDoorbellRecord, WqeCtrlSeg, u24};
use zerocopy::{FromBytes, transmute};

use crate::memory::dma::{Dma, DmaFault, Word};
use crate::memory::pages::Pages;

/// Room for the longest WQE that `ds` can describe.
pub(super) type WqeBytes = [u8; 16 * BLOCK_BYTES];

/// Why the ring holds no usable WQE.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(super) enum Flaw {
    #[error(transparent)]
    Unmapped(#[from] DmaFault),
    #[error("`ds` is 0, or takes the WQE past the doorbell record's count")]
    Length,
    #[error("`wqe_index` is {0:#x}")]
    Index(u16),
    #[error("`qpn` is {0:#x}")]
    Number(u24),
}

pub(in crate::engine) struct SendRing {
    pages: Pages,
    pub(super) blocks: u32,
    record: Word,
    /// The doorbell record, as last read.
    pub(in crate::engine) producer: u16,
    /// The first block that has not been taken.
    pub(in crate::engine) fetched: u16,
}

impl SendRing {
    pub(in crate::engine) fn new(pages: Pages, blocks: u32, record: u64) -> Self {
        Self {
            pages,
            blocks,
            record: Word::at(record, QpDoorbellRecord::SEND),
            producer: 0,
            fetched: 0,
        }
    }

    pub(in crate::engine) fn posted(&mut self, dma: &Dma) -> Result<u16, DmaFault> {
        dma.load(&mut self.record).map(|word| DoorbellCounter::counter(&transmute!(word)))
    }

    pub(super) fn block(&self, dma: &Dma, index: u16, bytes: &mut [u8]) -> Result<(), DmaFault> {
        self.pages.read(
            dma,
            u64::from(u32::from(index) & (self.blocks - 1)) * BLOCK_BYTES as u64,
            bytes,
        )
    }

    /// Copies out the WQE at `index`, which must be marked as that of QP `qpn`.
    pub(super) fn read<'a>(
        &self,
        dma: &Dma,
        qpn: u24,
        index: u16,
        bytes: &'a mut WqeBytes,
    ) -> Result<&'a [u8], Flaw> {
        self.block(dma, index, &mut bytes[..BLOCK_BYTES])?;
        let control = control(bytes);
        if !(1..=self.producer.wrapping_sub(index)).contains(&control.wqe_blocks()) {
            return Err(Flaw::Length);
        } else if control.wqe_index() != index {
            return Err(Flaw::Index(control.wqe_index()));
        } else if control.qpn() != qpn {
            return Err(Flaw::Number(control.qpn()));
        }
        let wqe = &mut bytes[..control.wqe_bytes()];
        for (block, after) in wqe.chunks_mut(BLOCK_BYTES).zip(0..).skip(1) {
            self.block(dma, index.wrapping_add(after), block)?;
        }
        Ok(wqe)
    }
}

/// The control segment at the start of `bytes`.
pub(super) fn control(bytes: &[u8]) -> WqeCtrlSeg {
    WqeCtrlSeg::read_from_prefix(bytes).map_or(WqeCtrlSeg::new(), |(control, _)| control)
}

/// Tells whether a WQE is still the one that was first read.
pub(super) fn digest(wqe: &[u8]) -> u64 {
    let words = wqe.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word));
    words.fold(0, |sum, word| (sum.rotate_left(5) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}
