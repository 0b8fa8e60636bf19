//! Making, refusing and ending connections.

use std::io::ErrorKind::AddrInUse;

use mlx5::{ErrorKind, Inline, Mtu, OpenOptions, Pd, QpBuilder, QpState, Request};

use crate::*;

#[test]
fn a_connection_carries_private_data_and_requests_both_ways_until_either_end_disconnects() {
    for (link, leaver) in LINKS.into_iter().flat_map(|link| [(link, 0), (link, 1)]) {
        let mut ends = ends(link);
        let (mut listener, connector) = listen(&ends[1]);
        // The request's MTU counts for both ends.
        let (ours, _) = ends[0].rc().mtu(Mtu::Bytes512).read_depth(2).create().unwrap();
        let (theirs, mut receives) = ends[1].rc().create().unwrap();
        receives.post(ends[1].slice(0, 8), 1).unwrap();
        receives.post(ends[1].slice(0, 8), 2).unwrap();
        let (client, server) = both(
            || connector.private_data(&[7; 56]).connect(ours).unwrap(),
            || {
                let incoming = listener.wait(PATIENCE).unwrap().unwrap();
                assert_eq!(incoming.private_data(), [7; 56]);
                incoming.accept(theirs, &[9; 196]).unwrap()
            },
        );
        let (mut qps, mut connections) = ([client.0, server.0], [client.1, server.1]);
        let [client, server] = &mut connections;
        assert_eq!((client.private_data(), event(server)), (&[9; 196][..], Event::Established));
        assert_eq!(
            (client.local_addr(), client.peer_addr()),
            (server.peer_addr(), server.local_addr())
        );
        assert_eq!(server.local_addr(), listener.local_addr());
        assert_eq!(qps[1].endpoint().mtu, Mtu::Bytes512);

        for (from, to) in [(0, 1), (1, 0)] {
            let bytes = [from as u8 + 1; 3000];
            ends[to].memory.write(8, &bytes).unwrap();
            for n in 0..8 {
                let read = Request::read(ends[from].slice(4096, 3000), ends[to].remote(8, 3000));
                qps[from].post(read.signalled_if(n == 7)).unwrap();
            }
            outcome(&mut ends[from]).unwrap();
            assert_eq!(ends[from].bytes(4096, 3000), bytes);
        }
        qps[0].post(Request::send(Inline(b"hello"))).unwrap();
        assert_eq!(outcome(&mut ends[1]).unwrap().byte_len(), 5);

        connections[leaver].disconnect().unwrap();
        for side in [1 - leaver, leaver, leaver] {
            assert_eq!(event(&mut connections[side]), Event::Disconnected);
            assert_eq!(qps[side].query().unwrap().state, QpState::Error);
        }
        let flushed = outcome(&mut ends[1]).unwrap_err();
        assert_eq!((flushed.is_flush(), flushed.cookie()), (true, Some(2)));
    }
}

#[test]
fn each_refusal_gives_its_reason_and_the_qp_to_try_again() {
    let [client, server] = ends(LinkLayer::Ethernet);
    let (mut listener, asker) = listen(&server);
    let elsewhere = connector(&server, address(server.pd.device(), 9));
    let (error, mut ours) = elsewhere.connect(qp(&client)).unwrap_err().into_parts();
    assert_eq!(error.kind(), ErrorKind::Rejected);
    assert!(error.to_string().ends_with("]:9 refused the request: nothing listens on that port"));

    for (way, said) in [(0, "full"), (1, ""), (2, ""), (3, ""), (4, "")] {
        let (refused, ()) = both(
            || asker.connect(ours).unwrap_err(),
            || {
                let incoming = listener.wait(PATIENCE).unwrap().unwrap();
                let (error, kind): (Error, _) = match way {
                    0 => return incoming.reject(b"full").unwrap(),
                    1 => return,
                    2 => (incoming.reject(&[1; 149]).unwrap_err(), ErrorKind::LimitExceeded),
                    3 => (
                        incoming.accept(qp(&server), &[1; 197]).unwrap_err().into(),
                        ErrorKind::LimitExceeded,
                    ),
                    _ => (
                        incoming.accept(qp(&client), b"").unwrap_err().into(),
                        ErrorKind::InvalidArgument,
                    ),
                };
                assert_eq!(error.kind(), kind);
            },
        );
        let error;
        (error, ours) = refused.into_parts();
        assert_eq!(rejection(error), (CmRejectReason::CONSUMER, said.into()));
    }
    let (error, ours) =
        asker.clone().private_data(&[1; 57]).connect(ours).unwrap_err().into_parts();
    assert_eq!(error.to_string(), "the private data is 57 bytes, but there is room for only 56");
    _ = connect(&mut (listener, asker), [ours, qp(&server)]);
}

#[test]
fn a_port_is_bound_once_and_only_at_an_address_of_the_device() {
    let [client, server] = ends(LinkLayer::InfiniBand);
    let (device, any) = (server.pd.device(), "0.0.0.0:7471".parse().unwrap());
    let listener = Listener::bind(device, any).unwrap();
    let taken = Listener::bind(device, address(device, 7471)).unwrap_err();
    assert!(matches!(taken, Error::Io { cause, .. } if cause.kind() == AddrInUse));
    let foreign = Listener::bind(device, address(client.pd.device(), 1)).unwrap_err();
    assert!(foreign.to_string().contains("is not an address of"), "{foreign}");
    let no_lid = Connector::new(address(device, 7471)).connect(qp(&client)).unwrap_err();
    assert!(no_lid.to_string().contains("Connector::lid"), "{no_lid}");

    let _apart = Listener::bind_ud(device, any).unwrap();
    // The device itself needs no LID.
    _ = connect(&mut (listener, Connector::new(address(device, 7471))), [qp(&server), qp(&server)]);
    Listener::bind(device, any).unwrap();
}

#[test]
fn a_peer_whose_mac_is_unknown_is_reached_once_it_is_a_neighbour() {
    let (fabric, ip) = (Fabric::threaded(), "192.0.2.9".parse().unwrap());
    let function = fabric.add(Profile::cx8().with_link_layer(LinkLayer::Ethernet));
    let options = OpenOptions::new().ip_address("192.0.2.1".parse().unwrap());
    for (options, kind) in [
        (options.clone(), ErrorKind::Unreachable),
        (options.neighbour(ip, [2, 0, 0, 0, 0, 9]), ErrorKind::TimedOut),
    ] {
        let device = options.on_sim(&function).unwrap();
        let (pd, cq) = (Pd::new(&device).unwrap(), mlx5::Cq::new(&device, 256).unwrap());
        let connector = Connector::new((ip, 7471).into()).timeout(Duration::from_millis(20));
        let refused = connector.connect(QpBuilder::rc(&pd, &cq).create_send_only().unwrap());
        assert_eq!(Error::from(refused.unwrap_err()).kind(), kind);
    }
    assert!(function.traffic().packets >= 2, "a request, and its withdrawal");
}

#[test]
fn the_last_handle_says_goodbye_and_takes_qp_1_with_it() {
    let [client, server] = ends(LinkLayer::InfiniBand);
    let mut port = listen(&server);
    let qps =
        || client.watch.0.objects().into_iter().find(|(kind, _)| kind.eq_ignore_ascii_case("qp"));
    for _ in 0..3 {
        let [(ours, connection), (_theirs, mut other_end)] =
            connect(&mut port, [qp(&client), qp(&server)]);
        drop(ours);
        assert_eq!(qps().unwrap().1, 2, "QP 1, and the one that the connection keeps");
        drop(connection);
        assert_eq!(qps().map_or(0, |it| it.1), 0);
        assert_eq!(event(&mut other_end), Event::Disconnected);
    }
}

#[test]
fn an_old_connection_leaves_alone_a_qp_that_was_reset_for_a_new_one() {
    let [mut client, server] = ends(LinkLayer::InfiniBand);
    let [(ours, old), _theirs] = connect(&mut listen(&server), [qp(&client), qp(&server)]);
    let ours = ours.reset(None).unwrap();
    let itself = ours.endpoint();
    let mut ours = ours.connect(&itself).unwrap();
    drop(old);
    ours.post(Request::write(Inline(b"alive"), client.remote(0, 5)).signalled()).unwrap();
    outcome(&mut client).unwrap();
}

#[test]
fn a_server_may_disconnect_before_the_client_has_confirmed() {
    let [client, server] = ends(LinkLayer::Ethernet);
    let (mut listener, connector) = listen(&server);
    let ours = qp(&client);
    let ends = both(
        || event(&mut connector.connect(ours).unwrap().1),
        || {
            let incoming = listener.wait(PATIENCE).unwrap().unwrap();
            let (_qp, mut connection) = incoming.accept(qp(&server), b"").unwrap();
            connection.disconnect().unwrap();
            event(&mut connection)
        },
    );
    assert_eq!(ends, (Event::Disconnected, Event::Disconnected));
}
