//! The data segments that end a send WQE.

use super::{Error, Wrapped};
use crate::{WqeDataSeg, WqeInlineSeg};

impl WqeDataSeg {
    /// The buffer's length as the device reads it: a `byte_count` of 0 means 2 GiB.
    pub const fn length(&self) -> u32 {
        match self.byte_count().get() {
            0 => 1 << 31,
            count => count,
        }
    }
}

/// One piece of a WQE's payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Data<'a> {
    /// Bytes held in the WQE.
    Inline(Wrapped<'a>),
    /// A buffer in local memory.
    Pointer(&'a WqeDataSeg),
}

impl Data<'_> {
    /// The piece's length in bytes.
    pub fn length(&self) -> u32 {
        match self {
            Self::Inline(bytes) => bytes.len() as u32,
            Self::Pointer(segment) => segment.length(),
        }
    }
}

/// The pieces of a WQE's payload, in order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DataSegments<'a>(Wrapped<'a>);

impl<'a> DataSegments<'a> {
    /// Checks every segment, so that iterating cannot fail.
    pub(super) fn parse(bytes: Wrapped<'a>) -> Result<Self, Error> {
        let mut trial = Self(bytes);
        while !trial.0.is_empty() {
            trial.step()?;
        }
        Ok(Self(bytes))
    }

    fn step(&mut self) -> Result<Data<'a>, Error> {
        let header: &WqeInlineSeg = self.0.peek()?;
        if !header.is_inline() {
            return self.0.take().map(Data::Pointer);
        }
        let length = header.byte_count().get().value().into();
        self.0.take_inline(WqeInlineSeg::DATA.byte_offset(), length).map(Data::Inline)
    }
}

impl<'a> Iterator for DataSegments<'a> {
    type Item = Data<'a>;

    fn next(&mut self) -> Option<Data<'a>> {
        self.step().ok()
    }
}
