//! QP 1, through which a port's management datagrams come and go.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use mlx5_prm::Mad;
use zerocopy::IntoBytes;

use super::message::Route;
use crate::device::{Device, Pd};
use crate::queue::cq::{Cq, Wake};
use crate::queue::memory::Region;
use crate::queue::qp::{Qp, QpBuilder};
use crate::queue::recv::RecvQueue;
use crate::ring::Request;
use crate::tracking::{Completion, CompletionKind};
use crate::values::{Access, Endpoint, Error, Gid, Grh, Mtu, Result, TransportKind, Ud, log};

/// The number by which every port knows it, and its Q_Key.
const NUMBER: u32 = 1;
const QKEY: u32 = 0x8001_0000;

/// As many receives as Linux posts, and as many sends as it allows.
const RECEIVES: u64 = 512;
const SENDS: u64 = 128;
/// How many completions are taken before sending gets a turn.
const BURST: usize = 64;

/// The region holds the receives' buffers, the sends' buffers and the spill, in that order.
const RECEIVE_BYTES: u64 = (Grh::BYTES + Mad::BYTES) as u64;
const SEND_BYTES: u64 = Mad::BYTES as u64;
const SENDS_AT: u64 = RECEIVES * RECEIVE_BYTES;
/// All receives share room for the rest of a datagram that is too long, which would fail the QP.
const SPILL_AT: u64 = SENDS_AT + SENDS * SEND_BYTES;
const SPILL_BYTES: u64 = Mtu::Bytes4096.bytes() as u64;

#[derive(Debug)]
pub(super) struct Qp1 {
    qp: Qp<Ud>,
    receives: RecvQueue,
    cq: Cq,
    memory: Region,
    is_ethernet: bool,
    /// How many sends were posted, and how many of them have completed.
    sent: u64,
    completed: u64,
    /// Whether one has failed, which stops the send queue.
    is_stopped: bool,
}

impl Qp1 {
    pub(super) fn open(device: &Device, is_ethernet: bool) -> Result<Self> {
        let (pd, cq) = (Pd::new(device)?, Cq::new(device, (RECEIVES + SENDS) as u32)?);
        let memory = Region::new(&pd, (SPILL_AT + SPILL_BYTES) as usize, Access::LOCAL_WRITE)?;
        let (qp, receives) = QpBuilder::ud(&pd, &cq)
            .management()
            .qkey(QKEY)
            .blueflame(false)
            .send_depth(SENDS as u32)
            .recv_depth(RECEIVES as u32)
            .recv_slices(2)
            .create()?;
        let mut qp1 = Self {
            qp,
            receives,
            cq,
            memory,
            is_ethernet,
            sent: 0,
            completed: 0,
            is_stopped: false,
        };
        (0..RECEIVES).try_for_each(|buffer| qp1.post_receive(buffer))?;
        Ok(qp1)
    }

    fn post_receive(&mut self, buffer: u64) -> Result<()> {
        let own = self.memory.slice(buffer * RECEIVE_BYTES, RECEIVE_BYTES)?;
        Ok(self.receives.post(&[own, self.memory.slice(SPILL_AT, SPILL_BYTES)?], buffer)?)
    }

    /// Gives some of the datagrams that have come, of the right length and from where an answer
    /// can reach.
    ///
    /// This and all that leads to it are `#[inline]`, so that only a crate that connects compiles
    /// them. If this crate polled a CQ, every program would share its copies of the poller's cold
    /// functions, and pay in each poll for calling them through a table.
    #[inline]
    pub(super) fn receive(&mut self) -> Result<Vec<(Route, Mad)>> {
        let mut arrived = Vec::new();
        for completion in Vec::from_iter(self.cq.poll().take(BURST)) {
            match completion {
                Ok(done) if done.kind() == CompletionKind::Receive => {
                    arrived.extend(self.read(&done));
                    self.post_receive(done.cookie())?;
                }
                Ok(_) => self.completed += 1,
                Err(error) if error.is_receive() => return Err(error.into()),
                Err(error) => {
                    log!(info, "a message of the connection manager is lost: {error}");
                    (self.completed, self.is_stopped) = (self.completed + 1, true);
                }
            }
        }
        Ok(arrived)
    }

    fn read(&self, done: &Completion) -> Option<(Route, Mad)> {
        let (mut buffer, sender) = ([0; RECEIVE_BYTES as usize], done.sender());
        (u64::from(done.byte_len()) == RECEIVE_BYTES).then_some(())?;
        self.memory.read(done.cookie() * RECEIVE_BYTES, &mut buffer).ok()?;
        let (header, mad) = Grh::split(&buffer)?;
        let route = Route {
            lid: if self.is_ethernet { 0 } else { sender.lid },
            gid: if sender.has_grh { header.source } else { Gid::default() },
        };
        if let Err(error) = self.qp.destination(&endpoint(route)) {
            log!(info, "a management datagram cannot be answered: {error}");
            return None;
        }
        Some((route, Mad::from_array(mad.try_into().ok()?)))
    }

    /// Sends from the front of `outbox` while there is room.
    pub(super) fn send(&mut self, outbox: &mut VecDeque<(Route, Mad)>) -> Result<()> {
        if self.is_stopped && self.is_idle() {
            self.qp.recover()?;
            self.is_stopped = false;
        }
        while !self.is_stopped
            && self.sent - self.completed < SENDS
            && let Some((route, mad)) = outbox.pop_front()
        {
            // Only a model's neighbours come and go. What cannot reach one counts as lost.
            let Ok(to) = self.qp.destination(&endpoint(route)) else { continue };
            let at = SENDS_AT + self.sent % SENDS * SEND_BYTES;
            self.memory.write(at, mad.as_bytes())?;
            // As an array, so that programs do not share this crate's copy of the usual slow path.
            let payload = [self.memory.slice(at, SEND_BYTES)?];
            self.qp.post_to(&to, Request::send(&payload).signalled())?;
            self.sent += 1;
        }
        Ok(())
    }

    /// Whether all that was sent has left.
    pub(super) fn is_idle(&self) -> bool {
        self.sent == self.completed
    }

    /// Says whether to sleep on the [descriptor](Self::descriptor) until the next completion.
    pub(super) fn arm(&mut self) -> Result<bool> {
        self.cq.arm(Wake::Any)
    }

    pub(super) fn descriptor(&mut self) -> Result<OwnedFd> {
        self.cq.descriptor()?.try_clone_to_owned().map_err(Error::io("duplicate a descriptor"))
    }
}

fn endpoint(Route { lid, gid }: Route) -> Endpoint {
    Endpoint {
        lid,
        gid,
        key: QKEY.into(),
        ..Endpoint::new(TransportKind::Ud, NUMBER, Mtu::Bytes256)
    }
}
