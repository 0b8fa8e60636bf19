//! Why decoding stops.

use std::io;

/// Why decoding stopped. The records before the fault have all been given.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The input could not be read, or the output could not be written.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// A line is longer than 1 MiB, or bare bytes are longer than 16 MiB.
    #[error("{0}")]
    TooLong(String),
    /// Bare bytes are damaged, or are too few or too many for what they are said to be.
    #[error("{0}")]
    Malformed(String),
    /// [`Input::Layout`](crate::Input::Layout) names no layout.
    #[error("no layout is named `{0}`")]
    UnknownLayout(String),
    /// The layout cannot be applied to the bytes.
    #[error(transparent)]
    Layout(#[from] mlx5_codegen::Error),
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Names the line that the message is about.
    pub(crate) fn at_line(self, number: u64) -> Self {
        match self {
            Self::TooLong(text) => Self::TooLong(format!("line {number}: {text}")),
            Self::Malformed(text) => Self::Malformed(format!("line {number}: {text}")),
            other => other,
        }
    }
}

/// An [`Error::Malformed`] with a formatted message.
macro_rules! malformed {
    ($($message:tt)*) => { $crate::Error::Malformed(format!($($message)*)) };
}
pub(crate) use malformed;
