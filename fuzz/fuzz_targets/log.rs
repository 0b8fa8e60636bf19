//! Any bytes, as a log and as the input of `mlx5 decode --as`.

#![no_main]

use std::sync::LazyLock;

use mlx5_decode::{Decoder, Input, Options, QP_TYPES};

static DECODER: LazyLock<Decoder> = LazyLock::new(Decoder::new);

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
    if let (Input::Log, true) = (input, log.is_ascii() && !log.contains(&b'\r')) {
        let lines: Vec<_> = log.split(|&byte| byte == b'\n').collect();
        assert!(
            decode(&lines.join(&b"\r\n"[..]), &options, true) == json,
            "CRLF changes the result"
        );
    }
});
