//! One hex dump, gathered row by row.

use mlx5_prm::wqe::Transport;
use mlx5_prm::{Cqe64, WqeCtrlSeg};

use crate::command::{Heading, Mailbox};
use crate::completion::{self, Completion, CqeBytes};
use crate::fields::Notes;
use crate::found::{Body, Found};
use crate::origin::Origin;
use crate::rows::{Grouping, ROW_BYTES, Row};
use crate::wqe::{self, Queue, Wqe};

/// The most of a command that is kept.
const COMMAND_BYTES: usize = 64 << 10;

/// What a dump holds.
#[derive(Debug)]
pub(crate) enum Content {
    Cqe(CqeHeader),
    Wqe {
        queue: Option<Queue>,
        length: Option<usize>,
    },
    Command {
        heading: Heading,
        slot: Option<u64>,
    },
    /// Rows with no header, of which only the last few are kept.
    Unknown,
}

/// What a header line says of a CQE.
#[derive(Debug)]
pub(crate) struct CqeHeader {
    pub(crate) is_error: bool,
    pub(crate) length: usize,
    /// Its values, which stand in for missing rows.
    pub(crate) stated: Option<Completion>,
}

impl CqeHeader {
    pub(crate) fn any() -> Self {
        Self { is_error: false, length: Cqe64::BYTES, stated: None }
    }

    pub(crate) fn error(stated: Option<Completion>) -> Self {
        Self { is_error: true, stated, ..Self::any() }
    }
}

#[derive(Debug)]
pub(crate) struct Dump {
    pub(crate) content: Content,
    pub(crate) line: u64,
    pub(crate) origin: Origin,
    pub(crate) notes: Notes,
    has_header: bool,
    bytes: Vec<u8>,
    /// The offset of the next row. Past the end of `bytes` once a row is missing.
    next: usize,
    grouping: Option<Grouping>,
}

impl Dump {
    pub(crate) fn new(content: Content, line: u64, origin: Origin) -> Self {
        let (bytes, notes) = (Vec::with_capacity(Cqe64::BYTES), Notes::new());
        Self { content, line, origin, notes, has_header: true, bytes, next: 0, grouping: None }
    }

    /// For a row that no header claims.
    pub(crate) fn headless(row: &Row, line: u64, origin: Origin) -> Self {
        let is_first = row.label.offset.is_none_or(|offset| offset == 0);
        let content = if row.label.slot.is_some() && is_first {
            Content::Command { heading: Heading::infer(row.bytes), slot: row.label.slot }
        } else if is_first && wqe::starts_wqe(&row.bytes) {
            Content::Wqe { queue: None, length: None }
        } else {
            Content::Unknown
        };
        Self { has_header: false, ..Self::new(content, line, origin) }
    }

    pub(crate) fn has_header(&self) -> bool {
        self.has_header
    }

    pub(crate) fn has_rows(&self) -> bool {
        self.next > 0
    }

    /// `None` if `row` cannot be this dump's, or else whether it is just what should come next.
    pub(crate) fn fit(&self, row: &Row) -> Option<bool> {
        if self.grouping.is_some_and(|grouping| grouping != row.grouping) {
            return None;
        }
        let offset = match &self.content {
            Content::Command { slot, .. } => {
                let is_other = slot.zip(row.label.slot).is_some_and(|(ours, its)| ours != its);
                Some(row.label.number.filter(|_| !is_other && row.grouping == Grouping::Dwords)?)
            }
            _ if row.label.slot.is_some() && self.has_header => return None,
            Content::Unknown
                if wqe::starts_wqe(&row.bytes) && self.next.is_multiple_of(Cqe64::BYTES) =>
            {
                return None;
            }
            _ => row.label.offset,
        };
        match (offset, &self.content) {
            (Some(offset), _) => {
                let is_within = self.length().is_none_or(|length| offset < length);
                (offset >= self.next && is_within).then_some(offset == self.next)
            }
            (None, Content::Cqe(header)) if header.is_error => {
                Some(completion::ends_error(&row.bytes) == (self.next + ROW_BYTES == header.length))
            }
            (None, _) => Some(!completion::ends_error(&row.bytes)),
        }
    }

    fn length(&self) -> Option<usize> {
        match self.content {
            Content::Cqe(CqeHeader { length, .. }) => Some(length),
            Content::Wqe { length: Some(length), .. } => Some(length.max(ROW_BYTES)),
            Content::Wqe { .. } => {
                wqe::control(&self.bytes).map(|control| control.wqe_bytes().max(WqeCtrlSeg::BYTES))
            }
            Content::Command { .. } | Content::Unknown => None,
        }
    }

    /// Takes a row that fits. True if it was the last.
    pub(crate) fn add(&mut self, row: &Row) -> bool {
        self.grouping = Some(row.grouping);
        if row.is_overlong {
            self.note("some rows have more than 16 bytes; the first 16 of each were read");
        }
        let is_command = matches!(self.content, Content::Command { .. });
        let given = if is_command { row.label.number } else { row.label.offset };
        let mut offset = given.unwrap_or(self.next);
        match self.content {
            Content::Cqe(CqeHeader { is_error, length, .. }) => {
                let last = length - ROW_BYTES;
                // Loggers fold, drop and repeat the rows of zeros, but the last row is plain to see.
                if given.is_none() && self.ends_error(row) {
                    offset = last;
                } else if given.is_none()
                    && is_error
                    && offset == last
                    && row.bytes == [0; ROW_BYTES]
                {
                    return false;
                }
                if offset > self.next {
                    self.note("some rows are missing, and were taken as zeros");
                }
                self.bytes.resize(offset, 0);
                self.bytes.extend(row.bytes);
            }
            Content::Unknown => {
                let is_last =
                    given.is_none_or(|offset| (offset + ROW_BYTES).is_multiple_of(Cqe64::BYTES));
                if is_last && row.label.slot.is_none() && self.ends_error(row) {
                    self.content = Content::Cqe(CqeHeader::error(None));
                    (self.bytes, self.next) =
                        (completion::ending_in(&row.bytes).into(), Cqe64::BYTES);
                    return true;
                }
                self.bytes.drain(..self.bytes.len().saturating_sub(Cqe64::BYTES - ROW_BYTES));
                self.bytes.extend(row.bytes);
            }
            _ if self.bytes.len() >= COMMAND_BYTES => self.note("only the first 64 KiB were read"),
            _ if offset == self.bytes.len() => self.bytes.extend(row.bytes),
            _ => self.note("a row is missing or damaged; those after it were not read"),
        }
        self.next = offset + ROW_BYTES;
        self.length().is_some_and(|length| self.next >= length)
    }

    /// Few rows of other data have an error CQE's codes in the right places and are mostly empty.
    fn ends_error(&self, row: &Row) -> bool {
        let zeros = || self.bytes.iter().chain(&row.bytes).filter(|&&byte| byte == 0).count();
        completion::ends_error(&row.bytes) && 4 * zeros() >= self.bytes.len() + ROW_BYTES
    }

    pub(crate) fn note(&mut self, note: &'static str) {
        if !self.notes.iter().any(|other| other == note) {
            self.notes.push(note.into());
        }
    }

    /// `None` for rows with no header that are nothing known.
    pub(crate) fn finish(self, transport: Option<Transport>) -> Option<Found> {
        let Self { content, line, origin, mut notes, has_header, bytes, next, .. } = self;
        let (body, what) = match content {
            Content::Cqe(header) => (cqe(header, &bytes, &mut notes).map(Body::Cqe), "a CQE"),
            Content::Wqe { queue, .. } => {
                let is_whole =
                    wqe::control(&bytes).is_some_and(|control| control.wqe_bytes() <= bytes.len());
                let wqe = Wqe::parse(&bytes, queue.or(transport.map(Queue::Plain)), &mut notes);
                (wqe.filter(|_| has_header || is_whole).map(Body::Wqe), "a WQE")
            }
            Content::Command { heading, .. } => {
                (Mailbox::parse(heading, bytes, &mut notes).map(Body::Mailbox), "a command")
            }
            Content::Unknown => {
                let cqe = CqeBytes::try_from(bytes).ok().filter(|_| next == Cqe64::BYTES);
                let cqe = cqe.filter(|cqe| completion::is_send_completion(*cqe));
                (cqe.map(|cqe| Body::Cqe(Completion::parse(&cqe, cqe, &mut notes))), "a CQE")
            }
        };
        if !has_header {
            notes.push(format!("the rows have no header line, but look like {what}").into());
        }
        let body = body.or(has_header.then_some(Body::Incomplete(what)))?;
        Some(Found { line: Some(line), origin, body, notes })
    }
}

fn cqe(header: CqeHeader, bytes: &[u8], notes: &mut Notes) -> Option<Completion> {
    let Some(&last) = bytes.last_chunk().filter(|_| bytes.len() == header.length) else {
        notes.clear();
        if !bytes.is_empty() {
            notes.push("the last row, which holds the codes, is missing or damaged".into());
        }
        return header.stated;
    };
    let mut completion = Completion::parse(bytes, last, notes);
    if header.is_error && completion.failure.is_none() {
        notes.push("the header line speaks of an error, but the rows hold none".into());
    }
    if let Some(stated) = header.stated {
        if stated.failure.is_some()
            && completion.failure.is_some()
            && !stated.agrees_with(&completion)
        {
            notes.push(format!("the header line disagrees with the rows: {stated}").into());
        }
        if let Some(queue) = stated.qpn.filter(|&queue| Some(queue) != completion.qpn) {
            notes.push(format!("the driver names queue {queue:#x}").into());
        }
        completion.wc_status = stated.wc_status;
        completion.more.extend(stated.more.iter().filter(|(name, _)| ["cqn", "ci"].contains(name)));
    }
    Some(completion)
}
