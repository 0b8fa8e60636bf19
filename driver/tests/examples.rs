//! The examples, as programs, on the model.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};

/// A running example. It does not outlive a test that fails.
struct Example(Child);

impl Example {
    fn start(name: &str, arguments: &[&str]) -> Self {
        let this = std::env::current_exe().unwrap();
        let path = this.ancestors().nth(2).unwrap().join("examples").join(name);
        let child = Command::new(path).args(arguments).stdout(Stdio::piped()).spawn();
        Self(child.expect(
            "`cargo test` builds the examples; before `--test`, run `cargo build --examples`",
        ))
    }

    fn line(&mut self) -> String {
        // One byte at a time, so that nothing after the line is lost.
        let output = BufReader::with_capacity(1, self.0.stdout.as_mut().unwrap());
        output.lines().next().unwrap().unwrap()
    }

    /// Waits for it to succeed, and gives the rest of its output.
    #[track_caller]
    fn finish(mut self) -> String {
        let mut output = String::new();
        self.0.stdout.as_mut().unwrap().read_to_string(&mut output).unwrap();
        assert!(self.0.wait().unwrap().success(), "{output}");
        output
    }
}

impl Drop for Example {
    fn drop(&mut self) {
        _ = self.0.kill();
    }
}

#[test]
fn multi_lane() {
    for (device, placement) in [("sim:cx8", "reads, writes and sends"), ("sim:cx5", "")] {
        let output = Example::start("multi_lane", &[device]).finish();
        assert!(output.ends_with(&format!("{placement}, all intact\n")), "{output}");
    }
}

#[test]
fn failover() {
    let output = Example::start("failover", &[]).finish();
    let mut writes = output.lines().filter_map(|line| line.strip_prefix("write "));
    assert!((0..16).all(|n| writes.next().unwrap().starts_with(&format!("{n} "))), "{output}");
    assert!(output.contains("had arrived\n") && output.ends_with("all intact\n"), "{output}");
}

#[test]
fn transfer_engine_as_two_processes() {
    for failure in [&[][..], &["--fail-after", "7"]] {
        let arguments = [&["source", "--address", "127.0.0.1:0"], failure].concat();
        let mut source = Example::start("transfer_engine", &arguments);
        let address = source.line().replace("listening on ", "");
        let arguments = ["sink", "--address", &address, "--sequences", "16"];
        let received = Example::start("transfer_engine", &arguments).finish();
        assert!(received.starts_with("received 16 ") && received.ends_with("all intact\n"));
        let sent = source.finish();
        assert!(sent.ends_with("sent 16 sequences\n"), "{sent}");
        assert_eq!(sent.contains("go over the other rail"), !failure.is_empty(), "{sent}");
    }
}

#[test]
fn rping_as_two_processes() {
    let mut server = Example::start("rping", &["-s", "--device", "sim,udp"]);
    let line = server.line();
    let address = line.split(' ').nth(2).unwrap();
    let arguments = ["-c", "-a", address, "-C", "200", "-S", "5000", "--device", "sim,udp"];
    assert_eq!(
        Example::start("rping", &arguments).finish(),
        "200 pings of 5000 bytes, all intact\n"
    );
    assert_eq!(server.finish(), "served 200 pings\n");
}

#[test]
fn key_value_serves_a_thousand_connections_while_another_client_dies() {
    let mut server = Example::start("key_value", &["serve", "--connections", "1010"]);
    let address = server.line().replace("listening on ", "");
    let ask = |connections, rounds| {
        let arguments = ["ask", &address, "--connections", connections, "--rounds", rounds];
        let mut client = Example::start("key_value", &arguments);
        assert!(client.line().starts_with("connecting"));
        client
    };
    let mut doomed = ask("10", "1000000000");
    assert_eq!(doomed.line(), "10 connections");
    let client = ask("1000", "2");
    drop(doomed);
    assert_eq!(client.finish(), "1000 connections\n2000 values stored and fetched, all intact\n");
    let summary = server.finish();
    let most = summary.strip_prefix("1000 clients left and 10 were lost; ").expect(&summary);
    assert!(most.split(' ').next().unwrap().parse::<u32>().unwrap() >= 1000, "{summary}");
}
