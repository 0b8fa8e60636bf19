//! Memory on the card itself.

use std::sync::Arc;

use super::Device;
use super::object::{Held, Kept};
use crate::backend::CardMemory;
use crate::values::{Error, Feature, Result, at_most, check_range};

/// The card takes only whole, aligned dwords from the processor.
const DWORD: u64 = size_of::<u32>() as u64;

/// Memory on the card, which the card reaches without crossing the PCI bus.
///
/// The program reaches it only by copying, in multiples of 4 bytes. Requests and peers reach it once
/// it is [registered](DeviceMemory::register). Clones are handles to the same memory.
///
/// ```
/// use mlx5::{Access, Device, DeviceMemory, Pd};
///
/// let device = Device::open("sim")?;
/// let memory = DeviceMemory::new(&device, 64)?;
/// memory.write(8, &7u64.to_ne_bytes())?;
/// let region = memory.register(&Pd::new(&device)?, 8, 8, Access::REMOTE_ATOMIC)?;
/// let for_a_peer = region.remote().to_bytes();
/// # Ok::<(), mlx5::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct DeviceMemory {
    len: u64,
    held: Arc<Held<dyn CardMemory>>,
}

impl DeviceMemory {
    /// Allocates `len` zeroed bytes, rounded up to a multiple of 4.
    ///
    /// # Errors
    ///
    /// If the device lacks [`Feature::DeviceMemory`], or `len` is 0 or beyond its `max_memic_size`.
    /// [`ErrorKind::OutOfResources`](crate::ErrorKind::OutOfResources) if too little is left, for
    /// all programs share it.
    pub fn new(device: &Device, len: usize) -> Result<Self> {
        const WHAT: &str = "the length of device memory";

        device.caps().require(Feature::DeviceMemory)?;
        if len == 0 {
            return Err(Error::at_least(WHAT, 1));
        }
        let most = device.caps().device_memory().max_memic_size();
        at_most(WHAT, len as u64, most.into(), "max_memic_size")?;
        let len = len.next_multiple_of(DWORD as usize);
        let held = Held::new(device, device.backend()?.alloc_card_memory(len)?, Kept::new());
        let memory = Self { len: len as u64, held: held.into() };
        memory.write(0, &vec![0; len]).map(|()| memory)
    }

    /// The length in bytes, which is never 0.
    #[expect(clippy::len_without_is_empty, reason = "it is never empty")]
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Copies bytes out. Those that the device is writing meanwhile may be old or new, by the dword.
    ///
    /// # Errors
    ///
    /// If they do not all lie in the memory, if their offset or length is no multiple of 4, or if
    /// the device has failed.
    pub fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        self.check(offset, into.len() as u64)?;
        if into.is_empty() { Ok(()) } else { self.card()?.read(offset, into) }
    }

    /// Copies bytes in. They are on the card when this returns, so a peer may be told to read them.
    ///
    /// # Errors
    ///
    /// As for [`DeviceMemory::read`].
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.check(offset, bytes.len() as u64)?;
        if bytes.is_empty() {
            return Ok(());
        }
        self.card()?.write(offset, bytes)?;
        // Writes over PCI are posted, and only a read waits for them.
        self.card()?.read(offset, &mut [0; DWORD as usize])
    }

    fn check(&self, offset: u64, len: u64) -> Result<()> {
        check_range(offset, len, self.len)?;
        if !offset.is_multiple_of(DWORD) || !len.is_multiple_of(DWORD) {
            return Err(Error::invalid(format!(
                "device memory is copied in multiples of {DWORD} bytes, and not {len} bytes at \
                 offset {offset}"
            )));
        }
        Ok(())
    }

    pub(crate) fn device(&self) -> &Device {
        self.held.device()
    }

    pub(super) fn card(&self) -> Result<&dyn CardMemory> {
        self.held.resource()
    }
}
