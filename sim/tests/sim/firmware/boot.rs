//! Starting and stopping, firmware pages and capabilities.

use mlx5_prm::zerocopy::IntoBytes;
use mlx5_prm::*;
use mlx5_sim::{Fabric, Profile};

use super::{bad, edited, refused};
use crate::host::{Host, PAGE};
use crate::scene::{Scene, log};

fn enabled() -> Host {
    edited(Host::attach(&Fabric::stepped(0), Profile::cx8()), Host::enable)
}

fn current(host: &Host, page: CapType) -> HcaCapUnion {
    *host.run(&QueryHcaCapIn::new().with_cap_type(page).with_current(true)).unwrap().capability()
}

fn take_pages(host: &Host, most: u32) -> Vec<u64> {
    let take = ManagePagesIn::new().with_op_mod(ManagePagesOp::TAKE).with_input_num_entries(most);
    let output = host.execute(take.as_bytes(), ManagePagesOut::BYTES + 8 * most as usize).unwrap();
    let (head, pages) = output.split_first_chunk().unwrap();
    let count = ManagePagesOut::from_array(*head).output_num_entries() as usize;
    pages.as_chunks().0[..count].iter().copied().map(u64::from_be_bytes).collect()
}

#[test]
fn each_step_of_the_start_needs_the_one_before() {
    use CommandStatus as Status;
    let mut host = Host::attach(&Fabric::stepped(0), Profile::cx8());
    refused(host.run(&QueryHcaCapIn::new()), Status::BAD_SYS_STATE, "stage");
    host.run(&EnableHcaIn::new()).unwrap();
    refused(host.run(&InitHcaIn::new()), Status::BAD_SYS_STATE, "SET_ISSI");
    bad(host.run(&SetIssiIn::new().with_current_issi(2)), "ISSI");
    host.run(&SetIssiIn::new().with_current_issi(1)).unwrap();

    let set = SetHcaCapIn::new().with_capability(current(&host, CapType::GENERAL));
    refused(host.run(&set), Status::NO_RESOURCES, "pages");
    host.give_pages(QueryPagesOp::BOOT_PAGES);
    host.run(&set).unwrap();
    refused(host.run(&InitHcaIn::new()), Status::NO_RESOURCES, "pages");
    host.give_pages(QueryPagesOp::INIT_PAGES);
    refused(host.run(&AllocUarIn::new()), Status::BAD_SYS_STATE, "stage");

    // As libmlx5 sends it, without the owner's id.
    host.execute(&InitHcaIn::new().as_bytes()[..16], 16).unwrap();
    host.run(&AllocUarIn::new()).unwrap();
    refused(host.run(&set), Status::BAD_SYS_STATE, "stage");
    refused(host.run(&InitHcaIn::new()), Status::BAD_SYS_STATE, "stage");
    refused(host.run(&DisableHcaIn::new()), Status::BAD_SYS_STATE, "stage");
}

#[test]
fn pages_come_back_after_teardown_and_the_function_starts_again() {
    let mut host = Host::attach(&Fabric::stepped(0), Profile::cx8());
    for _ in 0..2 {
        host.run(&EnableHcaIn::new()).unwrap();
        host.run(&SetIssiIn::new().with_current_issi(1)).unwrap();
        let given = host.give_pages(QueryPagesOp::INIT_PAGES);
        host.run(&InitHcaIn::new()).unwrap();
        assert!(take_pages(&host, 100).is_empty());

        host.run(&TeardownHcaIn::new()).unwrap();
        let mut taken = take_pages(&host, 5);
        assert_eq!(taken.len(), 5);
        taken.extend(take_pages(&host, 100));
        taken.sort_unstable();
        assert_eq!(taken, given);
        host.run(&DisableHcaIn::new()).unwrap();
    }
    assert_eq!(host.function.take_violations(), []);
}

#[test]
fn a_page_must_be_aligned_mapped_and_new() {
    let mut host = enabled();
    let page = host.alloc(2 * PAGE);
    bad(host.give(&[page + 8]), "aligned");
    bad(host.give(&[page, page]), "twice");
    refused(host.give(&[page, PAGE]), CommandStatus::BAD_RESOURCE, "mapped");
    let overstated =
        ManagePagesIn::new().with_op_mod(ManagePagesOp::GIVE).with_input_num_entries(1);
    refused(host.run(&overstated), CommandStatus::BAD_INPUT_LENGTH, "list");
    refused(
        host.run(&overstated.with_op_mod(ManagePagesOp::TAKE)),
        CommandStatus::BAD_OUTPUT_LENGTH,
        "room",
    );
    assert_eq!(host.read_bytes(page, 1), [0]);
    host.give(&[page]).unwrap();
    assert_ne!(host.read_bytes(page, 1), [0]);
    bad(host.give(&[page]), "twice");
}

#[test]
fn many_objects_make_the_firmware_ask_for_pages_once() {
    let mut scene = Scene::new(Profile::cx8());
    for _ in 0..1100 {
        scene.run(&AllocPdIn::new()).unwrap();
    }
    let [event] = scene.events(scene.eq_ring)[..] else { panic!("one event") };
    assert_eq!(event.event_type(), EventType::PAGE_REQUEST);
    let given = scene.host.give_pages(QueryPagesOp::REGULAR_PAGES);
    assert_eq!(given.len(), event.event_data().page_request().num_pages() as usize);
    assert!(scene.host.give_pages(QueryPagesOp::REGULAR_PAGES).is_empty());
}

#[test]
fn stopping_with_objects_or_pages_left_is_a_violation() {
    let host = Host::boot(&Fabric::stepped(0), Profile::cx8());
    host.run(&AllocPdIn::new()).unwrap();
    host.run(&TeardownHcaIn::new()).unwrap();
    host.run(&DisableHcaIn::new()).unwrap();
    let violations: Vec<_> =
        host.function.take_violations().iter().map(ToString::to_string).collect();
    assert_eq!(
        violations,
        ["TEARDOWN_HCA with objects left: 1 PD", "DISABLE_HCA with 32 pages still lent"]
    );
    assert_eq!(host.function.objects(), []);
}

#[test]
fn a_fast_teardown_ends_with_the_interface_disabled() {
    let mut scene = Scene::new(Profile::cx8());
    let (state, disabled) = (InitialSeg::NIC_INTERFACE_STATE, NicInterface::DISABLED.raw().into());
    scene.run(&TeardownHcaIn::new().with_profile(TeardownProfile::PREPARE_FAST_TEARDOWN)).unwrap();
    scene.set_register(state, state.insert(0, disabled));
    assert_eq!(scene.register(state), disabled);
    assert!(scene.submit(scene.prepare(NopIn::new().as_bytes(), 16)).ownership());
    scene.give_queue();
    scene.host.start();
    assert_eq!(scene.function.take_violations(), []);
}

#[test]
fn only_some_capabilities_can_be_set_and_none_above_its_maximum() {
    let host = enabled();
    let before = current(&host, CapType::GENERAL);
    let set = |edit: fn(&mut CmdHcaCap)| {
        host.run(
            &SetHcaCapIn::new()
                .with_capability(edited(before, |page| edit(page.cmd_hca_cap_mut()))),
        )
    };
    bad(set(|caps| *caps = caps.with_dct(true).with_log_max_qp(log(1 << 19))), "maximum");
    bad(set(|caps| caps.set_log_uar_page_sz(4)), "maximum");
    assert_eq!(current(&host, CapType::GENERAL), before);
    assert!(!before.cmd_hca_cap().dct());

    set(|caps| *caps = caps.with_dct(true).with_log_max_qp(log(4)).with_rc(false).with_uc(true))
        .unwrap();
    let expected = before.cmd_hca_cap().with_dct(true).with_log_max_qp(log(4));
    assert_eq!(*current(&host, CapType::GENERAL).cmd_hca_cap(), expected);
    bad(host.run(&SetHcaCapIn::new().with_cap_type(CapType::ADV_RDMA)), "cannot be set");
    bad(host.run(&QueryHcaCapIn::new().with_cap_type(CapType::ROCE)), "no such");
}

#[test]
fn the_atomic_page_is_set_as_linux_sets_it_with_all_else_zero() {
    let host = enabled();
    let before = *current(&host, CapType::ATOMIC).atomic_caps();
    let mut set = SetHcaCapIn::new().with_cap_type(CapType::ATOMIC);
    set.capability_mut().atomic_caps_mut().set_atomic_req_8b_endianness_mode(u2::new(1));
    host.run(&set).unwrap();
    let after = *current(&host, CapType::ATOMIC).atomic_caps();
    assert_eq!(after, before.with_atomic_req_8b_endianness_mode(u2::new(1)));
}

#[test]
fn a_profile_made_of_raw_pages_answers_with_them() {
    let (power_on, most) = ([0x11; 100], [0x33; HcaCapUnion::BYTES]);
    let unnamed = CapType::from_raw(u15::new(0x77));
    let profile = Profile::empty("saved").with_page(unnamed, &power_on, &most);
    let host = Host::attach(&Fabric::stepped(0), profile);
    host.run(&EnableHcaIn::new()).unwrap();
    assert_eq!(
        current(&host, unnamed).as_bytes(),
        [&power_on[..], &[0; HcaCapUnion::BYTES - 100]].concat()
    );
    assert_eq!(
        host.run(&QueryHcaCapIn::new().with_cap_type(unnamed)).unwrap().capability().as_bytes(),
        most
    );
}
