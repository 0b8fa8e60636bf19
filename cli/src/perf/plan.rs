//! What is measured. The client's options decide, and travel to the server.

use anyhow::{Result, ensure};
use clap::ValueEnum;
use mlx5::{MAX_MESSAGE, Mtu};
use serde::{Deserialize, Serialize};

/// The largest size that `--all` goes to, as in perftest.
const LOG_LARGEST: u32 = 23;
/// Each latency is kept until the end.
pub(super) const MOST_SAMPLES: u64 = 50_000_000;
const MOST_QPS: u32 = 16_384;
const MOST_DEPTH: u32 = 1 << 15;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub(super) enum Test {
    #[value(aliases = ["write-bw", "ib_write_bw"])]
    WriteBw,
    #[value(aliases = ["write-lat", "ib_write_lat"])]
    WriteLat,
    #[value(aliases = ["read-bw", "ib_read_bw"])]
    ReadBw,
    #[value(aliases = ["read-lat", "ib_read_lat"])]
    ReadLat,
    #[value(aliases = ["send-bw", "ib_send_bw"])]
    SendBw,
    #[value(aliases = ["send-lat", "ib_send_lat"])]
    SendLat,
    #[value(aliases = ["atomic-bw", "ib_atomic_bw"])]
    AtomicBw,
    #[value(aliases = ["atomic-lat", "ib_atomic_lat"])]
    AtomicLat,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Verb {
    Write,
    Read,
    Send,
    Atomic,
}

impl Test {
    pub(super) fn verb(self) -> Verb {
        match self {
            Self::WriteBw | Self::WriteLat => Verb::Write,
            Self::ReadBw | Self::ReadLat => Verb::Read,
            Self::SendBw | Self::SendLat => Verb::Send,
            Self::AtomicBw | Self::AtomicLat => Verb::Atomic,
        }
    }

    pub(super) fn is_latency(self) -> bool {
        matches!(self, Self::WriteLat | Self::ReadLat | Self::SendLat | Self::AtomicLat)
    }

    /// Whether the server answers each message with one of its own.
    pub(super) fn is_ping_pong(self) -> bool {
        matches!(self, Self::WriteLat | Self::SendLat)
    }

    pub(super) fn name(self) -> String {
        self.to_possible_value().expect("no test is hidden").get_name().into()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[value(rename_all = "SCREAMING_SNAKE_CASE")]
pub(super) enum AtomicType {
    FetchAndAdd,
    CmpAndSwap,
}

#[derive(Debug, Clone, clap::Args, Serialize, Deserialize)]
pub(super) struct Plan {
    /// What to measure
    pub(super) test: Test,
    /// Bytes in a message, such as 4096 or 64K [default: 64K for bandwidth, 2 for latency; atomics
    /// always have 8]
    #[arg(short, long, value_parser = bytes)]
    size: Option<u64>,
    /// Every power of two from 2 bytes to 8 MiB
    #[arg(short, long, conflicts_with = "size")]
    all: bool,
    /// Messages for each size and QP
    #[arg(short = 'n', long, default_value_t = 1000)]
    pub(super) iters: u64,
    /// Run each size for this long instead
    #[arg(short = 'D', long, value_name = "SECONDS", conflicts_with = "iters")]
    pub(super) duration: Option<u32>,
    /// Queue pairs, for bandwidth
    #[arg(short, long, default_value_t = 1)]
    pub(super) qp: u32,
    /// Requests in flight on a QP
    #[arg(short, long, default_value_t = 128)]
    pub(super) tx_depth: u32,
    /// Receives posted on a QP
    #[arg(short, long, default_value_t = 512)]
    pub(super) rx_depth: u32,
    /// Ask for a completion with every Nth request; at most the tx depth counts
    #[arg(short = 'Q', long, default_value_t = 32, value_name = "N")]
    cq_mod: u32,
    /// Requests under one doorbell
    #[arg(short = 'l', long, alias = "post_list", default_value_t = 1, value_name = "N")]
    pub(super) post_list: u32,
    /// Put writes and sends of up to this size in the WQE [default: 220 for latency, else 0]
    #[arg(short = 'I', long, alias = "inline_size", value_name = "BYTES")]
    inline_size: Option<u16>,
    /// Reads and atomics that a QP serves at once
    #[arg(short, long, value_name = "N")]
    pub(super) outs: Option<u8>,
    /// 256, 512, 1024, 2048 or 4096 [default: the port's]
    #[arg(short, long)]
    mtu: Option<u32>,
    /// The atomic operation
    #[arg(
        short = 'A',
        long,
        alias = "atomic_type",
        default_value = "FETCH_AND_ADD",
        ignore_case = true
    )]
    pub(super) atomic_type: AtomicType,
    /// Sleep for completions instead of polling
    #[arg(short, long)]
    pub(super) events: bool,
}

/// As in perftest, K and M are powers of two.
fn bytes(text: &str) -> Result<u64, parse_size::Error> {
    parse_size::Config::new().with_binary().parse_size(text)
}

impl Plan {
    pub(super) fn check(&self) -> Result<()> {
        let most_iters = if self.test.is_latency() { MOST_SAMPLES } else { u32::MAX.into() };
        let ranges = [
            ("--size", self.size.unwrap_or(1), MAX_MESSAGE),
            ("--iters", self.iters, most_iters),
            ("--duration", self.duration.unwrap_or(1).into(), u32::MAX.into()),
            ("--qp", self.qp.into(), MOST_QPS.into()),
            ("--tx-depth", self.tx_depth.into(), MOST_DEPTH.into()),
            ("--rx-depth", self.rx_depth.into(), MOST_DEPTH.into()),
            ("--cq-mod", self.cq_mod.into(), MOST_DEPTH.into()),
            ("--outs", self.outs.unwrap_or(1).into(), 128),
            ("--post-list", self.post_list.into(), self.tx_depth.into()),
        ];
        for (option, value, most) in ranges {
            ensure!((1..=most).contains(&value), "{option} must be from 1 to {most}, not {value}");
        }
        let mtu = self.mtu().map(Mtu::bytes);
        ensure!(mtu == self.mtu, "--mtu must be 256, 512, 1024, 2048 or 4096");
        ensure!(self.qp == 1 || !self.test.is_latency(), "latency is measured on one QP");
        ensure!(
            self.test.verb() != Verb::Atomic || !self.all && self.size.is_none_or(|size| size == 8),
            "an atomic has 8 bytes; leave out --size and --all"
        );
        ensure!(
            !self.events || self.test != Test::WriteLat,
            "a write gives its target no completion, so write_lat cannot use --events"
        );
        Ok(())
    }

    /// In rising order.
    pub(super) fn sizes(&self) -> Vec<u64> {
        match self.test.verb() {
            Verb::Atomic => vec![8],
            _ if self.all => (1..=LOG_LARGEST).map(|log| 1 << log).collect(),
            _ => vec![self.size.unwrap_or(if self.test.is_latency() { 2 } else { 1 << 16 })],
        }
    }

    pub(super) fn mtu(&self) -> Option<Mtu> {
        self.mtu.and_then(Mtu::at_most)
    }

    pub(super) fn cq_mod(&self) -> u64 {
        self.cq_mod.min(self.tx_depth).into()
    }

    pub(super) fn inline_size(&self) -> usize {
        match self.test.verb() {
            Verb::Read | Verb::Atomic => 0,
            _ => self.inline_size.unwrap_or(if self.test.is_latency() { 220 } else { 0 }).into(),
        }
    }
}
