//! Faults of the device.

use mlx5_prm::zerocopy::IntoBytes;
use mlx5_prm::*;
use mlx5_sim::{CommandFault, Fabric, Profile};

use super::refused;
use crate::host::{Host, MEMORY, QUEUE};

fn running() -> Host {
    Host::boot(&Fabric::stepped(0), Profile::cx6())
}

/// Sends `ALLOC_PD`, and says whether it completed.
fn completes(host: &Host) -> bool {
    !host.submit(host.prepare(AllocPdIn::new().as_bytes(), 16)).ownership()
}

#[test]
fn a_fault_strikes_the_chosen_command_once() {
    let host = running();
    let fault =
        CommandFault::refuse(CommandStatus::NO_RESOURCES).only(CommandOpcode::ALLOC_PD).after(2);
    host.function.add_command_fault(fault);
    let outcomes = [(); 4].map(|()| {
        host.run(&NopIn::new()).unwrap();
        host.run(&AllocPdIn::new()).err().map(|refusal| refusal.status())
    });
    assert_eq!(outcomes, [None, None, Some(CommandStatus::NO_RESOURCES), None]);
    assert_eq!(host.function.objects(), [("PD", 3)]);
    assert_eq!(host.function.clear_command_faults(), 0);
}

#[test]
fn a_repeated_fault_outlasts_a_reset_until_it_is_cleared() {
    let host = running();
    host.function.add_command_fault(CommandFault::refuse(CommandStatus::INTERNAL_ERROR).repeated());
    host.function.reset();
    host.give_queue();
    for _ in 0..2 {
        refused(host.run(&EnableHcaIn::new()), CommandStatus::INTERNAL_ERROR, "injected");
    }
    assert_eq!(host.function.clear_command_faults(), 1);
    host.run(&EnableHcaIn::new()).unwrap();
}

#[test]
fn a_stalled_command_completes_late() {
    let host = running();
    host.function.add_command_fault(CommandFault::stall().repeated());
    assert!(!completes(&host));
    assert_eq!(host.function.objects(), []);
    host.function.resume_commands();
    assert!(!host.read::<CmdQueueEntry>(QUEUE).ownership());
    assert_eq!(host.function.objects(), [("PD", 1)]);
}

#[test]
fn a_late_command_cannot_reach_memory_that_was_taken_away() {
    let host = running();
    host.function.add_command_fault(CommandFault::stall());
    assert!(!completes(&host));
    host.function.unmap(QUEUE, MEMORY);
    host.function.resume_commands();
    assert!(host.read::<CmdQueueEntry>(QUEUE).ownership());
}

#[test]
fn a_reset_drops_a_stalled_command() {
    let host = running();
    host.function.add_command_fault(CommandFault::stall());
    assert!(!completes(&host));
    host.function.reset();
    host.give_queue();
    host.function.resume_commands();
    assert!(host.read::<CmdQueueEntry>(QUEUE).ownership());
}

#[test]
fn dead_firmware_shows_in_the_health_buffer_until_a_reset() {
    let mut host = running();
    let beats = |host: &Host| {
        host.register(InitialSeg::HEALTH_COUNTER) != host.register(InitialSeg::HEALTH_COUNTER)
    };
    let report = |host: &Host| {
        let mut report = HealthBuffer::new();
        host.function
            .bar_read(InitialSeg::HEALTH_BUFFER.byte_offset() as u64, report.as_mut_bytes());
        (report.synd(), report.rfr())
    };
    assert!(beats(&host));
    host.function.fail_health(HealthSyndrome::HIGH_TEMP_ERR);
    assert_eq!(report(&host), (HealthSyndrome::HIGH_TEMP_ERR, true));
    assert!(!beats(&host) && !completes(&host));

    // As Linux recovers: by a software reset, after which it waits for "disabled".
    let state = InitialSeg::NIC_INTERFACE_STATE;
    host.set_register(state, state.insert(0, NicInterface::SW_RESET.raw().into()));
    assert_eq!(host.register(state), u32::from(NicInterface::DISABLED.raw()));
    assert_eq!(report(&host), (HealthSyndrome::NONE, false));
    host.give_queue();
    host.start();
    assert!(beats(&host) && completes(&host));
}

#[test]
fn an_unplugged_function_reads_as_all_ones_for_good() {
    let host = running();
    host.function.unplug();
    host.function.reset();
    host.give_queue();
    let (mut from_bar, mut from_config) = ([0; 8], [0; 8]);
    host.function.bar_read(0, &mut from_bar);
    host.function.config_read(0, &mut from_config);
    assert_eq!((from_bar, from_config), ([0xff; 8], [0xff; 8]));
    assert!(!completes(&host));
}
