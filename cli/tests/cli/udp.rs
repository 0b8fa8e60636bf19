//! The self-test through the model's sockets.

use crate::mlx5;

#[test]
fn every_check_passes_between_two_models_over_udp() {
    let run = mlx5(&["selftest", "--device", "sim,udp", "--peer", "sim,udp"]);
    assert!(run.status == 0 && run.stdout.contains(" 0 failed, 0 skipped"), "{run:?}");
}
