//! `mlx5 caps`.

use mlx5::sim::Profile;
use mlx5_prm::zerocopy::IntoBytes;
use mlx5_prm::{CapType, CmdHcaCap, Field, u15};
use serde_json::{Value, json};

use crate::{file, mlx5, mlx5_with_input};

fn text(card: &Profile) -> String {
    let mut bytes = Vec::new();
    card.write(&mut bytes).unwrap();
    String::from_utf8(bytes).unwrap()
}

/// `card` with both sets of one page changed.
fn edited(card: Profile, which: CapType, edit: impl Fn(&mut [u8])) -> Profile {
    let (mut current, mut maximum) = card.page(which).map(|(a, b)| (*a, *b)).unwrap_or_default();
    edit(current.as_mut_bytes());
    edit(maximum.as_mut_bytes());
    card.with_page(which, current.as_bytes(), maximum.as_bytes())
}

fn with_general(field: Field, value: u64) -> Profile {
    edited(Profile::cx8(), CapType::GENERAL, |page| field.write(page, value).unwrap())
}

/// A ConnectX-8 with one more bit on its atomic page, and a page that has no name.
fn next_generation() -> Profile {
    let card = edited(Profile::cx8(), CapType::ATOMIC, |page| page[4] = 0x40);
    card.with_page(CapType::from_raw(u15::new(0x2b)), &[0x80], &[0xc0])
}

fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|entry| entry["name"] == name).expect(name)
}

#[test]
fn a_filter_shows_both_values_of_a_field_or_a_whole_page() {
    let most = Profile::cx8().general().to_array();
    let current = CmdHcaCap::from_array(most).with_log_max_qp_sz(mlx5_prm::Log2::new(10));
    let card = text(&Profile::cx8().with_page(CapType::GENERAL, current.as_bytes(), &most));
    let caps = |word| mlx5_with_input(&["caps", "--load", "-", word], card.as_bytes());

    let field = caps("LOG_MAX_QP_SZ");
    assert!(field.has_line("0x88 log_max_qp_sz 10 (1024) 15 (32768)"), "{field:?}");
    assert_eq!((field.status, field.stdout.lines().count()), (0, 5));
    assert!(caps("general_2").has_line("0x88 dp_ordering_force 1 1"));
    assert_eq!(caps("no_such_field").status, 1);
    assert!(caps("card.json").stderr.contains("--load"));
}

#[test]
fn a_missing_feature_names_the_field_that_denies_it() {
    let denier = |device: &str, feature| {
        let report = mlx5(&["caps", "--device", device, "--json"]).json();
        named(&report["features"], feature)["denied_by"].clone()
    };
    assert_eq!(denier("sim:cx8", "message-based SRQs for RC"), Value::Null);
    assert_eq!(denier("sim:cx5", "message-based SRQs for RC"), "adv_rdma");

    let forbidden = text(&with_general(CmdHcaCap::UMR_INDIRECT_MKEY_DISABLED, 1));
    let run = mlx5_with_input(&["caps", "--load", "-"], forbidden.as_bytes());
    assert!(
        run.has_line("no changing an indirect key `umr_indirect_mkey_disabled` is 1"),
        "{run:?}"
    );
}

#[test]
fn what_the_summary_denies_the_driver_refuses() {
    for (field, feature, check) in [
        (CmdHcaCap::UD, "UD", "ud_send"),
        (CmdHcaCap::DCT, "DC", "dc_write"),
        (CmdHcaCap::ATOMIC, "atomics", "rc_atomic"),
        (CmdHcaCap::LOG_MAX_RMP, "list and cyclic SRQs", "srq_list"),
        (CmdHcaCap::QPC_EXTENSION, "message-based SRQs for RC", "srq_message_based"),
        (CmdHcaCap::SCTR_DATA_CQE, "scatter to CQE", "scatter_to_cqe"),
        (CmdHcaCap::ENHANCED_CQE_COMPRESSION, "CQE compression", "cqe_compression"),
    ] {
        let device = format!("sim:{}", file("denied.json", text(&with_general(field, 0))));
        let report = mlx5(&["caps", "--device", &device, "--json", "atomic"]).json();
        assert_eq!(named(&report["features"], feature)["denied_by"], field.name());
        let outcome =
            &mlx5(&["selftest", "--device", &device, "--json", check]).json()["checks"][0];
        assert_eq!(outcome["result"], "skipped", "{outcome}");
        assert!(outcome["detail"].as_str().unwrap().contains(field.name()), "{outcome}");
    }
}

#[test]
fn unnamed_bits_survive_the_model_and_a_layout_names_them() {
    let device = format!("sim:{}", file("next.json", text(&next_generation())));
    let pages = |more: &[&str]| {
        mlx5(&[&["caps", "--json", "--device", &device], more].concat()).json()["pages"].take()
    };
    let plain = pages(&[]);
    assert_eq!(named(&plain, "atomic")["unnamed_bits"], json!({"current": [33], "maximum": [33]}));
    assert_eq!(named(&plain, "0x2b")["unnamed_bits"], json!({"current": [0], "maximum": [0, 1]}));
    assert_eq!(named(&plain, "general")["unnamed_bits"], json!({"current": [], "maximum": []}));

    let layouts = "layout cap_page_2b: 32 { 0 level: u2; 2 _: u30; }
        layout atomic_caps: 0x800 { 0 _: u33; 33 fresh: u1; 34 _: u2014; }";
    let extended = pages(&["--layouts", &file("next.prm", layouts)]);
    let level = named(&named(&extended, "0x2b")["fields"], "level");
    assert_eq!([&level["current"], &level["maximum"]], [2, 3]);
    let atomic = named(&extended, "atomic");
    assert_eq!(atomic["unnamed_bits"], json!({"current": [], "maximum": []}));
    assert_eq!(named(&atomic["fields"], "fresh")["current"], 1);
}

#[test]
fn a_saved_card_equals_itself_and_the_model_that_runs_it() {
    for device in ["sim:cx5", "sim:cx8,roce"] {
        let saved = file(&format!("{device}.json").replace([':', ','], "-"), "");
        let report = mlx5(&["caps", "--device", device, "--save", &saved]);
        assert_eq!(mlx5(&["caps", "--load", &saved]).stdout, report.stdout);
        for other in [device, &format!("sim:{saved}")] {
            let run = mlx5(&["caps", "--diff", &saved, other]);
            assert!(run.status == 0 && run.has_line("No capability differs."), "{run:?}");
        }
    }
}

#[test]
fn a_diff_has_fields_unnamed_bits_and_pages_that_one_side_lacks() {
    let old = file("old.json", text(&with_general(CmdHcaCap::DCT, 0)));
    let new = file("new.json", text(&next_generation()));
    let run = mlx5(&["caps", "--load", &old, "--diff", &new, "--json"]);
    let document = run.json();
    let changes = document["changes"].as_array().unwrap().iter();
    let changes: Vec<_> = changes
        .filter(|change| change["set"] == "maximum" && change["old"] == 0 && change["new"] == 1)
        .map(|change| json!([change["page"], change["field"], change["bit_offset"]]))
        .collect();
    let dct = CmdHcaCap::DCT.bit_offset();
    let expected = json!([
        ["general", "dct", dct],
        ["atomic", null, 33],
        ["0x2b", null, 0],
        ["0x2b", null, 1]
    ]);
    assert_eq!((run.status, json!(changes)), (1, expected));
    assert!(mlx5(&["caps", "--diff", &old, &new]).has_line("0x1 (unnamed) 0 0 -> 1"));

    assert_eq!(mlx5(&["caps", "log_max", "--diff", &old, &new]).status, 0);
    assert_eq!(mlx5(&["caps", "misspelt", "--diff", &old, &new]).status, 2);
    assert_eq!(mlx5(&["caps", "--device", "sim", "--diff", &old, &new]).status, 2);
}

#[test]
fn a_saved_file_reads_the_same_however_it_travelled() {
    let clean = text(&Profile::cx7());
    let report = |text: &str| mlx5_with_input(&["caps", "--load", "-"], text.as_bytes()).stdout;
    let expected = report(&clean);
    assert!(expected.starts_with("cx7: PCI device 0x1021"), "{expected}");
    assert_eq!(report(&format!("\u{feff}{}", clean.replace('\n', "\r\n"))), expected);
    assert_eq!(report(&clean.replace(' ', "\u{a0}")), expected);
    assert_eq!(report(&clean.replace('\n', "")), expected);
}

#[test]
fn a_damaged_file_is_refused_with_the_cause() {
    let clean = text(&Profile::cx7());
    let utf_16: Vec<_> =
        format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let report = mlx5_with_input(&["caps", "--load", "-", "--json"], clean.as_bytes()).stdout;
    for (bytes, cause) in [
        (clean[..clean.len() / 2].into(), "not a whole file"),
        (clean.replace("\"version\": 1", "\"version\": 2").into(), "version is 2"),
        (clean.replacen("0000", "00", 1).into(), "page 0x0: row 1 of `current`"),
        (clean.replace("\"type\": 3,", "\"type\": 0,").into(), "page 0x0 is there twice"),
        (clean.replace("\"type\": 0", "\"type\": 99").into(), "general page"),
        (clean.replace("4129", "65536").into(), "`pci_device_id`"),
        (report.into(), "not a file of `mlx5 caps --save`"),
        (utf_16, "not UTF-8"),
        (vec![b' '; (4 << 20) + 1], "4 MiB"),
    ] {
        let path = file("damaged.json", bytes);
        for source in [["--load", &path], ["--device", &format!("sim:{path}")]] {
            let run = mlx5(&[&["caps"], &source[..]].concat());
            assert!(run.status == 2 && run.stderr.contains(cause), "{cause}: {run:?}");
        }
    }
}

#[test]
fn a_saved_name_cannot_command_the_terminal() {
    let card = text(&Profile::cx7()).replace("\"cx7\"", r#""\u001b[2J\u009b""#);
    for json in [&[][..], &["--json"]] {
        let run = mlx5_with_input(&[&["caps", "--load", "-"], json].concat(), card.as_bytes());
        assert!(run.status == 0 && !run.stdout.contains(['\x1b', '\u{9b}']), "{run:?}");
    }
}
