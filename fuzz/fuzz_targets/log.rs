//! Any bytes, as a log and as the input of `mlx5 decode --as`.

#![no_main]

// The program is no library, but its decoder stands alone.
#[path = "../../cli/src/decoder/mod.rs"]
mod decoder;

use std::sync::LazyLock;

use decoder::{Decoder, Input, Options, QP_TYPES};
use mlx5_codegen::{Schema, Source};

static DECODER: LazyLock<Decoder> = LazyLock::new(|| {
    let sources: Vec<_> =
        mlx5_prm::SOURCES.iter().map(|(name, text)| Source::new(*name, text)).collect();
    Decoder::new(Schema::parse(&sources).unwrap()).unwrap()
});

fn decode(log: &[u8], options: &Options) -> (Option<bool>, Vec<u8>) {
    let mut out = Vec::new();
    let found = DECODER.decode(log, options, &mut out).ok();
    assert!(out.iter().all(|byte| matches!(byte, b'\n' | b' '..=b'~')));
    (found, out)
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
    let mut options = Options { input, transport, json: false };
    let (found, _) = decode(log, &options);

    options.json = true;
    let json = decode(log, &options);
    assert_eq!(json.0, found);
    if found.is_some() {
        serde_json::from_slice::<serde_json::Value>(&json.1).unwrap();
    }
    if let (Input::Log, true) = (&options.input, log.is_ascii() && !log.contains(&b'\r')) {
        let lines: Vec<_> = log.split(|&byte| byte == b'\n').collect();
        assert!(decode(&lines.join(&b"\r\n"[..]), &options) == json, "CRLF changes the result");
    }
});
