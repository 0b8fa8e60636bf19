//! What the program asks of the protocol.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use mlx5_prm::{
    Bytes, CmDrep, CmDreq, CmPath, CmRejectReason, CmRep, CmReq, CmRtu, CmSidrRep, CmSidrReq,
    CmSidrStatus, CmSubject, CmTransport, Pow2, u2, u4, u7, u20, u24,
};

use super::{EPHEMERAL, Exchange, Id, Listener, Machine, Owner, RETRIES, State, bounded};
use crate::service::cm::own::message::{Message, Route, ip_header, padded, service_id};
use crate::values::cm::{Arrival, Call, Offer, QKEY, Space, Step};

/// In a path that leaves the subnet.
const NO_LID: u16 = 0xffff;

impl Machine {
    /// Starts to listen, on a free port if that of `address` is 0.
    pub(in crate::service::cm::own) fn listen(
        &mut self,
        space: Space,
        mut address: SocketAddr,
    ) -> io::Result<(Id, SocketAddr)> {
        if address.port() == 0 {
            address.set_port(self.free_port(space)?);
        }
        if self.listeners.contains_key(&(space, address.port())) {
            return Err(ErrorKind::AddrInUse.into());
        }
        let id = self.new_id();
        let listener = Listener { id, address, queue: VecDeque::new() };
        self.listeners.insert((space, address.port()), listener);
        Ok((id, address))
    }

    /// Stops listening, and refuses the requests that wait.
    pub(in crate::service::cm::own) fn unlisten(&mut self, port: (Space, u16)) {
        let queue = self.listeners.remove(&port).map(|listener| listener.queue);
        queue.into_iter().flatten().for_each(|(id, _)| self.withdraw(id));
    }

    /// Hands the oldest request to the program, which must [release](Machine::release) it.
    pub(in crate::service::cm::own) fn take_request(
        &mut self,
        port: (Space, u16),
    ) -> Option<(Id, Arrival)> {
        let (id, arrival) = self.listeners.get_mut(&port)?.queue.pop_front()?;
        self.exchange(id).owner = Owner::Program;
        Some((id, arrival))
    }

    pub(in crate::service::cm::own) fn take_step(&mut self, id: Id) -> Option<Step> {
        self.exchange(id).steps.pop_front()
    }

    /// Sends a request. Gives its id, which the program must release, and our end's address.
    pub(in crate::service::cm::own) fn call(
        &mut self,
        call: &Call,
        route: Route,
        now: Instant,
    ) -> io::Result<(Id, SocketAddr)> {
        let mut from = call.source.unwrap_or((IpAddr::from(call.from.gid), 0).into());
        if from.port() == 0 {
            from.set_port(self.free_port(call.space)?);
        }
        let (id, Call { way, offer, .. }) = (self.new_id(), call);
        // A short timeout has as many tries as a long one.
        let wait = Pow2::at_least(bounded(call.timeout / (u32::from(RETRIES) + 1)))
            .expect("a message can say any wait within the bounds");
        let on_subnet = route.lid != 0;
        let lid = |lid| if on_subnet { lid } else { NO_LID };
        let flow_label = match way.flow_label.value() {
            0 => u20::extract_u64(self.random(), 0),
            _ => way.flow_label,
        };
        let path = CmPath::new()
            .with_local_port_lid(lid(call.from.lid))
            .with_remote_port_lid(lid(route.lid))
            .with_local_port_gid(call.from.gid.0)
            .with_remote_port_gid(route.gid.0)
            .with_flow_label(flow_label)
            .with_traffic_class(way.traffic_class)
            // Linux sends a global header, and takes the LIDs for unknown, from 2 hops on.
            .with_hop_limit(if on_subnet { 0 } else { call.hop_limit })
            .with_sl(way.service_level)
            .with_subnet_local(on_subnet)
            .with_local_ack_timeout(way.ack_timeout);
        let request = CmReq::new()
            .with_local_comm_id(id)
            .with_service_id(service_id(call.space, call.to.port()))
            .with_local_ca_guid(self.local.guid)
            .with_local_qpn(offer.number)
            .with_responder_resources(offer.serves)
            .with_initiator_depth(offer.issues)
            .with_remote_cm_response_timeout(wait)
            .with_local_cm_response_timeout(wait)
            .with_max_cm_retries(u4::new(RETRIES))
            .with_transport_service_type(CmTransport::RC)
            .with_starting_psn(u24::extract_u64(self.random(), 0))
            .with_retry_count(way.retries)
            .with_partition_key(way.pkey)
            .with_path_packet_payload_mtu(u4::new(way.mtu as u8))
            .with_rnr_retry_count(offer.rnr_retries)
            .with_srq(offer.on_srq)
            .with_primary(path)
            .with_ip(ip_header(from, call.to.ip()));
        let (state, message) = match call.space {
            Space::Connections => {
                (State::ReqSent, Message::Req(request.with_private_data(padded(&call.data))))
            }
            Space::Datagrams => {
                let search = CmSidrReq::new()
                    .with_request_id(id)
                    .with_partition_key(way.pkey)
                    .with_service_id(*request.service_id())
                    .with_ip(*request.ip())
                    .with_private_data(padded(&call.data));
                (State::SidrSent, Message::SidrReq(search))
            }
        };
        let transaction = self.random();
        let exchange = Exchange {
            state,
            owner: Owner::Program,
            route,
            passive: false,
            transaction,
            request,
            peer_id: None,
            peer_qp: None,
            own_qp: offer.number,
            receive_psn: request.starting_psn(),
            wait: wait.get(),
            retries: RETRIES,
            pending: None,
            steps: VecDeque::new(),
        };
        self.exchanges.insert(id, exchange);
        self.insist(id, state, message.in_transaction(transaction), now);
        Ok((id, from))
    }

    /// Says whether there still was a request to accept.
    pub(in crate::service::cm::own) fn accept(
        &mut self,
        id: Id,
        offer: Offer,
        data: &[u8],
        now: Instant,
    ) -> bool {
        let (local, exchange) = (self.local, self.exchange(id));
        match exchange.state {
            State::ReqReceived => {
                exchange.own_qp = offer.number;
                let has_alternate = *exchange.request.alternate() != CmPath::new();
                let reply = CmRep::new()
                    .with_local_comm_id(id)
                    .with_remote_comm_id(exchange.request.local_comm_id())
                    .with_local_qpn(offer.number)
                    .with_starting_psn(exchange.receive_psn)
                    .with_responder_resources(offer.serves)
                    .with_initiator_depth(offer.issues)
                    .with_target_ack_delay(local.ack_delay)
                    .with_failover_accepted(u2::new(has_alternate.into()))
                    .with_rnr_retry_count(offer.rnr_retries)
                    .with_srq(offer.on_srq)
                    .with_local_ca_guid(local.guid)
                    .with_private_data(padded(data));
                let mad = Message::Rep(reply).in_transaction(exchange.transaction);
                self.insist(id, State::RepSent, mad, now);
            }
            State::SidrReceived => {
                let reply = exchange.search_reply(CmSidrStatus::SUCCESS, data);
                self.end_with(id, Message::SidrRep(reply.with_qpn(offer.number).with_q_key(QKEY)));
            }
            _ => return false,
        }
        true
    }

    pub(in crate::service::cm::own) fn reject(&mut self, id: Id, data: &[u8]) {
        let exchange = self.exchange(id);
        let refusal = |subject| {
            let rejection = exchange.rejection(id, subject, CmRejectReason::CONSUMER);
            Message::Rej(rejection.with_private_data(padded(data)))
        };
        let message = match exchange.state {
            State::ReqReceived => refusal(CmSubject::REQ),
            State::RepReceived => refusal(CmSubject::REP),
            State::SidrReceived => {
                Message::SidrRep(exchange.search_reply(CmSidrStatus::REJECT, data))
            }
            _ => return,
        };
        self.end_with(id, message);
    }

    /// Says whether there still was a reply to confirm.
    pub(in crate::service::cm::own) fn establish(&mut self, id: Id) -> bool {
        let exchange = self.exchange(id);
        let (waits, ready) = (exchange.state == State::RepReceived, exchange.ready(id));
        if waits {
            self.enter(id, State::Established);
            self.send(id, ready);
        }
        waits
    }

    pub(in crate::service::cm::own) fn disconnect(&mut self, id: Id, now: Instant) {
        let (fresh, exchange) = (self.random(), self.exchange(id));
        let (route, peer_id) = (exchange.route, exchange.peer_id.unwrap_or(0));
        match exchange.state {
            State::Established => {
                let request = CmDreq::new()
                    .with_local_comm_id(id)
                    .with_remote_comm_id(peer_id)
                    .with_remote_qpn(exchange.peer_qp.unwrap_or_default());
                self.insist(id, State::DreqSent, Message::Dreq(request).in_transaction(fresh), now);
            }
            State::DreqReceived(transaction) => {
                let reply = CmDrep::new().with_local_comm_id(id).with_remote_comm_id(peer_id);
                self.outbox.push_back((route, Message::Drep(reply).in_transaction(transaction)));
                self.end(id, None);
            }
            _ => {}
        }
    }

    /// The program is done with an exchange, in whatever state it is.
    pub(in crate::service::cm::own) fn release(&mut self, id: Id, now: Instant) {
        self.disconnect(id, now);
        self.withdraw(id);
        let exchange = self.exchange(id);
        exchange.owner = Owner::Nobody;
        if exchange.state == State::Ended {
            self.exchanges.remove(&id);
        }
    }

    /// Ends an exchange that has not come to a connection, and tells the peer.
    pub(super) fn withdraw(&mut self, id: Id) {
        let (guid, exchange) = (self.local.guid, self.exchange(id));
        let rejection = match exchange.state {
            State::ReqReceived | State::RepReceived | State::SidrReceived => {
                return self.reject(id, &[]);
            }
            State::SidrSent => return self.end(id, None),
            // The peer's id is not known, so it finds the request by our node's GUID.
            State::ReqSent => exchange
                .rejection(id, CmSubject::OTHER, CmRejectReason::TIMEOUT)
                .with_rejected_info_length(Bytes::new(u7::new(size_of_val(&guid) as u8)))
                .with_ca_guid(guid),
            State::RepSent => exchange.rejection(id, CmSubject::OTHER, CmRejectReason::CONSUMER),
            State::Established | State::DreqSent | State::DreqReceived(_) | State::Ended => return,
        };
        self.end_with(id, Message::Rej(rejection));
    }

    /// The next port in turn that nothing listens on.
    fn free_port(&mut self, space: Space) -> io::Result<u16> {
        let mut ports = (self.last_port + 1..=*EPHEMERAL.end()).chain(EPHEMERAL);
        let free = ports.find(|&port| !self.listeners.contains_key(&(space, port)));
        self.last_port = free.ok_or(ErrorKind::AddrNotAvailable)?;
        Ok(self.last_port)
    }
}

impl Exchange {
    pub(super) fn ready(&self, id: Id) -> Message {
        let peer_id = self.peer_id.unwrap_or(0);
        Message::Rtu(CmRtu::new().with_local_comm_id(id).with_remote_comm_id(peer_id))
    }

    fn search_reply(&self, status: CmSidrStatus, data: &[u8]) -> CmSidrRep {
        CmSidrRep::new()
            .with_request_id(self.request.local_comm_id())
            .with_status(status)
            .with_service_id(*self.request.service_id())
            .with_private_data(padded(data))
    }
}
