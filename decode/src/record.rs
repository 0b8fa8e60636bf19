//! What a caller is told of each find.

use std::fmt::{self, Display, Formatter};

use mlx5_codegen::Schema;
use mlx5_prm::explain::Machine;

use crate::error::Result;
use crate::fields::Notes;
use crate::found::Found;

/// One thing that a log reports. It displays as its facts, on one line.
#[derive(Debug)]
pub struct Record {
    found: Found,
    fields: Vec<(String, u64)>,
}

impl Record {
    pub(crate) fn new(mut found: Found, schema: &Schema) -> Result<Self> {
        let mut notes = Notes::new();
        let values = found.body.values(schema, &mut notes)?;
        let named = found.body.fields().into_iter().map(|(name, number)| (name.into(), number));
        let by_path = values.iter().filter_map(|value| Some((value.path.clone(), value.number()?)));
        let fields = named.chain(by_path).collect();
        found.notes.extend(notes);
        Ok(Self { found, fields })
    }

    /// What it is, by the name that the JSON has for it, such as `cqe`, `wqe` or `command_failure`.
    pub fn kind(&self) -> &'static str {
        self.found.body.kind()
    }

    /// The line at which it starts, counted from 1. Bare bytes have none.
    pub fn line(&self) -> Option<u64> {
        self.found.line
    }

    /// The machine that logged it.
    pub fn host(&self) -> Option<&str> {
        self.found.origin.host.as_deref()
    }

    /// The card, as the log names it.
    pub fn device(&self) -> Option<&str> {
        self.found.origin.device.as_deref()
    }

    /// The address of the other end.
    pub fn peer(&self) -> Option<&str> {
        self.found.origin.peer.as_deref()
    }

    /// The values that the log gives, by the names that the JSON has for them. A field that is
    /// wider than 64 bits is left out.
    pub fn fields(&self) -> impl Iterator<Item = (&str, u64)> {
        self.fields.iter().map(|(name, number)| (&**name, *number))
    }

    /// One of [`Record::fields`].
    pub fn field(&self, name: &str) -> Option<u64> {
        self.fields().find_map(|(other, number)| (other == name).then_some(number))
    }

    /// What its codes mean, if it is a failure.
    pub fn meaning(&self) -> Option<&'static str> {
        self.found.body.failure().map(|failure| failure.meaning())
    }

    /// Where to look for the cause of a failure.
    pub fn look_at(&self) -> Option<Machine> {
        self.found.body.failure().map(|failure| failure.machine())
    }

    /// The likely causes of a failure.
    pub fn hints(&self) -> impl Iterator<Item = &'static str> {
        self.found.body.failure().into_iter().flat_map(|failure| failure.hints())
    }

    /// How it was read, such as what was missing.
    pub fn notes(&self) -> impl Iterator<Item = &str> {
        self.found.notes.iter().map(|note| &**note)
    }
}

impl Display for Record {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.found.body.fmt(f)
    }
}
