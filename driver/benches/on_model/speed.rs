//! Message rate and bandwidth of one RC connection between two functions.

use std::time::{Duration, Instant};

use mlx5::sim::Fabric;
use mlx5::{Request, SrqBuilder};

use super::meter::cpu_time;
use super::{Node, Result, connect};

const DEPTH: u64 = 128;
/// Requests under one doorbell, of which the last is signalled.
const BATCH: u64 = 16;
const SPAN: Duration = Duration::from_millis(400);
const ATTEMPTS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Operation {
    Write,
    Read,
    Send,
    FetchAdd,
}

/// Operations a second: of wall time, and of the CPU time of driver and model together.
fn measure(threaded: bool, operation: Operation, len: u64) -> Result<[f64; 2]> {
    let fabric = if threaded { Fabric::threaded() } else { Fabric::stepped(1) };
    let node = || Node::new(&fabric, 1024, (BATCH * len) as usize);
    let (mut a, mut b) = (node()?, node()?);
    let mut srq = SrqBuilder::new(&b.pd, &b.cq, 2 * DEPTH as u32).create()?;
    let near = a.rc().send_depth(2 * DEPTH as u32).create_send_only()?;
    let [mut qp, _peer] = connect(near, b.rc().create_on(&srq)?)?;
    a.memory.write(0, &vec![1; a.memory.len() as usize])?;

    let (start, cpu) = (Instant::now(), cpu_time());
    let (mut posted, mut done) = (0, 0);
    while start.elapsed() < SPAN {
        while operation == Operation::Send && u64::from(srq.outstanding()) < 2 * DEPTH {
            srq.post(b.memory.slice(u64::from(srq.outstanding()) % BATCH * len, len)?, 0)?;
        }
        while posted - done < DEPTH {
            let mut batch = qp.batch();
            for n in 0..BATCH {
                let local = a.memory.slice(n * len, len)?;
                let (remote, last) = (b.memory.remote().slice(n * len, len)?, n + 1 == BATCH);
                match operation {
                    Operation::Write => {
                        batch.push(Request::write(local, remote).signalled_if(last))
                    }
                    Operation::Read => batch.push(Request::read(local, remote).signalled_if(last)),
                    Operation::Send => batch.push(Request::send(local).signalled_if(last)),
                    Operation::FetchAdd => {
                        batch.push(Request::fetch_add(local, remote, 1).signalled_if(last))
                    }
                }?;
            }
            posted += BATCH;
        }
        if !threaded {
            fabric.run_until_idle();
        }
        let before = done;
        a.cq.poll().try_for_each(|completion| completion.map(|_| done += BATCH))?;
        b.cq.poll().try_for_each(|completion| completion.map(drop))?;
        if done == before {
            std::thread::yield_now();
        }
    }
    Ok([start.elapsed(), cpu_time() - cpu].map(|time| done as f64 / time.as_secs_f64()))
}

pub(crate) fn run() -> Result {
    use Operation::*;
    println!("{:18}{:>22}{:>22}", "", "stepped", "threaded");
    println!("{:18}{:>11}{:>11}{:>11}{:>11}", "per second of", "wall", "CPU", "wall", "CPU");
    const LONG: u64 = 1 << 16;
    for (operation, len) in
        [(Write, 8), (Send, 8), (Read, 8), (FetchAdd, 8), (Write, LONG), (Send, LONG), (Read, LONG)]
    {
        print!("{:18}", format!("{operation:?}, {len} B"));
        for threaded in [false, true] {
            let mut best = [0.0; 2];
            for _ in 0..ATTEMPTS {
                let rates = measure(threaded, operation, len)?;
                best = [0, 1].map(|at| rates[at].max(best[at]));
            }
            for rate in best {
                match len {
                    LONG => print!("{:>6.2} GB/s", rate * len as f64 / 1e9),
                    _ => print!("{:>9.2} M", rate / 1e6),
                }
            }
        }
        println!();
    }
    Ok(())
}
