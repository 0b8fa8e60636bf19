//! Writing over several connections, and then telling the peer on each.

use mlx5_prm::FenceMode;

use crate::queue::qp::{Qp, Transfer};
use crate::ring::{Payload, Request};
use crate::tracking::Tracking;
use crate::values::{PostError, Rc};

/// One connection's share of a [`put_notify`]: some writes, and a notice that they are done.
///
/// [`QpLane`] is the one for a [`Qp`]. Implement it to mix in a lane of another transport.
pub trait Lane {
    /// Whether the peer sees a notice only after the earlier writes of this lane are in memory.
    fn notice_follows_writes(&self) -> bool;

    /// Checks that [`Lane::put`] and [`Lane::notify`] will both succeed, and posts neither.
    ///
    /// # Errors
    ///
    /// The error that either would give. A permanent one comes before [`PostError::Full`].
    fn check(&mut self) -> Result<(), PostError>;

    /// Posts the writes.
    ///
    /// # Errors
    ///
    /// Those of [`Lane::check`], and none once that has succeeded.
    fn put(&mut self) -> Result<(), PostError>;

    /// Posts the notice; if `fenced`, behind a fence that applies to it alone.
    ///
    /// # Errors
    ///
    /// Those of [`Lane::check`], and none once that has succeeded.
    fn notify(&mut self, fenced: bool) -> Result<(), PostError>;
}

/// So that lanes of different types can go in one list, as `&mut dyn Lane`.
impl<L: Lane + ?Sized> Lane for &mut L {
    fn notice_follows_writes(&self) -> bool {
        L::notice_follows_writes(self)
    }

    fn check(&mut self) -> Result<(), PostError> {
        L::check(self)
    }

    fn put(&mut self) -> Result<(), PostError> {
        L::put(self)
    }

    fn notify(&mut self, fenced: bool) -> Result<(), PostError> {
        L::notify(self, fenced)
    }
}

/// Posts every lane's writes and then its notice, or nothing at all.
///
/// Lanes have no order among themselves, so the peer has all the data once it has every notice.
/// The notices are fenced unless every lane keeps them behind its writes anyway. No fence is left
/// pending for a later write.
///
/// ```
/// use mlx5::{Inline, PostError, Qp, Transfer, put_notify};
///
/// fn spread(qps: &mut [Qp], shares: &[Vec<Transfer>]) -> Result<(), PostError> {
///     let lanes = qps.iter_mut().zip(shares).map(|(qp, share)| qp.lane(share, Inline(b"done"), 1));
///     put_notify(&mut lanes.collect::<Vec<_>>())
/// }
/// ```
///
/// # Errors
///
/// The error of a lane's [`Lane::check`]; nothing has been posted then. It is [`PostError::Full`]
/// only if no lane has a permanent one, so poll the lanes' CQs and call again.
pub fn put_notify(lanes: &mut [impl Lane]) -> Result<(), PostError> {
    // Every lane is asked, so that each full one makes room and a permanent error comes first.
    let refusals = lanes.iter_mut().filter_map(|lane| lane.check().err());
    if let Some(error) = refusals.min_by_key(|&error| error == PostError::Full) {
        return Err(error);
    }
    let fenced = !lanes.iter().all(|lane| lane.notice_follows_writes());
    lanes.iter_mut().try_for_each(|lane| lane.put())?;
    lanes.iter_mut().try_for_each(|lane| lane.notify(fenced))
}

/// The [`Lane`] of a queue pair; see [`Qp::lane`].
#[derive(Debug)]
pub struct QpLane<'a, P, R> {
    qp: &'a mut Qp<Rc, R>,
    elements: &'a [Transfer],
    notice: P,
    cookie: u64,
}

impl<R: Tracking> Qp<Rc, R> {
    /// Describes this queue's share of a [`put_notify`]: `elements` are written, then `notice` is
    /// sent. There is one completion with `cookie`, for all of it. The notice takes a place in the
    /// queue too, so there must be fewer elements than [`Qp::depth`].
    pub fn lane<'a, P: Payload>(
        &'a mut self,
        elements: &'a [Transfer],
        notice: P,
        cookie: u64,
    ) -> QpLane<'a, P, R> {
        QpLane { qp: self, elements, notice, cookie }
    }

    /// Whether the peer sees the completion of a send only after all earlier writes of this queue
    /// are in its memory. A reliable connection promises that at every [`Placement`](crate::Placement).
    pub fn sends_follow_writes(&self) -> bool {
        true
    }
}

impl<P: Payload, R: Tracking> Lane for QpLane<'_, P, R> {
    fn notice_follows_writes(&self) -> bool {
        self.qp.sends_follow_writes()
    }

    fn check(&mut self) -> Result<(), PostError> {
        let sender = &self.qp.sender;
        self.elements.iter().try_for_each(|element| sender.check(None, &element.write()))?;
        sender.check(None, &Request::send(self.notice))?;
        self.qp.reserve(self.elements.len() + 1, true)
    }

    fn put(&mut self) -> Result<(), PostError> {
        self.check()?;
        self.qp.put_parts(self.elements.iter().copied())
    }

    fn notify(&mut self, fenced: bool) -> Result<(), PostError> {
        let fence = match (fenced, !self.qp.sender.disorder().is_empty()) {
            (false, _) => FenceMode::NONE,
            (true, false) => FenceMode::SMALL_AND_FENCE,
            (true, true) => FenceMode::STRONG_ORDERING,
        };
        self.qp.post(Request::send(self.notice).cookie(self.cookie).signalled().fence_mode(fence))
    }
}
