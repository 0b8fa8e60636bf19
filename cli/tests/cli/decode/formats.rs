//! Each format as its program prints it.

use super::*;

pub(super) fn kernel_bytes() -> String {
    "[ 51.000001] infiniband mlx5_3: mlx5_handle_error_cqe:330:(pid 9): WC error: 4, Message: local protection error\n\
     [ 51.000002] infiniband mlx5_3: dump_cqe:270:(pid 9): dump error cqe\n"
        .to_owned()
        + &byte_rows("[ 51.000003] ", &dword_rows("", BAD_RECEIVE))
}

const ETHERNET_HEADER: &str = "mlx5_core 0000:17:00.0 ens2: Error cqe on cqn 0x90, ci 0x3, qn 0x777, \
                               opcode 0xd, syndrome 0x4, vendor syndrome 0x51\n";

fn ethernet_with(wqe: &str) -> String {
    format!(
        "{ETHERNET_HEADER}{}WQE DUMP: WQ size 512 WQ cur size 0, WQE index 0x2c, len: {}\n{}",
        byte_rows("", &dword_rows("", "00000000 02005104 0a000777 002c10d2")),
        bytes(wqe).len(),
        byte_rows("", wqe)
    )
}

pub(super) fn ethernet() -> String {
    // Eighteen inline bytes put the buffer in the fourth row.
    ethernet_with(
        "00002c0a 00077704 00000008 00000000  00000000 c0000000 00000000 0012aabb
         ccddeeff 00112233 44550800 45000000  000005dc 00004400 00000001 23456000",
    )
}

pub(super) const UCX: &str = "\
[hpc-3:4100:0:4100] ib_mlx5_log.c:180  Remote access error on mlx5_2:1/RoCE (synd 0x13 vend 0x88 hw_synd 0/16)
[hpc-3:4100:0:4100] ib_mlx5_log.c:180  RC QP 0xabc wqe[300]: RDMA_WRITE s-- [rva 0x7f0000001000 rkey 0x5511] \
[inl len 8] [va 0x7e0000002000 len 4000 lkey 0x6622] [rqpn 0xabd dlid=0 sl=0 port=1 src_path_bits=0]
";

pub(super) const NCCL: &str = "gpu7:310:355 [2] transport/net_ib.cc:1700 NCCL WARN NET/IB: Got completion \
from peer 192.0.2.9<40001> with status=12 opcode=32600 len=0 vendor err 129 (Recv) hca mlx5_4\n";

pub(super) const REFUSAL: &str = "[ 9.1] mlx5_core 0000:17:00.1: mlx5_cmd_out_err:800:(pid 77): DESTROY_CQ(0x401) \
op_mod(0x2) failed, status bad resource state(0x9), syndrome (0x1870ad), err(-22)\n";

pub(super) fn command_trace() -> String {
    let header = |direction| {
        format!(
            "[ 7.4] mlx5_core 0000:17:00.0: dump_command:850:(pid 5): cmd[2]: dump command data DESTROY_QP(0x501) {direction}\n"
        )
    };
    header("INPUT")
        + &command_rows(2, "05010003 00000000 000004d2 00000000")
        + &header("OUTPUT")
        + &command_rows(2, "05000000 00abcdef 00000000 00000000")
}

#[test]
fn libmlx5_and_both_kernel_formats() {
    let old = format!(
        "[ 3.1] mlx5_1:dump_cqe:260:(pid 0): dump error cqe\n{}",
        dword_rows("[ 3.2] ", REFUSED_READ)
    );
    let new =
        "infiniband ibp7s0: dump_cqe:277:(pid 0): WC error: 10, Message: remote access error\n"
            .to_owned()
            + &byte_rows("cqe_dump: ", &dword_rows("", REFUSED_READ));
    let found = records(libmlx5("db1.example.org", REFUSED_READ) + &old + &kernel_bytes() + &new);
    let read = "cqe opcode=d syndrome=13 vendor_err_synd=88 wqe_opcode=10 qpn=4d2 wqe_counter=21";
    let receive =
        "cqe opcode=e syndrome=4 vendor_err_synd=32 hw_err_synd=92 qpn=1f00 wqe_counter=7";
    check(&found, &[read, read, receive, read]);
    assert_eq!((&found[0]["host"], &found[0]["line"]), (&"db1.example.org".into(), &1.into()));
    assert_eq!((&found[1]["device"], &found[1]["line"]), (&"mlx5_1".into(), &6.into()));
    assert_eq!(found[2]["device"], "mlx5_3");
    assert!(found.iter().all(|record| record["notes"].is_null()), "{found:#?}");
}

#[test]
fn the_ethernet_driver_gives_a_cqe_and_its_wqe() {
    let packed = "00002c29 00077703 00000008 00000000  00000000 c0000000 00000000 00000000
                  00000040 00004400 00000001 23456000  00000000 00000000 00000000 00000000";
    let ipoib = format!(
        "00002c0a 00077707 00000008 00000000  00000b1b 00000000 80000055 00000009 {}
         00000044 00004400 00000001 23456000 {ZERO_DWORDS}",
        [ZERO_DWORDS; 4].join(" ")
    );
    let log = ethernet()
        + &ethernet_with(packed)
        + &ethernet_with(&ipoib).replace("ens2", "ib0")
        + ETHERNET_HEADER;
    let cqe = "cqe qpn=777 wqe_counter=2c cqn=90 ci=3";
    check(
        &records(log),
        &[
            cqe,
            "wqe opcode=a wqe_index=2c qpn=777 ds=4 fm_ce_se=8 byte_count=5dc lkey=4400 addr=123456000",
            cqe,
            "wqe opcode=29 ds=3 byte_count=40 lkey=4400",
            cqe,
            "wqe opcode=a ds=7 byte_count=44 lkey=4400",
            "cqe opcode=d syndrome=4 vendor_err_synd=51 qpn=777 !wqe_counter",
        ],
    );
}

#[test]
fn debug_dumps_of_wqes_and_successful_cqes() {
    let log = format!(
        "dump wqe at 0x7f0000003000\n00000508 0004d203 00000008 00000000\n00007f00 00001000 00005511 00000000\n\
         00000100 00006622 00007e00 00002000\n\
         [ 2.1] dump WQE index 6:\n[ 2.1] WQBB at 00000000a1b2c3d4:\n[ 2.1] 0000060a 0004d202 00000008 00000000\n\
         [ 2.1] 80000004 01020304 00000000 00000000\n\
         mlx5_get_next_cqe:560: dump cqe for cqn 0x90:\n{}",
        dword_rows("", "00001111 22223333 080004d2 00051100")
    );
    check(
        &records(log),
        &[
            "wqe opcode=8 wqe_index=5 raddr=7f0000001000 rkey=5511 byte_count=100 lkey=6622",
            "wqe opcode=a wqe_index=6 !byte_count",
            "cqe opcode=0 wqe_opcode=8 qpn=4d2 wqe_counter=5 !syndrome",
        ],
    );
}

#[test]
fn a_reading_that_depends_on_the_qp_type_says_so() {
    let log = "dump wqe at 0x7f0000003000\n00000108 0004d204 00000008 00000000\n00000000 00001234 00000055 00000009\n\
               00007f00 00001000 00005511 00000000\n00000100 00006622 00007e00 00002000\n";
    assert!(has_note(&records(log)[0], "--qp-type"));
    let dc = records_with(&["--qp-type", "DC"], log);
    check(&dc, &["wqe dqp_dct=55 raddr=7f0000001000 rkey=5511 byte_count=100"]);
    assert!(dc[0]["notes"].is_null());
    assert_eq!(decode(&["--qp-type", "rd"], log).status, 2);

    // As RC, the address vector would be an empty buffer.
    let send = "dump wqe at 0x7f0000003000\n0000010a 0004d203 00000008 00000000\n00000000 00001234 00000055 00000009\n\
                00000100 00006622 00007e00 00002000\n";
    let guessed = records(send);
    check(&guessed, &["wqe byte_count=100 lkey=6622 !dqp_dct"]);
    assert!(has_note(&guessed[0], "pass --qp-type") && has_note(&guessed[0], "as dc, to 0x55"));
}

#[test]
fn dpdk_dumps_and_summaries() {
    let rows =
        |dwords: &str| byte_rows("", dwords).to_uppercase().replace('\n', " | ..ab cd 12.......\n");
    let cqe = dword_rows("", REFUSED_READ);
    let log = format!(
        "net_mlx5: unexpected CQE error 13 (0x0d) syndrome 0x13\nMLX5 Error CQE: at [0x7f0000004000], len=64\n{}\
         MLX5 Error CQE: at [0x7f0000004080], len=128\n{}\
         Unexpected CQE error syndrome 0x04 CQN = 64 SQN = 5000 wqe_counter = 17 wq_ci = 18 cq_ci = 0\n\
         Unexpected CQE error syndrome 0x22 CQN = 900 RQN = 5001 wqe_counter = 3 rq_ci = 9 cq_ci = 4\n",
        rows(&cqe),
        rows(&(dword_rows("", ZERO_DWORDS) + &cqe))
    );
    check(
        &records(log),
        &[
            "cqe syndrome=13 qpn=4d2",
            "cqe syndrome=13 qpn=4d2",
            "cqe opcode=d syndrome=4 qpn=1388 wqe_counter=11",
            "cqe opcode=e syndrome=22 qpn=1389 wqe_counter=3",
        ],
    );
}

#[test]
fn gpunetio_with_and_without_its_byte_swap() {
    let line = |end| {
        format!(
            "got completion with err: syndrome=0x15, vendor_err_synd=0x81, hw_err_synd=0, hw_synd_type=0, {end}\n"
        )
    };
    let log =
        ["wqe_counter=258 wqe_qpn=80004d2", "wqe_counter=513 wqe_qpn=d2040008", "wqe_counter=258"]
            .map(line);
    let whole = "cqe syndrome=15 vendor_err_synd=81 wqe_opcode=8 qpn=4d2 wqe_counter=102";
    let found = records(log.concat());
    check(&found, &[whole, whole, "cqe syndrome=15 wqe_counter=102 !qpn"]);
    assert!(!has_note(&found[0], "swapped") && has_note(&found[1], "swapped"));
}

#[test]
fn ucx_sends_receives_and_the_early_format() {
    let log = UCX.to_owned()
        + "[hpc-3:7:0:7] ib_mlx5_log.c:180  Local length error on mlx5_2:1/IB (synd 0x1 vend 0xd7 hw_synd 0/0)\n\
           [hpc-3:7:0:7] ib_mlx5_log.c:180  SRQ QP 0xabe wqe[4]: next_wqe 5 desc 0x7f00 - [byte_count 64 lkey 0x77 addr 0x7f40]\n\
           [hpc-4:8:0] ib_mlx5_log.c:110  Error on QP 0xabf wqe[009]: Remote side aborted (synd 0x22 vend 0x95) opcode CSWAP\n\
           [hpc-5:9   :0:9] ib_mlx5_log.c:115  FATAL: Error on mlx5_3:1 QP 0xac0 wqe[7]: Local length (synd 0x1 vend 0x68) opcode SEND\n";
    let found = records(log);
    check(
        &found,
        &[
            "cqe opcode=d syndrome=13 vendor_err_synd=88 hw_err_synd=10 qpn=abc wqe_counter=12c",
            "wqe opcode=8 qpn=abc raddr=7f0000001000 rkey=5511 byte_count=fa0 lkey=6622 rqpn=abd",
            "cqe opcode=e syndrome=1 qpn=abe wqe_counter=4 byte_count=40",
            "cqe syndrome=22 vendor_err_synd=95 qpn=abf wqe_counter=9",
            "wqe opcode=11 qpn=abf",
            "cqe syndrome=1 qpn=ac0 wqe_counter=7",
            "wqe opcode=a qpn=ac0",
        ],
    );
    assert_eq!((&found[5]["host"], &found[5]["device"]), (&"hpc-5".into(), &"mlx5_3:1".into()));
    assert_eq!(
        (&found[0]["host"], &found[0]["device"]),
        (&"hpc-3".into(), &"mlx5_2:1/RoCE".into())
    );
}

#[test]
fn nccl_and_perftest_give_a_verbs_status() {
    let log = NCCL.to_owned()
        + "NCCL WARN NET/IB : Got completion with error 4, opcode 1, len 9, vendor err 81\n\
           NET/IB : Got completion from peer fe80::1%ib0<5> with error 5, opcode 0, len 0, vendor err 244 (Send)\n\
           NET/IB: Got completion from peer 192.0.2.9<5> with status=IBV_WC_REM_ACCESS_ERR(10) opcode=IBV_WC_SEND(0) reqSize=0 vendor_err=136\n\
           \x20Failed status 13: wr_id 0 syndrom 0x87\n\
           \x20Failed status-remote invalid request error (9): wr_id -1 syndrom 0x8a\n\
           \x20Failed status 21: wr_id 0 syndrom 0x3\n\
           job failed, status unknown(3)\n";
    let found = records(log);
    check(
        &found,
        &[
            "cqe wc_status=c syndrome=15 vendor_err_synd=81 !opcode",
            "cqe syndrome=4 vendor_err_synd=51",
            "cqe syndrome=5 vendor_err_synd=f4",
            "cqe syndrome=13 vendor_err_synd=88",
            "cqe syndrome=16 vendor_err_synd=87",
            "cqe syndrome=12 vendor_err_synd=8a",
            "cqe wc_status=15 vendor_err_synd=3 !syndrome",
        ],
    );
    let names = ["host", "device", "peer", "look_at"].map(|key| found[0][key].as_str().unwrap());
    assert_eq!(names, ["gpu7", "mlx5_4", "192.0.2.9", "peer_or_network"]);
}

#[test]
fn a_program_that_repeats_a_dumped_error_adds_no_record() {
    let echo = " Failed status 10: wr_id 0 syndrom 0x88\n";
    let found = records(libmlx5("a1", REFUSED_READ) + echo + echo);
    check(&found, &["cqe qpn=4d2", "cqe wc_status=a !qpn"]);
    assert!(has_note(&found[0], "line 6"));

    let nccl = NCCL.replace("=12", "=10").replace("129", "136");
    assert_eq!(records(libmlx5("gpu7.example.org", REFUSED_READ) + &nccl)[0]["peer"], "192.0.2.9");
    assert_eq!(records(libmlx5("gpu8", REFUSED_READ) + &nccl).len(), 2);
}

#[test]
fn command_failures_in_each_wording() {
    let log = REFUSAL.to_owned()
        + "command failed, status bad parameter(0x3), syndrome 0x123abc\n\
           mlx5_vfio_op_code(0x200), op_mod(0x0) failed, status no resources(0xf), syndrome (0x1)\n\
           ACCESS_REG(0x805) op_mod(0x1) failed, status bad operation(0x2), syndr\n";
    check(
        &records(log),
        &[
            "command_failure opcode=401 op_mod=2 status=9 syndrome=1870ad",
            "command_failure status=3 syndrome=123abc !opcode",
            "command_failure opcode=200 status=f syndrome=1",
            "command_failure opcode=805 op_mod=1 status=2 !syndrome",
        ],
    );
}

#[test]
fn commands_that_time_out_or_fail_through_devx() {
    let log = "mlx5_core 0000:17:00.0: wait_func:1100:(pid 7): MODIFY_CQ(0x403) timeout. Will cause a leak of a command resource\n\
               cmd[1]: QUERY_QP(0x50b) Async, timeout. Will cause a leak of a command resource\n\
               watchdog(0x1) timeout\n\
               UCX  ERROR mlx5dv_devx_obj_create(QP) failed on mlx5_1, syndrome 0x12ab34: Remote I/O error\n\
               UCX  ERROR mlx5dv_devx_general_cmd(QUERY_HCA_CAP) failed, syndrome 56cd: Remote I/O error\n\
               UCX  ERROR mlx5dv_devx_obj_modify(opcode=0x503) failed, syndrome 0x7: Remote I/O error\n\
               UCX  ERROR mlx5dv_devx_qp_modify(502) failed, syndrome 0: Invalid argument\n\
               UCX  ERROR mlx5dv_devx_obj_create(NOVELTY) failed, syndrome 0x9: Remote I/O error\n\
               UCX  ERROR mlx5dv_devx_umem_reg() failed: Cannot allocate memory\n";
    let found = records(log);
    check(
        &found,
        &[
            "command_timeout opcode=403",
            "command_timeout opcode=50b",
            "command_failure opcode=500 syndrome=12ab34 !status",
            "command_failure opcode=100 syndrome=56cd",
            "command_failure opcode=503 syndrome=7",
            "command_failure opcode=502 syndrome=0",
            "command_failure syndrome=9 !opcode",
        ],
    );
    assert!(found[2]["device"] == "mlx5_1" && has_note(&found[5], "the kernel refused"));
}

#[test]
fn command_data_is_read_through_its_layout() {
    let found = records(command_trace());
    check(
        &found,
        &[
            "command opcode=501 op_mod=0 uid=3 qpn=4d2",
            "command opcode=501 status=5 syndrome=abcdef",
        ],
    );
    assert_eq!((&found[0]["direction"], &found[1]["direction"]), (&"in".into(), &"out".into()));
}

#[test]
fn a_queue_entry_and_its_mailboxes_are_put_together() {
    // CREATE_CQ with 33 pages: the last one's address is in the second mailbox, past the first's trailer.
    let entry = format!(
        "07000000 00000218 00000001 00000400 04000000 00000000 00000000 00000000 {ZERO_DWORDS} 00000000 00000000 00000010 01000001 "
    );
    let first = "00000000 ".repeat(128) + &"ffffffff ".repeat(16);
    let second = "00000002 00003000 ".to_owned() + &"eeeeeeee ".repeat(142);
    let rows = command_rows(0, &(entry + &first + &second));
    let found = records(format!(
        "cmd[0]: dump command CREATE_CQ(0x400) INPUT\n{rows}cmd[0]: end dump\n{rows}"
    ));
    let expected = "command opcode=400 pas[32]=200003000 !pas[31] !pas[33]";
    check(&found, &[expected, expected]);
    assert!(has_note(&found[1], "no header"));
}

#[test]
fn a_header_adds_the_layouts_of_unknown_commands() {
    let header = crate::file(
        "decode_command.h",
        "struct mlx5_ifc_tune_laser_in_bits { u8 opcode[0x10]; u8 reserved_at_10[0x30]; u8 colour[0x20]; u8 reserved_at_60[0x20]; };",
    );
    let log = "cmd[0]: dump command data TUNE_LASER(0xf77) INPUT\n".to_owned()
        + &command_rows(0, "0f770000 00000000 00000280 00000000");
    assert!(has_note(&records(&log)[0], "--layouts"));
    check(&records_with(&["--layouts", &header], &log), &["command opcode=f77 colour=280"]);
}
