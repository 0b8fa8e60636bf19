//! Completions and events as programs report them, in the terms of verbs.

use super::{Message, Reading};
use crate::completion::Completion;
use crate::cursor::{Cursor, ascii};
use crate::event::{Event, KINDS};
use crate::origin::{ends_with, is_host};
use crate::sentence::{self, Lead, Sentence, Topic};
use crate::status::{self, STATUSES};

/// The first words of each name that shows by itself what a sentence is about.
pub(super) fn telling_words() -> Vec<&'static str> {
    let statuses = STATUSES.iter().flat_map(|status| status.names);
    let names = statuses.chain(KINDS.iter().flat_map(|kind| kind.names));
    let first_two =
        |name: &&'static str| name.match_indices(' ').nth(1).map_or(*name, |(end, _)| &name[..end]);
    let constants = ["ibv_wc_", "ib_wc_", "ibv_event_", "ib_event_"];
    let mut words: Vec<_> = names.map(first_two).chain(constants).collect();
    words.sort_unstable();
    words.dedup();
    words
}

/// A sentence that starts with `lead`.
pub(super) fn led(r: &mut Reading<'_>, lead: &Lead) -> Option<Message> {
    // Source code compares a status, and calls `ibv_get_async_event`.
    let is_compared = [b"==", b"!="].iter().any(|it| r.text.past_blanks().rest().starts_with(*it));
    if is_compared || r.start.follows("get") {
        return None;
    }
    let mut sentence = Sentence::read(r.start, lead.topic);
    if lead.topic == Topic::Event {
        let number = event_number(r, lead.is_sure).filter(|_| sentence.kind.is_none());
        (sentence.kind.is_some() || number.is_some()).then_some(())?;
        sentence.absorb_place(Sentence::before(r.start, r.floor, lead.topic));
        return Some(event(r, sentence, number));
    }
    sentence.any_status()?;
    sentence.absorb_place(Sentence::before(r.start, r.floor, lead.topic));
    completion(r, sentence, lead.is_sure)
}

/// A sentence that is known only by the name of a status or an event.
pub(super) fn named(r: &mut Reading<'_>) -> Option<Message> {
    let (first, is_reported) = (first_part(r.start), is_reported(r.start));
    if first.kind.is_some() && is_reported {
        let mut sentence = Sentence::read(r.start, Topic::Event);
        sentence.absorb_place(Sentence::before(r.start, r.floor, Topic::Event));
        return Some(event(r, sentence, None));
    }
    first.named_status.filter(|(_, is_vague)| !is_vague)?;
    if has_ucx_codes(Cursor { at: first.end, ..r.start }) {
        return None;
    }
    let sentence = around(r);
    let has_numbers = sentence.status.is_some() || sentence.vendor.is_some();
    (is_reported || has_numbers).then(|| completion(r, sentence, true)).flatten()
}

/// A sentence that is known only by its vendor syndrome.
pub(super) fn with_vendor_syndrome(r: &mut Reading<'_>) -> Option<Message> {
    let sentence = around(r);
    sentence.vendor.and_then(|_| completion(r, sentence, false))
}

/// The status or event whose name starts at `start`.
fn first_part(start: Cursor<'_>) -> Sentence {
    Sentence::first(start, Topic::Event)
        .or_else(|| Sentence::first(start, Topic::Completion))
        .unwrap_or_default()
}

/// A completion's sentence, of which the phrase is in the middle.
fn around(r: &Reading<'_>) -> Sentence {
    let before = Sentence::before(r.start, r.floor, Topic::Completion);
    let mut sentence = Sentence::read(r.start, Topic::Completion);
    // A status on a later line is that line's own, if this line has one already.
    if before.any_status().zip(sentence.any_status()).is_some_and(|(before, after)| before != after)
    {
        sentence = Sentence::read(r.start.in_line(), Topic::Completion);
    }
    if sentence.any_status().is_none_or(|status| before.any_status() == Some(status)) {
        sentence.named_status = sentence.named_status.or(before.named_status);
        sentence.status = sentence.status.or(before.status);
    }
    sentence.vendor = sentence.vendor.or(before.vendor);
    sentence.absorb_place(before);
    sentence
}

/// Whether a name stands as in a log, and not as in prose or in source code.
fn is_reported(name: Cursor<'_>) -> bool {
    let before = name.before().trim_ascii_end();
    let introduces = ["status", "error", "event", "failed", "with"];
    match before {
        [.., b'=' | b'!', b'='] => false,
        [] | [.., b':' | b'(' | b'[' | b'=' | b'-' | b']' | b'"' | b'\'' | b','] => true,
        _ => name.prefix().trim().is_empty() || introduces.iter().any(|word| name.follows(word)),
    }
}

/// `is_sure` says that the words so far are only RDMA's.
pub(super) fn completion(
    r: &mut Reading<'_>,
    sentence: Sentence,
    is_sure: bool,
) -> Option<Message> {
    let status = sentence.any_status().filter(|&status| status != 0)?;
    let is_named = match sentence.named_status {
        Some((_, is_vague)) => !is_vague || sentence.status.is_some(),
        None => false,
    };
    let has_more = sentence.vendor.is_some() || sentence.qpn.is_some();
    if !(is_sure || is_named || has_more) {
        return None;
    }
    let vendor = sentence.vendor.map(|number| match number.as_hexadecimal {
        Some(code)
            if status::is_usual_vendor_syndrome(status, code)
                && !status::is_usual_vendor_syndrome(status, number.value) =>
        {
            let note = "the vendor syndrome has no 0x, but suits the status as hexadecimal";
            r.notes.push(note.into());
            code
        }
        _ => number.value,
    });
    let mut completion = Completion::from_verbs(status, vendor);
    completion.qpn = sentence.qpn;
    r.text.at = r.text.at.max(sentence.end);
    (r.origin.device, r.origin.peer) = (sentence.device, sentence.peer);
    open_mpi_hosts(r);
    Some(Message::Echo(completion))
}

/// UCX's own transports name a status too, and go on "on DEVICE (synd" with the CQE's codes.
fn has_ucx_codes(after: Cursor<'_>) -> bool {
    let near = &after.rest()[..after.rest().len().min(48)];
    memchr::memchr(b'(', near).is_some_and(|at| {
        let words = ascii(&near[..at]).split_ascii_whitespace().count();
        words <= 4 && Cursor { at: after.at + at, ..after }.eat("(synd 0x")
    })
}

/// Open MPI says "from HOST to: PEER" ahead of its sentence.
fn open_mpi_hosts(r: &mut Reading<'_>) {
    let mut words = ascii(r.start.before()).split_ascii_whitespace().rev();
    if let [Some(peer), Some("to:"), Some(host), Some("from")] = [(); 4].map(|()| words.next()) {
        let name = |name: &str| (is_host(name) && name != "unknown").then(|| name.into());
        (r.origin.host, r.origin.peer) = (name(host), name(peer));
    }
}

/// The number that follows the lead, if the line shows it to be one of verbs'.
fn event_number(r: &Reading<'_>, is_sure: bool) -> Option<u64> {
    let mut text = sentence::bounded(r.text).in_line();
    text.skip(b" :(");
    let number = text.number("%d").filter(|_| text.peek().is_none_or(|it| b" ,)\n".contains(&it)));
    let is_rdma = |word: &str| ["NET/IB", "UCX", "IB"].contains(&word) || word.starts_with("mlx5_");
    number.filter(|_| is_sure || r.start.prefix().split_ascii_whitespace().any(is_rdma))
}

fn event(r: &mut Reading<'_>, sentence: Sentence, number: Option<u64>) -> Message {
    let numbered = || KINDS.iter().find(|kind| number.is_some() && kind.number == number);
    let Sentence { qpn, cqn, mut port, device, end, .. } = sentence;
    (r.text.at, r.origin.device) = (r.text.at.max(end), device);

    // NCCL says "NET/IB : DEVICE:PORT", and Open MPI has the host on a line of its own.
    let words: Vec<_> = ascii(r.start.before()).split_ascii_whitespace().collect();
    for three in words.windows(3).rev().take(12) {
        if let ["NET/IB", ":", place] = three
            && r.start.prefix_from(r.floor).contains(place)
            && let Some((device, number)) = place.split_once(':')
            && let Ok(number) = number.parse()
        {
            (r.origin.device, port) = (Some(device.into()), Some(number));
            break;
        } else if let ["Local", "host:", host] = three
            && ends_with(words[words.len() - 1], "(")
        {
            r.origin.host = Some((*host).into());
        }
    }
    let kind = sentence.kind.or_else(numbered);
    Message::Event(Event { kind, number, qpn, cqn, port, ..Event::default() })
}
