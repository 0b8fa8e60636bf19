//! `mlx5 selftest`.

use crate::mlx5;

/// The checks that did not pass on `device`, each with its result and detail.
fn exceptions(device: &str) -> Vec<String> {
    let run = mlx5(&["selftest", "--device", device, "--json"]);
    assert_eq!(run.status, 0, "{run:?}");
    let report = run.json();
    let checks = report["checks"].as_array().unwrap();
    assert!(
        report["device"].as_str().unwrap().starts_with(&device[..7])
            && checks.len() == mlx5_selftest::Check::all().count()
    );
    let text = |check: &serde_json::Value| {
        ["name", "result", "detail"].map(|key| check[key].as_str().unwrap()).join(" ")
    };
    checks.iter().filter(|check| check["result"] != "passed").map(text).collect()
}

#[test]
fn everything_passes_on_the_newest_card_on_either_link() {
    for device in ["sim:cx8,ib", "sim:cx8,roce"] {
        assert_eq!(exceptions(device), [""; 0], "{device}");
    }
}

#[test]
fn an_older_card_skips_what_it_lacks_and_names_the_capability() {
    for device in ["sim:cx5", "sim:cx6", "sim:cx7"] {
        let exceptions = exceptions(device);
        assert!(exceptions.iter().all(|line| line.contains(" skipped ")), "{exceptions:?}");
        assert!(
            exceptions.iter().any(|line| line.starts_with("srq_message_based")
                && line.contains("message_based_qp_and_striding_wq")),
            "{device}: {exceptions:?}"
        );
    }
}

#[test]
fn checks_are_chosen_by_name() {
    let run = mlx5(&["selftest", "--device", "sim:cx7", "rc_read", "inline"]);
    assert!(run.status == 0 && run.has_line("sim:cx7: 2 passed, 0 failed, 0 skipped"), "{run:?}");
    let run = mlx5(&["selftest", "--device", "sim", "rc_raed"]);
    assert!(run.status == 2 && run.stderr.contains("rc_read"), "{run:?}");
}
