//! The parts of the benchmark, and the nodes that they run on.

mod meter;
mod scale;
mod soak;
mod speed;

use mlx5::sim::{Fabric, Function, Profile};
use mlx5::{Access, Cq, Device, Pd, Qp, QpBuilder, Region, Unconnected};

pub(crate) type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A function, with what every workload needs on it.
struct Node {
    function: Function,
    pd: Pd,
    cq: Cq,
    memory: Region,
}

impl Node {
    fn new(fabric: &Fabric, completions: u32, bytes: usize) -> Result<Self> {
        let function = fabric.add(Profile::cx8());
        let device = Device::on_sim(&function)?;
        let (pd, cq) = (Pd::new(&device)?, Cq::new(&device, completions)?);
        Ok(Self { memory: Region::new(&pd, bytes, Access::REMOTE)?, function, pd, cq })
    }

    fn rc(&self) -> QpBuilder {
        QpBuilder::rc(&self.pd, &self.cq)
    }
}

fn connect(a: Unconnected, b: Unconnected) -> Result<[Qp; 2]> {
    let (to_a, to_b) = (a.endpoint(), b.endpoint());
    Ok([a.connect(&to_b)?, b.connect(&to_a)?])
}

pub(crate) fn run() -> Result {
    let parts = [("speed", speed::run as fn() -> _), ("scale", scale::run), ("soak", soak::run)];
    let chosen = Vec::from_iter(std::env::args().skip(1).filter(|word| word != "--bench"));
    if let Some(word) = chosen.iter().find(|word| parts.iter().all(|(name, _)| name != word)) {
        return Err(format!("`{word}` is not speed, scale or soak").into());
    }
    for (name, run) in parts {
        if chosen.is_empty() || chosen.iter().any(|word| word == name) {
            run()?;
            println!();
        }
    }
    Ok(())
}
