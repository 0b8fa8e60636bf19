//! Why a command failed.

use std::fmt;

use mlx5_prm::CommandStatus;

pub(crate) type Result<T = (), E = Refusal> = std::result::Result<T, E>;

/// The firmware's refusal of a command, with the reason that a card keeps to itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    status: CommandStatus,
    reason: &'static str,
    /// Where a card's is known.
    syndrome: Option<u32>,
}

impl Refusal {
    pub(crate) const fn new(status: CommandStatus, reason: &'static str) -> Self {
        Self { status, reason, syndrome: None }
    }

    /// With the syndrome that a card gave in the same case.
    pub(crate) const fn as_seen(self, syndrome: u32) -> Self {
        Self { syndrome: Some(syndrome), ..self }
    }

    /// A parameter is out of range or not supported.
    pub(crate) const fn bad(reason: &'static str) -> Self {
        Self::new(CommandStatus::BAD_PARAM, reason)
    }

    /// The opcode or its modifier is not supported.
    pub(crate) const fn unsupported(reason: &'static str) -> Self {
        Self::new(CommandStatus::BAD_OP, reason)
    }

    /// The status in the command's output.
    pub fn status(&self) -> CommandStatus {
        self.status
    }

    /// The syndrome in the command's output. As on a card it identifies the check that failed.
    /// Few of a card's are known; the others are 24 bits of the FNV-1a hash of the reason.
    pub fn syndrome(&self) -> u32 {
        let step = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        self.syndrome.unwrap_or_else(|| self.reason.bytes().fold(0x811c_9dc5, step) >> 8)
    }

    /// What was wrong, naming the field or capability.
    pub fn reason(&self) -> &'static str {
        self.reason
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, syndrome {:#x}: {}", self.status, self.syndrome(), self.reason)
    }
}

/// Refuses with `BAD_PARAM` unless `holds`.
pub(crate) fn require(holds: bool, otherwise: &'static str) -> Result {
    require_or(holds, CommandStatus::BAD_PARAM, otherwise)
}

pub(crate) fn require_or(holds: bool, status: CommandStatus, otherwise: &'static str) -> Result {
    if holds { Ok(()) } else { Err(Refusal::new(status, otherwise)) }
}
