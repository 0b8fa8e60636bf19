//! The responder of a connection: sequence checks, execution and replies.
//!
//! Requests are executed as they arrive. Replies leave in the responder's turn, and a read takes
//! its bytes only then, so it can see a later write, as on a card.

mod datagram;
mod execute;
mod target;
mod unacknowledged;

use std::collections::VecDeque;

use mlx5_prm::EventType;

pub(super) use target::{Source, Target};

use super::counters::Counter;
use super::failure::Failure;
use super::receive::Slot;
use super::{BURST, Core};
use crate::memory::keys::{Access, Buffer, User};
use crate::wire::packet::{Body, Disorder, Packet, Part, Psn, Route, Service, Verdict};

/// Replies to repeated requests are not queued beyond this.
const MAX_REPLIES: usize = 256;

/// Where replies go.
#[derive(Clone, Copy)]
pub(super) struct Peer {
    pub(super) route: Route,
    pub(super) service: Service,
    pub(super) qpn: u32,
}

/// A message of which the last packet has yet to come.
#[derive(Clone, Copy)]
enum Inbound {
    /// `slot` is `None` where each packet takes its own.
    Send {
        slot: Option<Slot>,
        received: u32,
    },
    Write {
        remote: Buffer,
        received: u32,
    },
}

#[derive(Clone, Copy)]
enum Answer {
    /// The bytes still to be sent.
    Read {
        remote: Buffer,
        /// Under XRC each request has a protection domain of its own.
        user: User,
        first: bool,
    },
    Atomic(u64),
}

#[derive(Clone, Copy)]
struct Reply {
    /// Of the next packet.
    psn: Psn,
    /// After the last packet.
    end: Psn,
    repeated: bool,
    answer: Answer,
}

/// Why a request was not executed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Rejection {
    NotReady,
    Invalid,
    Access,
    /// An error completion or an event has already told the driver.
    Reported(Verdict),
}

/// What is left after a responder's turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Progress {
    Idle,
    Busy,
    /// The connection has ended, with this event for the driver.
    Failed(Option<EventType>),
}

pub(super) struct Responder {
    pub(super) peer: Peer,
    pub(super) expected: Psn,
    /// A NAK has asked for `expected`, so later packets are dropped in silence.
    waiting: bool,
    /// The acknowledgement to send after the replies.
    due: Option<(Verdict, Psn)>,
    inbound: Option<Inbound>,
    /// UC: the buffer of a message that was dropped.
    spare: Option<Slot>,
    replies: VecDeque<Reply>,
    /// The results of recent atomics, which must not be executed again.
    results: VecDeque<(Psn, u64)>,
    fatal: Option<Rejection>,
}

impl Responder {
    pub(super) fn new(peer: Peer, expected: Psn) -> Self {
        let (replies, results) = Default::default();
        Self {
            peer,
            expected,
            waiting: false,
            due: None,
            inbound: None,
            spare: None,
            replies,
            results,
            fatal: None,
        }
    }

    pub(super) fn receive(&mut self, target: &mut Target, core: &mut Core, packet: &Packet) {
        if self.fatal.is_some() {
            return;
        }
        if packet.service == Service::Unacknowledged {
            self.receive_unacknowledged(target, core, packet);
        } else if packet.psn == self.expected {
            match self.execute(target, core, packet) {
                Ok(packets) => {
                    self.expected = self.expected + packets;
                    self.waiting = false;
                    target.count_request(core, packet);
                    let replied = matches!(packet.body, Body::Read(_) | Body::Atomic { .. });
                    self.due = (!replied).then_some((Verdict::Ack, packet.psn));
                }
                Err(refusal) => self.refuse(target, core, refusal, self.expected),
            }
        } else if packet.psn.precedes(self.expected) {
            target.count(core, Counter::DUPLICATE_REQUEST);
            self.repeat(target, core, packet);
        } else if !std::mem::replace(&mut self.waiting, true) {
            target.count(core, Counter::OUT_OF_SEQUENCE);
            self.due = Some((Verdict::OutOfSequence, self.expected));
        }
    }

    fn refuse(&mut self, target: &Target, core: &mut Core, refusal: Rejection, psn: Psn) {
        let verdict = match refusal {
            Rejection::NotReady => Verdict::NotReady { timer: target.rnr_timer },
            Rejection::Invalid => Verdict::InvalidRequest,
            Rejection::Access => Verdict::AccessError,
            Rejection::Reported(verdict) => verdict,
        };
        match verdict {
            Verdict::InvalidRequest => target.count(core, Counter::RESP_REMOTE_INVALID_REQUEST),
            Verdict::AccessError => target.count(core, Counter::RESP_REMOTE_ACCESS_ERRORS),
            _ => {}
        }
        self.due = Some((verdict, psn));
        self.waiting = true;
        self.fatal = Some(refusal).filter(|&refusal| refusal != Rejection::NotReady);
    }

    /// Answers a request that was executed before.
    fn repeat(&mut self, target: &Target, core: &Core, packet: &Packet) {
        let psn = packet.psn;
        let (packets, answer) = match packet.body {
            Body::Read(remote) if target.readable => {
                let Some(user) = target.user_for(core, packet) else { return };
                (target.packets(remote.len), Answer::Read { remote, user, first: true })
            }
            Body::Atomic { .. } => match self.results.iter().rfind(|result| result.0 == psn) {
                Some(&(_, value)) => (1, Answer::Atomic(value)),
                None => return,
            },
            _ => {
                self.due.get_or_insert((Verdict::Ack, self.expected.previous()));
                return;
            }
        };
        let end = psn + packets;
        // A late copy of an old request must not make a reply skip ahead.
        if self.replies.iter().any(|reply| reply.end == end && !psn.precedes(reply.psn)) {
            return;
        }
        self.replies.retain(|reply| reply.end != end);
        if packets <= self.expected - psn && self.replies.len() < MAX_REPLIES {
            let at = self.replies.partition_point(|reply| reply.psn.precedes(psn));
            self.replies.insert(at, Reply { psn, end, repeated: true, answer });
        }
    }

    /// Sends a burst of replies, and then the acknowledgement once all it covers has landed.
    pub(super) fn respond(&mut self, target: &Target, core: &mut Core) -> Progress {
        core.memory.trickle(target.stream());
        for _ in 0..BURST {
            let Some(reply) = self.replies.pop_front() else { break };
            self.reply(target, core, reply);
        }
        if !self.replies.is_empty() || core.memory.holds(target.stream()) {
            return Progress::Busy;
        }
        self.acknowledge(target, core);
        match self.fatal {
            None => Progress::Idle,
            Some(Rejection::Invalid) => Progress::Failed(Some(EventType::WQ_INVAL_REQ_ERROR)),
            Some(Rejection::Access) => Progress::Failed(Some(EventType::WQ_ACCESS_ERROR)),
            Some(_) => Progress::Failed(None),
        }
    }

    fn reply(&mut self, target: &Target, core: &mut Core, reply: Reply) {
        let (remote, user, first) = match reply.answer {
            Answer::Atomic(value) => {
                return self.send(target, core, reply.psn, Body::AtomicResponse(value), Vec::new());
            }
            Answer::Read { remote, user, first } => (remote, user, first),
        };
        let (part, mut payload) = (remote.part(0, target.mtu), core.payload());
        if part.len > 0 && core.memory.read(user, Access::RemoteRead, part, &mut payload).is_err() {
            // The key may rightly be gone by the time that a stray copy of the request comes.
            if !reply.repeated {
                self.replies.clear();
                self.refuse(target, core, Rejection::Access, reply.psn);
            }
            return;
        }
        let last = part.len == remote.len;
        self.send(target, core, reply.psn, Body::ReadResponse(Part { first, last }), payload);
        if !last {
            let answer =
                Answer::Read { remote: remote.part(part.len, u32::MAX), user, first: false };
            self.replies.push_front(Reply { psn: reply.psn + 1, answer, ..reply });
        }
    }

    fn acknowledge(&mut self, target: &Target, core: &mut Core) {
        if let Some((verdict, psn)) = self.due.take() {
            self.send(target, core, psn, Body::Acknowledge(verdict), Vec::new());
        }
    }

    fn send(&self, target: &Target, core: &mut Core, psn: Psn, body: Body, payload: Vec<u8>) {
        core.outbox.push(Packet {
            route: self.peer.route,
            service: self.peer.service,
            source_qp: target.user.qpn.value(),
            destination_qp: self.peer.qpn,
            psn,
            solicited: false,
            disorder: if payload.is_empty() {
                Disorder::None
            } else {
                core.disorder(target.ordering, &self.peer.route)
            },
            body,
            payload,
        });
    }

    /// Whether half a message has taken room in the receive queue.
    pub(super) fn holds_buffer(&self) -> bool {
        matches!(self.inbound, Some(Inbound::Send { slot: Some(_), .. }))
    }

    /// Gives up half a message, and leaves its room in the receive queue to the caller.
    pub(super) fn take_buffer(&mut self) -> Option<Slot> {
        match self.inbound.take() {
            Some(Inbound::Send { slot, .. }) => slot,
            Some(Inbound::Write { .. }) | None => self.spare.take(),
        }
    }

    /// Ends the connection. What was accepted lands and, if no reply stands in the way, is
    /// acknowledged. With a `failure`, a half-filled receive WQE completes with it.
    pub(super) fn close(&mut self, target: &mut Target, core: &mut Core, failure: Option<Failure>) {
        core.memory.settle(target.stream());
        if self.replies.is_empty() {
            self.acknowledge(target, core);
        }
        (self.replies, self.due) = Default::default();
        if let Some((slot, failure)) = self.take_buffer().zip(failure) {
            target.fail(core, slot, failure);
        }
    }
}
