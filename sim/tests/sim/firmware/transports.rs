//! UC, XRC, multicast and DC streams.

use std::net::Ipv6Addr;

use mlx5_prm::*;
use mlx5_sim::Profile;

use super::{bad, card, edited, refused};
use crate::host::list;
use crate::scene::{RMP_RECORD, RMP_RING, Scene, log};

const MISSING: CommandStatus = CommandStatus::BAD_RESOURCE;
const IN_USE: CommandStatus = CommandStatus::BAD_RESOURCE_STATE;

/// An XRC SRQ in a new domain, whose memory is in the umem.
fn xrc_srq(scene: &Scene) -> CreateXrcSrqIn {
    let context = XrcSrqc::new()
        .with_xrcd(scene.run(&AllocXrcdIn::new()).unwrap().xrcd())
        .with_pd(scene.pd)
        .with_cqn(scene.cq)
        .with_log_xrc_srq_size(log(64))
        .with_log_rq_stride(log(2))
        .with_dbr_umem_valid(true)
        .with_dbr_umem_id(scene.umem)
        .with_db_record_addr(Multiple::new(Bytes::new(RMP_RECORD)).unwrap());
    (CreateXrcSrqIn::new().with_xrc_srq_context_entry(context))
        .with_xrc_srq_umem_valid(true)
        .with_xrc_srq_umem_id(scene.umem)
        .with_xrc_srq_umem_offset(RMP_RING)
}

#[test]
fn an_xrc_srq_needs_its_parents_and_its_memory() {
    let scene = Scene::new(Profile::cx8());
    let good = xrc_srq(&scene);
    let create = |edit: fn(&mut XrcSrqc)| {
        scene.run(&edited(good, |command| edit(command.xrc_srq_context_entry_mut())))
    };
    refused(create(|context| context.set_xrcd(u24::new(99))), MISSING, "XRC domain");
    refused(create(|context| context.set_cqn(u24::new(99))), MISSING, "CQ");
    refused(create(|context| context.set_dbr_umem_id(99)), MISSING, "umem");
    bad(create(|context| context.set_log_rq_stride(log(1))), "below 32 bytes");
    bad(create(|context| context.set_cont_srq(true)), "cont_srq");
    bad(scene.run(&good.with_xrc_srq_umem_offset(1 << 20)), "beyond its umem");
    let mut paged = good.with_xrc_srq_umem_valid(false);
    scene.run_with(&paged, &list(&[scene.memory])).unwrap();
    paged.xrc_srq_context_entry_mut().set_log_page_size(Log2::new(u6::new(63)));
    bad(scene.run_with(&paged, &list(&[scene.memory])), "log_page_size");

    let number = create(|_| ()).unwrap().xrc_srqn();
    let arm = ArmXrcSrqIn::new().with_op_mod(ArmXrcSrqOp::XRC_SRQ.raw()).with_xrc_srqn(number);
    bad(scene.run(&arm.with_op_mod(0)), "op_mod");
    bad(scene.run(&arm.with_lwm(64)), "lwm");
    scene.run(&arm.with_lwm(63)).unwrap();
    let answer = scene.run(&QueryXrcSrqIn::new().with_xrc_srqn(number)).unwrap();
    assert_eq!(*answer.xrc_srq_context_entry(), good.xrc_srq_context_entry().with_lwm(63));
    refused(scene.run(&QueryRmpIn::new().with_rmpn(number)), MISSING, "RMP");
    let domain = DeallocXrcdIn::new().with_xrcd(good.xrc_srq_context_entry().xrcd());
    refused(scene.run(&domain), IN_USE, "XRC domain");
}

#[test]
fn an_xrc_qp_has_a_domain_in_place_of_a_receive_queue() {
    let scene = Scene::new(Profile::cx8());
    let (srq, qp) = (xrc_srq(&scene), scene.qp(ServiceType::XRC));
    let (domain, number) =
        (srq.xrc_srq_context_entry().xrcd(), scene.run(&srq).unwrap().xrc_srqn());
    let good = qp.qpc().with_xrcd(domain).with_rq_type(RqType::SRQ).with_srqn_rmpn_xrqn(number);
    let create = |qpc| scene.run(&qp.with_qpc(qpc));
    refused(create(good.with_xrcd(u24::new(99))), MISSING, "XRC domain");
    bad(create(good.with_rq_type(RqType::REGULAR)), "no receive queue");
    refused(create(good.with_srqn_rmpn_xrqn(scene.create_rmp(WqType::CYCLIC))), MISSING, "XRC SRQ");
    refused(create(good.with_st(ServiceType::RC)), MISSING, "RMP");
    create(good).unwrap();
    // As Linux makes a receiver: with no pages, doorbell page or doorbell record.
    let receiver = good.with_no_sq(true).with_uar_page(u24::new(0)).with_dbr_umem_valid(false);
    scene.run(&CreateQpIn::new().with_qpc(receiver.with_dbr_addr(0))).unwrap();
}

#[test]
fn a_uc_qp_takes_none_of_the_fields_of_reads_or_retries() {
    let scene = Scene::new(Profile::cx8());
    let qpn = scene.create_qp(ServiceType::UC);
    scene.run(&scene.to_init(qpn)).unwrap();
    let (rtr, none) = (scene.to_rtr(qpn, &scene, qpn), QpOptParams::new());
    for optional in [none.with_rre(true), none.with_rae(true), none.with_q_key(true)] {
        bad(scene.run(&rtr.with_optional(optional)), "opt_param_mask");
    }
    scene.run(&rtr.with_optional(none.with_pkey_index(true))).unwrap();
    let qpc = scene.query_qp(qpn);
    assert_eq!((qpc.remote_qpn(), qpc.rwe(), qpc.rre(), qpc.rae()), (qpn, true, false, false));

    let scene = Scene::new(card(|caps| caps.set_uc(false)));
    bad(scene.run(&scene.qp(ServiceType::UC)), "`uc`");
}

#[test]
fn only_so_many_ud_qps_join_only_so_many_groups() {
    let scene = Scene::new(card(|caps| {
        *caps = caps.with_max_qp_mcg(u25::new(1)).with_log_max_mcg(log(2));
    }));
    let gid = |first, last| Ipv6Addr::new(first, 0, 0, 0, 0, 0, 0, last).octets();
    let attach = |qpn, gid| scene.run(&AttachToMcgIn::new().with_qpn(qpn).with_multicast_gid(gid));
    let [a, b, rc] =
        [ServiceType::UD, ServiceType::UD, ServiceType::RC].map(|st| scene.create_qp(st));
    bad(attach(rc, gid(0xff12, 1)), "only a UD QP");
    bad(attach(a, gid(0xfe80, 1)), "no multicast address");
    for (qpn, group) in [(a, 1), (a, 1), (b, 2)] {
        attach(qpn, gid(0xff12, group)).unwrap();
    }
    refused(attach(b, gid(0xff12, 1)), CommandStatus::EXCEED_LIMIT, "max_qp_mcg");
    refused(attach(b, gid(0xff12, 3)), CommandStatus::EXCEED_LIMIT, "log_max_mcg");

    let detach = DetachFromMcgIn::new().with_qpn(a).with_multicast_gid(gid(0xff12, 1));
    refused(scene.run(&DestroyQpIn::new().with_qpn(a)), IN_USE, "QP");
    scene.run(&detach).unwrap();
    bad(scene.run(&detach), "not attached");
    scene.run(&DestroyQpIn::new().with_qpn(a)).unwrap();
    attach(b, gid(0xff12, 3)).unwrap();
}

#[test]
fn only_an_initiator_has_streams_and_only_a_failed_one_is_reset() {
    let scene = Scene::new(Profile::cx8());
    let create = |service, running, failed| {
        let qp = scene.qp(service);
        let qpc = qp.qpc().with_log_num_dci_stream_channels(log(running));
        scene.run(&qp.with_qpc(qpc.with_log_num_dci_errored_streams(log(failed))))
    };
    bad(create(ServiceType::RC, 2, 1), "only a DC initiator");
    bad(create(ServiceType::DCI, 32, 1), "log_max_dci_stream_channels");
    bad(create(ServiceType::DCI, 2, 32), "log_max_dci_errored_streams");
    let qpn = create(ServiceType::DCI, 16, 16).unwrap().qpn();
    scene.connect(qpn, &scene, qpn);
    let reset = Rts2rtsQpExtIn::new().with_qpn(qpn).with_qpc_ext(true).with_reset_dci_stream(true);
    bad(scene.run(&reset), "no failed stream");
    bad(scene.run(&reset.with_qpc_ext(false)), "qpc_ext");
    bad(scene.run(&reset.with_opt_param_mask_95_32(2)), "opt_param_mask_95_32");
}
