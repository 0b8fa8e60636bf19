//! Protection domains.

use std::sync::Arc;

use mlx5_prm::u24;

use super::object::PdHandle;
use super::{Dependency, Device, Holding};
use crate::values::Result;

/// A protection domain. A queue can use only the memory keys of its own.
///
/// Clones are handles to the same domain, which lives as long as anything made in it.
///
/// ```
/// let device = mlx5::Device::open("sim")?;
/// let pd = mlx5::Pd::new(&device)?;
/// assert_eq!(pd.device(), &device);
/// # Ok::<(), mlx5::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Pd(Arc<PdHandle>);

impl Pd {
    /// Allocates a domain. A device that adopted a verbs domain gives that one every time.
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self(Arc::new(device.alloc_pd()?)))
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        self.0.device()
    }

    /// The device's number for it, as raw commands need it.
    pub fn number(&self) -> u32 {
        self.0.number()
    }
}

impl Dependency for Pd {
    type Name = u24;

    fn name(&self, _: &Holding) -> u24 {
        u24::new(self.number())
    }
}
