//! Commands that the firmware refused.

use core::fmt;

use crate::{CommandOpcode, CommandStatus, Enum};

/// Causes that public reports from real cards found behind particular syndromes. They are not
/// definitions.
const REPORTED: &[(u32, &str)] = &[
    (0x5a_7939, "this syndrome has been seen when the card's BAR had no room for another UAR"),
    (0x65_b500, "this syndrome has been seen when the device had no QPs left"),
    (0xa2_2b82, "this syndrome has been seen for a DC target on a virtual function in LAG mode"),
    (
        0xd6_1c0b,
        "this syndrome has been seen when a send queue's timestamp format did not match the clock's mode",
    ),
];

/// The firmware's refusal of a command.
///
/// ```
/// use mlx5_prm::explain::CommandFailure;
/// use mlx5_prm::{CommandOpcode, CommandStatus};
///
/// let status = CommandStatus::BAD_RESOURCE_STATE;
/// let failure = CommandFailure::new(CommandOpcode::DESTROY_CQ, 0, status, 0x1234);
/// assert_eq!(failure.hints().next(), Some("destroy the queues and keys that use the object first"));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CommandFailure {
    /// The command.
    pub opcode: CommandOpcode,
    /// Its modifier.
    pub op_mod: u16,
    /// The class of the fault.
    pub status: CommandStatus,
    /// Identifies the firmware check that failed. Only the vendor has the list.
    pub syndrome: u32,
}

impl CommandFailure {
    /// Gathers the fields of a command's input and output headers.
    pub const fn new(
        opcode: CommandOpcode,
        op_mod: u16,
        status: CommandStatus,
        syndrome: u32,
    ) -> Self {
        Self { opcode, op_mod, status, syndrome }
    }

    /// What the status says, as a sentence.
    pub fn meaning(&self) -> &'static str {
        self.status.variant().map_or("The status is not a known one.", |variant| variant.doc())
    }

    /// Likely causes, the most specific first.
    pub fn hints(&self) -> impl Iterator<Item = &'static str> + use<> {
        let reported = REPORTED.iter().find(|(syndrome, _)| *syndrome == self.syndrome);
        [reported.map(|report| report.1), self.command_hint(), self.status_hint()]
            .into_iter()
            .flatten()
    }

    fn command_hint(&self) -> Option<&'static str> {
        use CommandOpcode as Op;
        Some(match (self.status, self.opcode) {
            (
                CommandStatus::BAD_PARAM,
                Op::CREATE_QP | Op::CREATE_CQ | Op::CREATE_RMP | Op::CREATE_SQ | Op::CREATE_RQ,
            ) => {
                "a queue size may exceed its `log_max_*` capability, or the memory given for the ring"
            }
            (CommandStatus::BAD_PARAM, Op::CREATE_DCT) => {
                "the device may lack `dct`, or the port, GID index or shared receive queue may not suit a DC target"
            }
            (CommandStatus::BAD_PARAM, Op::CREATE_MKEY) => {
                "the translations may not cover the length, or the key may ask for an access that the device lacks"
            }
            (CommandStatus::BAD_PARAM, Op::INIT2RTR_QP) => {
                "the path may not suit the port: check the MTU, the GID index and, on RoCE, the MAC and UDP source port"
            }
            (CommandStatus::EXCEED_LIMIT, Op::ALLOC_UAR) => {
                "the BAR may be too small for so many doorbell pages; raise `PF_LOG_BAR_SIZE` with `mlxconfig`"
            }
            (
                CommandStatus::BAD_RESOURCE_STATE,
                Op::DESTROY_CQ
                | Op::DEALLOC_PD
                | Op::DESTROY_RMP
                | Op::DESTROY_UMEM
                | Op::DEALLOC_UAR,
            ) => "destroy the queues and keys that use the object first",
            _ => return None,
        })
    }

    fn status_hint(&self) -> Option<&'static str> {
        Some(match self.status {
            CommandStatus::INTERNAL_ERROR => {
                "look for a health report in the kernel's log; the function may need a reset"
            }
            CommandStatus::BAD_OP => {
                "this firmware or function may lack the feature; `mlx5 caps` shows what it has"
            }
            CommandStatus::BAD_PARAM => {
                "compare the command's fields with the limits that `mlx5 caps` shows"
            }
            CommandStatus::BAD_SYS_STATE | CommandStatus::NOT_READY => {
                "the function may be starting, resetting or torn down"
            }
            CommandStatus::BAD_RESOURCE => {
                "an object may have been destroyed already, or made under another user context"
            }
            CommandStatus::RESOURCE_BUSY => "the command may succeed if tried again",
            CommandStatus::EXCEED_LIMIT | CommandStatus::NO_RESOURCES => {
                "objects may be leaking, or the firmware may be short of pages"
            }
            CommandStatus::BAD_QP_STATE => {
                "the QP may have gone into error by itself; query its state"
            }
            CommandStatus::BAD_INPUT_LENGTH | CommandStatus::BAD_OUTPUT_LENGTH => {
                "the command's layout, or the list that follows it, may be shorter than this firmware expects"
            }
            _ => return None,
        })
    }
}

impl fmt::Display for CommandFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { opcode, op_mod, status, syndrome } = self;
        write!(
            f,
            "{opcode} (op_mod {op_mod:#x}) failed with status {status}, syndrome {syndrome:#x}. {}",
            self.meaning()
        )?;
        super::write_hints(f, self.hints())
    }
}

impl core::error::Error for CommandFailure {}
