//! What a QP costs among 1,000 and among 10,000, all connected and on one CQ and one SRQ.

use std::hint::black_box;

use mlx5::sim::Fabric;
use mlx5::{Qp, Request, Srq, SrqBuilder};

use crate::meter::{resident, timed};
use crate::{Node, Result, common, connect};

const SIZES: [usize; 2] = [1_000, 10_000];
const SEND_DEPTH: u32 = 16;
const ATTEMPTS: usize = 9;
/// The completions whose instructions are counted, each from another QP or from the SRQ.
const COUNTED: usize = 1_000;
/// Each with the factor that gives its unit.
const ROWS: [(&str, f64); 7] = [
    ("create and connect, µs a QP", 1e6),
    ("destroy, µs a QP", 1e6),
    ("memory, KiB a QP", 1.0),
    ("poll, instructions a completion", 1.0),
    ("poll, ns a completion", 1e9),
    ("model, all QPs sending, µs a send", 1e6),
    ("model, one QP sending, µs a send", 1e6),
];

struct Crowd {
    qps: Vec<Qp>,
    srq: Srq,
    node: Node,
    fabric: Fabric,
}

impl Crowd {
    fn new(size: usize) -> Result<Self> {
        let fabric = Fabric::stepped(1);
        let node = Node::new(&fabric, size as u32 * (SEND_DEPTH + 4), 4096)?;
        let srq = SrqBuilder::new(&node.pd, &node.cq, size as u32).create()?;
        Ok(Self { qps: Vec::new(), srq, node, fabric })
    }

    fn populate(&mut self, size: usize) -> Result {
        let builder = self.node.rc().send_depth(SEND_DEPTH);
        for _ in 0..size / 2 {
            self.qps.extend(connect(builder.create_on(&self.srq)?, builder.create_on(&self.srq)?)?);
        }
        Ok(())
    }

    /// Has each QP send once, and the model run after each or after all.
    fn send(&mut self, singly: bool) -> Result {
        for qp in &mut self.qps {
            self.srq.post(self.node.memory.slice(8, 8)?, 0)?;
            qp.post(Request::send(self.node.memory.slice(0, 8)?).signalled())?;
            if singly {
                self.fabric.run_until_idle();
            }
        }
        self.fabric.run_until_idle();
        Ok(())
    }

    fn poll(&mut self, count: usize) {
        let polled = self.node.cq.poll().map(|completion| black_box(completion.unwrap().cookie()));
        assert_eq!(polled.take(count).count(), count);
    }
}

/// The rows' figures, for the whole crowd. Memory is measured apart.
fn measure(size: usize, memory: f64, count: bool) -> Result<[f64; ROWS.len()]> {
    let mut crowd = Crowd::new(size)?;
    let create = timed(|| crowd.populate(size))?;
    // The first round touches the rings' pages.
    crowd.send(false)?;
    let mut instructions = f64::INFINITY;
    if count {
        instructions = common::count(&mut || crowd.poll(COUNTED)).instructions as f64;
    }
    crowd.poll(2 * size - if count { COUNTED } else { 0 });
    let together = timed(|| crowd.send(false))?;
    let poll = timed(|| {
        crowd.poll(2 * size);
        Ok(())
    })?;
    let singly = timed(|| crowd.send(true))?;
    crowd.poll(2 * size);
    let destroy = timed(|| {
        crowd.qps.clear();
        Ok(())
    })?;
    assert_eq!(crowd.node.function.take_violations(), []);
    let instructions = instructions * size as f64 / COUNTED as f64;
    Ok([create, destroy, memory, instructions, poll / 2.0, together, singly])
}

/// The KiB that the QPs of each size of crowd take, once they have been used.
fn memory() -> Result<Vec<f64>> {
    // All stay to the end, or a later one would reuse what an earlier one freed.
    let mut crowds = Vec::new();
    let grow = |size| {
        let (mut crowd, before) = (Crowd::new(size)?, resident()?);
        crowd.populate(size)?;
        crowd.send(false)?;
        crowd.poll(2 * size);
        crowds.push(crowd);
        Ok((resident()? - before) as f64)
    };
    SIZES.into_iter().map(grow).collect()
}

pub(crate) fn run() -> Result {
    let (memory, mut best) = (memory()?, [[f64::INFINITY; ROWS.len()]; SIZES.len()]);
    for attempt in 0..ATTEMPTS {
        for ((size, &memory), best) in SIZES.into_iter().zip(&memory).zip(&mut best) {
            for (best, figure) in best.iter_mut().zip(measure(size, memory, attempt == 0)?) {
                *best = best.min(figure / size as f64);
            }
        }
    }
    println!("{:36}{:>9}{:>9}{:>9}", "QPs", SIZES[0], SIZES[1], "ratio");
    for (row, (name, factor)) in ROWS.into_iter().enumerate() {
        let [few, many] = best.map(|figures| figures[row] * factor);
        println!("{name:36}{few:>9.2}{many:>9.2}{:>9.2}", many / few);
    }
    Ok(())
}
