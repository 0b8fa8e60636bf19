//! The self-test through the model's sockets, and into a capture.

use crate::{file, mlx5};

#[test]
fn every_check_passes_between_two_models_over_udp() {
    let run = mlx5(&["selftest", "--device", "sim,udp", "--peer", "sim,udp"]);
    assert!(run.status == 0 && run.stdout.contains(" 0 failed, 0 skipped"), "{run:?}");
}

#[test]
fn a_device_name_asks_for_a_capture() {
    let path = file("selftest.pcap", "");
    assert_eq!(mlx5(&["selftest", "--device", &format!("sim,pcap={path}"), "rc_write"]).status, 0);
    let capture = std::fs::read(&path).unwrap();
    assert!(capture.starts_with(&0xa1b2_3c4d_u32.to_le_bytes()) && capture.len() > 100_003);

    let run = mlx5(&["selftest", "--device", &format!("sim,pcap={path}/below")]);
    assert!(run.status == 2 && run.stderr.contains("cannot capture to"), "{run:?}");
}
