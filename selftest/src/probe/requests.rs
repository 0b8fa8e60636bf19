//! What requests do, and the states in which a QP takes them.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mlx5::prm::{Ads, CqeSyndrome, FenceMode, QpOptParams, QpState, Qpc, WqeOpcode};
use mlx5::{Feature, Grh, Inline, Qp, QpBuilder, RecvQueue, Request, Ud};

use super::bare::{self, Bench, BlankKey};
use super::lab::{Lab, is_refused, within};
use crate::rig::{End, Link, connect, pattern};

/// Sends one datagram from a QP to itself.
fn send_to_itself(end: &mut End, qp: &mut Qp<Ud>, receives: &mut RecvQueue) -> Result<()> {
    ensure!(bare::query(qp)?.state() == QpState::RTS, "the QP is not ready to send");
    let bytes = pattern(qp.number().into(), 8);
    receives.post(end.memory.local(), 1)?;
    qp.post_to(&qp.destination(&qp.endpoint())?, Request::send(Inline(&bytes)))?;
    end.expect(1)?;
    end.holds(Grh::BYTES as u64, &bytes)
}

pub(super) fn ud_transitions(lab: &Lab) -> Result<()> {
    let (mut near, mut far) = lab.ends()?;
    let created = QpBuilder::ud(&near.pd, &near.cq).create().map_err(Into::into);
    lab.quirk("ud-refuses-repeats", is_refused(&created));
    let (mut qp, mut receives) = created?;
    send_to_itself(&mut near, &mut qp, &mut receives)?;
    lab.note("a QP that repeats them receives a datagram");

    let (mut qp, mut receives) = QpBuilder::ud(&far.pd, &far.cq).create()?;
    let old = bare::query(&qp)?;
    let path = old.primary_address_path();
    let port =
        Ads::new().with_vhca_port_num(path.vhca_port_num()).with_pkey_index(path.pkey_index());
    let init = Qpc::new()
        .with_pm_state(old.pm_state())
        .with_primary_address_path(port)
        .with_q_key(old.q_key());
    let rtr = Qpc::new().with_mtu(old.mtu()).with_log_msg_max(old.log_msg_max());
    let restarted = bare::restart(&qp, [init, rtr, Qpc::new()], QpOptParams::new());
    lab.quirk("ud-repeats-fields", is_refused(&restarted));
    let kept =
        |new: Qpc| (new.st(), new.pd(), new.cqn_snd(), new.cqn_rcv(), new.mtu(), new.log_msg_max());
    let tried = restarted.and_then(|()| {
        ensure!(kept(bare::query(&qp)?) == kept(old), "the context has lost them");
        send_to_itself(&mut far, &mut qp, &mut receives)
    });
    lab.attempt("a QP that sends each field once", tried);
    Ok(())
}

pub(super) fn ud_nop(lab: &Lab) -> Result<()> {
    let (near, far) = lab.ends()?;
    let (mut qp, _receives) = QpBuilder::ud(&near.pd, &near.cq).create()?;
    let (peer, _receives) = QpBuilder::ud(&far.pd, &far.cq).create()?;
    qp.post_to(&qp.destination(&peer.endpoint())?, Request::send(()))?;
    // With no completion to come, this posts a NOP.
    qp.drain();
    let cqe = bare::awaited(&near.cq, 1)?[0];
    ensure!(
        cqe.wqe_opcode() == WqeOpcode::NOP,
        "the first completion is that of a {}",
        cqe.wqe_opcode()
    );
    let done = bare::succeeded(&cqe);
    lab.quirk("no-ud-nop", done.is_err());
    done.map(|()| lab.note("it completed"))
}

pub(super) fn strong_ordering(lab: &Lab) -> Result<()> {
    const ROUNDS: u64 = 32;
    const LEN: u64 = 200 << 10;
    let Link { mut near, far, mut qp, peer: _peer, .. } = lab.link(|qp| qp)?;
    let (into, from) = (near.memory.slice(0, LEN)?, far.memory.remote().slice(0, LEN)?);
    let (last, beyond) = (from.slice(LEN - 8, 8)?, far.memory.remote().slice(LEN, 8)?);
    let write = |to| Request::write(Inline(&[0xff; 8]), to);
    let strong = |to| write(to).fence_mode(FenceMode::STRONG_ORDERING);
    for round in 0..ROUNDS {
        let bytes = far.fill(LEN - 8, 8, round)?;
        let mut batch = qp.batch();
        batch.push(Request::read(into, from))?;
        let culprit = if round % 2 == 0 {
            batch.push(strong(last).signalled())?;
            "the strongly ordered write"
        } else {
            batch.push(strong(beyond))?;
            batch.push(write(last).signalled())?;
            "a write behind the strongly ordered one"
        };
        drop(batch);
        near.expect(0)?;
        let passed = near.holds(LEN - 8, &bytes).is_err();
        lab.quirk("strong-order-passes-reads", passed);
        ensure!(!passed, "in round {round}, the read saw {culprit}");
    }
    lab.note(format_args!("none of {ROUNDS} long reads saw a later write"));

    if lab.device().caps().supports(Feature::Atomics) {
        for round in 0..ROUNDS {
            far.memory.write(LEN - 8, &[0; 8])?;
            let mut batch = qp.batch();
            batch.push(Request::fetch_add(near.memory.slice(0, 8)?, last, 1))?;
            batch.push(strong(last).signalled())?;
            drop(batch);
            near.expect(0)?;
            (near.holds(0, &[0; 8]).and_then(|()| far.holds(LEN - 8, &[0xff; 8])))
                .with_context(|| format!("in round {round}, the write passed an atomic"))?;
        }
        lab.note("nor did as many atomics");
    }
    Ok(())
}

/// How many sequence numbers the far end of a fresh connection sees `act` take.
fn taken(lab: &Lab, act: impl FnOnce(&mut Link) -> Result<()>) -> Result<u32> {
    let mut link = lab.link(|qp| qp.max_key_parts(1))?;
    let before = bare::query(&link.peer)?.next_rcv_psn();
    act(&mut link)?;
    Ok(bare::query(&link.peer)?.next_rcv_psn().wrapping_sub(before).value())
}

pub(super) fn sequence_numbers(lab: &Lab) -> Result<()> {
    let nop = taken(lab, |link| Bench::new(&mut link.qp, &link.near.cq).nop())?;
    let umr = taken(lab, |link| {
        let key = BlankKey::new(&lab.pd, |key| key)?;
        Bench::new(&mut link.qp, &link.near.cq).bind(&key, link.near.memory.local(), false)
    })?;
    let read = taken(lab, |Link { near, far, qp, .. }| {
        let len = 3 * u64::from(lab.device().port()?.active_mtu.bytes()) + 1;
        qp.post(Request::read(near.memory.slice(0, len)?, far.memory.remote()).signalled())?;
        near.expect(0).map(drop)
    })?;
    lab.note(format_args!("a NOP took {nop}, a UMR {umr} and a read of 4 packets {read}"));
    lab.quirk("nop-takes-psn", nop == 1);
    ensure!([nop, umr, read] == [0, 0, 4], "replay would misjudge requests");
    Ok(())
}

pub(super) fn failed_qp(lab: &Lab) -> Result<()> {
    let impatient = |qp: QpBuilder| qp.retries(0).ack_timeout(Duration::from_millis(200));
    let Link { mut near, far, mut qp, peer, mut receives } = lab.link(impatient)?;
    let before = bare::query(&peer)?.next_rcv_psn();
    let (source, bytes) = (near.memory.slice(0, 8)?, near.fill(0, 8, 1)?);
    receives.post(far.memory.slice(8, 8)?, 0)?;
    qp.post(Request::write(source, far.memory.remote()))?;
    qp.post(Request::send(source).signalled())?;
    near.expect(0)?;
    peer.fail()?;
    let received = || anyhow::Ok(bare::query(&peer)?.next_rcv_psn().wrapping_sub(before).value());
    let count = received()?;
    lab.quirk("failed-qp-forgets-psn", count != 2);
    ensure!(count == 2, "after 2 packets, `next_rcv_psn` has moved by {count}");
    far.holds(0, &bytes).context("the write that it counts")?;
    let delivered = bare::entries(&far.cq).first().map(bare::succeeded);
    delivered.context("the send that it counts is not in the CQ")??;

    near.fill(0, 8, 2)?;
    qp.post(Request::write(source, far.memory.remote()).signalled())?;
    let error = near.failure()?;
    far.holds(0, &bytes).context("a write to the failed QP landed")?;
    ensure!(received()? == count, "a write to the failed QP was counted");
    lab.note(format_args!("it counted 2 packets, and a third gave {}", bare::codes(error.cqe())));
    Ok(())
}

pub(super) fn stopped_qp(lab: &Lab) -> Result<()> {
    let Link { mut near, mut far, mut qp, peer: _peer, mut receives } = lab.link(|qp| qp)?;
    // With no buffer for it, the send is tried again and again.
    qp.post(Request::send(()).signalled())?;
    let early = within(lab.patience / 100, || Ok(near.cq.poll().next()))?;
    ensure!(early.is_none(), "a send with no buffer did not wait: {early:?}");
    qp.fail()?;
    receives.post((), 0)?;
    let sent = near.outcome()?;
    let ran = sent.is_ok() || within(lab.patience / 20, || Ok(far.cq.poll().next()))?.is_some();
    lab.quirk("late-stop", ran);
    ensure!(!ran, "a waiting send took a buffer that was posted after 2ERR had returned");
    lab.note("a waiting send failed, and did not take the buffer that was posted after 2ERR");
    Ok(())
}

pub(super) fn no_receive_queue(lab: &Lab) -> Result<()> {
    let (mut near, far) = lab.ends()?;
    let create = |end| lab.rc(end).rnr_retries(0).create_send_only();
    let (mut qp, _peer) = connect(create(&near)?, create(&far)?)?;
    qp.post(Request::send(()).signalled())?;
    let error = near.failure()?;
    lab.quirk("rnr-without-queue", error.syndrome() == Some(CqeSyndrome::RNR_RETRY_EXC_ERR));
    let found = format!("it gave {}", bare::codes(error.cqe()));
    ensure!(error.syndrome() == Some(CqeSyndrome::REMOTE_INVAL_REQ_ERR), found);
    lab.note(found);
    Ok(())
}
