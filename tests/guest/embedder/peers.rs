//! What a server with many peers asks of the kernel.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use mlx5::prm::{QueryCqIn, u24};
use mlx5::{Cq, CqBuilder, Pd, QpBuilder, RemoteSlice, Request, Wake, raw};
use rustix::event::{PollFd, PollFlags, poll};

use crate::PATIENCE;

/// The link has its speed. Each vector has an event queue of its own, which wakes a sleeper.
pub(crate) fn vectors(pd: &Pd, peer: &Pd) -> Result<()> {
    let device = pd.device();
    let speed = device.link_speed()?;
    ensure!(speed == Some(100_000), "the model's link has 100 Gb/s, and not {speed:?} Mb/s");
    // Linux gives one to each of the guest's processors.
    let (count, expected) =
        (device.completion_vectors(), if device.name().starts_with("mlx5_") { 2 } else { 1 });
    ensure!(count == expected, "there are {count} vectors");

    let mut event_queues = HashSet::new();
    for vector in 0..count {
        let mut cq = CqBuilder::new(device, 50).overcommit(true).vector(vector).create()?;
        // SAFETY: the command only reads.
        let answer = unsafe { raw::query(&cq, &QueryCqIn::new().with_cqn(u24::new(cq.number()))) }?;
        ensure!(event_queues.insert(answer.cq_context().c_eqn()), "vector {vector} is another's");

        let near = QpBuilder::rc(pd, &cq).send_depth(256).create_send_only()?;
        let far = QpBuilder::rc(peer, &Cq::new(peer.device(), 256)?).create_send_only()?;
        let (to_near, to_far) = (near.endpoint(), far.endpoint());
        let (mut near, _far) = (near.connect(&to_far)?, far.connect(&to_near)?);
        ensure!(cq.arm(Wake::Any)?, "a new CQ has a completion");
        near.post(Request::write((), RemoteSlice::new(0, 0, 0)).signalled())?;
        let mut descriptor = [PollFd::from_borrowed_fd(cq.descriptor()?, PollFlags::IN)];
        ensure!(poll(&mut descriptor, Some(&PATIENCE.unwrap().try_into()?))? == 1, "no event came");
        ensure!(cq.poll().count() == 1, "the event came without its completion");
        cq.health()?;
    }
    Ok(())
}
