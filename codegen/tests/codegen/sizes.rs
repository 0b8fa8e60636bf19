//! The constant expressions that give a header's widths.

use mlx5_codegen::{Header, Source};

use crate::{header, schema};

const PRELUDE: &str = "
#define SUM 1 + 2 /* unbracketed */
#define LATE (LATER * 2)
#define LATER 5
#define MAX(a, b) ((a) > (b) ? \\
                   (a) : (b))
#define GONE 1
#undef GONE
#if defined(GONE) || !defined LATE || ~0 > 0 || 1 << 40 == 0
#define PICKED 1
#else
#define PICKED 2
#endif
enum { FIRST = 3, SECOND };
#define SECOND SECOND
struct mlx5_ifc_inner_bits { u8 x[8]; u8 y[24]; };
";

fn width(size: &str) -> Option<u32> {
    let header = header(&format!("{PRELUDE}struct mlx5_ifc_a_bits {{ u8 x[{size}]; }};"));
    Some(header.schema().layout("a")?.bits)
}

/// Each value is the one that gcc gives.
#[test]
fn a_width_is_any_constant_expression() {
    for (size, value) in [
        ("CHAR_BIT * 4", 32),
        ("SUM * 4", 9),
        ("LATE", 10),
        ("MAX(MAX(1, SECOND), (2))", 4),
        ("PICKED", 2),
        ("BIT(3) -1", 7),
        ("0b101 + 010 + 0x1fUL", 44),
        ("17 % 5 ^ 7 | 8 & 12", 13),
        ("1 + 2 << 3 - 1", 12),
        ("20 - 6 - 4 / 2 / 2", 13),
        ("~0u >> 27", 31),
        ("(-8 >> 1) + +7 + -7 / 2 + 9", 9),
        ("(-1 < 0u) + (-1L < 0u) * 2", 2),
        ("(unsigned char)0x123 + (int8_t)0xff", 34),
        ("0 && 1 / 0 ? 1 / 0 : !0 ? 6 : 7", 6),
        ("'a' - '\\x41' + '\\n'", 42),
        ("sizeof(uint32_t) * 8 + sizeof 1L + sizeof(SUM)", 44),
        ("0x80 - sizeof(struct mlx5_ifc_inner_bits)", 96),
        ("offsetof(struct mlx5_ifc_inner_bits, y)", 8),
    ] {
        assert_eq!(width(size), Some(value), "{size}");
    }
}

#[test]
fn what_has_no_value_loses_only_its_layout() {
    let deep = format!("{}1{}", "(".repeat(1000), ")".repeat(1000));
    for size in
        ["GONE", "1 / 0", "1 << 32", "0 - 1", "1.5", "MAX(1)", "sizeof(struct other)", &deep]
    {
        assert_eq!(width(size), None, "{size}");
    }
}

#[test]
fn macros_that_multiply_are_refused() {
    let level = |n: usize| format!("#define M{n}(x) M{0}(x x)\n", n + 1);
    let text = (0..50).map(level).collect::<String>() + "struct mlx5_ifc_a_bits { u8 x[M0(1)]; };";
    let error = Header::parse(&Source::new("test.h", &text), None).unwrap_err();
    assert!(error.to_string().contains("limit"), "{error}");
}

#[test]
fn a_layout_whose_name_starts_with_a_digit_is_linted_and_imported() {
    let header = header("struct mlx5_ifc_2color_bits { u8 x[CHAR_BIT * 4]; };");
    let import = header.import(&[]).unwrap();
    assert!(header.lint().is_empty() && import.omissions.is_empty());
    assert!(header.schema().diff(&schema(&import.text)).is_empty());
}
