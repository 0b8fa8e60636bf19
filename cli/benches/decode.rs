//! Pipes 1 GB logs through `mlx5 decode`, beside `grep` searching the same bytes.
//!
//! `MLX5_LOG_MB` sets another size. Nothing is written to disk.

use std::fmt::Write as _;
use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};
use std::time::Instant;

/// About this much text is generated, and then repeated.
const BLOCK_BYTES: usize = 4 << 20;

fn ordinary_line(log: &mut String, n: usize) {
    let _ = match n % 3 {
        0 => writeln!(
            log,
            "[{n:6}.000100] nvme nvme{}: queue {} is live at 0x{n:016x}",
            n % 8,
            n % 40
        ),
        1 => writeln!(
            log,
            "gpu{:02}:{n}:{} [3] NCCL INFO Channel 07/0 : 3[3] -> 11[3] via NET/IB",
            n % 64,
            n + 9
        ),
        _ => writeln!(log, "Mar  3 04:05:06 store1 systemd[1]: Started session {n} of user batch."),
    };
}

/// An error report in each of five formats in turn.
fn error(log: &mut String, n: usize) {
    let (qpn, index, host) = (0x100 + n % 0xffff, n % 0xffff, n % 64);
    let _ = match n % 5 {
        0 => write!(
            log,
            "mlx5: gpu{host:02}: got completion with error:\n{}00000000 00008813 08{qpn:06x} {index:04x}11d2\n",
            "00000000 00000000 00000000 00000000\n".repeat(3)
        ),
        1 => {
            let _ = writeln!(
                log,
                "[{n:6}.000200] infiniband mlx5_1: dump_cqe:272:(pid 0): dump error cqe"
            );
            for offset in [0x00, 0x10, 0x20] {
                let _ = writeln!(log, "[{n:6}.000201] {offset:08x}:{}", " 00".repeat(16));
            }
            writeln!(
                log,
                "[{n:6}.000202] 00000030: 00 00 00 00 93 00 52 04 0a 00 02 {host:02x} 00 07 11 d2"
            )
        }
        2 => write!(
            log,
            "[gpu{host:02}:{n}:0:{n}] ib_mlx5_log.c:177  Remote access on mlx5_0:1/IB (synd 0x13 vend 0x88 hw_synd 0/0)\n\
             [gpu{host:02}:{n}:0:{n}] ib_mlx5_log.c:177  RC QP {qpn:#x} wqe[{index}]: RDMA_READ s-- \
             [rva 0x7f0000001000 rkey 0x4321] [va 0x7f0000002000 len 4096 lkey 0x1234]\n"
        ),
        3 => writeln!(
            log,
            "gpu{host:02}:{n}:{n} [3] transport/net_ib.cc:1700 NCCL WARN NET/IB: Got completion from peer \
             192.0.2.{host}<4000> with status=5 opcode=0 len=0 vendor err 249 (Recv) hca mlx5_2"
        ),
        _ => writeln!(
            log,
            "[{n:6}.000300] mlx5_core 0000:17:00.0: mlx5_cmd_out_err:800:(pid 77): CREATE_MKEY(0x200) \
             op_mod(0x0) failed, status bad parameter(0x3), syndrome (0x123456), err(-22)"
        ),
    };
}

/// A log with `lines` ordinary lines before each error.
fn block(lines: usize) -> String {
    let (mut log, mut n) = (String::new(), 0);
    while log.len() < BLOCK_BYTES {
        (0..lines).for_each(|line| ordinary_line(&mut log, n * lines + line));
        error(&mut log, n);
        n += 1;
    }
    log
}

struct Usage {
    wall_seconds: f64,
    cpu_seconds: f64,
    peak_bytes: f64,
}

/// CPU time and memory are read just before the input ends, while the process is still there.
fn run(command: &mut Command, block: &str, repeats: usize) -> Usage {
    let start = Instant::now();
    let mut child = command.stdin(Stdio::piped()).spawn().expect("the program starts");
    let mut input = child.stdin.take().expect("a pipe");
    (0..repeats).for_each(|_| input.write_all(block.as_bytes()).expect("the program reads on"));
    let read = |file| fs::read_to_string(format!("/proc/{}/{file}", child.id())).expect("/proc");
    let first_number = |text: &str| text.split_whitespace().next()?.parse::<f64>().ok();
    let nanoseconds = first_number(&read("schedstat")).expect("a time");
    let peak_kib = read("status").split_once("VmHWM:").and_then(|(_, rest)| first_number(rest));
    drop(input);
    assert!(child.wait().expect("a status").success(), "{command:?}");
    Usage {
        wall_seconds: start.elapsed().as_secs_f64(),
        cpu_seconds: nanoseconds / 1e9,
        peak_bytes: peak_kib.expect("a size") * 1024.0,
    }
}

fn main() {
    let size = std::env::var("MLX5_LOG_MB").map_or(1000, |size| size.parse().expect("a number"));
    println!("log                   output  MB/s wall  MB/s CPU  peak MB  CPU time / grep's");
    for (name, lines) in [("an error in 100 lines", 100), ("nothing but errors", 0)] {
        let block = block(lines);
        let repeats = usize::div_ceil(size * 1_000_000, block.len());
        let megabytes = (repeats * block.len()) as f64 / 1e6;
        // With its output discarded, grep would stop at the first match.
        let mut grep = Command::new("grep");
        grep.args(["-ciE", "cqe|wqe|synd|completion|[0-9a-f]{8} [0-9a-f]{8}"]).env("LC_ALL", "C");
        let grep = run(grep.stdout(Stdio::piped()), &block, repeats);
        for (output, args) in [("text", &["decode"][..]), ("JSON", &["decode", "--json"])] {
            let mut decode = Command::new(env!("CARGO_BIN_EXE_mlx5"));
            let usage = run(decode.args(args).stdout(Stdio::null()), &block, repeats);
            println!(
                "{name:21} {output:6} {:10.0} {:9.0} {:8.1} {:18.1}",
                megabytes / usage.wall_seconds,
                megabytes / usage.cpu_seconds,
                usage.peak_bytes / 1e6,
                usage.cpu_seconds / grep.cpu_seconds,
            );
        }
    }
}
