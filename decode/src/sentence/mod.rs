//! Reads a sentence that reports a failure, whichever program worded it.
//!
//! Programs agree on little but the parts: a status or an event by name or number, a vendor
//! syndrome, a queue's number, a device, a peer. These are taken in any order, and the words between
//! them are passed over. What takes care is where a sentence ends, because a paste may break it into
//! lines or join it to the next one, and no part of another sentence may be taken for its own.

mod part;
mod value;

use self::part::Part;
pub(crate) use self::value::Number;
use crate::cursor::{Cursor, ascii};
use crate::event::Kind;
use crate::origin;

/// The longest sentence.
const LONGEST: usize = 768;

/// How much text without a part may pass once a line has ended.
const LONGEST_PAUSE: usize = 160;

/// How near a part must be to say the same again, as a constant and its words do.
const NEAR: usize = 32;

/// What a sentence is about, which decides what its words mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Topic {
    Completion,
    Event,
    Command,
}

/// Words with which programs start such a sentence. `~` is a space, an underscore or nothing.
#[derive(Debug)]
pub(crate) struct Lead {
    pub(crate) phrase: &'static str,
    pub(crate) topic: Topic,
    /// Only RDMA programs say it, so a bare number or a vague name after it is enough.
    pub(crate) is_sure: bool,
}

const fn lead(phrase: &'static str, topic: Topic, is_sure: bool) -> Lead {
    Lead { phrase, topic, is_sure }
}

pub(crate) const GOT_COMPLETION: Lead = lead("got completion", Topic::Completion, true);

pub(crate) const LEADS: &[Lead] = &[
    GOT_COMPLETION,
    lead("cq completion", Topic::Completion, true),
    lead("work completion", Topic::Completion, true),
    lead("failed for slice", Topic::Completion, true),
    lead("error wqe for slice", Topic::Completion, true),
    lead("poll~cq failed", Topic::Completion, true),
    lead("wc~status", Topic::Completion, true),
    lead("wc error", Topic::Completion, true),
    lead("verbs status", Topic::Completion, true),
    lead("completion with", Topic::Completion, false),
    lead("completion failed", Topic::Completion, false),
    lead("error polling", Topic::Completion, false),
    lead("error on cq", Topic::Completion, false),
    lead("for cqe", Topic::Completion, false),
    lead("async~event", Topic::Event, false),
    lead("asynchronous event", Topic::Event, false),
    lead("fatal event", Topic::Event, false),
    lead("unknown event type", Topic::Event, false),
    lead("qp event", Topic::Event, true),
    lead("devx", Topic::Command, false),
    lead("failed to modify qp", Topic::Command, false),
];

/// The parts of a sentence.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sentence {
    /// The status that is given in words, and whether these are vague.
    pub(crate) named_status: Option<(u64, bool)>,
    pub(crate) status: Option<u64>,
    pub(crate) kind: Option<&'static Kind>,
    pub(crate) vendor: Option<Number>,
    pub(crate) syndrome: Option<u64>,
    pub(crate) errno: Option<u64>,
    pub(crate) qpn: Option<u64>,
    pub(crate) cqn: Option<u64>,
    pub(crate) port: Option<u64>,
    pub(crate) device: Option<String>,
    pub(crate) peer: Option<String>,
    /// The words that look like a card's name, with nothing to say whose it is.
    mentions: Vec<String>,
    /// Where its last part ends.
    pub(crate) end: usize,
}

impl Sentence {
    /// Reads on from `start`.
    pub(crate) fn read(start: Cursor<'_>, topic: Topic) -> Self {
        let mut text = bounded(start);
        let mut this = Self { end: start.at, ..Self::default() };
        // What was known when the latest line ended.
        let mut earlier: Option<Self> = None;
        while let Some(byte) = text.peek() {
            if byte == b'\n' {
                earlier = Some(this.clone());
            }
            let is_later = earlier.is_some();
            if is_later && text.at > this.end + LONGEST_PAUSE {
                break;
            }
            if !part::may_start(text) {
                text.at += 1;
                continue;
            }
            if (is_later || this.has_subject()) && starts_sentence(text) {
                break;
            }
            let at = text.at;
            match Part::read(&mut text, topic) {
                None => text.at += 1,
                Some(Part::Mention(_)) if is_later => {}
                Some(part) => {
                    let is_near = at < this.end + NEAR && !text.text[this.end..at].contains(&b'\n');
                    if !this.add(part, is_near) {
                        // This is another sentence, which most likely began with its line.
                        return earlier.filter(Self::has_subject).unwrap_or(this);
                    }
                    let part = &text.text[at..text.at];
                    this.end = at + part.trim_ascii_end().len();
                    text.at = this.end;
                    if part.contains(&b'\n') {
                        earlier = Some(this.clone());
                    }
                }
            }
        }
        this
    }

    /// Reads only the part that starts at `start`.
    pub(crate) fn first(mut start: Cursor<'_>, topic: Topic) -> Option<Self> {
        let mut this = Self::default();
        this.add(Part::read(&mut start, topic)?, false);
        Some(Self { end: start.at, ..this })
    }

    /// Reads the part of the line before `start`, as far back as `floor` or the log's own prefix.
    pub(crate) fn before(start: Cursor<'_>, floor: usize, topic: Topic) -> Self {
        let at = start.at - start.prefix_from(floor).len();
        let mut text = Cursor { text: &start.text[..start.at], at };
        let mut this = Self::default();
        while text.peek().is_some() {
            if starts_word(text) && is_log_prefix(text) {
                this = Self { mentions: this.mentions, ..Self::default() };
            }
            match part::may_start(text).then(|| Part::read(&mut text, topic)).flatten() {
                None => text.at += 1,
                Some(part) if this.add(part.clone(), true) => {}
                Some(part) => {
                    this = Self::default();
                    this.add(part, true);
                }
            }
        }
        this
    }

    /// Takes from the words before the sentence what they say of its place.
    pub(crate) fn absorb_place(&mut self, before: Self) {
        self.qpn = self.qpn.or(before.qpn);
        self.cqn = self.cqn.or(before.cqn);
        self.port = self.port.or(before.port);
        self.device = self.device.take().or(before.device);
        self.peer = self.peer.take().or(before.peer);
        self.mentions.extend(before.mentions);
        if let [first, others @ ..] = &self.mentions[..]
            && others.iter().all(|other| other == first)
        {
            self.device.get_or_insert_with(|| first.clone());
        }
    }

    /// The status, by its name if there is one.
    pub(crate) fn any_status(&self) -> Option<u64> {
        self.named_status.map(|(number, _)| number).or(self.status)
    }

    fn has_subject(&self) -> bool {
        self.any_status().is_some() || self.kind.is_some() || self.syndrome.is_some()
    }

    /// False if the sentence already has such a part, or one that contradicts it.
    fn add(&mut self, part: Part, may_repeat: bool) -> bool {
        fn fill<T: PartialEq>(slot: &mut Option<T>, value: T, may_repeat: bool) -> bool {
            match slot {
                Some(old) => may_repeat && *old == value,
                None => slot.replace(value).is_none(),
            }
        }
        match part {
            Part::Status(number) | Part::NamedStatus { number, .. }
                if self.any_status().is_some_and(|other| other != number) =>
            {
                // Words such as "fatal error" may be no status at all.
                matches!(part, Part::NamedStatus { is_vague: true, .. })
            }
            Part::Status(number) => fill(&mut self.status, number, may_repeat),
            Part::NamedStatus { .. } if self.named_status.is_some() => may_repeat,
            Part::NamedStatus { number, is_vague, is_numbered, vendor } => {
                self.named_status = Some((number, is_vague));
                self.status = self.status.or(is_numbered.then_some(number));
                self.vendor = self.vendor.or(vendor);
                true
            }
            Part::Kind(kind) => fill(&mut self.kind, kind, may_repeat),
            Part::Vendor(code) => fill(&mut self.vendor, code, false),
            Part::Syndrome(code) => fill(&mut self.syndrome, code, false),
            Part::Errno(number) => fill(&mut self.errno, number, may_repeat),
            Part::Qpn(number) => fill(&mut self.qpn, number, true),
            Part::Cqn(number) => fill(&mut self.cqn, number, true),
            Part::Port(number) => fill(&mut self.port, number, true),
            Part::Device(name) => fill(&mut self.device, name, true),
            Part::Peer(address) => fill(&mut self.peer, address, true),
            Part::Mention(name) => {
                self.mentions.push(name);
                true
            }
        }
    }
}

/// `start`, in a text that ends at an empty line or at the prefix of the log's next message.
pub(crate) fn bounded(start: Cursor<'_>) -> Cursor<'_> {
    let limit = start.text.len().min(start.at + LONGEST);
    let gaps = memchr::memchr2_iter(b' ', b'\n', &start.text[start.at..limit]);
    let mut words = gaps.map(|gap| Cursor { at: start.at + gap + 1, ..start });
    let end =
        words.find(|word| start.text[word.at - 1..].starts_with(b"\n\n") || is_log_prefix(*word));
    Cursor { text: &start.text[..end.map_or(limit, |word| word.at)], ..start }
}

fn starts_word(text: Cursor<'_>) -> bool {
    text.before().last().is_none_or(u8::is_ascii_whitespace)
}

/// Whether the words here start a message of their own.
fn starts_sentence(text: Cursor<'_>) -> bool {
    let dumps = ["dump", "op mod", "error cqe", "cqe error"];
    LEADS.iter().map(|lead| lead.phrase).chain(dumps).any(|phrase| { text }.eat_words(phrase)) || {
        text
    }
    .eat("synd 0x")
}

/// Whether the word here is a time, a process, a rank or a place in the source, as loggers put first.
fn is_log_prefix(text: Cursor<'_>) -> bool {
    let word = text.token();
    let is_time = |it: &[u8]| {
        it.iter().zip(b"00:00:00").all(|(byte, shape)| match shape {
            b':' => *byte == b':',
            _ => byte.is_ascii_digit(),
        })
    };
    match word {
        [b'['] => text.rest().starts_with(b"[ "),
        [b'[', b'0'..=b'9' | b'[', ..] | b"mlx5_core" | b"mlx5:" => true,
        // glog's severity and date.
        [b'E' | b'W' | b'I' | b'F', date @ ..] if matches!(date.len(), 4 | 8) => {
            date.iter().all(u8::is_ascii_digit)
        }
        _ if !word.contains(&b':') => false,
        [b'[', ..] => true,
        _ => {
            let text = ascii(word);
            [".c:", ".cc:", ".cpp:", ".cu:"].iter().any(|ending| text.contains(ending))
                || !text.contains("::")
                    && (word.windows(8).any(is_time) || origin::process(text).is_some())
        }
    }
}
