//! Reading bytes through layouts known only at run time.

use mlx5_codegen::Schema;

use crate::{header, schema};

const LAYOUTS: &str = "
    enum colour: u4 { red = 1 }
    layout inner: 32 { 0 _: u16; 16 size: u16 as bytes; }
    layout a: 96 { 0 colour: colour; 4 depth: u4 as log2; 8 _: u8; 16 id: [u8; 2]; 32 pair: [inner; 2]; 96 tail: [u32]; }";

fn read(schema: &Schema, bytes: &[u8]) -> Vec<String> {
    let values = schema.values(schema.layout("a").unwrap(), bytes).unwrap();
    values.iter().map(|value| format!("{}={value}", value.path)).collect()
}

#[test]
fn nested_fields_get_paths_and_a_cut_field_is_left_out() {
    let bytes = [0x13, 0, 0xab, 0xcd, 0, 0, 0, 1, 0, 0, 1, 0, 0, 0, 0, 42, 9];
    let expected = [
        "colour=RED (0x1)",
        "depth=3 (8)",
        "id=0xabcd",
        "pair[0].size=1 bytes",
        "pair[1].size=256 bytes",
        "tail[0]=0x2a",
    ];
    assert_eq!(read(&schema(LAYOUTS), &bytes), expected);
    assert_eq!(read(&schema(LAYOUTS), &bytes[..7]), expected[..3]);
}

#[test]
fn unnamed_bits_are_found_in_nested_layouts_and_past_the_end() {
    let schema = schema(LAYOUTS);
    let unnamed =
        |layout, bytes: &[u8]| schema.unnamed_bits(schema.layout(layout).unwrap(), bytes).unwrap();
    assert_eq!(unnamed("a", &[0xff, 0x81, 0xff, 0xff, 0x40, 0, 0xff, 0xff]), [8, 15, 33]);
    assert_eq!(unnamed("inner", &[0, 0, 0, 1, 0x80]), [32]);
}

#[test]
fn a_header_replaces_a_layout_but_keeps_its_types() {
    let mut schema = schema(LAYOUTS);
    schema.extend(
        header("struct mlx5_ifc_a_bits { u8 colour[4]; u8 reserved_at_4[4]; u8 fresh[0x18]; };")
            .schema()
            .clone(),
    );
    assert_eq!(read(&schema, &[0x10, 0, 0, 5]), ["colour=RED (0x1)", "depth=0", "fresh=5"]);
}

#[test]
fn a_layout_that_names_one_more_bit_keeps_the_other_fields() {
    let mut extended = schema(LAYOUTS);
    extended.extend(schema("layout a: 32 { 0 _: u9; 9 fresh: u1; 10 _: u22; }"));
    let expected = ["colour=RED (0x1)", "depth=0", "fresh=1", "id=5"];
    assert_eq!(read(&extended, &[0x10, 0x40, 0, 5, 0, 0, 0, 1]), expected);
}

#[test]
fn unions_that_multiply_are_refused() {
    let level = |level| format!("union u{level}x: 32 {{ l: u{0}x; r: u{0}x; }}", level + 1);
    let schema = schema(&((0..60).map(level).collect::<String>() + "union u60x: 32 {}"));
    assert!(
        schema.values(&schema.layouts()[0], &[0; 4]).unwrap_err().to_string().contains("limit")
    );
}
