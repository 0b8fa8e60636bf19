//! Mistakes in the input, shown the way rustc shows its own.

use std::fmt;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

use crate::{Location, limits};

/// How many mistakes an [`Error`] displays before it only counts the rest.
const SHOWN: usize = 20;

/// Lines longer than this are cited by number but not quoted.
const LONGEST_QUOTED_LINE: usize = 400;

/// One mistake.
#[derive(Clone, Debug)]
pub struct Diagnostic {
    location: Option<Location>,
    message: String,
    label: String,
    /// The layout, enum or command, and the field or variant. A syntax error or a limit has none.
    pub(crate) subject: Option<Box<(String, Option<String>)>>,
    pub(crate) is_limit: bool,
}

impl Diagnostic {
    pub(crate) fn new(location: &Location, message: impl Into<String>) -> Self {
        Self {
            location: Some(location.clone()),
            message: message.into(),
            label: String::new(),
            subject: None,
            is_limit: false,
        }
    }

    /// Adds the words that stand under the quoted source.
    pub(crate) fn label(self, label: impl Into<String>) -> Self {
        Self { label: label.into(), ..self }
    }

    /// Input that is refused for its size, not judged.
    pub(crate) fn limit(location: &Location, message: impl Into<String>) -> Self {
        Self { is_limit: true, ..Self::new(location, message) }
    }

    /// Where the mistake is, unless it concerns a whole file.
    pub fn location(&self) -> Option<&Location> {
        self.location.as_ref()
    }

    /// What is wrong, in one line.
    pub fn message(&self) -> &str {
        &self.message
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(location) = &self.location else {
            return write!(f, "error: {}", self.message);
        };
        let (line, span) = location.excerpt();
        if line.len() > LONGEST_QUOTED_LINE {
            return write!(f, "error: {}\n --> {location}", self.message);
        }
        let snippet = Snippet::source(line)
            .path(location.file())
            .line_start(location.line())
            .annotation(AnnotationKind::Primary.span(span).label(&self.label));
        let report = [Level::ERROR.primary_title(&self.message).element(snippet)];
        f.write_str(&Renderer::plain().render(&report))
    }
}

/// Why input was refused: one mistake or more.
#[derive(Clone, Debug)]
pub struct Error(Vec<Diagnostic>);

impl Error {
    /// Every mistake that was found.
    pub fn diagnostics(&self) -> &[Diagnostic] {
        &self.0
    }

    pub(crate) fn in_file(name: &str, problem: impl fmt::Display) -> Self {
        let message = format!("{name}: {problem}");
        Diagnostic { location: None, message, label: String::new(), subject: None, is_limit: false }
            .into()
    }

    pub(crate) fn too_long(name: &str) -> Self {
        Self::in_file(
            name,
            format_args!("longer than the limit of {} MiB", limits::SOURCE_BYTES >> 20),
        )
    }

    pub(crate) fn unless_empty(diagnostics: Vec<Diagnostic>) -> Result<(), Self> {
        if diagnostics.is_empty() { Ok(()) } else { Err(Self(diagnostics)) }
    }
}

impl From<Diagnostic> for Error {
    fn from(diagnostic: Diagnostic) -> Self {
        Self(vec![diagnostic])
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, diagnostic) in self.0.iter().take(SHOWN).enumerate() {
            write!(f, "{}{diagnostic}", if index == 0 { "" } else { "\n\n" })?;
        }
        if self.0.len() > SHOWN {
            write!(f, "\n\nand {} more mistakes", self.0.len() - SHOWN)?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {}
