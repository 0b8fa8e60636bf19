//! The port, its tables and its registers.

use std::net::Ipv6Addr;

use mlx5_prm::zerocopy::IntoBytes;
use mlx5_prm::*;
use mlx5_sim::{Fabric, LinkLayer, Profile, Refusal};

use super::{bad, edited, refused};
use crate::scene::Scene;

const IPV6: [u8; 16] = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1).octets();

fn roce() -> Scene {
    Scene::new(Profile::cx7().with_link_layer(LinkLayer::Ethernet))
}

fn access<R: Layout>(
    scene: &Scene,
    op: AccessRegisterOp,
    id: RegisterId,
    value: R,
) -> Result<R, Refusal> {
    let command = AccessRegisterIn::new().with_op_mod(op).with_register_id(id);
    let input = [command.as_bytes(), value.as_bytes()].concat();
    Ok(R::read_from_bytes(&scene.execute(&input, input.len())?[AccessRegisterOut::BYTES..])
        .unwrap())
}

fn connect(scene: &Scene, edit: fn(&mut Ads)) -> Result<(), Refusal> {
    let qpn = scene.create_qp(ServiceType::RC);
    scene.run(&scene.to_init(qpn)).unwrap();
    let command =
        edited(scene.to_rtr(qpn, scene, qpn), |rtr| edit(rtr.qpc_mut().primary_address_path_mut()));
    scene.run(&command).map(drop)
}

#[test]
fn each_function_has_addresses_of_its_own() {
    let fabric = Fabric::stepped(0);
    let [a, b] = [(); 2].map(|()| Scene::on(&fabric, Profile::cx6()).path());
    assert!(a.rlid() != b.rlid() && a.rmac() != b.rmac());
}

#[test]
fn an_infiniband_port_has_one_gid_and_one_pkey() {
    let scene = Scene::new(Profile::cx6());
    let vport = *scene.run(&QueryHcaVportContextIn::new()).unwrap().hca_vport_context();
    assert_eq!(vport.vport_state(), PortState::ACTIVE);
    let gids = |index, room: usize| {
        let output = scene
            .execute(QueryHcaVportGidIn::new().with_gid_index(index).as_bytes(), 16 + 16 * room)?;
        Ok(output[16..].as_chunks().0.iter().copied().map(u128::from_be_bytes).collect::<Vec<_>>())
    };
    let first = 0xfe80 << 112 | u128::from(vport.port_guid());
    assert_eq!(gids(0xffff, 8), Ok(vec![first, 0, 0, 0, 0, 0, 0, 0]));
    assert_eq!((gids(0, 1), gids(7, 1)), (Ok(vec![first]), Ok(vec![0])));
    bad(gids(8, 1), "beyond");
    refused(gids(0xffff, 7), CommandStatus::BAD_OUTPUT_LENGTH, "room");
    assert_eq!(
        scene.execute(QueryHcaVportPkeyIn::new().as_bytes(), 20).unwrap()[16..],
        [0, 0, 0xff, 0xff]
    );

    bad(connect(&scene, |path| *path = path.with_grh(true).with_src_addr_index(8)), "GID index");
    refused(scene.run(&scene.roce_address()), CommandStatus::BAD_OP, "not Ethernet");
    bad(scene.run(&QueryHcaVportContextIn::new().with_port_num(u4::new(2))), "port");
}

#[test]
fn a_roce_address_is_checked_kept_and_cleared() {
    let scene = roce();
    let good = scene.roce_address().with_roce_address_index(254);
    let set = |edit: fn(&mut RoceAddrLayout)| {
        scene.run(&edited(good, |set| edit(set.roce_address_mut())))
    };
    let entry = || {
        *scene.run(&QueryRoceAddressIn::new().with_roce_address_index(254)).unwrap().roce_address()
    };
    bad(scene.run(&good.with_roce_address_index(255)), "roce_address_table_size");
    bad(set(|entry| entry.set_source_l3_address(IPV6)), "roce_l3_type");
    bad(set(|entry| entry.set_roce_version(RoceVersion::from_raw(200))), "roce_version");
    set(|_| ()).unwrap();
    assert_eq!(entry(), *good.roce_address());
    set(|entry| entry.set_source_l3_address([0; 16])).unwrap();
    assert_eq!(entry(), RoceAddrLayout::new());
}

#[test]
fn a_roce_path_must_suit_its_source_address() {
    let scene = roce();
    connect(&scene, |_| ()).unwrap();
    bad(connect(&scene, |path| path.set_src_addr_index(1)), "no RoCE address");
    bad(connect(&scene, |path| path.set_udp_sport(0xbfff)), "udp_sport");
    bad(connect(&scene, |path| path.set_rgid_rip(IPV6)), "IP versions");
    scene.set_roce(false);
    bad(connect(&scene, |_| ()), "roce_en");
}

#[test]
fn registers_set_the_mtu_and_take_the_port_down() {
    use AccessRegisterOp as Op;
    let mut scene = roce();
    let mtu = PmtuReg::new().with_local_port(1);
    access(&scene, Op::WRITE, RegisterId::PMTU, mtu.with_admin_mtu(1522)).unwrap();
    bad(access(&scene, Op::WRITE, RegisterId::PMTU, mtu.with_admin_mtu(10001)), "max_mtu");
    assert_eq!(access(&scene, Op::READ, RegisterId::PMTU, mtu).unwrap().oper_mtu(), 1522);
    bad(access(&scene, Op::READ, RegisterId::from_raw(0x1234), mtu), "this register");
    refused(
        access(&scene, Op::READ, RegisterId::PTYS, mtu),
        CommandStatus::BAD_INPUT_LENGTH,
        "register",
    );

    let state = |scene: &Scene| scene.run(&QueryVportStateIn::new()).unwrap().state().value();
    let down = PaosReg::new().with_local_port(1).with_ase(true).with_admin_status(u4::new(2));
    access(&scene, Op::WRITE, RegisterId::PAOS, down).unwrap();
    assert_eq!(state(&scene), 0);
    scene.function.reset();
    scene.give_queue();
    scene.host.start();
    assert_eq!(state(&scene), 0, "a reset leaves it down");
    access(&scene, Op::WRITE, RegisterId::PAOS, down.with_admin_status(u4::new(1))).unwrap();
    assert_eq!(state(&scene), 1);
}
