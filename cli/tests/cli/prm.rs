//! `mlx5 prm`.

use std::process::{Command, Stdio};

use serde_json::json;

use crate::{file, mlx5, mlx5_with_input};

const HEADER: &str =
    "struct mlx5_ifc_a_bits {\n\tu8 x[0x8];\n\tu8 reserved_at_8[0x17];\n\tu8 enabled[0x1];\n};\n";

#[test]
fn show_takes_a_layout_with_or_without_a_source() {
    let run = mlx5(&["prm", "show", "cmd_hca_cap"]);
    assert!(
        run.has_line("0x88 0x10[23:16] log_max_qp_sz u8 as log2 Most WQEs in a work queue."),
        "{run:?}"
    );
    assert_eq!(run.stdout, mlx5(&["prm", "show", "builtin", "mlx5_ifc_cmd_hca_cap_bits"]).stdout);
    assert!(mlx5(&["prm", "show", "mtu"]).has_line("0x5 bytes_4096"));

    let unknown = mlx5(&["prm", "show", "hca_cap_2"]);
    assert_eq!(
        (unknown.status, &*unknown.stderr),
        (2, "error: no layout is named `hca_cap_2`; similar names: cmd_hca_cap_2\n")
    );
}

#[test]
fn show_gives_codes_counts_and_splits() {
    let run = mlx5(&["prm", "show", "wq", "umem", "initial_seg"]);
    for words in ["i4 as log2(strides) - 9", "[mtt] count num_of_mtt", "u52 as bytes / 4096"] {
        assert!(run.stdout.contains(words), "{words}: {run:?}");
    }
    let shown = mlx5(&["prm", "show", "--json", "umem", "dctc"]).json();
    let tail = &shown["layouts"][0]["fields"][4];
    assert_eq!((&tail["type"], &tail["counted_by"]), (&json!("[mtt]"), &json!("num_of_mtt")));
    let parts = ["dp_ordering_1", "dp_ordering_0"];
    let split = json!([{"name": "dp_ordering", "type": "dp_ordering", "parts": parts}]);
    assert_eq!(shown["layouts"][1]["splits"], split);
}

#[test]
fn a_header_reads_the_same_however_it_was_saved() {
    let show = |text: &[u8]| mlx5_with_input(&["prm", "show", "-", "--json"], text).json();
    let clean = show(HEADER.as_bytes());
    let field = &clean["layouts"][0]["fields"][1];
    assert_eq!(
        [&field["name"], &field["bit_offset"], &field["bit_width"]],
        [&json!("enabled"), &json!(31), &json!(1)]
    );
    assert_eq!(show(format!("\u{feff}{}", HEADER.replace('\n', "\r\n")).as_bytes()), clean);
    assert_eq!(show(format!("// Old line ends.\n{HEADER}").replace('\n', "\r").as_bytes()), clean);
    assert_eq!(show(HEADER.replace('\t', "\u{a0}").as_bytes()), clean);
    assert_eq!(show(&[b"/* Latin-1: \xa9 */", HEADER.as_bytes()].concat()), clean);
    let utf16 = format!("\u{feff}{HEADER}");
    assert_eq!(show(&Vec::from_iter(utf16.encode_utf16().flat_map(u16::to_le_bytes))), clean);
    assert_eq!(show(format!("```c\n{HEADER}```\n").as_bytes()), clean);
    assert_eq!(show(format!("> {}", HEADER.replace('\n', "\n> ")).as_bytes()), clean);
}

#[test]
fn a_patch_a_web_page_or_nothing_is_refused_as_such() {
    let patch = format!("+{}", HEADER.replace('\n', "\n+"));
    for (text, cause) in [
        (patch, "a patch"),
        (format!("<!DOCTYPE html>\n{HEADER}"), "a web page"),
        ("\n".into(), "is empty"),
    ] {
        let run = mlx5_with_input(&["prm", "lint"], text.as_bytes());
        assert!(run.status == 2 && run.stderr.contains(cause), "{run:?}");
    }
}

#[test]
fn input_past_a_limit_is_refused_by_the_limits_name() {
    let link = |n| format!("struct mlx5_ifc_a{}_bits {{ struct mlx5_ifc_a{n}_bits x; }};\n", n + 1);
    let chain = HEADER.replace("_a_", "_a0_") + &(0..64).map(link).collect::<String>();
    for (name, text, limit) in [
        ("long.h", " ".repeat((16 << 20) + 1), "16 MiB"),
        ("deep.h", chain, "64 levels"),
        ("large.h", HEADER.replace("0x17", "0x1000000"), "16 Mbit"),
        ("large.prm", "layout a: 0x1000020 { 0 _: u32; }".into(), "16 Mbit"),
    ] {
        let path = file(name, text);
        for command in ["show", "lint"] {
            let run = mlx5(&["prm", command, &path]);
            assert!(run.status == 2 && run.stderr.contains(limit), "{command} {name}: {run:?}");
        }
    }
}

#[test]
fn the_picture_has_a_row_for_each_dword() {
    let run = mlx5_with_input(&["prm", "show", "-", "--picture"], HEADER.as_bytes());
    let rows: Vec<_> = run.stdout.lines().skip(3).take(2).collect();
    let drawn = format!("  0x00 |           x           |{}|0 |", ".".repeat(68));
    assert_eq!(rows, [&*drawn, "         0 enabled"]);
}

#[test]
fn lint_tells_clean_from_faulty_from_unreadable() {
    let lint = |text: &str| mlx5_with_input(&["prm", "lint", "--json"], text.as_bytes());
    assert_eq!((lint(HEADER).status, lint(HEADER).json()), (0, json!({"findings": []})));
    let faulty = lint(&HEADER.replace("at_8", "at_9"));
    let finding = &faulty.json()["findings"][0];
    assert_eq!(
        (faulty.status, &finding["field"], &finding["line"]),
        (1, &json!("reserved_at_9"), &json!(3))
    );
    assert_eq!(lint("layout a: 32 { 0 x: u31; }").status, 1);
    assert_eq!(lint("a shopping list").status, 2);
    assert_eq!(mlx5(&["prm", "lint", "/no/such/file.h"]).status, 2);
    assert_eq!(mlx5(&["prm", "lint", "builtin"]).status, 0);
}

#[test]
fn an_import_diffs_clean_and_an_edit_does_not() {
    let header = file("import.h", HEADER);
    let imported = file("import.prm", mlx5(&["prm", "import", &header, "a"]).stdout);
    assert_eq!(mlx5(&["prm", "diff", &header, &imported]).status, 0);

    let edited = mlx5_with_input(
        &["prm", "diff", &imported, "-"],
        HEADER.replace("enabled", "on").as_bytes(),
    );
    assert!(
        edited.status == 1 && edited.has_line("renamed on was enabled; u1 at 0x1f"),
        "{edited:?}"
    );
    assert_eq!(mlx5(&["prm", "diff", "builtin", &header, "--common"]).status, 0);
}

#[test]
fn a_diff_starts_with_the_fields_that_the_sides_put_differently() {
    let old = file(
        "order-old.prm",
        "layout gone: 32 { 0 x: u32; } layout a: 32 { 0 x: u32; } layout b: 32 { 0 w: u8; 8 y: u24; }",
    );
    let new =
        file("order-new.prm", "layout a: 32 { 0 _: u32; } layout b: 32 { 0 y: u24; 24 _: u8; }");
    let text = mlx5(&["prm", "diff", &old, &new]).stdout;
    let starts: Vec<_> = text.lines().filter_map(|line| line.split_whitespace().next()).collect();
    assert_eq!(starts, ["b", "moved", "Other", "a", "removed", "b", "removed", "gone:"]);
    assert_eq!(mlx5(&["prm", "diff", "--json", &old, &new]).json()["changes"][0]["kind"], "moved");
}

#[test]
fn control_characters_in_a_file_never_reach_the_terminal() {
    let prm = file("escape.prm", "/// \x1b[2J\nlayout a: 32 { 0 x: u32; }");
    let broken = file("escape-broken.prm", "layout a: 32 { 0 x: u31; } // \x1b[2J");
    let header =
        file("escape.h", format!("struct mlx5_ifc_b\u{9b}_bits {{ u8 x\u{9b}[31]; }};\n{HEADER}"));
    for source in [prm, broken, header] {
        for args in [&["show"][..], &["show", "-p"], &["lint"], &["import"], &["diff", "builtin"]] {
            let run = mlx5(&[&["prm"], args, &[&source]].concat());
            assert!(!(run.stdout + &run.stderr).contains(['\x1b', '\u{9b}']), "{args:?} {source}");
        }
    }
}

#[test]
fn a_closed_pipe_ends_the_program_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = Command::new(env!("CARGO_BIN_EXE_mlx5"))
        .args(["prm", "show"])
        .stdout(Stdio::from(writer))
        .output()
        .unwrap();
    assert_eq!((output.status.code(), &*output.stderr), (Some(0), &b""[..]));
}
