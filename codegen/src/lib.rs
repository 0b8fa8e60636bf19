//! A DSL for ConnectX hardware layouts that compiles to typed Rust accessors.
//!
//! [`Build`] compiles `.prm` files from a build script. [`Schema`] is the checked form of such
//! files, for tools that read layouts at run time. With the feature `headers`, `Header` reads,
//! lints and imports the layouts of a C header, and `Schema::diff` compares two sets.
//!
//! ```
//! use mlx5_codegen::{Schema, Source};
//!
//! let text = "layout doorbell: 0x20 { 0x00 _: u16; 0x10 counter: u15; }";
//! let error = Schema::parse(&[Source::new("doorbell.prm", text)]).unwrap_err();
//! assert!(error.to_string().contains("`doorbell.counter`"));
//! ```

#![forbid(unsafe_code)]

mod build;
mod check;
mod emit;
mod error;
#[cfg(feature = "headers")]
mod header;
mod inherit;
mod kind;
pub mod limits;
mod schema;
mod source;
mod syntax;
#[cfg(feature = "headers")]
mod tools;
mod values;

pub use build::Build;
pub use error::{Diagnostic, Error};
pub use kind::{Kind, Pow2, Unit};
pub use schema::{Command, Count, Enum, Field, Layout, Role, Schema, Split, TailCount, Variant};
pub use source::{Location, Source};
pub use values::Value;
#[cfg(feature = "headers")]
pub use {
    header::Header,
    tools::{Change, ChangeKind, Finding, Import},
};
