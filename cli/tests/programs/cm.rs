//! The connection manager, and programs that find each other.

use std::thread;
use std::time::Duration;

use crate::{CM, passes, run};

#[test]
fn a_connection_carries_its_parameters_and_ends_cleanly() {
    for device in ["sim,udp", "sim,roce", "sim,ib"] {
        passes(&["--strict", "--device", device], &[&CM, "connection"]);
    }
}

#[test]
fn the_machine_has_an_ipv6_name_too() {
    passes(&["--strict"], &[&CM, "ipv6"]);
}

#[test]
fn a_refusal_has_its_reason() {
    passes(&[], &[&CM, "refusals"]);
}

#[test]
fn a_server_may_listen_a_moment_after_its_client_has_asked() {
    passes(&[], &[&CM, "late_server"]);
}

/// The sender destroys its QP as soon as it has posted. Each of the two pauses for three seconds.
#[test]
fn the_last_sends_leave_before_their_qp_is_destroyed() {
    pair(&[], "mckey -m 239.88.7.7", "mckey -m 239.88.7.7 -s");
}

#[test]
fn a_ud_service_names_its_queue() {
    passes(&["--strict"], &[&CM, "datagram_service"]);
}

#[test]
fn processes_share_the_machines_ports_and_disconnect_when_they_exit() {
    passes(&[], &[&CM, "two_processes"]);
}

#[test]
fn channels_can_be_polled_changed_and_cancelled_in() {
    passes(&["--strict"], &[&CM, "channels"]);
}

#[test]
fn every_thread_that_waits_on_a_channel_is_woken() {
    passes(&[], &[&CM, "threads"]);
}

#[test]
fn many_clients_are_told_apart_and_crowd_out_no_request() {
    passes(&[], &[&CM, "many_clients"]);
}

#[test]
fn a_signals_handler_can_exit_from_within_a_call() {
    (0..8).for_each(|_| _ = passes(&[], &[&CM, "exit_in_handler"]));
}

#[test]
fn mistakes_get_an_errno_and_an_explanation() {
    let said = passes(&[], &[&CM, "mistakes"]).stderr;
    assert!(
        said.contains("no device has the address 127.88.255.254; mlx5_0 has 127.88."),
        "{said}"
    );
}

/// Runs a server, and its client as soon as that finds it. Gives what the client printed.
fn pair(options: &[&str], server: &str, client: &str) -> String {
    let limited =
        |line| Vec::from_iter(["timeout", "100"].into_iter().chain(str::split(line, ' ')));
    thread::scope(|scope| {
        let serving = scope.spawn(|| passes(options, &limited(server)));
        loop {
            thread::sleep(Duration::from_millis(300));
            let (was_over, client) = (serving.is_finished(), run(options, &limited(client)));
            if client.status == Some(0) {
                return client.stdout;
            }
            assert!(!was_over, "{client:?}");
        }
    })
}

#[test]
fn stock_programs_meet_at_localhost_with_no_options() {
    let write = "ib_write_bw -F -n 50 -s 4096 -p 18601";
    assert!(pair(&[], write, &format!("{write} 127.0.0.1")).contains(" 4096 "));
    assert!(pair(&[], &format!("{write} -R"), &format!("{write} -R 127.0.0.1")).contains(" 4096 "));
    assert!(
        pair(&[], "rdma_server -p 18602", "rdma_client -p 18602 -s 127.0.0.1").contains("end 0")
    );
}

/// It takes an event, arms, and then polls once, so an event too many or out of turn fails it.
#[test]
fn a_channel_gives_one_event_for_each_completion_and_in_their_order() {
    let send = "ib_send_lat -F -n 300 -e -p 18604";
    assert!(pair(&[], send, &format!("{send} 127.0.0.1")).contains(" 300 "));
    let read = "ib_read_bw -F -n 1000 -s 64 -e -Q 1 -p 18605";
    assert!(pair(&[], read, &format!("{read} 127.0.0.1")).contains(" 1000 "));
}

#[test]
fn rping_checks_its_data_on_a_hostile_network_with_a_qp_of_its_own() {
    let hostile =
        ["--drop", "30", "--duplicate", "30", "--delay", "30", "--reorder", "--seed", "1"];
    let common = "-a 127.0.0.1 -p 18603 -C 20 -S 9000 -V -q";
    pair(&hostile, &format!("rping -s {common}"), &format!("rping -c {common}"));
}
