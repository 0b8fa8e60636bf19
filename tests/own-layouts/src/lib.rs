//! Compiles layouts of its own, as a user's crate does.

include!(concat!(env!("OUT_DIR"), "/layouts.rs"));

#[cfg(test)]
mod shapes;
