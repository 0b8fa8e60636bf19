//! What peers' messages do. Any of them may be late, repeated or made up.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Instant;

use mlx5_prm::{
    CmDrep, CmDreq, CmIpHeader, CmMra, CmRej, CmRejectReason, CmRep, CmReq, CmServiceId, CmSidrRep,
    CmSidrReq, CmSidrStatus, CmSubject, CmTransport, Mad, Pow2, u24,
};

use super::{ANSWERS, Exchange, Id, Machine, Owner, SERVICE_TIME, State, bounded};
use crate::service::cm::own::message::{Message, Route, addresses, service_id};
use crate::values::cm::{Arrival, BACKLOG, Offer, Space, Step, Terms, Way};
use crate::values::{Endpoint, Gid, Mtu, TransportKind};

/// The lowest number of a QP that can be connected or sent to, and the highest, as the one above
/// stands for multicast.
const QP_NUMBERS: std::ops::RangeInclusive<u32> = 2..=0xff_fffe;

/// Where a message came from, and so where its answer goes.
#[derive(Debug, Clone, Copy)]
struct Origin {
    route: Route,
    transaction: u64,
}

impl Machine {
    /// Acts on a datagram that came to QP 1.
    pub(in crate::service::cm::own) fn receive(
        &mut self,
        route: Route,
        datagram: &[u8],
        now: Instant,
    ) {
        let Some((transaction, message)) = Message::parse(datagram) else { return };
        let from = Origin { route, transaction };
        // The handlers give an `Option` only so that `?` can end them early.
        _ = match message {
            Message::Req(request) => self.on_request(from, &request, now),
            Message::Mra(receipt) => self.on_receipt(from, &receipt),
            Message::Rej(rejection) => self.on_rejection(from, &rejection),
            Message::Rep(reply) => self.on_reply(from, &reply, now),
            Message::Rtu(ready) => {
                self.on_ready(from, ready.remote_comm_id(), ready.local_comm_id())
            }
            Message::Dreq(request) => self.on_disconnect(from, &request, now),
            Message::Drep(reply) => self.on_disconnected(from, &reply),
            Message::SidrReq(search) => self.on_search(from, &search),
            Message::SidrRep(reply) => self.on_found(from, &reply),
        };
    }

    /// Sends what the peer gets again if it asks again.
    fn answer(&mut self, to: Origin, message: Message) -> Mad {
        let mad = message.in_transaction(to.transaction);
        self.answer_with(to, mad);
        mad
    }

    fn answer_with(&mut self, to: Origin, mad: Mad) {
        if self.outbox.len() < ANSWERS {
            self.outbox.push_back((to.route, mad));
        }
    }

    /// The state of our exchange `id`, if it is with this sender, whose id is `peer_id` or not yet
    /// known.
    fn state_of(&self, from: Origin, id: Id, peer_id: u32) -> Option<State> {
        let exchange = self.exchanges.get(&id)?;
        let is_peer = exchange.route.station() == from.route.station()
            && exchange.peer_id.is_none_or(|known| known == peer_id);
        is_peer.then_some(exchange.state)
    }

    /// Answers a request that has come before. Says whether this is one.
    fn is_repeated(&mut self, from: Origin, peer_id: u32) -> bool {
        let station = from.route.station();
        if let Some(&id) = self.requests.get(&(station, peer_id)) {
            if self.exchange(id).state == State::ReqReceived {
                self.answer(from, receipt(id, peer_id, CmSubject::REQ));
            }
            return true;
        }
        let answer = self.history.answer(&(station, peer_id, from.transaction));
        answer.map(|answer| self.answer_with(from, answer)).is_some()
    }

    /// Our address and the peer's, if a listener is there for them.
    fn listened(
        &self,
        space: Space,
        service: &CmServiceId,
        header: &CmIpHeader,
    ) -> Option<(SocketAddr, SocketAddr)> {
        let ((peer, ip), port) = (addresses(header)?, service.port());
        let bound = self.listeners.get(&(space, port))?.address.ip();
        let is_for_it =
            *service == service_id(space, port) && (bound.is_unspecified() || bound == ip);
        is_for_it.then_some(((ip, port).into(), peer))
    }

    /// A request for a listener that is full is dropped, so that its sender tries again.
    fn has_room(&self, port: (Space, u16)) -> bool {
        self.listeners.get(&port).is_some_and(|listener| listener.queue.len() < BACKLOG)
    }

    fn queue(
        &mut self,
        from: Origin,
        space: Space,
        request: CmReq,
        arrival: Arrival,
    ) -> Option<()> {
        let (id, port, station) =
            (self.new_id(), (space, arrival.local.port()), from.route.station());
        let listener = self.listeners.get_mut(&port)?;
        let exchange = Exchange {
            state: match space {
                Space::Connections => State::ReqReceived,
                Space::Datagrams => State::SidrReceived,
            },
            owner: Owner::Listener(port),
            route: from.route,
            passive: true,
            transaction: from.transaction,
            request,
            peer_id: Some(request.local_comm_id()),
            peer_qp: arrival.terms.map(|terms| terms.offer.number),
            own_qp: u24::new(0),
            receive_psn: u24::new(arrival.terms.map_or(0, |terms| terms.peer.psn)),
            wait: bounded(request.local_cm_response_timeout().get()),
            retries: request.max_cm_retries().value(),
            pending: None,
            steps: VecDeque::new(),
        };
        self.peer_qps.extend(exchange.peer_qp.map(|qp| ((station, qp), id)));
        self.requests.insert((station, request.local_comm_id()), id);
        self.exchanges.insert(id, exchange);
        listener.queue.push_back((id, arrival));
        self.woken.push(listener.id);
        Some(())
    }

    fn on_request(&mut self, from: Origin, request: &CmReq, now: Instant) -> Option<()> {
        let peer_id = request.local_comm_id();
        if self.is_repeated(from, peer_id) {
            return None;
        }
        let rejection = |reason| {
            let rejection = CmRej::new().with_remote_comm_id(peer_id).with_reason(reason);
            Message::Rej(rejection.with_message_rejected(CmSubject::REQ))
        };
        let (local, peer, way) = match self.examine(from.route, request) {
            Ok(found) => found,
            Err(reason) => {
                self.answer(from, rejection(reason));
                return None;
            }
        };
        if self.evict(from, request.local_qpn(), now) {
            let answer = self.answer(from, rejection(CmRejectReason::STALE_CONNECTION));
            self.history.add((from.route.station(), peer_id, from.transaction), answer);
            return None;
        }
        if !self.has_room((Space::Connections, local.port())) {
            return None;
        }
        let offer = Offer {
            number: request.local_qpn(),
            serves: request.responder_resources(),
            issues: request.initiator_depth(),
            rnr_retries: request.rnr_retry_count(),
            on_srq: request.srq(),
        };
        let route = Route { gid: Gid(request.primary().local_port_gid()), ..from.route };
        let psns = (request.starting_psn(), u24::extract_u64(self.random(), 0));
        let (terms, data) = (Some(terms(route, offer, way, psns)), request.private_data().into());
        self.queue(from, Space::Connections, *request, Arrival { local, peer, terms, data })
    }

    /// Holds a request against our port and listeners.
    fn examine(
        &self,
        route: Route,
        request: &CmReq,
    ) -> Result<(SocketAddr, SocketAddr, Way), CmRejectReason> {
        let listened = self.listened(Space::Connections, request.service_id(), request.ip());
        let (local, peer) = listened.ok_or(CmRejectReason::INVALID_SERVICE_ID)?;
        if request.transport_service_type() != CmTransport::RC {
            return Err(CmRejectReason::INVALID_TRANSPORT_TYPE);
        }
        if !QP_NUMBERS.contains(&request.local_qpn().value()) {
            return Err(CmRejectReason::NO_QP);
        }
        // A request cannot point our QP at a third party.
        let path = request.primary();
        let is_senders = route.gid == Gid::default() || route.gid == Gid(path.local_port_gid());
        if !is_senders || Gid(path.remote_port_gid()) != self.local.gid {
            return Err(CmRejectReason::INVALID_GID);
        }
        let way = way(request).filter(|way| way.mtu <= self.local.mtu);
        Ok((local, peer, way.ok_or(CmRejectReason::INVALID_MTU)?))
    }

    /// A peer that offers a QP anew has forgotten the connection that we have to it. Ends that one,
    /// and says whether there was one.
    fn evict(&mut self, from: Origin, qp: u24, now: Instant) -> bool {
        let Some(&stale) = self.peer_qps.get(&(from.route.station(), qp)) else { return false };
        if self.exchange(stale).state == State::Established {
            self.tell(stale, Step::Disconnected);
            self.disconnect(stale, now);
        } else {
            self.tell(stale, Step::Rejected(CmRejectReason::STALE_CONNECTION, Vec::new()));
            self.withdraw(stale);
        }
        true
    }

    fn on_reply(&mut self, from: Origin, reply: &CmRep, now: Instant) -> Option<()> {
        let (id, peer_id, qp) = (reply.remote_comm_id(), reply.local_comm_id(), reply.local_qpn());
        let (state, exchange) = (self.state_of(from, id, peer_id)?, self.exchange(id));
        match state {
            State::ReqSent => exchange.peer_id = Some(peer_id),
            State::RepReceived => {
                self.answer(from, receipt(id, peer_id, CmSubject::REP));
                return None;
            }
            State::Established if !exchange.passive => {
                let ready = exchange.ready(id);
                self.answer(from, ready);
                return None;
            }
            _ => return None,
        }
        let refusal = match QP_NUMBERS.contains(&qp.value()) {
            true => self.evict(from, qp, now).then_some(CmRejectReason::STALE_CONNECTION),
            false => Some(CmRejectReason::NO_QP),
        };
        if let Some(reason) = refusal {
            let rejection = self.exchange(id).rejection(id, CmSubject::REP, reason);
            self.tell(id, Step::Rejected(reason, Vec::new()));
            self.end_with(id, Message::Rej(rejection));
            return None;
        }
        self.enter(id, State::RepReceived);
        self.peer_qps.insert((from.route.station(), qp), id);
        let exchange = self.exchange(id);
        exchange.peer_qp = Some(qp);
        let offer = Offer {
            number: qp,
            serves: reply.responder_resources(),
            issues: reply.initiator_depth(),
            rnr_retries: reply.rnr_retry_count(),
            on_srq: reply.srq(),
        };
        let psns = (reply.starting_psn(), exchange.receive_psn);
        let terms = terms(exchange.route, offer, way(&exchange.request)?, psns);
        self.tell(id, Step::Accepted(terms, reply.private_data().into()));
        Some(())
    }

    fn on_ready(&mut self, from: Origin, id: Id, peer_id: u32) -> Option<()> {
        (self.state_of(from, id, peer_id)? == State::RepSent).then(|| {
            self.enter(id, State::Established);
            self.tell(id, Step::Established);
        })
    }

    /// The message goes on being sent meanwhile, so that a refusal that gets lost is repeated.
    fn on_receipt(&mut self, from: Origin, receipt: &CmMra) -> Option<()> {
        let id = receipt.remote_comm_id();
        let state = self.state_of(from, id, receipt.local_comm_id())?;
        match (state, receipt.message_mraed()) {
            (State::ReqSent, CmSubject::REQ) | (State::RepSent, CmSubject::REP) => {}
            _ => return None,
        }
        let exchange = self.exchange(id);
        let pending = exchange.pending.as_mut().filter(|pending| !pending.extended)?;
        let time = receipt.service_timeout().get().min(SERVICE_TIME);
        pending.left += time.as_nanos().div_ceil(exchange.wait.as_nanos()) as u32;
        pending.extended = true;
        Some(())
    }

    fn on_rejection(&mut self, from: Origin, rejection: &CmRej) -> Option<()> {
        let (reason, peer_id) = (rejection.reason(), rejection.local_comm_id());
        let id = match rejection.remote_comm_id() {
            // The sender withdraws a request before it has heard our id.
            0 => *self.requests.get(&(from.route.station(), peer_id))?,
            id => id,
        };
        let step = match self.state_of(from, id, peer_id)? {
            State::DreqSent => Step::Disconnected,
            State::ReqSent
            | State::RepReceived
            | State::ReqReceived
            | State::RepSent
            | State::Established => Step::Rejected(reason, rejection.private_data().into()),
            State::DreqReceived(_) | State::SidrSent | State::SidrReceived | State::Ended => {
                return None;
            }
        };
        self.end(id, Some(step));
        Some(())
    }

    fn on_disconnect(&mut self, from: Origin, request: &CmDreq, now: Instant) -> Option<()> {
        let (id, peer_id) = (request.remote_comm_id(), request.local_comm_id());
        let state = self.state_of(from, id, peer_id).filter(|&state| state != State::Ended);
        let Some(state) = state else {
            let reply = CmDrep::new().with_local_comm_id(id).with_remote_comm_id(peer_id);
            self.answer(from, Message::Drep(reply));
            return None;
        };
        let is_up = matches!(state, State::RepSent | State::Established | State::DreqSent);
        (is_up && self.exchange(id).own_qp == request.remote_qpn()).then(|| {
            self.enter(id, State::DreqReceived(from.transaction));
            self.tell(id, Step::Disconnected);
            // The answer says that our QP has stopped. It has if we are disconnecting too.
            if state == State::DreqSent {
                self.disconnect(id, now);
            }
        })
    }

    fn on_disconnected(&mut self, from: Origin, reply: &CmDrep) -> Option<()> {
        let id = reply.remote_comm_id();
        let state = self.state_of(from, id, reply.local_comm_id())?;
        (state == State::DreqSent).then(|| self.end(id, Some(Step::Disconnected)))
    }

    fn on_search(&mut self, from: Origin, search: &CmSidrReq) -> Option<()> {
        let (peer_id, service) = (search.request_id(), *search.service_id());
        if self.is_repeated(from, peer_id) {
            return None;
        }
        let Some((local, peer)) = self.listened(Space::Datagrams, &service, search.ip()) else {
            let reply = CmSidrRep::new().with_request_id(peer_id).with_service_id(service);
            let reply = reply.with_status(CmSidrStatus::UNSUPPORTED);
            self.answer(from, Message::SidrRep(reply));
            return None;
        };
        if !self.has_room((Space::Datagrams, local.port())) {
            return None;
        }
        let request = CmReq::new().with_local_comm_id(peer_id).with_service_id(service);
        let arrival = Arrival { local, peer, terms: None, data: search.private_data().into() };
        self.queue(from, Space::Datagrams, request, arrival)
    }

    fn on_found(&mut self, from: Origin, reply: &CmSidrRep) -> Option<()> {
        let (id, data) = (reply.request_id(), reply.private_data().into());
        self.state_of(from, id, 0).filter(|&state| state == State::SidrSent)?;
        let (Exchange { route, request, .. }, qp) = (self.exchange(id), reply.qpn().value());
        let step = match reply.status() {
            CmSidrStatus::SUCCESS if QP_NUMBERS.contains(&qp) => {
                let queue = Endpoint::new(TransportKind::Ud, qp, way(request)?.mtu);
                let (lid, gid, key) = (route.lid, route.gid, reply.q_key().into());
                Step::Found(Endpoint { lid, gid, key, ..queue }, data)
            }
            CmSidrStatus::SUCCESS => Step::not_found(CmSidrStatus::NO_QP, data),
            status => Step::not_found(status, data),
        };
        self.end(id, Some(step));
        Some(())
    }
}

fn receipt(id: Id, peer_id: u32, subject: CmSubject) -> Message {
    let time = Pow2::new(SERVICE_TIME).expect("it is a power of two");
    let receipt = CmMra::new().with_local_comm_id(id).with_remote_comm_id(peer_id);
    Message::Mra(receipt.with_message_mraed(subject).with_service_timeout(time))
}

/// `None` if its MTU is none of the five.
fn way(request: &CmReq) -> Option<Way> {
    let path = request.primary();
    Some(Way {
        mtu: Mtu::from_code(request.path_packet_payload_mtu().value().into())?,
        pkey: request.partition_key(),
        service_level: path.sl(),
        traffic_class: path.traffic_class(),
        flow_label: path.flow_label(),
        ack_timeout: path.local_ack_timeout(),
        retries: request.retry_count(),
    })
}

fn terms(to: Route, offer: Offer, way: Way, (send_psn, receive_psn): (u24, u24)) -> Terms {
    let queue = Endpoint::new(TransportKind::Rc, offer.number.value(), way.mtu);
    let peer = Endpoint { psn: receive_psn.value(), lid: to.lid, gid: to.gid, ..queue };
    Terms { peer, offer, way, send_psn, gid_index: None }
}
