//! Operations with a part that belongs to their transport: XRC's queue, and DC's stream.

use mlx5_prm::{WqeCtrlSeg, WqeXrcSeg, u24};

use super::encode::{Class, Encode, Operation};
use super::{Segment, put};
use crate::values::PostError;

/// The methods that a wrapper leaves to the operation within.
macro_rules! as_within {
    () => {
        #[inline(always)]
        fn class(&self) -> Class {
            self.op.class()
        }

        #[inline(always)]
        fn check(&self, len: u64) -> Result<(), PostError> {
            self.op.check(len)
        }

        #[inline(always)]
        fn is_narrow(&self) -> bool {
            self.op.is_narrow()
        }

        #[inline(always)]
        fn after_fence(self) -> Self {
            Self { op: self.op.after_fence(), ..self }
        }
    };
}

/// An operation for one of the peer's XRC queues; see [`raw::to_xrc_srq`](crate::raw::to_xrc_srq).
#[derive(Debug, Clone, Copy)]
pub struct ToXrcSrq<O> {
    pub(crate) op: O,
    pub(crate) srq: u24,
}

impl<O: Operation> Operation for ToXrcSrq<O> {}

/// It has no `strict_key`, as a draft looks for the remote key where other transports have it. So
/// whoever posts it behind a fence must call `after_fence` first.
impl<O: Operation> Encode for ToXrcSrq<O> {
    as_within!();

    #[inline(always)]
    fn control(&self) -> WqeCtrlSeg {
        self.op.control()
    }

    #[inline(always)]
    fn segments(&self) -> usize {
        1 + self.op.segments()
    }

    #[inline(always)]
    fn write(&self, out: &mut [Segment], qpn: u24) {
        self.op.write(put(out, WqeXrcSeg::new().with_xrc_srqn(self.srq)), qpn);
    }
}

/// An operation on one of a DC initiator's streams; see [`raw::on_stream`](crate::raw::on_stream).
#[derive(Debug, Clone, Copy)]
pub struct OnStream<O> {
    pub(crate) op: O,
    pub(crate) stream: u16,
}

impl<O: Operation> Encode for OnStream<O> {
    as_within!();

    #[inline(always)]
    fn control(&self) -> WqeCtrlSeg {
        self.op.control().with_dci_stream_channel_id(self.stream)
    }

    #[inline(always)]
    fn segments(&self) -> usize {
        self.op.segments()
    }

    #[inline(always)]
    fn write(&self, out: &mut [Segment], qpn: u24) {
        self.op.write(out, qpn);
    }

    #[inline(always)]
    fn strict_key(&self) -> Option<u32> {
        self.op.strict_key()
    }
}

impl<O: Operation> Operation for OnStream<O> {}
