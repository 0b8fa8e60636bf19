//! Two machines on a network that a script controls, for the tests and the fuzz target.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use mlx5_prm::{Mad, u3, u4, u5, u20, u24};
use zerocopy::IntoBytes;

use super::{ANSWERS, Id, Local, Machine, Owner, State};
use crate::service::cm::own::history::REMEMBERED;
use crate::service::cm::own::message::Route;
use crate::values::cm::{BACKLOG, Call, Offer, Space, Step, Way};
use crate::values::{DEFAULT_PKEY, Gid, GidType, LocalAddress, Mtu};

pub(super) const PORT: u16 = 7471;

pub(super) fn address(side: usize) -> SocketAddr {
    (Ipv4Addr::new(192, 0, 2, 1 + side as u8), PORT).into()
}

pub(super) fn route(side: usize) -> Route {
    Route { lid: 0, gid: Gid::from(address(side).ip()) }
}

pub(super) fn offer(qp: u32) -> Offer {
    Offer { number: u24::new(qp), serves: 4, issues: 2, rnr_retries: u3::new(6), on_srq: false }
}

/// A request of `side`'s to the other.
pub(super) fn call(side: usize, space: Space, qp: u32) -> Call {
    let from = LocalAddress {
        port: 1,
        lid: 0,
        gid: route(side).gid,
        gid_index: 0,
        gid_type: GidType::RoceV2,
        mac: [0; 6],
        mtu: Mtu::Bytes1024,
        grh_required: true,
    };
    let way = Way {
        mtu: from.mtu,
        pkey: DEFAULT_PKEY,
        service_level: u4::new(3),
        traffic_class: 106,
        flow_label: u20::new(0x1_2345),
        ack_timeout: u5::new(14),
        retries: u3::new(5),
    };
    let (to, data, timeout) = (address(1 - side), b"hello".into(), Duration::from_secs(60));
    Call {
        space,
        from,
        to,
        source: None,
        via: None,
        lid: 0,
        hop_limit: 64,
        way,
        offer: offer(qp),
        data,
        timeout,
    }
}

#[derive(Debug)]
pub(super) struct Network {
    pub(super) sides: [Machine; 2],
    /// The datagrams on their way, each with the side that it goes to.
    pub(super) wire: VecDeque<(usize, Mad)>,
    pub(super) now: Instant,
}

impl Network {
    pub(super) fn new() -> Self {
        let sides = [0, 1].map(|side| {
            let (guid, gid) = (side as u64 + 1, route(side).gid);
            Machine::new(Local { guid, gid, mtu: Mtu::Bytes1024, ack_delay: u5::new(16) }, guid)
        });
        Self { sides, wire: VecDeque::new(), now: Instant::now() }
    }

    /// Puts on the wire what the machines have sent.
    pub(super) fn collect(&mut self) {
        for (side, machine) in self.sides.iter_mut().enumerate() {
            machine.check();
            machine.woken.clear();
            self.wire.extend(machine.outbox.drain(..).map(|(_, mad)| (1 - side, mad)));
        }
    }

    pub(super) fn deliver(&mut self, (to, mad): (usize, Mad)) {
        self.sides[to].receive(route(1 - to), mad.as_bytes(), self.now);
    }

    /// Delivers until nothing is on its way.
    pub(super) fn settle(&mut self) {
        self.collect();
        // No message is answered for ever.
        for _ in 0..4 {
            for datagram in std::mem::take(&mut self.wire) {
                self.deliver(datagram);
            }
            self.collect();
        }
        assert_eq!(self.wire, []);
    }

    /// Moves the clock to the next timer, and says whether there was one.
    pub(super) fn skip(&mut self) -> bool {
        let Some(due) = self.sides.iter().filter_map(Machine::alarm).min() else { return false };
        self.now = self.now.max(due);
        self.sides.iter_mut().for_each(|machine| machine.expire(self.now));
        true
    }
}

impl Machine {
    /// Panics unless its tables agree with each other and are within their bounds.
    fn check(&self) {
        let timers = self.exchanges.iter().filter_map(|(&id, exchange)| {
            let waits = matches!(
                exchange.state,
                State::ReqSent | State::RepSent | State::DreqSent | State::SidrSent
            );
            assert_eq!(exchange.pending.is_some(), waits, "{exchange:?}");
            assert!(exchange.owner != Owner::Nobody || exchange.state == State::DreqSent);
            assert!(exchange.steps.len() <= 3, "{exchange:?}");
            Some((exchange.pending.as_ref()?.due, id))
        });
        assert_eq!(self.timers, timers.collect());
        for id in self.requests.values().chain(self.peer_qps.values()) {
            assert_ne!(self.exchanges[id].state, State::Ended);
        }
        let mut queued = 0;
        for (&port, listener) in &self.listeners {
            let is_its = |id| self.exchanges[id].owner == Owner::Listener(port);
            assert!(
                listener.queue.len() <= BACKLOG && listener.queue.iter().all(|it| is_its(&it.0))
            );
            queued += listener.queue.len();
        }
        let waiting = self.exchanges.values().filter(|it| matches!(it.owner, Owner::Listener(_)));
        assert_eq!(waiting.count(), queued);
        assert!(self.history.len() <= REMEMBERED);
        assert!(self.outbox.len() <= ANSWERS + BACKLOG + self.exchanges.len());
    }
}

/// Runs two programs and a hostile network by `script`, three bytes to a move. It panics if a
/// machine's tables go wrong, or if anything is left once the programs have let go.
#[cfg_attr(not(feature = "fuzzing"), allow(unreachable_pub))]
pub fn exercise(script: &[u8]) {
    let (mut network, mut held) = (Network::new(), [Vec::<Id>::new(), Vec::new()]);
    let spaces = [Space::Connections, Space::Datagrams];
    for (side, space) in [0, 1].into_iter().flat_map(|side| spaces.map(|space| (side, space))) {
        network.sides[side].listen(space, address(side)).expect("the port is free");
    }
    for &[action, a, b] in script.as_chunks().0 {
        let (side, now) = (usize::from(action % 2), network.now);
        let (machine, held) = (&mut network.sides[side], &mut held[side]);
        // Few numbers, so that they come back while they are in use.
        let (space, qp) = (spaces[usize::from(a % 4 == 3)], 2 + u32::from(b % 8));
        let place = usize::from(a).checked_rem(held.len());
        let datagram = usize::from(a).checked_rem(network.wire.len());
        match (action / 2 % 20, place.map(|place| held[place]), datagram) {
            (0, ..) => {
                let sent = machine.call(&call(side, space, qp), route(1 - side), now);
                held.push(sent.expect("a port is free").0);
            }
            (1 | 2, ..) => {
                if let Some((id, _)) = machine.take_request((space, PORT)) {
                    held.push(id);
                    _ = b % 4 > 0 && machine.accept(id, offer(qp), &[b], now);
                }
            }
            (3, Some(id), _) => _ = machine.accept(id, offer(qp), &[b], now),
            (4, Some(id), _) => machine.reject(id, &[b]),
            (5 | 6, Some(id), _) => {
                if let Some(Step::Accepted(..)) = machine.take_step(id) {
                    machine.establish(id);
                }
            }
            (7, Some(id), _) => machine.disconnect(id, now),
            (8, Some(id), _) => {
                held.retain(|&other| other != id);
                machine.release(id, now);
            }
            (9, ..) if b < 32 => machine.unlisten((space, PORT)),
            (9, ..) => _ = machine.listen(space, address(side)),
            (10, ..) => _ = network.skip(),
            (11, _, Some(at)) => _ = network.wire.remove(at),
            (12, _, Some(at)) => network.deliver(network.wire[at]),
            // A datagram goes back to its sender, or claims to be from a third port.
            (13, _, Some(at)) => {
                machine.receive(route(usize::from(b % 3)), network.wire[at].1.as_bytes(), now);
            }
            (14 | 15, _, Some(_)) => {
                let last = network.wire.len() - 1;
                network.wire[last].1.as_mut_bytes()[usize::from(a)] = b;
            }
            (16, _, Some(at)) => {
                machine.receive(route(1 - side), &network.wire[at].1.as_bytes()[..b.into()], now);
            }
            (17 | 18, _, Some(at)) => {
                let datagram = network.wire.remove(at).expect("it is on the wire");
                network.deliver(datagram);
            }
            (19, ..) => network.settle(),
            _ => {}
        }
        network.collect();
    }

    for (machine, held) in network.sides.iter_mut().zip(held) {
        held.into_iter().for_each(|id| machine.release(id, network.now));
        spaces.into_iter().for_each(|space| machine.unlisten((space, PORT)));
        machine.outbox.clear();
    }
    while network.skip() {
        network.collect();
    }
    for machine in &network.sides {
        assert!(machine.exchanges.is_empty(), "{:?}", machine.exchanges);
        assert!(machine.requests.is_empty() && machine.peer_qps.is_empty());
    }
}
