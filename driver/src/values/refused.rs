//! An error that gives back what the call had taken.

use std::fmt;

use super::error::Error;

/// An error from a call that would have used up a queue pair or a buffer, together with that.
pub struct Refused<Q>(Box<(Error, Q)>);

impl<Q> Refused<Q> {
    pub(crate) fn new(error: Error, taken: Q) -> Self {
        Self(Box::new((error, taken)))
    }

    /// Why, and the queue pair or buffer.
    pub fn into_parts(self) -> (Error, Q) {
        *self.0
    }
}

impl<Q> From<Refused<Q>> for Error {
    fn from(refused: Refused<Q>) -> Self {
        refused.into_parts().0
    }
}

impl<Q> fmt::Debug for Refused<Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Refused").field(&self.0.0).finish_non_exhaustive()
    }
}

impl<Q> fmt::Display for Refused<Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.0.fmt(f)
    }
}

impl<Q> std::error::Error for Refused<Q> {}
