//! Creating QPs, and their state machine.

use mlx5_prm::zerocopy::IntoBytes;
use mlx5_prm::*;
use mlx5_sim::{Profile, Refusal};

use super::{bad, card, edited, refused};
use crate::host::list;
use crate::scene::{Scene, log};

const MISSING: CommandStatus = CommandStatus::BAD_RESOURCE;

fn on_rmp(scene: &Scene, service: ServiceType, rmp: u24) -> CreateQpIn {
    let qp = scene.qp(service);
    qp.with_qpc(qp.qpc().with_rq_type(RqType::SRQ).with_srqn_rmpn_xrqn(rmp))
}

/// Takes a new QP to RTR with a changed context.
fn to_rtr(scene: &Scene, create: CreateQpIn, edit: impl FnOnce(&mut Qpc)) -> Result<Qpc, Refusal> {
    let qpn = scene.run(&create).unwrap().qpn();
    scene.run(&scene.to_init(qpn)).unwrap();
    let before = scene.query_qp(qpn);
    let outcome =
        scene.run(&edited(scene.to_rtr(qpn, scene, qpn), |command| edit(command.qpc_mut())));
    outcome.inspect_err(|_| assert_eq!(scene.query_qp(qpn), before)).map(|_| scene.query_qp(qpn))
}

#[test]
fn a_qp_stays_within_the_capabilities() {
    let scene = Scene::new(card(|caps| caps.set_log_max_qp_sz(log(64))));
    let create =
        |edit: fn(&mut Qpc)| scene.run(&edited(scene.qp(ServiceType::RC), |qp| edit(qp.qpc_mut())));
    create(|qpc| qpc.set_log_rq_stride(log(32))).unwrap();
    bad(create(|qpc| qpc.set_log_rq_stride(log(64))), "max_wqe_sz_rq");
    bad(create(|qpc| qpc.set_log_sq_size(log(128))), "log_sq_size");
    bad(create(|qpc| qpc.set_log_rq_size(log(128))), "log_rq_size");
    bad(create(|qpc| qpc.set_st(ServiceType::from_raw(4))), "service type");
    bad(create(|qpc| qpc.set_st(ServiceType::DCI)), "no receive queue");
    bad(create(|qpc| qpc.set_rq_type(RqType::CRQ)), "rq_type");
    bad(create(|qpc| qpc.set_wq_signature(true)), "wq_signature");
    create(|qpc| qpc.set_cs_res(ResponderScatter::UP_TO_32B)).unwrap();
    bad(create(|qpc| qpc.set_cs_res(ResponderScatter::UP_TO_64B)), "cs_res");
    bad(create(|qpc| qpc.set_cs_req(RequesterScatter::UP_TO_64B)), "cs_req");
    refused(create(|qpc| qpc.set_cqn_snd(qpc.pd())), MISSING, "no CQ");
    refused(create(|qpc| qpc.set_cqn_rcv(u24::new(0))), MISSING, "no CQ");
    refused(create(|qpc| qpc.set_rq_type(RqType::SRQ)), MISSING, "no RMP");
    refused(create(|qpc| qpc.set_dbr_umem_id(0)), MISSING, "no umem");
}

#[test]
fn every_transition_starts_from_one_state() {
    use CommandOpcode as Op;
    let scene = Scene::new(Profile::cx8());
    for service in [ServiceType::RC, ServiceType::UD, ServiceType::DCI] {
        let qpn = scene.create_qp(service);
        let bare = |opcode| Rts2rtsQpIn::new().with_qpn(qpn).with_opcode(opcode).to_array();
        let transitions = [
            (QpState::RST, scene.to_init(qpn).to_array()),
            (QpState::INIT, bare(Op::INIT2INIT_QP)),
            (QpState::INIT, scene.to_rtr(qpn, &scene, qpn).to_array()),
            (QpState::RTR, scene.to_rts(qpn).to_array()),
            (QpState::RTS, bare(Op::RTS2RTS_QP)),
            (QpState::SQER, bare(Op::SQERR2RTS_QP)),
            (QpState::SQD, bare(Op::SQD_RTS_QP)),
        ];
        let (error, reset) = (bare(Op::QP_2ERR), bare(Op::QP_2RST));
        let steps = transitions[..5].iter().map(|(_, command)| command).chain([&error, &reset]);
        let mut visited = Vec::new();
        for step in steps.cycle().take(8) {
            scene.execute(step, 16).unwrap();
            let state = scene.query_qp(qpn).state();
            for (_, command) in transitions.iter().filter(|(from, _)| *from != state) {
                refused(scene.execute(command, 16), CommandStatus::BAD_QP_STATE, "state");
            }
            visited.push(state.to_string());
        }
        assert_eq!(visited.join(" "), "INIT INIT RTR RTS RTS ERR RST INIT");
    }
}

#[test]
fn a_transition_takes_its_own_fields_and_no_others() {
    let scene = Scene::new(Profile::cx8());
    let qpc = to_rtr(&scene, scene.qp(ServiceType::RC), |qpc| {
        *qpc =
            qpc.with_next_rcv_psn(u24::new(77)).with_retry_count(u3::new(5)).with_pd(u24::new(0));
        qpc.primary_address_path_mut().set_pkey_index(9);
    });
    let qpc = qpc.unwrap();
    assert_eq!((qpc.next_rcv_psn().value(), qpc.mtu()), (77, Mtu::BYTES_1024));
    assert_eq!(
        (qpc.retry_count().value(), qpc.pd(), qpc.primary_address_path().pkey_index()),
        (0, scene.pd, 0)
    );
    assert!(qpc.rwe() && qpc.rre() && qpc.rae());
}

#[test]
fn an_optional_field_counts_only_with_its_bit() {
    let scene = Scene::new(Profile::cx8());
    let [rc, ud] = [ServiceType::RC, ServiceType::UD].map(|service| {
        edited(scene.create_qp(service), |&mut qpn| scene.connect(qpn, &scene, qpn))
    });
    let none = QpOptParams::new();
    let modify = |qpn, optional| {
        let given = Qpc::new().with_q_key(7).with_min_rnr_nak(u5::new(9));
        scene.run(&Rts2rtsQpIn::new().with_qpn(qpn).with_qpc(given).with_optional(optional))
    };
    modify(rc, none.with_rwe(true)).unwrap();
    let qpc = scene.query_qp(rc);
    assert_eq!((qpc.rwe(), qpc.rre(), qpc.min_rnr_nak().value()), (false, true, 1));
    modify(ud, none.with_q_key(true)).unwrap();
    assert_eq!(scene.query_qp(ud).q_key(), 7);

    bad(modify(rc, none.with_q_key(true)), "opt_param_mask");
    bad(modify(rc, none.with_pkey_index(true)), "opt_param_mask");
    bad(modify(rc, none.with_alt_addr_path(true)), "opt_param_mask");
    bad(modify(ud, none.with_rwe(true)), "opt_param_mask");
}

#[test]
fn each_transition_checks_its_ranges() {
    let scene = Scene::new(Profile::cx8());
    let qpn = scene.create_qp(ServiceType::RC);
    let init = |edit: fn(&mut Qpc)| {
        scene.run(&edited(scene.to_init(qpn), |command| edit(command.qpc_mut())))
    };
    bad(init(|qpc| qpc.primary_address_path_mut().set_vhca_port_num(2)), "port");
    bad(init(|qpc| qpc.primary_address_path_mut().set_pkey_index(128)), "pkey_index");
    bad(init(|qpc| qpc.set_pm_state(PmState::REARM)), "pm_state");
    bad(init(|qpc| qpc.set_atomic_mode(AtomicMode::NONE)), "atomic_mode");
    bad(init(|qpc| qpc.set_atomic_mode(AtomicMode::UP_TO_16B)), "atomic_size_qp");
    refused(init(|qpc| qpc.set_counter_set_id(3)), MISSING, "Q counter");

    let rtr = |edit: fn(&mut Qpc)| to_rtr(&scene, scene.qp(ServiceType::RC), edit);
    bad(rtr(|qpc| qpc.set_mtu(Mtu::from_raw(u3::new(0)))), "mtu");
    bad(rtr(|qpc| qpc.set_log_msg_max(log(1 << 31))), "log_max_msg");
    bad(rtr(|qpc| qpc.set_log_rra_max(log(32))), "log_max_ra_res_qp");
    bad(rtr(|qpc| qpc.primary_address_path_mut().set_vhca_port_num(0)), "port");

    init(|_| ()).unwrap();
    scene.run(&scene.to_rtr(qpn, &scene, qpn)).unwrap();
    bad(
        scene.run(&edited(scene.to_rts(qpn), |rts| rts.qpc_mut().set_log_sra_max(log(32)))),
        "log_max_ra_req",
    );
}

#[test]
fn the_ordering_level_follows_the_profile() {
    use DpOrdering as Level;
    for (profile, all, force) in [
        (Profile::cx6(), false, false),
        (Profile::cx7(), false, true),
        (Profile::cx8(), true, true),
    ] {
        let scene = Scene::new(profile);
        for service in [ServiceType::RC, ServiceType::DCI] {
            let taken = |level, force| {
                let qpc = to_rtr(&scene, scene.qp(service), |qpc| {
                    *qpc = qpc.with_dp_ordering(level).with_dp_ordering_force(force);
                });
                qpc.inspect(|qpc| {
                    assert_eq!((qpc.dp_ordering(), qpc.dp_ordering_force()), (level, force))
                })
                .is_ok()
            };
            assert!(taken(Level::OOO_RW, false) && !taken(Level::from_raw(u2::new(3)), false));
            assert_eq!((taken(Level::OOO_ALL, false), taken(Level::IBTA, true)), (all, force));
        }
    }
    let scene = Scene::new(Profile::cx8());
    let cyclic = on_rmp(&scene, ServiceType::RC, scene.create_rmp(WqType::CYCLIC));
    bad(to_rtr(&scene, cyclic, |qpc| qpc.set_dp_ordering(Level::OOO_ALL)), "cyclic");
}

#[test]
fn a_cqe_per_message_stays_under_both_ceilings() {
    let extension = |strides| {
        QpcExt::new()
            .with_receive_send_cqe_granularity(CqeGranularity::PER_MESSAGE)
            .with_max_receive_send_message_size(Strides::new(strides))
    };
    let create = |scene: &Scene, service, rmp, strides| {
        scene.run_with(
            &on_rmp(scene, service, rmp).with_qpc_ext(true),
            extension(strides).as_bytes(),
        )
    };
    let striding = |scene: &Scene, count, size| {
        let mut rmp = scene.rmp(WqType::LINKED_LIST_STRIDING);
        let wq = rmp.ctx_mut().wq_mut();
        *wq =
            wq.with_log_wqe_num_of_strides(u4::new(count)).with_log_wqe_stride_size(u3::new(size));
        scene.run(&rmp).unwrap().rmpn()
    };
    let (scene, rc) = (&Scene::new(Profile::cx8()), ServiceType::RC);
    let (many_small, many_large, eight) =
        (striding(scene, 1, 0), striding(scene, 1, 2), striding(scene, 0xa, 0));

    let qpn = create(scene, rc, many_small, 512).unwrap().qpn();
    let queried = scene.run(&QueryQpExtIn::new().with_qpc_ext(true).with_qpn(qpn)).unwrap();
    assert_eq!(*queried.qpc_data_extension(), extension(512));
    bad(create(scene, rc, many_small, 513), "message_size_stride");
    create(scene, rc, many_large, 256).unwrap();
    bad(create(scene, rc, many_large, 257), "message_size_byte");
    bad(create(scene, rc, eight, 9), "a WQE's strides");
    bad(create(scene, rc, eight, 0), "is 0");
    bad(create(scene, rc, scene.create_rmp(WqType::LINKED_LIST), 1), "striding");
    bad(create(scene, ServiceType::UD, eight, 1), "only RC");
    refused(
        scene.run(&on_rmp(scene, rc, eight).with_qpc_ext(true)),
        CommandStatus::BAD_INPUT_LENGTH,
        "qpc_ext",
    );

    for (profile, lacks) in
        [(Profile::cx7(), "message_based_qp_and_striding_wq"), (Profile::cx5(), "qpc_extension")]
    {
        let scene = &Scene::new(profile);
        bad(create(scene, rc, striding(scene, 0, 0), 1), lacks);
    }
}

/// The values are those of a command that Linux sent for a verbs QP and a ConnectX-4 took.
#[test]
fn a_qp_that_a_card_took_is_taken() {
    let mut scene = Scene::new(Profile::cx5());
    let uid = scene.run(&CreateUctxIn::new()).unwrap().uid();
    scene.uar = scene.run(&AllocUarIn::new().with_uid(uid)).unwrap().uar();
    scene.umem = scene.create_umem(uid, true);
    let cq = scene.run(&scene.cq().with_uid(uid)).unwrap().cqn();
    let qpc = Qpc::new()
        .with_pm_state(PmState::MIGRATED)
        .with_pd(scene.run(&AllocPdIn::new().with_uid(uid)).unwrap().pd())
        .with_log_rq_size(log(128))
        .with_log_sq_size(log(512))
        .with_uar_page(scene.uar)
        .with_user_index(u24::new(0x3_ff5d))
        .with_log_page_size(log(16))
        .with_page_offset(u6::new(12))
        .with_cqn_snd(cq)
        .with_cqn_rcv(cq)
        .with_dbr_addr(0x5_5b6f_e7c0)
        .with_cs_res(ResponderScatter::UP_TO_32B)
        // The kernel's own, which the QP does not use and its context could not reach.
        .with_xrcd(u24::new(0x11))
        .with_srqn_rmpn_xrqn(u24::new(0x101));
    // The second page is more than the queues need.
    let pages = list(&[0x6_180c_0000, 0x5_4420_0000]);
    let qpn = scene.run_with(&CreateQpIn::new().with_uid(uid).with_qpc(qpc), &pages).unwrap().qpn();
    assert_eq!(scene.query_qp(qpn).user_index(), qpc.user_index());
}
