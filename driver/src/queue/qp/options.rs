//! A queue pair's settings, and holding them against the device.

use std::time::Duration;

use mlx5_prm::wqe::SEGMENT_BYTES;
use mlx5_prm::zerocopy::IntoBytes;
use mlx5_prm::{Ads, AtomicMode, Log2, Pow2, u5, u20, u24};

use crate::ring::op::Map;
use crate::ring::{BLOCK_SEGMENTS, Inline, SendRing};
use crate::values::{
    Capabilities, Error, Feature, Mtu, PlacementPolicy, Result, TransportKind, at_most, log2,
};

/// What each of InfiniBand's RNR timer codes from 1 on stands for, in tens of microseconds.
/// Code 0 is the longest, 655.36 ms.
const RNR_DELAYS: [u32; 31] = [
    1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048,
    3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768, 49152,
];

/// In `rnr_retry`: for ever.
pub(super) const ENDLESS: u8 = 7;

/// A time that [`Options::ack_timeout_code`] turns into `code`, if there is such a code.
pub(super) fn ack_timeout_of(code: u8) -> Option<Duration> {
    let wait = Ads::new().with_ack_timeout(u5::try_new(code).ok()?).ack_wait();
    Some(wait.map_or(Duration::MAX, |wait| wait.get()))
}

/// The same for [`Options::rnr_delay_code`].
pub(super) fn rnr_delay_of(code: u8) -> Option<Duration> {
    let Some(at) = usize::from(code).checked_sub(1) else { return Some(Duration::MAX) };
    RNR_DELAYS.get(at).map(|&tens| Duration::from_micros(10) * tens)
}

/// Each is described at its setter in [`QpBuilder`](super::QpBuilder).
#[derive(Debug, Clone, Copy)]
pub(super) struct Options {
    pub(super) send_depth: u32,
    pub(super) send_slices: usize,
    pub(super) max_inline: usize,
    pub(super) max_key_parts: usize,
    pub(super) recv_depth: u32,
    pub(super) recv_slices: usize,
    pub(super) blueflame: bool,
    pub(super) masked_atomics: bool,
    pub(super) copies: bool,
    pub(super) replies_in_completions: bool,
    pub(super) placement: Option<PlacementPolicy>,
    pub(super) key: Option<u64>,
    pub(super) psn: Option<u32>,
    pub(super) mtu: Option<Mtu>,
    pub(super) ack_timeout: Duration,
    pub(super) retries: u8,
    pub(super) rnr_delay: Duration,
    pub(super) rnr_retries: Option<u8>,
    pub(super) read_depth: Option<u8>,
    pub(super) gid_index: Option<u8>,
    pub(super) service_level: Option<u8>,
    pub(super) traffic_class: Option<u8>,
    pub(super) pkey: Option<u16>,
    pub(super) hop_limit: u8,
    pub(super) flow_label: Option<u32>,
    pub(super) context: u64,
    pub(super) management: bool,
    pub(super) streams: Option<u32>,
    pub(super) failed_streams: Option<u32>,
}

impl Options {
    pub(super) const DEFAULT: Self = Self {
        send_depth: 128,
        send_slices: 1,
        max_inline: 0,
        max_key_parts: 0,
        recv_depth: 128,
        recv_slices: 1,
        blueflame: true,
        masked_atomics: false,
        copies: false,
        replies_in_completions: false,
        placement: None,
        key: None,
        psn: None,
        mtu: None,
        ack_timeout: Duration::from_secs(1),
        retries: 7,
        rnr_delay: Duration::from_micros(960),
        rnr_retries: None,
        read_depth: None,
        gid_index: None,
        service_level: None,
        traffic_class: None,
        pkey: None,
        hop_limit: 64,
        flow_label: None,
        context: 0,
        management: false,
        streams: None,
        failed_streams: None,
    };

    /// Checks all but the sizes of the rings.
    pub(super) fn check(&self, caps: &Capabilities, transport: TransportKind) -> Result<()> {
        let general = caps.general();
        let ranges = [
            ("psn", self.psn.unwrap_or(0), u24::MASK),
            ("retries", self.retries.into(), 7),
            ("rnr_retries", self.rnr_retries.unwrap_or(0).into(), 6),
            ("service_level", self.service_level.unwrap_or(0).into(), 15),
            ("flow_label", self.flow_label.unwrap_or(0), u20::MASK),
        ];
        if let Some((name, value, most)) = ranges.into_iter().find(|(_, value, most)| value > most)
        {
            return Err(Error::over_limit(name, value.into(), most.into(), None));
        }
        if self.read_depth == Some(0) {
            return Err(Error::at_least("read_depth", 1));
        }
        let most = general.log_max_ra_res_qp().count().min(128);
        at_most("read_depth", self.read_depth.unwrap_or(1).into(), most, "log_max_ra_res_qp")?;

        let properties = transport.properties();
        caps.require(properties.feature)?;
        caps.require(Feature::LongMessages)?;
        if self.copies {
            caps.require(Feature::DmaCopy)?;
        }
        if self.replies_in_completions {
            caps.require(Feature::ScatterToCqe)?;
        }
        match properties.reliable {
            Some(reliable) if self.masked_atomics => caps.require(reliable.masked_atomics),
            Some(_) | None => Ok(()),
        }
    }

    /// The segments of the largest WQE, rounded up to whole blocks as far as the device allows.
    pub(super) fn max_segments(
        &self,
        caps: &Capabilities,
        transport: TransportKind,
    ) -> Result<usize> {
        let properties = transport.properties();
        let bytes = properties.max_wqe.read(caps.general().as_bytes()).unwrap_or(0);
        let most = (bytes as usize / SEGMENT_BYTES).min(SendRing::MAX_SEGMENTS);
        let address = properties.address_bytes / SEGMENT_BYTES;
        let reliable = properties.reliable.is_some();
        let header = 1 + address + usize::from(properties.writes);
        let atomic = if reliable { 2 + usize::from(self.masked_atomics) } else { 0 };
        let (inline, slices) = (Inline::segments_for(self.max_inline), self.send_slices.max(1));
        let key = if self.max_key_parts == 0 {
            0
        } else {
            Map::segments_for(self.max_key_parts.min(most))
        };

        let needed = header.saturating_add(inline.max(slices).max(atomic)).max(1 + key);
        // Posting takes one block for granted, and two where there is an address.
        let least = if address == 0 { BLOCK_SEGMENTS } else { 2 * BLOCK_SEGMENTS };
        let needed_bytes = (needed.max(least) as u64).saturating_mul(SEGMENT_BYTES as u64);
        at_most(
            "the largest WQE, in bytes,",
            needed_bytes,
            (most * SEGMENT_BYTES) as u64,
            properties.max_wqe.name(),
        )?;
        Ok(needed.max(header + inline + slices).next_multiple_of(BLOCK_SEGMENTS).min(most))
    }

    /// How many streams of a DC initiator run at once, and how many failed ones fail it.
    pub(super) fn streams(&self, caps: &Capabilities) -> Result<[Log2<u5>; 2]> {
        let Some(running) = self.streams else {
            return match self.failed_streams {
                None => Ok([log2(1); 2]),
                Some(_) => Err(Error::invalid("`failed_streams` needs `streams`")),
            };
        };
        caps.require(Feature::DcStreams)?;
        let [most, most_failed] = [
            caps.general().log_max_dci_stream_channels(),
            caps.general().log_max_dci_errored_streams(),
        ];
        let failed = self.failed_streams.unwrap_or(most_failed.count() as u32);
        if running < 2 {
            return Err(Error::at_least("streams", 2));
        } else if failed == 0 {
            return Err(Error::at_least("failed_streams", 1));
        }
        at_most("streams", running.into(), most.count(), "log_max_dci_stream_channels")?;
        at_most(
            "failed_streams",
            failed.into(),
            most_failed.count(),
            "log_max_dci_errored_streams",
        )?;
        Ok([running, failed].map(|count| log2(count.next_power_of_two())))
    }

    /// How many reads and atomics the responder serves at once: a power of two.
    pub(super) fn responder_depth(&self, caps: &Capabilities) -> u8 {
        let most = caps.general().log_max_ra_res_qp().count().min(16) as u8;
        self.read_depth.unwrap_or(most).next_power_of_two()
    }

    pub(super) fn atomic_mode(&self, caps: &Capabilities) -> AtomicMode {
        match (caps.supports(Feature::Atomics), self.masked_atomics) {
            (false, _) => AtomicMode::NONE,
            (true, false) => AtomicMode::IB_SPEC,
            (true, true) => AtomicMode::UP_TO_8B,
        }
    }

    /// The code of the shortest wait that is long enough, which is for ever if none is.
    pub(super) fn ack_timeout_code(&self) -> u5 {
        Ads::new().with_ack_wait(Pow2::at_least(self.ack_timeout)).ack_timeout()
    }

    pub(super) fn rnr_delay_code(&self) -> u5 {
        let enough = |&tens: &u32| Duration::from_micros(10) * tens >= self.rnr_delay;
        u5::new(RNR_DELAYS.iter().position(enough).map_or(0, |at| at as u8 + 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_code_comes_back_from_its_time() {
        for code in 0..32 {
            let (ack_timeout, rnr_delay) =
                (ack_timeout_of(code).unwrap(), rnr_delay_of(code).unwrap());
            let options = Options { ack_timeout, rnr_delay, ..Options::DEFAULT };
            let codes = (options.ack_timeout_code().value(), options.rnr_delay_code().value());
            assert_eq!(codes, (code, code));
        }
        assert_eq!((ack_timeout_of(32), rnr_delay_of(32)), (None, None));
    }

    #[test]
    fn times_round_up_to_infinibands_codes() {
        let codes = |time| {
            let options = Options { ack_timeout: time, rnr_delay: time, ..Options::DEFAULT };
            (options.ack_timeout_code().value(), options.rnr_delay_code().value())
        };
        assert_eq!(codes(Duration::ZERO), (1, 1));
        assert_eq!(codes(Duration::from_micros(640)), (8, 12));
        assert_eq!(codes(Duration::from_millis(67)), (14, 26));
        assert_eq!(codes(Duration::MAX), (0, 0));
        let default = Options::DEFAULT;
        assert_eq!(
            (default.ack_timeout_code().value(), default.rnr_delay_code().value()),
            (18, 13)
        );
    }
}
