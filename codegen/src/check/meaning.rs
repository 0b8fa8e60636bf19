//! Checks that a field can hold what its type says it does.

use std::collections::HashMap;

use super::bits::bits;
use crate::{Count, Enum, Field, Kind, Layout, Pow2, Role, TailCount, Variant, limits};

/// The widest exponent that the hardware has.
const EXPONENT_BITS: u32 = 16;

/// For each enum in scope, its variant of the greatest value.
pub(super) type Greatest<'a> = HashMap<&'a str, Option<&'a Variant>>;

pub(super) fn greatest(item: &Enum) -> (&str, Option<&Variant>) {
    (&item.name, item.variants.iter().max_by_key(|variant| variant.value))
}

pub(super) fn check_kind(field: &Field, enums: &Greatest<'_>) -> Result<(), String> {
    let width = field.width;
    match &field.kind {
        Kind::Int if !matches!(width, 8 | 16 | 32 | 64) => {
            Err("is signed, so it must have 8, 16, 32 or 64 bits".into())
        }
        Kind::Pow2(power) => check_power(power, width),
        Kind::Multiple { step: 0, .. } => Err("divides by 0".into()),
        Kind::Multiple { step, .. } if width <= 64 => {
            let most = (u64::MAX >> (64 - width)).checked_mul(*step);
            most.map(drop).ok_or_else(|| format!("can pass 64 bits once multiplied by {step}"))
        }
        Kind::Set(name) => {
            let last =
                enums.get(&**name).ok_or_else(|| format!("has the unknown enum `{name}`"))?;
            check_set(field, name, *last)
        }
        _ => Ok(()),
    }
}

fn check_power(power: &Pow2, width: u32) -> Result<(), String> {
    if !(1..=EXPONENT_BITS).contains(&width) {
        Err(format!("is an exponent, so it must have 1 to {EXPONENT_BITS} bits"))
    } else if power.bias >= u64::BITS {
        Err("has a bias of more than 63".into())
    } else if power.is_signed && power.zero_is_none {
        Err("is signed, so it cannot have `or none`".into())
    } else if power.is_signed && power.bias < 1 << (width - 1) {
        let least = 1_u32 << (width - 1);
        Err(format!("can be as low as -{least}, so its bias must be at least {least}"))
    } else {
        Ok(())
    }
}

fn check_set(field: &Field, name: &str, last: Option<&Variant>) -> Result<(), String> {
    let size = field.bits();
    if field.count == Count::Flexible || size > limits::SET_BITS {
        return Err(format!("is a set, so it may have at most {} bits", limits::SET_BITS));
    } else if field.count != Count::One && !field.width.is_power_of_two() {
        return Err("is a set, so the width of its elements must be a power of two".into());
    }
    match last.filter(|variant| variant.value >= size.into()) {
        Some(Variant { name: member, value, .. }) => {
            Err(format!("has {}, but `{name}.{member}` needs bit {value}", bits(size)))
        }
        None => Ok(()),
    }
}

/// `fields` are those of `layout`, by name.
pub(super) fn check_tail(
    layout: &Layout,
    fields: &HashMap<&str, &Field>,
    field: &Field,
) -> Result<(), String> {
    let Some(count) = &field.tail_count else { return Ok(()) };
    if field.count != Count::Flexible || field.role == Role::Reserved {
        return Err("has a `count`, which only a named flexible tail may have".into());
    } else if field.offset != layout.bits {
        return Err(format!("has a `count`, so it must start at the end, {:#x}", layout.bits));
    }
    let is_plain = matches!(field.kind, Kind::Uint | Kind::Layout(_));
    if !is_plain || field.width == 0 || !field.width.is_multiple_of(8) {
        return Err("has a `count`, so it must hold layouts or plain numbers of whole bytes".into());
    }
    let TailCount::Field(name) = count else { return Ok(()) };
    let counter = fields.get(&**name).ok_or_else(|| format!("has the unknown count `{name}`"))?;
    match counter.count == Count::One && counter.kind == Kind::Uint && counter.width <= 64 {
        true => Ok(()),
        false => Err(format!("has the count `{name}`, which is not a plain number")),
    }
}
