//! Follows `docs/bring-up.md`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn read(path: &str) -> String {
    fs::read_to_string(in_repository(path)).unwrap()
}

fn blocks(language: &str) -> Vec<String> {
    let guide = read("docs/bring-up.md");
    let fenced = guide.split("```").filter_map(|block| block.strip_prefix(language));
    fenced.map(|block| block.trim().to_owned()).collect()
}

/// The guide leaves lines of output out, but has the others in order.
#[test]
fn each_command_prints_what_the_guide_shows() {
    let transcript = blocks("console").join("\n");
    let steps: Vec<_> = transcript.split("$ mlx5 ").skip(1).collect();
    assert_eq!(steps.len(), 8);
    for step in steps {
        let (arguments, shown) = step.split_once('\n').unwrap();
        let output = Command::new(env!("CARGO_BIN_EXE_mlx5"))
            .args(arguments.split(' '))
            .current_dir(in_repository("tests/bring-up"))
            .output()
            .unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        let mut lines = printed.lines();
        for line in shown.lines() {
            let is_it = |other: &str| other.split_whitespace().eq(line.split_whitespace());
            assert!(lines.any(is_it), "{arguments}: no line `{line}` in\n{printed}");
        }
    }
}
