//! One device that talks to itself.

use mlx5::sim::{Fabric, Function, Profile, Quirk};
use mlx5::{Access, Completion, Cq, Device, Pd, Qp, QpBuilder, RecvQueue, Region};

/// A QP that is connected to itself.
#[derive(Debug)]
#[non_exhaustive]
pub struct Loop {
    /// The QP.
    pub qp: Qp,
    /// Its receive queue.
    pub receives: RecvQueue,
    /// Where both complete.
    pub cq: Cq,
    /// One page, with every remote right.
    pub memory: Region,
    /// The protection domain.
    pub pd: Pd,
    /// For faults and reports.
    pub function: Function,
}

impl Loop {
    /// A loop on a new ConnectX-8 of `fabric`, which has [`Quirk::NoUmemKeys`].
    pub fn on(fabric: &Fabric) -> Self {
        let function = fabric.add(Profile::cx8().with_quirk(Quirk::NoUmemKeys));
        Self::of(&Device::on_sim(&function).unwrap(), function)
    }

    /// A loop on a stepped fabric of its own.
    pub fn stepped() -> Self {
        Self::on(&Fabric::stepped(1))
    }

    /// A loop on a device that was opened on `function`.
    pub fn of(device: &Device, function: Function) -> Self {
        let (pd, cq) = (Pd::new(device).unwrap(), Cq::new(device, 1024).unwrap());
        let (qp, receives) = QpBuilder::rc(&pd, &cq).create().unwrap();
        let itself = qp.endpoint();
        let memory = Region::new(&pd, 4096, Access::REMOTE).unwrap();
        Self { qp: qp.connect(&itself).unwrap(), receives, cq, memory, pd, function }
    }

    /// The device.
    pub fn device(&self) -> &Device {
        self.pd.device()
    }

    /// Lets the fabric run until it is idle.
    pub fn run(&self) {
        self.function.fabric().run_until_idle();
    }

    /// Lets the fabric run, and takes the completions, which must all be successes.
    pub fn completions(&mut self) -> Vec<Completion> {
        self.run();
        self.cq.poll().map(Result::unwrap).collect()
    }

    /// Writes nothing, and asks for a completion.
    pub fn ping(&mut self, cookie: u64) {
        let request = mlx5::Request::write((), self.memory.remote());
        self.qp.post(request.cookie(cookie).signalled()).unwrap();
    }
}
