//! What each receive topology costs: CQEs and instructions per message, and how much of the
//! queue's memory holds data when it has run dry.
//!
//! Usage: `cargo bench -q -p mlx5 --bench topologies`
//!
//! Every queue has 1 MiB of buffers and takes messages of up to 64 KiB. The model fills it with
//! messages of one size. What is counted is then polling, reading in place, releasing and reposting.

#![allow(unsafe_code)]

mod common;

use std::hint::black_box;

use mlx5::prm::CqConsumerIndex;
use mlx5::sim::{Fabric, Profile};
use mlx5::{
    Access, Bytes, Cq, Device, Pd, QpBuilder, Region, Request, SrqBuilder, Strides, Striding,
    Topology,
};

const MEMORY: u32 = 1 << 20;
const LONGEST: u32 = 64 << 10;
const SIZES: [u32; 6] = [64, 256, 1024, 4096, 16384, LONGEST];
/// More messages than any of the queues holds.
const OFFERED: u32 = 4100;

struct Figures {
    cqes: f64,
    instructions: f64,
    buffer_use: f64,
}

fn polled(cq: &Cq) -> u32 {
    // SAFETY: the record is the CQ's, and only its poller writes it.
    unsafe { cq.memory().record.cast::<CqConsumerIndex>().read() }.consumer_index().value()
}

fn measure(topology: Topology, buffer: u32, size: u32) -> mlx5::Result<Figures> {
    let fabric = Fabric::stepped(0);
    let pd = Pd::new(&Device::on_sim(&fabric.add(Profile::cx8()))?)?;
    let (sent, mut cq) = (Cq::new(pd.device(), OFFERED + 2)?, Cq::new(pd.device(), 2 * OFFERED)?);
    let srq = SrqBuilder::new(&pd, &cq, MEMORY / buffer).prefer(&[topology]);
    let mut inbox = srq.create_inbox(Bytes::new(LONGEST))?;
    let sender = QpBuilder::rc(&pd, &sent).send_depth(OFFERED).create_send_only()?;
    let receiver = QpBuilder::rc(&pd, &sent).send_depth(2).create_on(&inbox)?;
    let (to_sender, to_receiver) = (sender.endpoint(), receiver.endpoint());
    let (mut sender, _receiver) = (sender.connect(&to_receiver)?, receiver.connect(&to_sender)?);
    let source = Region::new(&pd, size as usize, Access::empty())?;
    for _ in 1..OFFERED {
        sender.post(Request::send(source.local()))?;
    }
    fabric.run_until_idle();

    // The poller learns of new queues in its first poll, which is no cost of a message.
    drop(cq.poll());
    let mut bytes = 0;
    let counts = common::count(&mut || {
        for completion in cq.poll() {
            let message = completion.unwrap().into_message().unwrap();
            bytes += black_box(inbox.bytes(&message)).len();
            inbox.release(message);
        }
    });
    let messages = bytes as f64 / f64::from(size);
    Ok(Figures {
        cqes: f64::from(polled(&cq)) / messages,
        instructions: counts.instructions as f64 / messages,
        buffer_use: bytes as f64 / inbox.buffer_bytes() as f64,
    })
}

fn main() -> mlx5::Result<()> {
    let striding = |stride, count| Striding::new(Bytes::new(stride), Strides::new(count));
    let topologies = [
        (Topology::List, LONGEST),
        (Topology::Cyclic, LONGEST),
        (Topology::EmulatedCyclic, LONGEST),
        (Topology::PerPacket(striding(4096, 16)), 4096 * 16),
        (Topology::MessageBased(striding(256, 1024)), 256 * 1024),
    ];
    println!(
        "{:<18}{:>8}{:>8}{:>14}{:>12}",
        "topology", "bytes", "CQEs", "instructions", "buffer use"
    );
    for (topology, buffer) in topologies {
        for size in SIZES {
            let Figures { cqes, instructions, buffer_use } = measure(topology, buffer, size)?;
            let (name, percent) = (topology.to_string(), 100.0 * buffer_use);
            println!("{name:<18}{size:>8}{cqes:>8.2}{instructions:>14.0}{percent:>11.1}%");
        }
    }
    Ok(())
}
