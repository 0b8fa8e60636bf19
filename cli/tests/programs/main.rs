//! C programs under `mlx5 run`: our own, which are beside this file, and Debian's.
//!
//! It needs `gcc`, `libibverbs-dev`, `librdmacm-dev`, `ibverbs-utils`, `perftest` and `rdmacm-utils`,
//! so it runs only when named: `cargo test --workspace --test programs`.

mod cm;
mod options;

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

const BUILT: &str = env!("CARGO_TARGET_TMPDIR");

static TRAFFIC: LazyLock<String> = LazyLock::new(|| compile("traffic", "traffic", &["-libverbs"]));
static CM: LazyLock<String> = LazyLock::new(|| compile("cm", "cm", &["-libverbs", "-lrdmacm"]));

fn compile(source: &str, name: &str, options: &[&str]) -> String {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/programs/{source}.c"));
    let program = format!("{BUILT}/{name}");
    let mut gcc = Command::new("gcc");
    gcc.args(["-Wall", "-Werror", "-pthread", "-o", &program]).arg(source).args(options);
    assert!(gcc.status().expect("gcc is installed").success());
    program
}

#[derive(Debug)]
struct Run {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

fn run(options: &[&str], program: &[&str]) -> Run {
    let mut command = Command::new(env!("CARGO_BIN_EXE_mlx5"));
    let output = command.arg("run").args(options).arg("--").args(program).output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    Run { status: output.status.code(), stdout, stderr }
}

#[track_caller]
fn passes(options: &[&str], program: &[&str]) -> Run {
    let run = run(options, program);
    assert_eq!(run.status, Some(0), "{program:?} with {options:?}:\n{}{}", run.stdout, run.stderr);
    run
}

#[test]
fn a_program_that_loads_rdma_core_by_hand_gets_ours_and_other_libraries_as_before() {
    compile("loader", "libbeside.so", &["-shared", "-fPIC"]);
    let loader = compile("loader", "loader", &["-Wl,--enable-new-dtags,-rpath,$ORIGIN"]);
    passes(&["-d", "sim", "-d", "sim"], &[&loader, "by_hand"]);
    passes(&[], &[&loader, "other_libraries"]);
}

#[test]
fn a_child_leaves_the_locks_and_events_of_its_parent_alone() {
    passes(&[], &[&TRAFFIC, "busy_parent"]);
}

#[test]
fn a_thread_that_is_cancelled_ends_alone() {
    passes(&["--strict"], &[&TRAFFIC, "cancelled"]);
}

#[test]
fn the_usual_gid_indices_all_work_and_name_an_interface() {
    passes(&["--strict"], &[&TRAFFIC, "addresses"]);
}

#[test]
fn every_export_of_the_installed_librdmacm_is_ours_too() {
    let exports = |library: &str| {
        let listed = Command::new("nm").args(["-D", "--defined-only", library]).output().unwrap();
        let text = String::from_utf8(listed.stdout).unwrap();
        let names = text.lines().filter_map(|line| line.split_once(" T ")?.1.split('@').next());
        Vec::from_iter(names.map(String::from))
    };
    let installed = Command::new("gcc").arg("-print-file-name=librdmacm.so").output().unwrap();
    let mut theirs = exports(String::from_utf8(installed.stdout).unwrap().trim());
    assert!(theirs.len() > 60, "{theirs:?}");
    let ours = exports(passes(&[], &["printenv", "LD_PRELOAD"]).stdout.trim());
    theirs.retain(|name| !ours.contains(name));
    assert_eq!(theirs, ["rpoll", "rselect"], "these two are harmless without an rsocket");
}
