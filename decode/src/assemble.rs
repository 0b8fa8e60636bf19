//! Joins headers, rows and messages into records, and hands these on in the order of the log.
//!
//! Memory is bounded: a record waits for its other parts only so long, and only so many wait.

use std::collections::VecDeque;

use mlx5_prm::wqe::Transport;

use crate::completion::Completion;
use crate::dump::{Content, Dump};
use crate::echo;
use crate::error::Result;
use crate::fields::Notes;
use crate::found::{Body, Found};
use crate::health::Health;
use crate::messages::{Message, ucx};
use crate::origin::Origin;
use crate::rows::Row;

/// How much text may lie between two parts of a record. A kernel backtrace fits.
const PATIENCE: u64 = 32 << 10;

/// The same for rows that have no header.
const PATIENCE_HEADLESS: u64 = 1 << 10;

/// The most records that wait at once.
const WAITING: usize = 128;

/// Where something starts in the log.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place<'a> {
    /// The length of the text before it.
    pub(crate) position: u64,
    pub(crate) line: u64,
    /// What precedes it on its line.
    pub(crate) prefix: &'a str,
}

/// What a later message may still add to a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Awaits {
    Nothing,
    /// A program's report of the same completion.
    Echo,
    /// Only remarks on the same completion.
    Remarks,
    /// The dump that this record is a remark on.
    Dump,
    /// UCX's second line.
    Request,
}

struct Waiting {
    position: u64,
    /// `None` while its dump is open.
    record: Option<Box<Found>>,
    awaits: Awaits,
}

struct Open {
    position: u64,
    /// Where its header or latest row is.
    touched: u64,
    /// What precedes its header or first row on the line.
    prefix: String,
    dump: Dump,
}

pub(crate) struct Assembler {
    transport: Option<Transport>,
    waiting: VecDeque<Waiting>,
    open: Vec<Open>,
    /// The line of the first rows that could not be read.
    unread: Option<u64>,
}

impl Assembler {
    pub(crate) fn new(transport: Option<Transport>) -> Self {
        Self { transport, waiting: VecDeque::new(), open: Vec::new(), unread: None }
    }

    pub(crate) fn unread(&self) -> Option<u64> {
        self.unread
    }

    pub(crate) fn message(
        &mut self,
        message: Message,
        place: Place<'_>,
        origin: Origin,
        notes: Notes,
    ) {
        self.close_where(|open| {
            !open.dump.has_header() && open.touched + PATIENCE_HEADLESS < place.position
        });
        let (body, awaits) = match message {
            Message::Header(content) => return self.header(content, place, origin),
            Message::EndOfCommand(slot) => return self.close_command(slot),
            Message::Ucx(codes, request) => return self.ucx(codes, request, place, origin),
            Message::Echo(completion) if echo::is_remark(&completion, &origin) => {
                let dumps = self.waiting.iter_mut().rev();
                let dumps = dumps.filter(|it| matches!(it.awaits, Awaits::Echo | Awaits::Remarks));
                let mut dumps = dumps.filter_map(|waiting| waiting.record.as_deref_mut());
                if dumps.any(|dump| echo::add_remark(dump, &completion, &origin, place.line)) {
                    return;
                }
                (Body::Cqe(completion), Awaits::Dump)
            }
            Message::Echo(completion) => {
                if let Some(record) =
                    self.claim(Awaits::Echo, &origin, |dumped| dumped.agrees_with(&completion))
                {
                    record.origin.absorb(origin);
                    if let Body::Cqe(dumped) = &mut record.body {
                        dumped.wc_status = dumped.wc_status.or(completion.wc_status);
                    }
                    return record
                        .notes
                        .push(format!("line {} reports it again", place.line).into());
                }
                (Body::Cqe(completion), Awaits::Nothing)
            }
            Message::Summary(completion) => (Body::Cqe(completion), Awaits::Nothing),
            Message::Event(event) => (Body::Event(event), Awaits::Nothing),
            Message::Health(line) => match self.add_to_report(line, &origin) {
                Some(line) if !line.is_vague => (Body::Health(line), Awaits::Nothing),
                _ => return,
            },
            Message::Timeout(opcode) => (Body::Timeout(opcode), Awaits::Nothing),
            Message::Refusal(refusal) => (Body::Refusal(refusal), Awaits::Nothing),
        };
        let record = Some(Box::new(Found { line: Some(place.line), origin, body, notes }));
        self.waiting.push_back(Waiting { position: place.position, record, awaits });
    }

    /// Adds `line` to the latest health report of its card, or gives it back.
    fn add_to_report(&mut self, line: Health, origin: &Origin) -> Option<Health> {
        let records = self.waiting.iter_mut().rev().filter_map(|it| it.record.as_deref_mut());
        for Found { body, origin: theirs, .. } in records {
            let is_same_card = match (&theirs.device, &origin.device) {
                (Some(theirs), Some(ours)) => theirs == ours,
                (theirs, _) => theirs.is_none() || !line.is_vague,
            };
            if let (Body::Health(report), true) = (body, is_same_card && theirs.may_be(origin)) {
                let rest = report.add(line);
                if rest.is_none() {
                    theirs.absorb(origin.clone());
                }
                return rest;
            }
        }
        Some(line)
    }

    fn header(&mut self, content: Content, place: Place<'_>, origin: Origin) {
        self.close_where(|open| !open.dump.has_header());
        match (&content, self.open.last_mut()) {
            (Content::Command { slot, .. }, _) => self.close_command(*slot),
            // Some kernels, and DPDK, print the codes on a line ahead of the header proper.
            (Content::Cqe(new), Some(Open { dump, touched, .. }))
                if new.is_error
                    && new.stated.is_none()
                    && !dump.has_rows()
                    && place.position < *touched + PATIENCE_HEADLESS =>
            {
                if let Content::Cqe(old) = &mut dump.content
                    && old.stated.as_ref().is_some_and(|stated| stated.qpn.is_none())
                {
                    old.length = new.length;
                    return dump.origin.absorb(origin);
                }
            }
            _ => {}
        }
        self.start(Dump::new(content, place.line, origin), place);
    }

    fn start(&mut self, dump: Dump, Place { position, prefix, .. }: Place<'_>) {
        self.waiting.push_back(Waiting { position, record: None, awaits: Awaits::Echo });
        self.open.push(Open { position, touched: position, prefix: prefix.into(), dump });
    }

    /// Gives `row` to the dump that has its launcher's tag, that expects it, or that began last.
    pub(crate) fn row(&mut self, row: &Row, place: Place<'_>) {
        self.close_where(|open| {
            let patience = if open.dump.has_header() { PATIENCE } else { PATIENCE_HEADLESS };
            open.touched + patience < place.position
        });
        let takers = self.open.iter().enumerate().filter_map(|(index, open)| {
            let is_tagged = !place.prefix.is_empty() && open.prefix.starts_with(place.prefix);
            Some((is_tagged, open.dump.fit(row)?, index))
        });
        let (mut best, mut rivals) = (None, 0);
        for taker in takers {
            rivals += usize::from(self.open[taker.2].dump.has_rows() && row.label.slot.is_none());
            best = best.max(Some(taker));
        }
        let index = best.map_or_else(
            || {
                self.close_where(|open| !open.dump.has_header());
                self.start(Dump::headless(row, place.line, Origin::of(place.prefix)), place);
                self.open.len() - 1
            },
            |(_, _, index)| index,
        );
        let open = &mut self.open[index];
        open.touched = place.position;
        if rivals > 1 && matches!(best, Some((false, ..))) {
            open.dump.note("another dump was unfinished, so these rows may be mixed with its rows");
        }
        if open.dump.add(row) {
            self.close(index);
        }
    }

    /// Some of a row's words, but not all.
    pub(crate) fn fragment(&mut self, line: u64) {
        self.unread.get_or_insert(line);
    }

    fn ucx(
        &mut self,
        codes: Option<Completion>,
        request: Option<ucx::Request>,
        place: Place<'_>,
        origin: Origin,
    ) {
        let waiting = |body, origin, position, awaits| {
            let record = Found { line: Some(place.line), origin, body, notes: Notes::new() };
            Waiting { position, record: Some(Box::new(record)), awaits }
        };
        let mut index = None;
        if let Some(codes) = codes {
            index = Some(self.waiting.len());
            self.waiting.push_back(waiting(
                Body::Cqe(codes),
                origin.clone(),
                place.position,
                Awaits::Request,
            ));
        }
        let Some(request) = request else { return };
        let index = index.or_else(|| self.find(Awaits::Request, &origin, |_| true));
        let (mut after, mut position) = (self.waiting.len(), place.position);
        if let Some(index) = index
            && let Waiting { record: Some(record), awaits, position: start } =
                &mut self.waiting[index]
            && let Body::Cqe(completion) = &mut record.body
        {
            request.complete(completion);
            (*awaits, after, position) = (Awaits::Nothing, index + 1, *start);
        }
        if let Some(wqe) = request.into_wqe() {
            self.waiting.insert(after, waiting(Body::Wqe(wqe), origin, position, Awaits::Nothing));
        }
    }

    /// The latest completion from this process that awaits such a message.
    fn find(
        &self,
        awaits: Awaits,
        origin: &Origin,
        suits: impl Fn(&Completion) -> bool,
    ) -> Option<usize> {
        self.waiting.iter().rposition(|waiting| {
            waiting.awaits == awaits
                && waiting.record.as_ref().is_some_and(|record| {
                    matches!(&record.body, Body::Cqe(completion) if suits(completion))
                        && record.origin.may_be(origin)
                })
        })
    }

    fn claim(
        &mut self,
        awaits: Awaits,
        origin: &Origin,
        suits: impl Fn(&Completion) -> bool,
    ) -> Option<&mut Found> {
        let index = self.find(awaits, origin, suits)?;
        self.waiting[index].awaits = Awaits::Remarks;
        self.waiting[index].record.as_deref_mut()
    }

    fn close_command(&mut self, ended: Option<u64>) {
        self.close_where(|open| {
            matches!(open.dump.content, Content::Command { slot, .. } if slot.zip(ended).is_none_or(|(a, b)| a == b))
        });
    }

    fn close_where(&mut self, is_over: impl Fn(&Open) -> bool) {
        while let Some(index) = self.open.iter().position(&is_over) {
            self.close(index);
        }
    }

    fn close(&mut self, index: usize) {
        let Open { position, dump, .. } = self.open.remove(index);
        let line = dump.line;
        let mut record = dump.finish(self.transport);
        if let Some(record) = &mut record {
            self.take_remarks(record);
        }
        let at = self.waiting.partition_point(|other| other.position < position);
        match record {
            Some(record) => self.waiting[at].record = Some(Box::new(record)),
            None => {
                self.waiting.remove(at);
                self.fragment(line);
            }
        }
    }

    /// Moves into `dump` the remarks on it that came before its last row.
    fn take_remarks(&mut self, dump: &mut Found) {
        self.waiting.retain(|waiting| match (waiting.awaits, waiting.record.as_deref()) {
            (
                Awaits::Dump,
                Some(Found { body: Body::Cqe(report), origin, line: Some(line), .. }),
            ) => !echo::add_remark(dump, report, origin, *line),
            _ => true,
        });
    }

    /// Hands on the records to which nothing at or after `position` can add.
    pub(crate) fn release(
        &mut self,
        position: u64,
        take: &mut impl FnMut(Found) -> Result<()>,
    ) -> Result<()> {
        let is_stale = |since: u64| position.saturating_sub(since) > PATIENCE;
        while let Some(first) = self.waiting.front() {
            let is_crowded = self.waiting.len() > WAITING;
            match &first.record {
                None if is_crowded || is_stale(self.open[0].touched) => self.close(0),
                Some(_) if is_crowded || is_stale(first.position) => {
                    let record = self.waiting.pop_front().and_then(|first| first.record);
                    record.map_or(Ok(()), |record| take(*record))?;
                }
                _ => break,
            }
        }
        Ok(())
    }
}
