//! Readings of a device's clock.

use std::time::Duration;

/// A reading of one device's clock, which runs freely and knows no date.
///
/// [`Device::clock`](crate::Device::clock) and [`Cq::poll_timed`](crate::Cq::poll_timed) give
/// them. Those of two devices have nothing to do with each other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp {
    ticks: u64,
    khz: u32,
}

impl Timestamp {
    pub(crate) fn new(ticks: u64, khz: u32) -> Self {
        Self { ticks, khz }
    }

    /// The count itself. It rises by the capability `device_frequency_khz` in a millisecond.
    pub fn ticks(self) -> u64 {
        self.ticks
    }

    /// The time from `earlier` to this, or zero if that is not earlier.
    pub fn since(self, earlier: Self) -> Duration {
        const NANOS_PER_MILLI: u64 = 1_000_000;

        let (ticks, khz) = (self.ticks.saturating_sub(earlier.ticks), u64::from(self.khz.max(1)));
        Duration::from_millis(ticks / khz)
            + Duration::from_nanos(ticks % khz * NANOS_PER_MILLI / khz)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_become_time_at_the_clocks_rate() {
        let at = |ticks| Timestamp::new(ticks, 156_250);
        assert_eq!(at(1005).since(at(1000)), Duration::from_nanos(32));
        assert_eq!(at(u64::MAX).since(at(0)).as_secs(), u64::MAX / 156_250_000);
        assert_eq!(at(1).since(at(2)), Duration::ZERO);
    }
}
