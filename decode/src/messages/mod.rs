//! The messages that drivers and programs print, each known by a phrase.

mod devx;
mod kernel;
pub(crate) mod ucx;
mod verbs;

use mlx5_prm::wqe::Transport;
use mlx5_prm::{CommandOpcode, CommandStatus, Cqe64, Cqe128, CqeOpcode, Enum, WqeOpcode, u4, u24};

use crate::command::{Heading, Refusal};
use crate::completion::Completion;
use crate::cursor::{Cursor, ascii};
use crate::dump::{Content, CqeHeader};
use crate::event::Event;
use crate::fields::Notes;
use crate::health::Health;
use crate::origin::{Origin, ends_with, starts_with};
use crate::rows::slot;
use crate::sentence::{GOT_COMPLETION, LEADS, Lead, Sentence, Topic};
use crate::wqe::Queue;

pub(crate) enum Message {
    /// Rows follow.
    Header(Content),
    /// The command in this slot has no more rows.
    EndOfCommand(Option<u64>),
    /// A completion as text.
    Summary(Completion),
    /// The same from a program that may be repeating what the driver just dumped.
    Echo(Completion),
    /// UCX's report of an error: its codes, its WQE, or both.
    Ucx(Option<Completion>, Option<ucx::Request>),
    Refusal(Refusal),
    Timeout(CommandOpcode),
    Event(Event),
    /// One line of a health report.
    Health(Health),
}

/// What one message says about a later one.
#[derive(Debug, Default)]
pub(crate) struct Memory {
    side: Option<CqeOpcode>,
    is_ipoib: bool,
}

/// What a reader works with.
pub(crate) struct Reading<'a> {
    /// The start of the phrase.
    pub(crate) start: Cursor<'a>,
    /// What follows it.
    pub(crate) text: Cursor<'a>,
    /// Where the message before this one ended.
    pub(crate) floor: usize,
    pub(crate) memory: &'a mut Memory,
    /// What the message itself says of its source.
    pub(crate) origin: Origin,
    pub(crate) notes: Notes,
}

type ReadFn = fn(&mut Reading<'_>) -> Option<Message>;

/// How what follows a phrase is read.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Reader {
    Own(ReadFn),
    /// As a sentence with this lead.
    Led(&'static Lead),
}

impl Reader {
    pub(crate) fn read(self, r: &mut Reading<'_>) -> Option<Message> {
        match self {
            Self::Own(read) => read(r),
            Self::Led(Lead { topic: Topic::Command, .. }) => devx::failure(r),
            Self::Led(lead) => verbs::led(r, lead),
        }
    }
}

/// A regular expression for each phrase, and its reader. Of two that start alike, the first counts.
pub(crate) fn all() -> impl Iterator<Item = (String, Reader)> {
    let any = |phrases: &[&str]| Vec::from_iter(phrases.iter().map(|it| pattern(it))).join("|");
    let own = MESSAGES.iter().map(|&(phrase, read)| (pattern(phrase), Reader::Own(read)));
    let led = LEADS.iter().map(|lead| (pattern(lead.phrase), Reader::Led(lead)));
    own.chain(led).chain([
        (any(&verbs::telling_words()), Reader::Own(verbs::named)),
        (any(&["vendor~err", "vendor~code", "vend~err"]), Reader::Own(verbs::with_vendor_syndrome)),
        (any(&kernel::HEALTH_PHRASES), Reader::Own(kernel::health)),
    ])
}

/// The messages of a fixed form. In a phrase, `%x` is a number with `0x` and `%d` a decimal one.
const MESSAGES: &[(&str, ReadFn)] = &[
    ("got completion", got_completion),
    ("dump error cqe", |_| error_header(None)),
    ("wc error:", kernel_status),
    ("ibdevx completion with error", nvshmem),
    ("cq error on cqn", kernel::cq_error),
    ("qp %d error:", kernel::qp_error),
    ("error cqe on cqn", ethernet_header),
    ("requestor error cqe on cqn", |r| kernel_side(r, CqeOpcode::REQ_ERR)),
    ("responder error cqe on cqn", |r| kernel_side(r, CqeOpcode::RESP_ERR)),
    ("syndrome %x, vendor", kernel_codes),
    ("dump cqe for cqn", |_| Some(Message::Header(Content::Cqe(CqeHeader::any())))),
    ("dump wqe at", send_header),
    ("dump wqe index", send_header),
    ("wqe dump: wq size", ethernet_wqe_header),
    ("mlx5 error cqe:", dpdk_header),
    ("unexpected cqe error", dpdk_summary),
    ("dump command", command_header),
    ("end dump", |r| Some(Message::EndOfCommand(slot(r.start.before())))),
    ("(%x), op_mod(", command_failure),
    ("failed, status", failed_status),
    ("(%x) timeout", command_timeout),
    ("(%x) async, timeout", command_timeout),
    ("(%x) canceled on", command_timeout),
    ("(synd %x", ucx::codes),
    ("qp %x wqe[", ucx::request),
    ("code: ", machine_code),
];

/// A regular expression for `phrase`, with a line break allowed anywhere in it.
fn pattern(phrase: &str) -> String {
    let piece = |c: char| match c {
        '%' => r"0\n?x[0-9a-f\n]{1,9}".into(),
        '#' => r"[0-9][0-9\n]{0,10}".into(),
        '~' => r"[ _.>\n-]{0,2}".into(),
        ',' => ",?".into(),
        ' ' => r"[ \n]{0,24}".into(),
        _ => format!(r"\x{:02x}", u32::from(c)),
    };
    phrase
        .replace("%d", "#")
        .replace("%x", "%")
        .chars()
        .map(piece)
        .collect::<Vec<String>>()
        .join(r"\n?")
}

fn error_header(stated: Option<Completion>) -> Option<Message> {
    Some(Message::Header(Content::Cqe(CqeHeader::error(stated))))
}

/// The line that the kernel prints ahead of a CQE, with the status as a number and in words.
fn kernel_status(r: &mut Reading<'_>) -> Option<Message> {
    let status = r.text.number("%d")?;
    if r.text.eat("message:") {
        r.text.skip_blanks();
        r.text.at = Sentence::first(r.text, Topic::Completion).map_or(r.text.at, |it| it.end);
    }
    error_header(Some(Completion::from_verbs(status, None)))
}

fn nvshmem(r: &mut Reading<'_>) -> Option<Message> {
    let [hardware, vendor, syndrome] = r.text.scan(". hws: %x ves: %x, syn: %x")?;
    let mut completion = Completion::failed(syndrome, Some(vendor))?;
    completion.set_hardware_code(hardware);
    Some(Message::Summary(completion))
}

fn send_header(r: &mut Reading<'_>) -> Option<Message> {
    // The address is not part of a row.
    let mut after = r.text;
    if after.number("%x").is_some() && !r.text.rest().starts_with(b"\n") {
        r.text = after;
    }
    Some(Message::Header(Content::Wqe { queue: None, length: None }))
}

/// libmlx5, NCCL and GPUNetIO begin alike.
fn got_completion(r: &mut Reading<'_>) -> Option<Message> {
    if r.text.eat("with error:") {
        // Other programs go on to give the status.
        let sentence = Sentence::read(r.text.in_line(), Topic::Completion);
        if sentence.named_status.is_some() && !r.start.prefix().contains("mlx5:") {
            return verbs::led(r, &GOT_COMPLETION);
        }
        let mut words = ascii(r.start.before()).split_ascii_whitespace().rev();
        let host = words.next().and_then(|word| word.strip_suffix(':'));
        if words.next().is_some_and(|word| ends_with(word, "mlx5:")) {
            r.origin.host = host.map(Into::into);
        }
        return error_header(None);
    }
    if r.text.eat("with err:") { gpunetio(r) } else { verbs::led(r, &GOT_COMPLETION) }
}

fn gpunetio(r: &mut Reading<'_>) -> Option<Message> {
    let [syndrome, vendor] = r.text.scan("syndrome=%x, vendor_err_synd=%x")?;
    let mut completion = Completion::failed(syndrome, Some(vendor))?;
    if let Some([code, kind]) = r.text.scan("hw_err_synd=%x, hw_synd_type=%x") {
        completion.set_hardware_syndrome(kind, code);
    }
    let Some([counter, word]) = r.text.scan("wqe_counter=%d wqe_qpn=%x") else {
        completion.wqe_counter = r.text.number("wqe_counter=%d");
        return Some(Message::Summary(completion));
    };
    // Some versions print both without a byte swap, in the same words.
    let (counter, word) = (u16::try_from(counter).ok()?, u32::try_from(word).ok()?);
    let readings = [(counter, word, false), (counter.swap_bytes(), word.swap_bytes(), true)];
    let readings = readings.map(|(counter, word, is_swapped)| {
        let opcode = WqeOpcode::from_raw(Cqe64::WQE_OPCODE.extract(word) as u8);
        (opcode, u24::new(Cqe64::QPN.extract(word)), counter, is_swapped)
    });
    let (opcode, qpn, counter, is_swapped) = readings
        .into_iter()
        .min_by_key(|(opcode, qpn, ..)| (opcode.variant().is_none(), qpn.value() == 0, *qpn))?;
    if is_swapped {
        r.notes
            .push("wqe_counter and wqe_qpn make more sense byte-swapped, and were read so".into());
    }
    completion.wqe_opcode = Some(opcode);
    (completion.qpn, completion.wqe_counter) = (Some(qpn.value().into()), Some(counter.into()));
    Some(Message::Summary(completion))
}

fn cqe_opcode(number: u64) -> Option<CqeOpcode> {
    Some(CqeOpcode::from_raw(u4::try_new(number.try_into().ok()?).ok()?))
}

fn ethernet_header(r: &mut Reading<'_>) -> Option<Message> {
    let interface = ascii(r.start.before()).split_ascii_whitespace().next_back();
    r.memory.is_ipoib = interface.is_some_and(|name| starts_with(name, "ib"));

    let mut stated = || {
        let [cqn, ci] = r.text.scan("%x, ci %x")?;
        let queue = r.text.number("*qn %x");
        let opcode = r.text.number("opcode %x").and_then(cqe_opcode);
        let syndrome = r.text.number("*syndrome %x")?;
        let mut completion = Completion::failed(syndrome, r.text.number("vendor syndrome %x"))?;
        (completion.opcode, completion.qpn) = (opcode, queue);
        completion.more.extend([("cqn", cqn), ("ci", ci)]);
        Some(completion)
    };
    error_header(stated())
}

/// The first of the two lines that `mlx5_ib` prints when debugging.
fn kernel_side(r: &mut Reading<'_>, side: CqeOpcode) -> Option<Message> {
    r.memory.side = Some(side);
    None
}

fn kernel_codes(r: &mut Reading<'_>) -> Option<Message> {
    r.text = r.start;
    let [syndrome, vendor] = r.text.scan("syndrome %x, vendor syndrome %x")?;
    let mut completion = Completion::failed(syndrome, Some(vendor))?;
    completion.opcode = r.memory.side.take();
    Some(Message::Echo(completion))
}

fn ethernet_wqe_header(r: &mut Reading<'_>) -> Option<Message> {
    let length = r.text.number("*len: %d").and_then(|length| length.try_into().ok());
    let queue = if r.memory.is_ipoib { Queue::Ipoib } else { Queue::Plain(Transport::Ethernet) };
    Some(Message::Header(Content::Wqe { queue: Some(queue), length }))
}

/// Where cache lines are 128 bytes long, DPDK dumps an entry of that size.
fn dpdk_header(r: &mut Reading<'_>) -> Option<Message> {
    let is_long = r.text.number("at [*] len=%d") == Some(Cqe128::BYTES as u64);
    let length = if is_long { Cqe128::BYTES } else { Cqe64::BYTES };
    Some(Message::Header(Content::Cqe(CqeHeader { length, ..CqeHeader::error(None) })))
}

fn dpdk_summary(r: &mut Reading<'_>) -> Option<Message> {
    if let Some([opcode, _, syndrome]) = r.text.scan("%d (%x) syndrome %x") {
        let mut completion = Completion::failed(syndrome, None)?;
        completion.opcode = cqe_opcode(opcode);
        return error_header(Some(completion));
    }
    let mut completion = Completion::failed(r.text.number("syndrome %x")?, None)?;
    // What is called CQN here is the size of the queue.
    for (template, side) in
        [("cqn = %d sqn = %d", CqeOpcode::REQ_ERR), ("cqn = %d rqn = %d", CqeOpcode::RESP_ERR)]
    {
        if let Some([_, queue]) = r.text.scan(template) {
            (completion.opcode, completion.qpn) = (Some(side), Some(queue));
        }
    }
    completion.wqe_counter = r.text.number("wqe_counter = %d");
    Some(Message::Summary(completion))
}

fn command_header(r: &mut Reading<'_>) -> Option<Message> {
    let is_entry = !r.text.eat("data");
    let name = { r.text }.word(b"_").to_ascii_lowercase();
    let opcode = CommandOpcode::from_raw(r.text.number("*(%x)")?.try_into().ok()?);
    let is_output = r.text.eat("output");
    (is_output || r.text.eat("input")).then(|| {
        let heading = Heading { opcode: Some(opcode), name, is_output, is_entry };
        Message::Header(Content::Command { heading, slot: slot(r.start.before()) })
    })
}

fn command_failure(r: &mut Reading<'_>) -> Option<Message> {
    r.text = r.start;
    let [opcode, op_mod] = r.text.scan("(%x) op_mod(%x)")?;
    let uid = r.text.number("uid(%d)");
    r.text.eat("*failed").then_some(())?;
    let mut refusal = r.text.eat("status").then(|| refusal(r)).flatten().unwrap_or_default();
    refusal.uid = uid;
    refusal.opcode = Some(CommandOpcode::from_raw(opcode.try_into().ok()?));
    refusal.op_mod = Some(op_mod.try_into().ok()?);
    Some(Message::Refusal(refusal))
}

fn command_timeout(r: &mut Reading<'_>) -> Option<Message> {
    let opcode = CommandOpcode::from_raw({ r.start }.number("(%x)")?.try_into().ok()?);
    let endings = [". will cause a leak", "while waiting for command", "out of queue timeout"];
    endings.iter().any(|ending| r.text.eat(ending)).then_some(Message::Timeout(opcode))
}

/// What follows "failed, status".
fn refusal(r: &mut Reading<'_>) -> Option<Refusal> {
    let status = CommandStatus::from_raw(r.text.number("*(%x)")?.try_into().ok()?);
    let syndrome = r.text.number("syndrome (%x)").or_else(|| r.text.number("syndrome 0x%x"));
    let syndrome = syndrome.and_then(|syndrome| syndrome.try_into().ok());
    let errno = r.text.number("err(-%d)");
    Some(Refusal { status: Some(status), syndrome, errno, ..Refusal::default() })
}

/// A command's failure without its opcode, or a completion's as perftest and others report it.
fn failed_status(r: &mut Reading<'_>) -> Option<Message> {
    // Many programs print these two words; only the syndrome shows that mlx5 did.
    let text = r.text;
    if let Some(refusal) = refusal(r).filter(|refusal| refusal.syndrome.is_some())
        && Sentence::read(r.start, Topic::Completion).named_status.is_none_or(|(_, vague)| vague)
    {
        return Some(Message::Refusal(refusal));
    }
    r.text = text;
    verbs::led(r, &Lead { phrase: "failed, status", topic: Topic::Completion, is_sure: false })
}

/// The instructions in a kernel backtrace look like rows, and may fall in the middle of a dump.
fn machine_code(r: &mut Reading<'_>) -> Option<Message> {
    let mut text = r.start;
    text.at += "code:".len();
    loop {
        let word = text.word(b"<>").trim_matches(['<', '>']);
        if word.len() != 2 || !word.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return None;
        }
        r.text = text;
    }
}
