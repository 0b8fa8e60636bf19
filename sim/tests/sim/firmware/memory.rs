//! Umems, keys, and the memory of queues.

use mlx5_prm::zerocopy::IntoBytes;
use mlx5_prm::*;
use mlx5_sim::{Fabric, Profile, Quirk};

use super::{bad, card, edited, refused};
use crate::host::{Host, PAGE, list};
use crate::scene::{Scene, UMEM, log};

#[test]
fn a_umem_is_checked_against_its_pages() {
    let scene = Scene::new(Profile::cx5());
    let page = Mtt::new().with_ptag(scene.memory + 2 * PAGE).with_rd_en(true);
    let good = Umem::new().with_num_of_mtt(1).with_log_page_size(log(2)).with_page_offset(8191);
    let create =
        |umem, page: Mtt| scene.run_with(&CreateUmemIn::new().with_umem(umem), page.as_bytes());
    create(good, page).unwrap();
    bad(create(good.with_page_offset(8192), page), "page_offset");
    bad(create(good.with_log_page_size(log(4)), page), "multiple of the page size");
    bad(create(good.with_num_of_mtt(0), page), "empty");
    bad(create(good, page.with_rd_en(false)), "rd_en");
    for count in [2, u64::MAX] {
        refused(create(good.with_num_of_mtt(count), page), CommandStatus::BAD_INPUT_LENGTH, "list");
    }
    let without = Host::boot(&Fabric::stepped(0), card(|caps| caps.set_umem_uid_0(false)));
    bad(without.run_with(&CreateUmemIn::new().with_umem(good), page.as_bytes()), "umem_uid_0");
}

#[test]
fn a_queue_and_its_record_must_lie_in_their_umem() {
    let scene = Scene::new(Profile::cx5());
    scene.run(&scene.cq().with_cq_umem_offset(UMEM - PAGE)).unwrap();
    for offset in [UMEM - PAGE + 64, u64::MAX - 63] {
        bad(scene.run(&scene.cq().with_cq_umem_offset(offset)), "beyond its umem");
    }
    bad(scene.run(&scene.cq().with_cq_umem_offset(32)), "not aligned");
    bad(scene.run(&scene.cq().with_cq_umem_id(scene.create_umem(0, false))), "not writable");
    let record_at =
        |offset| scene.run(&edited(scene.cq(), |cq| cq.cq_context_mut().set_dbr_addr(offset)));
    record_at(UMEM - 8).unwrap();
    bad(record_at(UMEM), "beyond its umem");
    bad(record_at(4), "dbr_addr");

    // 64 receive WQEs of 16 bytes, and then 64 blocks.
    let qp = scene.qp(ServiceType::RC).with_wq_umem_id(scene.create_umem(0, false));
    scene.run(&qp.with_wq_umem_offset(UMEM - 1024 - PAGE)).unwrap();
    bad(scene.run(&qp.with_wq_umem_offset(UMEM - 960 - PAGE)), "beyond its umem");
}

#[test]
fn a_page_list_must_cover_its_queue() {
    let scene = Scene::new(Profile::cx5());
    let cq = scene.cq().with_cq_umem_valid(false);
    let pages = [scene.memory + PAGE, scene.memory];
    scene.run_with(&cq, &list(&pages[..1])).unwrap();
    refused(scene.run(&cq), CommandStatus::BAD_INPUT_LENGTH, "list");
    bad(scene.run_with(&cq, &list(&[scene.memory + 64])), "multiple of the page size");
    let shifted = edited(cq, |cq| cq.cq_context_mut().set_page_offset(u6::new(1)));
    refused(scene.run_with(&shifted, &list(&pages[..1])), CommandStatus::BAD_INPUT_LENGTH, "list");
    scene.run_with(&shifted, &list(&pages)).unwrap();
}

#[test]
fn a_key_over_a_umem_grants_no_more_than_the_umem() {
    let scene = Scene::new(Profile::cx5());
    let key = |edit: fn(Mkc) -> Mkc| {
        let command = scene.key();
        command.with_memory_key_mkey_entry(edit(*command.memory_key_mkey_entry()))
    };
    let index = scene.run(&scene.key()).unwrap().mkey_index();
    let queried = scene.run(&QueryMkeyIn::new().with_mkey_index(index)).unwrap();
    assert_eq!(queried.memory_key_mkey_entry().len(), UMEM);

    bad(scene.run(&key(|mkc| mkc.with_len(UMEM + 1))), "beyond its umem");
    bad(scene.run(&key(|mkc| mkc.with_len(0))), "empty");
    bad(scene.run(&key(|mkc| mkc.with_start_addr(8))), "start_addr");
    scene
        .run(&key(|mkc| mkc.with_start_addr(8).with_len(100)).with_mkey_umem_offset(PAGE + 8))
        .unwrap();
    bad(scene.run(&key(|mkc| mkc.with_start_addr(PAGE.wrapping_neg()))), "wraps");
    bad(scene.run(&key(|mkc| mkc.with_access_mode(AccessMode::PA))), "MTT");
    bad(scene.run(&key(|mkc| mkc.with_length64(true))), "length64");
    bad(scene.run(&key(|mkc| mkc.with_relaxed_ordering_write(true))), "relaxed_ordering_write");
    refused(scene.run(&key(|mkc| mkc.with_pd(u24::new(0)))), CommandStatus::BAD_RESOURCE, "no PD");

    let read_only = scene.create_umem(0, false);
    bad(scene.run(&scene.key().with_mkey_umem_id(read_only)), "not writable");
    scene
        .run(
            &key(|mkc| mkc.with_lw(false).with_rw(false).with_a(false))
                .with_mkey_umem_id(read_only),
        )
        .unwrap();
}

#[test]
fn a_key_needs_translations_for_its_length_unless_a_umr_will_bring_them() {
    let scene = Scene::new(Profile::cx5());
    let pages = list(&[scene.memory, scene.memory + PAGE]);
    let good = Mkc::new()
        .with_access_mode(AccessMode::MTT)
        .with_pd(scene.pd)
        .with_start_addr(PAGE + 1)
        .with_len(2 * PAGE - 1)
        .with_log_page_size(log(PAGE))
        .with_translations_octword_size(1);
    let create = |mkc, octwords| {
        let command = CreateMkeyIn::new().with_memory_key_mkey_entry(mkc);
        scene.run_with(&command.with_translations_octword_actual_size(octwords), &pages)
    };
    create(good, 1).unwrap();
    bad(create(good.with_len(2 * PAGE), 1), "do not cover");
    bad(create(good, 0), "do not cover");
    create(good.with_free(true).with_umr_en(true), 0).unwrap();
    bad(create(good, 2), "translations_octword_actual_size");
    refused(
        create(good.with_translations_octword_size(2), 2),
        CommandStatus::BAD_INPUT_LENGTH,
        "list",
    );
    bad(create(good.with_log_page_size(log(2048)), 1), "log_page_size");
    bad(create(good.with_access_mode(AccessMode::KSM), 1), "do not cover");
    bad(create(good.with_access_mode(AccessMode::SW_ICM), 1), "access_mode");
    let indirect = good.with_access_mode(AccessMode::KLM);
    create(indirect.with_translations_octword_size(1 << 16), 1).unwrap();
    bad(create(indirect.with_translations_octword_size((1 << 16) + 1), 1), "log_max_klm_list_size");
}

#[test]
fn some_firmware_refuses_a_key_over_a_umem_and_some_a_strict_key() {
    let scene = Scene::new(Profile::cx8().with_quirk(Quirk::NoUmemKeys));
    bad(scene.run(&scene.key()), "no key over a umem");

    let scene = Scene::new(Profile::cx5().with_quirk(Quirk::RelaxedOnly));
    let direct = *scene.key().memory_key_mkey_entry();
    let indirect = direct.with_access_mode(AccessMode::KLM).with_free(true);
    for (command, mkc) in [(scene.key(), direct), (CreateMkeyIn::new(), indirect)] {
        let create = |mkc| scene.run(&command.with_memory_key_mkey_entry(mkc));
        bad(create(mkc), "every key needs `relaxed_ordering_write`");
        create(mkc.with_relaxed_ordering_write(true)).unwrap();
    }
}
