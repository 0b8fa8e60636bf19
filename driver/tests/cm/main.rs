//! The driver's own connection manager, between devices of the model. It runs in real time.

mod connections;
mod datagrams;
mod faults;
mod futures;

use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use mlx5::cm::{Connection, Connector, Event, Listener};
use mlx5::prm::CmRejectReason;
use mlx5::sim::{Fabric, LinkLayer, Profile};
use mlx5::{Completion, CompletionError, Device, Error, Qp, Unconnected};
use mlx5_testkit::rig::End;

/// Only a test that fails waits this long.
const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));
const LINKS: [LinkLayer; 2] = [LinkLayer::InfiniBand, LinkLayer::Ethernet];

/// A client and a server.
fn ends(link: LinkLayer) -> [End; 2] {
    let fabric = Fabric::threaded();
    [(); 2].map(|()| End::new(&fabric, Profile::cx8().with_link_layer(link)))
}

fn address(device: &Device, port: u16) -> SocketAddr {
    SocketAddr::new(device.port().unwrap().default_gid().unwrap().gid.into(), port)
}

fn connector(server: &End, address: SocketAddr) -> Connector {
    Connector::new(address).lid(server.pd.device().port().unwrap().lid)
}

fn listen(server: &End) -> (Listener, Connector) {
    let listener = Listener::bind(server.pd.device(), address(server.pd.device(), 0)).unwrap();
    let connector = connector(server, listener.local_addr());
    (listener, connector)
}

fn qp(end: &End) -> Unconnected {
    end.rc().send_depth(4).create_send_only().unwrap()
}

/// Runs `server` while `client` waits for it.
fn both<A: Send, B>(client: impl FnOnce() -> A + Send, server: impl FnOnce() -> B) -> (A, B) {
    thread::scope(|scope| {
        let (client, server) = (scope.spawn(client), server());
        (client.join().unwrap(), server)
    })
}

/// The client's end of an established connection, and the server's.
fn connect(
    (listener, connector): &mut (Listener, Connector),
    [ours, theirs]: [Unconnected; 2],
) -> [(Qp, Connection); 2] {
    let (client, mut server) = both(
        || connector.connect(ours).unwrap(),
        || listener.wait(PATIENCE).unwrap().unwrap().accept(theirs, b"").unwrap(),
    );
    assert_eq!(event(&mut server.1), Event::Established);
    [client, server]
}

fn event(connection: &mut Connection) -> Event {
    connection.wait(PATIENCE).unwrap().expect("an event")
}

fn outcome(end: &mut End) -> Result<Completion, CompletionError> {
    loop {
        assert!(end.cq.wait(PATIENCE).unwrap(), "nothing completes");
        if let Some(outcome) = end.cq.poll().next() {
            return outcome;
        }
    }
}

/// The reason of a rejection, and its private data without the padding.
#[track_caller]
fn rejection(error: impl Into<Error>) -> (CmRejectReason, String) {
    match error.into() {
        Error::Rejected { reason, private_data, .. } => {
            (reason, String::from_utf8(private_data).unwrap().trim_end_matches('\0').into())
        }
        error => panic!("{error}"),
    }
}
