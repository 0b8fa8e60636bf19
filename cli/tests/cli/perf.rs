use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, ChildStderr, Command, Stdio};

use crate::{Run, mlx5};

fn perf(options: &str) -> Run {
    mlx5(&Vec::from_iter(["perf", "--device", "sim"].into_iter().chain(options.split(' '))))
}

/// A server in a process of its own.
struct Server {
    child: Child,
    stderr: BufReader<ChildStderr>,
    port: u16,
}

impl Server {
    fn start(test: &str) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_mlx5"));
        command.args(["perf", test, "--device", "sim", "--port", "0", "--json"]);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (mut stderr, mut line) = (BufReader::new(child.stderr.take().unwrap()), String::new());
        stderr.read_line(&mut line).unwrap();
        let port = line.trim().strip_prefix("Waiting for a client at 127.0.0.1:").expect(&line);
        Self { child, stderr, port: port.parse().unwrap() }
    }

    fn finish(mut self) -> Run {
        let (mut stdout, mut stderr) = (String::new(), String::new());
        self.child.stdout.take().unwrap().read_to_string(&mut stdout).unwrap();
        self.stderr.read_to_string(&mut stderr).unwrap();
        Run { status: self.child.wait().unwrap().code().unwrap(), stdout, stderr }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
    }
}

#[test]
fn every_test_runs_in_loopback_and_counts_its_messages() {
    for (options, bytes, iterations) in [
        ("write_bw -s 4K -q 3 -t 8 -l 3 -Q 5", 4096, 900),
        ("read_bw -s 5000 -m 1024 -o 2", 5000, 300),
        ("send_bw -s 64 -I 64 -r 16 -e", 64, 300),
        ("atomic_bw -A cmp_and_swap -t 1", 8, 300),
        ("write_lat", 2, 300),
        ("ib_write_lat -s 300 -t 4 -F -c RC -i 1", 300, 300),
        ("read-lat -e", 2, 300),
        ("send_lat -t 2", 2, 300),
        ("atomic_lat", 8, 300),
        ("write_bw -b -s 64 -q 2 -u 14 --retry_count=5 --perform_warm_up", 64, 1200),
        ("send_bw -b -s 64 -r 8 --use-srq -q 2 --send_with_imm", 64, 1200),
        ("read_bw --reversed -s 64 -u 0", 64, 300),
        ("write_bw -R -s 64 -q 2 -T 96", 64, 600),
        ("write_lat --write_with_imm -e --latency_gap=1", 2, 300),
        ("write_bw -c UC -s 64 --flow_label=1,0x2 -q 3 -L 9 --pkey_index=0", 64, 900),
        ("write_lat -c UC", 2, 300),
        ("send_lat -c UC", 2, 300),
        ("send_bw -c ud -m 512", 512, 300),
        ("send_lat -c UD -R", 2, 300),
        ("send_lat -c DC", 2, 300),
        ("read_bw -c DC -s 64 -q 2 -b", 64, 1200),
        ("atomic_lat -c XRC", 8, 300),
        ("send_bw -c XRC -s 64 -q 2 -b", 64, 1200),
    ] {
        let run = perf(&format!("{options} --loopback -n 300 --json"));
        let report = run.json();
        let row = &report["results"][0];
        assert_eq!((run.status, &report["model"]), (0, &true.into()), "{run:?}");
        assert_eq!(
            (&row["bytes"], &row["iterations"]),
            (&bytes.into(), &iterations.into()),
            "{options}"
        );

        let rising: &[&str] = match options.contains("bw") {
            true => &["average_bytes_per_second", "peak_bytes_per_second"],
            false => &["min_us", "median_us", "p99_us", "p99_9_us", "max_us"],
        };
        let figures = Vec::from_iter(rising.iter().map(|name| row[name].as_f64().unwrap()));
        assert!(figures[0] > 0.0 && figures.is_sorted(), "{options}: {figures:?}");
    }
}

#[test]
fn the_table_has_perftests_columns_and_says_whose_figures_they_are() {
    let run = perf("write_bw --loopback --all -n 1 --report_gbits");
    assert!(
        run.has_line("#bytes #iterations BW peak[Gb/sec] BW average[Gb/sec] MsgRate[Mpps]"),
        "{run:?}"
    );
    assert!(run.stdout.contains("the software model's"));
    let sizes =
        run.stdout.lines().filter_map(|line| line.split_whitespace().next()?.parse::<u64>().ok());
    assert!(sizes.eq((1..=23).map(|log| 1 << log)));
}

#[test]
fn a_timed_run_ends_with_everything_completed() {
    let run = perf("send_bw --loopback -s 8 -q 2 -D 1 --json");
    assert!(run.json()["results"][0]["iterations"].as_u64().unwrap() > 0, "{run:?}");
}

#[test]
fn two_processes_report_the_same_figures() {
    for (test, options) in [
        ("write_lat", "-s 5000"),
        ("read_bw", "-s 5000 -R"),
        ("send_lat", "-c UD"),
        ("atomic_bw", "--reversed"),
    ] {
        let server = Server::start(test);
        let client = perf(&format!("{test} 127.0.0.1 -p {} -n 20 {options} --json", server.port));
        let server = server.finish();
        assert_eq!((client.status, server.status), (0, 0), "{client:?} {server:?}");
        let rows = [client, server].map(|run| run.json()["results"][0].clone());
        assert_eq!((&rows[0], &rows[0]["iterations"]), (&rows[1], &20.into()));
    }
}

#[test]
fn a_wrong_peer_is_explained_at_both_ends() {
    let server = Server::start("read_bw");
    let client = perf(&format!("write_bw 127.0.0.1 -p {}", server.port));
    for run in [client, server.finish()] {
        assert!(
            run.status == 2 && run.stderr.contains("server runs read_bw, and the client write_bw"),
            "{run:?}"
        );
    }

    for (greeting, words) in
        [("0000:000108:5ac3e1\n", "not this version of mlx5 perf"), ("", "has gone")]
    {
        let server = Server::start("write_bw");
        TcpStream::connect(("127.0.0.1", server.port))
            .unwrap()
            .write_all(greeting.as_bytes())
            .unwrap();
        let run = server.finish();
        assert!(run.status == 2 && run.stderr.contains(words), "{run:?}");
    }
}

#[test]
fn bad_options_are_named() {
    for (options, words) in [
        ("write_bw -s 0", "--size must be from 1 to 1073741824"),
        ("write_bw -s 2G", "--size must be"),
        ("write_bw -n 0", "--iters must be"),
        ("write_bw -m 1500", "--mtu must be"),
        ("write_bw -t 4 -l 5", "--post-list must be from 1 to 4"),
        ("write_bw -x 9", "GID index 9 is empty"),
        ("write_bw -c UD", "UD has no such operation"),
        ("read_bw -c UC", "UC has no such operation"),
        ("send_bw -c UD -m 512 -s 513", "at most the MTU, 512"),
        ("send_bw -c DC -R", "DC cannot use --rdma_cm"),
        ("send_lat -b", "--bidirectional does not apply to send_lat"),
        ("write_bw -u 32", "--qp-timeout must be"),
        ("write_bw -D 4 -f 2", "--margin needs"),
        ("write_bw -i 2", "each port of a ConnectX is a device"),
        ("write_bw --output=latency", "does not measure"),
        ("write_bw --run_infinitely --json", "use --out_json"),
        ("write_bw --use_cuda=0", "--use_cuda cannot be honoured: mlx5 perf links no GPU library"),
        ("write_bw --use_cuda 0 --use_cuda_dmabuf", "--use_cuda cannot be honoured"),
        ("write_bw -O", "--dualport cannot be honoured"),
        ("read_bw -o 0", "--outs must be"),
        ("atomic_bw -s 16", "an atomic has 8 bytes"),
        ("send_lat -q 2", "one QP"),
        ("write_lat -e", "cannot use --events"),
    ] {
        let run = perf(&format!("{options} --loopback"));
        assert!(run.status == 2 && run.stderr.contains(words), "{options}: {run:?}");
    }
}

#[test]
fn scripts_get_one_number_and_perftests_file() {
    let file = crate::file("perftest_out.json", "");
    let run = perf(&format!(
        "ib_write_bw --loopback -s 4K -n 50 -b -N -F --report_gbit --output=bandwidth --out_json --out_json_file={file}"
    ));
    let saved: serde_json::Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    let figure = |key: &str| saved["results"][key].as_f64().unwrap();
    assert_eq!(run.stdout, format!("{:.6}\n", figure("BW_average")), "{run:?}");
    assert!(run.stderr.contains("the software model's"));
    assert_eq!(saved["test_info"]["test"], "RDMA_Write_Bidirectional_BW_Test");
    assert_eq!(["MsgSize", "n_iterations", "BW_peak"].map(figure), [4096.0, 100.0, 0.0]);
    let gigabits = figure("MsgRate") * 1e6 * 4096.0 * 8.0 / 1e9;
    assert!((gigabits / figure("BW_average") - 1.0).abs() < 1e-9);
}

#[test]
fn a_figure_below_its_limit_is_status_1() {
    let status = |limit| perf(&format!("write_bw --loopback -s 8 -n 10 -w {limit}")).status;
    assert_eq!([status("0"), status("1e12")], [0, 1]);
}

#[test]
fn datagrams_that_find_no_receive_are_counted_as_lost() {
    let lost = |depth| {
        let run = perf(&format!("send_bw -c UD --loopback -s 8 -n 128 -l 128 -r {depth} --json"));
        run.json()["results"][0]["lost"].as_u64().unwrap()
    };
    assert_eq!(lost(128), 0);
    assert!((1..128).contains(&lost(1)));
}

#[test]
fn an_endless_run_prints_a_row_after_each_duration() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_mlx5"));
    command.args("perf write_bw -d sim --loopback -s 8 --run_infinitely -D 1".split(' '));
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    let rows = lines.filter(|line| line.starts_with(" 8 ")).take(2).count();
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(rows, 2);
}
