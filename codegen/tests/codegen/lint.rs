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

/// The lines of the findings that follow from no other.
fn causes(members: &[&str]) -> Vec<usize> {
    lint(members).iter().filter(|finding| finding.1.is_none()).map(|finding| finding.0).collect()
}

#[test]
fn gaps_may_be_named_in_decimal_by_their_top_bit_or_by_turn() {
    for members in [
        &["a[0x10]", "reserved_at_16[0x10]", "b[8]", "reserved_at_40[0x18]"][..],
        &["a[0x10]", "reserved_at_16[0x10]", "b[10]", "reserved_at_2a[22]", "reserved_at_40[32]"],
        &["reserved_at_31[2]", "a[1]", "reserved_at_28[29]"],
        &["a[7]", "reserved_at_1[25]", "reserved_at_2[32]", "reserved_at_3[32]"],
    ] {
        assert_eq!(lint(members), [], "{members:?}");
    }
}

#[test]
fn a_slip_among_decimal_names_is_measured_in_decimal() {
    let findings =
        lint(&["a[15]", "reserved_at_16[16]", "reserved_at_32[32]", "reserved_at_64[32]"]);
    assert!(findings[0].2.ends_with("1 bit missing since the start of the layout"), "{findings:?}");
    assert_eq!(findings.iter().filter(|finding| finding.1.is_none()).count(), 1);
}

#[test]
fn a_slip_is_not_excused_by_a_name_that_it_makes_right_in_decimal() {
    assert_eq!(causes(&["a[10]", "reserved_at_10[16]", "reserved_at_20[32]"]), [3]);
}

#[test]
fn one_decimal_name_among_many_is_a_mistake() {
    let mut members = vec!["a[16]".to_owned(), "reserved_at_16[16]".to_owned()];
    members.extend((1..=100).map(|dword| format!("reserved_at_{:x}[32]", dword * 32)));
    assert_eq!(causes(&members.iter().map(String::as_str).collect::<Vec<_>>()), [3]);
}

#[test]
fn a_stale_name_neither_ends_a_slip_nor_starts_one() {
    let within = ["a[31]", "reserved_at_20[32]", "reserved_at_42[32]", "reserved_at_60[32]"];
    assert_eq!(causes(&within), [3, 4]);
    let findings = lint(&["a[8]", "reserved_at_7[24]", "reserved_at_40[32]", "reserved_at_60[32]"]);
    assert!(
        findings[0].2.contains("stale") && findings[1].2.contains("32 bits missing"),
        "{findings:?}"
    );
}

#[test]
fn a_second_slip_is_a_second_finding() {
    let members = [
        "a[31]",
        "reserved_at_20[32]",
        "reserved_at_40[32]",
        "b[30]",
        "reserved_at_80[32]",
        "reserved_at_a0[32]",
    ];
    assert_eq!(causes(&members), [3, 6]);
}

#[test]
fn a_slip_is_one_finding_in_every_layout_that_holds_it() {
    let text = "struct mlx5_ifc_a_bits { u8 x[0x1f]; };
        struct mlx5_ifc_b_bits { struct mlx5_ifc_a_bits a; u8 y[8]; u8 reserved_at_28[0x18]; };
        union mlx5_ifc_c_bits { struct mlx5_ifc_b_bits b; };";
    let follows: Vec<_> = header(text).lint().iter().map(|finding| finding.follows).collect();
    assert_eq!(follows, [None, Some(1), Some(1), Some(1), Some(1)]);
}

#[test]
fn a_short_entry_and_a_packet_header_need_not_fill_a_dword() {
    assert_eq!(lint(&["reserved_at_0[15]", "x[1]"]), []);
    assert_eq!(lint(&["high[32]", "low[16]"]), []);
    assert_eq!(causes(&["high[32]", "reserved_at_20[16]"]), [1]);
}

#[test]
fn names_that_go_on_in_the_other_base_are_one_finding() {
    let members = [
        "a[16]",
        "reserved_at_16[16]",
        "reserved_at_32[32]",
        "reserved_at_64[12]",
        "reserved_at_70[10]",
        "reserved_at_7a[10]",
    ];
    assert_eq!(causes(&members).len(), 1);
}

#[test]
fn names_that_go_on_in_the_other_base_are_measured_from_the_decimal_one() {
    let members = [
        "a[64]",
        "reserved_at_64[32]",
        "reserved_at_96[22]",
        "inserted[6]",
        "reserved_at_118[2]",
        "reserved_at_11a[2]",
        "reserved_at_128[32]",
    ];
    let findings = lint(&members);
    assert_eq!(causes(&members), [6]);
    assert!(findings.iter().all(|it| it.2.contains(" 6 bits after its name")), "{findings:?}");
}

#[test]
fn a_stale_name_within_a_slip_is_measured_without_the_slip() {
    let findings =
        lint(&["a[31]", "reserved_at_20[32]", "reserved_at_42[32]", "reserved_at_60[32]"]);
    let stale = &findings.iter().find(|finding| finding.0 == 4).unwrap().2;
    assert!(
        stale.contains("2 bits before its name says even without the slip on line 3"),
        "{stale}"
    );
}

#[test]
fn a_pointer_has_the_size_that_c_gives_it_and_is_one_finding() {
    let members = ["a[32]", "*tail"];
    let findings = lint(&members);
    assert!(findings[0].2.starts_with("`a.tail` is a pointer"), "{findings:?}");
    assert!(findings[1].2.starts_with("`a` is 0x28 bits long"), "{findings:?}");
    assert_eq!(causes(&members), [3]);
    assert!(lint(&["a[31]", "*tail"])[0].2.ends_with("adds padding, so `a` is left out"));
}
