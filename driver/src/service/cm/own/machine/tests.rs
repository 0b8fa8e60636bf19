//! The protocol, as exchanges of messages in virtual time. Side 0 asks, and side 1 listens.

use std::time::Duration;

use mlx5_prm::{CmRejectReason as Reason, CmReq, CmTransport, Mad, MadAttribute as Kind, u4, u24};
use zerocopy::IntoBytes;

use super::exercise::{Network, PORT, address, call, exercise, offer, route};
use super::{ANSWERS, Id};
use crate::service::cm::own::history::REMEMBERED;
use crate::service::cm::own::message::{Message, padded};
use crate::values::cm::{Arrival, BACKLOG, QKEY, Space, Step};

impl Network {
    fn listening(space: Space) -> Self {
        let mut network = Self::new();
        network.sides[1].listen(space, address(1)).unwrap();
        network
    }

    fn ask(&mut self, space: Space, qp: u32) -> Id {
        self.sides[0].call(&call(0, space, qp), route(1), self.now).unwrap().0
    }

    fn request(&mut self, space: Space) -> Option<(Id, Arrival)> {
        self.sides[1].take_request((space, PORT))
    }

    fn steps(&mut self, side: usize, id: Id) -> Vec<Step> {
        Vec::from_iter(std::iter::from_fn(|| self.sides[side].take_step(id)))
    }

    /// Takes off the wire the one datagram that is on it.
    #[track_caller]
    fn intercept(&mut self, kind: Kind) -> (usize, Mad) {
        self.collect();
        assert_eq!(Vec::from_iter(self.wire.iter().map(|(_, mad)| mad.attr_id())), [kind]);
        self.wire.pop_front().unwrap()
    }

    /// Connects two QPs, and gives both ids.
    fn connect(&mut self, [ours, theirs]: [u32; 2]) -> [Id; 2] {
        let client = self.ask(Space::Connections, ours);
        self.settle();
        let (server, _) = self.request(Space::Connections).unwrap();
        assert!(self.sides[1].accept(server, offer(theirs), b"", self.now));
        self.settle();
        assert!(matches!(self.steps(0, client)[..], [Step::Accepted(..)]));
        assert!(self.sides[0].establish(client));
        self.settle();
        assert_eq!(self.steps(1, server), [Step::Established]);
        [client, server]
    }
}

fn rejected(reason: Reason, data: &[u8]) -> Step {
    Step::Rejected(reason, padded::<148>(data).into())
}

#[test]
fn both_ends_come_to_the_same_terms_however_many_messages_are_lost_or_repeated() {
    for seed in 0..200 {
        let (mut rng, mut network) =
            (fastrand::Rng::with_seed(seed), Network::listening(Space::Connections));
        let client = network.ask(Space::Connections, 20);
        let (mut requests, mut steps) = (Vec::new(), [Vec::new(), Vec::new()]);
        loop {
            network.collect();
            let at = rng.usize(..network.wire.len().max(1));
            match (network.wire.remove(at), rng.u8(..4)) {
                (None, _) if !network.skip() => break,
                (None, _) | (_, 0) => {}
                (Some(datagram), fate) => {
                    network.deliver(datagram);
                    network.wire.extend((fate == 1).then_some(datagram));
                }
            }
            let now = network.now;
            if let Some((server, arrival)) = network.request(Space::Connections) {
                assert!(network.sides[1].accept(server, offer(21), b"welcome", now));
                requests.push((server, arrival));
            }
            for (side, id) in [(0, client)].into_iter().chain(requests.iter().map(|it| (1, it.0))) {
                for step in network.steps(side, id) {
                    match step {
                        Step::Accepted(..) => assert!(network.sides[side].establish(id)),
                        _ => network.sides[side].disconnect(id, now),
                    }
                    steps[side].push(step);
                }
            }
        }
        let ([(_, arrival)], [Step::Accepted(ours, data), Step::Disconnected]) =
            (&requests[..], &steps[0][..])
        else {
            panic!("seed {seed}: {requests:?}, {steps:?}");
        };
        assert_eq!(steps[1], [Step::Established, Step::Disconnected], "seed {seed}");
        let (theirs, way) = (arrival.terms.unwrap(), call(0, Space::Connections, 20).way);
        assert_eq!((ours.offer, theirs.offer), (offer(21), offer(20)));
        assert_eq!((ours.way, theirs.way), (way, way));
        assert_eq!(
            (ours.send_psn.value(), ours.peer.psn),
            (theirs.peer.psn, theirs.send_psn.value())
        );
        assert_eq!((ours.peer.gid, theirs.peer.gid), (route(1).gid, route(0).gid));
        assert_eq!((arrival.local, arrival.peer.ip()), (address(1), address(0).ip()));
        assert_eq!(
            (&arrival.data[..], &data[..]),
            (&padded::<56>(b"hello")[..], &padded::<196>(b"welcome")[..])
        );
    }
}

#[test]
fn a_silent_peer_is_asked_16_times_in_69_seconds_and_then_told_that_we_gave_up() {
    let mut network = Network::listening(Space::Connections);
    let (client, start) = (network.ask(Space::Connections, 20), network.now);
    let mut last = None;
    for _ in 0..16 {
        last = Some(network.intercept(Kind::CM_REQ));
        assert!(network.steps(0, client).is_empty() && network.skip());
    }
    assert_eq!((network.now - start).as_millis(), 68_719);
    assert_eq!(network.steps(0, client), [Step::Unreachable]);

    // The request that arrives at last is withdrawn, and stays so.
    let withdrawal = network.intercept(Kind::CM_REJ);
    [last.unwrap(), withdrawal, last.unwrap()].into_iter().for_each(|it| network.deliver(it));
    assert_eq!(network.request(Space::Connections), None);
    assert!(network.sides[1].exchanges.is_empty());
}

#[test]
fn a_slow_program_gains_time_once_and_its_lost_refusal_is_repeated() {
    for refuses in [true, false] {
        let mut network = Network::listening(Space::Connections);
        let (client, start) = (network.ask(Space::Connections, 20), network.now);
        network.settle();
        let (server, _) = network.request(Space::Connections).unwrap();
        while network.now - start < Duration::from_secs(100) {
            assert!(network.skip());
            network.settle();
        }
        if refuses {
            network.sides[1].reject(server, b"full");
            network.intercept(Kind::CM_REJ);
        }
        while network.skip() {
            network.settle();
        }
        if refuses {
            assert_eq!(network.steps(0, client), [rejected(Reason::CONSUMER, b"full")]);
        } else {
            assert_eq!(network.steps(0, client), [Step::Unreachable]);
            assert_eq!((network.now - start).as_secs(), 137);
            assert!(!network.sides[1].accept(server, offer(21), b"", network.now));
        }
    }
}

#[test]
fn a_request_that_cannot_be_served_is_refused_with_the_reason() {
    type Change = fn(&mut CmReq);
    let cases: [(Change, Reason); 9] = [
        (|it| it.service_id_mut().set_port(1), Reason::INVALID_SERVICE_ID),
        (|it| it.service_id_mut().set_prefix(1), Reason::INVALID_SERVICE_ID),
        (|it| it.ip_mut().destination_mut().set_ipv4([192, 0, 2, 9]), Reason::INVALID_SERVICE_ID),
        (|it| it.set_transport_service_type(CmTransport::UC), Reason::INVALID_TRANSPORT_TYPE),
        (|it| it.set_local_qpn(u24::new(1)), Reason::NO_QP),
        (|it| it.primary_mut().set_local_port_gid(route(2).gid.0), Reason::INVALID_GID),
        (|it| it.primary_mut().set_remote_port_gid(route(2).gid.0), Reason::INVALID_GID),
        (|it| it.set_path_packet_payload_mtu(u4::new(4)), Reason::INVALID_MTU),
        (|it| it.set_path_packet_payload_mtu(u4::new(0)), Reason::INVALID_MTU),
    ];
    for (change, reason) in cases {
        let mut network = Network::listening(Space::Connections);
        let client = network.ask(Space::Connections, 20);
        let (to, mad) = network.intercept(Kind::CM_REQ);
        let mut request = CmReq::from_array(mad.data());
        change(&mut request);
        network.deliver((to, mad.with_data(request.to_array())));
        network.settle();
        assert_eq!(network.steps(0, client), [rejected(reason, b"")]);
        assert!(network.sides[1].exchanges.is_empty());
    }
}

#[test]
fn a_qp_that_is_offered_again_ends_its_forgotten_connection() {
    let mut network = Network::listening(Space::Connections);
    let [old, server] = network.connect([20, 21]);
    network.sides[0].release(old, network.now);
    network.intercept(Kind::CM_DREQ);
    let client = network.ask(Space::Connections, 20);
    network.settle();
    assert_eq!(network.steps(0, client), [rejected(Reason::STALE_CONNECTION, b"")]);
    assert_eq!(network.steps(1, server), [Step::Disconnected]);

    // Once the peer has said that it disconnects, both numbers are free at once.
    let [client, _] = network.connect([20, 21]);
    network.sides[0].release(client, network.now);
    network.connect([20, 22]);
}

#[test]
fn only_the_peer_can_end_a_connection() {
    let mut network = Network::listening(Space::Connections);
    let [client, server] = network.connect([20, 21]);
    network.sides[0].disconnect(client, network.now);
    let (to, mad) = network.intercept(Kind::CM_DREQ);
    network.sides[1].receive(route(2), mad.as_bytes(), network.now);
    network.sides[1].outbox.clear();
    let Some((_, Message::Dreq(request))) = Message::parse(mad.as_bytes()) else { panic!() };
    network.deliver((to, mad.with_data(request.with_remote_qpn(u24::new(22)).to_array())));
    assert_eq!(network.steps(1, server), []);

    // Both ends disconnect at once.
    network.sides[1].disconnect(server, network.now);
    network.deliver((to, mad));
    network.settle();
    assert_eq!(
        [network.steps(0, client), network.steps(1, server)],
        [[Step::Disconnected], [Step::Disconnected]]
    );
    assert!(!network.skip());
}

#[test]
fn a_search_whose_answer_is_lost_gets_it_again_and_is_one_request() {
    let mut network = Network::listening(Space::Datagrams);
    let client = network.ask(Space::Datagrams, 20);
    network.settle();
    let (server, arrival) = network.request(Space::Datagrams).unwrap();
    assert_eq!((arrival.terms, &arrival.data[..]), (None, &padded::<180>(b"hello")[..]));
    assert!(network.sides[1].accept(server, offer(21), b"here", network.now));
    network.sides[1].release(server, network.now);
    network.intercept(Kind::CM_SIDR_REP);
    assert!(network.skip());
    network.settle();
    let [Step::Found(queue, data)] = &network.steps(0, client)[..] else { panic!() };
    assert_eq!((queue.number, queue.key, &data[..5]), (21, QKEY.into(), &b"here\0"[..]));
    assert_eq!(network.request(Space::Datagrams), None);
}

#[test]
fn a_flood_holds_no_more_than_the_bounds_and_a_client_gets_through_after_it() {
    let mut network = Network::listening(Space::Connections);
    let client = network.ask(Space::Connections, 20);
    let (to, mad) = network.intercept(Kind::CM_REQ);
    let request = CmReq::from_array(mad.data());
    for round in 0..5 {
        for n in (100 + round * 2000..).take(2000) {
            let mut forged = request.with_local_comm_id(n).with_local_qpn(u24::new(n));
            forged.service_id_mut().set_port(if n % 4 == 0 { 1 } else { PORT });
            network.deliver((to, mad.with_data(forged.to_array())));
        }
        network.deliver((to, mad));
        let server = &mut network.sides[1];
        assert_eq!((server.exchanges.len(), server.outbox.len()), (BACKLOG, ANSWERS));
        while let Some((id, _)) = server.take_request((Space::Connections, PORT)) {
            server.release(id, network.now);
        }
        server.outbox.clear();
    }
    assert_eq!((network.sides[1].history.len(), network.steps(0, client)), (REMEMBERED, vec![]));
    assert!(network.skip());
    network.settle();
    assert_eq!(network.request(Space::Connections).unwrap().1.terms.unwrap().offer, offer(20));
}

#[test]
fn no_script_breaks_the_tables_or_leaves_anything_behind() {
    for seed in 0..300 {
        let mut script = [0; 900];
        fastrand::Rng::with_seed(seed).fill(&mut script);
        exercise(&script);
    }
}
