//! Sends datagrams over loopback to a function that has requests in flight and receives posted.
//!
//! The input is a byte that picks the kind of queue, then for each datagram its length, a count of
//! 64 bytes of filling that follow it, and its bytes. Each is given the right invariant CRC.

#![no_main]

mod model;

use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::sync::LazyLock;

use mlx5_prm::*;
use mlx5_sim::{Fabric, LinkLayer, Profile, Udp};
use mlx5_testkit::{host, scene};

/// The function's only peer, whose port it shares.
static PEER: LazyLock<UdpSocket> =
    LazyLock::new(|| UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap());
/// The MAC that spells the peer's address.
const PEER_MAC: [u8; 6] = [2, 0, 127, 0, 0, 1];

fn seal(datagram: &mut Vec<u8>, to: SocketAddrV4) {
    let [port, ip_len, udp_len] =
        [to.port(), datagram.len() as u16 + 32, datagram.len() as u16 + 12].map(u16::to_be_bytes);
    let mut masked = datagram.clone();
    masked.iter_mut().skip(4).take(1).for_each(|congestion| *congestion = 0xff);
    let ip = [0, 0, 0x40, 0, 0xff, 17, 0xff, 0xff, 127, 0, 0, 1];
    let ip = [&[0xff; 8][..], &[0x45, 0xff], &ip_len, &ip, &to.ip().octets()].concat();
    let covered = [&ip[..], &port, &port, &udp_len, &[0xff; 2], &masked].concat();
    datagram.extend(crc32fast::hash(&covered).to_le_bytes());
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&kind, mut bytes)) = bytes.split_first() else { return };
    let setup = model::SETUPS[usize::from(kind) % model::SETUPS.len()];
    let (fabric, udp) =
        (Fabric::stepped(0), Udp::loopback().port(PEER.local_addr().unwrap().port()));
    let profile = Profile::cx8().with_link_layer(LinkLayer::Ethernet);
    let mut host = host::Host::take(fabric.add_udp(profile, udp).unwrap());
    host.start();
    let mut end = setup.end(scene::Scene::of(host));
    model::narrow(&mut end);
    end.connect_to(end.qpn, end.path().with_rmac(PEER_MAC));
    (0..8).for_each(|_| end.receive(end.local(8192, 4096)));
    match setup.service {
        ServiceType::DCI => _ = end.create_dct(1),
        ServiceType::RC => {
            let (put, get) = (end.put(&end, 0, 1100), end.get(&end, 0, 1100));
            let requests = [put, get, end.increment(&end, 0, 0), end.send(0, 8)];
            requests.into_iter().for_each(|wqe| end.post(wqe));
        }
        _ => {}
    }

    let to = end.function.udp_address().unwrap();
    while let [len, filling, rest @ ..] = bytes {
        let head;
        (head, bytes) = rest.split_at(rest.len().min((*len).into()));
        let mut datagram = [head, &vec![7; usize::from(filling % 128) * 64]].concat();
        seal(&mut datagram, to);
        if *filling >= 128 {
            fabric.skip_to_timer();
        }
        end.poll();
        let before = end.function.traffic();
        PEER.send_to(&datagram, to).unwrap();
        while end.function.traffic() == before {
            std::thread::yield_now();
            fabric.step();
        }
    }
    model::check(&end);
});
