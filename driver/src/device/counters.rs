//! Counters and the clock.

use std::sync::Arc;

use mlx5_prm::{AllocQCounterIn, QueryQCounterIn, QueryVportCounterIn};

use super::{Dependency, Device, FirmwareObject, Holding, Uses};
use crate::values::{Counters, Feature, PortCounters, Result, Timestamp};

/// Counters of their own for the queues that are [given them](crate::QpBuilder::counters).
///
/// A card has few sets, at most 255, so many queues may share one. Clones are handles to the same
/// set, which lives as long as any of its queues.
///
/// ```
/// use mlx5::{CounterSet, Cq, Device, Pd, QpBuilder};
///
/// let device = Device::open("sim")?;
/// let (pd, cq, set) = (Pd::new(&device)?, Cq::new(&device, 256)?, CounterSet::new(&device)?);
/// let _qp = QpBuilder::rc(&pd, &cq).counters(&set).create_send_only()?;
/// assert_eq!(set.read()?.retries(), 0);
/// # Ok::<(), mlx5::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct CounterSet {
    number: u8,
    object: Arc<FirmwareObject>,
}

impl CounterSet {
    /// Allocates a set, with every counter at zero.
    ///
    /// # Errors
    ///
    /// If the device lacks [`Feature::Counters`], or has no set left.
    pub fn new(device: &Device) -> Result<Self> {
        device.caps().require(Feature::Counters)?;
        let (object, output) = Uses::new(device).create(&AllocQCounterIn::new(), &[])?;
        Ok(Self { number: output.counter_set_id(), object: object.into() })
    }

    /// What its queues have counted so far, including those that have been dropped.
    ///
    /// # Errors
    ///
    /// If the device has failed, or refuses the command.
    pub fn read(&self) -> Result<Counters> {
        let query = QueryQCounterIn::new().with_counter_set_id(self.number);
        Ok(Counters::of(&self.object.query(&query)?))
    }

    pub(crate) fn device(&self) -> &Device {
        self.object.device()
    }
}

impl Dependency for CounterSet {
    type Name = u8;

    fn name(&self, _: &Holding) -> u8 {
        self.number
    }
}

impl Device {
    /// What its port has counted, for all programs that use it.
    ///
    /// Through the kernel, [`PortCounters::queues`] comes from sysfs, and may be some 10 ms old.
    ///
    /// # Errors
    ///
    /// If it lacks [`Feature::Counters`], has failed, or refuses a command.
    pub fn counters(&self) -> Result<PortCounters> {
        self.caps().require(Feature::Counters)?;
        let port = self.general(&QueryVportCounterIn::new())?;
        Ok(PortCounters::new(&port, self.backend()?.counters()?))
    }

    /// Reads the clock that [completions](crate::Cq::poll_timed) are stamped with. That takes three
    /// reads across the PCI bus, and no command.
    ///
    /// # Errors
    ///
    /// If it lacks [`Feature::Timestamps`] or has failed, or if the kernel does not let programs
    /// map the clock, as on hosts whose pages are larger than 4 KiB.
    pub fn clock(&self) -> Result<Timestamp> {
        self.caps().require(Feature::Timestamps)?;
        Ok(Timestamp::new(self.backend()?.clock()?, self.caps().general().device_frequency_khz()))
    }
}
