//! Opening a device by name.

use std::net::IpAddr;
use std::time::Duration;

use super::Device;
use crate::{Error, Result};

/// How to open a device, where [`Device::open`] does not do.
///
/// The options concern devices that no kernel driver runs: those on VFIO, and the model.
///
/// ```
/// use std::time::Duration;
///
/// let device = mlx5::OpenOptions::new().command_timeout(Duration::from_secs(5)).open("sim")?;
/// # Ok::<(), mlx5::Error>(())
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct OpenOptions {
    pub(crate) command_timeout: Duration,
    pub(crate) ip_address: Option<IpAddr>,
}

impl Default for OpenOptions {
    fn default() -> Self {
        Self { command_timeout: Duration::from_secs(60), ip_address: None }
    }
}

impl OpenOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long firmware may take over a command before the device is given up as failed. The
    /// default is Linux's, 60 seconds.
    pub fn command_timeout(self, command_timeout: Duration) -> Self {
        Self { command_timeout, ..self }
    }

    /// The port's address on RoCE. The default is the link-local IPv6 address of its MAC.
    pub fn ip_address(self, address: IpAddr) -> Self {
        Self { ip_address: Some(address), ..self }
    }

    /// As [`Device::open`].
    pub fn open(&self, name: &str) -> Result<Device> {
        Err(Error::NoDevice { name: name.into(), advice: "no back end knows it".into() })
    }
}

impl Device {
    /// Opens the device of this name. It never falls back to another.
    pub fn open(name: &str) -> Result<Self> {
        OpenOptions::new().open(name)
    }
}
