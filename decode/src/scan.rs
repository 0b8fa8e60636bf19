//! Searches a log for rows and phrases, a window at a time.

use std::io::Read;

use regex_automata::meta::Regex;
use regex_automata::util::syntax;
use regex_automata::{Input, meta};

use crate::assemble::Place;
use crate::cursor::{Cursor, LOOK_BEHIND};
use crate::error::Result;
use crate::fields::Notes;
use crate::messages::{self, Memory, Message, Reader, Reading};
use crate::origin::Origin;
use crate::rows::{Grouping, Row};
use crate::text::Lines;

const WINDOW: usize = 128 << 10;

/// More than any message takes, however it is wrapped.
const LOOK_AHEAD: usize = 4 << 10;

const GROUPINGS: [Grouping; 2] = [Grouping::Bytes, Grouping::Dwords];

#[expect(clippy::large_enum_variant, reason = "an event is handed on at once, never stored")]
pub(crate) enum Event {
    Row(Row),
    /// Words that fall short of a row.
    Fragment,
    Message(Message, Origin, Notes),
}

/// Finds the events of logs.
#[derive(Debug)]
pub(crate) struct Scanner {
    /// A pattern for each of `GROUPINGS`, then for each of `readers`.
    starts: Regex,
    readers: Vec<Reader>,
}

impl Scanner {
    pub(crate) fn new() -> Self {
        let (phrases, readers): (Vec<_>, Vec<_>) = messages::all().unzip();
        let patterns: Vec<_> =
            GROUPINGS.map(Grouping::pattern).into_iter().chain(phrases).collect();
        let starts = Regex::builder()
            .syntax(syntax::Config::new().unicode(false).utf8(false).case_insensitive(true))
            .configure(
                meta::Config::new()
                    .utf8_empty(false)
                    .auto_prefilter(false)
                    .hybrid_cache_capacity(4 << 20),
            )
            .build_many(&patterns)
            .expect("the patterns are fixed, and valid");
        Self { starts, readers }
    }

    /// Gives each event to `take`, in order. Those before a fault in the input are all given.
    /// True if the input looked like no text at all.
    pub(crate) fn scan(
        &self,
        input: impl Read,
        mut take: impl FnMut(Event, Place<'_>) -> Result<()>,
    ) -> Result<bool> {
        let (mut lines, mut memory) = (Lines::new(input), Memory::default());
        let mut text = Vec::new();
        // `text` is searched from `at`. It starts at `dropped`, and `text[counted]` is in `line`.
        let (mut at, mut dropped, mut counted, mut line) = (0, 0, 0, 1);
        // Where the latest event ended.
        let mut floor = 0;
        loop {
            let mut has_more = Ok(true);
            while text.len() < at + WINDOW && matches!(has_more, Ok(true)) {
                has_more = lines.append_to(&mut text);
            }
            let limit = text.len() - if matches!(has_more, Ok(true)) { LOOK_AHEAD } else { 0 };
            while let Some(found) = self.starts.search(&Input::new(&text).range(at..))
                && found.start() < limit
            {
                let (start, end) = (Cursor { text: &text, at: found.start() }, found.end());
                let (event, next) =
                    self.read(found.pattern().as_usize(), start, end, floor, &mut memory);
                at = next;
                let Some(event) = event else { continue };
                floor = next;
                line += line_breaks(&text[counted..start.at]);
                counted = start.at;
                take(
                    event,
                    Place { position: dropped + start.at as u64, line, prefix: start.prefix() },
                )?;
            }
            if !has_more? {
                return Ok(lines.starts_as_binary());
            }
            at = at.max(limit);
            line += line_breaks(&text[counted..at]);
            let done = at.saturating_sub(LOOK_BEHIND);
            text.drain(..done);
            (at, dropped) = (at - done, dropped + done as u64);
            (counted, floor) = (at, floor.saturating_sub(done));
        }
    }

    /// Reads what `pattern` matched from `start` to `end`. Also gives the place to search on from.
    fn read(
        &self,
        pattern: usize,
        start: Cursor<'_>,
        end: usize,
        floor: usize,
        memory: &mut Memory,
    ) -> (Option<Event>, usize) {
        if let Some(&grouping) = GROUPINGS.get(pattern) {
            let mut cursor = start;
            let event = Row::read(&mut cursor, grouping).map_or(Event::Fragment, Event::Row);
            return (Some(event), cursor.at.max(start.at + 1));
        }
        let (text, origin, notes) = (Cursor { at: end, ..start }, Origin::default(), Notes::new());
        let mut reading = Reading { start, text, floor, memory, origin, notes };
        let message = self.readers[pattern - GROUPINGS.len()].read(&mut reading);
        let Reading { text, mut origin, notes, .. } = reading;
        let event = message.map(|message| {
            origin.absorb(Origin::of(start.prefix_from(floor)));
            Event::Message(message, origin, notes)
        });
        (event, text.at.max(start.at + 1))
    }
}

fn line_breaks(text: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', text).count() as u64
}
