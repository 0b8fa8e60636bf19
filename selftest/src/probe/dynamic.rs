//! The dynamically connected transport, whose protocol is not published.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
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
