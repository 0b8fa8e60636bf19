//! C's integers and their arithmetic, as on a 64-bit Linux.

/// An integer type.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Type {
    pub(super) bits: u32,
    /// After `bits`, so that the greater of two types is the one that C converts both to.
    is_unsigned: bool,
}

impl Type {
    pub(super) const INT: Self = Self { bits: 32, is_unsigned: false };
    pub(super) const LONG: Self = Self { bits: 64, is_unsigned: false };
    pub(super) const SIZE: Self = Self { bits: 64, is_unsigned: true };

    /// The type that these words name, such as `unsigned long`, `uint16_t` or `__be32`.
    pub(super) fn named(words: &[&str]) -> Option<Self> {
        const WORDS: [&str; 6] = ["char", "int", "long", "short", "signed", "unsigned"];
        if !words.is_empty() && words.iter().all(|word| WORDS.contains(word)) {
            let sizes = [("char", 8), ("short", 16), ("long", 64)];
            let bits = sizes.iter().find(|(word, _)| words.contains(word)).map_or(32, |it| it.1);
            return Some(Self { bits, is_unsigned: words.contains(&"unsigned") });
        }
        let [word] = words else { return None };
        let word = word.trim_start_matches("rte_").trim_start_matches('_').trim_end_matches("_t");
        let (family, bits) = word.split_at(word.find(|c: char| c.is_ascii_digit()).unwrap_or(0));
        match (family, bits) {
            ("", "size" | "uintptr") => Some(Self::SIZE),
            ("u" | "uint" | "be" | "le" | "s" | "int", "8" | "16" | "32" | "64") => {
                Some(Self { bits: bits.parse().ok()?, is_unsigned: !matches!(family, "s" | "int") })
            }
            _ => None,
        }
    }

    /// `number`, wrapped into this type's range.
    pub(super) fn of(self, number: Option<i128>) -> Integer {
        let spare = i128::BITS - self.bits;
        let wrap = |number: i128| match self.is_unsigned {
            true => ((number << spare).cast_unsigned() >> spare).cast_signed(),
            false => number << spare >> spare,
        };
        Integer { number: number.map(wrap), ty: self }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Integer {
    /// `None` after a division by zero or the like, which is no error in a branch that is not taken.
    pub(super) number: Option<i128>,
    pub(super) ty: Type,
}

impl Integer {
    /// `number` in the first type from `least` up that holds it.
    pub(super) fn fitted(number: i128, least: Type, may_be_unsigned: bool) -> Option<Self> {
        let unsigned = Type { is_unsigned: true, ..Type::INT };
        let allowed = [Type::INT, unsigned, Type::LONG, Type::SIZE].into_iter().filter(|ty| {
            let sign_suits =
                ty.is_unsigned == least.is_unsigned || may_be_unsigned && ty.is_unsigned;
            ty.bits >= least.bits && sign_suits
        });
        allowed.map(|ty| ty.of(Some(number))).find(|it| it.number == Some(number))
    }

    /// A number or a character, whose type has at least `bits`.
    pub(super) fn literal(text: &str, bits: u32) -> Option<Self> {
        if let Some(quoted) = text.strip_prefix('\'') {
            let code = match quoted.strip_suffix('\'')?.as_bytes() {
                [plain] => *plain,
                [b'\\', b'n'] => b'\n',
                [b'\\', b't'] => b'\t',
                [b'\\', b'x', hex @ ..] => {
                    u8::from_str_radix(str::from_utf8(hex).ok()?, 16).ok()?
                }
                [b'\\', octal @ ..] => u8::from_str_radix(str::from_utf8(octal).ok()?, 8).ok()?,
                _ => return None,
            };
            return Some(Type::INT.of(Some(code.cast_signed().into())));
        }
        let text = text.to_ascii_lowercase();
        let (digits, suffix) = text.split_at(text.trim_end_matches(['u', 'l']).len());
        let (digits, radix) = match digits.split_at_checked(2) {
            Some(("0x", hex)) => (hex, 16),
            Some(("0b", binary)) => (binary, 2),
            _ => (digits, if digits.starts_with('0') { 8 } else { 10 }),
        };
        let bits = if suffix.contains('l') { 64 } else { bits };
        let least = Type { bits, is_unsigned: suffix.contains('u') };
        Self::fitted(u64::from_str_radix(digits, radix).ok()?.into(), least, radix != 10)
    }

    pub(super) fn truth(self) -> Option<bool> {
        self.number.map(|number| number != 0)
    }

    /// The type that it and `other` are converted to.
    pub(super) fn common(self, other: Self) -> Type {
        self.ty.max(other.ty).max(Type::INT)
    }

    pub(super) fn unary(self, operator: &str) -> Self {
        let ty = self.common(self);
        match operator {
            "!" => Type::INT.of(self.truth().map(|truth| (!truth).into())),
            "-" => ty.of(self.number.map(|number| -number)),
            "~" => ty.of(self.number.map(|number| !number)),
            _ => ty.of(self.number),
        }
    }

    pub(super) fn binary(self, operator: &str, other: Self) -> Self {
        let ty = self.common(other);
        let both = ty.of(self.number).number.zip(ty.of(other.number).number);
        let compute = |f: fn(i128, i128) -> Option<i128>| ty.of(both.and_then(|(a, b)| f(a, b)));
        let compare =
            |f: fn(&i128, &i128) -> bool| Type::INT.of(both.map(|(a, b)| f(&a, &b).into()));
        match operator {
            "&&" | "||" => {
                let decides = self.truth().is_none_or(|truth| truth == (operator == "||"));
                Type::INT.of(if decides { self } else { other }.truth().map(i128::from))
            }
            "<<" | ">>" => {
                let ty = self.common(self);
                let by = other.number.filter(|by| (0..ty.bits.into()).contains(by));
                let shift =
                    |(number, by)| if operator == "<<" { number << by } else { number >> by };
                ty.of(self.number.zip(by).map(shift))
            }
            "*" => compute(|a, b| Some(a.wrapping_mul(b))),
            "/" => compute(i128::checked_div),
            "%" => compute(i128::checked_rem),
            "+" => compute(i128::checked_add),
            "-" => compute(i128::checked_sub),
            "&" => compute(|a, b| Some(a & b)),
            "^" => compute(|a, b| Some(a ^ b)),
            "|" => compute(|a, b| Some(a | b)),
            "<" => compare(i128::lt),
            "<=" => compare(i128::le),
            ">" => compare(i128::gt),
            ">=" => compare(i128::ge),
            "==" => compare(i128::eq),
            _ => compare(i128::ne),
        }
    }
}
