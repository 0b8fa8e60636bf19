//! A safe userspace driver for NVIDIA ConnectX RDMA cards.

#![allow(dead_code, unused_imports)]

mod backend;
mod device;
mod dma;
mod error;
mod pool;

pub use device::{
    Capabilities, CapabilitySet, Device, DeviceInfo, Event, Events, Gid, GidEntry, GidType,
    LinkLayer, Mtu, OpenOptions, Port, PortState,
};
pub use error::{Error, Fault, Result};
pub use mlx5_prm as prm;
#[cfg(feature = "sim")]
pub use mlx5_sim as sim;
