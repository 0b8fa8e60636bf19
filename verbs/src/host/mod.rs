//! What `mlx5 run` has set up for this process, and what the library tells its user.
//!
//! The program passes its options in environment variables, which child processes inherit.
//!
//! | `MLX5_RUN_` | Holds |
//! |---|---|
//! | `DEVICES` | A line for each device: its name in verbs, its name under `/dev/infiniband` and the name that the driver opens, with a space between them |
//! | `ROOT` | The folder that stands in for `/sys` and `/dev` |
//! | `FINDINGS` | With `--strict`, the file that gets a line for each violation and leak |
//! | `DROP`, `DUPLICATE`, `DELAY`, `CORRUPT`, `CUT_AFTER`, `REORDER`, `SEED`, `PCAP`, `TRACE` | The options of those names |

mod card;
mod exit;
mod ledger;
mod network;
mod process;
mod report;

use std::ffi::OsString;

pub(crate) use card::{Card, cards};
pub(crate) use exit::at_exit;
pub(crate) use ledger::{gone, made};
pub(crate) use network::hasten;
pub(crate) use process::{PerProcess, lock, shielded, without_signals};
pub(crate) use report::{failed_completion, note};

/// The value of `MLX5_RUN_` and `name`.
pub(crate) fn setting(name: &str) -> Option<OsString> {
    std::env::var_os(format!("MLX5_RUN_{name}"))
}
