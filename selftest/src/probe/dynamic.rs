//! The dynamically connected transport, whose protocol is not published.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use mlx5::prm::CqeSyndrome;
use mlx5::{DcTarget, Feature, Request, Srq, SrqBuilder, TransportKind};

use super::bare;
use super::lab::{Lab, within};
use crate::rig::End;

/// A target with one buffer.
fn target(lab: &Lab, far: &End) -> Result<(Srq, DcTarget)> {
    lab.device().caps().require(Feature::Dc)?;
    let mut srq = SrqBuilder::new(&far.pd, &far.cq, 2).transport(TransportKind::Dc).create()?;
    srq.post(far.memory.local(), 0)?;
    let target = lab.dc(far).create_target(&srq)?;
    Ok((srq, target))
}

pub(super) fn dc_wrong_key(lab: &Lab) -> Result<()> {
    let (mut near, far) = lab.ends()?;
    let (_srq, target) = target(lab, &far)?;
    let mut qp =
        lab.dc(&near).retries(1).ack_timeout(Duration::from_millis(200)).create_initiator()?;
    let mut wrong = target.endpoint();
    wrong.key ^= 1;
    qp.post_to(&qp.destination(&wrong)?, Request::send(()).signalled())?;
    let error = near.failure()?;
    let found = format!("it gave {}", bare::codes(error.cqe()));
    lab.note(format_args!("the target counts {} violations", target.key_violations()?));
    lab.quirk(
        "dc-ignores-wrong-keys",
        error.syndrome() == Some(CqeSyndrome::TRANSPORT_RETRY_EXC_ERR),
    );
    ensure!(error.syndrome() == Some(CqeSyndrome::REMOTE_ACCESS_ERR), found);
    lab.note(found);
    Ok(())
}

pub(super) fn dc_reads(lab: &Lab) -> Result<()> {
    const READS: u64 = 32;
    const LEN: u64 = 8 << 10;
    let (mut near, far) = lab.ends()?;
    let (_srq, target) = target(lab, &far)?;
    let mut qp = lab.dc(&near).create_initiator()?;
    let (to, bytes) = (qp.destination(&target.endpoint())?, far.fill(0, READS * LEN, 1)?);
    let mut batch = qp.batch();
    for n in 0..READS {
        let from = far.memory.remote().slice(n * LEN, LEN)?;
        let read = Request::read(near.memory.slice(n * LEN, LEN)?, from);
        batch.push_to(&to, read.signalled_if(n + 1 == READS))?;
    }
    drop(batch);
    if let Err(error) = near.outcome()? {
        lab.quirk("dc-one-read", error.syndrome() == Some(CqeSyndrome::REMOTE_INVAL_REQ_ERR));
        bail!("one of {READS} reads gave {}", bare::codes(error.cqe()));
    }
    near.holds(0, &bytes)?;
    lab.note(format_args!("it answered {READS} reads that were posted at once"));
    Ok(())
}

pub(super) fn dc_abandoned_message(lab: &Lab) -> Result<()> {
    let (mut near, mut far) = lab.ends()?;
    let (_srq, target) = target(lab, &far)?;
    let initiator = || lab.dc(&near).send_slices(2).rnr_retries(0).create_initiator();
    let (mut qp, mut second) = (initiator()?, initiator()?);
    let to = qp.destination(&target.endpoint())?;
    qp.post_to(
        &to,
        Request::send(&lab.cut_short(near.memory.slice(0, 64 << 10)?)?[..]).signalled(),
    )?;
    near.failure()?;
    let failed = Instant::now();
    if let Some(outcome) = within(lab.long_patience, || Ok(far.cq.poll().next()))? {
        let error = outcome.err().context("half a message was delivered")?;
        lab.note(format_args!(
            "it came back after {:.0?} with {}",
            failed.elapsed(),
            bare::codes(error.cqe())
        ));
        return Ok(());
    }
    second.post_to(&second.destination(&target.endpoint())?, Request::send(()).signalled())?;
    let kept = near.outcome()?.is_err();
    lab.quirk("dc-keeps-buffers", kept);
    ensure!(!kept, "the target still has it after {:?}", lab.long_patience);
    lab.note("no completion came, and the buffer took the next message");
    Ok(())
}
