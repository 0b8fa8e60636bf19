//! A DSL for ConnectX hardware layouts that compiles to typed Rust accessors.
