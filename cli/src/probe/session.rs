//! A device that is opened afresh whenever it has failed, so that one failure hides nothing else.

use mlx5::{Device, Result};

pub(super) struct Session<F> {
    open: F,
    device: Option<Device>,
}

impl<F: Fn() -> Result<Device>> Session<F> {
    pub(super) fn new(open: F) -> Self {
        Self { open, device: None }
    }

    pub(super) fn device(&mut self) -> Result<Device> {
        // A function has one driver at a time, so the failed device goes first.
        let healthy = self.device.take().filter(|device| device.health().is_ok());
        let device = healthy.map_or_else(&self.open, Ok)?;
        Ok(self.device.insert(device).clone())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use mlx5::OpenOptions;
    use mlx5::prm::CommandOpcode;
    use mlx5::sim::{CommandFault, Fabric, Profile};
    use mlx5_selftest::probe::{Experiment, Probe, Verdict};

    use super::*;

    #[test]
    fn firmware_that_hangs_in_one_experiment_is_reset_for_the_next() {
        let function = Fabric::threaded().add(Profile::cx8());
        let options = OpenOptions::new().command_timeout(Duration::from_millis(200));
        let mut session = Session::new(|| options.on_sim(&function));
        function.add_command_fault(CommandFault::stall().only(CommandOpcode::CREATE_RMP));
        let experiment = Experiment::named("srq_events").unwrap();
        let [first, second] =
            [(); 2].map(|()| Probe::new().run(experiment, &session.device().unwrap(), None));
        assert!(
            first.verdict == Verdict::Differed && first.detail.contains("CREATE_RMP"),
            "{first:?}"
        );
        assert_eq!(second.verdict, Verdict::Held, "{second:?}");
    }
}
