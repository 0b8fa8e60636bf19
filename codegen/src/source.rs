//! Input text, and places in it.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use crate::{Error, limits};

/// The text of one file, with the name that messages give it. Cheap to clone.
#[derive(Clone)]
pub struct Source(Arc<Text>);

struct Text {
    name: String,
    text: String,
    line_starts: Vec<usize>,
}

impl Source {
    /// Wraps text that is already in memory.
    pub fn new(name: impl Into<String>, text: &str) -> Self {
        // Web pages indent with no-break spaces, which C does not take for spaces.
        let text =
            text.replace(['\u{feff}', '\u{a0}'], " ").replace("\r\n", "\n").replace('\r', "\n");
        let breaks = text.match_indices('\n').map(|(at, _)| at + 1);
        let line_starts = std::iter::once(0).chain(breaks).collect();
        Self(Arc::new(Text { name: name.into(), text, line_starts }))
    }

    /// Reads a file.
    ///
    /// # Errors
    ///
    /// If the file cannot be opened, and as for [`Source::read`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let name = path.as_ref().display().to_string();
        let file = File::open(path).map_err(|error| Error::in_file(&name, error))?;
        Self::read(name, file)
    }

    /// Reads a stream of UTF-8 text, up to [`limits::SOURCE_BYTES`].
    ///
    /// Markdown's code fences and mail's quoting are dropped, and line numbers kept.
    ///
    /// # Errors
    ///
    /// If reading fails or the stream is too long. Also if it is a patch or a web page, or holds
    /// NUL bytes, as binary files and UTF-16 do.
    pub fn read(name: impl Into<String>, reader: impl Read) -> Result<Self, Error> {
        let name = name.into();
        let mut bytes = Vec::new();
        reader
            .take(limits::SOURCE_BYTES as u64 + 1)
            .read_to_end(&mut bytes)
            .map_err(|error| Error::in_file(&name, error))?;
        if bytes.len() > limits::SOURCE_BYTES {
            return Err(Error::too_long(&name));
        }
        if bytes.contains(&0) {
            return Err(Error::in_file(
                &name,
                "holds NUL bytes: it is binary or UTF-16, not UTF-8 text",
            ));
        }
        let source = Self::new(&name, &String::from_utf8_lossy(&bytes));
        let text = as_declared(source.text()).map_err(|cause| Error::in_file(&name, cause))?;
        Ok(Self::new(name, &text))
    }

    /// The name given at creation.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The text, with plain spaces and line feeds only.
    pub fn text(&self) -> &str {
        &self.0.text
    }

    /// Whether this is a `.prm` file, not a C header: by its name's ending, or else by its first words.
    pub fn is_prm(&self) -> bool {
        let name = self.name().to_ascii_lowercase();
        name.ends_with(".prm") || (!name.ends_with(".h") && crate::syntax::opens_as_prm(self))
    }

    pub(crate) fn locate(&self, span: Range<usize>) -> Location {
        Location { source: self.clone(), span }
    }
}

/// `text` without what pasting put around it, or why it cannot be had.
fn as_declared(text: &str) -> Result<String, &'static str> {
    let mut declared = String::with_capacity(text.len());
    let is_quoted = text.lines().all(|line| line.trim().is_empty() || line.starts_with('>'));
    for line in text.split_inclusive('\n') {
        let line = if is_quoted { line.trim_start_matches(['>', ' ']) } else { line };
        let opens_with = |start: &str| {
            line.trim_start().get(..start.len()).is_some_and(|it| it.eq_ignore_ascii_case(start))
        };
        if ["@@ -", "+struct ", "+layout "].iter().any(|start| line.starts_with(start)) {
            return Err("this is a patch; apply it, and give the whole file");
        }
        if opens_with("<!doctype html") || opens_with("<html") {
            return Err("this is a web page; save the raw file");
        }
        declared += if opens_with("```") && !line.contains("*/") { "\n" } else { line };
    }
    Ok(declared)
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Source").field(&self.name()).finish()
    }
}

/// Where something is declared. Displays as `file:line`.
#[derive(Clone, Debug)]
pub struct Location {
    pub(crate) source: Source,
    pub(crate) span: Range<usize>,
}

impl Location {
    /// The name of the source.
    pub fn file(&self) -> &str {
        self.source.name()
    }

    /// The line, counted from 1.
    pub fn line(&self) -> usize {
        self.source.0.line_starts.partition_point(|&start| start <= self.span.start)
    }

    /// The first line of the span, and the part of that line which the span covers.
    pub(crate) fn excerpt(&self) -> (&str, Range<usize>) {
        let start = self.source.0.line_starts[self.line() - 1];
        let line = self.source.text()[start..].lines().next().unwrap_or("");
        let clip = |at: usize| (at - start).min(line.len());
        (line, clip(self.span.start)..clip(self.span.end))
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file(), self.line())
    }
}
