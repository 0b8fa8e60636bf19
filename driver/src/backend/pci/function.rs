//! The function on its bus: its registers, the memory it may reach, and whether it has failed.
//!
//! Failure is final. The function is first cut off from all memory and only then reported as
//! failed, so that whatever it still believes it owns can be freed, and a command that completes
//! late has nowhere to land.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};
use std::{hint, mem, thread};

use mlx5_prm::{Field, HealthBuffer, HealthSyndrome, InitialSeg, NicInterface};

use super::bus::{Bus, PCI_COMMAND, PCI_DEVICE_ID, PciCommand};
use super::iova::AddressSpace;
use crate::backend::hub::EventHub;
use crate::backend::{Identity, LARGEST_PAGE, Span};
use crate::values::{Error, Fault, Result, lock, log};

#[derive(Debug)]
pub(super) struct Function {
    pub(super) bus: Box<dyn Bus>,
    pub(super) hub: EventHub,
    iommu: Mutex<Iommu>,
    failure: OnceLock<Failure>,
}

#[derive(Debug)]
struct Iommu {
    space: AddressSpace,
    /// Lengths, by address.
    mapped: BTreeMap<u64, usize>,
}

#[derive(Debug, Clone, Copy)]
struct Failure {
    fault: Fault,
    /// Whether every mapping could be removed.
    isolated: bool,
}

impl Function {
    pub(super) fn new(bus: Box<dyn Bus>) -> Result<Self> {
        // A null pointer in a command must fault.
        let usable =
            bus.address_space().into_iter().map(|r| r.start.max(LARGEST_PAGE as u64)..r.end);
        let iommu = Iommu { space: AddressSpace::new(usable), mapped: BTreeMap::new() };
        Ok(Self { bus, hub: EventHub::new()?, iommu: iommu.into(), failure: OnceLock::new() })
    }

    /// Allows or forbids the function to start DMA.
    pub(super) fn set_bus_master(&self, allowed: bool) -> Result<()> {
        let command = PciCommand::from_bits(self.config(PCI_COMMAND)?);
        let command = command.with_memory_space(true).with_bus_master(allowed);
        self.bus.write_config(PCI_COMMAND, &command.into_bits().to_le_bytes())
    }

    fn config(&self, offset: u64) -> Result<u16> {
        let mut bytes = [0; 2];
        self.bus.read_config(offset, &mut bytes).map(|()| u16::from_le_bytes(bytes))
    }

    pub(super) fn identity(&self) -> Result<Identity> {
        let version =
            [InitialSeg::FW_REV_MAJOR, InitialSeg::FW_REV_MINOR, InitialSeg::FW_REV_SUBMINOR];
        let firmware = version.map(|part| self.register(part) as u16);
        let numa_node = self.bus.numa_node();
        Ok(Identity { pci_device_id: self.config(PCI_DEVICE_ID)?, firmware, numa_node })
    }

    /// The address of a UAR that firmware has allocated.
    pub(super) fn uar_page(&self, index: u32) -> Result<NonNull<u8>> {
        let outside = || self.fail(Fault::Protocol("it allocated a UAR outside its BAR"));
        self.bus.uar_page(index).ok_or_else(outside)
    }

    /// Reads a field of the initialization segment.
    pub(super) fn register(&self, field: Field) -> u32 {
        field.extract(self.bus.read(field.dword_offset()))
    }

    /// The free-running clock, whose low half may wrap between the reads.
    pub(super) fn clock(&self) -> Result<u64> {
        let high = || self.register(InitialSeg::INTERNAL_TIMER_H);
        let low = || self.register(InitialSeg::INTERNAL_TIMER_L);
        let (before, first, after) = (high(), low(), high());
        let low = if before == after { first } else { low() };
        if after == u32::MAX { self.check_present() } else { self.check() }?;
        let halves = InitialSeg::new().with_internal_timer_h(after).with_internal_timer_l(low);
        Ok(halves.internal_timer())
    }

    fn health_register(&self, field: Field) -> u32 {
        field.extract(self.bus.read(InitialSeg::HEALTH_BUFFER.byte_offset() + field.dword_offset()))
    }

    /// Fails if the function is known to have failed.
    pub(super) fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(Error::Fatal(failure.fault)))
    }

    /// Fails if the function is gone from the bus.
    pub(super) fn check_present(&self) -> Result<()> {
        if self.health_register(HealthBuffer::FW_VERSION) == u32::MAX {
            return Err(self.fail(Fault::Removed));
        }
        self.check()
    }

    /// Reads the sensors that Linux's `mlx5_health_check_fatal_sensors` reads. As there, a
    /// syndrome is fatal only together with firmware's request for a reset.
    pub(super) fn check_health(&self) -> Result<()> {
        self.check()?;
        let interface = self.register(InitialSeg::NIC_INTERFACE_STATE);
        let syndrome = HealthSyndrome::from_raw(self.health_register(HealthBuffer::SYND) as u8);
        let extended = self.health_register(HealthBuffer::EXT_SYND) as u16;
        let wants_reset = self.health_register(HealthBuffer::RFR) != 0;
        // After the others, so that all ones are never taken for a syndrome.
        self.check_present()?;
        if wants_reset && syndrome != HealthSyndrome::NONE {
            return Err(self.fail(Fault::Health { syndrome, extended }));
        }
        let stopped = [NicInterface::DISABLED, NicInterface::SW_RESET];
        // Not one of Linux's sensors: a reset that was not ours turns DMA off.
        let reset =
            !self.config(PCI_COMMAND).is_ok_and(|bits| PciCommand::from_bits(bits).bus_master());
        if reset || stopped.iter().any(|state| u32::from(state.raw().value()) == interface) {
            return Err(self.fail(Fault::Removed));
        }
        Ok(())
    }

    /// Cuts the function off and tells those who wait. The first fault is the one that stays.
    pub(super) fn fail(&self, fault: Fault) -> Error {
        // Held until the failure is recorded, so that no mapping or other fault slips in between.
        let mut iommu = lock(&self.iommu);
        // A function that is gone cannot take this write, and needs none.
        let _ = self.set_bus_master(false);
        iommu.mapped.retain(|&iova, &mut len| self.bus.unmap(iova, len).is_err());
        let failure =
            self.failure.get_or_init(|| Failure { fault, isolated: iommu.mapped.is_empty() });
        self.hub.close(failure.fault);
        Error::Fatal(failure.fault)
    }

    /// Turns the result of a destroy command into that of [`Resource::release`].
    ///
    /// [`Resource::release`]: crate::backend::Resource::release
    pub(super) fn released(&self, destroyed: Result<()>) -> Result<()> {
        match self.failure.get() {
            Some(Failure { isolated: true, .. }) => Ok(()),
            _ => destroyed,
        }
    }

    /// Maps the pages of `memory`. The first gets the place within `align` bytes, a power of two,
    /// that the page of `like` has.
    #[allow(unsafe_code)]
    pub(super) fn map(
        self: &Arc<Self>,
        memory: Span,
        align: usize,
        like: u64,
        writable: bool,
    ) -> Result<Mapping> {
        let (len, page) = (memory.pages()?.1, rustix::param::page_size() as u64);
        let align = page.max(align as u64);
        let mut iommu = lock(&self.iommu);
        self.check()?;
        let Some(iova) = iommu.space.take(len as u64, align, (like - like % page) % align) else {
            return Err(Error::invalid(format!("the IOMMU has no room for {len} more bytes")));
        };
        // SAFETY: the `Mapping` keeps the span until it has been unmapped.
        let mapped = unsafe { self.bus.map(iova, &memory, writable) };
        mapped.inspect_err(|_| iommu.space.give(iova..iova + len as u64))?;
        iommu.mapped.insert(iova, len);
        Ok(Mapping { memory, iova, function: self.clone() })
    }

    /// Undoes [`Function::map`], unless a failure already has.
    fn unmap(&self, iova: u64) -> Result<()> {
        let mut iommu = lock(&self.iommu);
        if let Some(&len) = iommu.mapped.get(&iova) {
            self.bus.unmap(iova, len)?;
            iommu.mapped.remove(&iova);
            iommu.space.give(iova..iova + len as u64);
        }
        Ok(())
    }
}

/// Memory that the function can reach until this is dropped. It is leaked if the IOMMU refuses that.
#[derive(Debug)]
pub(super) struct Mapping {
    memory: Span,
    /// Of the first page.
    iova: u64,
    function: Arc<Function>,
}

impl Mapping {
    pub(super) fn memory(&self) -> &Span {
        &self.memory
    }

    /// The function's address for the first byte.
    pub(super) fn iova(&self) -> u64 {
        self.iova + (self.memory.as_ptr().addr().get() % rustix::param::page_size()) as u64
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if let Err(error) = self.function.unmap(self.iova) {
            log!(warn, "the IOMMU keeps a mapping, so {:?} are leaked: {error}", self.memory);
            mem::forget(self.memory.clone());
        }
    }
}

/// Calls `ready`, ever less often, until it says yes or `timeout` has passed; says which.
pub(super) fn poll_until(
    timeout: Duration,
    mut ready: impl FnMut() -> Result<bool>,
) -> Result<bool> {
    let start = Instant::now();
    loop {
        // Read first, so that a thread that lost the CPU still gets one look after the deadline.
        let waited = start.elapsed();
        if ready()? {
            return Ok(true);
        } else if waited > timeout {
            return Ok(false);
        } else if waited < Duration::from_micros(20) {
            hint::spin_loop();
        } else {
            thread::sleep((waited / 4).min(Duration::from_millis(2)));
        }
    }
}
