//! Memory keys.

use anyhow::{Context, Result, ensure};
use mlx5::prm::u2;
use mlx5::{Access, Feature, HugePage, Inline, Region, RemoteSlice, Request, Window};

use super::bare::{self, Bench, BlankKey, UmemKey};
use super::lab::{Lab, Skip, is_refused, within};
use crate::rig::{Link, same};

const HIGH: u64 = 1 << 60;
const PAGE: u64 = 4 << 10;
const LARGE_PAGE: u64 = 2 << 20;
const WORD: u64 = size_of::<u64>() as u64;

/// What is written at `offset`, so that it can be told where it was meant to land.
fn mark(offset: u64) -> u64 {
    !offset
}

/// Writes the marks of these offsets, on a connection of its own as a failure ends it.
fn write_marks(lab: &Lab, target: RemoteSlice, offsets: &[u64]) -> Result<()> {
    let Link { mut near, mut qp, far: _far, peer: _peer, .. } = lab.link(|qp| qp)?;
    for &offset in offsets {
        let bytes = mark(offset).to_ne_bytes();
        qp.post(Request::write(Inline(&bytes), target.slice(offset, WORD)?).signalled())?;
        near.expect(0).with_context(|| format!("the write at offset {offset:#x}"))?;
    }
    Ok(())
}

fn check_marks(words: impl Iterator<Item = u64>, offsets: &[u64]) -> Result<()> {
    let found =
        Vec::from_iter((0..).step_by(WORD as usize).zip(words).filter(|&(_, word)| word != 0));
    for &offset in offsets {
        let place = found.iter().find(|&&(_, word)| word == mark(offset)).map(|&(at, _)| at);
        let place = place.with_context(|| format!("the write at offset {offset:#x} is nowhere"))?;
        ensure!(place == offset, "the write at offset {offset:#x} landed at {place:#x}");
    }
    Ok(())
}

fn try_region(lab: &Lab, region: &Region, offsets: &[u64]) -> Result<()> {
    write_marks(lab, region.remote(), offsets)?;
    let bytes = region.to_vec(0, region.len() as usize)?;
    check_marks(bytes.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)), offsets)
}

fn try_umem_key(lab: &Lab, key: Result<UmemKey>, offsets: &[u64]) -> Result<()> {
    let key = key?;
    match write_marks(lab, key.remote, offsets) {
        // That it was made is all that can be learned without a connection.
        Err(error) if error.is::<Skip>() => Ok(()),
        written => written.and_then(|()| check_marks(key.words(), offsets)),
    }
}

pub(super) fn high_addresses(lab: &Lab) -> Result<()> {
    let own = UmemKey::new(&lab.pd, PAGE as usize, |own| own);
    let high = UmemKey::new(&lab.pd, PAGE as usize, |own| HIGH + own % LARGE_PAGE);
    let region = Region::new(&lab.pd, PAGE as usize, Access::REMOTE_WRITE).context("a region");
    lab.quirk("no-umem-keys", is_refused(&own));
    lab.quirk("low-keys-only", own.is_ok() && is_refused(&high) && region.is_err());
    lab.attempt("a key over a umem at its own address", try_umem_key(lab, own, &[0]));
    lab.attempt("a key over a umem at 2^60", try_umem_key(lab, high, &[0]));
    let region = region?;
    ensure!(region.remote().address() >= HIGH, "the region lies below 2^60");
    try_region(lab, &region, &[0]).map(|()| lab.note("a region there takes a write"))
}

pub(super) fn large_pages(lab: &Lab) -> Result<()> {
    const OFFSETS: [u64; 3] = [0, PAGE, LARGE_PAGE];
    const LEN: usize = 2 * LARGE_PAGE as usize;
    lab.ends()?;
    let umem_key = UmemKey::new(&lab.pd, LEN, |own| own);
    lab.attempt("a key over a umem of 4 MiB", try_umem_key(lab, umem_key, &OFFSETS));
    let (region, pages) =
        match Region::on_huge_pages(&lab.pd, LEN, HugePage::Mib2, Access::REMOTE_WRITE) {
            Ok(region) => (region, "two huge pages"),
            Err(_) => {
                let region = Region::new(&lab.pd, LEN, Access::REMOTE_WRITE);
                (region.context(Skip("it needs a region of 4 MiB"))?, "4 MiB of ordinary pages")
            }
        };
    let placed = try_region(lab, &region, &OFFSETS);
    let first_page = region.to_vec(0, WORD as usize)? == mark(0).to_ne_bytes();
    lab.quirk("small-key-pages", placed.is_err() && first_page);
    placed.with_context(|| format!("in a region of {pages}"))?;
    lab.note(format_args!("a region of {pages} places writes at 0, 4 KiB and 2 MiB"));
    Ok(())
}

pub(super) fn relaxed_keys(lab: &Lab) -> Result<()> {
    let caps = lab.device().caps();
    caps.require(Feature::RelaxedOrdering)?;
    caps.require(Feature::IndirectKeys)?;
    let only = caps.general().mkc_order_write_after_write_ro_only();
    lab.note(format_args!(
        "`mkc_order_read_after_write` is {} and `mkc_order_write_after_write_ro_only` is {}",
        u8::from(caps.general().mkc_order_read_after_write()),
        u8::from(only)
    ));
    let key = |relaxed, reads| {
        BlankKey::new(&lab.pd, |key| {
            key.with_relaxed_ordering_write(relaxed).with_order_read_after_write(u2::new(reads))
        })
    };
    let strict = lab.attempt("a strict key", key(false, 0)).is_some();
    let relaxed = lab.attempt("a relaxed key", key(true, 0)).is_some();
    let with_field =
        lab.attempt("a relaxed key with `order_read_after_write`", key(true, 1)).is_some();
    lab.quirk("needs-relaxed-reads", !relaxed && with_field);
    ensure!(relaxed, "a relaxed key is refused");
    ensure!(strict || only, "a strict key is refused, though the card does not say so");
    Ok(())
}

pub(super) fn umr_atomic(lab: &Lab) -> Result<()> {
    let caps = lab.device().caps();
    caps.require(Feature::KeyRequests)?;
    let disabled = caps.general().umr_modify_atomic_disabled();
    lab.note(format_args!("`umr_modify_atomic_disabled` is {}", u8::from(disabled)));
    let bind = |what, names_atomic| -> Result<bool> {
        let Link { near, mut qp, far: _far, peer: _peer, .. } =
            lab.link(|qp| qp.max_key_parts(1))?;
        let key = BlankKey::new(&lab.pd, |key| key)?;
        let bound =
            Bench::new(&mut qp, &near.cq).bind(&key, near.memory.slice(0, WORD)?, names_atomic);
        Ok(lab.attempt(what, bound).is_some())
    };
    let (without, with) = (bind("a UMR without `a`", false)?, bind("a UMR with `a`", true)?);
    lab.quirk("unannounced-no-umr-atomic", without && !with && !disabled);

    let mut link = lab.link(|qp| qp.max_key_parts(1))?;
    let mut window = Window::new(&lab.pd)?;
    link.qp
        .post(window.bind(link.near.memory.slice(0, WORD)?, Access::REMOTE_READ)?.signalled())?;
    link.near.expect(0).context("the driver's own bind")?;
    Ok(())
}

pub(super) fn send_counter(lab: &Lab) -> Result<()> {
    lab.device().caps().require(Feature::KeyRequests)?;
    let Link { near, mut far, mut qp, mut peer, mut receives } =
        lab.link(|qp| qp.max_key_parts(1))?;
    let (mut window, bytes) = (Window::new(&lab.pd)?, near.fill(0, WORD, 1)?);
    let before = bare::query(&qp)?.hw_sq_wqebb_counter();
    // The bind waits behind a send that has no buffer.
    qp.post(Request::send(()))?;
    let bind = window.bind(near.memory.slice(0, WORD)?, Access::REMOTE_READ)?;
    let segments = mlx5::raw::SendRing::segments(None, &bind);
    let blocks =
        1 + (segments * mlx5::prm::wqe::SEGMENT_BYTES).div_ceil(mlx5::prm::wqe::BLOCK_BYTES) as u16;
    qp.post(bind)?;
    let passed = |time| {
        let counter = || Ok(bare::query(&qp)?.hw_sq_wqebb_counter().wrapping_sub(before));
        within(time, || counter().map(|moved: u16| (moved >= blocks).then_some(())))
            .map(|seen| seen.is_some())
    };
    if passed(lab.patience / 100)? {
        lab.note("the counter passed the UMR while the send before it was waiting");
    } else {
        receives.post((), 0)?;
        far.expect(0)?;
        let passed = passed(lab.patience)?;
        lab.quirk("lazy-send-counter", !passed);
        ensure!(passed, "the counter has not passed the UMR after {:?}", lab.patience);
        lab.note("the counter passed the UMR once the send before it had arrived");
    }
    peer.post(Request::read(far.memory.slice(0, WORD)?, window.remote()).signalled())?;
    far.expect(0).context("a read through the window")?;
    same(&far.memory.to_vec(0, bytes.len())?, &bytes)
}
