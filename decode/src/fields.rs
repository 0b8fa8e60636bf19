//! What every kind of record is described with.

use std::borrow::Cow;

/// Values by the names that the JSON output gives them.
pub(crate) type Fields = Vec<(&'static str, u64)>;

/// What a reader should know about how a record was read.
pub(crate) type Notes = Vec<Cow<'static, str>>;

/// The fields that have a value.
pub(crate) fn known<const N: usize>(fields: [(&'static str, Option<u64>); N]) -> Fields {
    let mut known = Fields::with_capacity(N);
    known.extend(fields.into_iter().filter_map(|(name, value)| Some((name, value?))));
    known
}
