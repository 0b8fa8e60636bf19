//! An open device: its capabilities, port and events, and the objects and memory that it holds.

mod caps;
mod counters;
mod dma;
mod doorbell;
mod events;
mod lease;
mod memory;
mod object;
mod open;
mod pd;
mod pool;
mod port;
mod site;
mod uses;

use std::any::Any;
use std::sync::{Arc, Mutex, Weak};
use std::{fmt, mem};

pub use counters::CounterSet;
pub(crate) use dma::DmaBuffer;
pub(crate) use doorbell::{Record, Register};
pub use events::Events;
pub(crate) use lease::{Lease, Position, SendQueue, Tenancy, Watch};
pub use memory::DeviceMemory;
pub(crate) use object::{FirmwareObject, Uar};
pub use open::OpenOptions;
pub use pd::Pd;
pub(crate) use pd::RegionKeys;
pub(crate) use uses::{Dependency, Exchangeable, Holding, Numbered, Uses};

use self::dma::Chunks;
use self::doorbell::Doorbells;
use crate::backend::{Backend, Identity, process_id};
use crate::values::{Capabilities, Error, Result};

/// An open ConnectX function.
///
/// Clones are handles to the same function. It closes when the last of them, and the last object
/// made from it, is dropped.
///
/// A child of `fork` may drop what it inherited, which leaves the parent's device as it was, and
/// may open the card anew. It has none of the rings and regions, and must not use those.
///
/// ```
/// let device = mlx5::Device::open("sim:cx8")?; // or "mlx5_0", or "vfio:0000:3b:00.0"
/// let port = device.port()?;
/// println!("{} is {:?}, MTU {}", device.name(), port.state, port.active_mtu.bytes());
/// # Ok::<(), mlx5::Error>(())
/// ```
#[derive(Clone)]
pub struct Device(Arc<Inner>);

/// Where the layers above find the connection manager that runs on a device.
type ManagerSlot = Mutex<Option<Weak<dyn Any + Send + Sync>>>;

struct Inner {
    name: String,
    identity: Identity,
    caps: Capabilities,
    site: site::Memo,
    chunks: Chunks,
    doorbells: Doorbells,
    manager: ManagerSlot,
    backend: Arc<dyn Backend>,
    /// The process that opened it.
    process: u32,
    #[cfg(feature = "sim")]
    model: std::sync::OnceLock<mlx5_sim::Function>,
}

impl Inner {
    /// A child of `fork` shares its parent's descriptors, so what it closed the parent would lose.
    fn is_inherited(&self) -> bool {
        self.process != process_id()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.is_inherited() {
            mem::forget(self.backend.clone());
            #[cfg(feature = "sim")]
            mem::forget(self.model.take());
        }
    }
}

impl Device {
    fn new(
        name: String,
        identity: Identity,
        backend: impl Backend + 'static,
        options: &OpenOptions,
    ) -> Result<Self> {
        let caps = caps::query(&backend)?;
        let (backend, process) = (Arc::new(backend), process_id());
        Ok(Self(Arc::new(Inner {
            name,
            identity,
            caps,
            site: site::Memo::default(),
            chunks: Chunks::default(),
            doorbells: Doorbells::new(options.blueflame_qps),
            manager: Mutex::default(),
            backend,
            process,
            #[cfg(feature = "sim")]
            model: Default::default(),
        })))
    }

    /// The name it was opened by.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The function of the model that it drives, if it is no card. With it a test can give a device
    /// that was opened by name faults, and read its violations.
    #[cfg(feature = "sim")]
    pub fn model(&self) -> Option<&mlx5_sim::Function> {
        self.0.model.get()
    }

    /// Its PCI device ID, which tells the generation of card.
    pub fn pci_device_id(&self) -> u16 {
        self.0.identity.pci_device_id
    }

    /// Its firmware's major, minor and subminor version.
    pub fn firmware_version(&self) -> [u16; 3] {
        self.0.identity.firmware
    }

    /// The NUMA node that it is attached to, if the machine has several. The model has none.
    pub fn numa_node(&self) -> Option<u32> {
        self.0.identity.numa_node
    }

    /// How many interrupts its CQs can be [spread over](crate::CqBuilder::vector). Without a kernel
    /// driver there is one.
    pub fn completion_vectors(&self) -> u32 {
        self.0.backend.completion_vectors()
    }

    /// What it can do, as read when it was opened.
    pub fn caps(&self) -> &Capabilities {
        &self.0.caps
    }

    /// Checks that it still works.
    ///
    /// # Errors
    ///
    /// [`Error::Fatal`](crate::Error::Fatal) if it does not. Its queues then complete nothing more.
    pub fn health(&self) -> Result<()> {
        self.backend()?.refresh();
        self.check()
    }

    /// Fails if the device is already known to have.
    pub(crate) fn check(&self) -> Result<()> {
        self.0.backend.hub().check()
    }

    pub(crate) fn manager_slot(&self) -> &ManagerSlot {
        &self.0.manager
    }

    pub(crate) fn backend(&self) -> Result<&dyn Backend> {
        if self.0.is_inherited() { Err(Error::Forked) } else { Ok(&*self.0.backend) }
    }
}

/// Handles are equal if they come from the same opening.
impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}
