//! What posters and pollers tell each other, and the completions that come of it.

mod buffer;
mod completion;
mod fences;
mod lending;
mod lent;
mod loan;
mod mark;
mod message;
mod outcome;
mod packets;
mod poller;
mod progress;
#[cfg(all(test, mlx5_loom))]
pub(crate) mod protocols;
mod receives;
mod roster;
mod routes;
mod shelf;
mod tags;
mod tracker;

pub use buffer::Buffer;
pub(crate) use buffer::{Place, Stock};
pub use completion::{Completion, CompletionKind, Sender};
pub(crate) use fences::Fences;
pub(crate) use lending::Lender;
pub(crate) use loan::MAX_INBOX_BYTES;
pub(crate) use mark::{Flags, Mark, Serial};
pub use message::Message;
pub use packets::{NoReplay, Replay, Tracking};
pub(crate) use poller::Poller;
pub(crate) use progress::{Failures, SendProgress, Wqes};
pub(crate) use receives::{Receiver, RecvTarget};
pub(crate) use roster::{Roster, Seat};
pub(crate) use shelf::{Geometry, Shelf};
pub(crate) use tags::Tag;
pub(crate) use tracker::{Slot, Tracker, Turn};
