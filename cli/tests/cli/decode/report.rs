//! What the output says, and the exit status.

use super::formats::NCCL;
use super::*;
use crate::{file, mlx5};

const FLUSHED: &str = "00000000 0000f905 0a0004d2 00225ad2";
const PEER_FAILED: &str = "00000000 00008914 0a000321 00015ad2";

#[test]
fn the_first_real_error_comes_ahead_of_its_flushes() {
    let log =
        libmlx5("a1", FLUSHED).repeat(2) + &libmlx5("a1", REFUSED_READ) + &libmlx5("a1", FLUSHED);
    let error = "RDMA_READ at index 0x21 of QP 0x4d2 failed with REMOTE_ACCESS_ERR (syndrome 0x13, vendor 0x88, hardware 0x0)";
    let expected = format!(
        "line 11, a1: {error}
  The responder refused access to its memory. Look at both a1 and the peer of a1.
  hint: the `rkey` may be stale, the range may lie outside its region, or the region may lack the right

line 1, a1: SEND at index 0x22 of QP 0x4d2 failed with WR_FLUSH_ERR (syndrome 0x5, vendor 0xf9, hardware 0x0)
  It is the first of 3 such flushes.
  The error at line 11 put this QP in the error state.

Start with the first real error, at line 11, a1: {error}
  Look at both a1 and the peer of a1.
"
    );
    let run = decode(&[], &log);
    assert_eq!((run.status, run.stdout), (0, expected));
    let json = decode(&["--json"], &log).json();
    assert_eq!((json["records"].as_array().unwrap().len(), &json["first_error"]), (4, &2.into()));
}

#[test]
fn flushes_alone_say_that_the_cause_is_elsewhere() {
    let log = "infiniband mlx5_0: mlx5_poll_one:520:(pid 0): Requestor error cqe on cqn 0x90:\n\
               infiniband mlx5_0: mlx5_poll_one:523:(pid 0): syndrome 0x5, vendor syndrome 0xf9\n";
    check(&records(log), &["cqe opcode=d syndrome=5 vendor_err_synd=f9"]);
    assert!(decode(&[], log).stdout.contains("The only errors here are flushes."));
    assert!(decode(&["--json"], log).json()["first_error"].is_null());
}

#[test]
fn an_error_that_blames_the_peer_points_on_to_the_peers_own() {
    let log =
        libmlx5("a2", PEER_FAILED) + &libmlx5("a3", PEER_FAILED) + &libmlx5("a1", BAD_RECEIVE);
    let run = decode(&[], &log);
    assert!(run.stdout.contains("Look at the peer of a3.\n  hints: as for line 1\n"), "{run:?}");
    let last = run.stdout.lines().last().unwrap();
    assert!(last.starts_with("  hint: ") && last.contains("line 11, a1: receive"), "{run:?}");
    assert_eq!(decode(&["--json"], &log).json()["first_local_error"], 2);
    assert!(decode(&[], NCCL).stdout.contains("Look at the network or the peer, 192.0.2.9."));
}

#[test]
fn control_characters_never_reach_the_terminal() {
    let nasty = "\x1b]0;title\x07\x1b[2J\u{9b}31m\x08\x7f\u{202e}";
    let log = libmlx5(&format!("a{nasty}1"), REFUSED_READ)
        + &NCCL.replace("mlx5_4", nasty).replace("gpu7", nasty)
        + &formats::UCX.replace("port=1", nasty);
    for args in [&[][..], &["--json"], &["--as", "cqe"]] {
        let run = decode(args, &log);
        let all = run.stdout + &run.stderr;
        assert!(
            !all.is_empty() && all.chars().all(|c| c == '\n' || (' '..='~').contains(&c)),
            "{all:?}"
        );
    }
}

#[test]
fn a_line_past_the_limit_is_refused_and_what_came_before_is_kept() {
    let log = |length| libmlx5("a1", REFUSED_READ) + &"x".repeat(length) + "\r\n";
    assert_eq!(mlx5(&["decode", &file("decode_longest.log", log(1 << 20))]).status, 0);
    let run = mlx5(&["decode", "--json", &file("decode_too_long.log", log((1 << 20) + 1))]);
    assert!(
        run.status == 2 && run.stderr.contains("line 6 is longer than the limit of 1 MiB"),
        "{run:?}"
    );
    let json = run.json();
    check(json["records"].as_array().unwrap(), &["cqe qpn=4d2"]);
    assert!(json["error"].as_str().unwrap().contains("1 MiB"));
}

#[test]
fn a_progress_bar_is_no_long_line() {
    let log = format!("{}\r", "#".repeat(999)).repeat(1100) + &libmlx5("a1", REFUSED_READ);
    let json = mlx5(&["decode", "--json", &file("decode_progress.log", log)]).json();
    check(json["records"].as_array().unwrap(), &["cqe qpn=4d2"]);
    assert_eq!(json["records"][0]["line"], 1);
}

#[test]
fn nothing_to_decode_is_status_1_and_a_missing_file_status_2() {
    for log in ["", "link up\n"] {
        let run = decode(&["--json", "-"], log);
        assert_eq!((run.status, run.json()), (1, serde_json::json!({"records": []})));
    }
    let compressed = decode(&[], b"\x1f\x8b\x08\0");
    assert!(compressed.status == 1 && compressed.stdout.contains("decompress"), "{compressed:?}");
    let run = mlx5(&["decode", "no-such.log"]);
    assert!(run.status == 2 && run.stderr.contains("no-such.log"), "{run:?}");
}
