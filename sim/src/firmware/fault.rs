//! Faults of the device itself.

use mlx5_prm::{CommandIn, CommandOpcode, CommandStatus, HealthSyndrome, u3};

use super::refusal::{Refusal, Result};
use crate::Function;
use crate::function::Device;
use crate::log::header;

/// Something that goes wrong with a command, for [`Function::add_command_fault`].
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

    /// The firmware keeps the command until [`Function::resume_commands`], or for ever.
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
    stalled: u32,
    resuming: bool,
    /// The firmware has stopped, until the next reset.
    pub(super) dead: bool,
    pub(super) removed: bool,
}

impl Faults {
    /// Whether a command may run; `None` if it stalls.
    pub(super) fn admit(&mut self, slot: u32, input: &[u8]) -> Option<Result> {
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
                self.stalled |= 1 << slot;
                None
            }
        }
    }
}

/// Faults of the device.
impl Function {
    /// Plans a fault. It outlasts resets.
    pub fn add_command_fault(&self, fault: CommandFault) {
        self.with(|device| device.firmware.faults.planned.push(fault));
    }

    /// Drops the faults that are still planned, and says how many there were.
    pub fn clear_command_faults(&self) -> usize {
        self.with(|device| std::mem::take(&mut device.firmware.faults.planned).len())
    }

    /// Runs the commands that have stalled since the last reset. They are read from the driver's
    /// memory afresh and answered there, however long ago the driver gave up.
    pub fn resume_commands(&self) {
        self.drive(|Device { firmware, engine }| {
            let slots = std::mem::take(&mut firmware.faults.stalled);
            firmware.faults.resuming = true;
            firmware.ring_commands(engine, slots);
            firmware.faults.resuming = false;
        });
    }

    /// Makes the firmware die. Its health buffer shows `syndrome` and asks for a reset. Until it
    /// gets one, the health counter stands still and neither commands nor WQEs complete.
    pub fn fail_health(&self, syndrome: HealthSyndrome) {
        /// Linux's level for "critical".
        const SEVERITY: u3 = u3::new(2);
        self.with(|Device { firmware, engine }| {
            let report = firmware.segment.health_buffer_mut();
            *report =
                report.with_synd(syndrome).with_rfr(true).with_valid(true).with_severity(SEVERITY);
            firmware.segment.set_health_syndrome(syndrome.raw());
            firmware.faults.dead = true;
            engine.set_halted(true);
        });
    }

    /// Takes the function off its bus for good. Reads give all ones, writes and resets do nothing,
    /// and it touches no memory.
    pub fn unplug(&self) {
        self.with(|Device { firmware, engine }| {
            (firmware.faults.dead, firmware.faults.removed) = (true, true);
            engine.set_halted(true);
            engine.dma_mut().set_bus_master(false);
        });
    }
}
