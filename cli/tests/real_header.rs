//! Holds `mlx5 prm` against the C compiler, on the header that `MLX5_IFC_HEADER` names.
//!
//! Run with `cargo test -p mlx5-cli --test real_header`; `docs/layout-tools.md` says where to get one.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{env, fs};

use serde_json::Value;

const PRELUDE: &str = "#include <stddef.h>\n#include <stdint.h>\ntypedef uint8_t u8;\n\
    #define BIT(n) (1ul << (n))\n#define BIT_ULL BIT\n#define UCS_BIT BIT\n#define GENMASK(h, l) 0\n\
    #define DECLARE_FLEX_ARRAY(t, n) struct { struct {} __empty_##n; t n[]; }\n";

fn header() -> PathBuf {
    let path = env::var_os("MLX5_IFC_HEADER").expect("set MLX5_IFC_HEADER to an mlx5_ifc.h");
    Path::new(&path).canonicalize().expect("MLX5_IFC_HEADER must be an absolute path")
}

fn scratch(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(name)
}

fn succeed(command: &mut Command) -> Output {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(
        output.status.success(),
        "{command:?}\n{:.4000}",
        String::from_utf8_lossy(&output.stderr)
    );
    output
}

fn prm(subcommand: &str, paths: &[&Path]) -> Value {
    let output = Command::new(env!("CARGO_BIN_EXE_mlx5"))
        .args(["prm", subcommand, "--json"])
        .args(paths)
        .output()
        .unwrap();
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

fn list<'a>(value: &'a Value, key: &str) -> &'a [Value] {
    value[key].as_array().unwrap()
}

/// The name of each layout in the header's text, with its C type and its `reserved_at_` members.
///
/// Relies on upstream's formatting, so as to share nothing with the reader under test.
fn definitions(text: &str) -> Vec<(&str, &str, Vec<&str>)> {
    let mut found = Vec::new();
    let (mut open, mut nested) = (false, false);
    for line in text.lines() {
        if let Some(c_type) = line
            .trim_end()
            .strip_suffix('{')
            .map(str::trim_end)
            .filter(|start| start.ends_with("_bits"))
        {
            let tag = c_type.split_whitespace().last().unwrap().trim_end_matches("_bits");
            found.push((
                tag.trim_start_matches("mlx5_ifc_").trim_start_matches("uct_ib_mlx5_"),
                c_type,
                Vec::new(),
            ));
            (open, nested) = (true, false);
        } else if line.starts_with('}') {
            open = false;
        } else if line.contains(['{', '}']) {
            nested = line.contains('{') || !line.starts_with("\t}");
        } else if let Some(at) = line.find("reserved_at_").filter(|_| open && !nested) {
            found.last_mut().unwrap().2.extend(line[at..].split_once('[').map(|(name, _)| name));
        }
    }
    found
}

#[test]
fn every_size_offset_and_misnamed_reserve_is_the_compilers() {
    let header = header();
    let text = fs::read_to_string(&header).unwrap();
    let (shown, linted) = (prm("show", &[&header]), prm("lint", &[&header]));
    let layouts: HashMap<_, _> = list(&shown, "layouts")
        .iter()
        .map(|layout| (layout["name"].as_str().unwrap(), layout))
        .collect();
    let flagged: BTreeSet<_> = list(&linted, "findings")
        .iter()
        .map(|finding| (finding["layout"].as_str(), finding["field"].as_str()))
        .collect();

    let mut claims = Vec::new();
    for (name, c_type, reserves) in definitions(&text) {
        let layout = layouts.get(name).unwrap_or_else(|| panic!("`{name}` is not shown"));
        claims.push(format!("sizeof({c_type}) == {}", layout["bits"]));
        for field in list(layout, "fields") {
            claims.push(format!(
                "offsetof({c_type}, {}) == {}",
                field["name"].as_str().unwrap(),
                field["bit_offset"]
            ));
        }
        for reserve in reserves {
            let Ok(offset) = u32::from_str_radix(&reserve["reserved_at_".len()..], 16) else {
                continue;
            };
            let relation = if flagged.contains(&(Some(name), Some(reserve))) { "!=" } else { "==" };
            claims.push(format!("offsetof({c_type}, {reserve}) {relation} {offset}"));
        }
    }
    assert!(claims.len() > 1000, "this is no real header");

    let body: String = text
        .lines()
        .filter(|line| !line.starts_with("#include <"))
        .flat_map(|line| [line, "\n"])
        .collect();
    let assertions: String =
        claims.iter().map(|claim| format!("_Static_assert({claim}, \"\");\n")).collect();
    let source = scratch("real_header.c");
    fs::write(&source, [PRELUDE, &body, &assertions].concat()).unwrap();
    succeed(
        Command::new("cc")
            .args(["-w", "-fsyntax-only", "-iquote"])
            .arg(header.parent().unwrap())
            .arg(source),
    );
    println!("{} claims hold", claims.len());
}

#[test]
fn all_of_it_imports_compiles_and_differs_only_where_reported() {
    let (header, package) = (header(), scratch("imported"));
    fs::create_dir_all(package.join("src")).unwrap();
    let (import, imported) = (prm("import", &[&header]), package.join("all.prm"));
    fs::write(&imported, import["prm"].as_str().unwrap()).unwrap();

    let subject = |entry: &Value| (entry["layout"].clone(), entry["field"].clone());
    for change in list(&prm("diff", &[&header, &imported]), "changes") {
        assert!(
            list(&import, "omissions").iter().any(|omission| subject(omission) == subject(change)),
            "{change}"
        );
    }

    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let manifest = format!(
        "[workspace]\n[package]\nname = \"imported\"\nedition = \"2024\"\n\
         [dependencies]\nmlx5-prm.path = {:?}\n[build-dependencies]\nmlx5-codegen.path = {:?}\n",
        root.join("prm"),
        root.join("codegen"),
    );
    fs::write(package.join("Cargo.toml"), manifest).unwrap();
    fs::write(
        package.join("build.rs"),
        r#"fn main() { mlx5_codegen::Build::new().file("all.prm").compile("all.rs"); }"#,
    )
    .unwrap();
    fs::write(
        package.join("src/lib.rs"),
        r#"#![deny(warnings)] include!(concat!(env!("OUT_DIR"), "/all.rs"));"#,
    )
    .unwrap();
    succeed(
        Command::new(env!("CARGO"))
            .args(["check", "--offline", "--target-dir", "target"])
            .current_dir(package),
    );
}
