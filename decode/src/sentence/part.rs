//! The parts that sentences share, and the words that introduce each.

use std::sync::LazyLock;

use super::Topic;
use super::value::{self, Number};
use crate::cursor::Cursor;
use crate::errno::ERRNOS;
use crate::event::{KINDS, Kind};
use crate::status::STATUSES;

/// The largest number of a QP or a CQ.
const QUEUE: u64 = 0xff_ffff;

/// Longer spellings come first. Linux prints `vend_err`, in hexadecimal with or without `0x`.
const VENDOR: [&str; 12] = [
    "vendor error syndrome",
    "vendor error code",
    "vendor err synd",
    "vendor error",
    "vendor err",
    "vendor syndrome",
    "vendor code",
    "vendor",
    "vend err",
    "vend",
    "syndrome",
    "syndrom",
];

#[derive(Clone, Debug)]
pub(super) enum Part {
    /// A completion's status or a command's.
    Status(u64),
    NamedStatus {
        number: u64,
        is_vague: bool,
        /// The number follows the name.
        is_numbered: bool,
        /// NFS puts it beside that number.
        vendor: Option<Number>,
    },
    Kind(&'static Kind),
    Vendor(Number),
    Syndrome(u64),
    Errno(u64),
    Qpn(u64),
    Cqn(u64),
    Port(u64),
    Device(String),
    /// A card's name, with no word to say that it is this end's.
    Mention(String),
    Peer(String),
}

/// Whether a part may start here. Some versions of UCX glue `vendor_err` to the number before it.
pub(super) fn may_start(text: Cursor<'_>) -> bool {
    let follows_word = text.before().last().is_some_and(u8::is_ascii_alphanumeric);
    text.peek().is_some_and(|byte| byte.is_ascii_alphabetic() && (!follows_word || byte == b'v'))
}

impl Part {
    /// Moves past the part that starts here, or stays.
    pub(super) fn read(text: &mut Cursor<'_>, topic: Topic) -> Option<Self> {
        type Reader = fn(&mut Cursor<'_>) -> Option<Part>;
        let readers: &[Reader] = match topic {
            Topic::Completion => &[named_status, status, vendor, queue, device, peer],
            Topic::Event => &[kind, queue, port, device],
            Topic::Command => &[command_code, errno, device],
        };
        readers.iter().find_map(|reader| {
            let mut after = *text;
            reader(&mut after).inspect(|_| *text = after)
        })
    }
}

fn eat_any(text: &mut Cursor<'_>, choices: &[&str]) -> bool {
    choices.iter().any(|words| text.eat_words(words))
}

/// Moves past the start of a constant's name, such as `IBV_WC_`.
fn eat_family(text: &mut Cursor<'_>, families: &[&str]) -> bool {
    eat_any(text, families) && {
        text.skip(b"_\n");
        true
    }
}

/// A quick test by two letters, which spares most words a comparison with every name.
fn may_start_status(text: Cursor<'_>) -> bool {
    fn bit(letter: u8) -> u32 {
        1 << (letter % 32)
    }
    static SECOND_LETTERS: LazyLock<[u32; 32]> = LazyLock::new(|| {
        let mut table = [0; 32];
        let names = STATUSES.iter().flat_map(|it| it.names.iter().chain(it.vague_names));
        for name in names.chain(&["ib"]).map(|name| name.as_bytes()) {
            table[usize::from(name[0] % 32)] |= bit(name[1]) | bit(b'\n');
        }
        table
    });
    matches!(*text.rest(), [first, second, ..] if SECOND_LETTERS[usize::from(first % 32)] & bit(second) != 0)
}

fn named_status(text: &mut Cursor<'_>) -> Option<Part> {
    let start = *text;
    may_start_status(start).then_some(())?;
    let is_constant = eat_family(text, &["ibv wc", "ib wc"]);
    let (number, is_vague) =
        (0..).zip(STATUSES).find_map(|(number, status)| match is_constant {
            true => text.eat_words(status.constant).then_some((number, false)),
            false if eat_any(text, status.names) => Some((number, false)),
            false => eat_any(text, status.vague_names).then_some((number, true)),
        })?;
    // A failed assertion quotes its comparison, and Markdown's prose a constant.
    if start.follows("==") || start.follows("!=") || is_constant && start.before().ends_with(b"`") {
        return None;
    }
    let (mut after, mut vendor) = (*text, None);
    let is_numbered = ["(%d", ")%d"].iter().find_map(|it| after.number(it)) == Some(number);
    if is_numbered {
        vendor = after.number("/0x%x)").map(Number::exactly);
        *text = after;
    }
    Some(Part::NamedStatus { number, is_vague, is_numbered, vendor })
}

fn status(text: &mut Cursor<'_>) -> Option<Part> {
    let start = *text;
    let keys = ["status number", "status code", "status", "with error", "completion failed"];
    // NVSHMEM's "non-zero status" is an errno, or a code of its own.
    (eat_any(text, &keys) && !start.follows("zero") && !start.follows("exit")).then_some(())?;
    Some(Part::Status(value::number(text, STATUSES.len() as u64 - 1)?.value))
}

fn vendor(text: &mut Cursor<'_>) -> Option<Part> {
    let key = VENDOR.iter().find(|key| text.eat_words(key))?;
    let number = value::number(text, u8::MAX.into())?;
    Some(Part::Vendor(match number.as_hexadecimal {
        Some(code) if key.starts_with("vend ") => Number::exactly(code),
        _ => number,
    }))
}

fn kind(text: &mut Cursor<'_>) -> Option<Part> {
    let is_constant = eat_family(text, &["ibv event", "ib event"]);
    // `PATH_MIG_ERR` comes after `PATH_MIG`, and begins with it.
    let mut kinds = KINDS.iter().rev();
    let kind = kinds.find(|kind| match is_constant {
        true => text.eat_words(kind.constant),
        false => eat_any(text, kind.names) || eat_any(text, kind.vague_names),
    });
    kind.map(Part::Kind)
}

fn queue(text: &mut Cursor<'_>) -> Option<Part> {
    let start = *text;
    let follows = |words: &[&str]| words.iter().any(|word| start.follows(word));
    // A number after a bare "QP" is more often a pointer or an index.
    if eat_any(text, &["qp number", "qp num", "qpn", "dctn"])
        || text.eat_words("qp") && follows(&["attached", "error on"])
    {
        let is_peers = follows(&["remote", "dest", "dst", "src", "peer"]);
        return value::number(text, QUEUE).filter(|_| !is_peers).map(|it| Part::Qpn(it.value));
    }
    *text = start;
    text.eat_words("cqn").then_some(())?;
    Some(Part::Cqn(value::number(text, QUEUE)?.value))
}

fn port(text: &mut Cursor<'_>) -> Option<Part> {
    eat_any(text, &["port num", "port"]).then_some(())?;
    Some(Part::Port(value::number(text, u8::MAX.into())?.value))
}

fn device(text: &mut Cursor<'_>) -> Option<Part> {
    let keys = ["hca", "local nic", "for context", "on device", "event on", "failed on"];
    if eat_any(text, &keys) {
        return value::device(text).map(Part::Device);
    }
    let is_peers = text.before().ends_with(b"@");
    value::mlx5_device(text).filter(|_| !is_peers).map(Part::Mention)
}

fn peer(text: &mut Cursor<'_>) -> Option<Part> {
    eat_any(text, &["from peer", "peer nic"]).then_some(())?;
    value::address(text).map(Part::Peer)
}

/// Every program prints a command's codes in hexadecimal, most of them without saying so.
fn command_code(text: &mut Cursor<'_>) -> Option<Part> {
    if text.eat_words("syndrome") {
        // Only the words after it show that digits on the next line are the end of this number.
        let mut after = *text;
        if let Some(syndrome) = after.number("%x:")
            && errno(&mut after.past_blanks()).is_some()
        {
            *text = after;
            return Some(Part::Syndrome(syndrome));
        }
        return value::hexadecimal(text, u32::MAX.into()).map(Part::Syndrome);
    }
    (!text.follows("zero") && text.eat_words("status")).then_some(())?;
    value::hexadecimal(text, u8::MAX.into()).map(Part::Status)
}

fn errno(text: &mut Cursor<'_>) -> Option<Part> {
    if text.eat_words("errno") {
        text.skip(b" :=(-");
        return text.number("%d").map(Part::Errno);
    }
    let found = ERRNOS.iter().find(|(_, constant, words)| eat_any(text, &[constant, words]));
    found.map(|(number, ..)| Part::Errno(*number))
}
