//! Explanations of error codes.

use mlx5_prm::explain::{CommandFailure, CompletionFailure, Machine};
use mlx5_prm::{CommandOpcode, CommandStatus, CqeSyndrome, Enum};

#[test]
fn a_command_failure_names_command_status_and_syndrome() {
    let failure = CommandFailure::new(
        CommandOpcode::DESTROY_CQ,
        0,
        CommandStatus::BAD_RESOURCE_STATE,
        0x1870ad,
    );
    let facts = "DESTROY_CQ (op_mod 0x0) failed with status BAD_RESOURCE_STATE, syndrome 0x1870ad. \
                 The object is in the wrong state, or others still refer to it.";
    assert_eq!(failure.to_string(), facts);
    assert_eq!(
        format!("{failure:#}"),
        format!("{facts}\nhint: destroy the queues and keys that use the object first")
    );
}

#[test]
fn every_named_syndrome_has_a_meaning_a_machine_and_a_hint() {
    for variant in CqeSyndrome::INFO.variants() {
        let failure =
            CompletionFailure::from_syndrome(CqeSyndrome::from_raw(variant.value() as u8));
        assert!(failure.meaning().ends_with('.') && failure.hints().count() > 0, "{failure}");
        assert_ne!(failure.machine(), Machine::Unknown);
    }
    let unknown = CompletionFailure::from_syndrome(CqeSyndrome::from_raw(0x77));
    assert_eq!((unknown.machine(), unknown.hints().count()), (Machine::Unknown, 0));
}

#[test]
fn the_hardware_syndrome_picks_between_reported_causes() {
    let failure =
        CompletionFailure::from_syndrome(CqeSyndrome::MW_BIND_ERR).with_vendor_syndrome(0x78);
    let reported = |failure: CompletionFailure| {
        failure.hints().filter(|hint| hint.contains("have been seen")).collect::<Vec<_>>()
    };
    assert_eq!(reported(failure).len(), 2);
    assert!(
        matches!(reported(failure.with_hardware_syndrome(0x0f))[..], [hint] if hint.contains("more entries"))
    );
    assert!(reported(failure.with_hardware_syndrome(0x55)).is_empty());
}

#[test]
fn a_reported_command_syndrome_gives_the_first_hint() {
    let first_hint = |syndrome| {
        let (opcode, status) = (CommandOpcode::CREATE_QP, CommandStatus::BAD_RESOURCE);
        CommandFailure::new(opcode, 0, status, syndrome).hints().next().unwrap()
    };
    assert!(first_hint(0x65b500).contains("no QPs left"));
    assert!(!first_hint(0x65b501).contains("has been seen"));
}
