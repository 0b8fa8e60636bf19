//! The protocol, with no device, thread or clock: calls and datagrams go in, and steps and
//! datagrams come out. It follows Linux's `cm.c` and `cma.c`.
//!
//! This file has the tables and the timers, [`calls`] what the program does, and [`receive`] what
//! peers do. Nothing in a datagram is trusted. What peers can make it hold is bounded by
//! [`BACKLOG`](crate::values::cm::BACKLOG) for each listener, [`ANSWERS`] and the [`History`].

mod calls;
#[cfg(any(test, feature = "fuzzing"))]
pub(super) mod exercise;
mod receive;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use mlx5_prm::{CmRej, CmRejectReason, CmReq, CmSubject, Mad, u5, u24};

use super::history::History;
use super::message::{Message, Route, Station};
use crate::values::cm::{Arrival, Space, Step};
use crate::values::{Gid, Mtu};

/// How often a message is sent again, as in Linux.
const RETRIES: u8 = 15;
/// How long an answer is waited for, whatever a peer or the program asks: 17 ms to 4.3 s. Linux
/// always takes the longest.
const WAITS: RangeInclusive<Duration> =
    Duration::from_nanos(1 << 24)..=Duration::from_nanos(1 << 32);
/// How much longer a peer is asked to wait for our program, and the most that it can ask of us: 69 s.
const SERVICE_TIME: Duration = Duration::from_nanos(1 << 36);
/// While this many datagrams wait to be sent, those that a peer can ask for again are not added.
const ANSWERS: usize = 256;
/// The ports that are given out, as in Linux.
const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;

/// Names a listener or an exchange. An exchange's is also its communication id.
pub(super) type Id = u32;

/// Our port.
#[derive(Debug, Clone, Copy)]
pub(super) struct Local {
    pub(super) guid: u64,
    pub(super) gid: Gid,
    pub(super) mtu: Mtu,
    pub(super) ack_delay: u5,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    ReqSent,
    RepReceived,
    ReqReceived,
    RepSent,
    Established,
    DreqSent,
    /// With the transaction to answer in.
    DreqReceived(u64),
    SidrSent,
    SidrReceived,
    /// Only its steps are left.
    Ended,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Owner {
    /// It waits in this listener's queue.
    Listener((Space, u16)),
    Program,
    /// The program has dropped it, and it is still disconnecting.
    Nobody,
}

/// A message that is sent until it is answered.
#[derive(Debug)]
struct Pending {
    mad: Mad,
    due: Instant,
    left: u32,
    /// Whether the peer has asked for more time, which it may do once.
    extended: bool,
}

#[derive(Debug)]
struct Exchange {
    state: State,
    owner: Owner,
    route: Route,
    /// Whether the peer sent the request.
    passive: bool,
    transaction: u64,
    /// The request for a connection, whoever sent it. Of one for a UD queue, the service and MTU.
    request: CmReq,
    /// The peer's communication id and QP, once it has told them.
    peer_id: Option<u32>,
    peer_qp: Option<u24>,
    own_qp: u24,
    /// The first that our QP expects.
    receive_psn: u24,
    wait: Duration,
    retries: u8,
    pending: Option<Pending>,
    steps: VecDeque<Step>,
}

impl Exchange {
    fn rejection(&self, id: Id, subject: CmSubject, reason: CmRejectReason) -> CmRej {
        CmRej::new()
            .with_local_comm_id(id)
            .with_remote_comm_id(self.peer_id.unwrap_or(0))
            .with_message_rejected(subject)
            .with_reason(reason)
    }
}

#[derive(Debug)]
struct Listener {
    id: Id,
    address: SocketAddr,
    queue: VecDeque<(Id, Arrival)>,
}

#[derive(Debug)]
pub(super) struct Machine {
    pub(super) local: Local,
    listeners: HashMap<(Space, u16), Listener>,
    exchanges: HashMap<Id, Exchange>,
    /// The peers' requests that are not over, by the peer's id.
    requests: HashMap<(Station, u32), Id>,
    /// The peers' QPs that are connected, or about to be.
    peer_qps: HashMap<(Station, u24), Id>,
    history: History,
    timers: BTreeSet<(Instant, Id)>,
    /// What is to be sent, oldest first.
    pub(super) outbox: VecDeque<(Route, Mad)>,
    /// Those that have got something to take since this was last emptied.
    pub(super) woken: Vec<Id>,
    seed: u64,
    draws: u64,
    last_port: u16,
}

impl Machine {
    /// Ids, PSNs and ports follow from `seed`, which must differ from run to run.
    pub(super) fn new(local: Local, seed: u64) -> Self {
        Self {
            local,
            listeners: HashMap::new(),
            exchanges: HashMap::new(),
            requests: HashMap::new(),
            peer_qps: HashMap::new(),
            history: History::default(),
            timers: BTreeSet::new(),
            outbox: VecDeque::new(),
            woken: Vec::new(),
            seed,
            draws: 0,
            last_port: EPHEMERAL.start() + (seed % EPHEMERAL.len() as u64) as u16,
        }
    }

    /// When [`Machine::expire`] next has something to do.
    pub(super) fn alarm(&self) -> Option<Instant> {
        self.timers.first().map(|&(due, _)| due)
    }

    /// Sends again what has not been answered, and gives up on what never was.
    pub(super) fn expire(&mut self, now: Instant) {
        while let Some(&(_, id)) = self.timers.first().filter(|(due, _)| *due <= now) {
            self.timers.pop_first();
            let exchange = self.exchange(id);
            let (route, wait) = (exchange.route, exchange.wait);
            match (&mut exchange.pending, exchange.state) {
                (Some(pending @ Pending { left: 1.., .. }), _) => {
                    (pending.left, pending.due) = (pending.left - 1, now + wait);
                    let mad = pending.mad;
                    self.outbox.push_back((route, mad));
                    self.timers.insert((now + wait, id));
                }
                (_, State::DreqSent) => self.end(id, Some(Step::Disconnected)),
                _ => {
                    self.tell(id, Step::Unreachable);
                    self.withdraw(id);
                }
            }
        }
    }

    fn random(&mut self) -> u64 {
        self.draws += 1;
        let mut hasher = DefaultHasher::new();
        (self.seed, self.draws).hash(&mut hasher);
        hasher.finish()
    }

    fn new_id(&mut self) -> Id {
        loop {
            let id = self.random() as Id;
            let is_listener = self.listeners.values().any(|listener| listener.id == id);
            if id != 0 && !is_listener && !self.exchanges.contains_key(&id) {
                return id;
            }
        }
    }

    /// An exchange that the program owns, or that one of the tables names.
    fn exchange(&mut self, id: Id) -> &mut Exchange {
        self.exchanges.get_mut(&id).expect("an exchange outlives whatever names it")
    }

    /// Sends a message of an exchange once.
    fn send(&mut self, id: Id, message: Message) -> Mad {
        let &mut Exchange { route, transaction, .. } = self.exchange(id);
        let mad = message.in_transaction(transaction);
        self.outbox.push_back((route, mad));
        mad
    }

    /// Enters `state`, and sends `mad` until that is left.
    fn insist(&mut self, id: Id, state: State, mad: Mad, now: Instant) {
        self.enter(id, state);
        let exchange = self.exchange(id);
        let (route, due) = (exchange.route, now + exchange.wait);
        exchange.pending =
            Some(Pending { mad, due, left: exchange.retries.into(), extended: false });
        self.timers.insert((due, id));
        self.outbox.push_back((route, mad));
    }

    /// Stops the timer, and frees the peer's QP number if the connection is on its way out.
    fn enter(&mut self, id: Id, state: State) {
        let exchange = self.exchange(id);
        exchange.state = state;
        let (pending, station, qp) =
            (exchange.pending.take(), exchange.route.station(), exchange.peer_qp);
        if let Some(pending) = pending {
            self.timers.remove(&(pending.due, id));
        }
        if let (State::DreqSent | State::DreqReceived(_) | State::Ended, Some(qp)) = (state, qp)
            && self.peer_qps.get(&(station, qp)) == Some(&id)
        {
            self.peer_qps.remove(&(station, qp));
        }
    }

    fn tell(&mut self, id: Id, step: Step) {
        let exchange = self.exchange(id);
        if exchange.owner == Owner::Program && exchange.steps.back() != Some(&step) {
            exchange.steps.push_back(step);
            self.woken.push(id);
        }
    }

    /// Ends an exchange with no word to the peer. A copy of its request is then stale.
    fn end(&mut self, id: Id, step: Option<Step>) {
        if let Some(step) = step {
            self.tell(id, step);
        }
        let exchange = self.exchange(id);
        let stale = exchange.rejection(id, CmSubject::REQ, CmRejectReason::STALE_CONNECTION);
        let answer = Message::Rej(stale).in_transaction(exchange.transaction);
        self.retire(id, answer);
    }

    /// Ends an exchange with `message`, which a copy of its request gets too.
    fn end_with(&mut self, id: Id, message: Message) {
        let answer = self.send(id, message);
        self.retire(id, answer);
    }

    fn retire(&mut self, id: Id, answer: Mad) {
        self.enter(id, State::Ended);
        let &mut Exchange { owner, route, passive, peer_id, transaction, .. } = self.exchange(id);
        if let (true, Some(peer_id)) = (passive, peer_id) {
            self.requests.remove(&(route.station(), peer_id));
            self.history.add((route.station(), peer_id, transaction), answer);
        }
        if let Owner::Listener(port) = owner
            && let Some(listener) = self.listeners.get_mut(&port)
        {
            listener.queue.retain(|(queued, _)| *queued != id);
        }
        if owner != Owner::Program {
            self.exchanges.remove(&id);
        }
    }
}

fn bounded(wait: Duration) -> Duration {
    wait.clamp(*WAITS.start(), *WAITS.end())
}
