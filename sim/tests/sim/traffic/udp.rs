//! Functions of different fabrics, which meet only at their sockets.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, UdpSocket};
use std::time::{Duration, Instant};

use mlx5_prm::*;
use mlx5_sim::{Fabric, LinkFault, LinkLayer, Profile, Udp};

use super::*;
use crate::end::{DC, MTU, RC, Setup, UD};
use crate::host::Host;
use crate::scene::Scene;
use crate::tap::Tap;

fn end(setup: Setup, udp: Udp) -> End {
    let profile = Profile::cx8().with_link_layer(LinkLayer::Ethernet);
    let mut host = Host::take(Fabric::stepped(setup.seed).add_udp(profile, udp).unwrap());
    host.start();
    setup.end(Scene::of(host))
}

fn pair(setup: Setup) -> (End, End) {
    let [a, b] = [(); 2].map(|()| end(setup, Udp::loopback()));
    a.connect(&b);
    b.connect(&a);
    (a, b)
}

fn until(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(60), "nothing more comes");
        std::thread::yield_now();
    }
}

/// Runs both fabrics until `end` has that many more completions. No clock moves.
fn awaited(end: &mut End, other: &End, count: usize) -> Vec<(u16, Outcome)> {
    let mut outcomes = Vec::new();
    until(|| {
        other.function.fabric().run_until_idle();
        outcomes.extend(end.outcomes());
        outcomes.len() >= count
    });
    outcomes
}

#[test]
fn messages_longer_than_the_window_cross() {
    const LEN: u32 = 100 * MTU + 1;
    let (mut a, b) = pair(RC);
    let (written, read) = (a.fill(0, LEN), b.fill(1 << 18, LEN));
    a.post(a.put(&b, 0, LEN));
    a.post(a.get(&b, 1 << 18, LEN));
    assert_eq!(awaited(&mut a, &b, 2), [(0, OK), (1, OK)]);
    assert!((b.bytes(0, LEN), a.bytes(1 << 18, LEN)) == (written, read));
}

#[test]
fn a_lost_datagram_is_sent_again_long_before_the_timeout() {
    let (mut a, b) = pair(Setup { qp: |qpc| qpc.with_retry_count(u3::new(0)), ..RC });
    a.function.add_link_fault(LinkFault::drop());
    a.post(a.put(&b, 0, 8));
    a.function.fabric().advance(Duration::from_millis(10));
    assert_eq!(awaited(&mut a, &b, 1), [(0, OK)]);
}

#[test]
fn a_datagrams_header_names_the_senders_socket() {
    let (mut a, mut b) = pair(UD);
    let sent = a.fill(0, 5);
    b.receive(b.local(0, 64));
    a.post(datagrams::datagram(&a, b.vector(), 5));
    assert_eq!(awaited(&mut b, &a, 1), [(0, OK)]);
    assert_eq!(b.bytes(32, 4), a.function.udp_address().unwrap().ip().octets());
    assert_eq!(b.bytes(40, 5), sent);
}

#[test]
fn bad_datagrams_are_counted_and_dropped() {
    let (mut a, b) = pair(RC);
    let tap = Tap::on(a.function.fabric());
    a.post(a.increment(&b, 0, 0));
    assert_eq!(awaited(&mut a, &b, 1), [(0, OK)]);

    // The next request, but for its CRC, which also covers the sender's address.
    let mut next = tap.datagrams().remove(0);
    next[11] += 1;
    let bad = [&[][..], b"hello", &next[..15], &next, &[0xff; 9000]];
    let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    for datagram in bad {
        socket.send_to(datagram, b.function.udp_address().unwrap()).unwrap();
    }
    until(|| b.function.traffic().bad_datagrams == bad.len() as u64);
    a.post(a.increment(&b, 0, 0));
    assert_eq!((awaited(&mut a, &b, 1), b.word(0)), (vec![(1, OK)], 2));
    assert_eq!(b.function.traffic().packets, 4);
}

#[test]
fn a_dc_target_serves_each_function_that_comes_to_have_an_address() {
    let b = end(DC, Udp::loopback());
    let (target, mut udp) = (dynamic::target(&b), Udp::loopback());
    for seed in 1..=8 {
        let mut a = end(Setup { seed, ..DC }, udp);
        udp = Udp::at(*a.function.udp_address().unwrap().ip());
        a.connect(&b);
        a.post(dynamic::increment(&a, &b, target));
        assert_eq!((awaited(&mut a, &b, 1), b.word(0)), (vec![(0, OK)], seed));
    }
}

#[test]
fn an_address_must_be_free_and_unicast() {
    let add = |udp| Fabric::stepped(0).add_udp(Profile::cx8(), udp);
    let first = add(Udp::loopback()).unwrap();
    let address = first.udp_address().unwrap();
    assert!(address.ip().is_loopback() && address.port() == 4791);
    assert_eq!(add(Udp::at(*address.ip())).unwrap_err().kind(), ErrorKind::AddrInUse);
    for udp in [Udp::at(Ipv4Addr::UNSPECIFIED), Udp::loopback().port(0)] {
        assert_eq!(add(udp).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}
