//! The capture and the trace.

use std::io::{Cursor, ErrorKind};
use std::sync::mpsc;

use super::*;
use crate::end::RC;
use crate::tap::Tap;

#[test]
fn a_packet_has_the_bytes_that_scapy_gives_it() {
    let (fabric, mut a, b) = RC.pair();
    let tap = Tap::on(&fabric);
    a.write(a.address(0), b"hello");
    a.post(a.put(&b, 0, 5));
    fabric.run_until_idle();
    let datagrams = Vec::from_iter(tap.datagrams().iter().map(hex::encode));
    let write = "0a70ffff00000120800000000000000100110000001000420000000568656c6c6f00000072d6bdac";
    assert_eq!(datagrams, [write, "1140ffff00000120000000001f000000cdb76f45"]);
}

#[test]
fn a_capture_that_cannot_be_written_says_so_and_stops_no_traffic() {
    let (fabric, mut a, b) = RC.pair();
    fabric.start_capture(Cursor::new([0; 32])).unwrap();
    a.post(a.put(&b, 0, 8));
    assert_eq!(a.outcomes(), [(0, OK)]);
    assert_eq!(fabric.finish_capture().unwrap_err().kind(), ErrorKind::WriteZero);
}

#[test]
fn the_trace_decodes_a_wqe_and_its_completion() {
    let (fabric, mut a, b) = RC.pair();
    let (sender, lines) = mpsc::channel();
    a.function.set_trace(move |record| sender.send(record.to_string()).unwrap());
    a.post(a.put(&b, 0, 8));
    fabric.run_until_idle();
    let lines = Vec::from_iter(lines.try_iter());
    let [wqe, cqe] = &lines[..] else { panic!("{lines:?}") };
    assert!(wqe.starts_with("wqe ") && wqe.contains("RDMA_WRITE"), "{wqe}");
    assert!(cqe.starts_with("cqe on ") && cqe.contains("RDMA_WRITE"), "{cqe}");
}

#[test]
fn the_list_of_violations_is_bounded() {
    let (_, a, _b) = RC.pair();
    (0..2000).for_each(|_| a.write_uar(0, &[0]));
    assert_eq!(a.function.take_violations().len(), 1024);
}
