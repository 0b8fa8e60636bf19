//! What the decoder finds.

use std::borrow::Cow;
use std::fmt::{self, Display, Formatter};

use mlx5_prm::explain::{CommandFailure, CompletionFailure};
use mlx5_prm::{CommandOpcode, Enum};

use super::command::{Mailbox, Refusal};
use super::completion::Completion;
use super::origin::Origin;
use super::wqe::Wqe;

/// Values by the names that the JSON output gives them.
pub(super) type Fields = Vec<(&'static str, u64)>;

/// What a reader should know about how a record was read.
pub(super) type Notes = Vec<Cow<'static, str>>;

#[derive(Debug)]
pub(super) struct Record {
    /// Where it starts in a log.
    pub(super) line: Option<u64>,
    pub(super) origin: Origin,
    pub(super) body: Body,
    pub(super) notes: Notes,
}

#[derive(Debug)]
pub(super) enum Body {
    Cqe(Completion),
    Wqe(Wqe),
    Mailbox(Mailbox),
    Refusal(Refusal),
    /// A command that the firmware did not answer.
    Timeout(CommandOpcode),
    /// Bytes to be read through the layout of this name.
    Layout(String, Vec<u8>),
    /// The header of this kind of dump, with too few rows to read.
    Incomplete(&'static str),
}

/// An error that the library can explain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Failure {
    Completion(CompletionFailure),
    Command(CommandFailure),
}

impl Failure {
    pub(super) fn meaning(&self) -> &'static str {
        match self {
            Self::Completion(failure) => failure.meaning(),
            Self::Command(failure) => failure.meaning(),
        }
    }

    pub(super) fn hints(&self) -> Vec<&'static str> {
        match self {
            Self::Completion(failure) => failure.hints().collect(),
            Self::Command(failure) => failure.hints().collect(),
        }
    }
}

impl Body {
    pub(super) fn kind(&self) -> &'static str {
        match self {
            Self::Cqe(_) => "cqe",
            Self::Wqe(_) => "wqe",
            Self::Mailbox(_) => "command",
            Self::Refusal(_) => "command_failure",
            Self::Timeout(_) => "command_timeout",
            Self::Layout(..) => "layout",
            Self::Incomplete(_) => "incomplete",
        }
    }

    pub(super) fn fields(&self) -> Fields {
        match self {
            Self::Cqe(completion) => completion.fields(),
            Self::Wqe(wqe) => wqe.fields.clone(),
            Self::Mailbox(mailbox) => mailbox.fields(),
            Self::Refusal(refusal) => refusal.fields(),
            Self::Timeout(opcode) => vec![("opcode", opcode.to_u64())],
            Self::Layout(..) | Self::Incomplete(_) => Fields::new(),
        }
    }

    pub(super) fn failure(&self) -> Option<Failure> {
        match self {
            Self::Cqe(completion) => completion.failure.map(Failure::Completion),
            Self::Mailbox(mailbox) => mailbox.refusal()?.failure().map(Failure::Command),
            Self::Refusal(refusal) => refusal.failure().map(Failure::Command),
            _ => None,
        }
    }
}

/// The facts, on one line.
impl Display for Body {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cqe(completion) => completion.fmt(f),
            Self::Wqe(wqe) => write!(f, "WQE {}", wqe.summary),
            Self::Mailbox(mailbox) => mailbox.fmt(f),
            Self::Refusal(refusal) => refusal.fmt(f),
            Self::Timeout(opcode) => write!(f, "command {opcode} got no answer in time"),
            Self::Layout(name, bytes) => write!(f, "{name}, {} bytes", bytes.len()),
            Self::Incomplete(what) => write!(f, "{what} whose rows are missing or damaged"),
        }
    }
}

/// The fields that have a value.
pub(super) fn known<const N: usize>(fields: [(&'static str, Option<u64>); N]) -> Fields {
    let mut known = Fields::with_capacity(N);
    known.extend(fields.into_iter().filter_map(|(name, value)| Some((name, value?))));
    known
}
