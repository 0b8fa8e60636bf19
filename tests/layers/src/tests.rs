//! The checks on the repository, and on planted mistakes.

use std::path::Path;
use std::sync::LazyLock;

use crate::{Files, Order, foreign_paths, layering, read, stray_unsafe};

/// Cargo runs a test in the folder of its crate.
static REPOSITORY: LazyLock<Files> = LazyLock::new(|| read(Path::new("../..")).unwrap());

#[track_caller]
fn none(findings: Vec<String>) {
    assert!(findings.is_empty(), "\n{}\n", findings.join("\n"));
}

#[test]
fn the_driver_keeps_to_its_layers() {
    none(layering(&REPOSITORY, "mlx5", "driver/src", Order::Layers));
}

#[test]
fn the_model_keeps_to_its_layers() {
    none(layering(&REPOSITORY, "mlx5_sim", "sim/src", Order::Layers));
}

#[test]
fn the_other_crates_have_no_cycle() {
    let roots = REPOSITORY.keys().filter_map(|file| {
        let file = file.to_str()?;
        file.strip_suffix("/src/lib.rs").or(file.strip_suffix("/src/main.rs"))
    });
    // The public types of `codegen` and `prm` refer to each other, as a layout and its fields do.
    let apart = ["driver", "sim", "codegen", "prm"];
    let others = Vec::from_iter(roots.filter(|folder| !apart.contains(folder)));
    assert!(others.contains(&"decode") && others.contains(&"cli"), "{others:?}");
    let check = |folder| {
        layering(&REPOSITORY, &format!("mlx5_{folder}"), &format!("{folder}/src"), Order::Any)
    };
    none(others.into_iter().flat_map(check).collect());
}

#[test]
fn no_module_comes_from_another_folder() {
    none(foreign_paths(&REPOSITORY));
}

#[test]
fn only_the_listed_files_have_unsafe() {
    let lines = include_str!("../unsafe.txt").lines();
    let allowed: Vec<_> = lines.filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
    none(stray_unsafe(&REPOSITORY, &allowed));
}

/// The findings on a sound crate, once each text is added to its file.
fn planted(additions: &[(&str, &str)]) -> Vec<String> {
    planted_in(Order::Layers, additions)
}

fn planted_in(order: Order, additions: &[(&str, &str)]) -> Vec<String> {
    let sound = [
        (
            "lib.rs",
            "mod low; mod mid; pub mod top; pub use top::{Top, Top as Renamed}; pub use top::inner::*;",
        ),
        ("low.rs", "pub struct Low;"),
        (
            "mid/mod.rs",
            "mod a; mod b; mod c; pub use a::A; use c::*; struct Mid(crate::low::Low, b::B);",
        ),
        ("mid/a.rs", "pub struct A(super::Mid); pub const ONE: u8 = 1;"),
        ("mid/b.rs", "pub struct B(super::A);"),
        ("mid/c.rs", "pub fn make() -> super::b::B {}"),
        (
            "top.rs",
            "pub struct Top(crate::mid::A); pub use crate::low::Low; pub mod inner { pub fn deep() {} }",
        ),
    ];
    let files = sound.map(|(file, text)| {
        let added = additions.iter().filter(|(name, _)| *name == file).map(|(_, text)| *text);
        (Path::new("src").join(file), format!("{text}\n{}", added.collect::<String>()))
    });
    layering(&files.into(), "own", "src", order)
}

#[test]
fn an_upward_import_is_found_however_it_is_written() {
    for text in [
        "use crate::top::Top;",
        "use crate::{low::Low, top::{self as t}};",
        "use crate::top::*;",
        "use crate::r#top::Top;",
        "use crate::top::Low;",
        "use crate::Top;",
        "use super::Renamed as Other;",
        "use crate as all; fn f(_: all::Top) {}",
        "fn f() { crate::deep() }",
        "fn f() -> Vec<*const super::top::Top> {}",
        "struct S { field: crate::Top }",
        "struct S(pub (crate::Top, u8));",
        "fn f() { let _ = <crate::Top as Default>::default(); }",
        "fn f() { assert!(matches!(x, crate::top::Top(_))); }",
        "macro_rules! m { () => { $crate::Top }; }",
        "macro_rules! m { () => { use $crate::{Top}; }; }",
        "#[cfg(test)] mod tests { use super::super::Top; }",
        "#[cfg(test)] fn f() { own::Top::new() }",
    ] {
        let expected = ["src/low.rs:2: `low` imports `top`, which is above it"];
        assert_eq!(planted(&[("low.rs", text)]), expected, "{text}");
    }
    assert_eq!(
        planted(&[("low.rs", "use super::*;")]),
        ["src/low.rs:2: `low` imports all of lib.rs"]
    );
}

#[test]
fn what_imports_nothing_from_above_passes() {
    for text in [
        "",
        "/// See [`crate::top::Top`].\nconst TEXT: &str = \"crate::top\"; // crate::top",
        "use std::top::Top; fn f(top: u8, c: u8) { top.make(); }",
        "pub(in crate::top) fn f() -> impl Sized + use<> {}",
        "mod tests { use super::*; use self::*; fn f() { A::new(); } }",
    ] {
        none(planted(&[("mid/a.rs", text)]));
    }
}

#[test]
fn a_cycle_within_a_layer_is_found() {
    let pair = "a cycle: `mid::a` imports `mid::b` at src/mid/a.rs:2, \
                and `mid::b` imports `mid::a` at src/mid/b.rs:1";
    assert_eq!(planted(&[("mid/a.rs", "use crate::mid::b::B;")]), [pair]);
    for text in ["use super::make;", "use super::*; fn f() { make(); }"] {
        let [triangle] = &planted(&[("mid/a.rs", text)])[..] else { panic!("{text}") };
        assert_eq!(triangle.matches(" imports ").count(), 3, "{triangle}");
    }
    let nested = "mod x { use super::y::Y; pub struct X; } mod y { pub struct Y(super::x::X); }";
    assert!(
        planted(&[("mid/c.rs", nested)])[0].starts_with("a cycle: `mid::c::x` imports `mid::c::y`")
    );
}

#[test]
fn without_layers_only_a_cycle_is_found() {
    let found = planted_in(Order::Any, &[("low.rs", "use crate::Top;")]);
    assert!(found[0].starts_with("a cycle: `low` imports `top` at src/low.rs:2"), "{found:?}");
    let beside =
        [("lib.rs", "mod last { pub struct Last; }"), ("low.rs", "use crate::last::Last;")];
    none(planted_in(Order::Any, &beside));
    assert_eq!(planted(&beside).len(), 1);
}

#[test]
fn a_path_into_another_folder_is_found() {
    let count = |text: &str| foreign_paths(&[("a/tests/b.rs".into(), text.into())].into()).len();
    let foreign = [
        r#"#[path = "../common/mod.rs"] mod common;"#,
        r#"#[cfg_attr(unix, path = "/x.rs")] mod x;"#,
        r#"#[path = ".."] mod up { mod x; }"#,
        r#"include!("../x.rs");"#,
    ];
    let fine = [
        r#"#[path = "beside.rs"] mod x;"#,
        r#"fn f() { let path = "../x"; }"#,
        r#"include!(concat!(env!("OUT_DIR"), "/x.rs"));"#,
    ];
    assert_eq!((foreign.map(count), fine.map(count)), ([1; 4], [0; 3]));
}

#[test]
fn unsafe_must_match_the_list() {
    let check =
        |text: &str, allowed| stray_unsafe(&[("a/src/b.rs".into(), text.into())].into(), allowed);
    let stray = "a/src/b.rs:1: has `unsafe`, but is not in tests/layers/unsafe.txt";
    for text in [
        "fn f() { unsafe { g() } }",
        "unsafe impl Send for A {}",
        "#[unsafe(no_mangle)] fn f() {}",
        "macro_rules! m { () => { unsafe {} }; }",
    ] {
        assert_eq!(check(text, &[]), [stray]);
        assert_eq!(check(text, &["a/src/b"])[0], stray);
        none(check(text, &["a/src/b.rs"]));
        none(check(text, &["a/src/"]));
    }
    let stale = ["a/src/b.rs: is in tests/layers/unsafe.txt, but has no `unsafe`"];
    assert_eq!(check("/// Not unsafe.\nconst A: &str = \"unsafe\";", &["a/src/b.rs"]), stale);
}
