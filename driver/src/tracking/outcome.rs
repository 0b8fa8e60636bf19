//! What one CQE comes to.

use mlx5_prm::Cqe64;

use crate::values::CompletionError;

/// What one CQE comes to.
#[derive(Debug)]
pub(crate) enum Outcome<T> {
    Done(T),
    Failed(CompletionError),
    /// Nothing that the user is to see.
    Silent,
}

impl<T> Outcome<T> {
    #[cold]
    pub(crate) fn corrupt(cqe: &Cqe64, why: &'static str) -> Self {
        Self::Failed(CompletionError::corrupt(cqe, why))
    }

    pub(crate) fn stray(cqe: &Cqe64) -> Self {
        Self::corrupt(cqe, "it names no outstanding WQE")
    }

    #[inline(always)]
    pub(crate) fn map<U>(self, done: impl FnOnce(T) -> U) -> Outcome<U> {
        match self {
            Self::Done(value) => Outcome::Done(done(value)),
            Self::Failed(error) => Outcome::Failed(error),
            Self::Silent => Outcome::Silent,
        }
    }
}
