//! The same calls as futures.

use std::collections::HashSet;

use mlx5::{ErrorKind, QpBuilder, cm};
use tokio::task::JoinSet;

use crate::*;

#[tokio::test]
async fn one_thread_is_server_and_a_hundred_clients() {
    let [client, server] = ends(LinkLayer::InfiniBand);
    let ((mut listener, connector), mut tasks) = (listen(&server), JoinSet::new());
    for n in 0..100 {
        let (connector, qp) = (connector.clone().private_data(&[n]), qp(&client));
        tasks.spawn(async move {
            let (_qp, mut connection) = connector.connect_async(qp).await.unwrap();
            assert_eq!(connection.private_data()[0], n + 100);
            connection.disconnect().unwrap();
            assert_eq!(connection.next().await.unwrap(), Event::Disconnected);
        });
    }
    let mut peers = HashSet::new();
    for _ in 0..100 {
        let incoming = listener.next().await.unwrap();
        assert!(peers.insert(incoming.peer_addr()));
        let answer = [incoming.private_data()[0] + 100];
        let (_, mut connection) = incoming.accept(qp(&server), &answer).unwrap();
        tasks.spawn(async move {
            assert_eq!(connection.next().await.unwrap(), Event::Established);
            assert_eq!(connection.next().await.unwrap(), Event::Disconnected);
        });
    }
    assert_eq!(tasks.join_all().await.len(), 200);
}

#[tokio::test]
async fn a_dropped_future_withdraws_its_request() {
    let [client, server] = ends(LinkLayer::Ethernet);
    let (mut listener, connector) = listen(&server);
    let mut asking = Box::pin(connector.connect_async(qp(&client)));
    let incoming = tokio::select! {
        incoming = listener.next() => incoming.unwrap(),
        _ = &mut asking => panic!("nobody has answered"),
    };
    let (_qp, mut connection) = incoming.accept(qp(&server), b"").unwrap();
    drop(asking);
    assert!(matches!(connection.next().await.unwrap(), Event::Rejected(_)));

    let hasty = connector.timeout(Duration::from_millis(10)).connect_async(qp(&client)).await;
    assert_eq!(Error::from(hasty.unwrap_err()).kind(), ErrorKind::TimedOut);
}

#[tokio::test]
async fn a_ud_service_is_looked_up() {
    let [end, _] = ends(LinkLayer::Ethernet);
    let mut listener = Listener::bind_ud(end.pd.device(), address(end.pd.device(), 0)).unwrap();
    let (qp, _) = QpBuilder::ud(&end.pd, &end.cq).qkey(cm::QKEY).create().unwrap();
    let connector = Connector::new(listener.local_addr());
    let (found, ()) = tokio::join!(connector.look_up_async(&qp), async {
        listener.next().await.unwrap().accept(&qp, b"").unwrap();
    });
    assert_eq!(found.unwrap().0, qp.destination(&qp.endpoint()).unwrap());
}
