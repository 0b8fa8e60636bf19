//! The Rust type of each kind of number, and the conversions between it and a field's bits.

use super::{Emitter, PRM, narrow, uint, widen};
use crate::{Kind, Pow2, Unit};

impl Emitter<'_> {
    /// The type of a number, the conversion of `bits` to it, and that of `value` from it.
    pub(super) fn number(&self, kind: &Kind, width: u32, bits: &str) -> (String, String, String) {
        let raw = narrow(width, bits);
        match kind {
            Kind::Enum(name) => {
                let ty = self.path(name);
                let read = format!("{ty}::from_raw({raw})");
                (ty, read, widen(width, "value.raw()"))
            }
            Kind::Unit(unit) => {
                let ty = format!("{PRM}::{unit:?}");
                let inner = if *unit == Unit::Log2 { "value.exponent()" } else { "value.get()" };
                (format!("{ty}<{}>", uint(width)), format!("{ty}::new({raw})"), widen(width, inner))
            }
            Kind::Int => {
                (format!("i{width}"), format!("{bits} as i{width}"), format!("value as u{width}"))
            }
            Kind::Pow2(power) => pow2(power, width, bits),
            Kind::Multiple { unit, step } => (
                format!("{PRM}::Multiple<{}, {step}, {width}>", quantity(Some(*unit))),
                format!("{PRM}::rt::multiple({bits} as u64)"),
                "value.steps()".to_owned(),
            ),
            Kind::Set(name) => (
                self.set_type(name, width),
                format!("{PRM}::rt::add_members({PRM}::BitSet::new(), 0, {bits} as u64)"),
                format!("{PRM}::rt::members(&value, 0, {width})"),
            ),
            _ if width == 1 => ("bool".to_owned(), format!("{bits} != 0"), "value".to_owned()),
            _ => (uint(width), raw, widen(width, "value")),
        }
    }

    pub(super) fn set_type(&self, members: &str, bits: u32) -> String {
        format!("{PRM}::BitSet<{}, {bits}>", self.path(members))
    }
}

fn pow2(power: &Pow2, width: u32, bits: &str) -> (String, String, String) {
    let (least, most) = power.exponents(width);
    let ty = format!("{PRM}::Pow2<{}, {least}, {most}>", quantity(power.unit));
    let read = format!("{PRM}::rt::pow2({bits} as u32, {width}, {})", power.bias);
    let write = format!("{PRM}::rt::pow2_bits(value, {width}, {})", power.bias);
    if !power.zero_is_none {
        return (ty, read, write);
    }
    let (some, none) = ("::core::option::Option::Some", "::core::option::Option::None");
    (
        format!("::core::option::Option<{ty}>"),
        format!("if {bits} == 0 {{ {none} }} else {{ {some}({read}) }}"),
        format!("(if let {some}(value) = value {{ {write} }} else {{ 0 }})"),
    )
}

fn quantity(unit: Option<Unit>) -> String {
    match unit {
        None | Some(Unit::Log2) => "u64".to_owned(),
        Some(Unit::Nanoseconds) => "::core::time::Duration".to_owned(),
        Some(unit @ (Unit::Bytes | Unit::Strides)) => format!("{PRM}::{unit:?}<u64>"),
    }
}
