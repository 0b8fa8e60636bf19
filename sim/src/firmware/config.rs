//! PCI configuration space: a PCI Express endpoint with one 64-bit BAR, FLR and MSI-X.
//!
//! Unlike the card's own structures, it is little-endian.

use std::mem::offset_of;

use bitfield_struct::bitfield;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// Size of configuration space in bytes. There are no extended capabilities.
#[cfg(feature = "vfio-user")]
pub(crate) const CONFIG_SIZE: u64 = 4096;
/// Size of BAR0 in bytes.
pub(crate) const BAR_SIZE: u64 = 32 << 20;
/// Number of MSI-X vectors.
pub(crate) const VECTORS: u32 = 16;

const VENDOR: u16 = 0x15b3;

#[bitfield(u16)]
struct Command {
    io_space: bool,
    memory_space: bool,
    bus_master: bool,
    #[bits(3)]
    __: u8,
    parity_errors: bool,
    __: bool,
    system_errors: bool,
    __: bool,
    no_legacy_interrupts: bool,
    #[bits(5)]
    __: u8,
}

#[bitfield(u16)]
struct DeviceControl {
    #[bits(15)]
    settings: u16,
    start_reset: bool,
}

#[bitfield(u16)]
struct MsixControl {
    #[bits(11)]
    last_vector: u16,
    #[bits(3)]
    __: u8,
    masked: bool,
    enabled: bool,
}

#[derive(Debug, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Registers {
    vendor: U16,
    device: U16,
    command: U16,
    status: U16,
    revision: u8,
    interface: u8,
    subclass: u8,
    class: u8,
    cache_line_size: u8,
    _header: [u8; 3],
    bar0: U64,
    _other_bars: [U32; 5],
    subsystem_vendor: U16,
    subsystem: U16,
    _rom: U32,
    first_capability: u8,
    _reserved: [u8; 7],
    interrupt_line: u8,
    _unused: [u8; 35],
    express: Express,
    msix: Msix,
}

#[derive(Debug, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Express {
    id: u8,
    next: u8,
    version: U16,
    device_capabilities: U32,
    device_control: U16,
    _device_status: U16,
    link_capabilities: U32,
    link_control: U16,
    link_status: U16,
    _rest: [u8; 40],
}

#[derive(Debug, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Msix {
    id: u8,
    next: u8,
    control: U16,
    /// Offsets into BAR0.
    table: U32,
    pending: U32,
}

impl Registers {
    fn at_power_on(device_id: u16, ethernet: bool) -> Self {
        const HAS_CAPABILITIES: u16 = 0x10;
        const NETWORK: u8 = 2;
        const PREFETCHABLE_64_BIT: u64 = 0xc;
        const SIXTEEN_LANES_OF_16_GT: u16 = 0x104;
        const FLR_AND_512_BYTE_PAYLOADS: u32 = 0x1000_8022;
        Self {
            vendor: VENDOR.into(),
            device: device_id.into(),
            status: HAS_CAPABILITIES.into(),
            subclass: if ethernet { 0 } else { 7 },
            class: NETWORK,
            bar0: PREFETCHABLE_64_BIT.into(),
            subsystem_vendor: VENDOR.into(),
            subsystem: 1.into(),
            first_capability: offset_of!(Self, express) as u8,
            express: Express {
                id: 0x10,
                next: offset_of!(Self, msix) as u8,
                version: 2.into(),
                device_capabilities: FLR_AND_512_BYTE_PAYLOADS.into(),
                device_control: 0x2910.into(),
                link_capabilities: u32::from(SIXTEEN_LANES_OF_16_GT).into(),
                link_status: SIXTEEN_LANES_OF_16_GT.into(),
                ..Express::new_zeroed()
            },
            msix: Msix {
                id: 0x11,
                next: 0,
                control: MsixControl::new().with_last_vector(VECTORS as u16 - 1).into_bits().into(),
                table: 0x2000.into(),
                pending: 0x3000.into(),
            },
            ..Self::new_zeroed()
        }
    }

    /// The bits that a write changes.
    fn writable() -> Self {
        const POWER_MANAGEMENT_AND_CLOCKING: u16 = 0xc3;
        let command = (Command::new().with_memory_space(true).with_bus_master(true))
            .with_parity_errors(true)
            .with_system_errors(true)
            .with_no_legacy_interrupts(true);
        let mut mask = Self::new_zeroed();
        (mask.cache_line_size, mask.interrupt_line) = (u8::MAX, u8::MAX);
        mask.command.set(command.into_bits());
        mask.bar0.set(BAR_SIZE.wrapping_neg());
        mask.express.device_control.set(u16::MAX);
        mask.express.link_control.set(POWER_MANAGEMENT_AND_CLOCKING);
        mask.msix.control.set(MsixControl::new().with_masked(true).with_enabled(true).into_bits());
        mask
    }
}

#[derive(Debug)]
pub(super) struct ConfigSpace(Registers);

impl ConfigSpace {
    pub(super) fn new(device_id: u16, ethernet: bool) -> Self {
        Self(Registers::at_power_on(device_id, ethernet))
    }

    pub(super) fn read(&self, offset: u64, bytes: &mut [u8]) {
        bytes.fill(0);
        let held = self.0.as_bytes().iter().skip(offset as usize);
        bytes.iter_mut().zip(held).for_each(|(to, from)| *to = *from);
    }

    /// Returns whether the write asks for a function-level reset.
    pub(super) fn write(&mut self, offset: u64, bytes: &[u8]) -> bool {
        let writable = Registers::writable();
        let held = self.0.as_mut_bytes().iter_mut().zip(writable.as_bytes()).skip(offset as usize);
        held.zip(bytes).for_each(|((held, mask), new)| *held = *held & !mask | new & mask);
        let control = DeviceControl::from_bits(self.0.express.device_control.get());
        self.0.express.device_control.set(control.with_start_reset(false).into_bits());
        control.start_reset()
    }

    pub(super) fn bus_master(&self) -> bool {
        Command::from_bits(self.0.command.get()).bus_master()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_registers_lie_where_the_standard_has_them() {
        let mut space = ConfigSpace::new(0x1021, false);
        let dword = |space: &ConfigSpace, offset| {
            let mut bytes = [0; 4];
            space.read(offset, &mut bytes);
            u32::from_le_bytes(bytes)
        };
        let offsets = [0x00, 0x04, 0x08, 0x10, 0x2c, 0x34, 0x60, 0x68, 0x70, 0x9c, 0xa4];
        let at_power_on = [
            0x1021_15b3,
            0x0010_0000,
            0x0207_0000,
            0xc,
            0x0001_15b3,
            0x60,
            0x0002_9c10,
            0x2910,
            0x0104_0000,
            0x000f_0011,
            0x3000,
        ];
        assert_eq!(offsets.map(|offset| dword(&space, offset)), at_power_on);
        assert!(space.write(0, &[u8::MAX; 256]) && space.bus_master());
        let changed = [0x04, 0x10, 0x3c, 0x68, 0x9c].map(|offset| dword(&space, offset));
        assert_eq!(changed, [0x0010_0546, 0xfe00_000c, 0xff, 0x7fff, 0xc00f_0011]);
    }
}
