//! What an error code means, which machine to look at, and what usually causes it.
//!
//! A meaning is what the code says. A hint is a likely cause, and may not be this failure's.
//! `Display` gives the facts on one line; with `{:#}` the hints follow, one to a line.
//!
//! ```
//! use mlx5_prm::CqeSyndrome;
//! use mlx5_prm::explain::{CompletionFailure, Machine};
//!
//! let failure = CompletionFailure::from_syndrome(CqeSyndrome::REMOTE_OP_ERR).with_vendor_syndrome(0x89);
//! assert_eq!(failure.machine(), Machine::Peer);
//! assert!(format!("{failure:#}").contains("hint: "));
//! ```

mod command;
mod completion;

use core::fmt;

pub use command::CommandFailure;
pub use completion::{CompletionFailure, Machine};

fn write_hints(
    f: &mut fmt::Formatter<'_>,
    mut hints: impl Iterator<Item = &'static str>,
) -> fmt::Result {
    if !f.alternate() {
        return Ok(());
    }
    hints.try_for_each(|hint| write!(f, "\nhint: {hint}"))
}
