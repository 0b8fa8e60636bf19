//! Configuration space, the initialization segment, and how commands travel.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use mlx5_prm::zerocopy::IntoBytes;
use mlx5_prm::*;
use mlx5_sim::{Fabric, Function, LinkLayer, Profile};

use super::refused;
use crate::host::{BLOCK_STRIDE, Host, MAILBOXES, PAGE, PCI_COMMAND, QUEUE};
use crate::scene::Scene;

fn attached() -> Host {
    Host::attach(&Fabric::stepped(0), Profile::cx7())
}

fn config(function: &Function, offset: u64) -> u32 {
    let mut bytes = [0; 4];
    function.config_read(offset, &mut bytes);
    u32::from_le_bytes(bytes)
}

/// The offset of a PCI capability.
fn capability(function: &Function, id: u8) -> u64 {
    let first = config(function, 0x34) as u8;
    let next = |&at: &u8| Some(config(function, at.into()).to_le_bytes()[1]).filter(|&at| at != 0);
    let mut list = std::iter::successors(Some(first), next).map(u64::from);
    list.find(|&at| config(function, at) as u8 == id).unwrap()
}

#[test]
fn each_profile_shows_its_card() {
    for (name, ids, major) in [
        ("cx5", 0x1017_15b3, 16),
        ("cx6", 0x101b_15b3, 20),
        ("cx7", 0x1021_15b3, 28),
        ("CX8", 0x1023_15b3, 40),
    ] {
        let host = Host::attach(&Fabric::stepped(0), name.parse().unwrap());
        assert_eq!(config(&host.function, 0), ids);
        assert_eq!(config(&host.function, 8) >> 8, 0x02_07_00);
        assert_eq!(host.register(InitialSeg::FW_REV_MAJOR), major);
        assert_eq!(host.register(InitialSeg::CMD_INTERFACE_REV), 5);
    }
    let ethernet = Fabric::stepped(0).add(Profile::cx5().with_link_layer(LinkLayer::Ethernet));
    assert_eq!(config(&ethernet, 8) >> 8, 0x02_00_00);
    assert!("cx9".parse::<Profile>().unwrap_err().to_string().ends_with("cx5, cx6, cx7, cx8"));
}

#[test]
fn changing_the_link_layer_back_gives_the_same_card() {
    let ethernet = Profile::cx8().with_link_layer(LinkLayer::Ethernet);
    assert!(ethernet.page(CapType::ROCE).is_some());
    assert_eq!(ethernet.with_link_layer(LinkLayer::InfiniBand), Profile::cx8());
}

#[test]
fn the_bar_is_sized_by_writing_ones_and_identity_is_read_only() {
    let function = &attached().function;
    for offset in [0, 0x10, 0x14, 0x18] {
        function.config_write(offset, &[0xff; 4]);
    }
    assert_eq!(
        [0, 0x10, 0x14, 0x18].map(|at| config(function, at)),
        [0x1021_15b3, 0xfe00_000c, !0, 0]
    );
    let msix = capability(function, 0x11);
    assert_eq!(config(function, msix) >> 16, 15);
}

#[test]
fn any_width_and_any_offset_can_be_read() {
    let host = attached();
    let function = &host.function;
    let mut byte = [0xff];
    function.bar_read(0x17, &mut byte);
    assert_eq!(byte, [0x56]);
    for offset in [InitialSeg::BYTES as u64 - 3, 1 << 25, u64::MAX] {
        let (mut from_bar, mut from_config) = ([0xff; 8], [0xff; 8]);
        host.bar_write(offset, &from_bar);
        function.config_write(offset, &from_config);
        function.bar_read(offset, &mut from_bar);
        function.config_read(offset, &mut from_config);
        assert_eq!((from_bar, from_config), ([0; 8], [0; 8]));
    }
}

#[test]
fn the_queue_address_may_come_low_half_first() {
    let host = attached();
    host.bar_write(0x10, &[0xf0; 8]);
    host.set_register(InitialSeg::CMDQ_PHY_ADDR_31_12, QUEUE as u32);
    host.set_register(InitialSeg::CMDQ_PHY_ADDR_63_32, (QUEUE >> 32) as u32);
    assert!(host.run(&NopIn::new()).is_ok());
}

#[test]
fn a_function_level_reset_forgets_everything() {
    let mut scene = Scene::new(Profile::cx5());
    let device_control = capability(&scene.function, 0x10) + 8;
    scene.function.config_write(device_control, &0x8000_u16.to_le_bytes());
    assert_eq!(scene.function.objects(), []);
    assert_eq!(config(&scene.function, PCI_COMMAND) as u16, 0);
    scene.give_queue();
    refused(scene.run(&AllocPdIn::new()), CommandStatus::BAD_SYS_STATE, "stage");
    scene.host.start();
    assert_eq!(scene.run(&AllocPdIn::new()).unwrap().pd(), scene.pd);
}

#[test]
fn without_bus_mastering_no_command_is_read() {
    let host = attached();
    host.function.config_write(PCI_COMMAND, &[0]);
    assert!(host.submit(host.prepare(NopIn::new().as_bytes(), 16)).ownership());
    assert_eq!(host.function.take_violations().len(), 1);
}

#[test]
fn a_malformed_entry_is_given_back_undelivered() {
    use DeliveryStatus as Status;
    let host = attached();
    let input = super::edited(vec![0; 1000], |input| {
        input[..16].copy_from_slice(EnableHcaIn::new().as_bytes())
    });
    let good = host.prepare(&input, 100);
    for (entry, status) in [
        (good.with_type(CommandTransport::from_raw(0)), Status::BAD_DESCRIPTOR_TYPE),
        (good.with_input_length(Bytes::new(4)), Status::BAD_INPUT_LENGTH),
        (good.with_input_length(Bytes::new(u32::MAX)), Status::BAD_INPUT_LENGTH),
        (good.with_output_length(Bytes::new(4)), Status::BAD_OUTPUT_LENGTH),
        (good.with_output_length(Bytes::new(u32::MAX)), Status::BAD_OUTPUT_LENGTH),
        (good.with_input_mailbox_pointer(MAILBOXES + 64), Status::INPUT_POINTER_MISALIGNED),
        (good.with_output_mailbox_pointer(MAILBOXES + 64), Status::OUTPUT_POINTER_MISALIGNED),
        (good.with_input_mailbox_pointer(0), Status::FIRMWARE_ERROR),
        (good.with_token(1), Status::TOKEN_ERROR),
        (good.with_input_mailbox_pointer(MAILBOXES + BLOCK_STRIDE), Status::BAD_BLOCK_NUMBER),
    ] {
        let back = host.submit(entry);
        assert_eq!((back.ownership(), back.status()), (false, status));
    }
    refused(host.run(&QueryIssiIn::new()), CommandStatus::BAD_SYS_STATE, "stage");
    assert_eq!(host.submit(host.prepare(&input, 100)).status(), Status::OK);
    assert!(host.run(&QueryIssiIn::new()).is_ok());
}

#[test]
fn nothing_is_written_past_the_output_length() {
    let host = Host::boot(&Fabric::stepped(0), Profile::cx7());
    let whole = host.run(&QueryHcaCapIn::new()).unwrap();
    let entry = host.prepare(QueryHcaCapIn::new().as_bytes(), 48);
    host.write(MAILBOXES, &[0xee; 512]);
    host.submit(entry);
    assert_eq!(host.read_bytes(MAILBOXES, 512), [&whole.as_bytes()[16..48], &[0xee; 480]].concat());
}

#[test]
fn unknown_short_and_modified_commands_fail() {
    let scene = Scene::new(Profile::cx7());
    for opcode in [
        CommandOpcode::from_raw(0x7777),
        CommandOpcode::CREATE_XRQ,
        CommandOpcode::CREATE_GENERAL_OBJECT,
    ] {
        let command = CommandIn::new().with_opcode(opcode);
        refused(scene.execute(command.as_bytes(), 16), CommandStatus::BAD_OP, "does not have");
    }
    refused(scene.run(&AllocPdIn::new().with_op_mod(1)), CommandStatus::BAD_OP, "op_mod");
    let cut = &scene.cq().to_array()[..CreateCqIn::BYTES - 4];
    refused(scene.execute(cut, 16), CommandStatus::BAD_INPUT_LENGTH, "shorter");
}

#[test]
fn commands_complete_by_event_once_an_eq_asks() {
    let mut scene = Scene::new(Profile::cx7());
    let interrupts = Arc::new(AtomicUsize::new(0));
    let counter = interrupts.clone();
    scene.function.set_interrupt(0, move || _ = counter.fetch_add(1, Ordering::Relaxed));
    let ring = scene.host.alloc(PAGE);
    let eq = scene.create_eq(ring, 1 << EventType::CMD.raw());
    assert_eq!(scene.events(ring), []);

    let arm = u64::from(scene.uar) * PAGE + UarPage::EQ_ARM.byte_offset() as u64;
    scene.bar_write(arm, EqDoorbell::new().with_eqn(eq).as_bytes());
    let entry = scene.prepare(NopIn::new().as_bytes(), 16);
    for slot in [3, 31] {
        scene.write(QUEUE + slot * CmdQueueEntry::BYTES as u64, entry.as_bytes());
    }
    scene.set_register(InitialSeg::COMMAND_DOORBELL_VECTOR, 1 << 3 | 1 << 31);
    let [event] = scene.events(ring)[..] else { panic!("one event") };
    assert_eq!(event.event_type(), EventType::CMD);
    assert_eq!(event.event_data().command().vector(), 1 << 3 | 1 << 31);
    assert_eq!(interrupts.load(Ordering::Relaxed), 1);
}
