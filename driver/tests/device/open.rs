//! Names, starting and stopping.

use std::net::Ipv4Addr;

use mlx5::sim::{self, Fabric, Profile};
use mlx5::{
    Access, Cq, Device, GidType, Inline, LinkLayer, OpenOptions, Pd, PortState, QpBuilder, Region,
    Request,
};

use crate::{LONG, assert_refused};

#[test]
fn every_card_starts_and_stops_in_good_order_twice() {
    for card in [Profile::cx5(), Profile::cx6(), Profile::cx7(), Profile::cx8()] {
        for link_layer in [sim::LinkLayer::InfiniBand, sim::LinkLayer::Ethernet] {
            let function = Fabric::stepped(1).add(card.clone().with_link_layer(link_layer));
            for _ in 0..2 {
                let device = Device::on_sim(&function).unwrap();
                assert_eq!(device.port().unwrap().state, PortState::Active);
                assert_eq!(device.pci_device_id(), card.device_id());
                assert_eq!(device.firmware_version(), card.firmware());
                drop(device);
                assert_eq!((function.objects(), function.take_violations()), (vec![], vec![]));
            }
        }
    }
}

#[test]
fn a_name_chooses_the_card_and_its_link() {
    let open = |name| {
        let device = Device::open(name).unwrap();
        (device.pci_device_id(), device.port().unwrap().link_layer)
    };
    let (cx5, cx8) = (Profile::cx5().device_id(), Profile::cx8().device_id());
    assert_eq!(open("sim"), (cx8, LinkLayer::InfiniBand));
    assert_eq!(open(" sim:CX5\n"), (cx5, LinkLayer::InfiniBand));
    assert_eq!(open("sim,roce"), (cx8, LinkLayer::Ethernet));
    assert_eq!(open("sim:cx5,udp"), (cx5, LinkLayer::Ethernet));

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("rack 4, card 1.json");
    Profile::cx5().write(std::fs::File::create(&path).unwrap()).unwrap();
    assert_eq!(open(&format!("sim:{},roce", path.display())), (cx5, LinkLayer::Ethernet));
}

#[test]
fn a_bad_name_is_answered_with_the_good_ones() {
    for (name, words) in [
        ("", "other names are"),
        ("mlx5_999", "other names are"),
        ("simulator", "other names are"),
        ("sim:cx9", "cx5, cx6, cx7, cx8"),
        ("sim:cx7,rocev2", "options are ib, roce"),
        ("sim,ib,udp", "contradicts"),
        ("sim,udp=localhost", "not an IPv4 address"),
        ("sim:/dev/null", "cannot read /dev/null"),
        ("vfio:ffff:ff:1f.7", "no such PCI function"),
        ("vfio", "no such PCI function"),
    ] {
        assert_refused(Device::open(name), words);
    }
}

#[test]
fn a_function_has_one_driver_at_a_time() {
    let function = Fabric::stepped(1).add(Profile::cx8());
    let pd = Pd::new(&Device::on_sim(&function).unwrap()).unwrap();
    assert_refused(Device::on_sim(&function), "already open");
    pd.device().health().unwrap();
    drop(pd);
    Device::on_sim(&function).unwrap();
}

#[test]
fn the_ip_address_becomes_the_gid() {
    let address = Ipv4Addr::new(192, 0, 2, 7);
    let device = OpenOptions::new().ip_address(address.into()).open("sim,roce").unwrap();
    let entry = device.port().unwrap().default_gid().unwrap();
    assert_eq!((entry.gid.0, entry.gid_type), (address.to_ipv6_mapped().octets(), GidType::RoceV2));
}

#[test]
fn models_opened_by_name_reach_each_other() {
    for name in ["sim", "sim,roce", "sim,udp"] {
        let [(_, mut cq, a), (pd, _, b)] = [(); 2].map(|()| {
            let pd = Pd::new(&Device::open(name).unwrap()).unwrap();
            let cq = Cq::new(pd.device(), 256).unwrap();
            let qp = QpBuilder::rc(&pd, &cq).create_send_only().unwrap();
            (pd, cq, qp)
        });
        let target = Region::new(&pd, 5, Access::REMOTE_WRITE).unwrap();
        let (to_a, to_b) = (a.endpoint(), b.endpoint());
        let (mut a, _b) = (a.connect(&to_b).unwrap(), b.connect(&to_a).unwrap());
        a.post(Request::write(Inline(b"hello"), target.remote()).signalled()).unwrap();
        assert!(cq.wait(LONG).unwrap());
        cq.poll().next().unwrap().unwrap();
        assert_eq!(target.to_vec(0, 5).unwrap(), b"hello", "{name}");
    }
}
