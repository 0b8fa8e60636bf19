//! Devices, their events and memory, and their failures: the `pci` back end on the model.

#![allow(unsafe_code)]

mod events;
mod faults;
mod keys;
mod memory;
mod open;
mod raw;

use std::time::Duration;

use mlx5::sim::{Fabric, Function, Profile};
use mlx5::{Access, Completion, Cq, Device, Pd, Qp, QpBuilder, RecvQueue, Region};

/// Longer than anything that is going to happen takes.
const LONG: Option<Duration> = Some(Duration::from_secs(60));
const NOW: Option<Duration> = Some(Duration::ZERO);

/// A QP that is connected to itself.
struct Loop {
    qp: Qp,
    receives: RecvQueue,
    cq: Cq,
    memory: Region,
    pd: Pd,
    function: Function,
}

impl Loop {
    fn on(fabric: &Fabric) -> Self {
        let function = fabric.add(Profile::cx8());
        Self::of(&Device::on_sim(&function).unwrap(), function)
    }

    fn stepped() -> Self {
        Self::on(&Fabric::stepped(1))
    }

    fn of(device: &Device, function: Function) -> Self {
        let (pd, cq) = (Pd::new(device).unwrap(), Cq::new(device, 1024).unwrap());
        let (qp, receives) = QpBuilder::rc(&pd, &cq).create().unwrap();
        let itself = qp.endpoint();
        let memory = Region::new(&pd, 4096, Access::REMOTE).unwrap();
        Self { qp: qp.connect(&itself).unwrap(), receives, cq, memory, pd, function }
    }

    fn device(&self) -> &Device {
        self.pd.device()
    }

    fn run(&self) {
        self.function.fabric().run_until_idle();
    }

    fn completions(&mut self) -> Vec<Completion> {
        self.run();
        self.cq.poll().map(Result::unwrap).collect()
    }

    /// Writes nothing, and asks for a completion.
    fn ping(&mut self, cookie: u64) {
        let request = mlx5::Request::write((), self.memory.remote());
        self.qp.post(request.cookie(cookie).signalled()).unwrap();
    }
}

#[track_caller]
fn assert_refused<T>(result: mlx5::Result<T>, words: &str) {
    let text = result.err().unwrap_or_else(|| panic!("no error about {words}")).to_string();
    assert!(text.contains(words), "`{words}` is not in: {text}");
}
