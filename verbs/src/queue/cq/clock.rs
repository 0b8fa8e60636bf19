//! The time of day of a completion.

use std::time::SystemTime;

use mlx5::Device;

use crate::boundary::Result;

/// One reading of the device's clock beside the system's. The two drift apart from there on.
#[derive(Debug, Clone, Copy)]
pub(super) struct WallClock {
    ticks: u64,
    nanoseconds: u64,
    kilohertz: u32,
}

impl WallClock {
    pub(super) fn read(device: &Device) -> Result<Self> {
        let (ticks, now) = (device.clock()?.ticks(), SystemTime::UNIX_EPOCH.elapsed());
        let nanoseconds = now.map_or(0, |since| since.as_nanos() as u64);
        Ok(Self { ticks, nanoseconds, kilohertz: device.caps().general().device_frequency_khz() })
    }

    /// The nanoseconds since 1970 at a later count of `ticks`.
    pub(super) fn at(self, ticks: u64) -> u64 {
        let passed = u128::from(ticks.wrapping_sub(self.ticks)) * 1_000_000;
        self.nanoseconds.wrapping_add((passed / u128::from(self.kilohertz.max(1))) as u64)
    }
}
