//! Targets of the dynamically connected transport.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use mlx5_prm::{DctState, Dctc, Eqe, EqeDct, EventData, EventType, u24};

use super::Core;
use super::counters::Counter;
use super::failure::Failure;
use super::responder::{Peer, Progress, Responder, Target};
use super::ticket::{Scheduled, Ticket};
use crate::profile::Quirk;
use crate::wire::packet::{Address, Body, Disorder, Packet, Route, Service, Session, Verdict};

/// A packet that is fewer connections behind than this is a late one, and not a new function's.
const STALE: u64 = 1 << 32;

/// How long a target keeps half a message for an initiator that has fallen silent. That cards have
/// such a timeout is inferred. This one outlasts 7 retries of a second each, which UCX makes.
const PATIENCE: Duration = Duration::from_secs(10);

/// An initiator's port and QP.
type Initiator = (Address, u32);

struct Connection {
    number: u64,
    responder: Responder,
    /// Is among the target's `busy` ones.
    busy: bool,
    /// Its entry among the target's `deadlines`.
    deadline: Option<Duration>,
}

pub(super) struct Dct {
    pub(super) context: Dctc,
    number: u24,
    target: Target,
    /// The latest connection of each initiator.
    connections: BTreeMap<Initiator, Connection>,
    /// The connections that may have something to send.
    busy: Vec<Initiator>,
    /// When each connection that holds a receive buffer must give it back.
    deadlines: BTreeSet<(Duration, Initiator)>,
    ticket: Ticket,
}

impl Dct {
    pub(super) fn new(core: &Core, dctn: u32, context: &Dctc) -> Self {
        let (number, context) = (u24::new(dctn), context.with_state(DctState::ACTIVE));
        let target = Target::of_dct(core, number, &context);
        Self {
            context,
            number,
            target,
            connections: BTreeMap::new(),
            busy: Vec::new(),
            deadlines: BTreeSet::new(),
            ticket: Ticket::default(),
        }
    }

    pub(super) fn receive(&mut self, core: &mut Core, session: Session, packet: &Packet) {
        if self.context.state() != DctState::ACTIVE {
            return;
        }
        if session.access_key != self.context.dc_access_key() {
            return self.turn_away(core, session, packet);
        }
        let back = self.way_back(core, packet);
        let initiator = (packet.route.from, packet.source_qp);
        let fresh = || {
            let peer = Peer { route: back, service: packet.service, qpn: packet.source_qp };
            Responder::new(peer, session.first_psn)
        };
        let known = self.connections.get(&initiator);
        if known.is_none_or(|known| known.number.wrapping_sub(session.number) >= STALE) {
            self.target.count(core, Counter::RX_DCT_CONNECT);
        }
        let connection = self.connections.entry(initiator).or_insert_with(|| Connection {
            number: session.number,
            responder: fresh(),
            busy: false,
            deadline: None,
        });
        match connection.number.wrapping_sub(session.number) {
            0 => {}
            1..STALE => return,
            _ => {
                connection.responder.close(&mut self.target, core, Some(Failure::ABORTED));
                (connection.number, connection.responder) = (session.number, fresh());
            }
        }
        match packet.body {
            Body::Disconnect if core.has(Quirk::DcKeepsBuffers) => {}
            Body::Disconnect => {
                connection.responder.close(&mut self.target, core, Some(Failure::ABORTED))
            }
            _ => connection.responder.receive(&mut self.target, core, packet),
        }
        if !std::mem::replace(&mut connection.busy, true) {
            self.busy.push(initiator);
        }
    }

    fn way_back(&self, core: &Core, packet: &Packet) -> Route {
        let mut route = packet.route.reversed();
        route.pkey = core.port.pkey(self.context.pkey_index());
        route.global.iter_mut().for_each(|global| global.traffic_class = self.context.tclass());
        super::port::with_dscp(route, self.context.dscp())
    }

    /// Refuses an initiator that has the wrong access key.
    fn turn_away(&mut self, core: &mut Core, session: Session, packet: &Packet) {
        if packet.psn != session.first_psn || packet.body == Body::Disconnect {
            return;
        }
        let count = self.context.dc_access_key_violation_count();
        self.context.set_dc_access_key_violation_count(count.saturating_add(1));
        if core.has(Quirk::DcIgnoresWrongKeys) {
            return;
        }
        core.outbox.push(Packet {
            route: self.way_back(core, packet),
            source_qp: packet.destination_qp,
            destination_qp: packet.source_qp,
            solicited: false,
            disorder: Disorder::None,
            body: Body::Acknowledge(Verdict::AccessError),
            payload: Vec::new(),
            service: Service::Dynamic(session),
            psn: packet.psn,
        });
    }

    /// Gives each busy connection a turn, and returns whether any needs another. A failure ends
    /// only its own connection.
    pub(super) fn respond(&mut self, core: &mut Core) -> bool {
        self.busy.retain(|&initiator| {
            let Some(connection) = self.connections.get_mut(&initiator) else { return false };
            let responder = &mut connection.responder;
            let progress = responder.respond(&self.target, core);
            if let Progress::Failed(_) = progress {
                responder.close(&mut self.target, core, Some(Failure::ABORTED));
            }
            let timed = responder.holds_buffer() && !core.has(Quirk::DcKeepsBuffers);
            let deadline = timed.then(|| core.after(PATIENCE)).flatten();
            if deadline != connection.deadline {
                if let Some(old) = connection.deadline {
                    self.deadlines.remove(&(old, initiator));
                }
                self.deadlines.extend(deadline.zip(Some(initiator)));
                connection.deadline = deadline;
            }
            connection.busy = progress == Progress::Busy;
            connection.busy
        });
        !self.busy.is_empty()
    }

    pub(super) fn drain(&mut self, core: &mut Core) {
        for (_, mut connection) in std::mem::take(&mut self.connections) {
            connection.responder.close(&mut self.target, core, Some(Failure::ABORTED));
        }
        self.deadlines.clear();
        self.context.set_state(DctState::DRAINED);
        let data = EventData::new().with_dct(EqeDct::new().with_dctn(self.number));
        core.raise(Eqe::new().with_event_type(EventType::DCT_DRAINED).with_event_data(data));
    }
}

impl Scheduled for Dct {
    fn ticket(&mut self) -> &mut Ticket {
        &mut self.ticket
    }

    fn alarm(&self) -> Option<Duration> {
        self.deadlines.first().map(|&(at, _)| at)
    }

    /// The connection itself is remembered, so that what it has executed is not executed again.
    fn expire(&mut self, core: &mut Core) {
        while let Some(&(_, initiator)) = self.deadlines.first().filter(|first| first.0 <= core.now)
        {
            self.deadlines.pop_first();
            if let Some(connection) = self.connections.get_mut(&initiator) {
                connection.deadline = None;
                connection.responder.close(&mut self.target, core, Some(Failure::ABORTED));
            }
        }
    }
}
