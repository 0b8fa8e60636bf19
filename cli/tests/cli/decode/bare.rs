//! `--as`.

use super::*;
use crate::{file, mlx5};

const REMOTE: &str = "wqe_raddr_seg";

#[test]
fn hex_in_every_spelling_and_binary_read_alike() {
    let binary = bytes("00007f00 00001000 00005511 00000000");
    let spellings = [
        "00007f00000010000000551100000000",
        "\u{feff}00007F00 00001000\r\n00005511 00000000\r\n",
        "0x00007f00, 0x00001000, 0x00005511, 0x00000000,",
        "0x0 0x0 0x7f 0x0 0x0 0x0 0x10 0x0 0x0 0x0 0x55 0x11 0x0 0x0 0x0 0x0",
        "> 00 00 7f 00 00 00 10 00\n> 00 00 55 11 00 00 00 00\n> ...\n",
        "00000000: 0000 7f00 0000 1000 0000 5511 0000 0000  ..........U.....\n",
        "00000000  00 00 7f 00 00 00 10 00  00 00 55 11 00 00 00 00  |..........U.....|\n00000010\n",
        "the segment:\n[ 12.5] 00007f00 00001000 00005511 00000000\n",
    ];
    for input in spellings.iter().map(|text| text.as_bytes()).chain([&*binary]) {
        check(&records_with(&["--as", REMOTE], input), &["layout raddr=7f0000001000 rkey=5511"]);
    }
}

#[test]
fn hex_that_could_be_misread_is_refused_with_its_line() {
    let row = "00 11 22 33 44 55 66 77 88 99 aa bb cc dd ee ff";
    for (input, message) in [
        ("00007f00\n0000100\n".into(), "line 2: `0000100` has an odd number of digits"),
        ("00 11\n22 zz\n".into(), "line 2: `zz` is not hex"),
        (format!("{row}\n{}\n{row}\n", row.replace("77", "7g")), "line 2"),
        (format!("{row}\n...\n{row}\n"), "line 2"),
        (format!("0000: {row}\n0020: {row}\n"), "line 2: offset 0x20 follows 0x10 bytes"),
        (format!("0010: {row}\n"), "line 1"),
    ] {
        let run = decode(&["--as", REMOTE], &input);
        assert!(run.status == 2 && run.stderr.contains(message), "{input}: {run:?}");
    }
}

#[test]
fn a_layout_cut_short_gives_the_fields_that_are_there() {
    let found = records_with(
        &["--as", "mlx5_ifc_query_cq_out_bits"],
        "00000000 00000000 00000000 00000000 00000900 00000000 00000000 0c000040",
    );
    check(
        &found,
        &[
            "layout status=0 cq_context.st=9 cq_context.log_cq_size=c cq_context.uar_page=40 !cq_context.dbr_addr",
        ],
    );
    assert!(has_note(&found[0], "272 bytes"));
}

#[test]
fn a_layout_from_a_file_shows_the_bits_that_it_does_not_name() {
    let layouts =
        file("decode_as.prm", "layout lamp: 0x20 { 0x00 on: u1; 0x01 _: u15; 0x10 level: u16; }");
    let run = decode(&["--as", "lamp", "--layouts", &layouts], "84000123");
    assert!(run.has_line("on 1") && run.has_line("level 0x123"), "{run:?}");
    assert!(run.has_line("note: bits are set that no field names: 0x5"), "{run:?}");
    assert!(decode(&["--as", "lamp"], "84000123").stderr.contains("no layout is named `lamp`"));
}

#[test]
fn cqes_of_either_size_or_only_their_last_row() {
    let (read, receive) = (dword_rows("", REFUSED_READ), dword_rows("", BAD_RECEIVE));
    let cqes = |input: &[u8]| records_with(&["--as", "cqe"], input);
    check(&cqes(&bytes(&(read.clone() + &receive))), &["cqe qpn=4d2", "cqe qpn=1f00"]);
    check(&cqes((dword_rows("", ZERO_DWORDS) + &read).as_bytes()), &["cqe qpn=4d2"]);
    check(&cqes(REFUSED_READ.as_bytes()), &["cqe qpn=4d2"]);
    let squeezed = format!(
        "00000000 {}\n*\n00000030  00 00 00 00 00 00 88 13  10 00 04 d2 00 21 5a d2\n00000040\n",
        " 00".repeat(16)
    );
    check(&cqes(squeezed.as_bytes()), &["cqe qpn=4d2"]);
    let run = decode(&["--as", "cqe"], [ZERO_DWORDS, REFUSED_READ].join("\n"));
    assert!(run.status == 2 && run.stderr.contains("but there are 32"), "{run:?}");
}

#[test]
fn wqes_follow_one_another_as_in_a_ring() {
    let ring = format!(
        "0000010a 0004d202 00000008 00000000 00000100 00006622 00007e00 00002000 {ZERO_DWORDS} {ZERO_DWORDS}
         00000200 0004d201 00000008 00000000 {}",
        [ZERO_DWORDS; 7].join(" ")
    );
    let found = records_with(&["--as", "wqe", "--qp-type", "rc"], ring);
    check(&found, &["wqe opcode=a wqe_index=1 byte_count=100", "wqe opcode=0 wqe_index=2"]);
    assert_eq!(decode(&["--as", "wqe"], "0000010a").status, 2);
    assert_eq!(decode(&["--as", "wqe"], "\n").status, 1);
}

#[test]
fn a_copy_shows_both_of_its_buffers() {
    let wqe = "0100012f 0004d204 00000008 00000000 00000000 00000011 00000000 00000040
               00000100 00000055 00000000 00002000 00000100 00000066 00000000 00003000";
    let found = records_with(&["--as", "wqe"], wqe);
    check(&found, &["wqe opcode=2f byte_count=100 lkey=55 addr=2000 dest_lkey=66 dest_addr=3000"]);
}

#[test]
fn input_past_the_limit_is_refused() {
    let path = file("decode_large.bin", vec![0; (16 << 20) + 1]);
    let run = mlx5(&["decode", "--as", REMOTE, &path]);
    std::fs::remove_file(path).unwrap();
    assert!(run.status == 2 && run.stderr.contains("limit of 16 MiB"), "{run:?}");
}

#[test]
fn coded_and_joined_values_say_what_they_mean() {
    use mlx5_prm::{CreateEqIn, DpOrdering, EventType, Qpc, Wq, u4};

    let queue = Wq::new().with_log_wqe_num_of_strides(u4::new(15)).to_array();
    assert!(decode(&["--as", "wq"], queue).has_line("log_wqe_num_of_strides 15 (256 strides)"));
    check(&records_with(&["--as", "wq"], queue), &["layout log_wqe_num_of_strides=f"]);

    let command = CreateEqIn::new().with_events([EventType::CMD, EventType::CQ_ERROR].into());
    let run = decode(&["--as", "create_eq_in"], command.to_array());
    assert!(run.has_line("event_bitmask[0] 0x410 (CQ_ERROR | CMD)"), "{run:?}");

    let context = Qpc::new().with_dp_ordering(DpOrdering::OOO_ALL).to_array();
    assert!(decode(&["--as", "qpc"], context).has_line("dp_ordering OOO_ALL (0x2)"));
}
