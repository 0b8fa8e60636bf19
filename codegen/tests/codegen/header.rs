//! Reading C headers.

use std::fs;
use std::path::Path;

use mlx5_codegen::{Header, Source, limits};

use crate::header;

/// Each named field as `name: type @offset`.
fn fields(header: &Header, layout: &str) -> Vec<String> {
    let fields = header.schema().layout(layout).unwrap().named_fields();
    fields.map(|field| format!("{}: {} @{}", field.name, field.type_text(), field.offset)).collect()
}

fn unread(header: &Header) -> Vec<String> {
    header.unread().iter().map(ToString::to_string).collect()
}

fn refusal(text: &str) -> String {
    Header::parse(&Source::new("test.h", text), None).unwrap_err().diagnostics()[0]
        .message()
        .to_owned()
}

#[test]
fn scalars_arrays_and_tails() {
    let header = header(
        "struct mlx5_ifc_b_bits { u8 y[0x20]; };
         struct uct_ib_mlx5_a_bits {
             uint8_t one, reserved_at_1[037]; /* a comment */
             u8 gid[16][0x8];
             u8 grid[2][3][0x20]; // another
             struct mlx5_ifc_b_bits pair[2];
             u8 reserved_qpn[0x20];
             u8 pas[][0x40];
         } __packed;
         struct ordinary { int not_a_layout; };",
    );
    let expected = [
        "one: u1 @0",
        "gid: [u8; 16] @32",
        "grid: [u32; 6] @160",
        "pair: [b; 2] @352",
        "reserved_qpn: u32 @416",
        "pas: [u64] @448",
    ];
    assert_eq!(fields(&header, "a"), expected);
    assert_eq!((header.schema().layouts().len(), header.unread().len()), (2, 0));
}

#[test]
fn unions_and_types_defined_in_place() {
    let header = header(
        "struct mlx5_ifc_a_bits {
             u8 head[0x20];
             union { u8 whole[0x40]; struct { u8 high[0x20]; u8 low[0x20]; }; };
             union { u8 left[0x10]; u8 right[0x20]; } choice;
             DECLARE_FLEX_ARRAY(u8, rest);
         };",
    );
    let expected = [
        "head: u32 @0",
        "whole: u64 @32",
        "high: u32 @32",
        "low: u32 @64",
        "choice: a_choice @96",
        "__empty_rest: u0 @128",
        "rest: [u1] @128",
    ];
    assert_eq!(fields(&header, "a"), expected);
    assert_eq!(fields(&header, "a_choice"), ["left: u16 @0", "right: u32 @0"]);
}

#[test]
fn constants_and_conditionals() {
    let header = header(
        "#ifndef GUARD
         #define GUARD
         #ifdef __cplusplus
         extern \"C\" {
         #endif
         #define TWO (1) /* really */
         #define THREE (TWO +\\\n 2)
         enum { FOUR = 1 << 2, FIVE };
         #if 0
         struct mlx5_ifc_a_bits { u8 old[0x20]; };
         #elif defined(GUARD) && !MISSING
         struct mlx5_ifc_a_bits {
             u8 x[THREE][0x20];
         #ifdef MISSING
             u8 absent[0x20];
         #else
             u8 y[FIVE * 8u - 8];
         #endif
         };
         #endif
         #ifdef __cplusplus
         }
         #endif
         #endif\n",
    );
    assert_eq!(fields(&header, "a"), ["x: [u32; 3] @0", "y: u32 @96"]);
}

#[test]
fn a_command_is_found_by_its_opcode_constant() {
    let header = header(
        "enum { MLX5_CMD_OP_NOP = 0x80d };
         struct mlx5_ifc_nop_in_bits { u8 opcode[0x10]; u8 uid[0x10]; };
         struct mlx5_ifc_nop_out_bits { u8 status[0x8]; u8 reserved_at_8[0x18]; };",
    );
    let [command] = header.schema().commands() else { panic!() };
    assert_eq!((command.opcode, &*command.input, &*command.output), (0x80d, "nop_in", "nop_out"));
}

#[test]
fn a_missing_type_costs_a_struct_but_only_an_arm_of_a_union() {
    let header = header(
        "struct mlx5_ifc_a_bits { struct mlx5_ifc_gone_bits x; u8 y[0x20]; };
         union mlx5_ifc_u_bits { struct mlx5_ifc_a_bits a; u8 raw[0x40]; };",
    );
    let expected = [
        "test.h:1: `a.x` has the missing type `mlx5_ifc_gone_bits`, so `a` is left out",
        "test.h:2: `u.a` has the missing type `mlx5_ifc_a_bits`, so this arm is left out",
    ];
    assert_eq!(unread(&header), expected);
    assert_eq!(fields(&header, "u"), ["raw: u64 @0"]);
}

#[test]
fn what_is_not_understood_is_reported_and_never_guessed() {
    for body in [
        "u8 x[0x10] u8 y[0x10]; };",
        "u8 x[UNKNOWN]; };",
        "u8 x[-1]; };",
        "u8 *x[4]; };",
        "u8 x : 3; };",
        "u32 x; };",
        "MACRO(x); };",
        "u8 x[0x20];",
    ] {
        let header = header(&format!(
            "struct mlx5_ifc_ok_bits {{ u8 x[0x20]; }};\nstruct mlx5_ifc_a_bits {{ {body}"
        ));
        assert!(
            header.schema().layout("a").is_none() && header.schema().layout("ok").is_some(),
            "{body}"
        );
        assert!(header.unread().iter().any(|finding| finding.layout == "a"), "{body}");
    }
}

#[test]
fn a_quoted_include_is_followed_once_and_only_beside_the_file() {
    let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join("includes");
    let directory = root.join("inner");
    fs::create_dir_all(&directory).unwrap();
    let main = "#include \"part.h\"\n#include \"part.h\"\n#include \"../outside.h\"\n#include \"absent.h\"\n\
                struct mlx5_ifc_a_bits { struct mlx5_ifc_b_bits b; };";
    fs::write(directory.join("main.h"), main).unwrap();
    fs::write(
        directory.join("part.h"),
        "#include \"main.h\"\nstruct mlx5_ifc_b_bits { u8 x[0x20]; };",
    )
    .unwrap();
    fs::write(root.join("outside.h"), "struct mlx5_ifc_c_bits { u8 x[0x20]; };").unwrap();

    let header =
        Header::parse(&Source::open(directory.join("main.h")).unwrap(), Some(&directory)).unwrap();
    let names: Vec<_> = header.schema().layouts().iter().map(|layout| &*layout.name).collect();
    assert_eq!((names, unread(&header)), (vec!["b", "a"], vec![]));
}

#[test]
fn limits_are_named() {
    assert!(refusal("struct mlx5_ifc_a_bits { u8 x[0x1000001]; };").contains("16 Mbit"));
    assert!(refusal("struct mlx5_ifc_a_bits { u8 x[0x1000000]; u8 y[1]; };").contains("16 Mbit"));
    assert!(
        refusal("struct mlx5_ifc_a_bits { u8 x[0x7fffffffffff][0x7fffffffffff][8]; };")
            .contains("16 Mbit")
    );
    let nested = format!(
        "struct mlx5_ifc_a_bits {{ {} u8 x[32]; {} }};",
        "struct {".repeat(500),
        "};".repeat(500)
    );
    assert!(refusal(&nested).contains("64 levels"));
    let link = |level| {
        format!("struct mlx5_ifc_l{}_bits {{ struct mlx5_ifc_l{level}_bits x; }};", level + 1)
    };
    let chain: String = (0..limits::NESTING).map(link).collect();
    assert!(
        refusal(&format!("struct mlx5_ifc_l0_bits {{ u8 x[32]; }}; {chain}")).contains("64 levels")
    );
    assert!(refusal("int main(void) { return 0; }").contains("declares no layout"));
}

#[test]
fn a_nameless_source_is_told_apart_by_its_first_words() {
    let is_prm = |text| Source::new("standard input", text).is_prm();
    assert!(is_prm("// struct\n/// Doc.\nenum e: u8 {}") && is_prm("union u: 32 {}"));
    assert!(!is_prm("enum { A };") && !is_prm("union mlx5_ifc_u_bits {};") && !is_prm("/* C */"));
}
