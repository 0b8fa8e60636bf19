//! The rows of a hex dump: 16 bytes each, printed as bytes or as big-endian dwords.

use crate::cursor::{Cursor, ascii};

pub(crate) const ROW_BYTES: usize = 16;

/// How a row's digits are grouped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Grouping {
    Bytes,
    Dwords,
}

impl Grouping {
    /// A regular expression for enough words to suggest a row.
    pub(crate) fn pattern(self) -> String {
        let word = format!(r"[0-9a-f](?:\n?[0-9a-f]){{{}}}", self.digits() - 1);
        let more = if self == Self::Bytes { 3 } else { 1 };
        format!(r"\b{word}(?:[ \n]+{word}){{{more}}}")
    }

    fn digits(self) -> usize {
        match self {
            Self::Bytes => 2,
            Self::Dwords => 8,
        }
    }

    fn words(self) -> usize {
        2 * ROW_BYTES / self.digits()
    }

    /// Moves past one word. The last of a row may have another program's output glued to it.
    fn word(self, cursor: &mut Cursor<'_>, is_last: bool) -> Option<u32> {
        let (mut next, mut value) = (*cursor, 0);
        next.skip_blanks();
        for _ in 0..self.digits() {
            next.at += usize::from(next.peek() == Some(b'\n'));
            value = value << 4 | char::from(next.peek()?).to_digit(16)?;
            next.at += 1;
        }
        let is_whole = match next.peek() {
            Some(b':') => false,
            Some(byte) if byte.is_ascii_hexdigit() => is_last && self == Self::Dwords,
            Some(byte) => is_last || !byte.is_ascii_alphabetic(),
            None => true,
        };
        is_whole.then(|| {
            *cursor = next;
            value
        })
    }

    /// Moves past the words that follow, up to `most`, and counts them.
    fn skip(self, cursor: &mut Cursor<'_>, most: usize) -> usize {
        (0..most).take_while(|_| self.word(cursor, false).is_some()).count()
    }

    /// Like [`skip`](Self::skip), but stops at the end of the line.
    fn skip_in_line(self, cursor: &mut Cursor<'_>, most: usize) -> usize {
        (0..most).take_while(|_| !ends_line(*cursor) && self.word(cursor, false).is_some()).count()
    }

    /// Whether the `read` words before a line break are strays: the next line is a whole row, and
    /// with them the words would not come out even.
    fn are_strays(self, mut cursor: Cursor<'_>, read: usize) -> bool {
        cursor.skip_blanks();
        let words = self.words();
        self.skip_in_line(&mut cursor, words + 1) == words
            && !(read + self.skip(&mut cursor, 16 * words)).is_multiple_of(words)
    }
}

fn ends_line(cursor: Cursor<'_>) -> bool {
    cursor.rest().iter().find(|&&byte| byte != b' ').is_none_or(|&byte| byte == b'\n')
}

/// What is printed just before a row.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Label {
    /// A number and a colon. It may be the row's offset, or the rank of a parallel job.
    pub(crate) number: Option<usize>,
    /// The same, if its leading zero shows it to be an offset.
    pub(crate) offset: Option<usize>,
    /// The `N` of `cmd[N]:`.
    pub(crate) slot: Option<u64>,
}

impl Label {
    fn before(cursor: Cursor<'_>) -> Option<Self> {
        let text = cursor.before().trim_ascii_end().strip_suffix(b":")?;
        // An offset has three digits or more, so a line break after fewer lies within it.
        let (mut start, mut digits, mut number) = (text.len(), 0, 0);
        while digits < 8 && start > 0 {
            match char::from(text[start - 1]).to_digit(16) {
                Some(digit) => {
                    number |= (digit as usize) << (4 * digits);
                    digits += 1;
                }
                None if text[start - 1] == b'\n' && digits < 3 => {}
                None => break,
            }
            start -= 1;
        }
        let lead = &text[..start];
        let is_in_word = lead.last().is_some_and(u8::is_ascii_alphanumeric);
        (digits >= 3 && !is_in_word && number.is_multiple_of(ROW_BYTES)).then(|| Self {
            number: Some(number),
            offset: (text[start] == b'0').then_some(number),
            slot: slot(lead),
        })
    }
}

/// The command queue slot that `text` ends by naming.
pub(crate) fn slot(text: &[u8]) -> Option<u64> {
    let text = text.trim_ascii_end().strip_suffix(b"]:")?;
    let (name, number) = text.split_at(memchr::memrchr(b'[', text)?);
    name.last_chunk::<3>().filter(|name| name.eq_ignore_ascii_case(b"cmd"))?;
    ascii(&number[1..]).parse().ok()
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Row {
    pub(crate) bytes: [u8; ROW_BYTES],
    pub(crate) grouping: Grouping,
    pub(crate) label: Label,
    /// Words past the 16th byte were left out.
    pub(crate) is_overlong: bool,
}

impl Row {
    /// Moves past a row, or past words that fall short of one.
    pub(crate) fn read(cursor: &mut Cursor<'_>, grouping: Grouping) -> Option<Self> {
        let start = *cursor;
        let (mut bytes, words) = ([0; ROW_BYTES], grouping.words());
        for index in 0..words {
            if index > 0 && ends_line(*cursor) && grouping.are_strays(*cursor, index) {
                return None;
            }
            let word = grouping.word(cursor, index + 1 == words)?;
            match grouping {
                Grouping::Bytes => bytes[index] = word as u8,
                Grouping::Dwords => bytes.as_chunks_mut().0[index] = word.to_be_bytes(),
            }
        }
        let label = Label::before(start).unwrap_or_default();
        let mut after = *cursor;
        let is_overlong = label.offset.is_some()
            && (1..words).contains(&grouping.skip_in_line(&mut after, words));
        if is_overlong {
            *cursor = after;
        }
        Some(Self { bytes, grouping, label, is_overlong })
    }
}
