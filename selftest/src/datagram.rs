//! The transports that name a destination in each request.

use anyhow::{Context, Result, ensure};
use mlx5::{Bytes, DcTarget, Grh, Inbox, QpBuilder, Request, SrqBuilder, TransportKind};

use crate::rig::{End, Rig, same};

pub(crate) fn ud_send(rig: &Rig) -> Result<String> {
    let (mut near, mut far) = rig.ends()?;
    // Naming a GID asks for a global route header on InfiniBand too.
    let gid = near.pd.device().port()?.default_gid().context("the port has no GID")?;
    let (mut qp, _receives) = QpBuilder::ud(&near.pd, &near.cq).gid_index(gid.index).create()?;
    let (peer, mut receives) = QpBuilder::ud(&far.pd, &far.cq).create()?;
    let to = qp.destination(&peer.endpoint())?;
    let mtu = u64::from(peer.endpoint().mtu.min(qp.endpoint().mtu).bytes());
    for len in [0, 1, 100, mtu] {
        let bytes = near.fill(0, len, len)?;
        receives.post(far.memory.slice(0, Grh::BYTES as u64 + mtu)?, len)?;
        qp.post_to(&to, Request::send(near.memory.slice(0, len)?).cookie(len).signalled())?;
        near.expect(len)?;
        let received = far.expect(len)?;
        let buffer = far.memory.to_vec(0, received.byte_len() as usize)?;
        let (header, payload) = Grh::split(&buffer).context("there is no room for the header")?;
        same(payload, &bytes)?;
        let sender = received.sender();
        let is_ours = sender.number == qp.number() && sender.has_grh && header.source == gid.gid;
        ensure!(is_ours, "the datagram claims to be from {sender:?}, {header:?}");
    }
    Ok(format!("datagrams of 0 to {mtu} bytes, with their sender's number and GID"))
}

fn targets(far: &End) -> Result<(Inbox, [DcTarget; 2])> {
    let inbox = SrqBuilder::new(&far.pd, &far.cq, 4)
        .transport(TransportKind::Dc)
        .create_inbox(Bytes::new(10_000))?;
    let builder = QpBuilder::dc(&far.pd, &far.cq);
    let targets = [builder.create_target(&inbox)?, builder.create_target(&inbox)?];
    Ok((inbox, targets))
}

pub(crate) fn dc_write(rig: &Rig) -> Result<String> {
    const LEN: u64 = 10_000;
    let (mut near, far) = rig.ends()?;
    let (_inbox, targets) = targets(&far)?;
    let mut qp = QpBuilder::dc(&near.pd, &near.cq).create_initiator()?;
    let (source, back) = (near.memory.slice(0, LEN)?, near.memory.slice(LEN, LEN)?);
    for (n, target) in (0..).zip(&targets) {
        let (to, remote) =
            (qp.destination(&target.endpoint())?, far.memory.remote().slice(n * LEN, LEN)?);
        let bytes = near.fill(0, LEN, n)?;
        qp.post_to(&to, Request::write(source, remote))?;
        qp.post_to(&to, Request::read(back, remote).cookie(n).signalled())?;
        near.expect(n)?;
        near.holds(LEN, &bytes)?;
        far.holds(n * LEN, &bytes)?;

        let mut wrong = target.endpoint();
        wrong.key ^= 1;
        qp.post_to(
            &qp.destination(&wrong)?,
            Request::write(source, far.memory.remote().slice(2 * LEN, LEN)?),
        )?;
        near.failure().context("with a wrong access key")?;
        far.holds(2 * LEN, &[0; LEN as usize])?;
        qp.recover()?;
    }
    Ok("writes to two targets, read back; a wrong key is refused, and the initiator recovers"
        .into())
}

pub(crate) fn dc_send(rig: &Rig) -> Result<String> {
    let (mut near, mut far) = rig.ends()?;
    let (mut inbox, targets) = targets(&far)?;
    let mut qp = QpBuilder::dc(&near.pd, &near.cq).create_initiator()?;
    for (len, target) in [0, 1, 64, 1000, 4097, 10_000].into_iter().zip(targets.iter().cycle()) {
        let bytes = near.fill(0, len, len)?;
        let send = Request::send(near.memory.slice(0, len)?).cookie(len).signalled();
        qp.post_to(&qp.destination(&target.endpoint())?, send)?;
        near.expect(len)?;
        let received = far.expect(0)?;
        ensure!(received.queue() == target.endpoint().number, "it came to the other target");
        let message = received.into_message().context("the message is missing")?;
        same(inbox.bytes(&message), &bytes)?;
        inbox.release(message);
    }
    Ok("sends of 0 to 10000 bytes to two targets in turn".into())
}
