//! Device memory.

use mlx5_prm::*;

use super::*;
use crate::scene::Scene;

fn caps(scene: &Scene) -> DeviceMemCap {
    let page = scene.run(&QueryHcaCapIn::new().with_cap_type(CapType::DEV_MEM)).unwrap();
    *page.capability().device_mem_cap()
}

fn allocation(scene: &Scene, len: u32) -> AllocMemicIn {
    let caps = caps(scene);
    (AllocMemicIn::new().with_memic_size(Bytes::new(len)))
        .with_range_start_addr(caps.memic_bar_start_addr())
        .with_range_size(Bytes::new(caps.memic_bar_size()))
}

fn release(start: u64, len: u32) -> DeallocMemicIn {
    DeallocMemicIn::new().with_memic_start_addr(start).with_memic_size(Bytes::new(len))
}

#[test]
fn an_allocation_needs_room_in_its_range_and_in_the_card() {
    let scene = Scene::new(Profile::cx8());
    let (good, most) = (allocation(&scene, 64), caps(&scene).max_memic_size());
    bad(scene.run(&good.with_memic_size(Bytes::new(100))), "multiple of 64");
    bad(scene.run(&good.with_range_start_addr(0)), "part of BAR0");
    bad(scene.run(&good.with_log_memic_addr_alignment(Log2::new(7))), "alignment");
    let first = scene.run(&good).unwrap().memic_start_addr();
    let taken = good.with_range_size(Bytes::new(64));
    refused(scene.run(&taken), CommandStatus::NO_RESOURCES, "no room");
    refused(scene.run(&allocation(&scene, most)), CommandStatus::EXCEED_LIMIT, "too little");
    let aligned = good.with_log_memic_addr_alignment(Log2::new(2));
    assert_eq!(scene.run(&aligned).unwrap().memic_start_addr(), first + 256);
    assert_eq!(scene.run(&good).unwrap().memic_start_addr(), first + 64);
    bad(scene.run(&release(first, 128)), "`memic_size`");
    refused(scene.run(&release(first + 4, 64)), CommandStatus::BAD_RESOURCE, "no device memory");
    scene.run(&release(first, 64)).unwrap();
    assert_eq!(scene.run(&taken).unwrap().memic_start_addr(), first);
}

#[test]
fn a_key_lies_within_one_allocation_and_keeps_it() {
    let scene = Scene::new(Profile::cx8());
    let start = scene.run(&allocation(&scene, 128)).unwrap().memic_start_addr();
    let key = |len| {
        let mkc = Mkc::new().with_access_mode(AccessMode::MEMIC).with_pd(scene.pd);
        CreateMkeyIn::new()
            .with_memory_key_mkey_entry(mkc.with_start_addr(start + 64).with_len(len))
    };
    refused(scene.run(&key(65)), CommandStatus::BAD_RESOURCE, "no device memory");
    let index = scene.run(&key(64)).unwrap().mkey_index();
    refused(scene.run(&release(start, 128)), CommandStatus::BAD_RESOURCE_STATE, "still refer");
    scene.run(&DestroyMkeyIn::new().with_mkey_index(index)).unwrap();
    scene.run(&release(start, 128)).unwrap();
}

#[test]
fn the_processor_reaches_it_in_dwords_and_through_its_operations() {
    let scene = Scene::new(Profile::cx8());
    let start = scene.run(&allocation(&scene, 64)).unwrap().memic_start_addr();
    let [increment, test_and_set] =
        [MemicOperation::INCREMENT, MemicOperation::TEST_AND_SET].map(|operation| {
            let command = ModifyMemicIn::new().with_memic_operation_type(operation);
            scene.run(&command.with_memic_start_addr(start)).unwrap().memic_operation_addr()
        });
    scene.bar_write(start + 4, &[1, 2, 3, 4]);
    scene.bar_write(increment + 5, &[10]);
    let (mut old, mut dword) = ([0], [0; 4]);
    scene.function.bar_read(test_and_set + 6, &mut old);
    scene.function.bar_read(start + 4, &mut dword);
    assert_eq!((old, dword), ([3], [1, 12, 1, 4]));
    assert_eq!(scene.function.take_violations(), []);
    scene.function.bar_read(start + 5, &mut old);
    assert!(scene.function.take_violations()[0].to_string().contains("no access of 1 bytes"));
}
