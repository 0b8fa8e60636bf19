//! What generated code calls. Not for any other use, and not stable.
//!
//! Offsets and widths are in bits. The generator has checked them and passes constants, so every
//! bounds check here folds away, as do the byte swaps between two writes to one word.

use core::fmt;
use core::marker::PhantomData;

#[cfg(feature = "arbitrary")]
pub use arbitrary;

use zerocopy::{FromBytes, Immutable, IntoBytes, Unaligned};

use crate::reflect::{CommandInfo, EnumInfo, Kind, LayoutInfo, Variant};
use crate::set::fmt_members;
use crate::{BitSet, CommandOpcode, Enum, Field, Layout, Multiple, Pow2, Quantity};

#[inline(always)]
pub const fn bytes<const N: usize>(layout: &[u8], offset: usize) -> &[u8; N] {
    layout.split_at(offset / 8).1.first_chunk().unwrap()
}

#[inline(always)]
pub const fn bytes_mut<const N: usize>(layout: &mut [u8], offset: usize) -> &mut [u8; N] {
    layout.split_at_mut(offset / 8).1.first_chunk_mut().unwrap()
}

macro_rules! word_access {
    ($get:ident, $set:ident, $word:ty) => {
        #[inline(always)]
        pub const fn $get(layout: &[u8], offset: usize, width: u32) -> $word {
            let word = <$word>::from_be_bytes(*bytes(layout, offset / 32 * 32));
            word << (offset % 32) >> (<$word>::BITS - width)
        }

        #[inline(always)]
        pub const fn $set(layout: &mut [u8], offset: usize, width: u32, value: $word) {
            let word = bytes_mut(layout, offset / 32 * 32);
            let shift = <$word>::BITS - width - (offset % 32) as u32;
            let mask = <$word>::MAX >> (<$word>::BITS - width) << shift;
            *word = (<$word>::from_be_bytes(*word) & !mask | value << shift).to_be_bytes();
        }
    };
}
word_access!(get8, set8, u8);
word_access!(get16, set16, u16);
word_access!(get32, set32, u32);
word_access!(get64, set64, u64);

#[inline(always)]
#[track_caller]
pub const fn element(offset: usize, width: usize, count: usize, index: usize) -> usize {
    assert!(index < count, "the index is past the end of the array");
    offset + index * width
}

#[inline(always)]
pub fn nested<T: Layout>(layout: &[u8], offset: usize) -> &T {
    match T::ref_from_prefix(&layout[offset / 8..]) {
        Ok((inner, _)) => inner,
        Err(_) => unreachable!("a nested layout lies inside its parent"),
    }
}

#[inline(always)]
pub fn nested_mut<T: Layout>(layout: &mut [u8], offset: usize) -> &mut T {
    match T::mut_from_prefix(&mut layout[offset / 8..]) {
        Ok((inner, _)) => inner,
        Err(_) => unreachable!("a nested layout lies inside its parent"),
    }
}

/// Of the exponents that differ from `bits + bias` by a multiple of `2^width`, one is in range.
#[inline(always)]
pub const fn pow2<Q, const MIN: u32, const MAX: u32>(
    bits: u32,
    width: u32,
    bias: u32,
) -> Pow2<Q, MIN, MAX> {
    let exponent = bits + bias;
    Pow2(if exponent > MAX { exponent - (1 << width) } else { exponent }, PhantomData)
}

#[inline(always)]
pub const fn pow2_bits<Q: Quantity, const MIN: u32, const MAX: u32>(
    value: Pow2<Q, MIN, MAX>,
    width: u32,
    bias: u32,
) -> u32 {
    value.0.wrapping_sub(bias) % (1 << width)
}

#[inline(always)]
pub const fn multiple<Q, const STEP: u64, const BITS: u32>(steps: u64) -> Multiple<Q, STEP, BITS> {
    Multiple(steps, PhantomData)
}

/// Adds the members from `first` up. They lie in one word of the set.
#[inline(always)]
pub const fn add_members<E, const BITS: u32>(
    mut set: BitSet<E, BITS>,
    first: usize,
    bits: u64,
) -> BitSet<E, BITS> {
    set.0[first / 64] |= bits << (first % 64);
    set
}

#[inline(always)]
pub const fn members<E, const BITS: u32>(set: &BitSet<E, BITS>, first: usize, width: u32) -> u64 {
    set.0[first / 64] >> (first % 64) & u64::MAX >> (64 - width)
}

#[inline]
pub fn tail<T: FromBytes + Immutable + Unaligned>(rest: &[u8]) -> &[T] {
    <[T]>::ref_from_prefix(rest).map_or(&[], |(elements, _)| elements)
}

#[inline]
pub fn tail_mut<T: FromBytes + IntoBytes + Unaligned>(rest: &mut [u8]) -> &mut [T] {
    <[T]>::mut_from_prefix(rest).map_or(&mut [], |(elements, _)| elements)
}

#[inline]
pub fn first<T>(elements: &[T], count: u64) -> Option<&[T]> {
    elements.get(..count.try_into().ok()?)
}

#[inline]
pub fn first_mut<T>(elements: &mut [T], count: u64) -> Option<&mut [T]> {
    elements.get_mut(..count.try_into().ok()?)
}

/// The number of elements, if `width` bits can hold it.
#[inline]
pub fn count<T>(elements: &[T], width: u32) -> Option<u64> {
    Some(elements.len() as u64).filter(|count| count.unbounded_shr(width) == 0)
}

pub const fn field(
    name: &'static str,
    offset: u32,
    width: u32,
    count: u32,
    kind: Kind,
    is_alias: bool,
) -> Field {
    Field { name, offset, width, count, kind, is_alias }
}

pub const fn layout_info(name: &'static str, bits: usize, fields: &'static [Field]) -> LayoutInfo {
    LayoutInfo { name, bits, fields }
}

pub const fn enum_info(name: &'static str, width: usize, variants: &'static [Variant]) -> EnumInfo {
    EnumInfo { name, width, variants }
}

pub const fn variant(name: &'static str, doc: &'static str, value: u64) -> Variant {
    Variant { name, doc, value }
}

pub const fn command_info(
    opcode: u16,
    input: &'static LayoutInfo,
    output: &'static LayoutInfo,
) -> CommandInfo {
    CommandInfo { opcode: CommandOpcode::from_raw(opcode), input, output }
}

pub fn fmt_enum<T: Enum>(value: T, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    T::INFO.fmt(value.to_u64(), f)
}

/// Shows the fields that are not zero, and enums whose zero has a name: most layouts are mostly empty.
pub fn fmt_layout(info: &LayoutInfo, layout: &[u8], f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let mut out = f.debug_struct(info.name);
    for field in info.fields.iter().filter(|field| !field.is_alias) {
        let elements = (0..field.count).map(|index| {
            Element(Field { offset: field.offset + index * field.width, ..*field }, layout)
        });
        if elements.clone().all(|element| element.is_blank()) {
            continue;
        }
        match (field.kind, field.count) {
            (Kind::Set(info), _) => {
                let members = elements.zip(0..).flat_map(|(element, index)| {
                    let (bits, width) =
                        (element.0.read(layout).unwrap_or(0), u64::from(field.width));
                    (0..width)
                        .filter(move |bit| bits >> bit & 1 != 0)
                        .map(move |bit| index * width + bit)
                });
                out.field(field.name, &fmt::from_fn(|f| fmt_members(info, members.clone(), f)))
            }
            (_, 1) => out.field(field.name, &Element(*field, layout)),
            _ => out.field(
                field.name,
                &fmt::from_fn(|f| f.debug_list().entries(elements.clone()).finish()),
            ),
        };
    }
    out.finish_non_exhaustive()
}

/// One element of a field, and the bytes of the layout that holds it.
struct Element<'a>(Field, &'a [u8]);

impl Element<'_> {
    fn bytes(&self) -> &[u8] {
        &self.1[self.0.byte_offset()..][..self.0.bit_width() / 8]
    }

    fn is_blank(&self) -> bool {
        match (self.0.kind, self.0.read(self.1)) {
            (Kind::Enum(info), Some(0)) => info.variant(0).is_none(),
            (_, Some(value)) => value == 0,
            (_, None) => self.bytes().iter().all(|&byte| byte == 0),
        }
    }
}

impl fmt::Debug for Element<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.0.kind, self.0.read(self.1)) {
            (Kind::Layout(info), _) => fmt_layout(info, self.bytes(), f),
            (Kind::Enum(info), Some(value)) => info.fmt(value, f),
            (Kind::Uint, Some(value @ 10..)) => write!(f, "{value:#x}"),
            (Kind::Int, Some(value)) => {
                let spare = u64::BITS - self.0.width;
                write!(f, "{}", (value << spare).cast_signed() >> spare)
            }
            (_, Some(value)) => write!(f, "{value}"),
            (_, None) => self.bytes().iter().try_for_each(|byte| write!(f, "{byte:02x}")),
        }
    }
}

/// Implements `Arbitrary` for a generated type if this crate has the feature.
#[cfg(feature = "arbitrary")]
#[doc(hidden)]
#[macro_export]
macro_rules! __arbitrary {
    ($name:ident) => {
        impl<'a> $crate::rt::arbitrary::Arbitrary<'a> for $name {
            fn arbitrary(
                input: &mut $crate::rt::arbitrary::Unstructured<'a>,
            ) -> $crate::rt::arbitrary::Result<Self> {
                input.arbitrary().map(Self)
            }
        }
    };
}

/// Implements `Arbitrary` for a generated type if this crate has the feature.
#[cfg(not(feature = "arbitrary"))]
#[doc(hidden)]
#[macro_export]
macro_rules! __arbitrary {
    ($name:ident) => {};
}
