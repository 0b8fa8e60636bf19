//! The place of a field in its layout.

use crate::reflect::Kind;

/// Where a field lies and what it holds.
///
/// Every field has one as an associated constant. It serves code that cannot borrow a whole layout,
/// such as a volatile read of one word of a CQE:
///
/// ```
/// use mlx5_prm::Cqe64;
///
/// assert_eq!(Cqe64::WQE_COUNTER.byte_offset(), 60);
/// assert_eq!(Cqe64::OWNER.dword_offset(), 60);
/// assert_eq!(Cqe64::WQE_COUNTER.extract(0x1234_00f1), 0x1234);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Field {
    pub(crate) name: &'static str,
    pub(crate) offset: u32,
    pub(crate) width: u32,
    pub(crate) count: u32,
    pub(crate) kind: Kind,
    pub(crate) is_alias: bool,
}

impl Field {
    /// The name, as in the `.prm` file.
    pub const fn name(&self) -> &'static str {
        self.name
    }

    /// Bits from the start of the layout, most significant first.
    pub const fn bit_offset(&self) -> usize {
        self.offset as usize
    }

    /// Bits in the field, or in one element of an array or flexible tail.
    pub const fn bit_width(&self) -> usize {
        self.width as usize
    }

    /// The number of elements: 1 for a scalar, 0 for a flexible tail.
    pub const fn count(&self) -> usize {
        self.count as usize
    }

    /// The byte that holds the field's first bit.
    pub const fn byte_offset(&self) -> usize {
        self.bit_offset() / 8
    }

    /// The byte that holds the first bit of an element. For a flexible tail, that is also the size
    /// of the layout with `index` elements.
    pub const fn element_offset(&self, index: usize) -> usize {
        (self.bit_offset() + index * self.bit_width()) / 8
    }

    /// The offset, in bytes, of the dword that holds the field's first bit.
    pub const fn dword_offset(&self) -> usize {
        self.bit_offset() / 32 * 4
    }

    /// What an element holds.
    pub const fn kind(&self) -> Kind {
        self.kind
    }

    /// Whether this is a second view of bits that other fields own.
    pub const fn is_alias(&self) -> bool {
        self.is_alias
    }

    /// The field's value, given the dword at [`dword_offset`](Self::dword_offset) in host order.
    ///
    /// # Panics
    /// If the field is wider than a dword.
    #[inline(always)]
    pub const fn extract(&self, dword: u32) -> u32 {
        assert!(self.width <= 32, "the field is wider than a dword");
        dword << (self.offset % 32) >> (32 - self.width)
    }

    /// `dword`, in host order, with the field set to `value`.
    ///
    /// # Panics
    /// If the field is wider than a dword, or `value` wider than the field.
    #[inline(always)]
    pub const fn insert(&self, dword: u32, value: u32) -> u32 {
        assert!(self.width <= 32, "the field is wider than a dword");
        assert!(value as u64 >> self.width == 0, "the value is wider than the field");
        let mut bytes = dword.to_be_bytes();
        crate::rt::set32(&mut bytes, self.bit_offset() % 32, self.width, value);
        u32::from_be_bytes(bytes)
    }

    /// The field's value in the bytes of its layout; for an array, that of its first element.
    ///
    /// `None` if the bytes end before the field does, or it is wider than 64 bits.
    pub fn read(&self, layout: &[u8]) -> Option<u64> {
        let (range, shift) = self.window()?;
        Some((load(layout.get(range)?) >> shift) as u64 & self.mask())
    }

    /// Sets the field in the bytes of its layout.
    ///
    /// `None`, with nothing changed, where [`read`](Self::read) gives that or `value` does not fit.
    #[must_use]
    pub fn write(&self, layout: &mut [u8], value: u64) -> Option<()> {
        let (range, shift) = self.window().filter(|_| value <= self.mask())?;
        let bytes = layout.get_mut(range)?;
        let word = load(bytes) & !(u128::from(self.mask()) << shift) | u128::from(value) << shift;
        bytes.copy_from_slice(&word.to_be_bytes()[size_of::<u128>() - bytes.len()..]);
        Some(())
    }

    /// The bytes that hold a number, and how many bits follow it in the last of them.
    fn window(&self) -> Option<(core::ops::Range<usize>, usize)> {
        let end = self.bit_offset() + self.bit_width();
        (1..=64)
            .contains(&self.width)
            .then(|| (self.byte_offset()..end.div_ceil(8), end.next_multiple_of(8) - end))
    }

    fn mask(&self) -> u64 {
        u64::MAX >> (64 - self.width)
    }
}

fn load(bytes: &[u8]) -> u128 {
    bytes.iter().fold(0, |word, &byte| word << 8 | u128::from(byte))
}
