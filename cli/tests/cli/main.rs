//! The `mlx5` program, run as users run it.

mod bring_up;
mod caps;
mod decode;
mod devices;
mod perf;
mod prm;
mod probe;
mod run;
mod selftest;
mod serve;
mod wire;

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::Value;

/// What one run of the program gave.
#[derive(Debug)]
struct Run {
    status: i32,
    stdout: String,
    stderr: String,
}

impl Run {
    fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("no JSON: {self:?}"))
    }

    /// Whether a line of the output has these words, however they are spaced.
    fn has_line(&self, words: &str) -> bool {
        self.stdout.lines().any(|line| line.split_whitespace().eq(words.split_whitespace()))
    }
}

fn mlx5(args: &[&str]) -> Run {
    mlx5_with_input(args, b"")
}

/// `input` must fit in a pipe's buffer.
fn mlx5_with_input(args: &[&str], input: &[u8]) -> Run {
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(input).unwrap();
    drop(writer);
    let output = Command::new(env!("CARGO_BIN_EXE_mlx5"))
        .args(args)
        .stdin(Stdio::from(reader))
        .output()
        .unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Run { status: output.status.code().unwrap(), stdout, stderr }
}

/// Writes a scratch file and returns its path. Each test uses names of its own.
fn file(name: &str, contents: impl AsRef<[u8]>) -> String {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    std::fs::write(&path, contents).unwrap();
    path.display().to_string()
}
