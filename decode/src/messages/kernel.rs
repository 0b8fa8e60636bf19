//! The kernel's reports of failed queues, and of the firmware's health.

use mlx5_prm::{CqErrorSyndrome, Enum, HealthSyndrome as Syndrome};

use super::{Message, Reading};
use crate::completion::Completion;
use crate::cursor::ascii;
use crate::event::{CQ_ERROR, Event};
use crate::fields::known;
use crate::health::Health;
use crate::origin::is_host;
use crate::sentence::{Sentence, Topic};

pub(super) fn cq_error(r: &mut Reading<'_>) -> Option<Message> {
    let (cqn, syndrome) = match r.text.scan("0x%x, syndrome 0x%x") {
        Some([cqn, syndrome]) => (cqn, syndrome.try_into().ok()),
        None => (r.text.number("%x")?, None),
    };
    let cq_syndrome = syndrome.map(CqErrorSyndrome::from_raw);
    Some(Message::Event(Event {
        kind: Some(CQ_ERROR),
        cqn: Some(cqn),
        cq_syndrome,
        ..Event::default()
    }))
}

/// The kernel looks the QP's syndrome up among the names of verbs' statuses, so the number of the
/// status that it names is the syndrome.
pub(super) fn qp_error(r: &mut Reading<'_>) -> Option<Message> {
    let mut text = r.start;
    let qpn = text.number("qp %d error:")?;
    text.skip_blanks();
    let syndrome = Sentence::first(text, Topic::Completion).and_then(|it| it.any_status());
    let [vendor, kind, hardware] = text.scan("*(0x%x 0x%x 0x%x)")?;
    r.text = text;
    let mut completion = syndrome.and_then(|syndrome| Completion::failed(syndrome, Some(vendor)));
    if let Some(completion) = &mut completion {
        completion.set_hardware_syndrome(kind, hardware);
        r.notes.push("the kernel names the syndrome as if it were a verbs status".into());
    }
    let place = ascii(r.start.before()).split_ascii_whitespace().next_back();
    let place = place.and_then(|place| place.strip_suffix(':')?.split_once('/'));
    r.origin.device = place.map(|(device, _)| device).filter(|it| is_host(it)).map(Into::into);
    Some(Message::Event(Event {
        qpn: Some(qpn),
        qp_syndrome: completion.and_then(|completion| completion.failure),
        codes: vec![("vendor_err_synd", vendor), ("hw_synd_type", kind), ("hw_err_synd", hardware)],
        ..Event::default()
    }))
}

/// The phrases that start the lines of a health report.
pub(super) const HEALTH_PHRASES: [&str; 15] = [
    "health compromised",
    ": fatal error %d",
    "health issue observed",
    "pci slot is unavailable",
    "assert_",
    "fw_ver",
    ": time %d",
    "hw_id",
    ": rfr",
    ": crr",
    ": severity %d",
    "irisc_index",
    "synd %x:",
    "ext_syn",
    "raw fw_ver",
];

/// The lines in the order in which they are printed: a template, the field that its number goes
/// into, and whether other drivers print such words too.
const HEALTH_LINES: [(&str, &str, bool); 23] = [
    ("health compromised - reached", "", false),
    (": fatal error %d detected", "fatal_error", true),
    ("health issue observed", "", false),
    ("pci slot is unavailable", "", true),
    ("assert_var[0] 0x%x", "assert_var[0]", false),
    ("assert_var[1] 0x%x", "assert_var[1]", false),
    ("assert_var[2] 0x%x", "assert_var[2]", false),
    ("assert_var[3] 0x%x", "assert_var[3]", false),
    ("assert_var[4] 0x%x", "assert_var[4]", false),
    ("assert_var[5] 0x%x", "assert_var[5]", false),
    ("assert_exit_ptr 0x%x", "assert_exit_ptr", false),
    ("assert_callra 0x%x", "assert_callra", false),
    ("fw_ver 0x%x", "fw_ver", true),
    (": time %d", "time", true),
    ("hw_id 0x%x", "hw_id", true),
    (": rfr %d", "rfr", true),
    (": crr %d", "crr", true),
    (": severity %d (", "severity", true),
    ("irisc_index %d", "irisc_index", false),
    ("synd 0x%x:", "synd", true),
    ("ext_synd 0x%x", "ext_synd", false),
    ("ext_sync 0x%x", "ext_synd", false),
    ("raw fw_ver 0x%x", "fw_ver", true),
];

/// The kernel's words for each syndrome, which the first line of a report has in place of the code.
const SYNDROMES: [(&str, Syndrome); 12] = [
    ("firmware internal error", Syndrome::FW_INTERNAL_ERR),
    ("irisc not responding", Syndrome::DEAD_IRISC),
    ("unrecoverable hardware error", Syndrome::HW_FATAL_ERR),
    ("firmware crc error", Syndrome::FW_CRC_ERR),
    ("icm fetch pci error", Syndrome::ICM_FETCH_PCI_ERR),
    ("hw fatal error", Syndrome::ICM_PAGE_ERR),
    ("async eq buffer overrun", Syndrome::ASYNCHRONOUS_EQ_BUF_OVERRUN),
    ("eq error", Syndrome::EQ_IN_ERR),
    ("invalid eq referenced", Syndrome::EQ_INV),
    ("ffser error", Syndrome::FFSER_ERR),
    ("high temperature", Syndrome::HIGH_TEMP_ERR),
    ("icm fetch pci data poisoned error", Syndrome::ICM_PCI_POISONED_ERR),
];

pub(super) fn health(r: &mut Reading<'_>) -> Option<Message> {
    let mut text = r.start;
    let version = text.scan("fw_ver %d.%d.%d");
    let (rank, (_, name, is_vague), value) =
        HEALTH_LINES.into_iter().enumerate().find_map(|(rank, line @ (template, name, _))| {
            let value = match (version, name) {
                (Some(_), "fw_ver") => None,
                (Some(_), _) => return None,
                (None, "") => text.eat(template).then_some(None)?,
                (None, _) => Some(text.number(template)?),
            };
            Some((rank, line, value))
        })?;
    let mut fields = known([(name, value)]);
    let syndrome = SYNDROMES.iter().find(|(words, _)| { text }.eat(words));
    if let (Some((words, syndrome)), "") = (syndrome, name) {
        text.eat(words);
        let severity = text.number("severity(%d)");
        fields = known([("synd", Some(syndrome.to_u64())), ("severity", severity)]);
    }
    r.text = text;
    let is_ours =
        ["print_health_info", "poll_health"].iter().any(|it| r.start.prefix().contains(it));
    let is_vague = is_vague && !is_ours && syndrome.is_none();
    Some(Message::Health(Health { rank, is_vague, fields, version }))
}
