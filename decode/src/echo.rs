//! A program's report of a completion that the driver has dumped nearby is no second error.

use crate::completion::Completion;
use crate::found::{Body, Found};
use crate::origin::Origin;

/// The most lines that a dump's notes name.
const NOTED: usize = 6;

/// Whether any number of such reports may go into one dump's notes without a loss. That holds for a
/// bare status, which programs repeat as it passes through their layers, and for one whose QP the
/// note can name. Each of the others stands for one completion.
pub(crate) fn is_remark(report: &Completion, origin: &Origin) -> bool {
    let has_vendor = report.failure.is_none_or(|failure| failure.vendor_syndrome.is_some());
    origin.peer.is_none() && (report.qpn.is_some() || !has_vendor)
}

/// Notes in `dump` what the remark at `line` says, if it is about the same error or its flushes.
pub(crate) fn add_remark(
    dump: &mut Found,
    report: &Completion,
    origin: &Origin,
    line: u64,
) -> bool {
    let Body::Cqe(dumped) = &mut dump.body else { return false };
    let is_other_card = dump.origin.device.iter().zip(&origin.device).any(|(a, b)| a != b);
    if dumped.failure.is_none() || is_other_card || !dump.origin.may_share_host(origin) {
        return false;
    }
    let note = match report.qpn.filter(|&qpn| Some(qpn) != dumped.qpn) {
        None if dumped.agrees_with(report) => {
            dumped.wc_status = dumped.wc_status.or(report.wc_status);
            dump.origin.absorb(origin.clone());
            format!("line {line} reports it again")
        }
        Some(qpn) if dumped.agrees_with(report) => {
            format!("line {line} reports the same error on QP {qpn:#x}")
        }
        // Drivers dump no flushes.
        None if report.is_flush() => format!("line {line} reports a flush"),
        _ => return false,
    };
    match dump.notes.len() {
        ..NOTED => dump.notes.push(note.into()),
        NOTED => dump.notes.push("more lines report the same, or flushes".into()),
        _ => {}
    }
    true
}
