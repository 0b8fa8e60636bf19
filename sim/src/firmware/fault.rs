//! Faults of the device itself.

use mlx5_prm::{BitSet, CommandIn, CommandOpcode, CommandSlot, CommandStatus, HealthSyndrome, u3};

use super::Firmware;
use crate::engine::Engine;
use crate::log::header;
use crate::refusal::{Refusal, Result};

/// Something that goes wrong with a command, for
/// [`Function::add_command_fault`](crate::Function::add_command_fault).
///
/// It strikes the next command, once, unless told otherwise:
///
/// ```
/// use mlx5_prm::{CommandOpcode, CommandStatus};
/// use mlx5_sim::{CommandFault, Fabric, Profile};
///
/// let function = Fabric::stepped(1).add(Profile::cx7());
/// let third_qp = CommandFault::refuse(CommandStatus::NO_RESOURCES)
///     .only(CommandOpcode::CREATE_QP)
///     .after(2);
/// function.add_command_fault(third_qp);
/// assert_eq!(function.clear_command_faults(), 1);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct CommandFault {
    /// Without one, the command stalls.
    status: Option<CommandStatus>,
    opcode: Option<CommandOpcode>,
    spared: u32,
    repeats: bool,
}

impl CommandFault {
    /// The command does nothing and fails with `status`.
    ///
    /// # Panics
    /// If `status` is `OK`.
    pub fn refuse(status: CommandStatus) -> Self {
        assert_ne!(status, CommandStatus::OK, "a refusal needs a status that says so");
        Self { status: Some(status), ..Self::stall() }
    }

    /// The firmware keeps the command until
    /// [`Function::resume_commands`](crate::Function::resume_commands), or for ever.
    pub fn stall() -> Self {
        Self { status: None, opcode: None, spared: 0, repeats: false }
    }

    /// Overlooks commands with other opcodes.
    pub fn only(self, opcode: CommandOpcode) -> Self {
        Self { opcode: Some(opcode), ..self }
    }

    /// First lets this many commands pass.
    pub fn after(self, spared: u32) -> Self {
        Self { spared, ..self }
    }

    /// Strikes every later command as well.
    pub fn repeated(self) -> Self {
        Self { repeats: true, ..self }
    }
}

#[derive(Debug, Default)]
pub(super) struct Faults {
    /// These outlast a reset, so that they can strike while a driver starts.
    pub(super) planned: Vec<CommandFault>,
    /// Slots of the command queue.
    stalled: BitSet<CommandSlot, 32>,
    resuming: bool,
    /// The firmware has stopped, until the next reset.
    pub(super) dead: bool,
    pub(super) removed: bool,
}

impl Faults {
    /// Whether a command may run; `None` if it stalls.
    pub(super) fn admit(&mut self, slot: CommandSlot, input: &[u8]) -> Option<Result> {
        let opcode = header::<CommandIn>(input).opcode();
        let mut struck = None;
        self.planned.retain_mut(|fault| {
            if self.resuming || fault.opcode.is_some_and(|only| only != opcode) {
                return true;
            } else if fault.spared > 0 || struck.is_some() {
                fault.spared = fault.spared.saturating_sub(1);
                return true;
            }
            struck = Some(fault.status);
            fault.repeats
        });
        match struck {
            None => Some(Ok(())),
            Some(Some(status)) => Some(Err(Refusal::new(status, "an injected fault"))),
            Some(None) => {
                self.stalled = self.stalled.with(slot);
                None
            }
        }
    }
}

impl Firmware {
    pub(crate) fn planned_faults(&mut self) -> &mut Vec<CommandFault> {
        &mut self.faults.planned
    }

    pub(crate) fn resume_commands(&mut self, engine: &mut Engine) {
        let slots = std::mem::take(&mut self.faults.stalled);
        self.faults.resuming = true;
        self.ring_commands(engine, slots);
        self.faults.resuming = false;
    }

    pub(crate) fn fail_health(&mut self, engine: &mut Engine, syndrome: HealthSyndrome) {
        /// Linux's level for "critical".
        const SEVERITY: u3 = u3::new(2);
        let report = self.segment.health_buffer_mut();
        *report =
            report.with_synd(syndrome).with_rfr(true).with_valid(true).with_severity(SEVERITY);
        self.segment.set_health_syndrome(syndrome.raw());
        self.faults.dead = true;
        engine.set_halted(true);
    }

    pub(crate) fn unplug(&mut self, engine: &mut Engine) {
        (self.faults.dead, self.faults.removed) = (true, true);
        engine.set_halted(true);
        engine.dma_mut().set_bus_master(false);
    }
}
