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
    for (test, size) in [("write_lat", 5000), ("read_bw", 5000), ("send_lat", 2), ("atomic_bw", 8)]
    {
        let server = Server::start(test);
        let client = perf(&format!("{test} 127.0.0.1 -p {} -n 20 -s {size} --json", server.port));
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
        ("write_bw -c UD", "possible values: RC"),
        ("read_bw -o 0", "--outs must be"),
        ("atomic_bw -s 16", "an atomic has 8 bytes"),
        ("send_lat -q 2", "one QP"),
        ("write_lat -e", "cannot use --events"),
    ] {
        let run = perf(&format!("{options} --loopback"));
        assert!(run.status == 2 && run.stderr.contains(words), "{options}: {run:?}");
    }
}
