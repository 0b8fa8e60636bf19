//! Reaching a RoCE peer that tells no MAC.

use std::net::IpAddr;
use std::time::Duration;

use mlx5::sim::{Fabric, LinkLayer, Profile, Udp};
use mlx5::*;

fn roce() -> Profile {
    Profile::cx7().with_link_layer(LinkLayer::Ethernet)
}

fn as_verbs_tells_it(endpoint: Endpoint) -> Endpoint {
    let mut told = Endpoint::new(endpoint.transport, endpoint.number, endpoint.mtu);
    (told.psn, told.gid, told.key) = (endpoint.psn, endpoint.gid, endpoint.key);
    told
}

fn assert_reaches(near: &Device, far: &Device) {
    let [(a, mut cq), (b, far_cq)] =
        [near, far].map(|device| (Pd::new(device).unwrap(), Cq::new(device, 512).unwrap()));
    let region = Region::new(&b, 8, Access::REMOTE_WRITE).unwrap();
    let [x, y] = [QpBuilder::rc(&a, &cq), QpBuilder::rc(&b, &far_cq)]
        .map(|builder| builder.create_send_only().unwrap());
    let (to_x, to_y) = (as_verbs_tells_it(x.endpoint()), as_verbs_tells_it(y.endpoint()));
    let (mut x, _y) = (x.connect(&to_y).unwrap(), y.connect(&to_x).unwrap());
    x.post(Request::write(Inline(b"rc"), region.remote()).signalled()).unwrap();

    let srq = SrqBuilder::new(&b, &far_cq, 4).transport(TransportKind::Dc).create().unwrap();
    let target = QpBuilder::dc(&b, &far_cq).create_target(&srq).unwrap();
    let mut initiator = QpBuilder::dc(&a, &cq).create_initiator().unwrap();
    let to = initiator.destination(&as_verbs_tells_it(target.endpoint())).unwrap();
    let write = Request::write(Inline(b"dc"), region.remote().slice(2, 2).unwrap());
    initiator.post_to(&to, write.signalled()).unwrap();

    let mut done = 0;
    while done < 2 {
        assert!(cq.wait(Some(Duration::from_secs(60))).unwrap());
        done += cq.poll().map(Result::unwrap).count();
    }
    assert_eq!(region.to_vec(0, 4).unwrap(), b"rcdc");
}

fn open(fabric: &Fabric, address: &str) -> Device {
    let options =
        address.parse::<IpAddr>().into_iter().fold(OpenOptions::new(), OpenOptions::ip_address);
    options.on_sim(&fabric.add(roce())).unwrap()
}

#[test]
fn a_peer_in_the_process_is_found_by_any_kind_of_address() {
    for pair in [["", ""], ["192.0.2.1", "192.0.2.2"], ["2001:db8::1", "2001:db8:1::2"]] {
        let fabric = Fabric::threaded();
        let [near, far] = pair.map(|address| open(&fabric, address));
        assert_reaches(&near, &far);
        assert_reaches(&near, &near);
    }
}

#[test]
fn a_peer_behind_a_socket_is_found_by_its_address() {
    let [near, far] = [(); 2].map(|()| {
        Device::on_sim(&Fabric::threaded().add_udp(roce(), Udp::loopback()).unwrap()).unwrap()
    });
    assert_reaches(&near, &far);
}

#[test]
fn a_mac_that_nothing_tells_is_an_error_at_once() {
    let connect = |ours, theirs: &str| {
        let device = open(&Fabric::stepped(1), ours);
        let (pd, cq) = (Pd::new(&device).unwrap(), Cq::new(&device, 256).unwrap());
        let mut peer = Endpoint::new(TransportKind::Rc, 5, Mtu::Bytes1024);
        peer.gid = Gid(theirs.parse::<std::net::Ipv6Addr>().unwrap().octets());
        let qp = QpBuilder::rc(&pd, &cq).create_send_only().unwrap().connect(&peer)?;
        Ok::<_, Error>(crate::site::context(&qp).primary_address_path().rmac())
    };
    assert_eq!(connect("", "fe80::ba3f:d2ff:fe01:203").unwrap(), [0xb8, 0x3f, 0xd2, 1, 2, 3]);
    for (ours, theirs) in [("", "fe80::1"), ("", "ff02::1"), ("192.0.2.1", "::ffff:192.0.2.9")] {
        let error = connect(ours, theirs).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unreachable);
        assert!(error.to_string().contains("set the endpoint's `mac`"), "{error}");
    }
}

#[test]
fn a_port_takes_only_a_unicast_address() {
    for address in ["0.0.0.0", "::", "ff02::1"] {
        let options = OpenOptions::new().ip_address(address.parse().unwrap());
        let error = options.on_sim(&Fabric::stepped(1).add(roce())).unwrap_err();
        assert!(error.to_string().contains("cannot be the address"), "{error}");
    }
}
