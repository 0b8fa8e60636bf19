//! Linting headers and `.prm` files.

use mlx5_codegen::{Schema, Source};

use crate::header;

/// Lints a layout with one member on each line, from line 2.
fn lint(members: &[&str]) -> Vec<(usize, Option<usize>, String)> {
    let body: String = members.iter().map(|member| format!("u8 {member};\n")).collect();
    let findings = header(&format!("struct mlx5_ifc_a_bits {{\n{body}}};")).lint();
    findings
        .into_iter()
        .map(|finding| (finding.location.line(), finding.follows, finding.message))
        .collect()
}

#[test]
fn a_sound_layout_has_no_findings() {
    assert_eq!(lint(&["x[8]", "reserved_at_8[0x28]", "y[0x10]", "reserved_3[0x20]"]), []);
}

#[test]
fn one_stale_name_is_not_called_a_slip() {
    let message = "`a.reserved_at_13` is at 0x11, 2 bits before its name says; later offsets agree, so the name may just be stale";
    assert_eq!(
        lint(&["x[0x11]", "reserved_at_13[0xf]", "reserved_at_20[0x20]"]),
        [(3, None, message.to_owned())]
    );
}

#[test]
fn a_dropped_bit_is_one_cause_with_its_consequences() {
    let findings = lint(&[
        "reserved_at_0[8]",
        "narrow[7]",
        "reserved_at_10[0x10]",
        "y[0x20]",
        "reserved_at_40[0x20]",
    ]);
    let expected = [
        (
            4,
            None,
            "`a.reserved_at_10` is at 0xf, 1 bit before its name says; offsets slip here, with 1 bit missing since `reserved_at_0` on line 2",
        ),
        (
            6,
            Some(4),
            "`a.reserved_at_40` is at 0x3f, 1 bit before its name says, after the slip on line 4",
        ),
        (1, Some(4), "`a` is 0x5f bits long, which is no multiple of 32"),
        (5, Some(4), "`a.y` crosses a dword: it takes bits 0x1f..0x3f, but must end by 0x20"),
    ];
    assert_eq!(
        findings,
        expected.map(|(line, follows, message)| (line, follows, message.to_owned()))
    );
}

#[test]
fn a_type_defined_in_place_may_count_from_its_parent() {
    let text = "struct mlx5_ifc_a_bits { u8 x[0x20]; struct { u8 reserved_at_20[0x10]; u8 reserved_at_10[0x10]; } inner; };";
    assert!(header(text).lint().is_empty());
}

#[test]
fn the_mistakes_of_a_prm_file_are_findings_but_bad_syntax_is_an_error() {
    let lint = |text| Schema::default().lint_dependent(&Source::new("test.prm", text));
    let findings = lint("layout a: 32 {\n0 x: u31; }").unwrap();
    assert_eq!(
        (&*findings[0].layout, findings[0].field.as_deref(), findings[0].location.line()),
        ("a", Some("x"), 2)
    );
    assert!(lint("layout a 32").is_err());
    assert!(lint("layout a: 32 { 0 x: [u65536; 65536]; }").is_err());
}
