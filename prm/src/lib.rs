//! Typed ConnectX hardware layouts, and parsers for WQEs and CQEs.
//!
//! Each layout in `layouts/*.prm` is a byte array in the device's order, with accessors whose types
//! admit only what fits the field:
//!
//! ```
//! use mlx5_prm::{Log2, Mtu, Qpc, u4, u24};
//!
//! let qpc = Qpc::new()
//!     .with_mtu(Mtu::BYTES_4096)
//!     .with_log_sq_size(Log2::from_count(256).unwrap())
//!     .with_remote_qpn(u24::new(0x1234));
//! assert_eq!(qpc.log_sq_size().exponent(), u4::new(8));
//! assert_eq!(qpc.to_array()[20..24], [0, 0, 0x12, 0x34]);
//! ```
//!
//! Layouts and fields keep the names they have in Linux's `mlx5_ifc.h`. Offsets are in bits, most
//! significant first.
//!
//! | For | See |
//! |---|---|
//! | Reading a WQE, or walking a send ring | [`wqe`] |
//! | Reading a CQE, compressed or not | [`cqe`] |
//! | What a syndrome or status means | [`explain`] |
//! | Layouts, enums and commands as data | [`reflect`], [`Field`] |
//! | What a coded field means | [`Pow2`], [`Multiple`], [`BitSet`] |
//! | Code that is generic over them | [`Layout`], [`Enum`], [`Command`] |
//! | Layouts of your own | the crate `mlx5-codegen` |
//!
//! The feature `arbitrary` implements `Arbitrary` for every layout, enum and unit. The feature
//! `stock` adds the layouts that only Linux's own drivers need: Ethernet, flow steering and
//! management.

#![no_std]
#![forbid(unsafe_code)]

// Generated code names this crate the same way here as in a user's crate.
extern crate self as mlx5_prm;
// The `Arbitrary` derive names `std`.
#[cfg(feature = "arbitrary")]
extern crate std;

mod coded;
pub mod cqe;
pub mod explain;
mod field;
pub mod reflect;
#[doc(hidden)]
pub mod rt;
mod set;
mod traits;
mod units;
pub mod wqe;

mod generated {
    include!(concat!(env!("OUT_DIR"), "/layouts.rs"));
}

#[doc(no_inline)]
pub use arbitrary_int::{
    u1, u2, u3, u4, u5, u6, u7, u9, u10, u11, u12, u13, u14, u15, u17, u18, u19, u20, u21, u22,
    u23, u24, u25, u26, u27, u28, u29, u30, u31, u33, u34, u35, u36, u37, u38, u39, u40, u41, u42,
    u43, u44, u45, u46, u47, u48, u49, u50, u51, u52, u53, u54, u55, u56, u57, u58, u59, u60, u61,
    u62, u63,
};
pub use coded::{Multiple, Pow2, Quantity};
pub use field::Field;
pub use generated::*;
pub use set::BitSet;
pub use traits::{Command, Enum, Layout};
pub use units::{Bytes, Log2, Strides};
pub use {arbitrary_int, zerocopy};

/// The name and text of every built-in `.prm` file, for `mlx5-codegen`.
pub const SOURCES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/sources.rs"));
