//! Puts a dependency's shared library into a program.
//!
//! Cargo builds every `crate-type` of a dependency, for the same target and with the same profile,
//! and finishes them all before it compiles a program. It puts the shared library beside the rlib,
//! under a name with a hash that it tells only the compiler. A macro runs inside the compiler, so it
//! can read that name from the command line.

use std::path::{Path, PathBuf};

use proc_macro::TokenStream;

/// Takes the name of a dependency whose `crate-type` is `["cdylib", "rlib"]`, and gives the bytes
/// of its shared library as an `Option<&'static [u8]>`.
///
/// It is `None` where there is no such file: under `cargo check`, and on a target that links
/// statically.
#[proc_macro]
pub fn shared_library(name: TokenStream) -> TokenStream {
    let expression = match find(&name.to_string()).as_deref().and_then(Path::to_str) {
        Some(path) => format!("Some(include_bytes!({path:?}) as &[u8])"),
        None => "None::<&[u8]>".into(),
    };
    expression.parse().expect("it is an expression")
}

fn find(name: &str) -> Option<PathBuf> {
    let prefix = format!("{name}=");
    let library = std::env::args_os().find_map(|argument| {
        let rlib = argument.to_str()?.strip_prefix(&prefix)?.strip_suffix(".rlib")?;
        Some(format!("{rlib}.so"))
    });
    Path::new(&library?).canonicalize().ok()
}
