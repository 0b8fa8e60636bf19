//! What posters and pollers tell each other, and the completions that come of it.

mod completion;
mod lending;
mod message;
mod outcome;
mod packets;
mod progress;
mod route;
mod tracker;

pub(crate) use completion::Extra;
pub use completion::{Completion, CompletionKind, Sender};
pub(crate) use lending::{Geometry, Lender};
pub use message::Message;
pub(crate) use outcome::Outcome;
pub use packets::{NoReplay, Replay, Tracking};
pub(crate) use progress::{Mark, SendProgress};
pub(crate) use route::RecvRoute;
pub(crate) use tracker::{Tracker, Turn};
