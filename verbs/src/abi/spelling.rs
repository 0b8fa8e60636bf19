//! How C spells our types, so that gcc can compare them with the headers'.

use std::ffi::c_void;
use std::marker::PhantomData;

/// A structure or union as we declare it.
pub(crate) struct Structure {
    pub(crate) name: fn() -> String,
    pub(crate) size: usize,
    pub(crate) is_prefix: bool,
    pub(crate) fields: &'static [Field],
}

pub(crate) struct Field {
    pub(crate) name: &'static str,
    pub(crate) offset: usize,
    pub(crate) size: usize,
    /// The type of the function that it points to, if it does.
    pub(crate) function: fn() -> Option<String>,
}

pub(crate) trait Spelled {
    fn in_c() -> String;
}

macro_rules! spelled {
    ($([$($t:ident)?] $ty:ty => $c:expr,)*) => {$(
        impl<$($t: Spelled)?> Spelled for $ty {
            fn in_c() -> String {
                $c.into()
            }
        }
    )*};
}

spelled! {
    [] () => "void",
    [] c_void => "void",
    [] bool => "_Bool",
    // No declaration has a signed byte, so this is `c_char`.
    [] i8 => "char",
    [] u8 => "uint8_t",
    [] u16 => "uint16_t",
    [] u32 => "uint32_t",
    [] u64 => "uint64_t",
    [] i32 => "int",
    [] i64 => "int64_t",
    [] usize => "size_t",
    [] isize => "ssize_t",
    [T] *mut T => format!("{} *", T::in_c()),
    [T] *const T => format!("{} const *", T::in_c()),
    [T] Option<&mut T> => <*mut T>::in_c(),
    [T] Option<&T> => <*const T>::in_c(),
}

/// A pointer to a function, which C spells as the function's type.
pub(crate) trait Function {
    fn in_c() -> String;
}

macro_rules! functions {
    ($(($($argument:ident),*))*) => {$(
        impl<R: Spelled, $($argument: Spelled),*> Function for unsafe extern "C" fn($($argument),*) -> R {
            fn in_c() -> String {
                let arguments: &[String] = &[$($argument::in_c()),*];
                let arguments = if arguments.is_empty() { "void".into() } else { arguments.join(", ") };
                format!("{} ({arguments})", R::in_c())
            }
        }

        impl<R: Spelled, $($argument: Spelled),*> Function for unsafe extern "C-unwind" fn($($argument),*) -> R {
            fn in_c() -> String {
                <unsafe extern "C" fn($($argument),*) -> R as Function>::in_c()
            }
        }
    )*};
}

functions!(()(A)(A, B)(A, B, C)(A, B, C, D)(A, B, C, D, E)(A, B, C, D, E, F));

/// Tells a field that points to a function from any other: an inherent item goes before a trait's.
pub(crate) struct Probe<T>(PhantomData<T>);

impl<F: Function> Probe<Option<F>> {
    pub(crate) fn function() -> Option<String> {
        Some(F::in_c())
    }
}

pub(crate) trait NoFunction {
    fn function() -> Option<String> {
        None
    }
}

impl<T> NoFunction for Probe<T> {}
