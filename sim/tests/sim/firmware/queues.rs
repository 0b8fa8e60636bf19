//! EQs, CQs, RMPs and DC targets.

use mlx5_prm::*;
use mlx5_sim::Profile;

use super::{bad, card, edited, refused};
use crate::host::list;
use crate::scene::{ENTRIES, Scene, log};

const MISSING: CommandStatus = CommandStatus::BAD_RESOURCE;

#[test]
fn an_eq_needs_a_vector_and_a_uar() {
    let scene = Scene::new(Profile::cx8());
    let create = |edit: fn(&mut Eqc)| {
        scene.run_with(
            &edited(scene.eq(0), |eq| edit(eq.eq_context_entry_mut())),
            &list(&[scene.memory]),
        )
    };
    let eq = create(|eqc| eqc.set_intr(u12::new(15))).unwrap().eq_number();
    assert_eq!(
        scene.run(&QueryEqIn::new().with_eq_number(eq)).unwrap().eq_context_entry().intr().value(),
        15
    );
    bad(create(|eqc| eqc.set_intr(u12::new(16))), "intr");
    bad(create(|eqc| eqc.set_log_eq_size(log(1 << 23))), "log_max_eq_sz");
    refused(create(|eqc| eqc.set_uar_page(u24::new(0))), MISSING, "no UAR");
}

#[test]
fn a_cq_stays_within_the_capabilities() {
    let enhanced = |cqc: &mut Cqc| {
        *cqc =
            cqc.with_cqe_comp_en(true).with_cqe_compression_layout(CqeCompressionLayout::ENHANCED);
    };
    let create = |scene: &Scene, edit: fn(&mut Cqc)| {
        scene.run(&edited(scene.cq(), |cq| edit(cq.cq_context_mut())))
    };
    create(&Scene::new(Profile::cx6()), enhanced).unwrap();
    let scene = &Scene::new(Profile::cx5());
    bad(create(scene, enhanced), "enhanced_cqe_compression");
    bad(create(scene, |cqc| cqc.set_log_cq_size(log(1 << 23))), "log_max_cq_sz");
    bad(create(scene, |cqc| cqc.set_cqe_sz(CqeSize::from_raw(u3::new(3)))), "cqe_sz");
    let unpadded = &Scene::new(card(|caps| caps.set_cqe_128_always(false)));
    bad(create(unpadded, |cqc| cqc.set_cqe_sz(CqeSize::BYTES_128_PADDED)), "cqe_128_always");
    bad(create(scene, |cqc| cqc.set_cc(true)), "`cc`");
    refused(create(scene, |cqc| cqc.set_c_eqn(0)), MISSING, "no EQ");
    create(scene, |cqc| cqc.set_oi(true)).unwrap();
    bad(create(&Scene::new(card(|caps| caps.set_cq_oi(false))), |cqc| cqc.set_oi(true)), "cq_oi");
}

#[test]
fn modifying_a_cq_changes_the_selected_fields() {
    let scene = Scene::new(Profile::cx8());
    let given = Cqc::new().with_cq_period(u12::new(7)).with_cq_max_count(9).with_oi(true);
    let modify = ModifyCqIn::new().with_cqn(scene.cq).with_cq_context(given);
    scene.run(&modify.with_modify_cq_max_count(true)).unwrap();
    let cqc = *scene.run(&QueryCqIn::new().with_cqn(scene.cq)).unwrap().cq_context();
    assert_eq!((cqc.cq_period().value(), cqc.cq_max_count(), cqc.oi()), (0, 9, false));
    bad(
        scene.run(&modify.with_modify_field_select_resize_field_select(0x100)),
        "cannot be modified",
    );
    refused(scene.run(&modify.with_op_mod(2)), CommandStatus::BAD_OP, "op_mod");
    bad(scene.run(&modify.with_op_mod(1)), "a resize selects");
}

#[test]
fn an_rmp_stays_within_the_capabilities() {
    let scene = Scene::new(Profile::cx8());
    let good = scene.rmp(WqType::CYCLIC);
    let create = |edit: fn(&mut Wq)| scene.run(&edited(good, |rmp| edit(rmp.ctx_mut().wq_mut())));
    create(|wq| wq.set_log_wq_stride(log(512))).unwrap();
    bad(create(|wq| wq.set_log_wq_stride(log(1024))), "max_wqe_sz_rq");
    bad(create(|wq| wq.set_log_wq_stride(log(16))), "below 32");
    bad(create(|wq| wq.set_log_wq_sz(log(1 << 16))), "log_max_srq_sz");
    bad(create(|wq| wq.set_wq_type(WqType::from_raw(u4::new(4)))), "wq_type");
    refused(create(|wq| wq.set_pd(u24::new(0))), MISSING, "no PD");
    bad(scene.run(&edited(good, |rmp| rmp.ctx_mut().set_state(RmpState::ERR))), "state");
}

#[test]
fn strides_stay_within_the_capabilities() {
    let narrow = Scene::new(card(|caps| {
        *caps = caps.with_ext_stride_num_range(false).with_log_max_stride_sz_rq(log(256));
    }));
    let wide = Scene::new(Profile::cx8());
    let create = |scene: &Scene, count, size| {
        scene.run(&edited(scene.rmp(WqType::LINKED_LIST_STRIDING), |rmp| {
            let wq = rmp.ctx_mut().wq_mut();
            *wq = wq
                .with_log_wqe_num_of_strides(u4::new(count))
                .with_log_wqe_stride_size(u3::new(size));
        }))
    };
    // The count's code is 0xa for 8, 0xf for 256, 0 for 512 and 7 for 65,536.
    create(&wide, 0xa, 7).unwrap();
    bad(create(&wide, 0x9, 0), "fewer than 8");
    create(&narrow, 7, 2).unwrap();
    bad(create(&narrow, 0xf, 0), "ext_stride_num_range");
    bad(create(&narrow, 0, 3), "log_max_stride_sz_rq");
}

#[test]
fn only_the_limit_of_an_rmp_can_be_modified() {
    let scene = Scene::new(Profile::cx8());
    let arm = ModifyRmpIn::new()
        .with_rmpn(scene.create_rmp(WqType::LINKED_LIST))
        .with_rmp_state(RmpState::RDY)
        .with_bitmask(RmpBitmask::new().with_lwm(true));
    let limit =
        |lwm| arm.with_ctx(Rmpc::new().with_state(RmpState::RDY).with_wq(Wq::new().with_lwm(lwm)));
    scene.run(&limit(ENTRIES as u16 - 1)).unwrap();
    bad(scene.run(&limit(ENTRIES as u16)), "lwm");
    bad(scene.run(&limit(1).with_bitmask(RmpBitmask::from_array([0xff; 8]))), "only `lwm`");
    refused(
        scene.run(&limit(1).with_rmp_state(RmpState::ERR)),
        CommandStatus::BAD_RESOURCE_STATE,
        "rmp_state",
    );
}

#[test]
fn a_dct_is_checked_like_a_responder() {
    let scene = Scene::new(Profile::cx6());
    let good = scene.dct(scene.create_rmp(WqType::LINKED_LIST));
    let create =
        |edit: fn(&mut Dctc)| scene.run(&edited(good, |dct| edit(dct.dct_context_entry_mut())));
    create(|dctc| dctc.set_dp_ordering(DpOrdering::OOO_RW)).unwrap();
    bad(create(|dctc| dctc.set_dp_ordering(DpOrdering::OOO_ALL)), "dp_ordering_ooo_all");
    bad(create(|dctc| dctc.set_port(0)), "port");
    bad(create(|dctc| dctc.set_mtu(Mtu::RAW_ETHERNET)), "mtu");
    bad(create(|dctc| dctc.set_rae(true)), "atomic_mode");
    bad(create(|dctc| dctc.set_cs_res(ResponderScatter::UP_TO_32B)), "128 bytes");
    bad(create(|dctc| dctc.set_cs_res(ResponderScatter::UP_TO_64B)), "128 bytes");
    bad(
        create(|dctc| dctc.set_receive_send_cqe_granularity(CqeGranularity::PER_MESSAGE)),
        "message_based",
    );
    refused(create(|dctc| dctc.set_srqn_xrqn(u24::new(0))), MISSING, "no RMP");

    let without = Scene::new(card(|caps| caps.set_dct(false)));
    bad(without.run(&without.dct(without.create_rmp(WqType::LINKED_LIST))), "`dct`");
    bad(without.run(&without.qp(ServiceType::DCI)), "`dct`");
}

#[test]
fn a_dct_is_drained_before_it_is_destroyed() {
    let scene = Scene::new(Profile::cx6());
    let dctn = scene.run(&scene.dct(scene.create_rmp(WqType::LINKED_LIST))).unwrap().dctn();
    let (drain, destroy) = (DrainDctIn::new().with_dctn(dctn), DestroyDctIn::new().with_dctn(dctn));
    refused(scene.run(&destroy), CommandStatus::BAD_RESOURCE_STATE, "not been drained");
    scene.run(&drain).unwrap();
    let [event] = scene.events(scene.eq_ring)[..] else { panic!("one event") };
    assert_eq!(
        (event.event_type(), event.event_data().dct().dctn()),
        (EventType::DCT_DRAINED, dctn)
    );
    refused(scene.run(&drain), CommandStatus::BAD_RESOURCE_STATE, "already");
    scene.run(&destroy).unwrap();
}
