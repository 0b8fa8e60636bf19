//! Device memory: placing allocations in BAR0, and the processor's accesses to them.
//!
//! An operation's addresses lie a whole number of windows above those of the memory itself.

use std::collections::BTreeMap;

use mlx5_prm::{
    AllocMemicIn, AllocMemicOut, BitSet, CapType, CommandStatus, DeallocMemicIn, DeallocMemicOut,
    DeviceMemCap, MemicOperation, Mkc, ModifyMemicIn, ModifyMemicOp, ModifyMemicOut,
};

use super::Firmware;
use super::call::Call;
use super::config::BAR_SIZE;
use super::objects::{Kind, Uses};
use crate::engine::Engine;
use crate::refusal::{Refusal, Result, require, require_or};

const OPERATIONS: [MemicOperation; 2] = [MemicOperation::INCREMENT, MemicOperation::TEST_AND_SET];
const MISSING: Refusal =
    Refusal::new(CommandStatus::BAD_RESOURCE, "no device memory is allocated at this address");

struct Allocation {
    number: u32,
    len: u64,
    /// Those that have been given an address.
    operations: Vec<MemicOperation>,
}

/// By where they start.
#[derive(Default)]
pub(super) struct Allocations(BTreeMap<u64, Allocation>);

impl Allocations {
    /// The allocation that has all of these bytes.
    fn holding(&self, address: u64, len: u64) -> Option<&Allocation> {
        let (start, allocation) = self.0.range(..=address).next_back()?;
        ((address - start).checked_add(len)? <= allocation.len).then_some(allocation)
    }

    /// The first aligned address from `from` on at which `len` bytes are free.
    fn first_fit(&self, from: u64, len: u64, alignment: u64) -> u64 {
        self.0.iter().fold(from.next_multiple_of(alignment), |at, (&start, taken)| {
            let overlaps = at < start + taken.len && start < at + len;
            if overlaps { (start + taken.len).next_multiple_of(alignment) } else { at }
        })
    }
}

impl Firmware {
    fn memory_caps(&self) -> &DeviceMemCap {
        self.caps.get(CapType::DEV_MEM)
    }

    /// How far the addresses of an operation lie above those of the memory.
    fn distance(&self, operation: MemicOperation) -> u64 {
        (1 + u64::from(operation.raw())) * u64::from(self.memory_caps().memic_bar_size())
    }

    pub(super) fn alloc_memic(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, AllocMemicIn>,
    ) -> Result<AllocMemicOut> {
        let (caps, len) = (self.memory_caps(), u64::from(call.memic_size().get()));
        require(self.caps.general().device_memory() && caps.memic(), "it needs `memic`")?;
        let unit = AllocMemicIn::new().alignment().get().get();
        require(len > 0 && len % unit == 0, "`memic_size` is 0 or no multiple of 64")?;
        let alignment = call.alignment().get().get();
        require(
            alignment <= caps.max_memic_alignment().get().get().min(BAR_SIZE),
            "the alignment exceeds `log_max_memic_addr_alignment`",
        )?;
        let (first, window) = (caps.memic_bar_start_addr(), caps.memic_bar_size());
        let from = call.range_start_addr();
        let end = from.saturating_add(call.range_size().get().into());
        require(
            first <= from && end <= first.saturating_add(window.into()).min(BAR_SIZE),
            "the range is not in the part of BAR0 that the capabilities name",
        )?;
        let taken: u64 = self.allocations.0.values().map(|allocation| allocation.len).sum();
        let left = taken + len <= caps.max_memic_size().into();
        require_or(left, CommandStatus::EXCEED_LIMIT, "too little device memory is left")?;
        // Linux answers this status by trying the next range.
        let start = self.allocations.first_fit(from, len, alignment);
        require_or(start + len <= end, CommandStatus::NO_RESOURCES, "the range has no room")?;

        let number = self.create(Kind::DeviceMemory, Uses::new(call.uid))?;
        self.allocations.0.insert(start, Allocation { number, len, operations: Vec::new() });
        engine.device_memory().allocate(start, len as usize);
        Ok(AllocMemicOut::new().with_memic_start_addr(start))
    }

    pub(super) fn dealloc_memic(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, DeallocMemicIn>,
    ) -> Result<DeallocMemicOut> {
        let start = call.memic_start_addr();
        let &Allocation { number, len, .. } = self.allocations.0.get(&start).ok_or(MISSING)?;
        require(len == u64::from(call.memic_size().get()), "`memic_size` is not the allocation's")?;
        self.objects.destroy(call.uid, Kind::DeviceMemory, number)?;
        self.allocations.0.remove(&start);
        engine.device_memory().free(start);
        Ok(DeallocMemicOut::new())
    }

    pub(super) fn modify_memic(&mut self, call: Call<'_, ModifyMemicIn>) -> Result<ModifyMemicOut> {
        let (operation, start) = (call.memic_operation_type(), call.memic_start_addr());
        let offered: BitSet<_, _> = self.memory_caps().operations();
        require(
            OPERATIONS.contains(&operation) && offered.contains(operation),
            "the operation is not among `memic_operations`",
        )?;
        let distance = self.distance(operation);
        let Allocation { len, operations, .. } =
            self.allocations.0.get_mut(&start).ok_or(MISSING)?;
        require(start + *len + distance <= BAR_SIZE, "BAR0 has no room for the operation")?;
        match (call.op_mod(), operations.contains(&operation)) {
            (ModifyMemicOp::ALLOC, false) => operations.push(operation),
            (ModifyMemicOp::DEALLOC, true) => operations.retain(|&other| other != operation),
            (ModifyMemicOp::ALLOC | ModifyMemicOp::DEALLOC, _) => {
                return Err(Refusal::bad("the operation's address is already allocated or freed"));
            }
            _ => return Err(Refusal::unsupported("MODIFY_MEMIC has no such `op_mod`")),
        }
        Ok(ModifyMemicOut::new().with_memic_operation_addr(start + distance))
    }

    /// Makes a key refer to the allocation that its context names.
    pub(super) fn over_device_memory(&self, uses: &mut Uses, mkc: &Mkc) -> Result {
        require(!mkc.umr_en(), "a UMR cannot change a key to device memory")?;
        let allocation = self.allocations.holding(mkc.start_addr(), mkc.len()).ok_or(MISSING)?;
        uses.add(&self.objects, Kind::DeviceMemory, allocation.number)
    }

    /// The bytes of device memory that an access to BAR0 reaches, and through which operation.
    fn reach<'a>(
        &self,
        engine: &'a mut Engine,
        offset: u64,
        len: usize,
    ) -> Option<(&'a mut [u8], Option<MemicOperation>)> {
        if self.allocations.0.is_empty() {
            return None;
        }
        let mut ways = std::iter::once(None).chain(OPERATIONS.map(Some));
        let (address, operation) = ways.find_map(|way| {
            let address = offset.checked_sub(way.map_or(0, |way| self.distance(way)))?;
            let allocation = self.allocations.holding(address, len as u64)?;
            way.is_none_or(|way| allocation.operations.contains(&way)).then_some((address, way))
        })?;
        // libmlx5 says that the hardware takes only whole dwords.
        let whole = address.is_multiple_of(4) && len.is_multiple_of(4);
        if !(if operation.is_some() { len == 1 } else { whole }) {
            engine.log().violation(format_args!(
                "device memory takes no access of {len} bytes at {offset:#x}"
            ));
            return None;
        }
        Some((engine.device_memory().bytes(address, len).ok()?, operation))
    }

    /// Returns whether the read was one of device memory.
    pub(super) fn read_device_memory(&self, engine: &mut Engine, at: u64, to: &mut [u8]) -> bool {
        let Some((bytes, operation)) = self.reach(engine, at, to.len()) else { return false };
        to.copy_from_slice(bytes);
        if operation == Some(MemicOperation::TEST_AND_SET) {
            bytes[0] = 1;
        }
        true
    }

    /// Returns whether the write was one to device memory.
    pub(super) fn write_device_memory(&self, engine: &mut Engine, at: u64, from: &[u8]) -> bool {
        match self.reach(engine, at, from.len()) {
            Some((bytes, None)) => bytes.copy_from_slice(from),
            Some((bytes, Some(MemicOperation::INCREMENT))) => {
                bytes[0] = bytes[0].wrapping_add(from[0])
            }
            _ => return false,
        }
        true
    }
}
