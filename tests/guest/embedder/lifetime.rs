//! Events, and the ways in which a process and its device part.

use std::fs;

use anyhow::{Context, Result, ensure};
use mlx5::{Access, Cq, Device, Error, Event, Fault, Pd, QpBuilder, Region, Request, SrqBuilder};

use crate::{Link, PATIENCE};

/// Waits for `wanted`, passing over other events.
fn expect(device: &Device, wanted: Event) -> Result<()> {
    let events = device.events();
    while events.wait(PATIENCE)?.with_context(|| format!("{wanted:?} did not come"))? != wanted {}
    Ok(())
}

/// A write without the right fails at the peer, and is an event here.
pub(crate) fn events(pd: &Pd, peer: &Pd) -> Result<()> {
    let mut link = Link::new(peer, pd)?;
    let region = Region::new(pd, 100, Access::REMOTE_READ)?;
    ensure!(link.fill(region.remote()).is_err(), "a read-only region was written");
    expect(pd.device(), Event::QpAccessViolation(link.far.number()))
}

/// The events of an SRQ and of its QP come, each with its context.
pub(crate) fn shared_events(pd: &Pd, peer: &Pd) -> Result<()> {
    let (cq, far_cq) = (Cq::new(pd.device(), 256)?, Cq::new(peer.device(), 256)?);
    let mut srq = SrqBuilder::new(pd, &cq, 4).context(1).create()?;
    let near = QpBuilder::rc(pd, &cq).context(2).create_on(&srq)?;
    let far = QpBuilder::rc(peer, &far_cq).create_send_only()?;
    let (to_near, to_far) = (near.endpoint(), far.endpoint());
    let (near, mut far) = (near.connect(&to_far)?, far.connect(&to_near)?);
    let events = pd.device().events();
    let context_of = |wanted| loop {
        match events.wait_notice(PATIENCE)?.with_context(|| format!("{wanted:?} did not come"))? {
            notice if notice.event == wanted => return anyhow::Ok(notice.context),
            _ => {}
        }
    };
    srq.post((), 0)?;
    srq.handle().arm_low_water(1)?;
    far.post(Request::send(()))?;
    ensure!(context_of(Event::SrqLowWater(srq.handle().number()))? == 1, "the SRQ's context");
    drop(near);
    ensure!(context_of(Event::QpLastReceive(to_near.number))? == 2, "the QP's context");
    Ok(())
}

/// A child drops all that it inherited, and the parent goes on.
pub(crate) fn fork(pd: &Pd, peer: &Pd) -> Result<()> {
    let (mut link, region) = (Link::new(peer, pd)?, Region::new(pd, 10_000, Access::REMOTE)?);
    // SAFETY: the other threads are the devices', which hold nothing that the child needs.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let refused = matches!(Pd::new(pd.device()), Err(Error::Forked));
        ensure!(refused, "the child could use its parent's device");
        return Ok(());
    }
    let mut status = -1;
    // SAFETY: the call only writes the status.
    unsafe { libc::waitpid(child, &mut status, 0) };
    ensure!(status == 0, "the child ended with status {status:#x}");
    let written = link.fill(region.remote())?;
    ensure!(region.to_vec(0, written.len())? == written, "the parent lost its pages");
    Ok(())
}

/// Dies with everything open, which leaves the cleaning up to the kernel.
pub(crate) fn killed(pd: &Pd, peer: &Pd) -> Result<()> {
    let (mut link, region) = (Link::new(peer, pd)?, Region::new(pd, 100, Access::REMOTE)?);
    link.fill(region.remote())?;
    std::process::exit(0)
}

/// The kernel takes the device away while it is in use.
pub(crate) fn removal(pd: &Pd, peer: &Pd) -> Result<()> {
    let (mut link, region) = (Link::new(pd, peer)?, Region::new(peer, 100, Access::REMOTE)?);
    link.fill(region.remote())?;
    let listed = Device::list()?.into_iter().find(|info| info.name == pd.device().name());
    let address = listed.context("the device is not listed")?.pci_address;
    fs::write("/sys/bus/pci/drivers/mlx5_core/unbind", address)?;

    expect(pd.device(), Event::Fatal(Fault::Removed))?;
    let (waited, made) = (link.cq.wait(PATIENCE), Cq::new(pd.device(), 16));
    ensure!(matches!(waited, Err(Error::Fatal(_))), "waiting gave {waited:?}");
    ensure!(matches!(made, Err(Error::Fatal(_))), "making a CQ gave {made:?}");
    // The doorbell page is gone too, and ringing it must not be a fault.
    Ok(link.qp.keep_alive()?)
}
