//! Status lines, events and health reports. Each line is made from a program's format string.

use super::*;

/// A line, and the record that it gives: as for `check`, then after `|` its host, device and peer.
const LINES: &[(&str, &str)] = &[
    (
        "gpu3:410:520 [0] transport/net_ib.cc:90 NCCL WARN NET/IB: Got completion from peer 192.0.2.70<4100> with \
         status=IBV_WC_RETRY_EXC_ERR(12) opcode=IBV_WC_SEND(0) vendor_err=129 localGid fe80::7 remoteGidsfe80::8 hca mlx5_11",
        "cqe wc_status=c syndrome=15 vendor_err_synd=81 !qpn | gpu3 mlx5_11 192.0.2.70",
    ),
    (
        "gpu3:410:520 [0] NCCL INFO NET/IB: check: Got completion with error (devIndex=1, wc->status=(IBV_WC_REM_ACCESS_ERR)10, \
         wc->opcode=(IBV_WC_SEND)0, wc->wr_id=7, wc->qp_num=4660, wc->byte_len=0)",
        "cqe syndrome=13 qpn=1234 !vendor_err_synd | gpu3 - -",
    ),
    (
        "E0102 03:04:05.678901 777 worker_pool.cpp:300] Worker: Process failed for slice (opcode: 0, source_addr: 0x7f0000001000, \
         length: 12, dest_addr: 0x7f0000002000, local_nic: mlx5_bond_2, peer_nic: 192.0.2.44:16000@mlx5_9, dest_rkey: 5, retry_cnt: 4): \
         remote operation error",
        "cqe wc_status=b syndrome=14 !vendor_err_synd | - mlx5_bond_2 192.0.2.44",
    ),
    (
        "[[9,1],3][btl_openib_component.c:3000:handle_wc] from hpc1 to: hpc2 error polling HP CQ with status RECEIVER NOT READY \
         RETRY EXCEEDED ERROR status number 13 for wr_id 7f00 opcode 128  vendor error 135 qp_idx 0",
        "cqe syndrome=16 vendor_err_synd=87 !qpn | hpc1 - hpc2",
    ),
    (
        "[2031-01-02 03:04:05.1] nvme_rdma.c:2000:log_wc: *ERROR*: WC error, qid 3, qp state 5, request 0x351 type 1, status: (7): \
         bad response error",
        "cqe syndrome=10 !qpn | - - -",
    ),
    (
        "[hpc5:70:0:70] rc_verbs_iface.c:120 send completion with error: local length error [qpn 0x51f wrid 0x9vendor_err 0x68]",
        "cqe syndrome=1 qpn=51f vendor_err_synd=68 | hpc5 - -",
    ),
    (
        "[hpc5:71:0:71] ud_verbs.c:400 Fatal: receive completion[0] with error on mlx5_6/0x55aa00: local protection error, \
         vendor_err 0x32 wr_id 0x7f00",
        "cqe syndrome=4 vendor_err_synd=32 | hpc5 mlx5_6 -",
    ),
    (
        "[error] rdm.c:80: cq_readerr 5 (Input/output error), provider errno: 9 (remote invalid request error)",
        "cqe wc_status=9 syndrome=12 | - - -",
    ),
    ("ibrc.cpp:900: non-zero status: 7 ibv_poll_cq failed, status: 10", "cqe wc_status=a | - - -"),
    (
        "ibdevx.cpp:500: Got ibdevx completion with error. hws: 10 ves: 88, syn: 13",
        "cqe syndrome=13 vendor_err_synd=88 hw_err_synd=10 | - - -",
    ),
    (
        "[ 8.1] isert: recv failure: general error (21) vend_err 33",
        "cqe wc_status=15 vendor_err_synd=33 !syndrome | - - -",
    ),
    (
        "[ 8.2] rpcrdma: Send: local access error (8/0x57)",
        "cqe syndrome=11 vendor_err_synd=57 | - - -",
    ),
    (
        "[ 8.3] app: status 13 vendorErr 87 qp_num 0x77",
        "cqe syndrome=16 vendor_err_synd=87 qpn=77 | - - -",
    ),
    (
        "gpu4:420:530 [1] net_ib.cc:91 NCCL WARN NET/IB : ibp7s0:1 async fatal event on QP (0x7f0000): invalid request local work queue error",
        "event event=2 port=1 !qpn | gpu4 ibp7s0 -",
    ),
    (
        "gpu4:420:530 [1] net_ib.cc:92 NCCL WARN NET/IB : mlx5_1:1 async fatal event on CQ (0x55aa00): CQ error",
        "event event=0 !cqn | gpu4 mlx5_1 -",
    ),
    (
        "[hpc6:72:1] ib_device.c:500 UCX ERROR IB Async event on mlx5_3: local access violation work queue error on QPN 0x1a2b",
        "event event=3 qpn=1a2b | hpc6 mlx5_3 -",
    ),
    (
        "[hpc6:72:a] ib_device.c:500 UCX ERROR IB Async event on mlx5_3: DCT key violation on DCTN 0x1a2c",
        "event !event qpn=1a2c | hpc6 mlx5_3 -",
    ),
    (
        "W0102 03:04:05.678901 778 worker_pool.cpp:400] Worker: Received context async event port error for context mlx5_8",
        "event event=a !port | - mlx5_8 -",
    ),
    (
        "[ 9.1] mlx5_core 0000:17:00.0: cq_err_event_notifier:500:(pid 3): CQ error on CQN 0x9c1, syndrome 0x2",
        "event event=0 cqn=9c1 syndrome=2 | - 0000:17:00.0 -",
    ),
    (
        "[ 9.2] mlx5_2/1: QP 4660 error: fatal error (0x88 0x0 0x10)",
        "event qpn=1234 syndrome=13 vendor_err_synd=88 hw_err_synd=10 !event | - mlx5_2 -",
    ),
    (
        "[ 9.3] mlx5_core 0000:17:00.0: CREATE_QP(0x500) op_mod(0x0) uid(2) failed, status bad parameter(0x3), syndrome (0x2a3b4c), err(-22)",
        "command_failure opcode=500 uid=2 status=3 syndrome=2a3b4c errno=16 | - 0000:17:00.0 -",
    ),
    (
        "ibgda.cpp:1400: non-zero status: 121 Error in mlx5dv_devx_obj_modify for RTR2RTS_QP with syndrome 123456",
        "command_failure opcode=504 syndrome=123456 errno=79 !status | - - -",
    ),
    (
        "[hpc7:73:0] ib_mlx5_dv.c:400 UCX ERROR mlx5dv_devx_obj_create(RMP) failed on mlx5_0, syndrome 0x0: Connection timed out",
        "command_failure opcode=90c syndrome=0 errno=6e | hpc7 mlx5_0 -",
    ),
    (
        "qp.cpp:70: Failed to modify QP init2rtr, syndrome=0x4321",
        "command_failure opcode=503 syndrome=4321 !errno | - - -",
    ),
    (
        "a.cpp:80: non-zero status: 7 Error in mlx5dv_devx_obj_modify for RST2INIT_QP with syndrome 4322",
        "command_failure opcode=502 syndrome=4322 !errno | - - -",
    ),
    (
        "[ 9.4] mlx5_common: DevX create CQ failed errno=121 status=0x8 syndrome=0x65b501",
        "command_failure opcode=400 status=8 syndrome=65b501 errno=79 | - - -",
    ),
];

fn all_lines() -> String {
    LINES.iter().map(|(line, _)| format!("{line}\n")).collect()
}

fn places(record: &Value) -> [&str; 3] {
    ["host", "device", "peer"].map(|key| record[key].as_str().unwrap_or("-"))
}

fn expected() -> (Vec<&'static str>, Vec<&'static str>) {
    LINES.iter().map(|(_, record)| record.split_once(" | ").unwrap()).unzip()
}

#[test]
fn each_program_is_read_for_the_parts_that_it_gives() {
    let (found, (fields, names)) = (records(all_lines()), expected());
    check(&found, &fields);
    assert_eq!(Vec::from_iter(found.iter().map(|record| places(record).join(" "))), names);
}

#[test]
fn a_broken_or_joined_line_has_the_same_codes_and_gains_no_name() {
    let fold = |width: usize| -> String {
        let pieces = LINES.iter().flat_map(|(line, _)| line.as_bytes().chunks(width));
        pieces.map(|piece| String::from_utf8_lossy(piece) + "\n").collect()
    };
    let mut logs = Vec::from_iter((60..100).map(fold));
    logs.push(all_lines().replace('\n', " ") + "\n");
    let all =
        crate::mlx5(&["decode", "--json", &crate::file("sentences.log", logs.concat())]).json();
    let (fields, names) = expected();
    let mut chunks = all["records"].as_array().unwrap().chunks(LINES.len());
    for log in &logs {
        let found = chunks.next().unwrap();
        // A port is part of a name, and a name may be lost with the start of its line.
        let fields = Vec::from_iter(fields.iter().map(|it| it.replace(" port=1", "")));
        check(found, &Vec::from_iter(fields.iter().map(String::as_str)));
        for (record, names) in found.iter().zip(&names) {
            let [_, device, peer] = places(record);
            let is_given = |name| name == "-" || names.split(' ').any(|it| it == name);
            assert!(is_given(device) && is_given(peer), "{record:#} from {log}");
        }
    }
}

#[test]
fn no_part_is_taken_from_another_line() {
    let log = "NET/IB : Got completion from peer with error 12\n\
               status 5 vendor_err 249\n\
               Got completion with error 4\n\
               [ 1.0] other: vendor err 7 hca mlx5_1\n\
               Got completion from peer <> with error 10\n\
               my card is mlx5_2\n\
               [[9,1],3][c.c:1:f] from hpc1 to: unknown error polling LP CQ with status GENERAL ERROR status number 21\n";
    let found = records(log);
    let bare = "cqe !vendor_err_synd";
    check(&found, &[bare, "cqe wc_status=5 vendor_err_synd=f9", bare, bare, bare]);
    assert!(found.iter().all(|record| places(record)[1..] == ["-", "-"]), "{found:#?}");
}

#[test]
fn prose_source_code_and_other_programs_give_nothing() {
    let log = "I get a remote access error whenever it runs.\n\
               This ends in `IBV_WC_REM_OP_ERR` (`11`).\n\
               case IBV_WC_RETRY_EXC_ERR:\n\
               if (wc.status != IBV_WC_SUCCESS && wc.status == IBV_WC_WR_FLUSH_ERR)\n\
               {'type': 'invalid_request_error'}\n\
               job failed, status 12\n\
               nvme nvme0: async event result 00010300\n\
               listening to async event fd 4\n\
               Call to ibv_get_async_event failed\n\
               *ERROR*: CQ error, abort requests after transport retry counter exceeded\n\
               ibrc.cpp:417: non-zero status: 12 ibv_modify_qp failed\n\
               iwlwifi 0000:00:14.3: hw_id 0x351, fw_ver 1.2.3\n\
               dc_mlx5_devx.c:70 UCX DEBUG created DCT\n";
    check(&records(log), &[]);
}

#[test]
fn links_that_a_mail_program_added_change_nothing() {
    let (line, _) = LINES[0];
    let linked = ["192.0.2.70", "net_ib.cc:90"].iter().fold(line.to_owned(), |line, name| {
        line.replace(name, &format!("[{name}](http://{name}/)"))
    });
    assert_eq!(records(linked.replace("vendor_err", "vendor\\_err")), records(line));
}

#[test]
fn remarks_on_a_dump_go_into_its_notes() {
    let log = "nvme nvme0: RECV for CQE 0x1 failed with status WR flushed (5)\n".to_owned()
        + &libmlx5("a1", REFUSED_READ)
        + &"poll failed: remote access error\n".repeat(2)
        + "send completion with error: remote access error qpn 0x4d3 vendor_err 0x88\n\
           poll failed: local length error\n";
    let found = records(log);
    check(&found, &["cqe qpn=4d2 wc_status=a", "cqe syndrome=1"]);
    let notes = ["line 1 reports a flush", "line 8 reports it again", "same error on QP 0x4d3"];
    assert!(notes.iter().all(|note| has_note(&found[0], note)), "{found:#?}");
}

#[test]
fn a_health_report_is_one_record_for_each_card() {
    let lines = [
        "device's health compromised - reached miss count",
        "Health issue observed, High temperature, severity(2) CRITICAL:",
        "assert_var[0] 0x00000070",
        "assert_exit_ptr 0x20a00000",
        "fw_ver 28.40.1000",
        "time 1000",
        "rfr 1",
        "severity 2 (CRITICAL)",
        "irisc_index 4",
        "synd 0x10: High temperature",
        "ext_synd 0x00aa",
        "raw fw_ver 0x1c2803e8",
    ];
    let both = |line| [0, 1].map(|card| format!("mlx5_core 0000:17:00.{card}: {line}\n")).concat();
    let log = lines.map(both).concat() + "eth0: time 5\n" + &both(lines[1]);
    let whole =
        "health synd=10 ext_synd=aa assert_var[0]=70 time=3e8 rfr=1 irisc_index=4 fw_ver=1c2803e8";
    let found = records(log);
    check(&found, &[whole, whole, "health synd=10 severity=2 !ext_synd", "health synd=10"]);
    assert_eq!(found[1]["device"], "0000:17:00.1");
    assert!(found[0]["summary"].as_str().unwrap().contains("firmware 28.40.1000"));
}

#[test]
fn the_first_error_is_no_mere_news_and_confirmed_causes_are_hinted() {
    let log = "NET/IB : Got async event : client reregistration\n\
               NET/IB : Got async event : local access violation work queue error\n\
               Got completion with error 9, opcode 0, len 0, vendor err 138\n\
               ALLOC_UAR(0x802) op_mod(0x0) failed, status limits exceeded(0x8), syndrome (0x5a7939)\n\
               CQ error on CQN 0x9, syndrome 0x1\n\
               mlx5dv_devx_obj_create(QP) failed, syndrome 0: Connection timed out\n\
               mlx5dv_devx_obj_create(QP) failed, syndrome 0: Invalid argument\n";
    let report = decode(&["--json"], log).json();
    assert_eq!(report["first_error"], 1);
    let words =
        ["REREGISTER", "MTU", "MTU", "PF_LOG_BAR_SIZE", "overran", "not answer", "kernel's log"];
    for (index, words) in words.into_iter().enumerate() {
        let record = report["records"][index].to_string();
        assert!(record.contains(words), "{record}");
    }
}

#[test]
fn codes_that_mislead_are_explained_by_what_they_mean_there() {
    let cases = [
        (
            "mlx5_1/1: QP 77 error: local protection error (0x3a 0x0 0x93)",
            "refused the peer access",
        ),
        (
            "print_health_info:1:(pid 0): synd 0xff: unrecognized error",
            "does not answer on the PCI bus",
        ),
        ("print_health_info:1:(pid 0): assert_var[0] 0x00000070", "ends before its line `synd`"),
        ("Worker: Process failed for slice (opcode: 0): general error", "21 (GENERAL_ERR)"),
        (
            "CREATE_CQ(0×400) op_mod(0×0) failed, status bad parameter(0×3), syndrome (0x1), err(-22)",
            "CREATE_CQ (op_mod 0x0) failed with status BAD_PARAM, syndrome 0x1, EINVAL",
        ),
    ];
    for (line, words) in cases {
        let said = records(line)[0].to_string();
        assert!(said.contains(words), "{said}");
    }
}
