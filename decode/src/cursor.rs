//! Reads a message by a template, wherever its lines were broken.

/// How far a `*` in a template reaches.
const SKIP: usize = 128;

/// How far [`Cursor::before`] reaches.
pub(crate) const LOOK_BEHIND: usize = 256;

/// A place in text from [`Lines`](crate::text::Lines).
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cursor<'a> {
    pub(crate) text: &'a [u8],
    pub(crate) at: usize,
}

impl<'a> Cursor<'a> {
    /// Moves past text that matches `template` and gives its numbers, or stays and gives `None`.
    ///
    /// `%x` is a hexadecimal number, with or without `0x`; `%d` is a decimal one; `*` is a few
    /// words. Case, spaces, commas, `=` and line breaks count for nothing on either side.
    pub(crate) fn scan<const N: usize>(&mut self, template: &str) -> Option<[u64; N]> {
        let mut numbers = [0; N];
        self.at = self.end_of(template.as_bytes(), &mut numbers)?;
        Some(numbers)
    }

    /// [`scan`](Self::scan) for a template with one number.
    pub(crate) fn number(&mut self, template: &str) -> Option<u64> {
        self.scan(template).map(|[number]| number)
    }

    /// [`scan`](Self::scan) for a template with no number.
    pub(crate) fn eat(&mut self, template: &str) -> bool {
        self.scan::<0>(template).is_some()
    }

    /// Moves past the next word, which may hold `punctuation` beside letters and digits.
    pub(crate) fn word(&mut self, punctuation: &[u8]) -> &'a str {
        self.skip_blanks();
        let start = self.at;
        let is_part = |byte: &&u8| byte.is_ascii_alphanumeric() || punctuation.contains(byte);
        self.at += self.rest().iter().take(SKIP).take_while(is_part).count();
        ascii(&self.text[start..self.at])
    }

    /// Moves past `words`, if they stand here whole. Between them may be spaces, `_`, `-`, `.`, `>`
    /// or nothing, so that one spelling serves for `vendor err`, `vendor_err` and `vendorErr`.
    #[inline]
    pub(crate) fn eat_words(&mut self, words: &str) -> bool {
        // Both are letters if they match at all, and those differ in case by one bit.
        self.peek().is_some_and(|byte| byte | 0x20 == words.as_bytes()[0] | 0x20)
            && self.end_of_name(words).map(|end| self.at = end).is_some()
    }

    fn end_of_name(mut self, words: &str) -> Option<usize> {
        for expected in words.bytes() {
            if matches!(expected, b' ' | b'~') {
                self.skip(b" \n_-.>");
                continue;
            }
            self.at += usize::from(self.peek() == Some(b'\n'));
            self.peek().filter(|byte| byte.eq_ignore_ascii_case(&expected))?;
            self.at += 1;
        }
        self.peek().is_none_or(|byte| !byte.is_ascii_alphabetic()).then_some(self.at)
    }

    /// Whether the last words before here end in `words`.
    pub(crate) fn follows(&self, words: &str) -> bool {
        let before = self.before();
        let gap = before.iter().rev().take_while(|byte| b" \n_-.".contains(byte)).count();
        let before = &before[..before.len() - gap];
        let start = before.len().saturating_sub(words.len());
        before[start..].eq_ignore_ascii_case(words.as_bytes())
    }

    /// What stands between here and the next blank.
    pub(crate) fn token(&self) -> &'a [u8] {
        let is_part = |byte: &&u8| !matches!(byte, b' ' | b'\n');
        &self.rest()[..self.rest().iter().take(SKIP).take_while(is_part).count()]
    }

    /// The same place, in a text that ends with this line.
    pub(crate) fn in_line(self) -> Self {
        let near = &self.rest()[..self.rest().len().min(8 * SKIP)];
        let length = memchr::memchr(b'\n', near).map_or(near.len(), |end| end + 1);
        Self { text: &self.text[..self.at + length], ..self }
    }

    /// Moves past any of `bytes`.
    pub(crate) fn skip(&mut self, bytes: &[u8]) {
        self.at += self.rest().iter().take(SKIP).take_while(|byte| bytes.contains(byte)).count();
    }

    pub(crate) fn skip_blanks(&mut self) {
        while matches!(self.peek(), Some(b' ' | b'\n')) {
            self.at += 1;
        }
    }

    pub(crate) fn past_blanks(mut self) -> Self {
        self.skip_blanks();
        self
    }

    pub(crate) fn peek(&self) -> Option<u8> {
        self.text.get(self.at).copied()
    }

    pub(crate) fn rest(&self) -> &'a [u8] {
        &self.text[self.at..]
    }

    /// The text that leads up to here.
    pub(crate) fn before(&self) -> &'a [u8] {
        &self.text[self.at.saturating_sub(LOOK_BEHIND)..self.at]
    }

    /// The part of this line that leads up to here.
    pub(crate) fn prefix(&self) -> &'a str {
        let before = self.before();
        ascii(&before[memchr::memrchr(b'\n', before).map_or(0, |end| end + 1)..])
    }

    /// The same without what lies before `floor`, which is another message's if lines were joined.
    pub(crate) fn prefix_from(&self, floor: usize) -> &'a str {
        let prefix = self.prefix();
        &prefix[prefix.len().saturating_sub(self.at.saturating_sub(floor))..]
    }

    /// What was read since `start`, on one line.
    pub(crate) fn since(&self, start: Self) -> String {
        ascii(&self.text[start.at..self.at]).split_ascii_whitespace().collect::<Vec<_>>().join(" ")
    }

    fn end_of(mut self, mut template: &[u8], numbers: &mut [u64]) -> Option<usize> {
        loop {
            template = match template {
                [] => return Some(self.at),
                [b' ' | b',' | b'=', rest @ ..] => rest,
                [b'%', kind, rest @ ..] => {
                    return self.end_of_number(if *kind == b'x' { 16 } else { 10 }, rest, numbers);
                }
                [b'*', rest @ ..] => return self.end_of_words(rest, numbers),
                [expected, rest @ ..] => {
                    self.skip_filler();
                    self.peek().filter(|byte| byte.to_ascii_lowercase() == *expected)?;
                    self.at += 1;
                    rest
                }
            };
        }
    }

    /// Outside brackets, a colon on a later line is taken for the prefix of another message.
    fn end_of_words(self, rest: &[u8], numbers: &mut [u64]) -> Option<usize> {
        let (&next, mut is_later) = (rest.first()?, false);
        for (at, &byte) in (self.at..).zip(self.rest()).take(SKIP) {
            if byte.to_ascii_lowercase() == next
                && let Some(end) = (Self { at, ..self }).end_of(rest, numbers)
            {
                return Some(end);
            }
            is_later |= byte == b'\n';
            if is_later && byte == b':' && next != b']' {
                break;
            }
        }
        None
    }

    /// A number at the end of a line may go on in the next. What follows it decides.
    fn end_of_number(mut self, radix: u32, rest: &[u8], numbers: &mut [u64]) -> Option<usize> {
        self.skip_filler();
        let (number, numbers) = numbers.split_first_mut()?;
        let (whole, joined) = (self.digits(radix, false), self.digits(radix, true));
        let is_open = matches!(rest, [] | [b' ', b'*', ..]);
        let readings = match joined {
            Some((_, end)) if is_open && end.ends_broken_number() => [joined, None],
            _ => [whole, joined],
        };
        readings.into_iter().flatten().find_map(|(value, after)| {
            *number = value;
            after.end_of(rest, numbers)
        })
    }

    /// Whether digits that start a line and end here are the end of a number, where no template can
    /// say. A line of a log starts with a time or a rank, not with a few digits and then a word.
    fn ends_broken_number(self) -> bool {
        let digits = self.before().iter().rev().take_while(|&&byte| byte != b'\n').count();
        let is_followed = match self.rest() {
            [b' ', next, ..] => next.is_ascii_alphabetic() || *next == b'(',
            // `/dev/kmsg` starts a line with numbers and commas.
            [b',', next, ..] => !next.is_ascii_digit(),
            [next, ..] => b",)]\n".contains(next),
            [] => false,
        };
        digits < 8 && is_followed
    }

    /// With `join`, only digits that have a line break among them.
    fn digits(mut self, radix: u32, join: bool) -> Option<(u64, Self)> {
        let (mut value, mut is_broken) = (None, false);
        while let Some(byte) = self.peek() {
            match (byte, char::from(byte).to_digit(radix)) {
                (_, Some(digit)) => {
                    let shifted = value.unwrap_or(0_u64).checked_mul(radix.into())?;
                    value = Some(shifted.checked_add(digit.into())?);
                }
                (b'x' | b'X', _) if radix == 16 && value == Some(0) => value = None,
                (b'\n', _) if join && !is_broken => is_broken = true,
                _ => break,
            }
            self.at += 1;
        }
        value.filter(|_| join == is_broken).map(|value| (value, self))
    }

    /// Moves past what a template ignores.
    pub(crate) fn skip_filler(&mut self) {
        loop {
            self.at += match self.rest() {
                // Quoted-printable's `=`, unless the two digits start a whole dword.
                [b'=', b'3', b'D', rest @ ..]
                    if rest.iter().take(7).take_while(|it| it.is_ascii_hexdigit()).count() != 6 =>
                {
                    3
                }
                [b' ' | b',' | b'=' | b'\n', ..] => 1,
                _ => return,
            };
        }
    }
}

/// Text from [`Lines`](crate::text::Lines), which is all ASCII.
pub(crate) fn ascii(text: &[u8]) -> &str {
    str::from_utf8(text).unwrap_or_default()
}
