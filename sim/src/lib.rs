//! A strict ConnectX PCI function in software.

mod engine;
mod fabric;
mod firmware;
mod function;
mod log;
mod memory;
mod profile;
#[cfg(feature = "vfio-user")]
mod serve;
mod table;
mod wire;

pub use fabric::Fabric;
pub use firmware::{CommandFault, Refusal};
pub use function::Function;
pub use log::{Record, Violation};
pub use profile::{LinkLayer, Profile, UnknownProfile};
#[cfg(feature = "vfio-user")]
pub use serve::VfioUserServer;
pub use wire::fault::{LinkFault, Traffic};
pub use wire::udp::Udp;
