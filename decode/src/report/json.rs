//! One JSON document, written a record at a time.

use std::io::{Result, Write};

use mlx5_codegen::Value;
use mlx5_prm::explain::Machine;
use serde::{Serialize, Serializer};

use super::Tally;
use crate::failure::Failure;
use crate::fields::Fields;
use crate::found::{Body, Found};

#[derive(Serialize)]
struct Json<'a> {
    kind: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    host: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    device: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    peer: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    direction: Option<&'static str>,
    fields: AllFields<'a>,
    summary: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    meaning: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    look_at: Option<&'static str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    hints: Vec<&'static str>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    notes: &'a [&'a str],
}

struct AllFields<'a>(Fields, &'a [Value<'a>]);

#[derive(Serialize)]
#[serde(untagged)]
enum Scalar {
    Number(u64),
    Hex(String),
}

impl Serialize for AllFields<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let fields = self.0.iter().map(|&(name, number)| (name, Scalar::Number(number)));
        let values = self.1.iter().map(|value| {
            (
                &*value.path,
                value.number().map_or_else(|| Scalar::Hex(value.to_string()), Scalar::Number),
            )
        });
        serializer.collect_map(fields.chain(values))
    }
}

const START: &str = "{\"records\":[";

pub(crate) fn record(
    out: &mut dyn Write,
    is_first: bool,
    record: &Found,
    values: &[Value<'_>],
    notes: &[&str],
) -> Result<()> {
    let Found { line, origin, body, .. } = record;
    let failure = body.failure();
    let json = Json {
        kind: body.kind(),
        line: *line,
        host: origin.host.as_deref(),
        device: origin.device.as_deref(),
        peer: origin.peer.as_deref(),
        direction: if let Body::Mailbox(mailbox) = body { Some(mailbox.direction()) } else { None },
        fields: AllFields(body.fields(), values),
        summary: &body.to_string(),
        meaning: failure.map(|failure| failure.meaning()),
        look_at: failure.map(look_at),
        hints: failure.map(|failure| failure.hints()).unwrap_or_default(),
        notes,
    };
    let mut text = Vec::with_capacity(1024);
    text.extend(if is_first { START } else { "," }.as_bytes());
    text.push(b'\n');
    serde_json::to_writer(&mut text, &json)?;
    out.write_all(&text)
}

fn look_at(failure: Failure) -> &'static str {
    match failure.machine() {
        Machine::Local => "local",
        Machine::Peer => "peer",
        Machine::Both => "both",
        Machine::PeerOrNetwork => "peer_or_network",
        Machine::Earlier => "earlier_error",
        _ => "unknown",
    }
}

pub(crate) fn finish(
    out: &mut dyn Write,
    tally: &Tally,
    fault: Option<&crate::Error>,
) -> Result<()> {
    write!(out, "{}]", if tally.records == 0 { START } else { "\n" })?;
    for (key, mark) in
        [("first_error", &tally.first_error), ("first_local_error", &tally.first_local_error)]
    {
        if let Some(mark) = mark {
            write!(out, ",\"{key}\":{}", mark.index)?;
        }
    }
    if let Some(fault) = fault {
        write!(out, ",\"error\":{}", serde_json::Value::from(fault.to_string()))?;
    }
    writeln!(out, "}}")
}
