//! The structures and constants of `verbs.h` and `mlx5dv.h`, under their C names.
//!
//! They are those of rdma-core 44, and `tests/rdma-core/run` has gcc hold each against the headers.
//! An enum is a `u32` with constants, as a program may pass any value.

#![allow(non_camel_case_types, dead_code, reason = "the declarations follow C's")]

pub(crate) mod constants;
pub(crate) mod device;
pub(crate) mod memory;
pub(crate) mod queues;
#[cfg(test)]
pub(crate) mod spelling;
pub(crate) mod tables;
pub(crate) mod vendor;

pub(crate) use self::constants::*;
pub(crate) use self::device::*;
pub(crate) use self::memory::*;
pub(crate) use self::queues::*;
pub(crate) use self::tables::*;
pub(crate) use self::vendor::*;

/// Declares a file's structures and unions. Zeros must be a value of every field.
///
/// `as "name"` gives the C for a type or field that is called otherwise there. A structure marked
/// `prefix` goes on, in C or in later releases, past the fields that are declared.
macro_rules! structures {
    ($($(#[$doc:meta])* $kind:ident $name:ident $(as $c:literal)? $(: $prefix:ident)? {
        $($(#[$field_doc:meta])* $field:ident $(as $c_field:literal)?: $ty:ty,)*
    })*) => {
        $(
            $(#[$doc])*
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub(crate) $kind $name { $($(#[$field_doc])* pub(crate) $field: $ty,)* }

            impl Default for $name {
                #[inline(always)]
                fn default() -> Self {
                    // SAFETY: every field is a number, a pointer, or made of such.
                    unsafe { std::mem::zeroed() }
                }
            }

            #[cfg(test)]
            impl $crate::abi::spelling::Spelled for $name {
                fn in_c() -> String {
                    [$($c,)? concat!(stringify!($kind), " ", stringify!($name))][0].into()
                }
            }
        )*

        #[cfg(test)]
        pub(crate) const STRUCTURES: &[$crate::abi::spelling::Structure] = &[$(
            $crate::abi::spelling::Structure {
                name: <$name as $crate::abi::spelling::Spelled>::in_c,
                size: size_of::<$name>(),
                is_prefix: !stringify!($($prefix)?).is_empty(),
                fields: &[$($crate::abi::spelling::Field {
                    name: [$($c_field,)? stringify!($field)][0],
                    offset: std::mem::offset_of!($name, $field),
                    size: size_of::<$ty>(),
                    function: || {
                        #[allow(unused_imports, reason = "only other types than functions need it")]
                        use $crate::abi::spelling::NoFunction;
                        $crate::abi::spelling::Probe::<$ty>::function()
                    },
                },)*],
            },
        )*];
    };
}

/// Declares a file's constants, in groups of one type.
macro_rules! c_constants {
    ($($ty:ty { $($name:ident = $value:expr),* $(,)? })*) => {
        $($(pub(crate) const $name: $ty = $value;)*)*

        #[cfg(test)]
        pub(crate) const CONSTANTS: &[(&str, i128)] = &[$($((stringify!($name), $name as i128),)*)*];
    };
}

pub(crate) use {c_constants as constants, structures};
