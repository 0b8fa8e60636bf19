use crate::mlx5;

#[test]
fn a_port_is_shown_with_the_addresses_of_its_link() {
    let infiniband = mlx5(&["devices", "--device", "sim:cx7"]);
    assert!(
        infiniband.has_line("port active, InfiniBand") && infiniband.has_line("MTU 4096"),
        "{infiniband:?}"
    );
    assert!(infiniband.stdout.contains("LID") && !infiniband.stdout.contains("MAC"));

    let roce = mlx5(&["devices", "--device", "sim:cx7,udp", "--json"]);
    let port = &roce.json()["devices"][0]["port"];
    assert_eq!(
        (roce.status, &port["link_layer"], &port["gids"][0]["type"]),
        (0, &"Ethernet".into(), &"RoCE v2".into())
    );
    assert!(port["gids"][0]["gid"].as_str().unwrap().starts_with("::ffff:127."));
}

#[test]
fn a_port_is_shown_with_its_counters() {
    let text = mlx5(&["devices", "--device", "sim"]);
    assert!(text.has_line("sent 0 packets, 0 bytes, 0 dropped") && text.has_line("retries 0"));
    let json = mlx5(&["devices", "--device", "sim", "--json"]).json();
    let counters = &json["devices"][0]["counters"];
    assert_eq!([&counters["received_bytes"], &counters["rnr_nak_retry_err"]], [0, 0]);
}

#[test]
fn an_unknown_device_is_bad_input() {
    let run = mlx5(&["devices", "--device", "mlx5_999"]);
    assert_eq!((run.status, run.stdout.as_str()), (2, ""));
    assert!(run.stderr.starts_with("error: no device `mlx5_999`"), "{run:?}");
}
