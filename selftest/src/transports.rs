//! Unreliable connections, XRC, multicast and DC streams.

use std::net::{IpAddr, Ipv6Addr};

use anyhow::{Context, Result, ensure};
use mlx5::{
    Bytes, Endpoint, Feature, Grh, QpBuilder, QpState, Request, SrqBuilder, TransportKind,
    XrcDomain, XrcSrqNumber,
};

use crate::rig::{End, Rig, same};

pub(crate) fn uc_write(rig: &Rig) -> Result<String> {
    const MOST: u64 = 10_000;
    let (mut near, mut far) = rig.ends()?;
    let qp = QpBuilder::uc(&near.pd, &near.cq).create_send_only()?;
    let (peer, mut receives) = QpBuilder::uc(&far.pd, &far.cq).create()?;
    let (to_qp, to_peer) = (qp.endpoint(), peer.endpoint());
    let (mut qp, _peer) = (qp.connect(&to_peer)?, peer.connect(&to_qp)?);
    for len in [0, 1, 64, 4097, MOST] {
        // Only the receiver can tell that a write has arrived.
        let (bytes, source) = (near.fill(0, len, len)?, near.memory.slice(0, len)?);
        receives.post((), len)?;
        receives.post(far.memory.slice(MOST, MOST)?, len)?;
        qp.post(Request::write(source, far.memory.remote()).immediate(len as u32))?;
        qp.post(Request::send(source).cookie(len).signalled())?;
        near.expect(len)?;
        let (written, sent) = (far.expect(len)?, far.expect(len)?);
        let got = (written.immediate(), written.byte_len(), sent.byte_len());
        ensure!(got == (Some(len as u32), len as u32, len as u32), "{len} bytes came as {got:?}");
        far.holds(0, &bytes)?;
        far.holds(MOST, &bytes)?;
    }
    Ok(format!("writes with immediate and sends of 0 to {MOST} bytes"))
}

pub(crate) fn xrc_send(rig: &Rig) -> Result<String> {
    const MOST: u64 = 10_000;
    let (mut near, far) = rig.ends()?;
    let domain = XrcDomain::new(far.pd.device())?;
    let qp = QpBuilder::xrc(&near.pd, &near.cq).create_sender()?;
    let receiver = QpBuilder::xrc(&far.pd, &far.cq).create_receiver(&domain)?;
    let (to_qp, to_receiver) = (qp.endpoint(), receiver.endpoint());
    let (mut qp, _receiver) = (qp.connect(&to_receiver)?, receiver.connect(&to_qp)?);

    // Neither queue shares a protection domain or a CQ with the other, or with the receiver.
    let queue = || -> Result<_> {
        let end = End::new(&mlx5::Pd::new(far.pd.device())?)?;
        let builder = SrqBuilder::new(&end.pd, &end.cq, 4).xrc_domain(&domain);
        Ok((builder.create_inbox(Bytes::new(MOST as u32))?, end))
    };
    let mut queues = [queue()?, queue()?];
    for (turn, len) in [0, 1, 64, 1000, 4097, MOST].into_iter().enumerate() {
        let (inbox, end) = &mut queues[turn % 2];
        let to = XrcSrqNumber::new(inbox.handle().number())?;
        let (bytes, source) = (near.fill(0, len, len)?, near.memory.slice(0, len)?);
        qp.post_to(to, Request::send(source))?;
        qp.post_to(to, Request::write(source, end.memory.remote()))?;
        let read = Request::read(near.memory.slice(MOST, len)?, end.memory.remote());
        qp.post_to(to, read.cookie(len).signalled())?;
        near.expect(len)?;
        near.holds(MOST, &bytes)?;
        let received = end.expect(0)?;
        ensure!(received.queue() == to_receiver.number, "it came through another receiver");
        let message = received.into_message().context("the message is missing")?;
        same(inbox.bytes(&message), &bytes)?;
    }
    Ok(format!(
        "sends, writes and reads of 0 to {MOST} bytes, for two queues with PDs and CQs of their own"
    ))
}

/// Between two devices, switches would have to be told of the group. So each talks to itself.
pub(crate) fn multicast(rig: &Rig) -> Result<String> {
    const LEN: u64 = 200;
    rig.require(Feature::Multicast)?;
    for pd in [&rig.near, &rig.far] {
        let gid = pd.device().port()?.default_gid().context("the port has no GID")?.gid;
        // Addresses for private use, and a LID that an administrator gives out last.
        let address = match gid.is_ipv4() {
            true => IpAddr::from([239, 255, 88, 5]),
            false => Ipv6Addr::new(0xff12, 0, 0, 0, 0, 0, 0x88, 5).into(),
        };
        let mut group = Endpoint::group(address.into(), 0xfffe);
        // Keeps out another self-test on the same network. The top bit has a meaning of its own.
        group.key = fastrand::u64(1..1 << 31);
        let queue = || -> Result<_> {
            let end = End::new(pd)?;
            let builder = QpBuilder::ud(pd, &end.cq).qkey(group.key as u32).hop_limit(1);
            Ok((builder.create()?, end))
        };
        let ((mut sender, _), mut near) = queue()?;
        let mut members = [queue()?, queue()?];
        let mut send = |to: &Endpoint, seed| -> Result<_> {
            let (bytes, send) =
                (near.fill(0, LEN, seed)?, Request::send(near.memory.slice(0, LEN)?));
            sender.post_to(&sender.destination(to)?, send.signalled())?;
            near.expect(0).map(|_| bytes)
        };
        let receive = |end: &mut End, cookie, bytes: &[u8]| -> Result<_> {
            end.expect(cookie)?;
            let buffer = end.memory.to_vec(cookie * 1024, Grh::BYTES + bytes.len())?;
            let (header, payload) =
                Grh::split(&buffer).context("there is no room for the header")?;
            same(payload, bytes).map(|()| header.destination)
        };

        for ((qp, receives), end) in &mut members {
            qp.join(&group)?;
            (0..2).try_for_each(|n| {
                anyhow::Ok(receives.post(end.memory.slice(n * 1024, 1024)?, n)?)
            })?;
        }
        let bytes = send(&group, 1)?;
        for (_, end) in &mut members {
            let named = receive(end, 0, &bytes)?;
            ensure!(named == group.gid, "the datagram claims to be for {named}");
        }
        let [((leaver, _), left), (_, stayed)] = &mut members;
        leaver.leave(&group);
        receive(stayed, 1, &send(&group, 2)?)?;
        receive(left, 1, &send(&leaver.endpoint(), 3)?).context("after leaving the group")?;
    }
    Ok("a datagram reaches both members on its device, and none that has left".into())
}

pub(crate) fn dc_streams(rig: &Rig) -> Result<String> {
    const LEN: u64 = 5000;
    let (mut near, far) = rig.ends()?;
    let mut qp =
        QpBuilder::dc(&near.pd, &near.cq).streams(2).failed_streams(2).create_initiator()?;
    let builder = SrqBuilder::new(&far.pd, &far.cq, 1).transport(TransportKind::Dc);
    let target = QpBuilder::dc(&far.pd, &far.cq).create_target(&builder.create()?)?;
    let (to, bytes) = (qp.destination(&target.endpoint())?, near.fill(0, LEN, 1)?);
    let source = near.memory.slice(0, LEN)?;
    let write = |n| {
        anyhow::Ok(
            Request::write(source, far.memory.remote().slice(n * LEN, LEN)?).cookie(n).signalled(),
        )
    };

    let closed = mlx5::Region::new(&far.pd, LEN as usize, mlx5::Access::LOCAL_WRITE)?;
    qp.post_on(1, &to, Request::write(source, closed.remote()))?;
    qp.post_on(2, &to, write(0)?)?;
    qp.post_on(1, &to, write(1)?)?;
    near.failure().context("a write to a region without the right")?;
    near.expect(0).context("on another stream")?;
    ensure!(near.failure()?.is_flush(), "the rest of the failed stream was not flushed");
    ensure!(qp.query()?.state == QpState::Ready, "one stream has failed the initiator");
    qp.reset_stream(1)?;
    qp.post_on(1, &to, write(2)?)?;
    near.expect(2)?;
    far.holds(0, &[&bytes[..], &[0; LEN as usize], &bytes].concat())?;
    Ok("a failed stream is flushed while another goes on, and works after its reset".into())
}
