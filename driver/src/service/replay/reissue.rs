//! From a parsed WQE back to a request.

use mlx5_prm::wqe::{self, Data, SendWqe};
use mlx5_prm::{FenceMode, WqeCtrlSeg, WqeRaddrSeg, u24};

use super::{Fate, KeyMap, Unfinished};
use crate::queue::qp::Qp;
use crate::ring::op::{self, Class, Encode, Operation, Word};
use crate::ring::{Inline, Masked, Request, Ring, Segment};
use crate::tracking::{Flags, Tracking};
use crate::values::{LocalSlice, PostError, Rc, RemoteSlice};

/// Any operation that can go to another connection.
#[derive(Debug, Clone, Copy)]
enum Any {
    Nop(op::Nop),
    Send(op::Send),
    Write(op::Write),
    Read(op::Read),
    Atomic(op::Atomic),
}

macro_rules! whichever {
    ($any:expr, $op:ident => $body:expr) => {
        match $any {
            Any::Nop($op) => $body,
            Any::Send($op) => $body,
            Any::Write($op) => $body,
            Any::Read($op) => $body,
            Any::Atomic($op) => $body,
        }
    };
}

impl Operation for Any {}

impl Encode for Any {
    fn class(&self) -> Class {
        whichever!(self, op => op.class())
    }

    fn control(&self) -> WqeCtrlSeg {
        whichever!(self, op => op.control())
    }

    fn segments(&self) -> usize {
        whichever!(self, op => op.segments())
    }

    fn write(&self, out: &mut [Segment], qpn: u24) {
        whichever!(self, op => op.write(out, qpn));
    }

    fn check(&self, len: u64) -> Result<(), PostError> {
        whichever!(self, op => op.check(len))
    }

    fn is_narrow(&self) -> bool {
        whichever!(self, op => op.is_narrow())
    }

    fn strict_key(&self) -> Option<u32> {
        whichever!(self, op => op.strict_key())
    }

    fn after_fence(self) -> Self {
        if let Self::Write(write) = self { Self::Write(write.after_fence()) } else { self }
    }
}

/// One WQE's request.
#[derive(Debug)]
pub(super) struct Rebuilt {
    op: Any,
    inline: Vec<u8>,
    slices: Vec<LocalSlice>,
    fence: FenceMode,
    solicited: bool,
}

impl Rebuilt {
    pub(super) fn new(wqe: &SendWqe<'_>) -> Result<Self, Fate> {
        let slice = |at: &WqeRaddrSeg| RemoteSlice::new(at.raddr(), wqe.payload_len(), at.rkey());
        let op = match wqe.operation() {
            wqe::Operation::Nop => Any::Nop(op::Nop),
            wqe::Operation::Send { immediate } => Any::Send(op::Send { immediate }),
            wqe::Operation::Write { remote, immediate } => {
                Any::Write(op::Write { remote: slice(remote), immediate })
            }
            wqe::Operation::Read { remote } => Any::Read(op::Read { remote: slice(remote) }),
            wqe::Operation::Atomic { remote, atomic } => {
                Any::Atomic(rebuild_atomic(slice(remote), atomic)?)
            }
            _ => return Err(Fate::NotReplayable),
        };
        let (mut inline, mut slices) = (Vec::new(), Vec::new());
        for data in wqe.data() {
            match data {
                Data::Inline(bytes) => inline.extend(bytes.bytes()),
                Data::Pointer(at) => {
                    slices.push(LocalSlice {
                        address: at.addr(),
                        len: at.length().into(),
                        key: at.lkey(),
                    });
                }
            }
        }
        Ok(Self { op, inline, slices, fence: wqe.control().fm(), solicited: wqe.control().se() })
    }

    fn translate(&mut self, keys: &KeyMap<'_>) -> Option<()> {
        if let Any::Write(op::Write { remote, .. })
        | Any::Read(op::Read { remote })
        | Any::Atomic(op::Atomic { remote, .. }) = &mut self.op
        {
            *remote = keys.find_remote(*remote)?;
        }
        self.slices.iter_mut().try_for_each(|slice| keys.find_local(*slice).map(|new| *slice = new))
    }

    fn request(&self) -> Request<Any, (Inline<'_>, &[LocalSlice])> {
        let request = Request::new(self.op, (Inline(&self.inline), self.slices.as_slice()));
        Request { solicited: self.solicited, ..request.fence_mode(self.fence) }
    }
}

fn rebuild_atomic(remote: RemoteSlice, atomic: wqe::Atomic) -> Result<op::Atomic, Fate> {
    let narrow =
        |Masked { value, mask }: Masked<u64>| Masked { value: value as u32, mask: mask as u32 };
    Ok(match atomic {
        wqe::Atomic::CompareSwap { compare, swap } => {
            op::Atomic::compare_swap(remote, compare, swap)
        }
        wqe::Atomic::FetchAdd { add } => op::Atomic::fetch_add(remote, add),
        wqe::Atomic::MaskedCompareSwap { bytes, compare, compare_mask, swap, swap_mask } => {
            let compare = Masked { value: compare, mask: compare_mask };
            let swap = Masked { value: swap, mask: swap_mask };
            match bytes {
                4 => u32::compare_swap(remote, narrow(compare), narrow(swap)),
                _ => u64::compare_swap(remote, compare, swap),
            }
        }
        wqe::Atomic::MaskedFetchAdd { bytes: 4, add, boundary } => {
            u32::fetch_add(remote, add as u32, boundary as u32)
        }
        wqe::Atomic::MaskedFetchAdd { add, boundary, .. } => u64::fetch_add(remote, add, boundary),
        _ => return Err(Fate::NotReplayable),
    })
}

/// What is left of one request.
#[derive(Debug)]
pub(super) struct Reissue {
    pub(super) request: Unfinished,
    pub(super) fenced: bool,
    /// Whether its connection kept it behind earlier requests without a fence.
    pub(super) in_order: bool,
    /// Never empty.
    pub(super) pieces: Vec<Rebuilt>,
}

impl Reissue {
    /// Gives it the keys of the next connection, and says whether there are such.
    pub(super) fn translate(&mut self, keys: &KeyMap<'_>) -> bool {
        self.pieces.iter_mut().all(|piece| piece.translate(keys).is_some())
    }

    /// Posts all the pieces, or none.
    pub(super) fn post<R: Tracking>(&self, qp: &mut Qp<Rc, R>) -> Result<(), PostError> {
        let signalled = self.request.is_signalled();
        self.pieces.iter().try_for_each(|piece| qp.sender.check(None, &piece.request()))?;
        qp.reserve(self.pieces.len(), signalled)?;
        if self.fenced || (self.in_order && !qp.sender.disorder().is_empty()) {
            qp.fence();
        }
        for (left, piece) in self.pieces.iter().rev().enumerate().rev() {
            let mut request = piece.request();
            if self.fenced {
                request.op = request.op.after_fence();
            }
            match left {
                0 => qp.submit(
                    None,
                    request.cookie(self.request.cookie()).signalled_if(signalled),
                    Flags::NONE,
                    Ring::Now,
                ),
                _ => qp.submit(None, request, Flags::PART, Ring::Later),
            }?;
        }
        Ok(())
    }
}
