//! Memory on the card: what the kernel's `dm.c` does for it, done here.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use mlx5_prm::{
    AllocMemicIn, Bytes, CapType, CommandStatus, DeallocMemicIn, DeviceMemCap, QueryHcaCapIn,
};

use super::firmware::Firmware;
use crate::backend::memory::out_of_card_memory;
use crate::backend::{ADAPTER_PAGE, CardMemory, Resource};
use crate::values::{Error, Result, lock};

/// The pages of the BAR's window for device memory that hold an allocation. As in Linux, no two
/// allocations share one.
pub(super) type TakenPages = Arc<Mutex<BTreeSet<u64>>>;

const PAGE: u64 = ADAPTER_PAGE as u64;

#[derive(Debug)]
pub(super) struct PciMemory {
    /// In BAR0.
    pub(super) start: u64,
    len: u32,
    pages: Range<u64>,
    taken: TakenPages,
    firmware: Arc<Firmware>,
}

impl PciMemory {
    pub(super) fn new(firmware: &Arc<Firmware>, taken: &TakenPages, len: usize) -> Result<Self> {
        let query = QueryHcaCapIn::new().with_cap_type(CapType::DEV_MEM).with_current(true);
        let caps: DeviceMemCap = *firmware.queue.run(&query)?.capability().device_mem_cap();
        let command = AllocMemicIn::new();
        let len = (len as u64).next_multiple_of(command.alignment().get().get());
        let (count, window) = (len.div_ceil(PAGE), u64::from(caps.memic_bar_size()) / PAGE);
        let command = command
            .with_memic_size(Bytes::new(len as u32))
            .with_range_size(Bytes::new((count * PAGE) as u32));

        let mut held = lock(taken);
        for pages in (count..=window).map(|end| end - count..end) {
            if held.range(pages.clone()).next().is_some() {
                continue;
            }
            let from = caps.memic_bar_start_addr().wrapping_add(pages.start * PAGE);
            match firmware.queue.run(&command.with_range_start_addr(from)) {
                // The range does not suit the firmware, and another may.
                Err(Error::Command { status: CommandStatus::NO_RESOURCES, .. }) => {}
                answer => {
                    let (start, len) = (answer?.memic_start_addr(), len as u32);
                    held.extend(pages.clone());
                    let (taken, firmware) = (taken.clone(), firmware.clone());
                    return Ok(Self { start, len, pages, taken, firmware });
                }
            }
        }
        Err(out_of_card_memory())
    }
}

impl Resource for PciMemory {
    fn release(self: Box<Self>) -> Result<()> {
        let command = DeallocMemicIn::new().with_memic_start_addr(self.start);
        let freed = self.firmware.queue.run(&command.with_memic_size(Bytes::new(self.len)));
        self.firmware.function().released(freed.map(drop))?;
        lock(&self.taken).retain(|page| !self.pages.contains(page));
        Ok(())
    }
}

impl CardMemory for PciMemory {
    fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let function = self.firmware.function();
        function.bus.read_dwords((self.start + offset) as usize, into);
        // A function that is gone reads as all ones.
        if into.ends_with(&u32::MAX.to_ne_bytes()) {
            function.check_present()
        } else {
            function.check()
        }
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let function = self.firmware.function();
        function.check()?;
        function.bus.write_dwords((self.start + offset) as usize, bytes);
        Ok(())
    }
}
