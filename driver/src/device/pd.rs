//! Protection domains.

use std::sync::Arc;

use mlx5_prm::{Mkc, u24};

use super::object::{Held, Kept};
use super::{Dependency, Device, DeviceMemory, Holding};
use crate::backend::{Domain, Memory};
use crate::values::{Error, Result};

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
pub struct Pd(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    number: u32,
    domain: Held<dyn Domain>,
}

/// The keys of a region, which keep its domain and its memory until they are destroyed.
#[derive(Debug)]
pub(crate) struct RegionKeys {
    _held: Held,
}

impl Pd {
    /// Allocates a domain. A device that adopted a verbs domain gives that one every time.
    ///
    /// # Errors
    ///
    /// Only a [device error](crate::Error#device-errors).
    pub fn new(device: &Device) -> Result<Self> {
        let (number, domain) = device.backend()?.alloc_pd()?;
        Ok(Self(Arc::new(Shared { number, domain: Held::new(device, domain, Kept::new()) })))
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        self.0.domain.device()
    }

    /// The device's number for it, as raw commands need it.
    pub fn number(&self) -> u32 {
        self.0.number
    }

    /// See [`Domain::register`].
    pub(crate) fn register(
        &self,
        memory: Memory<'_>,
        contexts: &[Mkc],
    ) -> Result<(Vec<u32>, RegionKeys)> {
        let (values, keys) = self.0.domain.resource()?.register(memory, contexts)?;
        Ok((
            values,
            RegionKeys { _held: Held::new(self.device(), keys, vec![Box::new(self.clone())]) },
        ))
    }

    /// See [`Domain::register_on_card`].
    pub(crate) fn register_on_card(
        &self,
        memory: &DeviceMemory,
        offset: u64,
        context: &Mkc,
    ) -> Result<(u32, RegionKeys)> {
        if memory.device() != self.device() {
            return Err(Error::invalid("the memory and the PD belong to different devices"));
        }
        let domain = self.0.domain.resource()?;
        let (values, key) = domain.register_on_card(memory.card()?, offset, context)?;
        let kept: Kept = vec![Box::new(self.clone()), Box::new(memory.clone())];
        Ok((values[0], RegionKeys { _held: Held::new(self.device(), key, kept) }))
    }
}

impl Dependency for Pd {
    type Name = u24;

    fn name(&self, _: &Holding) -> u24 {
        u24::new(self.number())
    }
}
