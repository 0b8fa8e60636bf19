//! The C interface of libibverbs and librdmacm, on the `mlx5` driver.
//!
//! `mlx5 run` loads this library into a program that was written for rdma-core. It has no Rust API.

#![allow(unsafe_code, reason = "the whole crate is a foreign interface")]

// From the bottom: each module imports only from those before it.
mod host;

mod abi;

mod boundary;

mod bell;

mod registry;

mod context;

mod memory;

mod address;

mod queue;

mod exports;

mod cm;

mod preload;

#[cfg(test)]
mod declared;
#[cfg(test)]
mod tests;
