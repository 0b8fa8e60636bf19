//! Each Rust block of the manual is a test here, named after its page and line. No block escapes.

use std::fs;

use mlx5_manual::{Block, PAGES, in_checkout};

include!(concat!(env!("OUT_DIR"), "/blocks.rs"));

/// The tags of blocks that are not Rust.
const OTHERS: &[&str] = &["", "c", "console", "json", "prm", "python", "sh", "text", "toml"];

fn looks_like_rust(line: &str) -> bool {
    let line = line.trim();
    let starts = |words: &[&str]| words.iter().any(|word| line.starts_with(word));
    line.ends_with(")?;")
        || (starts(&["use ", "let "]) && line.ends_with(';'))
        || (starts(&["fn ", "pub fn ", "async fn "]) && line.ends_with('{'))
}

/// Why the compiler would not see this block, if that is so.
fn escape(&Block { tag, text, .. }: &Block) -> Option<String> {
    if let Some(path) = tag.strip_prefix("rust from=") {
        let is_there = fs::read_to_string(in_checkout(path)).is_ok_and(|file| file.contains(text));
        (!is_there || !path.ends_with(".rs")).then(|| format!("it is no part of {path}"))
    } else if OTHERS.contains(&tag) {
        let line = text.lines().find(|line| looks_like_rust(line))?;
        Some(format!("it has the line `{line}`, and is not tagged `rust`"))
    } else {
        (tag != "rust")
            .then(|| format!("its tag is not `rust`, `rust from=FILE` or one of {OTHERS:?}"))
    }
}

#[test]
fn no_block_escapes_the_compiler() {
    let blocks = PAGES.iter().flat_map(|page| page.blocks.iter().map(move |it| (page.path, it)));
    let faults =
        blocks.filter_map(|(path, it)| Some(format!("{path}:{}: {}", it.line, escape(it)?)));
    assert_eq!(Vec::from_iter(faults), [""; 0]);
}

#[test]
fn each_way_of_escaping_is_seen() {
    for (tag, text) in [
        ("rust,ignore", "1"),
        ("rs", "1"),
        ("", "let x = 1;"),
        ("text", "qp.post(request)?;"),
        ("rust from=tests/manual/src/lib.rs", "fn that_is_not_there() {}"),
        ("rust from=README.md", "mlx5"),
    ] {
        assert!(escape(&Block { line: 1, tag, text }).is_some(), "{tag}: {text}");
    }
}

#[test]
fn the_pages_were_found() {
    for path in ["README.md", "docs/testing.md", "driver/README.md", "tests/peer/README.md"] {
        assert!(PAGES.iter().any(|page| page.path == path), "{path}");
    }
}
