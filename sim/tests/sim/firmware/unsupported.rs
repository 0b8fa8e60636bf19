//! A field that asks for what the model does not do is refused by its name.

use mlx5_prm::*;
use mlx5_sim::{LinkLayer, Profile};

use super::{bad, edited};
use crate::scene::Scene;

/// Sets each field of a part of the command in turn, and then sends the command as it is.
#[track_caller]
fn refuses<C: Command + Copy, L: Layout>(
    scene: &Scene,
    command: C,
    part: fn(&mut C) -> &mut L,
    fields: &str,
) {
    for name in fields.split_whitespace() {
        let field = L::INFO.field(name).unwrap();
        let set = edited(command, |it| field.write(part(it).as_mut_bytes(), 1).unwrap());
        bad(scene.run(&set).map(drop), &format!("`{name}` is not supported"));
    }
    scene.run(&command).map(drop).unwrap();
}

#[test]
fn the_contexts_of_queues_and_keys() {
    let scene = Scene::new(Profile::cx8());
    let qp = "end_padding_mode atomic_like_write_en drain_sigerr ulp_stateless_offload_mode \
              isolate_vl_tc retry_mode packet_pacing_rate_limit_index";
    refuses(&scene, scene.qp(ServiceType::RC), CreateQpIn::qpc_mut, qp);
    refuses(&scene, scene.qp(ServiceType::RC), |it| it, "opt_param_mask ece");
    let key = "alter_pd_to_vhca_id crossed_side_mkey crossing_target_vhca_id bsf_octword_size \
               sync_umr pcie_tph_en";
    refuses(&scene, scene.key(), CreateMkeyIn::memory_key_mkey_entry_mut, key);
    let cq = "initiator_src_dct mini_cqe_res_format_ext";
    refuses(&scene, scene.cq(), CreateCqIn::cq_context_mut, cq);
    let wq = "end_padding_mode cd_slave hds_skip_first_sge log2_hds_buf_size shampo_enable";
    refuses(&scene, scene.rmp(WqType::LINKED_LIST), |it| it.ctx_mut().wq_mut(), wq);
    let target = scene.dct(scene.create_rmp(WqType::LINKED_LIST));
    let dct = "atomic_like_write_en free_ar dei_cfi ece";
    refuses(&scene, target, CreateDctIn::dct_context_entry_mut, dct);
}

#[test]
fn transitions_and_addresses() {
    let scene = Scene::new(Profile::cx8().with_link_layer(LinkLayer::Ethernet));
    let qpn = scene.create_qp(ServiceType::RC);
    refuses(&scene, scene.to_init(qpn), |it| it, "ece");
    let path = "free_ar plane_index f_dscp f_ecn f_eth_prio dei_cfi";
    let rtr = scene.to_rtr(qpn, &scene, qpn);
    refuses(&scene, rtr, |it| it.qpc_mut().primary_address_path_mut(), path);
    let sending = "packet_pacing_rate_limit_index retry_mode";
    refuses(&scene, scene.to_rts(qpn), Rtr2rtsQpIn::qpc_mut, sending);
    refuses(&scene, Rts2rtsQpIn::new().with_qpn(qpn), |it| it, "ece");

    refuses(&scene, scene.roce_address(), SetRoceAddressIn::roce_address_mut, "vlan_valid");
    let vport = "disable_uc_local_lb disable_mc_local_lb min_inline change_event";
    refuses(&scene, ModifyNicVportContextIn::new(), |it| it.field_select_mut(), vport);
}
