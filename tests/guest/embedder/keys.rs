//! Key requests that outlive their key. The kernel's keys, which regions are, allow any UMR.

use anyhow::{Context, Result, ensure};
use mlx5::op::Operation;
use mlx5::prm::Mkey;
use mlx5::{Access, IndirectRegion, Pd, Region, Request, Window};

use crate::Link;

const LEN: usize = 4096;

/// A map, a bind or an invalidation leaves alone the region that has inherited its key's index.
pub(crate) fn stale_keys(pd: &Pd, peer: &Pd) -> Result<()> {
    let private = Region::new(pd, LEN, Access::LOCAL_WRITE)?;
    let parts = [private.local()];
    for queued in [false, true] {
        let mut indirect = IndirectRegion::with_capacity(pd, 1)?;
        let map = indirect.map(&parts, Access::REMOTE)?;
        spares_the_heir(pd, peer, map, indirect.local().key(), indirect, queued).context("map")?;

        let mut window = Window::new(pd)?;
        let bind = window.bind(private.local(), Access::REMOTE)?;
        spares_the_heir(pd, peer, bind, window.remote().key(), window, queued).context("bind")?;

        let window = Window::new(pd)?;
        spares_the_heir(pd, peer, window.invalidate(), window.remote().key(), window, queued)
            .context("invalidate")?;
    }
    ensure!(private.to_vec(0, LEN)? == [0; LEN], "a peer reached the private region");
    Ok(())
}

/// Drops `handle` before its request is posted, or while that is `queued` and not yet rung.
fn spares_the_heir<O: Operation>(
    pd: &Pd,
    peer: &Pd,
    request: Request<O, ()>,
    key: u32,
    handle: impl Sized,
    queued: bool,
) -> Result<()> {
    let mut link = Link::new(pd, peer)?;
    let mut batch = link.qp.batch();
    if queued {
        batch.push(request.signalled())?;
    }
    drop(handle);
    let heir = heir_of(pd, key)?;
    if !queued {
        batch.push(request.signalled())?;
    }
    drop(batch);
    let outcome = link.complete();

    let written = Link::new(peer, pd)?.fill(heir.remote()).context("the heir's key was changed")?;
    ensure!(heir.to_vec(0, LEN)? == written, "the heir's key leads elsewhere");
    ensure!(
        outcome.is_err_and(|error| error.is::<mlx5::CompletionError>()),
        "the request did not fail"
    );
    Ok(())
}

/// The kernel may have keys in stock, which it uses first.
fn heir_of(pd: &Pd, key: u32) -> Result<Region> {
    let index = |key| Mkey::new().with_key(key).index();
    let mut others = Vec::new();
    loop {
        let region = Region::new(pd, LEN, Access::REMOTE)?;
        if index(region.local().key()) == index(key) {
            return Ok(region);
        }
        ensure!(others.len() < 64, "no region inherits the key {key:#x}");
        others.push(region);
    }
}
