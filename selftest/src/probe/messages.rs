//! Where a message-based receive queue puts messages, as its CQEs say.

use std::fmt::{self, Display};

use anyhow::{Context, Result, bail, ensure};
use mlx5::prm::{Cqe64, CqeSyndrome};
use mlx5::{Bytes, Feature, Inbox, Qp, Rc, Request, SrqBuilder, Strides, Striding, Topology};

use super::bare;
use super::lab::Lab;
use crate::rig::{End, connect, pattern, same};

const STRIDE: u32 = 256;
const STRIDES: u32 = 512;
const LONGEST: u32 = 32 * STRIDE;

/// What a CQE says of a buffer's strides.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Place {
    filler: bool,
    /// Counted from the first that was used.
    buffer: usize,
    first: u32,
    strides: u32,
}

impl Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { filler, buffer, first, strides } = *self;
        write!(f, "{}{buffer}:{first}+{strides}", if filler { "filler " } else { "" })
    }
}

fn listed(places: &[Place]) -> String {
    Vec::from_iter(places.iter().map(Place::to_string)).join(", ")
}

fn places(entries: &[Cqe64]) -> Result<Vec<Place>> {
    let mut buffers = Vec::new();
    let place = |cqe: &Cqe64| {
        bare::succeeded(cqe)?;
        let buffer =
            buffers.iter().position(|&known| known == cqe.wqe_counter()).unwrap_or_else(|| {
                buffers.push(cqe.wqe_counter());
                buffers.len() - 1
            });
        let (count, first) = (cqe.striding(), cqe.stride_index().into());
        Ok(Place { filler: count.filler(), buffer, first, strides: count.strides().get().into() })
    };
    entries.iter().map(place).collect()
}

struct Queue {
    near: End,
    far: End,
    inbox: Inbox,
    qp: Qp<Rc>,
    _peer: Qp<Rc>,
}

impl Queue {
    fn new(lab: &Lab) -> Result<Self> {
        lab.device().caps().require(Feature::MessageBasedRc)?;
        let (near, far) = lab.ends()?;
        let striding = Striding::new(Bytes::new(STRIDE), Strides::new(STRIDES));
        let builder =
            SrqBuilder::new(&far.pd, &far.cq, 2).prefer(&[Topology::MessageBased(striding)]);
        let inbox = builder.create_inbox(Bytes::new(LONGEST))?;
        let (qp, peer) = connect(
            lab.rc(&near).create_send_only()?,
            lab.rc(&far).send_depth(2).create_on(&inbox)?,
        )?;
        Ok(Self { near, far, inbox, qp, _peer: peer })
    }

    fn post(&mut self, len: u32) -> Result<()> {
        self.near.fill(0, len.into(), len.into())?;
        Ok(self.qp.post(Request::send(self.near.memory.slice(0, len.into())?).signalled())?)
    }

    /// Sends messages of these lengths in turn, and gives every CQE's place.
    fn send(&mut self, lengths: &[u32]) -> Result<Vec<Place>> {
        for &len in lengths {
            self.post(len)?;
            self.near.expect(0).with_context(|| format!("a send of {len} bytes"))?;
        }
        let mut count = lengths.len();
        loop {
            let places = places(&bare::awaited(&self.far.cq, count)?)?;
            if places.iter().filter(|place| !place.filler).count() >= lengths.len() {
                return Ok(places);
            }
            count = places.len() + 1;
        }
    }

    /// Has the driver find the bytes of what was sent.
    fn receive(&mut self, lengths: &[u32]) -> Result<()> {
        lengths.iter().try_for_each(|&len| {
            let message = self.far.expect(0)?.into_message().context("the message is missing")?;
            same(self.inbox.bytes(&message), &pattern(len.into(), len.into()))
                .with_context(|| format!("a message of {len} bytes"))
        })
    }
}

/// The places of messages that lie back to back, each with at least `least` strides.
fn packed(lengths: &[u32], least: u32) -> Vec<Place> {
    let place = |next: &mut u32, len: &u32| {
        let (first, strides) = (*next, len.div_ceil(STRIDE).max(least));
        *next += strides;
        Some(Place { filler: false, buffer: 0, first, strides })
    };
    lengths.iter().scan(0, place).collect()
}

pub(super) fn message_placement(lab: &Lab) -> Result<()> {
    const LENGTHS: [u32; 8] = [1, STRIDE, STRIDE + 1, 0, 100, 4097, LONGEST, 1];
    let mut queue = Queue::new(lab)?;
    let found = queue.send(&LENGTHS)?;
    lab.note(format_args!(
        "messages of {LENGTHS:?} bytes took these strides of {STRIDE}, as buffer:first+count: {}",
        listed(&found)
    ));
    lab.quirk("empty-message-takes-stride", found == packed(&LENGTHS, 1));
    queue.receive(&LENGTHS).context("the driver does not follow them")?;
    let assumed = packed(&LENGTHS, 0);
    ensure!(found == assumed, "the driver follows the card, but {} was assumed", listed(&assumed));
    Ok(())
}

pub(super) fn message_fillers(lab: &Lab) -> Result<()> {
    // The first short message finds just room for the longest, and the second a stride less.
    let mut lengths = vec![LONGEST; (STRIDES * STRIDE / LONGEST - 1) as usize];
    lengths.extend([STRIDE, STRIDE, LONGEST]);
    let mut queue = Queue::new(lab)?;
    let (found, skipped) = (queue.send(&lengths)?, lengths.len() - 3);
    let tail = STRIDES - LONGEST / STRIDE;
    let place = |filler, buffer, first, strides| Place { filler, buffer, first, strides };
    let (short, longest) = (place(false, 0, tail, 1), LONGEST / STRIDE);
    let assumed = [
        short,
        place(true, 0, tail + 1, longest - 1),
        place(false, 1, 0, 1),
        place(false, 1, 1, longest),
    ];
    let found = &found[skipped..];
    lab.note(format_args!(
        "with {longest} of {STRIDES} strides left, messages of 1, 1 and {longest} gave, as buffer:first+count: {}",
        listed(found)
    ));
    lab.quirk("late-fillers", found.starts_with(&[short, place(false, 0, tail + 1, 1)]));
    queue.receive(&lengths).context("the driver does not follow them")?;
    ensure!(found == assumed, "the driver follows the card, but {} was assumed", listed(&assumed));
    Ok(())
}

pub(super) fn message_too_long(lab: &Lab) -> Result<()> {
    let mut queue = Queue::new(lab)?;
    queue.post(LONGEST + STRIDE)?;
    let Err(sent) = queue.near.outcome()? else {
        lab.quirk("long-messages-fit", true);
        bail!("it arrived, at {}", listed(&places(&bare::awaited(&queue.far.cq, 1)?)?));
    };
    lab.note(format_args!("the sender got {}", bare::codes(sent.cqe())));
    let received = bare::awaited(&queue.far.cq, 1)?[0];
    let error = bare::as_error(&received).context("the receiver got no error")?;
    let found = format!("the receiver got {}", bare::codes(&error));
    ensure!(error.syndrome() == CqeSyndrome::LOCAL_LENGTH_ERR, found);
    lab.note(found);
    Ok(())
}
