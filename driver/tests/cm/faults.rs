//! Links that lose and repeat, garbage at QP 1, and devices that fail.

use mlx5::prm::{Mad, MadAttribute, MadClass, MadMethod};
use mlx5::sim::LinkFault;
use mlx5::{Endpoint, ErrorKind, QpBuilder, Request};

use crate::*;

#[test]
fn a_connection_is_made_and_ended_whichever_message_is_lost_or_repeated() {
    // Each waits a second for its one repetition, so they all wait together.
    thread::scope(|scope| {
        for (fault, message) in [LinkFault::drop(), LinkFault::duplicate()]
            .into_iter()
            .flat_map(|fault| (0..5).map(move |message| (fault, message)))
        {
            scope.spawn(move || {
                let [client, server] = ends(LinkLayer::Ethernet);
                let (listener, connector) = listen(&server);
                let mut port = (listener, connector.timeout(Duration::from_secs(17)));
                server.watch.0.add_link_fault(fault.after(message));
                let [(_, mut ours), (_, mut theirs)] =
                    connect(&mut port, [qp(&client), qp(&server)]);
                ours.disconnect().unwrap();
                assert_eq!([event(&mut theirs), event(&mut ours)], [Event::Disconnected; 2]);
                assert_eq!(server.watch.0.traffic().faults, 1);
                assert!(port.0.wait(Some(Duration::ZERO)).unwrap().is_none());
            });
        }
    });
}

#[test]
fn garbage_of_any_length_leaves_a_listener_and_its_connections_working() {
    let [mut client, server] = ends(LinkLayer::InfiniBand);
    let mut port = listen(&server);
    let [_ours, (_, mut theirs)] = connect(&mut port, [qp(&client), qp(&server)]);
    let (mut sender, _) = QpBuilder::ud(&client.pd, &client.cq).qkey(0x8001_0000).create().unwrap();
    let mut qp1: Endpoint = sender.endpoint();
    (qp1.number, qp1.lid) = (1, server.pd.device().port().unwrap().lid);
    let (qp1, mut rng) = (sender.destination(&qp1).unwrap(), fastrand::Rng::with_seed(1));

    let before = client.watch.0.traffic().packets;
    // More than QP 1 has receives.
    for n in 0..700 {
        let mut bytes = [0; 4096];
        rng.fill(&mut bytes);
        let mad = Mad::from_array(*bytes.first_chunk().unwrap())
            .with_base_version(1)
            .with_mgmt_class(if n % 5 == 0 { MadClass::PERFORMANCE } else { MadClass::CONNECTION })
            .with_class_version(2)
            .with_response(false)
            .with_method(MadMethod::SEND)
            .with_attr_id(MadAttribute::from_raw(rng.u16(0x0f..0x1b)));
        client.memory.write(0, &bytes).unwrap();
        client.memory.write(0, &mad.to_array()).unwrap();
        let len = [0, 24, 255, 256, 256, 256, 257, 4096][n % 8];
        sender.post_to(&qp1, Request::send(client.slice(0, len)).signalled()).unwrap();
        outcome(&mut client).unwrap();
    }
    _ = connect(&mut port, [qp(&client), qp(&server)]);
    assert!(client.watch.0.traffic().packets > before + 710, "some of it was answered");
    assert_eq!(theirs.wait(Some(Duration::ZERO)).unwrap(), None);
}

#[test]
fn a_client_that_gives_up_is_reported_to_the_server_that_accepts_too_late() {
    let [client, server] = ends(LinkLayer::Ethernet);
    let (mut listener, connector) = listen(&server);
    let (connector, ours) = (connector.timeout(Duration::from_secs(2)), qp(&client));
    let (refused, incoming) = both(|| connector.connect(ours), || listener.wait(PATIENCE));
    assert_eq!(Error::from(refused.unwrap_err()).kind(), ErrorKind::TimedOut);
    let (qp, mut connection) = incoming.unwrap().unwrap().accept(qp(&server), b"").unwrap();
    // Which of the two depends on whether the withdrawal has arrived yet.
    let ends = [Event::Unreachable, Event::Rejected(CmRejectReason::TIMEOUT)];
    assert!(ends.contains(&event(&mut connection)));
    assert_eq!(qp.query().unwrap().state, mlx5::QpState::Error);
}

#[test]
fn those_who_wait_hear_that_the_device_has_failed() {
    let [client, server] = ends(LinkLayer::InfiniBand);
    let mut port = listen(&server);
    let [_ours, (_, mut theirs)] = connect(&mut port, [qp(&client), qp(&server)]);
    server.watch.0.unplug();
    assert!(server.pd.device().health().is_err());
    assert_eq!(port.0.wait(PATIENCE).unwrap_err().kind(), ErrorKind::DeviceLost);
    assert_eq!(theirs.wait(PATIENCE).unwrap_err().kind(), ErrorKind::DeviceLost);
}
