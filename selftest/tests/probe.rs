//! Each experiment holds on some model, and differs on one that behaves the other way.

use std::time::Duration;

use mlx5::Device;
use mlx5::prm::CommandOpcode;
use mlx5::sim::{CommandFault, Fabric, LinkLayer, Profile, Quirk};
use mlx5_selftest::probe::{Experiment, Finding, Probe, Verdict};

fn run(probe: Probe, name: &str, device: &str) -> Finding {
    probe.run(Experiment::named(name).unwrap(), &Device::open(device).unwrap(), None)
}

/// For where the thing that is waited for will not come.
fn hasty() -> Probe {
    Probe::new().patience(Duration::from_millis(20))
}

/// Declares a test for each experiment, given the model on which it holds and the quirk that makes
/// it differ.
macro_rules! both_ways {
    ($($name:ident: $device:literal, $quirk:literal;)*) => {
        $(#[test]
        fn $name() {
            let held = run(Probe::new(), stringify!($name), $device);
            assert_eq!(held.verdict, Verdict::Held, "{held:?}");
            let differed = run(hasty(), stringify!($name), concat!($device, ",", $quirk));
            assert_eq!(differed.verdict, Verdict::Differed, "{differed:?}");
            assert!(differed.quirks.contains(&$quirk) && !held.quirks.contains(&$quirk), "{differed:?}");
        })*

        #[test]
        fn every_experiment_is_tested() {
            assert!(Experiment::all().map(Experiment::name).eq([$(stringify!($name)),*]));
        }
    };
}

both_ways! {
    subnet_manager: "sim:cx8", "no-subnet-manager";
    roce_addressing: "sim:cx8,roce", "port-stays-down";
    high_addresses: "sim:cx8", "low-keys-only";
    large_pages: "sim:cx8", "small-key-pages";
    relaxed_keys: "sim:cx8,relaxed-only", "needs-relaxed-reads";
    umr_atomic: "sim:cx8", "unannounced-no-umr-atomic";
    send_counter: "sim:cx8", "lazy-send-counter";
    forced_order: "sim:cx8", "refuses-forced-order";
    bond_affinity: "sim:cx8,bonded", "bond-ignores-affinity";
    counter_set: "sim:cx8", "no-buffer-count";
    ud_transitions: "sim:cx8", "ud-refuses-repeats";
    ud_nop: "sim:cx8", "no-ud-nop";
    strong_ordering: "sim:cx8", "strong-order-passes-reads";
    sequence_numbers: "sim:cx8", "nop-takes-psn";
    failed_qp: "sim:cx8", "failed-qp-forgets-psn";
    stopped_qp: "sim:cx8", "late-stop";
    no_receive_queue: "sim:cx8", "rnr-without-queue";
    srq_events: "sim:cx8", "no-srq-events";
    srq_flush: "sim:cx8", "no-last-wqe-event";
    message_placement: "sim:cx8", "empty-message-takes-stride";
    message_fillers: "sim:cx8", "late-fillers";
    message_too_long: "sim:cx8", "long-messages-fit";
    dc_wrong_key: "sim:cx8", "dc-ignores-wrong-keys";
    dc_reads: "sim:cx8", "dc-one-read";
    dc_abandoned_message: "sim:cx8", "dc-keeps-buffers";
    flush_order: "sim:cx8", "flushes-only-signalled";
    atomic_reply_order: "sim:cx8", "host-order-replies";
    cqe_signature: "sim:cx8", "no-cqe-signature";
    vendor_syndromes: "sim:cx8", "no-vendor-syndromes";
    cq_capacity: "sim:cx8", "cq-keeps-spare";
    refusals: "sim:cx8", "plain-statuses";
}

#[test]
fn how_a_card_takes_the_old_way_is_reported_and_is_no_difference() {
    for (name, quirk, remark) in [
        ("high_addresses", "no-umem-keys", "a key over a umem at 2^60 fails"),
        ("ud_transitions", "ud-repeats-fields", "a QP that sends each field once fails"),
        ("bond_affinity", "bond-needs-affinity", "a QP without affinity fails"),
        ("counter_set", "refuses-counter-set-0", "set 0 fails"),
    ] {
        let finding = run(Probe::new(), name, &format!("sim:cx8,{quirk}"));
        assert!(finding.verdict == Verdict::Held && finding.detail.contains(remark), "{finding:?}");
        assert!(finding.quirks.contains(&quirk) && !finding.refusals.is_empty(), "{finding:?}");
    }
}

#[test]
fn a_peer_shows_that_the_list_and_the_table_are_needed_and_both_are_restored() {
    let [device, peer] =
        ["sim:cx8,l2-table", "sim:cx8,roce"].map(|name| Device::open(name).unwrap());
    let finding =
        Probe::new().run(Experiment::named("roce_addressing").unwrap(), &device, Some(&peer));
    assert_eq!(
        (finding.verdict, &finding.quirks[..]),
        (Verdict::Held, &["l2-table"][..]),
        "{finding:?}"
    );
    assert!(finding.detail.contains("list it fails") && finding.detail.contains("entry it fails"));
}

#[test]
fn no_card_differs_or_is_left_with_anything_or_sees_a_rule_broken() {
    let roce = Profile::cx7().with_link_layer(LinkLayer::Ethernet);
    for card in
        [Profile::cx5(), roce, Profile::cx8(), Profile::cx8().with_quirk(Quirk::RelaxedOnly)]
    {
        let function = Fabric::threaded().add(card);
        let device = Device::on_sim(&function).unwrap();
        for experiment in Experiment::all() {
            let finding = Probe::new().run(experiment, &device, None);
            assert!(
                finding.verdict != Verdict::Differed && !finding.detail.is_empty(),
                "{experiment:?} {finding:?}"
            );
            assert!(finding.quirks.is_empty(), "{experiment:?} {finding:?}");
        }
        drop(device);
        assert_eq!((function.take_violations(), function.objects()), (vec![], vec![]));
    }
}

#[test]
fn a_card_that_fails_one_basic_step_still_answers_other_questions() {
    let finding = run(Probe::new(), "sequence_numbers", "sim:cx8,refuses-forced-order");
    assert_eq!(finding.verdict, Verdict::Held, "{finding:?}");
    let finding = run(Probe::new(), "sequence_numbers", "sim:cx8,low-keys-only");
    assert!(
        finding.verdict == Verdict::Skipped && finding.detail.contains("a region"),
        "{finding:?}"
    );
}

#[test]
fn an_experiment_that_hangs_is_given_up() {
    let function = Fabric::threaded().add(Profile::cx8());
    let device = Device::on_sim(&function).unwrap();
    let experiment = Experiment::named("relaxed_keys").unwrap();
    function.add_command_fault(CommandFault::stall().only(CommandOpcode::CREATE_MKEY));
    let finding = Probe::new().time_limit(Duration::from_millis(50)).run(experiment, &device, None);
    assert!(
        finding.verdict == Verdict::Differed && finding.detail.contains("did not end"),
        "{finding:?}"
    );
    function.clear_command_faults();
    function.resume_commands();
    assert_eq!(Probe::new().run(experiment, &device, None).verdict, Verdict::Held);
}
