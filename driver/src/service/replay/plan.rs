//! Deciding what became of each unfinished request.

use std::collections::VecDeque;

use mlx5_prm::u24;
use mlx5_prm::wqe::Operation;

use super::outstanding::{Piece, class_of};
use super::reissue::{Rebuilt, Reissue};
use super::{Fate, KeyMap, Outstanding, Receipt, Unfinished};
use crate::queue::qp::Qp;
use crate::ring::op::Class;
use crate::tracking::Tracking;
use crate::values::{Error, PostError, Rc, Result};

/// Each unfinished request, either settled or ready to be posted again.
///
/// ```
/// use mlx5::replay::{Fate, Plan};
///
/// /// Whether the failure has cost nothing but time.
/// fn is_whole(plan: &Plan) -> bool {
///     plan.settled().all(|(_, fate)| fate == Fate::Delivered)
/// }
/// ```
#[derive(Debug)]
#[must_use = "these requests complete in no other way"]
pub struct Plan {
    settled: Vec<(Unfinished, Fate)>,
    pending: VecDeque<Reissue>,
    fence_due: bool,
}

impl Outstanding {
    /// Sorts the requests by the peer's receipt.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] if the receipt lies outside the packets of these requests, and so
    /// is another connection's.
    pub fn plan(&self, receipt: Receipt, keys: &KeyMap<'_>) -> Result<Plan> {
        // The peer has all that completed, and is less than 2^24 packets further.
        let arrived = u64::from(u24::extract_u32(receipt.0.wrapping_sub(self.first_psn), 0));
        if arrived > self.packets || u24::try_new(receipt.0).is_err() {
            let (first, count) = (u24::extract_u32(self.first_psn, 0), self.packets);
            return Err(Error::invalid(format!(
                "receipt {:#x} is not of this connection, which has {count} packets outstanding \
                 from PSN {first:#x}",
                receipt.0
            )));
        }
        // Reads before this request may find other bytes now, or a peer that has moved on.
        let changes = |piece: &Piece| piece.packets.start < arrived && !is_harmless(piece);
        let last_change =
            self.requests.iter().rposition(|request| request.pieces.iter().any(changes));

        let mut plan = Plan { settled: Vec::new(), pending: VecDeque::new(), fence_due: false };
        for (position, request) in self.requests.iter().enumerate() {
            let overtaken = last_change.is_some_and(|last| position < last);
            let rest = rest_of(request, arrived, overtaken, plan.pending.is_empty());
            let (request, fenced, in_order) = (request.clone(), request.fenced, self.in_order);
            match rest {
                Ok(pieces) => plan.add(Reissue { request, fenced, in_order, pieces }, keys),
                Err(fate) => plan.settle(request, fenced, fate),
            }
        }
        plan.fence_due |= self.fence_due;
        Ok(plan)
    }
}

/// Whether the peer is the same after it as before.
fn is_harmless(piece: &Piece) -> bool {
    piece.packets.is_empty() || matches!(piece.wqe().operation(), Operation::Read { .. })
}

/// What is left to post of a request, when the first `arrived` packets have reached the peer.
/// It `is_first` if nothing before it is to be posted again.
fn rest_of(
    request: &Unfinished,
    arrived: u64,
    overtaken: bool,
    is_first: bool,
) -> Result<Vec<Rebuilt>, Fate> {
    let mut rest = Vec::new();
    for piece in &request.pieces {
        let (wqe, is_there) = (piece.wqe(), piece.packets.end <= arrived);
        match class_of(&wqe) {
            Class::Send | Class::Write if is_there => continue,
            // An empty list says only that those before it are done.
            Class::Nop if is_first => continue,
            Class::Fetch if overtaken || (is_there && !is_harmless(piece)) => {
                return Err(Fate::Unknowable);
            }
            _ => rest.push(Rebuilt::new(&wqe)?),
        }
    }
    if rest.is_empty() { Err(Fate::Delivered) } else { Ok(rest) }
}

impl Plan {
    /// The requests that are not reissued, oldest first. This is their only completion.
    ///
    /// Whatever their fates, the requests after them are still reissued. If that is wrong, as for
    /// the notice of an unmapped write or the write of an unknowable result, drop the plan and fail
    /// all that are [pending](Plan::pending).
    pub fn settled(&self) -> impl ExactSizeIterator<Item = (&Unfinished, Fate)> {
        self.settled.iter().map(|(request, fate)| (request, *fate))
    }

    /// The requests that have yet to be reissued, oldest first.
    pub fn pending(&self) -> impl ExactSizeIterator<Item = &Unfinished> {
        self.pending.iter().map(|reissue| &reissue.request)
    }

    /// Posts the pending requests in order, with their cookies, flags and fences. Post nothing
    /// else to `qp` until this has succeeded. If the failed connection placed data in order and
    /// `qp` may not, every request is fenced.
    ///
    /// # Errors
    ///
    /// After [`PostError::Full`], poll the CQ of `qp` and call again. After
    /// [`PostError::Failed`], see [`Plan::append`]. Any other error means that `qp` is too small for
    /// the first pending request.
    pub fn reissue<R: Tracking>(&mut self, qp: &mut Qp<Rc, R>) -> Result<(), PostError> {
        while let Some(next) = self.pending.front() {
            next.post(qp)?;
            self.pending.pop_front();
        }
        if std::mem::take(&mut self.fence_due) {
            qp.fence();
        }
        Ok(())
    }

    /// For a second failure: adds what `interrupted` had yet to reissue when its queue failed too.
    /// This must be the plan for that queue, made with the same `keys`. Read
    /// [`Plan::settled`] afterwards; it does not repeat those of `interrupted`.
    ///
    /// ```
    /// use mlx5::replay::{KeyMap, Plan, Receipt, Replay};
    /// use mlx5::{Qp, Rc};
    ///
    /// fn plan_again(
    ///     spare: &mut Qp<Rc, Replay>,
    ///     interrupted: Plan,
    ///     receipt: Receipt,
    ///     spare_to_next: &KeyMap<'_>,
    /// ) -> mlx5::Result<Plan> {
    ///     let mut plan = spare.take_outstanding()?.plan(receipt, spare_to_next)?;
    ///     plan.append(interrupted, spare_to_next);
    ///     Ok(plan)
    /// }
    /// ```
    pub fn append(&mut self, interrupted: Self, keys: &KeyMap<'_>) {
        interrupted.pending.into_iter().for_each(|reissue| self.add(reissue, keys));
        self.fence_due |= interrupted.fence_due;
    }

    fn add(&mut self, mut reissue: Reissue, keys: &KeyMap<'_>) {
        if reissue.translate(keys) {
            reissue.fenced |= std::mem::take(&mut self.fence_due);
            self.pending.push_back(reissue);
        } else {
            self.settle(reissue.request, reissue.fenced, Fate::Unmapped);
        }
    }

    /// The next request that is posted inherits its fence.
    fn settle(&mut self, request: Unfinished, fenced: bool, fate: Fate) {
        self.fence_due |= fenced;
        self.settled.push((request, fate));
    }
}
