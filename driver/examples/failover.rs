//! A link of the model breaks in the middle of a batch of writes, and a second pair of devices
//! finishes it.
//!
//! ```text
//! cargo run --example failover
//! ```

use std::time::Duration;

use anyhow::{Result, ensure};
use mlx5::replay::{Fate, KeyMap, Replay};
use mlx5::sim::{Fabric, Function, LinkFault, Profile};
use mlx5::{Access, Cq, Device, Pd, Qp, QpBuilder, Rc, Region, Request};

const BLOCKS: u64 = 16;
const BLOCK: u64 = 64 << 10;
const LEN: usize = (BLOCKS * BLOCK) as usize;

/// One device of a host, and its end of a connection.
struct End {
    qp: Qp<Rc, Replay>,
    cq: Cq,
    memory: Region,
}

/// Connects two functions. With a `twin`, they reach the same memory as its two ends do.
fn connect(functions: [&Function; 2], twin: Option<[&End; 2]>) -> Result<[End; 2]> {
    let open = |side: usize| -> Result<_> {
        let device = Device::on_sim(functions[side])?;
        let (pd, cq) = (Pd::new(&device)?, Cq::new(&device, 256)?);
        let memory = match twin {
            Some(ends) => ends[side].memory.share(&pd, Access::REMOTE_WRITE)?,
            None => Region::new(&pd, LEN, Access::REMOTE_WRITE)?,
        };
        let builder = QpBuilder::rc(&pd, &cq).replay().ack_timeout(Duration::from_millis(10));
        Ok((builder.create_send_only()?, cq, memory))
    };
    let (a, b) = (open(0)?, open(1)?);
    let (to_a, to_b) = (a.0.endpoint(), b.0.endpoint());
    Ok([
        End { qp: a.0.connect(&to_b)?, cq: a.1, memory: a.2 },
        End { qp: b.0.connect(&to_a)?, cq: b.1, memory: b.2 },
    ])
}

/// Polls until no completion is to come.
fn drain(end: &mut End, fabric: &Fabric) {
    while !end.qp.drain() {
        fabric.skip_to_timer();
        for completion in end.cq.poll() {
            match completion {
                Ok(done) => println!("write {} completed", done.cookie()),
                Err(error) => println!("{error}"),
            }
        }
    }
}

fn main() -> Result<()> {
    let fabric = Fabric::stepped(1);
    let [a0, b0, a1, b1] = [(); 4].map(|()| fabric.add(Profile::cx8()));
    let [mut sender, receiver] = connect([&a0, &b0], None)?;
    let [mut spare, spare_receiver] = connect([&a1, &b1], Some([&sender, &receiver]))?;
    let bytes: Vec<_> = (0..LEN).map(|at| (at % 251) as u8).collect();
    sender.memory.write(0, &bytes)?;

    // First the acknowledgements are lost, and then everything.
    a0.add_link_fault(LinkFault::drop().only_responses().after(3).repeated());
    a0.add_link_fault(LinkFault::drop().after(150).repeated());
    for block in 0..BLOCKS {
        let from = sender.memory.slice(block * BLOCK, BLOCK)?;
        let to = receiver.memory.remote().slice(block * BLOCK, BLOCK)?;
        sender.qp.post(Request::write(from, to).cookie(block).signalled())?;
    }
    drain(&mut sender, &fabric);

    // Between real hosts, the receipt and the remote slices travel by some other path.
    let receipt = receiver.qp.receipt()?;
    let mut keys = KeyMap::new();
    keys.local(sender.memory.local(), &spare.memory);
    keys.remote(receiver.memory.remote(), spare_receiver.memory.remote());
    let mut plan = sender.qp.take_outstanding()?.plan(receipt, &keys)?;
    for (request, fate) in plan.settled() {
        ensure!(fate == Fate::Delivered, "write {} is {fate:?}", request.cookie());
        println!("write {} had arrived", request.cookie());
    }
    let (arrived, reissued) = (plan.settled().len(), plan.pending().len());
    plan.reissue(&mut spare.qp)?;
    drain(&mut spare, &fabric);

    ensure!(receiver.memory.to_vec(0, LEN)? == bytes, "the data is damaged");
    println!("{arrived} had arrived unacknowledged and {reissued} were reissued, all intact");
    Ok(())
}
