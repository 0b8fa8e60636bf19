//! The kernel's counters.

use std::fs;

use anyhow::{Result, ensure};
use mlx5::{Cq, Pd, QpBuilder, Request};

use crate::PATIENCE;

/// A send that finds no receive here shows in the port's `hw_counters`.
pub(crate) fn of_the_port(pd: &Pd, peer: &Pd) -> Result<()> {
    let counters = format!("/sys/class/infiniband/{}/ports/1/hw_counters", pd.device().name());
    // The kernel would otherwise give a value that it read a moment ago.
    fs::write(format!("{counters}/lifespan"), "0")?;
    let count = || -> Result<u64> {
        Ok(fs::read_to_string(format!("{counters}/out_of_buffer"))?.trim().parse()?)
    };

    let (cq, mut far_cq) = (Cq::new(pd.device(), 256)?, Cq::new(peer.device(), 256)?);
    let (near, _receives) = QpBuilder::rc(pd, &cq).create()?;
    let far = QpBuilder::rc(peer, &far_cq).rnr_retries(0).create_send_only()?;
    let (to_near, to_far) = (near.endpoint(), far.endpoint());
    let (_near, mut far) = (near.connect(&to_far)?, far.connect(&to_near)?);
    let before = count()?;
    far.post(Request::send(()))?;
    ensure!(far_cq.wait(PATIENCE)?, "the send did not fail");
    let after = count()?;
    ensure!(after == before + 1, "out_of_buffer went from {before} to {after}");
    Ok(())
}
