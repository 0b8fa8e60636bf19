//! Buffers that are written in place and lent to requests.

use anyhow::{Context, Result, ensure};
use mlx5::{Buffer, BufferPool, Bytes, RemoteSlice, Request, SrqBuilder};

use crate::rig::{End, Rig, connect, pattern, same};

const LEN: u64 = 5000;

fn back(end: &mut End, cookie: u64) -> Result<Buffer> {
    end.expect(cookie)?.take_buffer().context("the completion has no buffer")
}

pub(crate) fn lent_buffers(rig: &Rig) -> Result<String> {
    let (mut near, mut far) = rig.ends()?;
    let inbox = SrqBuilder::new(&far.pd, &far.cq, 2).create_inbox(Bytes::new(LEN as u32))?;
    let (mut qp, mut peer) = connect(near.rc().create_send_only()?, far.rc().create_on(&inbox)?)?;
    let pool = BufferPool::new(&near.pd, 2, LEN as usize)?;
    let take = || pool.take().context("a buffer has not come back");

    // More messages than the inbox has buffers, and the first is short enough to come in its CQE.
    for len in [8, 100, 1000, LEN] {
        let (mut buffer, mut bytes) = (take()?, pattern(len, len));
        buffer.set_len(bytes.len())?;
        buffer.copy_from_slice(&bytes);
        qp.lend(Request::send(()).cookie(1), buffer)?;
        let mut buffer = back(&mut near, 1)?;

        let mut message = inbox.buffer(far.expect(0)?.into_message().context("no message")?);
        same(&message, &bytes)?;
        message.reverse();
        bytes.reverse();
        peer.lend(Request::write((), near.memory.remote()).cookie(2), message)?;
        same(&back(&mut far, 2)?, &bytes)?;

        let bytes = far.fill(0, len, !len)?;
        buffer.fill(0);
        qp.lend(Request::read((), far.memory.remote()).cookie(3), buffer)?;
        same(&back(&mut near, 3)?, &bytes)?;
        // The read's reply has followed the peer's write.
        near.holds(0, &Vec::from_iter(pattern(len, len).into_iter().rev()))?;
    }

    let nowhere = RemoteSlice::new(8, LEN, far.memory.remote().key());
    qp.lend(Request::write((), nowhere), take()?)?;
    qp.lend(Request::write((), nowhere), take()?)?;
    ensure!(pool.available() == 0, "a buffer came back before its completion");
    for _ in 0..2 {
        near.failure()?.take_buffer().context("a failed request has kept its buffer")?;
    }
    ensure!(pool.available() == 2, "a buffer is lost");
    Ok("sent, forwarded and read into in place; each came back, after a failure too".into())
}
