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

const CODED: &str = "
    enum colour: u4 { red = 1, blue = 9 }
    layout a: 64 {
        0 log_count: u4; 4 wait: u4 as log2(ns) - 12 or none; 8 colours: [u8 as set(colour); 2];
        24 step: i8; 32 high: u4; 36 _: u12; 48 low: u8; 56 n: u8; 64 tail: [u16] count n;
        alias 0 count: i4 as log2(strides) - 9;
        split size: u12 as bytes / 16 = high, low;
    }";

#[test]
fn coded_values_show_what_they_stand_for() {
    let schema = schema(CODED);
    let bytes = [0xf0, 0x03, 0x02, 0xfe, 0x10, 0, 0x02, 1, 0, 7, 0, 8];
    let expected = [
        "log_count=15 (256 strides)",
        "wait=0 (none)",
        "colours[0]=3 (bit 0 | RED)",
        "colours[1]=2 (BLUE)",
        "step=0xfe (-2)",
        "high=1",
        "low=2",
        "n=1",
        "tail[0]=7",
    ];
    assert_eq!(read(&schema, &bytes), expected);

    let splits = |bytes| -> Vec<_> {
        let values = schema.values_and_splits(&schema.layouts()[0], bytes).unwrap();
        let splits = values.iter().filter(|value| value.is_split());
        splits.map(|value| format!("{}={value}", value.path)).collect()
    };
    assert_eq!(splits(&bytes), ["size=0x102 (4128 bytes)"]);
    assert_eq!(splits(&bytes[..6]), [""; 0]);
}

#[test]
fn a_type_is_spelt_as_it_was_declared() {
    let schema = schema(CODED);
    let layout = &schema.layouts()[0];
    for field in layout.named_fields() {
        assert!(CODED.contains(&format!(" {}: {}", field.name, field.type_text())), "{field:?}");
    }
    assert_eq!(layout.splits[0].type_text(), "u12 as bytes / 16");
}

#[test]
fn a_header_keeps_codes_counts_and_the_splits_whose_parts_stay() {
    let extended = |low: &str| {
        let mut schema = schema(CODED);
        let text = format!(
            "struct mlx5_ifc_a_bits {{ u8 log_count[4]; u8 reserved_at_4[0x2c]; {low} u8 n[8]; u8 tail[][16]; }};"
        );
        schema.extend(header(&text).schema().clone());
        schema
    };
    let values = read(&extended("u8 low[8];"), &[0x10, 0, 0, 0, 0, 0, 0, 1, 0, 7, 0, 8]);
    assert_eq!([&values[0], values.last().unwrap()], ["log_count=1 (1024 strides)", "tail[0]=7"]);
    let splits = |low| extended(low).layouts()[0].splits.len();
    assert_eq!(["u8 low[8];", "u8 low[4]; u8 other[4];"].map(splits), [1, 0]);
}
