//! Any bytes, as a log and as the input of `mlx5 decode --as`.
//!
//! A random byte mostly spoils a row, and the decoder then goes no further. So half the mutations
//! keep to the form of a log.

#![no_main]

use std::sync::LazyLock;

use fastrand::Rng;
use mlx5_decode::{Decoder, Input, Options, QP_TYPES};

static DECODER: LazyLock<Decoder> = LazyLock::new(Decoder::new);

/// What mail, terminals and loggers put in a line.
const LITTER: [&str; 10] = [
    "\n",
    "=\n",
    "\r",
    "\x1b[0m",
    "\\n",
    "#012",
    "&nbsp;",
    "&gt; ",
    "> ",
    "[ 12.5] node1 mlx5_1: ",
];

/// Changes digits, or copies, removes, joins or litters a line.
fn edit(log: &[u8], rng: &mut Rng) -> Vec<u8> {
    let mut lines: Vec<_> = log.split_inclusive(|&byte| byte == b'\n').map(Vec::from).collect();
    let (at, other) = (rng.usize(..lines.len()), rng.usize(..lines.len()));
    let column = rng.usize(..lines[at].len());
    match rng.u8(..10) {
        0 => lines.insert(other, lines[at].clone()),
        1 => drop(lines.remove(at)),
        2 => drop(lines[at].pop()),
        3 => drop(lines[at].splice(column..column, rng.choice(LITTER).unwrap().bytes())),
        _ => {
            let digits = lines[at][column..].iter_mut().filter(|byte| byte.is_ascii_hexdigit());
            digits.take(rng.usize(1..=4)).for_each(|digit| *digit = rng.digit(16) as u8);
        }
    }
    lines.concat()
}

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    let mut rng = Rng::with_seed(seed.into());
    if size.min(max_size) < 2 || rng.bool() {
        return libfuzzer_sys::fuzzer_mutate(data, size, max_size);
    }
    let log = edit(&data[1..size], &mut rng);
    let size = max_size.min(1 + log.len());
    data[1..size].copy_from_slice(&log[..size - 1]);
    size
});

fn decode(log: &[u8], options: &Options, json: bool) -> (Option<bool>, Vec<u8>) {
    let mut out = Vec::new();
    let found = match json {
        true => DECODER.write_json(log, options, &mut out),
        false => DECODER.write_text(log, options, &mut out),
    };
    assert!(out.iter().all(|byte| matches!(byte, b'\n' | b' '..=b'~')));
    (found.ok(), out)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&choice, log)) = bytes.split_first() else { return };
    let input = match choice % 8 {
        5 => Input::Cqe,
        6 => Input::Wqe,
        7 => Input::Layout("query_cq_out".into()),
        _ => Input::Log,
    };
    let transport = QP_TYPES.get(usize::from(choice / 8 % 8)).map(|(_, transport)| *transport);
    let options =
        transport.into_iter().fold(Options::new().input(input.clone()), Options::transport);
    let (found, _) = decode(log, &options, false);

    let json = decode(log, &options, true);
    assert_eq!(json.0, found);
    if found.is_some() {
        serde_json::from_slice::<serde_json::Value>(&json.1).unwrap();
    }
    let read = DECODER.read(log, &options, |record| {
        assert!(record.fields().all(|(name, _)| record.field(name).is_some()));
        assert!(record.line().is_none_or(|line| (1..=log.len() as u64).contains(&line)));
    });
    assert_eq!(read.is_ok(), found.is_some());
    if let (Input::Log, true) = (input, log.is_ascii() && !log.contains(&b'\r')) {
        let lines: Vec<_> = log.split(|&byte| byte == b'\n').collect();
        assert!(
            decode(&lines.join(&b"\r\n"[..]), &options, true) == json,
            "CRLF changes the result"
        );
    }
});
