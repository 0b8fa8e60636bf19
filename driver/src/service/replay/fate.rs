//! What can become of an unfinished request, other than being posted again.

/// Why a request is not reissued.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fate {
    /// It succeeded, and only its acknowledgement was lost.
    Delivered,
    /// Its result is lost: it is an atomic that has been applied, or a read whose bytes later
    /// requests may have changed. Its result buffers hold anything.
    Unknowable,
    /// It has failed: it names memory that the [`KeyMap`](super::KeyMap) lacks.
    Unmapped,
    /// It changes a key or closes a window, which belong to the old connection. A change of a
    /// local key may or may not have been made.
    NotReplayable,
}
