//! Why a request is refused.

use crate::values::OutOfBounds;

/// The longest message, in bytes. [`Transfer::split`](crate::Transfer::split) cuts up longer ones.
pub const MAX_MESSAGE: u64 = 1 << LOG_MAX_MESSAGE;
pub(crate) const LOG_MAX_MESSAGE: u8 = 30;

/// Why a request was not posted. The queue is as it was, and none of the request will happen.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PostError {
    /// The queue has no room. Poll its completion queue and try again: that always helps in the
    /// end. Every other error is permanent, and is reported first.
    #[error("the queue is full; poll its completion queue and try again")]
    Full,
    /// The message is longer than [`MAX_MESSAGE`], or a datagram longer than the MTU.
    #[error("the message is longer than the transport allows (1 GiB; for UD, the MTU)")]
    TooLong,
    /// The request has more slices, inline bytes or elements than the queue was created for.
    #[error("the request has more slices, inline bytes or elements than the queue was made for")]
    TooLarge,
    /// A slice was too short: the remote one for the local bytes, or any for the range cut from it.
    #[error("a slice is too short for the request")]
    OutOfBounds,
    /// An atomic's remote address is not aligned to its size, or its result has another size.
    #[error("an atomic needs an aligned remote word, and a result slice of the word's size")]
    BadAtomic,
    /// A queue with [replay](crate::replay) is full of failed requests, which polling does not free.
    #[error("the queue has failed; take its outstanding requests")]
    Failed,
    /// A DC initiator could not register the word that a fence needs for a target with only relaxed
    /// keys. It cannot happen on a queue that has itself resolved such a destination.
    #[error("the queue cannot register the memory that a fence needs; its `destination` says why")]
    OutOfResources,
}

impl From<OutOfBounds> for PostError {
    #[inline(always)]
    fn from(_: OutOfBounds) -> Self {
        Self::OutOfBounds
    }
}
