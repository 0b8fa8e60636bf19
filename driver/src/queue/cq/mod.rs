//! Completion queues.

mod arm;
mod builder;
mod claim;
mod poll;
mod resize;
mod timing;

use std::sync::Arc;

use mlx5_prm::{CqStatus, QueryCqIn};

pub use arm::Wake;
pub use builder::{CqBuilder, EntrySize};
pub(crate) use claim::Claim;
pub use poll::Poll;

use self::arm::Alarm;
use crate::device::{Dependency, Device, DmaBuffer, Exchangeable, FirmwareObject, Holding, Record};
use crate::ring::{CqMemory, CqRing};
use crate::tracking::{Poller, Roster};
use crate::values::{Error, Result};

/// A completion queue, which any number of queues may share.
///
/// By default it cannot overrun: each queue reserves an entry for every request that it can have
/// outstanding, and is refused at creation if there are not enough. The one exception is a flood of
/// empty messages for a [message-based](crate::Topology::MessageBased) inbox, as those take no buffer.
/// To make room for more queues, [resize](Cq::resize) it, or [overcommit](CqBuilder::overcommit) it.
///
/// ```
/// use mlx5::{Cq, Device};
///
/// let mut cq = Cq::new(&Device::open("sim")?, 256)?;
/// for completion in cq.poll().take(16) {
///     println!("request {} is done", completion?.cookie());
/// }
/// # Ok::<(), mlx5::Error>(())
/// ```
#[derive(Debug)]
#[repr(C)]
pub struct Cq {
    poller: Poller,
    handle: CqHandle,
    alarm: Option<Alarm>,
}

impl Cq {
    /// A queue with room for at least `capacity` completions. [`CqBuilder`] has more options.
    ///
    /// # Errors
    ///
    /// As for [`CqBuilder::create`].
    pub fn new(device: &Device, capacity: u32) -> Result<Self> {
        CqBuilder::new(device, capacity).create()
    }

    /// Takes the completions that are ready, oldest first. It never waits, and issues no command.
    ///
    /// A queue's completions still come out after the queue has been dropped.
    #[inline(always)]
    pub fn poll(&mut self) -> Poll<'_> {
        Poll::new(self)
    }

    /// A handle with which to create queues while another thread polls.
    pub fn handle(&self) -> CqHandle {
        self.handle.clone()
    }

    /// How many completions it holds; at least what was asked for.
    pub fn capacity(&self) -> u32 {
        self.memory().entries - CqRing::SPARE
    }

    /// The device's number for it.
    pub fn number(&self) -> u32 {
        self.handle.0.number
    }

    /// Asks the device whether it still works. A poll cannot tell that from an empty queue.
    ///
    /// # Errors
    ///
    /// [`Error::CqOverrun`] or [`Error::CqFatal`] if it has stopped, or the device's own failure.
    /// What it had completed before can still be polled.
    pub fn health(&self) -> Result<()> {
        let answer = self.handle.object().query(&QueryCqIn::new().with_cqn(self.handle.id()))?;
        match answer.cq_context().status() {
            CqStatus::OK => Ok(()),
            CqStatus::OVERFLOW => Err(Error::CqOverrun { cq: self.number() }),
            _ => Err(Error::CqFatal { cq: self.number() }),
        }
    }

    /// Whether there is something to poll.
    pub(crate) fn has_entry(&self) -> bool {
        self.poller.ring.has_entry()
    }

    /// For [`raw`](crate::raw), whose caller polls it in place of the poller.
    #[inline(always)]
    pub(crate) fn ring_for_raw(&mut self) -> &mut CqRing {
        &mut self.poller.ring
    }

    /// Where it is; see [`raw`](crate::raw).
    pub fn memory(&self) -> CqMemory {
        self.poller.ring.memory()
    }
}

/// Stands for a [`Cq`] when a queue is created. It keeps the CQ alive, but cannot poll it.
#[derive(Debug, Clone)]
pub struct CqHandle(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    object: FirmwareObject,
    number: u32,
    entry_size: EntrySize,
    padded: bool,
    compressed: bool,
    /// The rate of its timestamps, if they were asked for.
    clock_khz: Option<u32>,
    roster: Arc<Roster>,
    /// Shared with `object`, which keeps every ring that the device may have.
    ring: Exchangeable<DmaBuffer>,
    record: Record,
}

impl CqHandle {
    pub(crate) fn device(&self) -> &Device {
        self.0.object.device()
    }

    pub(crate) fn object(&self) -> &FirmwareObject {
        &self.0.object
    }

    pub(crate) fn id(&self) -> mlx5_prm::u24 {
        mlx5_prm::u24::new(self.0.number)
    }

    pub(crate) fn entry_size(&self) -> EntrySize {
        self.0.entry_size
    }

    pub(crate) fn is_compressed(&self) -> bool {
        self.0.compressed
    }

    pub(crate) fn has_timestamps(&self) -> bool {
        self.0.clock_khz.is_some()
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Refuses a CQ of another device.
    pub(crate) fn check_on(&self, device: &Device) -> Result<()> {
        if self.device() != device {
            return Err(Error::invalid("the CQ and the PD belong to different devices"));
        }
        Ok(())
    }
}

impl Dependency for CqHandle {
    type Name = mlx5_prm::u24;

    fn name(&self, _: &Holding) -> mlx5_prm::u24 {
        self.id()
    }
}

impl AsRef<CqHandle> for Cq {
    fn as_ref(&self) -> &CqHandle {
        &self.handle
    }
}

impl AsRef<Self> for CqHandle {
    fn as_ref(&self) -> &Self {
        self
    }
}
