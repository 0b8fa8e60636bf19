//! Comparing layouts.

use crate::{header, schema};

fn diff(old: &str, new: &str) -> Vec<String> {
    let (old, new) = (schema(old), schema(new));
    let changes = old.diff(&new);
    changes
        .iter()
        .map(|change| {
            format!("{} {}.{}", change.kind, change.layout(), change.field().unwrap_or(""))
        })
        .collect()
}

#[test]
fn every_kind_of_change() {
    let old = "layout a: 64 { 0 gone: u4; 4 old: u4; 8 walks: u8; 16 _: u16; 32 grows: u8; 40 _: u24; } layout b: 0 {}";
    let new = "layout a: 96 { 0 _: u4; 4 new: u4; 8 _: u8; 16 walks: u8; 24 _: u8; 32 grows: u32; 64 fresh: u32; } layout c: 0 {}";
    let expected = [
        "resized a.",
        "removed a.gone",
        "renamed a.new",
        "moved a.walks",
        "resized a.grows",
        "added a.fresh",
        "removed b.",
        "added c.",
    ];
    assert_eq!(diff(old, new), expected);
}

#[test]
fn types_padding_and_second_views_are_no_difference() {
    let ours = schema(
        "enum e: u8 {} layout a: 160 { 0 x: e; 8 y: u8 as log2; 16 _: u16; 32 gid: u128; alias 0 xy: u16; }",
    );
    let theirs = header(
        "struct mlx5_ifc_a_bits { u8 x[8]; u8 y[8]; u8 reserved_at_10[8]; u8 reserved_at_18[8]; u8 gid[16][8]; };",
    );
    assert!(ours.diff(theirs.schema()).is_empty());
}

#[test]
fn a_new_arm_of_a_nameless_union_is_a_difference() {
    let with = |arms| {
        header(&format!("struct mlx5_ifc_a_bits {{ union {{ u8 x[32]; {arms} }}; }};"))
            .schema()
            .clone()
    };
    let (old, new) = (with(""), with("u8 y[16];"));
    assert_eq!(old.diff(&new).iter().map(|change| change.field()).collect::<Vec<_>>(), [Some("y")]);
}
