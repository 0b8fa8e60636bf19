//! Commands that a program sent through DEVX. It prints a syndrome and an errno, seldom a status.

use mlx5_prm::{CommandOpcode, CommandStatus, Enum};

use super::{Message, Reading};
use crate::command::Refusal;
use crate::cursor::{Cursor, ascii};
use crate::errno;
use crate::sentence::{Sentence, Topic};

/// The calls of libmlx5 that pass a command on as it is.
const CALLS: [&str; 3] = ["_obj_", "_general_cmd", "_qp_"];

/// The code with which NVSHMEM's callers pass a failure on. Where ranks interleave their output,
/// it may stand where an errno would.
const NVSHMEM_INTERNAL: u64 = 7;

/// Names that programs have for a command, and the firmware has not.
const ALIASES: [(&str, CommandOpcode); 3] = [
    ("2init_qp", CommandOpcode::RST2INIT_QP),
    ("create_ksm", CommandOpcode::CREATE_MKEY),
    ("set_xrq_dc_params", CommandOpcode::SET_XRQ_DC_PARAMS_ENTRY),
];

pub(super) fn failure(r: &mut Reading<'_>) -> Option<Message> {
    let mut after = r.text;
    let is_call = CALLS.iter().any(|call| after.eat(call));
    if !is_call && !matches!(after.peek(), Some(b' ' | b'\n' | b',' | b':')) {
        return None;
    }
    let mut sentence = Sentence::read(r.start, Topic::Command);
    let errno = sentence.errno.or_else(|| nvshmem_errno(r.start)).filter(|&errno| errno != 0);
    if sentence.syndrome.is_none() && !(is_call && errno.is_some()) {
        return None;
    }
    let start = r.start.at - r.start.prefix_from(r.floor).len();
    let end = if sentence.end > r.text.at { sentence.end } else { r.text.in_line().text.len() };
    let words = ascii(&r.start.text[start..end]).to_ascii_lowercase();
    let joined = words.replace('\n', "");
    let has_failed = ["fail", "err", "unable", "cannot"].iter().any(|word| joined.contains(word));
    if !has_failed && errno.is_none() && matches!(sentence.syndrome, None | Some(0)) {
        return None;
    }

    let numbered = after.number("*(opcode 0x%x)").or_else(|| after.number("modify(%x)"));
    let numbered = numbered.filter(|_| is_call && after.at <= end);
    let opcode = numbered.and_then(|opcode| opcode.try_into().ok()).map(CommandOpcode::from_raw);
    let status = sentence.status.filter(|&status| status != 0);
    let refusal = Refusal {
        opcode: opcode.or_else(|| named_opcode(&joined)).or_else(|| named_opcode(&words)),
        status: status.and_then(|status| status.try_into().ok()).map(CommandStatus::from_raw),
        syndrome: sentence.syndrome.and_then(|syndrome| syndrome.try_into().ok()),
        errno,
        ..Refusal::default()
    };
    if refusal.syndrome == Some(0) && errno != Some(errno::TIMED_OUT) {
        let note = "a syndrome of 0 suggests that the kernel refused it, or kept the firmware's answer to itself";
        r.notes.push(note.into());
    }
    sentence.absorb_place(Sentence::before(r.start, r.floor, Topic::Command));
    (r.text.at, r.origin.device) = (r.text.at.max(sentence.end), sentence.device);
    Some(Message::Refusal(refusal))
}

/// NVSHMEM puts what the call returned just ahead of its sentence, and calls it a status.
fn nvshmem_errno(start: Cursor<'_>) -> Option<u64> {
    let before = ascii(start.before()).replace([' ', '\n'], "");
    let (_, rest) = before.rsplit_once("non-zerostatus:")?;
    let rest = rest.strip_suffix("mlx5dv_")?;
    rest.strip_suffix("Errorin")
        .unwrap_or(rest)
        .parse()
        .ok()
        .filter(|&number| number != NVSHMEM_INTERNAL)
}

/// The command that `text` names: outright, as a state of a QP, or as "create" and an object.
fn named_opcode(text: &str) -> Option<CommandOpcode> {
    let find = |name: &str| {
        let mut known = CommandOpcode::INFO.variants().iter();
        let known = known.find(|variant| variant.name().eq_ignore_ascii_case(name));
        let known = known.and_then(|it| it.value().try_into().ok()).map(CommandOpcode::from_raw);
        known.or_else(|| ALIASES.iter().find(|(alias, _)| *alias == name).map(|it| it.1))
    };
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    let outright = words.iter().find_map(|word| match word.contains('2') {
        true => find(word).or_else(|| find(&format!("{word}_qp"))),
        false => word.contains('_').then(|| find(word)).flatten(),
    });
    outright.or_else(|| {
        words.iter().enumerate().find_map(|(at, word)| {
            let verb = ["create", "destroy", "query"].into_iter().find(|it| word.ends_with(it))?;
            // UCX may name the device first, as in "(dev=mlx5_0 GENERAL_OBJECT".
            let skipped = if words.get(at + 1) == Some(&"dev") { 2 } else { 0 };
            find(&format!("{verb}_{}", words.get(at + 1 + skipped)?))
        })
    })
}
