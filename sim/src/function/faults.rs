//! What a test may do to a function's firmware, and ask of it.

use mlx5_prm::HealthSyndrome;

use super::Function;
use crate::fabric::Device;
use crate::firmware::CommandFault;
use crate::refusal::Refusal;

/// What the firmware knows and a card would not tell.
impl Function {
    /// How many objects exist, by kind (`"QP"`, `"CQ"`, `"PD"`, `"umem"`, `"memory key"` ...).
    /// Kinds that have none are left out.
    pub fn objects(&self) -> Vec<(&'static str, usize)> {
        self.with(|device| device.firmware.census())
    }

    /// Why the firmware last refused a command.
    pub fn last_refusal(&self) -> Option<Refusal> {
        self.with(|device| device.firmware.last_refusal())
    }
}

/// Faults of the device.
impl Function {
    /// Plans a fault. It outlasts resets.
    pub fn add_command_fault(&self, fault: CommandFault) {
        self.with(|device| device.firmware.planned_faults().push(fault));
    }

    /// Drops the faults that are still planned, and says how many there were.
    pub fn clear_command_faults(&self) -> usize {
        self.with(|device| std::mem::take(device.firmware.planned_faults()).len())
    }

    /// Runs the commands that have stalled since the last reset. They are read from the driver's
    /// memory afresh and answered there, however long ago the driver gave up.
    pub fn resume_commands(&self) {
        self.drive(|Device { firmware, engine }| firmware.resume_commands(engine));
    }

    /// Makes the firmware die. Its health buffer shows `syndrome` and asks for a reset. Until it
    /// gets one, the health counter stands still and neither commands nor WQEs complete.
    pub fn fail_health(&self, syndrome: HealthSyndrome) {
        self.with(|Device { firmware, engine }| firmware.fail_health(engine, syndrome));
    }

    /// Takes the function off its bus for good. Reads give all ones, writes and resets do nothing,
    /// and it touches no memory.
    pub fn unplug(&self) {
        self.with(|Device { firmware, engine }| firmware.unplug(engine));
    }
}
