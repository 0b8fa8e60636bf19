//! `mlx5 sim serve`, without a guest. `tests/guest/run` has one.

use std::io::{BufRead, BufReader};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{self, Command, Stdio};
use std::{env, fs};

use crate::{file, mlx5};

#[test]
fn it_ends_when_its_client_hangs_up_and_removes_the_socket() {
    let socket = env::temp_dir().join(format!("mlx5-{}.sock", process::id()));
    let mut server = Command::new(env!("CARGO_BIN_EXE_mlx5"))
        .args(["sim", "serve", "--profile", "cx6"])
        .arg(&socket)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut log = BufReader::new(server.stderr.take().unwrap()).lines();
    assert!(log.next().unwrap().unwrap().contains("a model of cx6 listens"));
    drop(UnixStream::connect(&socket).unwrap());

    let output = server.wait_with_output().unwrap();
    assert_eq!(output.stdout, b"0: violations: 0; objects left: none\n");
    assert!(output.status.success() && !socket.exists());
}

#[test]
fn bad_arguments_are_named_and_overwrite_nothing() {
    let taken = file("serve-taken", "mine");
    let nowhere = Path::new(&taken).join("card.sock").display().to_string();
    for (args, cause) in [
        (&[&*taken][..], "exists"),
        (&[&nowhere], "cannot listen"),
        (&["--profile", "cx9", &nowhere], "cx9"),
    ] {
        let run = mlx5(&[&["sim", "serve"], args].concat());
        assert!(run.status == 2 && run.stderr.contains(cause), "{run:?}");
    }
    assert_eq!(fs::read_to_string(taken).unwrap(), "mine");
}
