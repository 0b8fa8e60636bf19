//! The values that follow a part's words: numbers, and the names of cards and machines.

use std::net::IpAddr;

use crate::cursor::{Cursor, ascii};
use crate::origin::starts_with;

/// A number whose base the text may leave open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Number {
    pub(crate) value: u64,
    /// What it would be in hexadecimal, if it has only decimal digits and no `0x`.
    pub(crate) as_hexadecimal: Option<u64>,
}

impl Number {
    pub(super) fn exactly(value: u64) -> Self {
        Self { value, as_hexadecimal: None }
    }
}

/// Moves past what stands between a word and its value.
fn skip_punctuation(text: &mut Cursor<'_>) {
    text.skip(b" \n:(\"'");
    text.skip_filler();
    text.skip(b" (");
}

/// A number that is whole and at most `most`. If it would be larger with the digits that start the
/// next line, these are not its own.
fn within(text: &mut Cursor<'_>, template: &str, most: u64) -> Option<u64> {
    let line = Cursor { text: &text.text[..text.at + text.token().len()], ..*text };
    let (value, end) = [*text, line].into_iter().find_map(|mut after| {
        after.number(template).filter(|&value| value <= most).map(|value| (value, after.at))
    })?;
    text.at = end;
    let is_whole = text.peek().is_none_or(|byte| !byte.is_ascii_alphanumeric() || byte == b'v');
    is_whole.then_some(value)
}

pub(super) fn hexadecimal(text: &mut Cursor<'_>, most: u64) -> Option<u64> {
    skip_punctuation(text);
    within(text, "%x", most)
}

pub(super) fn number(text: &mut Cursor<'_>, most: u64) -> Option<Number> {
    skip_punctuation(text);
    let word = { *text }.word(b"");
    let has_both = word.contains(|c: char| c.is_ascii_digit()) && word.parse::<u64>().is_err();
    if has_both || { *text }.eat("0x") {
        return within(text, "%x", most).map(Number::exactly);
    }
    let value = within(text, "%d", most)?;
    let as_hexadecimal = u64::from_str_radix(&value.to_string(), 16).ok();
    Some(Number { value, as_hexadecimal: as_hexadecimal.filter(|&other| other <= most) })
}

/// A name that the driver gives a card by itself.
pub(super) fn mlx5_device(text: &mut Cursor<'_>) -> Option<String> {
    text.peek().filter(|byte| byte.eq_ignore_ascii_case(&b'm'))?;
    let family = ["mlx5_bond_", "mlx5_"].into_iter().find(|family| text.eat(family))?;
    Some(format!("{family}{}", text.number("%d")?))
}

/// The same, or a name that udev or an administrator gave.
pub(super) fn device(text: &mut Cursor<'_>) -> Option<String> {
    text.skip(b" \n:=");
    let mut after = *text;
    if let Some(name) = mlx5_device(&mut after) {
        *text = after;
        return Some(name);
    }
    let name = text.word(b"_");
    let is_cut = starts_with("mlx5_", name);
    let is_name = name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.contains(|c: char| c.is_ascii_digit());
    (is_name && !is_cut).then(|| name.into())
}

/// A machine's address or name, without the port or card that NCCL and Mooncake put after it.
pub(super) fn address(text: &mut Cursor<'_>) -> Option<String> {
    text.skip(b" \n=");
    if !text.rest().starts_with(b"::") {
        text.skip(b": \n");
    }
    let is_part = |byte: &&u8| byte.is_ascii_alphanumeric() || b".:%-_[]\n".contains(byte);
    let whole = &text.rest()[..text.rest().iter().take(128).take_while(is_part).count()];
    let joined = ascii(whole).replace('\n', "");
    let (address, length) = match text.rest().get(whole.len()) {
        Some(b'<') => (&*joined, whole.len()),
        Some(b'@') => (without_port(&joined), whole.len()),
        // With no mark at its end, only a whole IP address is beyond doubt.
        _ => {
            let (first, rest) = ascii(whole).split_once('\n').unwrap_or((ascii(whole), ""));
            let goes_on = rest.starts_with(|c: char| c.is_ascii_hexdigit() || ".:".contains(c));
            let address = without_port(first);
            address.split('%').next()?.parse::<IpAddr>().ok().filter(|_| !goes_on)?;
            (address, first.len())
        }
    };
    text.at += length;
    (!address.is_empty()).then(|| address.into())
}

fn without_port(address: &str) -> &str {
    match address.rsplit_once(':') {
        Some((host, _)) if !host.contains(':') || host.ends_with(']') => {
            host.trim_matches(['[', ']'])
        }
        _ => address,
    }
}
