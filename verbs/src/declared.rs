//! Our declarations, written out as assertions that `tests/rdma-core/run` has gcc compile.

use std::fmt::{self, Write};

use crate::abi;
use crate::abi::spelling::{Field, Function, Structure};

const HEADERS: &[&str] = &["infiniband/mlx5dv.h", "rdma/rdma_verbs.h"];

const STRUCTURES: &[&[Structure]] = &[
    abi::device::STRUCTURES,
    abi::memory::STRUCTURES,
    abi::queues::STRUCTURES,
    abi::tables::STRUCTURES,
    abi::vendor::STRUCTURES,
    crate::cm::abi::STRUCTURES,
];

const CONSTANTS: &[&[(&str, i128)]] =
    &[abi::constants::CONSTANTS, abi::vendor::CONSTANTS, crate::cm::abi::CONSTANTS];

/// The names and types of functions in a module, each with a `_` for each argument.
#[allow(unused_macros)]
macro_rules! functions {
    ($abi:literal in $module:ident: $($name:ident($($argument:tt),*))*) => {
        vec![$((stringify!($name), type_of(crate::$module::$name as unsafe extern $abi fn($($argument),*) -> _)),)*]
    };
}

fn type_of<F: Function>(_: F) -> String {
    F::in_c()
}

fn functions() -> Vec<(&'static str, String)> {
    Vec::new()
}

fn assertions() -> Result<String, fmt::Error> {
    let mut c = String::from_iter(HEADERS.iter().map(|header| format!("#include <{header}>\n")));
    c += "#define HOLDS(...) _Static_assert(__VA_ARGS__, #__VA_ARGS__)\n";
    c += "#define IS(value, ...) __builtin_types_compatible_p(__typeof__(value), __VA_ARGS__)\n";
    for Structure { name, size, is_prefix, fields } in STRUCTURES.iter().copied().flatten() {
        let (of, relation) = (name(), if *is_prefix { ">=" } else { "==" });
        writeln!(c, "HOLDS(sizeof({of}) {relation} {size});")?;
        for Field { name, offset, size, function } in fields.iter().filter(|it| !it.name.is_empty())
        {
            writeln!(c, "HOLDS(offsetof({of}, {name}) == {offset});")?;
            writeln!(c, "HOLDS(sizeof((({of} *)0)->{name}) == {size});")?;
            if let Some(function) = function() {
                writeln!(c, "HOLDS(IS(*(({of} *)0)->{name}, {function}));")?;
            }
        }
    }
    for (name, value) in CONSTANTS.iter().copied().flatten() {
        writeln!(c, "HOLDS({name} == {value});")?;
    }
    for (name, function) in functions().into_iter().chain(crate::cm::declared::functions()) {
        writeln!(c, "HOLDS(IS({name}, {function}));")?;
    }
    Ok(c)
}

#[test]
fn declarations_are_written_out_as_c() {
    let c = assertions().unwrap();
    assert!(c.contains("HOLDS(offsetof(struct ibv_wc, qp_num) == 28);"));
    assert!(c.contains("->poll_cq, int (struct ibv_cq *, int, struct ibv_wc *)));"));
    if let Some(path) = std::env::var_os("MLX5_DECLARATIONS") {
        std::fs::write(path, c).unwrap();
    }
}
