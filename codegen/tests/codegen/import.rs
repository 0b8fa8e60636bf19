//! Writing a header's layouts as `.prm`.

use proptest::prelude::*;

use crate::{header, schema, seeded};

const HEADER: &str = "
    enum { MLX5_CMD_OP_ASK = 0x123 };
    struct mlx5_ifc_unrelated_bits { u8 x[0x20]; };
    struct mlx5_ifc_part_bits { u8 reserved_at_0[0x8]; u8 reserved_at_8[0x8]; u8 x[0x10]; /* not carried over */ };
    struct mlx5_ifc_ask_out_bits { u8 status[0x8]; u8 reserved_at_8[0x18]; };
    struct mlx5_ifc_ask_in_bits {
        u8 opcode[0x10];
        union { u8 uid[0x10]; u8 half[0x8]; };
        struct mlx5_ifc_part_bits part;
        u8 pas[][0x40];
    };";

#[test]
fn chosen_layouts_come_with_their_parts_and_command() {
    let import = header(HEADER).import(&["ask_in", "ask_out"]).unwrap();
    let expected = "\
layout part: 0x20 {
    0x00 _: u16;
    0x10 x: u16;
}

layout ask_out: 0x20 {
    0x00 status: u8;
    0x08 _: u24;
}

layout ask_in: 0x40 {
    0x00 opcode: u16;
    0x10 _: u16;
    0x20 part: part;
    0x40 pas: [u64];
    alias 0x10 uid: u16;
    alias 0x10 half: u8;
}

command ask = 0x123: ask_in -> ask_out;
";
    assert_eq!((&*import.text, import.omissions.len()), (expected, 0));
    assert!(header(HEADER).import(&["absent"]).is_err());
}

#[test]
fn what_cannot_be_expressed_is_named() {
    let header = header(
        "struct mlx5_ifc_odd_bits { u8 x[0x1f]; };
         struct mlx5_ifc_a_bits { struct mlx5_ifc_odd_bits odd; u8 crossing[0x11]; u8 é[0x8]; u8 Same[0x4]; u8 same[0x4]; };",
    );
    let import = header.import(&[]).unwrap();
    let named: Vec<_> = import
        .omissions
        .iter()
        .map(|omission| (&*omission.layout, omission.field.as_deref()))
        .collect();
    assert_eq!(
        named,
        [
            ("odd", None),
            ("a", Some("odd")),
            ("a", Some("crossing")),
            ("a", Some("é")),
            ("a", Some("same"))
        ]
    );
    assert_eq!(schema(&import.text).layout("a").unwrap().named_fields().count(), 1);
}

#[test]
fn a_command_whose_opcode_or_status_is_left_out_is_not_written() {
    for (input, output) in [("u8 Opcode[][8];", ""), ("", "u8 Status[][8];")] {
        let header = header(&format!(
            "enum {{ MLX5_CMD_OP_ASK = 1 }};
             struct mlx5_ifc_ask_in_bits {{ {input} u8 opcode[0x10]; u8 uid[0x10]; }};
             struct mlx5_ifc_ask_out_bits {{ {output} u8 status[0x8]; u8 rest[0x18]; }};"
        ));
        let import = header.import(&[]).unwrap();
        assert_eq!((header.schema().commands().len(), import.omissions.len()), (1, 1));
        assert!(schema(&import.text).commands().is_empty());
    }
}

fn members() -> impl Strategy<Value = String> {
    let width = prop::sample::select(&[0, 1, 7, 8, 16, 24, 32, 48, 64, 127, 128][..]);
    let name = "f[0-3][0-9]|(set_|field|_)?_[01]|_|alias|split|type|self_?";
    let field = (name, width, prop::sample::select(&["", "", "", "[3]", "[]"][..]));
    let field = field.prop_map(|(name, width, count)| format!("u8 {name}{count}[{width}];"));
    let member = field.prop_recursive(3, 12, 4, |inner| {
        let parts = (
            prop::sample::select(&["struct", "union"][..]),
            prop::collection::vec(inner, 1..4),
            prop::option::of(0..40),
        );
        parts.prop_map(|(keyword, members, name)| {
            format!(
                "{keyword} {{ {} }} {};",
                members.concat(),
                name.map_or(String::new(), |name| format!("g{name}"))
            )
        })
    });
    prop::collection::vec(member, 1..5).prop_map(|members| members.concat())
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_import_compiles_and_differs_only_where_it_said(members in members(), keyword in "struct|union") {
        let header = header(&format!("{keyword} mlx5_ifc_a_bits {{ {members} }};"));
        let import = header.import(&[]).unwrap();
        let compiled = schema(&import.text);
        for change in header.schema().diff(&compiled) {
            let is_named = import.omissions.iter().any(|omission| omission.layout == change.layout() && omission.field.as_deref() == change.field());
            prop_assert!(is_named, "{:?}", change);
        }
    }
}

#[test]
fn a_padded_layout_stays_a_member_wherever_its_padding_has_room() {
    let text = "struct mlx5_ifc_odd_bits { u8 x[0x18]; };
        struct mlx5_ifc_last_bits { u8 y[0x20]; struct mlx5_ifc_odd_bits odd; };
        struct mlx5_ifc_tight_bits { struct mlx5_ifc_odd_bits odd; u8 z[8]; };";
    let import = header(text).import(&[]).unwrap();
    let schema = schema(&import.text);
    assert_eq!(schema.layout("last").unwrap().field("odd").unwrap().offset, 0x20);
    assert!(schema.layout("tight").unwrap().field("odd").is_none());
}
