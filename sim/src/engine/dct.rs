//! Targets of the dynamically connected transport.

use std::collections::BTreeMap;

use mlx5_prm::{DctState, Dctc, Eqe, EqeDct, EventData, EventType, u24};

use super::Core;
use super::failure::Failure;
use super::responder::{Peer, Progress, Responder, Target};
use crate::wire::packet::{Address, Body, Disorder, Packet, Service, Session, Verdict};

/// A packet that is fewer connections behind than this is a late one, and not a new function's.
const STALE: u64 = 1 << 32;

/// An initiator's port and QP.
type Initiator = (Address, u32);

struct Connection {
    number: u64,
    responder: Responder,
}

pub(super) struct Dct {
    pub(super) context: Dctc,
    number: u24,
    target: Target,
    /// The latest connection of each initiator.
    connections: BTreeMap<Initiator, Connection>,
    /// The connections that may have something to send.
    busy: Vec<Initiator>,
    /// Is in the engine's queue of turns.
    pub(super) queued: bool,
}

impl Dct {
    pub(super) fn new(dctn: u32, context: &Dctc) -> Self {
        let (number, context) = (u24::new(dctn), context.with_state(DctState::ACTIVE));
        let target = Target::of_dct(number, &context);
        Self {
            context,
            number,
            target,
            connections: BTreeMap::new(),
            busy: Vec::new(),
            queued: false,
        }
    }

    pub(super) fn receive(&mut self, core: &mut Core, session: Session, packet: &Packet) {
        if self.context.state() != DctState::ACTIVE {
            return;
        }
        if session.access_key != self.context.dc_access_key() {
            return self.turn_away(core, session, packet);
        }
        let initiator = (packet.route.from, packet.source_qp);
        let fresh = || {
            let peer = Peer {
                route: packet.route.reversed(),
                service: packet.service,
                qpn: packet.source_qp,
            };
            Connection {
                number: session.number,
                responder: Responder::new(peer, session.first_psn),
            }
        };
        let connection = self.connections.entry(initiator).or_insert_with(fresh);
        match connection.number.wrapping_sub(session.number) {
            0 => {}
            1..STALE => return,
            _ => {
                connection.responder.close(&mut self.target, core, Some(Failure::ABORTED));
                *connection = fresh();
            }
        }
        connection.responder.receive(&mut self.target, core, packet);
        if !self.busy.contains(&initiator) {
            self.busy.push(initiator);
        }
    }

    /// Refuses an initiator that has the wrong access key.
    fn turn_away(&mut self, core: &mut Core, session: Session, packet: &Packet) {
        if packet.psn != session.first_psn {
            return;
        }
        let count = self.context.dc_access_key_violation_count();
        self.context.set_dc_access_key_violation_count(count.saturating_add(1));
        core.outbox.push(Packet {
            route: packet.route.reversed(),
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
        self.busy.retain(|initiator| {
            let Some(Connection { responder, .. }) = self.connections.get_mut(initiator) else {
                return false;
            };
            let progress = responder.respond(&self.target, core);
            if let Progress::Failed(_) = progress {
                responder.close(&mut self.target, core, Some(Failure::ABORTED));
            }
            progress == Progress::Busy
        });
        !self.busy.is_empty()
    }

    pub(super) fn drain(&mut self, core: &mut Core) {
        for (_, mut connection) in std::mem::take(&mut self.connections) {
            connection.responder.close(&mut self.target, core, Some(Failure::ABORTED));
        }
        self.context.set_state(DctState::DRAINED);
        let data = EventData::new().with_dct(EqeDct::new().with_dctn(self.number));
        core.raise(Eqe::new().with_event_type(EventType::DCT_DRAINED).with_event_data(data));
    }
}
