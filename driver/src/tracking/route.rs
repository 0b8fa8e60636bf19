//! Where a queue's receive CQEs go.

use std::sync::{Arc, LazyLock};

use mlx5_prm::{Cqe64, CqeFormat};

use super::Tracker;
use super::lending::Lender;
use crate::ring::{Counter, CqRing};
use crate::tracking::{Completion, Extra, Outcome};
use crate::values::CompletionError;

#[derive(Debug, Clone)]
pub(crate) enum RecvRoute {
    None,
    /// To buffers that the user posted.
    Posted(Arc<Tracker>),
    /// To buffers that the queue owns.
    Lent(Arc<Lender>),
}

impl RecvRoute {
    /// The tracker of the buffers that the user posted, or else one that never has any.
    pub(crate) fn posted(&self) -> &Arc<Tracker> {
        static IDLE: LazyLock<Arc<Tracker>> = LazyLock::new(|| Arc::new(Tracker::cyclic(1, 0)));
        match self {
            Self::Posted(tracker) => tracker,
            Self::None | Self::Lent(_) => &IDLE,
        }
    }

    /// Takes any successful CQE, which is the current one of `ring`.
    #[inline(always)]
    pub(crate) fn succeed(&self, cqe: &Cqe64, ring: &CqRing) -> Outcome<Completion> {
        if let Self::Lent(lender) = self {
            return lender.succeed(cqe, ring);
        }
        if cqe.format() != CqeFormat::PLAIN {
            return Outcome::corrupt(cqe, "it holds data, which its queue did not ask for");
        }
        let done = |cookie| Outcome::Done(Completion { cookie, cqe: *cqe, extra: Extra::None });
        self.posted().complete(Counter::of(cqe)).map_or_else(|| Outcome::stray(cqe), done)
    }

    /// Takes an error CQE.
    #[cold]
    pub(crate) fn fail(&self, cqe: &Cqe64) -> Outcome<Completion> {
        let cookie = match self {
            Self::Lent(lender) => lender.fail(cqe),
            _ => self.posted().complete(Counter::of(cqe)),
        };
        let failed = |cookie| Outcome::Failed(CompletionError::of_receive(cqe).with_cookie(cookie));
        cookie.map_or_else(|| Outcome::stray(cqe), failed)
    }
}
