//! What a QP costs among 1,000 and among 10,000, all connected and on one CQ and one SRQ.

use std::env;
use std::hint::black_box;
use std::process::Command;

use mlx5::sim::Fabric;
use mlx5::{Qp, Request, Srq, SrqBuilder};

use super::meter::{resident, timed};
use super::{Node, Result, connect};
use crate::common;

const SIZES: [usize; 2] = [1_000, 10_000];
const SEND_DEPTH: u32 = 16;
const ATTEMPTS: usize = 9;
/// The completions whose instructions are counted, each from another QP or from the SRQ.
const COUNTED: usize = 1_000;
/// Tells a child process its size and attempt.
const TASK: &str = "MLX5_BENCH_SCALE";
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
        // The poller learns of new queues when it next starts.
        self.poll(0);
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

/// Prints the rows' figures for one size. Counting instructions is slow, so it is done on request.
fn measure(size: usize, count: bool) -> Result {
    let (mut crowd, empty) = (Crowd::new(size)?, resident()?);
    let create = timed(|| crowd.populate(size))?;
    // The first round touches the rings' pages.
    crowd.send(false)?;
    crowd.poll(2 * size);
    let memory = (resident()? - empty) as f64;
    let together = timed(|| crowd.send(false))?;
    let poll = timed(|| {
        crowd.poll(2 * size);
        Ok(())
    })?;
    let singly = timed(|| crowd.send(true))?;
    let instructions = match count {
        true => common::count(&mut || crowd.poll(COUNTED)).instructions as f64 / COUNTED as f64,
        false => f64::INFINITY,
    };
    crowd.node.cq.poll().for_each(drop);
    let destroy = timed(|| {
        crowd.qps.clear();
        Ok(())
    })?;
    assert_eq!(crowd.node.function.take_violations(), []);
    let size = size as f64;
    for total in [create, destroy, memory, instructions * size, poll / 2.0, together, singly] {
        println!("{}", total / size);
    }
    Ok(())
}

/// Each attempt is a process of its own, so that none reuses memory that another has touched.
pub(crate) fn run() -> Result {
    if let Ok(task) = env::var(TASK) {
        let (size, attempt) = task.split_once(' ').ok_or(TASK)?;
        return measure(size.parse()?, attempt == "0");
    }
    let mut best = [[f64::INFINITY; ROWS.len()]; SIZES.len()];
    for attempt in 0..ATTEMPTS {
        for (size, best) in SIZES.into_iter().zip(&mut best) {
            let mut command = Command::new(env::current_exe()?);
            let output = command.arg("scale").env(TASK, format!("{size} {attempt}")).output()?;
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            for (best, line) in best.iter_mut().zip(String::from_utf8(output.stdout)?.lines()) {
                *best = best.min(line.parse()?);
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
