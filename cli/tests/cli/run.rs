//! `mlx5 run`, as far as a shell shows it. `tests/programs` has the programs that use verbs.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::{Run, file, mlx5, mlx5_with_input};

const MODES: [&[&str]; 2] = [&["run"], &["run", "--strict"]];

fn shell(options: &[&str], script: &str) -> Run {
    mlx5(&[&["run"], options, &["--", "sh", "-c", script]].concat())
}

#[test]
fn the_status_and_the_streams_are_the_programs() {
    for mode in MODES {
        let script =
            ["-d", "sim", "sh", "-c", r#"cat; echo "$0 $1" >&2; exit 7"#, "--json", "--help"];
        let run = mlx5_with_input(&[mode, &script].concat(), b"in");
        assert_eq!((run.status, &*run.stdout, &*run.stderr), (7, "in", "--json --help\n"));
    }
}

#[test]
fn the_default_model_is_announced_on_standard_error() {
    let run = shell(&[], "true");
    assert_eq!((run.status, &*run.stdout), (0, ""));
    assert_eq!(run.stderr, "mlx5 run: using the software model, sim:cx8,udp, as mlx5_0\n");
}

#[test]
fn signals_reach_the_program_and_end_the_run_as_they_end_it() {
    let signalled = |mode: &[&str], script: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_mlx5"));
        command.args(mode).args(["-d", "sim", "sh", "-c", script]).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
        let pid = rustix::process::Pid::from_child(&child);
        rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
        child.wait().unwrap()
    };
    for mode in MODES {
        assert_eq!(signalled(mode, "echo; exec sleep 60").signal(), Some(libc::SIGTERM));
        let handled = signalled(mode, "trap 'exit 9' TERM; echo; while sleep 0.05; do :; done");
        assert_eq!(handled.code(), Some(9));
    }
}

#[test]
fn a_program_that_cannot_start_gives_a_shells_status() {
    for mode in MODES {
        let run = mlx5(&[mode, &["no-such-program"]].concat());
        assert!(run.status == 127 && run.stderr.contains("cannot run no-such-program"), "{run:?}");
        assert_eq!(mlx5(&[mode, &[&file("not-a-program", "")]].concat()).status, 126);
    }
}

#[test]
fn bad_options_are_refused_before_the_program_starts() {
    let twice = "sim,udp=127.88.3.1:47913";
    let cases: [(&[&str], &str); 4] = [
        (&["--device", "sim:cx9"], "no profile \"cx9\""),
        (&["--device", twice, "--device", twice], "cannot bind"),
        (&["--drop", "0"], "--drop"),
        (&["--pcap", "/no/such/folder/x.pcap"], "cannot write /no/such/folder/x.pcap"),
    ];
    for (options, complaint) in cases {
        let run = shell(options, "echo started");
        assert!(
            run.status == 2 && run.stdout.is_empty() && run.stderr.contains(complaint),
            "{run:?}"
        );
    }
}

#[test]
fn each_device_has_its_files_and_a_link() {
    let script = "cd /; for name in $(ls /sys/class/infiniband); do
            at=/sys/class/infiniband/$name
            echo $(cat $at/device/device $at/ports/1/link_layer $at/ports/1/gid_attrs/types/0) $(ls $at/device/net)
        done
        for node in $(ls /dev/infiniband); do test -c /dev/infiniband/$node && echo node; done
        test -e /sys/class/infiniband/other || rdma link show -j >&2";
    let run = shell(&["-d", "sim:cx7,roce", "-d", " sim:cx5 "], script);
    let expected = "0x1021 Ethernet RoCE v2 lo\n0x1017 InfiniBand IB/RoCE v1 lo\nnode\nnode\n";
    assert_eq!(run.stdout, expected, "{run:?}");
    let links: serde_json::Value = serde_json::from_str(&run.stderr).unwrap();
    assert_eq!((&links[1]["netdev"], &links[1]["port"]), (&"lo".into(), &1.into()));
}

#[test]
fn an_inner_run_has_its_own_options() {
    let inner = format!("'{}' run -d sim -- env", env!("CARGO_BIN_EXE_mlx5"));
    let run = shell(&["--drop", "5"], &inner);
    assert!(run.stderr.contains("using --seed "), "{run:?}");
    assert!(run.stdout.contains("MLX5_RUN_DEVICES=") && !run.stdout.contains("MLX5_RUN_DROP"));
}

#[test]
fn the_library_is_kept_only_where_others_cannot_change_it_and_is_mended() {
    let temporary = Path::new(env!("CARGO_TARGET_TMPDIR")).join("run-folder");
    _ = fs::remove_dir_all(&temporary);
    let run = || {
        let mut command = Command::new(env!("CARGO_BIN_EXE_mlx5"));
        let script = ["run", "-d", "sim", "sh", "-c", "printf %s $LD_PRELOAD"];
        command.args(script).env("TMPDIR", &temporary).env_remove("LD_PRELOAD").output().unwrap()
    };
    let library = String::from_utf8(run().stdout).unwrap();
    fs::write(&library, "cut short").unwrap();
    assert_eq!(run().stderr, b"");
    assert!(fs::read(&library).unwrap().starts_with(b"\x7fELF"));

    let folder = Path::new(&library).parent().unwrap();
    fs::set_permissions(folder, PermissionsExt::from_mode(0o777)).unwrap();
    let refused = run();
    assert_eq!(refused.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&refused.stderr).contains("another user could change"));
    fs::remove_dir_all(&temporary).unwrap();
}
