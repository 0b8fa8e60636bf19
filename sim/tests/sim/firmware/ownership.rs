//! Numbers, user contexts and objects in use.

use mlx5_prm::zerocopy::IntoBytes;
use mlx5_prm::*;
use mlx5_sim::{LinkLayer, Profile, Refusal};

use super::{bad, card, edited, refused};
use crate::host::PAGE;
use crate::scene::{Scene, log};

const MISSING: CommandStatus = CommandStatus::BAD_RESOURCE;

/// Sends a command that takes nothing but an object's number.
fn on(
    scene: &Scene,
    uid: u16,
    opcode: CommandOpcode,
    number: impl Into<u32>,
) -> Result<(), Refusal> {
    let command =
        CommandIn::new().with_opcode(opcode).with_uid(uid).with_object_id(u24::new(number.into()));
    scene.execute(command.as_bytes(), 16).map(drop)
}

fn context(scene: &Scene) -> u16 {
    scene.run(&CreateUctxIn::new()).unwrap().uid()
}

#[test]
fn an_object_goes_only_after_all_that_refer_to_it() {
    use CommandOpcode as Op;
    let scene = Scene::new(Profile::cx8());
    let rmp = scene.create_rmp(WqType::LINKED_LIST);
    let shared = |qpc: &mut Qpc| *qpc = qpc.with_rq_type(RqType::SRQ).with_srqn_rmpn_xrqn(rmp);
    let qp =
        scene.run(&edited(scene.qp(ServiceType::RC), |qp| shared(qp.qpc_mut()))).unwrap().qpn();
    let key = scene.run(&scene.key()).unwrap().mkey_index();

    let rounds: [&[(Op, u32)]; 4] = [
        &[(Op::DESTROY_QP, qp.into()), (Op::DESTROY_MKEY, key.into())],
        &[(Op::DESTROY_RMP, rmp.into()), (Op::DESTROY_CQ, scene.cq.into())],
        &[
            (Op::DEALLOC_PD, scene.pd.into()),
            (Op::DESTROY_UMEM, scene.umem),
            (Op::DESTROY_EQ, scene.eq.into()),
        ],
        &[(Op::DEALLOC_UAR, scene.uar.into())],
    ];
    for (done, round) in rounds.iter().enumerate() {
        for &(opcode, number) in rounds[done + 1..].iter().copied().flatten() {
            refused(
                on(&scene, 0, opcode, number),
                CommandStatus::BAD_RESOURCE_STATE,
                "still refer",
            );
        }
        for &(opcode, number) in *round {
            on(&scene, 0, opcode, number).unwrap();
            refused(on(&scene, 0, opcode, number), MISSING, "has this number");
        }
    }
    assert_eq!(scene.function.objects(), []);
}

#[test]
fn a_refused_command_holds_on_to_nothing() {
    let scene = Scene::new(Profile::cx8());
    let before = scene.function.objects();
    bad(
        scene.run(&edited(scene.qp(ServiceType::RC), |qp| qp.qpc_mut().set_dbr_addr(1))),
        "dbr_addr",
    );
    assert_eq!(scene.function.objects(), before);
    on(&scene, 0, CommandOpcode::DESTROY_CQ, scene.cq).unwrap();
    on(&scene, 0, CommandOpcode::DEALLOC_PD, scene.pd).unwrap();
}

#[test]
fn the_number_freed_last_is_given_out_next() {
    let scene = Scene::new(Profile::cx8());
    let [first, _, third] = [(); 3].map(|()| scene.create_qp(ServiceType::RC));
    for qpn in [first, third] {
        on(&scene, 0, CommandOpcode::DESTROY_QP, qpn).unwrap();
    }
    let dct = scene.run(&scene.dct(scene.create_rmp(WqType::LINKED_LIST))).unwrap().dctn();
    assert_eq!((dct, scene.create_qp(ServiceType::UD)), (third, first));
    refused(on(&scene, 0, CommandOpcode::DESTROY_QP, dct), MISSING, "no QP");
}

#[test]
fn numbers_run_out_at_the_capability() {
    let scene = Scene::new(card(|caps| caps.set_log_max_qp(log(4))));
    let qps = [(); 4].map(|()| scene.create_qp(ServiceType::RC));
    // As a ConnectX-4 answered.
    let refusal = scene.run(&scene.qp(ServiceType::RC)).unwrap_err();
    assert_eq!((refusal.status().raw(), refusal.syndrome()), (0x5, 0x65_b500));
    on(&scene, 0, CommandOpcode::DESTROY_QP, qps[1]).unwrap();
    assert_eq!(scene.create_qp(ServiceType::RC), qps[1]);
}

#[test]
fn a_context_reaches_its_own_objects_and_shared_ones() {
    let mut scene = Scene::new(Profile::cx8());
    let (ours, theirs) = (context(&scene), context(&scene));
    refused(scene.run(&scene.cq().with_uid(ours)), MISSING, "UAR belongs to another");
    scene.uar = scene.run(&AllocUarIn::new().with_uid(ours)).unwrap().uar();
    scene.umem = scene.create_umem(theirs, true);
    refused(scene.run(&scene.cq().with_uid(ours)), MISSING, "umem belongs to another");
    scene.umem = scene.create_umem(ours, true);
    scene.cq = scene.run(&scene.cq().with_uid(ours)).unwrap().cqn();
    refused(scene.run(&scene.qp(ServiceType::RC).with_uid(ours)), MISSING, "PD belongs to another");
    scene.pd = scene.run(&AllocPdIn::new().with_uid(ours)).unwrap().pd();
    let qp = scene.run(&scene.qp(ServiceType::RC).with_uid(ours)).unwrap().qpn();

    for opcode in [CommandOpcode::QUERY_QP, CommandOpcode::QP_2ERR, CommandOpcode::DESTROY_QP] {
        refused(on(&scene, theirs, opcode, qp), MISSING, "QP belongs to another");
    }
    refused(scene.run(&scene.to_init(qp).with_uid(theirs)), MISSING, "QP belongs to another");
    refused(
        on(&scene, ours, CommandOpcode::DESTROY_EQ, scene.eq),
        MISSING,
        "EQ belongs to another",
    );
    // Linux queries its users' QPs as uid 0.
    on(&scene, 0, CommandOpcode::QUERY_QP, qp).unwrap();
    on(&scene, ours, CommandOpcode::DESTROY_QP, qp).unwrap();
}

#[test]
fn a_context_outlives_its_objects_and_is_useless_afterwards() {
    let scene = Scene::new(Profile::cx8());
    let uid = context(&scene);
    let pd = scene.run(&AllocPdIn::new().with_uid(uid)).unwrap().pd();
    let destroy = DestroyUctxIn::new().with_uid(uid);
    refused(scene.run(&destroy), CommandStatus::BAD_RESOURCE_STATE, "user context");
    on(&scene, uid, CommandOpcode::DEALLOC_PD, pd).unwrap();
    scene.run(&destroy).unwrap();
    refused(scene.run(&AllocPdIn::new().with_uid(uid)), MISSING, "no user context");
}

#[test]
fn a_context_lacks_the_powers_of_the_driver() {
    let mut scene = Scene::new(Profile::cx8());
    let uid = context(&scene);
    scene.pd = scene.run(&AllocPdIn::new().with_uid(uid)).unwrap().pd();
    refused(
        on(&scene, uid, CommandOpcode::TEARDOWN_HCA, 0_u32),
        CommandStatus::BAD_OP,
        "user context",
    );
    bad(scene.run(&scene.qp(ServiceType::REG_UMR).with_uid(uid)), "driver alone");
    bad(scene.run(&scene.eq(1 << EventType::CMD.raw()).with_uid(uid)), "only completion events");
    let mkc = Mkc::new().with_access_mode(AccessMode::PA).with_length64(true).with_pd(scene.pd);
    let physical = CreateMkeyIn::new().with_memory_key_mkey_entry(mkc);
    bad(scene.run(&physical.with_uid(uid)), "driver alone");
    scene.run(&physical).unwrap();
}

#[test]
fn uars_run_out_where_device_memory_starts() {
    let scene = Scene::new(Profile::cx8());
    let last = std::iter::from_fn(|| scene.run(&AllocUarIn::new()).ok()).last().unwrap();
    assert_eq!((u64::from(last.uar()) + 1) * PAGE, 30 << 20);
    let refusal = scene.function.last_refusal().unwrap();
    assert_eq!((refusal.status().raw(), refusal.syndrome()), (0x8, 0x5a_7939));
}

#[test]
fn a_forced_teardown_forgets_every_kind_of_object() {
    let scene = Scene::new(Profile::cx8().with_link_layer(LinkLayer::Ethernet));
    let table = scene.run(&CreateFlowTableIn::new()).unwrap().table_id();
    scene.run(&TeardownHcaIn::new().with_profile(TeardownProfile::FORCE_CLOSE)).unwrap();
    scene.run(&InitHcaIn::new()).unwrap();
    assert_eq!(scene.function.objects(), []);
    assert!(scene.run(&CreateFlowGroupIn::new().with_table_id(table)).is_err());
    assert_eq!(scene.function.take_violations(), []);
}
