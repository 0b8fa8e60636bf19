//! What one CQE comes to.

use mlx5_prm::Cqe64;

use crate::values::CompletionError;

/// What one CQE comes to.
#[derive(Debug)]
pub(super) enum Outcome<T> {
    Done(T),
    Failed(CompletionError),
    /// Nothing that the user is to see.
    Silent,
    /// It needs something that another thread is using. Nothing has changed, and the poller
    /// leaves the CQE for its next poll rather than wait.
    Later,
}

impl<T> Outcome<T> {
    #[cold]
    pub(super) fn corrupt(cqe: &Cqe64, why: &'static str) -> Self {
        Self::Failed(CompletionError::corrupt(cqe, why))
    }

    pub(super) fn stray(cqe: &Cqe64) -> Self {
        Self::corrupt(cqe, "it names no outstanding WQE")
    }

    #[inline(always)]
    pub(super) fn and_then<U>(self, done: impl FnOnce(T) -> Outcome<U>) -> Outcome<U> {
        match self {
            Self::Done(value) => done(value),
            Self::Failed(error) => Outcome::Failed(error),
            Self::Silent => Outcome::Silent,
            Self::Later => Outcome::Later,
        }
    }

    #[inline(always)]
    pub(super) fn map<U>(self, done: impl FnOnce(T) -> U) -> Outcome<U> {
        self.and_then(|value| Outcome::Done(done(value)))
    }

    /// Gives an error the context of the queue that it belongs to.
    pub(super) fn in_context(self, context: u64) -> Self {
        match self {
            Self::Failed(error) => Self::Failed(error.with_context(context)),
            other => other,
        }
    }
}
