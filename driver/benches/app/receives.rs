//! Polling receives: of a shared queue in several orders, and of an inbox.

use anyhow::Result;
use mlx5::sim::Fabric;
use mlx5::{
    Access, Bytes, Cq, CqBuilder, Inbox, QpBuilder, Region, Request, SrqBuilder, Strides, Striding,
    Topology,
};

use super::polls::cookies;
use super::rig::{BATCH, OPS, Random, Row, domain, drain, forever, looped};
use crate::common::{Card, Counts, count};

#[inline(never)]
fn lengths(cq: &mut Cq, sum: &mut u64) -> usize {
    let mut polled = 0;
    for completion in cq.poll().take(BATCH) {
        let done = completion.unwrap();
        *sum += done.cookie() + u64::from(done.byte_len());
        polled += 1;
    }
    polled
}

/// Reads each message in place, and gives its buffer back.
#[inline(never)]
fn messages(cq: &mut Cq, inbox: &mut Inbox, sum: &mut u64) -> usize {
    let mut polled = 0;
    for completion in cq.poll().take(BATCH) {
        if let Some(message) = completion.unwrap().into_message() {
            let bytes = inbox.bytes(&message);
            *sum += bytes.len() as u64 + u64::from(bytes[0]);
            inbox.release(message);
        }
        polled += 1;
    }
    polled
}

/// Counts the ninth round of receives that complete as `reorder` leaves them.
fn shared(topology: Topology, reorder: fn(&mut [u16])) -> Result<Counts> {
    let pd = domain(&Fabric::stepped(0))?;
    let cq = forever(Cq::new(pd.device(), 2048)?);
    let region = forever(Region::new(&pd, 256 * OPS, Access::REMOTE)?);
    let srq = forever(SrqBuilder::new(&pd, cq, OPS as u32).prefer(&[topology]).create()?);
    let mut card = Card::new(cq);
    card.add_sender(forever(looped(QpBuilder::rc(&pd, cq).create_on(srq)?)?));
    card.set_receiver(srq.memory(), true);
    card.reorder = reorder;
    let mut counts = Counts::default();
    for round in 0..9 {
        (0..OPS as u64).try_for_each(|at| srq.post(region.slice(256 * at, 256)?, at))?;
        card.run(64);
        let sum = &mut 0;
        let mut poll = || assert!(drain(|| lengths(cq, sum)) == OPS);
        if round < 8 {
            poll()
        } else {
            counts = count(&mut poll)
        }
        assert_eq!(*sum, (0..OPS as u64).map(|cookie| cookie + 64).sum::<u64>());
    }
    Ok(counts)
}

/// Counts the second round of messages of `len` bytes, which the model delivers `burst` at a time.
fn inbox(topology: Topology, len: u64, burst: usize, compressed: bool) -> Result<Counts> {
    let fabric = Fabric::stepped(0);
    let pd = domain(&fabric)?;
    let mut sent = Cq::new(pd.device(), 1024)?;
    let mut cq = CqBuilder::new(pd.device(), 8192).compressed(compressed).create()?;
    let buffers = if matches!(topology, Topology::MessageBased(_)) { 4 } else { OPS as u32 };
    let srq = SrqBuilder::new(&pd, &cq, buffers).prefer(&[topology]);
    let mut inbox = srq.create_inbox(Bytes::new(4096))?;
    let sender = QpBuilder::rc(&pd, &sent).send_depth(512).create_send_only()?;
    let receiver = QpBuilder::rc(&pd, &sent).send_depth(2).create_on(&inbox)?;
    let (to_sender, to_receiver) = (sender.endpoint(), receiver.endpoint());
    let (mut sender, _receiver) = (sender.connect(&to_receiver)?, receiver.connect(&to_sender)?);
    let source = Region::new(&pd, len as usize, Access::empty())?;

    let mut counts = Vec::new();
    for done in (0..2 * OPS).step_by(burst) {
        let mut batch = sender.batch();
        (0..burst).try_for_each(|_| batch.push(Request::send(source.local()).signalled()))?;
        drop(batch);
        fabric.run_until_idle();
        let sum = &mut 0;
        let mut poll = || assert!(drain(|| messages(&mut cq, &mut inbox, sum)) == burst);
        if done < OPS {
            poll()
        } else {
            counts.push(count(&mut poll))
        }
        assert_eq!((*sum, drain(|| cookies(&mut sent, &mut 0))), (len * burst as u64, burst));
    }
    Ok(counts.into_iter().sum())
}

pub(super) fn rows() -> Result<Vec<Row>> {
    use Topology::{Cyclic, List};

    let shuffle = |taken: &mut [u16]| {
        let mut random = Random::new();
        taken.chunks_mut(8).for_each(|eight| random.shuffle(eight));
    };
    let striding = Topology::MessageBased(Striding::new(Bytes::new(256), Strides::new(1024)));
    let (ordered, shuffled, turn) = ("SRQ in order", "SRQ shuffled in 8s", "turn 64 B, burst 256");
    Ok(vec![
        Row::new("SRQ receive, in order", ordered, shared(List, |_| ())?),
        Row::new("SRQ receive, shuffled in eights", shuffled, shared(List, shuffle)?),
        Row::new("SRQ receive, first one last", shuffled, shared(List, |all| all.rotate_left(1))?),
        Row::new("cyclic SRQ receive, in order", ordered, shared(Cyclic, |_| ())?),
        Row::new("cyclic SRQ receive, shuffled in eights", shuffled, shared(Cyclic, shuffle)?),
        Row::new("inbox, 64 bytes", turn, inbox(List, 64, OPS, false)?),
        Row::new("inbox, 64 bytes, one a poll", "turn 64 B, burst 1", inbox(List, 64, 1, false)?),
        Row::new("inbox, 64 bytes, cyclic", turn, inbox(Cyclic, 64, OPS, false)?),
        Row::new("inbox, 64 bytes, message-based", turn, inbox(striding, 64, OPS, false)?),
        Row::new("inbox, 64 bytes, compressed", turn, inbox(List, 64, OPS, true)?),
        Row::new(
            "inbox, 32 bytes in the CQE",
            "turn 32 B in CQE, burst 256",
            inbox(List, 32, OPS, false)?,
        ),
    ])
}
