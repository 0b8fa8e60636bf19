//! The request for the card's DMA engine.

use mlx5_prm::{MmoEngine, MmoMetadataSeg, WqeCtrlSeg, WqeOpcode, u24};

use super::encode::{Class, Encode, Operation};
use super::{Segment, put};
use crate::ring::vector::data_segment;
use crate::values::LocalSlice;

/// See [`Copier::copy`](crate::Copier::copy).
#[derive(Debug, Clone, Copy)]
pub struct DmaCopy {
    /// Where the engine keeps its notes.
    pub(crate) opaque: LocalSlice,
    /// Of 1 byte to less than 2 GiB.
    pub(crate) from: LocalSlice,
    /// At least as long.
    pub(crate) to: LocalSlice,
}

impl Operation for DmaCopy {}

impl Encode for DmaCopy {
    #[inline(always)]
    fn class(&self) -> Class {
        Class::Copy
    }

    #[inline(always)]
    fn control(&self) -> WqeCtrlSeg {
        WqeCtrlSeg::new().with_opcode(WqeOpcode::MMO).with_opmod(MmoEngine::DMA.raw())
    }

    #[inline(always)]
    fn segments(&self) -> usize {
        3
    }

    #[inline(always)]
    fn write(&self, out: &mut [Segment], _: u24) {
        let Self { opaque, from, to } = *self;
        let metadata =
            MmoMetadataSeg::new().with_local_key(opaque.key).with_local_address(opaque.address);
        let out = put(out, metadata);
        let out = put(out, data_segment(from.address, from.len as u32, from.key));
        put(out, data_segment(to.address, from.len as u32, to.key));
    }
}
