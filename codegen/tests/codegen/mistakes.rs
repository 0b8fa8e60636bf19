//! Each kind of mistake in a `.prm` file is refused, at its line and with its bits.

use std::path::Path;

use mlx5_codegen::{Build, Schema, Source, limits};
use proptest::prelude::*;

use crate::{schema, seeded};

#[track_caller]
fn refused(text: &str, line: usize, message: &str) {
    let error = Schema::parse(&[Source::new("test.prm", text)]).expect_err("a mistake compiled");
    let [only] = error.diagnostics() else { panic!("not one mistake:\n{error}") };
    assert!(only.message().contains(message), "{error}");
    assert_eq!(only.location().unwrap().to_string(), format!("test.prm:{line}"), "{error}");
}

#[test]
fn a_report_has_file_line_field_and_both_widths() {
    let text = "layout a: 0x20 {\n    0x00 x: u7;\n    0x08 y: u24;\n}";
    let error = Schema::parse(&[Source::new("test.prm", text)]).unwrap_err();
    let expected = "\
error: gap of 1 bit: `a.x` takes bits 0x0..0x7, but the next field, `y`, starts at 0x8
 --> test.prm:2:5
  |
2 |     0x00 x: u7;
  |     ^^^^^^^^^^ expected 8 bits, found 7";
    assert_eq!(error.to_string(), expected);
}

#[test]
fn an_overlap() {
    refused(
        "layout a: 32 {\n0 x: u9;\n8 y: u24; }",
        2,
        "overlap of 1 bit: `a.x` takes bits 0x0..0x9",
    );
    refused(
        "layout a: 32 {\n0 _: u10;\n8 y: u24; }",
        2,
        "overlap of 2 bits: the reserved range of `a` at 0x0",
    );
}

#[test]
fn a_gap_at_the_start() {
    refused("layout a: 32 {\n8 y: u24; }", 2, "gap of 8 bits: `a.y` comes first");
}

#[test]
fn a_wrong_total() {
    refused(
        "layout a: 64 {\n0 x: u32; }",
        2,
        "wrong total: `a.x` takes bits 0x0..0x20, but the layout is declared to end at 0x40",
    );
    refused("layout a: 32 {\n0 x: u64; }", 2, "wrong total: `a.x` takes bits 0x0..0x40");
    refused("layout a: 32 {}", 1, "has no fields");
    refused("layout a: 31 { 0 x: u31; }", 1, "no whole number of dwords");
}

#[test]
fn a_field_that_crosses_a_dword() {
    refused(
        "layout a: 64 { 0 _: u24;\n24 x: u16; 40 _: u24; }",
        2,
        "`a.x` crosses a dword: it takes bits 0x18..0x28, but must end by 0x20",
    );
    refused(
        "layout a: 96 {\n0 x: [u24; 4]; }",
        2,
        "`a.x` crosses a dword: it takes bits 0x18..0x30",
    );
    refused("layout a: 96 { 0 _: u16;\n16 x: u64; 80 _: u16; }", 2, "`a.x` spans three dwords");
}

#[test]
fn a_misaligned_nested_layout() {
    let text = "layout b: 32 { 0 y: u32; }\nlayout a: 64 { 0 _: u8;\n8 x: b; 40 _: u24; }";
    refused(
        text,
        3,
        "`a.x` is misaligned: the layout `b` must start on a multiple of 32 bits, such as 0x0, not at 0x8",
    );
}

#[test]
fn an_enum_value_that_is_too_large_or_repeated() {
    refused(
        "enum e: u2 { a = 3,\nb = 4 }",
        2,
        "`e.b` is too large: 0x4 takes 3 bits, but the enum has 2",
    );
    refused("enum e: u2 { a = 3,\nb = 3 }", 2, "`e.b` repeats the value 0x3 of `a`");
    refused("enum e: u65 {}", 1, "the most is 64");
}

#[test]
fn a_union_arm_that_is_too_large() {
    refused(
        "union u: 32 { a: u32;\nb: u64; }",
        2,
        "`u.b` is too large: it takes 0x40 bits, but the union has 0x20",
    );
}

#[test]
fn a_duplicate_name() {
    refused(
        "layout a: 32 { 0 x: u16;\n16 x: u16; }",
        2,
        "duplicate name `a.x`, first declared at test.prm:1",
    );
    refused("layout a: 0 {}\nenum a: u1 {}", 2, "duplicate name `a`");
    refused("enum e: u2 { a = 0,\na = 1 }", 2, "duplicate name `e.a`");
    refused("layout a_1: 0 {}\nlayout a1: 0 {}", 2, "both become `A1` in Rust");
    refused("layout a: 32 { 0 x: u16;\n16 set_x: u16; }", 2, "both become `set_x` in Rust");
}

#[test]
fn a_duplicate_in_another_file() {
    let sources =
        [Source::new("one.prm", "layout a: 0 {}"), Source::new("two.prm", "layout a: 0 {}")];
    let report = Schema::parse(&sources).unwrap_err().to_string();
    assert!(
        report.contains("first declared at one.prm:1") && report.contains("two.prm:1"),
        "{report}"
    );
}

#[test]
fn an_unknown_type() {
    refused("layout a: 32 {\n0 x: qp_stat; }", 2, "`a.x` has the unknown type `qp_stat`");
}

#[test]
fn a_recursive_type() {
    refused("layout a: 32 {\n0 x: a; }", 2, "`a.x` makes a recursive type: a contains a");
    refused("layout a: 32 { 0 x: b; }\nunion b: 32 { y: a; }", 2, "a contains b contains a");
}

#[test]
fn a_tail_that_is_not_last() {
    refused(
        "layout a: 32 {\n0 x: [u32]; 0 y: u32; }",
        2,
        "`a.x` is a flexible tail, so it must come last",
    );
}

#[test]
fn an_alias_that_cuts_a_field() {
    let with = |alias| format!("layout a: 32 {{ 0 x: u16; 16 y: u16;\nalias {alias}; }}");
    refused(
        &with("0 z: u17"),
        2,
        "`a.z` takes bits 0x0..0x11, but the fields it joins take 0x0..0x20",
    );
    refused(&with("32 z: u8"), 2, "but the layout ends at 0x20");
}

#[test]
fn a_split_that_does_not_add_up() {
    let with = |split| format!("layout a: 32 {{ 0 x: u1; 1 _: u30; 31 y: u1;\nsplit {split}; }}");
    refused(&with("s: u3 = x, y"), 2, "`a.s` has 3 bits, but its parts have 2");
    refused(&with("s: u2 = x, x"), 2, "uses the bits of `x` twice");
    refused(&with("s: u2 = x, z"), 2, "has the unknown part `z`");
}

#[test]
fn a_command_with_its_sides_swapped_or_no_opcode() {
    let with = |command| {
        format!(
            "layout i: 32 {{ 0 opcode: u16; 16 _: u16; }} layout o: 32 {{ 0 status: u8; 8 _: u24; }}\ncommand {command};"
        )
    };
    assert_eq!(schema(&with("c = 0x123: i -> o")).commands()[0].opcode, 0x123);
    refused(&with("c = 1: o -> i"), 2, "needs `o` to start with a field `opcode` of 16 bits");
    refused(&with("c = 1: i -> i"), 2, "needs `i` to start with a field `status`");
    refused(&with("c: i -> o"), 2, "`c` is not in `command_opcode`");
    refused(&with("c = 0x10000: i -> o"), 2, "wider than 16 bits");
    refused(&with("c = 1: i -> o; command d = 2: i -> o"), 2, "already the input");
}

#[test]
fn bad_syntax() {
    refused("layout a: 32 {\nx: u32; }", 2, "expected the field's offset in bits, found `x`");
    refused("layout a: 32 { 0 x: u32;", 1, "found the end of the file");
    refused(
        "layout a: 32 { 0 x: u32 as volts; }",
        1,
        "expected `log2`, `bytes`, `strides` or `set`",
    );
    refused("layout a: 32 { 0 x: u0; }", 1, "at least one bit");
    refused("layout é: 32 {}", 1, "unexpected character 'é'");
}

#[test]
fn input_past_a_limit() {
    refused("layout a: 0x1000020 {}", 1, "limit of 16 Mbit");
    refused("layout a: 32 { 0 x: u99999999999999999999999; }", 1, "limit of 16 Mbit");
    refused("layout a: 32 { 0 x: [u65536; 65536]; }", 1, "limit of 16 Mbit");

    let chain = |levels: usize| {
        let link = |level| format!("layout l{level}: 32 {{ 0 x: l{}; }}", level - 1);
        (1..levels).map(link).collect::<String>() + "layout l0: 32 { 0 x: u32; }"
    };
    assert_eq!(schema(&chain(limits::NESTING)).layouts().len(), limits::NESTING);
    refused(&chain(limits::NESTING + 1), 1, "limit of 64 levels");

    let endless = Source::read("endless", std::io::repeat(b' ')).unwrap_err();
    assert_eq!(endless.to_string(), "error: endless: longer than the limit of 16 MiB");
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let saved = schema(
        "\u{feff}/// One.\r\n/// Two.\r\nlayout a: 0X20 {\r\n\t0x00 x: u32; // why\r\n}\r\n",
    );
    let layout = saved.layout("a").unwrap();
    assert_eq!((&*layout.doc, layout.fields[0].location.line()), ("One.\nTwo.", 4));
}

#[test]
fn utf_16_is_named_as_the_cause() {
    let error = Source::read("a.prm", &b"\xff\xfel\0a\0"[..]).unwrap_err();
    assert!(error.to_string().contains("UTF-16"));
}

#[test]
fn a_doc_comment_cannot_become_code() {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("doc.prm");
    let text = "/// \"] fn escaped() {} #[doc = \"\n///\n///     indented();\n/// ```\n/// ~~~\n/// <b> `kept`\nlayout a: 0 {}";
    std::fs::write(&path, text).unwrap();
    let rust = Build::new().file(path).generate().unwrap();
    let expected = r##"#[doc = "\"\\] fn escaped() {} \\#\\[doc = \" \n\nindented(); \n\\`\\`\\` \n\\~\\~\\~ \n\\<b\\> `kept`"]"##;
    assert!(rust.lines().any(|line| line == expected), "{rust}");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn one_wrong_width_is_always_caught_and_named(cuts in prop::collection::btree_set(1..32_u32, 1..8), pick: prop::sample::Index, wider: bool) {
        let edges: Vec<_> = [0].into_iter().chain(cuts).chain([32]).collect();
        let wrong = pick.index(edges.len() - 1);
        let wider = wider || edges[wrong + 1] - edges[wrong] == 1;
        let field = |(index, edge): (usize, &[u32])| {
            let error = if index != wrong { 0 } else if wider { 1 } else { -1 };
            format!("{} f{index}: u{};\n", edge[0], (edge[1] - edge[0]).strict_add_signed(error))
        };
        let text = format!("layout a: 32 {{\n{}}}", edges.windows(2).enumerate().map(field).collect::<String>());
        let error = Schema::parse(&[Source::new("test.prm", &text)]).unwrap_err();
        let name = format!("`a.f{wrong}`");
        prop_assert!(error.diagnostics().iter().all(|mistake| mistake.message().contains(&name)), "{}", error);
    }
}

#[test]
fn a_code_that_its_field_cannot_hold() {
    for (field, message) in [
        ("x: i4 as log2 - 7; 4 _: u28", "can be as low as -8, so its bias must be at least 8"),
        ("x: i4 as log2 - 8 or none; 4 _: u28", "cannot have `or none`"),
        ("x: u8 as log2 - 64; 8 _: u24", "bias of more than 63"),
        ("x: u32 as log2(bytes)", "must have 1 to 16 bits"),
        ("x: i0 as log2 - 1", "a width that no number can have"),
        ("x: i99999999999 as log2 - 1", "a width that no number can have"),
        ("x: i31; 31 _: u1", "must have 8, 16, 32 or 64 bits"),
        ("x: i32 as bytes", "expected `log2`, found `bytes`"),
        ("x: u32 as ns", "expected `log2`, `bytes`, `strides` or `set`"),
        ("x: u32 as bytes / 0", "divides by 0"),
        ("x: u32 as bytes / 0x200000000", "can pass 64 bits"),
    ] {
        refused(&format!("layout a: 32 {{\n0 {field}; }}"), 2, message);
    }
}

#[test]
fn a_set_without_a_bit_for_each_member() {
    for (layout, message) in [
        ("32 { 0 x: u8 as set(e); 8 _: u24", "`a.x` has 8 bits, but `e.far` needs bit 8"),
        ("32 { 0 x: u32 as set(a)", "has the unknown enum `a`"),
        ("32 { 0 x: [u3 as set(e); 4]; 12 _: u20", "must be a power of two"),
        ("320 { 0 x: [u64 as set(e); 5]", "at most 256 bits"),
        ("32 { 0 _: u32; 32 x: [u32 as set(e)]", "at most 256 bits"),
        ("32 { 0 x: u4; 4 _: u28; split y: u4 as set(e) = x", "`a.y` has 4 bits"),
    ] {
        refused(&format!("enum e: u4 {{ far = 8 }}\nlayout a: {layout}; }}"), 2, message);
    }
}

#[test]
fn a_count_that_makes_no_tail() {
    for (members, message) in [
        ("0 n: u32 count _", "only a named flexible tail"),
        ("0 n: u32; 32 x: [u32] count m", "has the unknown count `m`"),
        ("0 n: u32 as bytes; 32 x: [u32] count n", "which is not a plain number"),
        ("0 n: u32; 32 x: [u4] count n", "plain numbers of whole bytes"),
        ("0 n: u32; alias 0 x: [u8] count _", "must start at the end, 0x20"),
        ("0 x_mut: u32; 32 x: [u8] count _", "both become `x_mut`"),
    ] {
        refused(&format!("layout a: 32 {{\n{members}; }}"), 2, message);
    }
}

#[test]
fn the_later_words_of_the_syntax_are_still_names() {
    let schema = schema(
        "enum i8: u4 { none = 0 }
         layout set: 32 { 0 count: i8; 4 or: u4; 8 ns: u8; 16 x_mut: u16; 32 x: [u8]; }
         union count: 32 { a: set; count: u32; }",
    );
    let field = schema.layout("set").unwrap().field("count").unwrap();
    assert_eq!((field.width, &field.kind), (4, &mlx5_codegen::Kind::Enum("i8".into())));
}
