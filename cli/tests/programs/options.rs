//! Faults, captures, explanations and `--strict`.

use std::fs;

use crate::{BUILT, TRAFFIC, passes, run};

fn printed(options: &[&str], case: &str) -> String {
    passes(options, &[&TRAFFIC, case]).stdout.trim().into()
}

/// The numbers of 200 datagrams, as they arrive.
fn arrivals(options: &[&str]) -> Vec<u32> {
    printed(options, "datagrams").split_whitespace().map(|number| number.parse().unwrap()).collect()
}

#[test]
fn the_seed_decides_which_packets_are_lost() {
    let with_seed = |seed| arrivals(&["--drop", "4", "--seed", seed]);
    let arrived = with_seed("1");
    assert!((120..180).contains(&arrived.len()) && arrived.is_sorted(), "{arrived:?}");
    assert_eq!(arrived, with_seed("1"));
    assert_ne!(arrived, with_seed("2"));
}

#[test]
fn packets_are_repeated_late_or_cut_off_only_on_request() {
    let all = Vec::from_iter(0..200);
    assert_eq!(arrivals(&["--strict"]), all);
    assert_eq!(arrivals(&["--cut-after", "30"]), all[..30]);
    assert_eq!(
        arrivals(&["--duplicate", "1"]),
        Vec::from_iter(all.iter().flat_map(|&it| [it, it]))
    );
    let mut late = arrivals(&["--delay", "4", "--seed", "1"]);
    assert!(!late.is_sorted());
    late.sort();
    assert_eq!(late, all);
}

#[test]
fn a_reliable_connection_survives_loss_but_not_a_cut_or_corruption() {
    assert_eq!(printed(&["--drop", "40", "--duplicate", "20", "--seed", "1"], "copy"), "intact");
    assert_eq!(printed(&["--corrupt", "10", "--seed", "1"], "copy"), "damaged");
    assert_eq!(printed(&["--cut-after", "5"], "copy"), "transport retry counter exceeded");
}

#[test]
fn writes_pass_each_other_only_when_reordered() {
    assert_eq!(printed(&[], "overlapping"), "7".repeat(40));
    assert_ne!(printed(&["--reorder", "--seed", "1"], "overlapping"), "7".repeat(40));
}

#[test]
fn each_process_writes_a_capture_of_its_own() {
    let folder = format!("{BUILT}/captures");
    _ = fs::remove_dir_all(&folder);
    fs::create_dir(&folder).unwrap();
    passes(
        &["--pcap", &format!("{folder}/all.pcap")],
        &["sh", "-c", r#"cd /; "$0" copy; "$0" copy"#, &TRAFFIC],
    );
    let files = Vec::from_iter(
        fs::read_dir(&folder).unwrap().map(|it| fs::read(it.unwrap().path()).unwrap()),
    );
    assert_eq!(files.len(), 2);
    for capture in files {
        assert!(capture.starts_with(&0xa1b2_3c4d_u32.to_ne_bytes()) && capture.len() > 1 << 17);
    }
}

#[test]
fn an_error_completion_is_explained_with_its_wqe_and_flushes_are_not() {
    let said = passes(&["--strict"], &[&TRAFFIC, "bad_key"]).stderr;
    for part in ["wr_id 0xabc", "LOCAL_PROT_ERR", "the `lkey` may be stale", "RDMA_WRITE", "bad00"]
    {
        assert!(said.contains(part), "no {part} in {said}");
    }
    assert!(!said.contains("FLUSH"), "{said}");
}

#[test]
fn a_trace_has_commands_wqes_and_cqes() {
    let said = passes(&["--trace"], &[&TRAFFIC, "copy"]).stderr;
    for part in ["mlx5_0: command CREATE_QP", "mlx5_0: wqe ", "mlx5_0: cqe on "] {
        assert!(said.contains(part), "no {part} in {said}");
    }
}

#[test]
fn a_violation_is_always_reported_and_fails_a_strict_run_from_any_process() {
    let said = passes(&[], &[&TRAFFIC, "overrun"]).stderr;
    assert!(said.contains("violation on mlx5_0: ") && said.contains("CQ"), "{said}");
    let hidden = run(&["--strict"], &["sh", "-c", r#""$0" overrun 2>/dev/null; true"#, &TRAFFIC]);
    assert!(
        hidden.status == Some(1) && hidden.stderr.contains("violation on mlx5_0"),
        "{hidden:?}"
    );
}

#[test]
fn a_leak_fails_a_strict_run_unless_the_program_has_failed_itself() {
    assert!(!passes(&[], &[&TRAFFIC, "leak"]).stderr.contains("leak"));
    let strict = run(&["--strict"], &[&TRAFFIC, "leak"]);
    assert!(
        strict.status == Some(1) && strict.stderr.contains("destroying 1 MR, 1 PD"),
        "{strict:?}"
    );
    assert_eq!(run(&["--strict"], &["sh", "-c", r#""$0" leak; exit 5"#, &TRAFFIC]).status, Some(5));
}

#[test]
fn a_child_of_fork_has_its_own_device_and_its_own_leaks() {
    assert_eq!(printed(&["--strict"], "forked"), "intact");
}
