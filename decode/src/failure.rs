//! What a failure means, where to look, and what usually causes it.

use mlx5_prm::explain::{CommandFailure, CompletionFailure, Machine};

/// An error that the library can explain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    Completion(CompletionFailure),
    Command(CommandFailure),
    /// A refusal whose status the log lacks. It gets the hints of the commonest status.
    Refused(CommandFailure),
    Other(Explanation),
}

/// The explanation of a failure that only logs report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Explanation {
    pub(crate) meaning: &'static str,
    pub(crate) machine: Machine,
    pub(crate) hints: &'static [&'static str],
}

impl Explanation {
    pub(crate) const fn local(meaning: &'static str, hints: &'static [&'static str]) -> Self {
        Self { meaning, machine: Machine::Local, hints }
    }
}

pub(crate) const NO_ANSWER: Explanation = Explanation::local(
    "The firmware did not answer in time.",
    &["look for a health report in the kernel's log; the function may need a reset"],
);

impl Failure {
    pub(crate) fn meaning(&self) -> &'static str {
        match self {
            Self::Completion(failure) => failure.meaning(),
            Self::Command(failure) => failure.meaning(),
            Self::Refused(_) => "The firmware refused the command; the log lacks its status.",
            Self::Other(explanation) => explanation.meaning,
        }
    }

    pub(crate) fn machine(&self) -> Machine {
        match self {
            Self::Completion(failure) => failure.machine(),
            Self::Command(_) | Self::Refused(_) => Machine::Local,
            Self::Other(explanation) => explanation.machine,
        }
    }

    pub(crate) fn hints(&self) -> Vec<&'static str> {
        match self {
            Self::Completion(failure) => failure.hints().collect(),
            Self::Command(failure) | Self::Refused(failure) => failure.hints().collect(),
            Self::Other(explanation) => explanation.hints.into(),
        }
    }
}
