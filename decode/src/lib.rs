//! Finds and explains the completions, WQEs, events and firmware commands in a log of ConnectX cards.
//!
//! A log may be as people paste it: wrapped, quoted, coloured, or mixed with other output. One of
//! any length streams in bounded memory.
//!
//! ```
//! use mlx5_decode::{Decoder, Options};
//!
//! let log = "\
//! mlx5: node7: got completion with error:
//! 00000000 00000000 00000000 00000000
//! 00000000 00000000 00000000 00000000
//! 00000000 00000000 00000000 00000000
//! 00000000 00008813 100004d2 00215ad2";
//! let mut records = Vec::new();
//! Decoder::new().read(log.as_bytes(), &Options::new(), |record| records.push(record))?;
//! assert_eq!((records[0].host(), records[0].field("qpn")), (Some("node7"), Some(0x4d2)));
//! assert_eq!(records[0].meaning(), Some("The responder refused access to its memory."));
//! # Ok::<(), mlx5_decode::Error>(())
//! ```

#![forbid(unsafe_code)]

// `text` cleans lines, `scan` finds `rows` and `messages` in them, and `assemble` joins these into
// what is `found`. Most messages of programs are read as a `sentence`. The caller gets what is found
// as a `record`, or `report` prints it.
mod assemble;
mod bare;
mod command;
mod completion;
mod cursor;
mod decoder;
mod dump;
mod echo;
mod errno;
mod error;
mod event;
mod failure;
mod fields;
mod found;
mod health;
mod messages;
mod origin;
mod record;
mod report;
mod rows;
mod scan;
mod sentence;
mod status;
mod text;
mod wqe;

pub use decoder::{Decoder, Input, Options};
pub use error::Error;
pub use mlx5_codegen::Schema;
pub use mlx5_prm::explain::Machine;
pub use mlx5_prm::wqe::Transport;
pub use record::Record;
pub use wqe::QP_TYPES;
