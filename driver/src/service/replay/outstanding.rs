//! Reading a failed queue's requests back from its ring.

use std::ops::Range;

use mlx5_prm::wqe::{Operation, SendWqe, Transport};

use crate::queue::qp::Qp;
use crate::ring::op::Class;
use crate::tracking::{Flags, Replay};
use crate::values::{Error, Rc, Result};

/// One WQE of an unfinished request.
#[derive(Debug, Clone)]
pub(super) struct Piece {
    /// Known to parse.
    bytes: Vec<u8>,
    /// Its packets, counted from the first of all that failed.
    pub(super) packets: Range<u64>,
}

impl Piece {
    pub(super) fn wqe(&self) -> SendWqe<'_> {
        SendWqe::parse(&self.bytes, Transport::Rc).expect("it parsed when it was read")
    }
}

/// A request, or a whole scatter list, that had not completed when its queue failed.
///
/// ```
/// fn show(request: &mlx5::replay::Unfinished) {
///     for wqe in request.wqes() {
///         println!("request {}: {wqe}", request.cookie());
///     }
/// }
/// ```
#[derive(Debug, Clone)]
pub struct Unfinished {
    cookie: u64,
    pub(super) fenced: bool,
    /// Never empty.
    pub(super) pieces: Vec<Piece>,
}

impl Unfinished {
    /// The cookie that it was posted with.
    pub fn cookie(&self) -> u64 {
        self.cookie
    }

    /// Whether it asked for a completion.
    pub fn is_signalled(&self) -> bool {
        self.wqes().last().is_some_and(|wqe| wqe.control().ce() == mlx5_prm::CompletionMode::ALWAYS)
    }

    /// Whether it was posted behind a [fence](Qp::fence).
    pub fn is_fenced(&self) -> bool {
        self.fenced
    }

    /// Its WQEs, for those who reissue on another transport: one, or one for each unfinished
    /// element of a scatter list. They have the keys of the failed connection.
    pub fn wqes(&self) -> impl DoubleEndedIterator<Item = SendWqe<'_>> + ExactSizeIterator {
        self.pieces.iter().map(Piece::wqe)
    }
}

/// All that a failed queue had not completed, oldest first, without the driver's own keep-alives
/// and NOPs. Every request before these has succeeded, signalled or not.
///
/// ```
/// use mlx5::replay::Replay;
/// use mlx5::{Qp, Rc};
///
/// /// Without a receipt, nothing is known of them but their cookies.
/// fn give_up(qp: &mut Qp<Rc, Replay>) -> mlx5::Result<Vec<u64>> {
///     Ok(qp.take_outstanding()?.requests().iter().map(|request| request.cookie()).collect())
/// }
/// ```
#[derive(Debug, Clone)]
#[must_use = "these requests complete in no other way"]
pub struct Outstanding {
    pub(super) requests: Vec<Unfinished>,
    /// The sequence number of the first packet of the first WQE that failed.
    pub(super) first_psn: u32,
    pub(super) packets: u64,
    /// Whether a fence followed the last request.
    pub(super) fence_due: bool,
    /// Whether the connection placed data in order.
    pub(super) in_order: bool,
}

impl Outstanding {
    /// The requests.
    pub fn requests(&self) -> &[Unfinished] {
        &self.requests
    }
}

pub(super) fn class_of(wqe: &SendWqe<'_>) -> Class {
    match wqe.operation() {
        Operation::Send { .. } | Operation::SendInvalidate { .. } => Class::Send,
        Operation::Write { .. } => Class::Write,
        Operation::Read { .. } | Operation::Atomic { .. } => Class::Fetch,
        Operation::Nop => Class::Nop,
        _ => Class::Key,
    }
}

impl Qp<Rc, Replay> {
    /// Takes the requests that its failure left unfinished. A second call finds none.
    ///
    /// It must be [drained](Qp::drain) first, which takes polling past the silent flushes. A queue
    /// that still works is drained only when nothing is unfinished, so [fail](Qp::fail) it to move
    /// its traffic.
    ///
    /// # Errors
    ///
    /// [`Busy`](crate::ErrorKind::Busy) if it is not drained, and
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `unsafe` code has overwritten its
    /// ring.
    pub fn take_outstanding(&mut self) -> Result<Outstanding> {
        self.check_drained()?;
        let (progress, end) = (&self.sender.progress, self.sender.ring.index());
        let (mut requests, mut packets) = (Vec::new(), self.tracking.taken);
        let mut request = Unfinished { cookie: 0, fenced: false, pieces: Vec::new() };
        let mut index = progress.first_failed().unwrap_or(end);
        while index != end {
            let (bytes, entry) = (progress.wqe(index), progress.entries.at(index.into()));
            let damaged = |why: &dyn std::fmt::Display| {
                Error::invalid(format!("the send ring was overwritten at index {index}: {why}"))
            };
            let wqe = SendWqe::parse(&bytes, Transport::Rc).map_err(|error| damaged(&error))?;
            if wqe.blocks() > end.wrapping_sub(index) {
                return Err(damaged(&"the WQE runs past the last one posted"));
            }
            index = index.wrapping_add(wqe.blocks());
            let first = packets;
            packets += u64::from(self.tracking.packets(class_of(&wqe), wqe.payload_len()));

            let mark = entry.mark();
            if mark.has(Flags::HIDDEN) && !mark.has(Flags::PART) {
                continue;
            }
            request.fenced |= mark.has(Flags::FENCED);
            request.pieces.push(Piece { bytes, packets: first..packets });
            if !mark.has(Flags::PART) {
                let (fenced, pieces) =
                    (std::mem::take(&mut request.fenced), std::mem::take(&mut request.pieces));
                requests.push(Unfinished { cookie: entry.cookie(), fenced, pieces });
            }
        }
        progress.forget_failure();
        let first_psn = self.tracking.psn.wrapping_sub(packets as u32);
        self.tracking.taken = packets;
        let (fence_due, in_order) =
            (self.sender.take_fence_due(), self.sender.disorder().is_empty());
        Ok(Outstanding { requests, first_psn, packets, fence_due, in_order })
    }
}
