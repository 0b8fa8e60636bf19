//! What Linux's driver and rdma-core's tests take for granted.

use mlx5_prm::zerocopy::IntoBytes;
use mlx5_prm::*;
use mlx5_sim::{LinkLayer, Profile, Quirk};

use super::{bad, card, edited, refused};
use crate::host::PAGE;
use crate::scene::Scene;

fn teardown(profile: TeardownProfile) -> TeardownHcaIn {
    TeardownHcaIn::new().with_profile(profile)
}

fn disable_interface(scene: &Scene) {
    let state = InitialSeg::NIC_INTERFACE_STATE;
    scene.set_register(state, state.insert(0, NicInterface::DISABLED.raw().into()));
}

#[test]
fn the_command_that_prepares_a_fast_teardown_is_answered_by_event() {
    let mut scene = Scene::new(Profile::cx8());
    let ring = scene.host.alloc(PAGE);
    scene.create_eq(ring, 1 << EventType::CMD.raw());
    scene.run(&teardown(TeardownProfile::PREPARE_FAST_TEARDOWN)).unwrap();
    let types = Vec::from_iter(scene.events(ring).iter().map(Eqe::event_type));
    assert_eq!(types, [EventType::CMD]);
    disable_interface(&scene);
    assert_eq!(scene.function.objects(), []);
}

#[test]
fn a_doorbell_after_a_hasty_stop_breaks_no_rule_until_the_next_start() {
    let forced: fn(&Scene) =
        |scene| _ = scene.run(&teardown(TeardownProfile::FORCE_CLOSE)).unwrap();
    for stop in [disable_interface, forced] {
        let mut scene = Scene::new(Profile::cx8());
        let doorbell = u64::from(scene.uar) * PAGE + UarPage::EQ_ARM.byte_offset() as u64;
        stop(&scene);
        scene.bar_write(doorbell, &[0; 4]);
        assert_eq!(scene.function.take_violations(), []);
        scene.give_queue();
        scene.host.start();
        scene.bar_write(doorbell, &[0; 4]);
        assert_eq!(scene.function.take_violations().len(), 1);
    }
}

#[test]
fn pm_state_may_be_given_at_creation_or_at_the_first_transition() {
    let scene = Scene::new(Profile::cx8());
    let init = |created, given| {
        let create = edited(scene.qp(ServiceType::RC), |it| it.qpc_mut().set_pm_state(created));
        let qpn = scene.run(&create).unwrap().qpn();
        let init = edited(scene.to_init(qpn), |it| it.qpc_mut().set_pm_state(given));
        scene.run(&init).map(|_| scene.query_qp(qpn).pm_state())
    };
    let (zero, migrated) = (PmState::ARMED, PmState::MIGRATED);
    assert_eq!([init(migrated, zero), init(zero, migrated)], [Ok(migrated); 2]);
    bad(init(zero, zero), "pm_state");
}

#[test]
fn a_page_that_software_expects_is_never_refused() {
    let query = |scene: &Scene, page| scene.run(&QueryHcaCapIn::new().with_cap_type(page));
    let plain = Scene::new(Profile::cx5());
    assert_eq!(*query(&plain, CapType::FLOW_TABLE).unwrap().capability(), HcaCapUnion::new());
    query(&plain, CapType::DEV_MEM).unwrap();
    bad(query(&plain, CapType::QOS), "no such capability page");
    query(&Scene::new(card(|caps| caps.set_qos(true))), CapType::QOS).unwrap();
}

/// The offsets are those at which Linux's `mlx5_query_mad_ifc_port` reads.
#[test]
fn the_port_info_mad_gives_the_state_on_either_link_layer() {
    let mad = (Mad::new().with_base_version(1).with_class_version(1))
        .with_mgmt_class(MadClass::SUBNET)
        .with_method(MadMethod::GET)
        .with_attr_id(MadAttribute::from_raw(0x15))
        .with_attr_mod(1);
    let ask = |scene: &Scene, mad| {
        *scene.run(&MadIfcIn::new().with_port(1).with_mad(mad)).unwrap().response_mad_packet()
    };
    let info = |scene: &Scene| ask(scene, mad).as_bytes()[64..128].to_vec();
    for link in [LinkLayer::InfiniBand, LinkLayer::Ethernet] {
        let scene = Scene::new(Profile::cx8().with_link_layer(link));
        let data = info(&scene);
        assert_eq!(data[16..20], [0, 1, 0xbf, 0xff], "the LIDs");
        assert_eq!((data[31], data[35] >> 4, data[62] >> 4), (2, 4, 2), "four lanes of EDR");
        assert_eq!((data[32] & 0xf, data[33] >> 4), (4, 5), "active, and linked");
        assert_eq!((data[36] >> 4, data[41] & 0xf, data[50], data[51]), (5, 5, 8, 18));
        scene.function.set_port_up(false);
        assert_eq!(info(&scene)[32] & 0xf, 1);
        assert_ne!(ask(&scene, mad.with_method(MadMethod::SET)).status(), MadStatus::OK);
    }
    assert_eq!(info(&Scene::new(Profile::cx8().with_quirk(Quirk::NoSubnetManager)))[32] & 0xf, 2);
}

#[test]
fn a_driver_says_whether_the_port_has_a_connection_manager() {
    const MANAGER: PortCapability = PortCapability::CONNECTION_MANAGEMENT;
    let scene = Scene::new(Profile::cx8());
    let context = || *scene.run(&QueryHcaVportContextIn::new()).unwrap().hca_vport_context();
    // Linux sets every bit of the value but those that it clears.
    let change = |which: PortCapability, value| {
        let given = HcaVportContext::new().with_changed_capabilities([which].into());
        scene.run(
            &ModifyHcaVportContextIn::new().with_hca_vport_context(given.with_cap_mask1(value)),
        )
    };
    let before = context().capabilities();
    assert!(context().changed_capabilities().contains(MANAGER) && !before.contains(MANAGER));
    change(MANAGER, u32::MAX).unwrap();
    assert_eq!(context().capabilities(), before.with(MANAGER));
    change(MANAGER, 0).unwrap();
    assert_eq!(context().capabilities(), before);
    bad(change(PortCapability::SL_MAPPING, 0), "only `connection_management`");
}

#[test]
fn a_qp_with_neither_queue_needs_no_pages() {
    let scene = Scene::new(Profile::cx8());
    let bare = scene.qp(ServiceType::RC).with_wq_umem_valid(false);
    let receiver = edited(bare, |it| {
        it.set_qpc(it.qpc().with_no_sq(true).with_rq_type(RqType::ZERO_LENGTH));
    });
    let qpn = scene.run(&receiver).unwrap().qpn();
    scene.connect(qpn, &scene, qpn);
    scene.run(&Qp2errIn::new().with_qpn(qpn)).unwrap();
    scene.run(&Qp2rstIn::new().with_qpn(qpn)).unwrap();
    refused(scene.run(&bare), CommandStatus::BAD_INPUT_LENGTH, "list");
}
