//! `mlx5 decode`. The logs are made up, in the formats that the drivers' sources print.

mod bare;
mod damage;
mod formats;
mod report;
mod sentences;

use serde_json::Value;

use crate::{Run, mlx5_with_input};

const ZERO_DWORDS: &str = "00000000 00000000 00000000 00000000";

/// The last row of a CQE: an RDMA read at index 0x21 of QP 0x4d2 was refused access.
const REFUSED_READ: &str = "00000000 00008813 100004d2 00215ad2";

/// The last row of a CQE: a receive at index 7 of QP 0x1f00 named a bad buffer.
const BAD_RECEIVE: &str = "00001111 92003204 00001f00 00073ce1";

/// Four rows, each after `prefix`.
fn dword_rows(prefix: &str, last: &str) -> String {
    [ZERO_DWORDS, ZERO_DWORDS, ZERO_DWORDS, last].map(|row| format!("{prefix}{row}\n")).concat()
}

fn libmlx5(host: &str, last: &str) -> String {
    format!("mlx5: {host}: got completion with error:\n{}", dword_rows("", last))
}

fn bytes(dwords: &str) -> Vec<u8> {
    dwords
        .split_whitespace()
        .flat_map(|word| u32::from_str_radix(word, 16).unwrap().to_be_bytes())
        .collect()
}

/// `dwords` as the kernel's `print_hex_dump` shows them.
fn byte_rows(prefix: &str, dwords: &str) -> String {
    let row = |(index, row): (usize, &[u8])| {
        let words: String = row.iter().map(|byte| format!(" {byte:02x}")).collect();
        format!("{prefix}{:08x}:{words}\n", index * 16)
    };
    bytes(dwords).chunks(16).enumerate().map(row).collect()
}

/// `dwords` as the kernel's `dump_buf` shows them.
fn command_rows(slot: u8, dwords: &str) -> String {
    let words: Vec<_> = dwords.split_whitespace().collect();
    let row = |(index, row): (usize, &[&str])| {
        format!("[ 7.5] cmd[{slot}]: {:03x}: {}\n", index * 16, row.join(" "))
    };
    words.chunks(4).enumerate().map(row).collect()
}

fn decode(args: &[&str], log: impl AsRef<[u8]>) -> Run {
    mlx5_with_input(&[&["decode"], args].concat(), log.as_ref())
}

fn records_with(args: &[&str], log: impl AsRef<[u8]>) -> Vec<Value> {
    decode(&[&["--json"], args].concat(), log).json()["records"].as_array().unwrap().clone()
}

fn records(log: impl AsRef<[u8]>) -> Vec<Value> {
    records_with(&[], log)
}

/// Each of `expected` is a kind and then fields: `name=hex`, or `!name` for one that must be absent.
#[track_caller]
fn check(records: &[Value], expected: &[&str]) {
    assert_eq!(records.len(), expected.len(), "{records:#?}");
    for (record, expected) in records.iter().zip(expected) {
        let mut words = expected.split_whitespace();
        assert_eq!(record["kind"].as_str(), words.next(), "{record:#}");
        for word in words {
            let (name, value) = match word.split_once('=') {
                Some((name, hex)) => (name, u64::from_str_radix(hex, 16).unwrap().into()),
                None => (word.strip_prefix('!').unwrap(), Value::Null),
            };
            assert_eq!(record["fields"][name], value, "{name} in {record:#}");
        }
    }
}

fn has_note(record: &Value, words: &str) -> bool {
    record["notes"]
        .as_array()
        .into_iter()
        .flatten()
        .any(|note| note.as_str().unwrap().contains(words))
}
