//! `mlx5 probe`.

use std::fs;

use mlx5::sim::Profile;
use serde_json::{Value, json};

use crate::{file, mlx5};

fn with_result<'a>(list: &'a Value, result: &str) -> Vec<&'a str> {
    let entries = list.as_array().unwrap().iter().filter(|entry| entry["result"] == result);
    entries.map(|entry| entry["name"].as_str().unwrap()).collect()
}

#[test]
fn nothing_differs_on_the_model_as_it_is() {
    let run = mlx5(&["probe", "--device", "sim:cx8", "--json"]);
    let report = run.json();
    assert_eq!((run.status, &report["device"]), (0, &json!("sim:cx8")), "{run:?}");
    assert_eq!(
        with_result(&report["experiments"], "skipped"),
        ["roce_addressing", "bond_affinity"]
    );
    assert!(with_result(&report["experiments"], "held").len() >= 11);
}

#[test]
fn a_difference_is_told_with_its_assumption_and_hides_nothing_else() {
    let run = mlx5(&["probe", "-d", "sim:cx8,late-fillers", "message_fillers", "ud_nop"]);
    assert!(run.has_line("message_fillers differed") && run.has_line("ud_nop held"), "{run:?}");
    assert!(run.has_line("Assumed: A UD queue accepts a NOP.") && run.stdout.contains("0:481+1"));
    assert!(run.has_line("sim:cx8,late-fillers: 1 held, 1 differed, 0 skipped"));
    assert_eq!(run.status, 1);
}

#[test]
fn bad_input_is_refused_before_anything_runs() {
    for (args, why) in [
        (&["ud_nope"][..], "there are subnet_manager"),
        (&["--save", "-"], "name a file"),
        (&["--save", "/no/such/folder/card.json"], "cannot write"),
        (&["--time-limit", "0"], "--time-limit"),
    ] {
        let run = mlx5(&[&["probe", "-d", "sim"], args].concat());
        assert!(run.status == 2 && run.stdout.is_empty() && run.stderr.contains(why), "{run:?}");
    }
}

#[test]
fn the_saved_report_has_everything_and_no_address_and_becomes_a_model_of_the_card() {
    let (path, device) = (file("probe-report.json", ""), "sim:cx8,udp,late-fillers,no-umem-keys");
    assert_eq!(mlx5(&["probe", "--device", device, "--save", &path]).status, 1);
    let text = fs::read_to_string(&path).unwrap();
    let report: Value = serde_json::from_str(&text).unwrap();
    assert_eq!((&report["version"], &report["product"]), (&json!(1), &json!("ConnectX-8")));
    assert_eq!(report["quirks"], json!(["no-umem-keys", "late-fillers"]));
    assert!(
        report["versions"]["kernel"].is_string() && report["versions"]["firmware"] == "40.45.1000"
    );
    assert!(with_result(&report["checks"], "passed").contains(&"rc_write"));
    let refusals = report["refusals"].as_array().unwrap();
    let of_key = refusals.iter().find(|refusal| refusal["experiment"] == "high_addresses").unwrap();
    assert!(
        of_key["status"] == 3 && of_key["syndrome"].is_u64() && of_key["command"] == "CREATE_MKEY"
    );
    assert!(refusals[0]["during"].as_str().unwrap().starts_with("capability pages"));
    assert!(!["127.88.", "7f:58", "7f58", "fe80"].iter().any(|part| text.contains(part)), "{text}");

    assert_eq!(mlx5(&["caps", "--load", &path]).status, 0);
    assert_eq!(mlx5(&["caps", "--device", "sim:cx8,roce", "--diff", &path]).status, 0);
    let again = mlx5(&["probe", "--device", &format!("sim:{path}"), "--json"]).json();
    assert_eq!(
        with_result(&again["experiments"], "differed"),
        with_result(&report["experiments"], "differed")
    );
}

#[test]
fn a_card_is_named_by_its_id_and_an_unknown_one_opens_by_its_capabilities() {
    for (id, product) in [
        (0x1025, json!("ConnectX-9")),
        (0x1027, json!("ConnectX-10")),
        (0x101e, json!("ConnectX family mlx5Gen virtual function")),
        (0xa2dc, json!("BlueField-3 integrated ConnectX-7")),
        (0x10ff, Value::Null),
    ] {
        let mut saved = Vec::new();
        Profile::cx8().with_device_id(id).write(&mut saved).unwrap();
        let device = format!("sim:{}", file(&format!("probe-{id:x}.json"), saved));
        let shown = product.as_str().unwrap_or("an unknown card");
        assert!(mlx5(&["devices", "-d", &device]).has_line(&format!("product {shown} ({id:#x})")));
        assert!(
            mlx5(&["caps", "-d", &device, "dct"]).stdout.lines().next().unwrap().contains(shown)
        );
        assert_eq!(
            mlx5(&["devices", "-d", &device, "--json"]).json()["devices"][0]["product"],
            product
        );
        assert_eq!(mlx5(&["selftest", "-d", &device, "rc_write", "srq_message_based"]).status, 0);
    }
}
