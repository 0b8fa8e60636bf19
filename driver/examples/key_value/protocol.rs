//! The messages. A request is a verb, the key's length, the key and any value. A reply is a status
//! and any value.

use anyhow::Result;
use mlx5::Buffer;

/// The longest message.
pub(crate) const LONGEST: u32 = 1024;

pub(crate) const GET: u8 = 1;
pub(crate) const PUT: u8 = 2;

pub(crate) const DONE: u8 = 0;
pub(crate) const MISSING: u8 = 1;
pub(crate) const MALFORMED: u8 = 2;

/// A request's verb, key and value, where they lie.
pub(crate) fn parse(request: &[u8]) -> Option<(u8, &[u8], &[u8])> {
    let (&[verb, key_len], rest) = request.split_first_chunk()?;
    let (key, value) = rest.split_at_checked(key_len.into())?;
    Some((verb, key, value))
}

/// Makes `buffer` hold these parts, one after the other.
pub(crate) fn compose(buffer: &mut Buffer, parts: &[&[u8]]) -> Result<()> {
    buffer.set_len(0)?;
    for part in parts {
        let start = buffer.len();
        buffer.set_len(start + part.len())?;
        buffer[start..].copy_from_slice(part);
    }
    Ok(())
}
