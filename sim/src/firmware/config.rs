//! PCI configuration space: a PCI Express endpoint with one 64-bit BAR, FLR and MSI-X.

/// Size of configuration space in bytes. There are no extended capabilities.
#[cfg(feature = "vfio-user")]
pub(crate) const CONFIG_SIZE: u64 = 4096;
/// Size of BAR0 in bytes.
pub(crate) const BAR_SIZE: u64 = 32 << 20;
/// Number of MSI-X vectors.
pub(crate) const VECTORS: u32 = 16;

const VENDOR: u32 = 0x15b3;
const COMMAND: usize = 0x04;
const BUS_MASTER: u8 = 1 << 2;
const EXPRESS: usize = 0x60;
/// The upper byte of the device control register, whose top bit starts a function-level reset.
const DEVICE_CONTROL_HIGH: usize = EXPRESS + 9;
const START_FLR: u8 = 1 << 7;
const MSIX: usize = 0x9c;
const HEADER: usize = 256;

#[derive(Debug)]
pub(super) struct ConfigSpace {
    bytes: [u8; HEADER],
    writable: [u8; HEADER],
}

impl ConfigSpace {
    pub(super) fn new(device_id: u16, ethernet: bool) -> Self {
        let class = if ethernet { 0x02_00_00 } else { 0x02_07_00 };
        // Offset, power-on value, writable bits.
        let registers: [(usize, u32, u32); 17] = [
            (0x00, u32::from(device_id) << 16 | VENDOR, 0),
            (COMMAND, 0x0010_0000, 0x0546),
            (0x08, class << 8, 0),
            (0x0c, 0, 0xff),
            // BAR0: 64-bit, prefetchable.
            (0x10, 0xc, !(BAR_SIZE as u32 - 1)),
            (0x14, 0, !0),
            (0x2c, 1 << 16 | VENDOR, 0),
            (0x34, EXPRESS as u32, 0),
            (0x3c, 0, 0xff),
            // PCI Express version 2 endpoint: FLR, 512-byte payloads, 16 GT/s on 16 lanes.
            (EXPRESS, 0x0002_0010 | (MSIX as u32) << 8, 0),
            (EXPRESS + 0x04, 0x1000_8022, 0),
            (EXPRESS + 0x08, 0x2910, 0x7fff),
            (EXPRESS + 0x0c, 0x0104, 0),
            (EXPRESS + 0x10, 0x0104_0000, 0xc3),
            // MSI-X, with its table and pending bits in BAR0.
            (MSIX, (VECTORS - 1) << 16 | 0x11, 0xc000_0000),
            (MSIX + 4, 0x2000, 0),
            (MSIX + 8, 0x3000, 0),
        ];
        let mut space = Self { bytes: [0; HEADER], writable: [0; HEADER] };
        for (at, value, writable) in registers {
            space.bytes[at..at + 4].copy_from_slice(&value.to_le_bytes());
            space.writable[at..at + 4].copy_from_slice(&writable.to_le_bytes());
        }
        space
    }

    pub(super) fn read(&self, offset: u64, bytes: &mut [u8]) {
        bytes.fill(0);
        let held = self.bytes.iter().skip(offset as usize);
        bytes.iter_mut().zip(held).for_each(|(to, from)| *to = *from);
    }

    /// Returns whether the write asks for a function-level reset.
    pub(super) fn write(&mut self, offset: u64, bytes: &[u8]) -> bool {
        let mut reset = false;
        for (at, &byte) in (offset as usize..HEADER).zip(bytes) {
            self.bytes[at] = self.bytes[at] & !self.writable[at] | byte & self.writable[at];
            reset |= at == DEVICE_CONTROL_HIGH && byte & START_FLR != 0;
        }
        reset
    }

    pub(super) fn bus_master(&self) -> bool {
        self.bytes[COMMAND] & BUS_MASTER != 0
    }
}
