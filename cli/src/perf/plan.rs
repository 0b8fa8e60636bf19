//! What is measured. The client's options decide, and travel to the server.

use std::time::Duration;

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

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[value(rename_all = "UPPER")]
pub(super) enum Connection {
    Rc,
    Uc,
    Ud,
    Dc,
    Xrc,
}

impl Connection {
    pub(super) fn name(self) -> String {
        self.to_possible_value().expect("no transport is hidden").get_name().into()
    }

    fn has(self, verb: Verb) -> bool {
        match self {
            Self::Rc | Self::Dc | Self::Xrc => true,
            Self::Uc => matches!(verb, Verb::Send | Verb::Write),
            Self::Ud => verb == Verb::Send,
        }
    }
}

#[derive(Debug, Clone, clap::Args, Serialize, Deserialize)]
pub(super) struct Plan {
    /// What to measure
    pub(super) test: Test,
    /// The transport
    #[arg(short, long, default_value = "RC", ignore_case = true, value_name = "TRANSPORT")]
    pub(super) connection: Connection,
    /// Both ends send, and the figures are the sums of the two directions
    #[arg(short, long)]
    pub(super) bidirectional: bool,
    /// The server sends, and the client receives
    #[arg(long)]
    reversed: bool,
    /// Connect the QPs through the connection manager
    #[arg(short = 'R', long, alias = "rdma_cm")]
    pub(super) rdma_cm: bool,
    /// Bytes in a message, such as 4096 or 64K [default: 64K for bandwidth, 2 for latency; atomics
    /// always have 8]
    #[arg(short, long, value_parser = bytes)]
    size: Option<u64>,
    /// Every power of two from 2 bytes to 8 MiB
    #[arg(short, long)]
    all: bool,
    /// Messages for each size and QP
    #[arg(short = 'n', long, default_value_t = 1000)]
    pub(super) iters: u64,
    /// Run each size for this long instead
    #[arg(short = 'D', long, value_name = "SECONDS")]
    duration: Option<u32>,
    /// Leave this much at the start and at the end of the duration out of the figures
    #[arg(short = 'f', long, value_name = "SECONDS", default_value_t = 0)]
    margin: u32,
    /// Go on until interrupted, and print a row after each duration [default: 5 seconds]
    #[arg(long, alias = "run_infinitely")]
    pub(super) run_infinitely: bool,
    /// Send one window of messages before the clock starts
    #[arg(long, alias = "perform_warm_up")]
    pub(super) perform_warm_up: bool,
    /// Do not work out the peak bandwidth, and print 0 for it
    #[arg(short = 'N', long, alias = "noPeak")]
    no_peak: bool,
    /// Pause for this long after each message of a latency test
    #[arg(long, alias = "latency_gap", value_name = "MICROSECONDS", default_value_t = 0)]
    pub(super) latency_gap: u32,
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
    /// Put writes and sends of up to this size in the WQE [default: 0, but 220 for latency, or 150 on DC]
    #[arg(short = 'I', long, alias = "inline_size", value_name = "BYTES")]
    inline_size: Option<u16>,
    /// Reads and atomics that a QP serves at once
    #[arg(short, long, value_name = "N")]
    pub(super) outs: Option<u8>,
    /// 256, 512, 1024, 2048 or 4096 [default: the port's]
    #[arg(short, long)]
    mtu: Option<u32>,
    /// Send again after 4.096 µs × 2^N without an answer; 0 waits for ever [default: about a second]
    #[arg(short = 'u', long, value_name = "N")]
    pub(super) qp_timeout: Option<u8>,
    /// How often to send again before giving up [default: 7]
    #[arg(long, alias = "retry_count", value_name = "N")]
    pub(super) retry_count: Option<u8>,
    /// Let all QPs take their receives from one shared queue
    #[arg(long)]
    use_srq: bool,
    /// Put the messages in huge pages of 2 MiB
    #[arg(long, alias = "use_hugepages")]
    pub(super) use_hugepages: bool,
    /// Give each write an immediate value, so that it takes a receive
    #[arg(long, alias = "write_with_imm")]
    write_with_imm: bool,
    /// Give each send an immediate value
    #[arg(long, alias = "send_with_imm")]
    send_with_imm: bool,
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
            !self.events || self.test != Test::WriteLat || self.uses_receives(),
            "a write gives its target no completion, so write_lat cannot use --events"
        );
        ensure!(self.qp_timeout.is_none_or(|code| code < 32), "--qp-timeout must be from 0 to 31");
        ensure!(
            self.retry_count.is_none_or(|count| count < 8),
            "--retry_count must be from 0 to 7"
        );
        ensure!(self.latency_gap <= 1_000_000, "--latency_gap must be at most a second");
        ensure!(
            self.margin == 0
                || self.duration().is_some_and(|duration| 2 * self.margin() < duration),
            "--margin needs a --duration that is more than twice as long"
        );
        ensure!(
            !(self.all && self.run_infinitely),
            "--run_infinitely measures one size, not --all"
        );
        self.check_combination()
    }

    /// Whether the options suit the test and the transport.
    fn check_combination(&self) -> Result<()> {
        let (test, verb, transport) = (self.test.name(), self.test.verb(), self.connection.name());
        let is_latency = self.test.is_latency();
        ensure!(self.connection.has(verb), "{transport} has no such operation as {test} measures");
        ensure!(
            !self.rdma_cm || matches!(self.connection, Connection::Rc | Connection::Ud),
            "the connection manager serves RC and UD, so {transport} cannot use --rdma_cm"
        );
        for (is_given, option, suits) in [
            (self.bidirectional, "--bidirectional", !is_latency),
            (self.run_infinitely, "--run_infinitely", !is_latency),
            (self.perform_warm_up, "--perform_warm_up", !is_latency),
            (self.latency_gap > 0, "--latency_gap", is_latency),
            (self.write_with_imm, "--write_with_imm", verb == Verb::Write),
            (self.send_with_imm, "--send_with_imm", verb == Verb::Send),
            (self.use_srq, "--use-srq", self.uses_receives()),
        ] {
            ensure!(suits || !is_given, "{option} does not apply to {test}");
        }
        Ok(())
    }

    /// Whether this end sends the measured messages.
    pub(super) fn sends(&self, is_server: bool) -> bool {
        self.bidirectional || is_server == self.reversed
    }

    pub(super) fn has_immediate(&self) -> bool {
        self.write_with_imm || self.send_with_imm
    }

    /// Whether each message takes a receive at its target.
    pub(super) fn uses_receives(&self) -> bool {
        self.test.verb() == Verb::Send || self.write_with_imm
    }

    /// Whether an end has a shared receive queue. DC and XRC cannot do without one.
    pub(super) fn shares_receives(&self) -> bool {
        self.use_srq || matches!(self.connection, Connection::Dc | Connection::Xrc)
    }

    /// Whether messages may be dropped, in a way that their target can count.
    pub(super) fn may_lose_messages(&self) -> bool {
        self.uses_receives() && matches!(self.connection, Connection::Uc | Connection::Ud)
    }

    pub(super) fn has_peak(&self) -> bool {
        !self.no_peak && !self.run_infinitely
    }

    /// How long each size runs, if no count decides.
    pub(super) fn duration(&self) -> Option<Duration> {
        let seconds = self.duration.or(self.run_infinitely.then_some(5));
        seconds.map(|seconds| Duration::from_secs(seconds.into()))
    }

    pub(super) fn margin(&self) -> Duration {
        Duration::from_secs(self.margin.into())
    }

    /// In rising order. A UD message is one packet, so `mtu` cuts short the sizes that were not
    /// asked for by number.
    pub(super) fn sizes(&self, mtu: Mtu) -> Result<Vec<u64>> {
        let most = if self.connection == Connection::Ud { mtu.bytes().into() } else { MAX_MESSAGE };
        let usual = if self.test.is_latency() { 2 } else { 1 << 16 };
        let sizes = match self.test.verb() {
            Verb::Atomic => vec![8],
            _ if self.all => {
                (1..=LOG_LARGEST).map(|log| 1 << log).filter(|&size| size <= most).collect()
            }
            _ => vec![self.size.unwrap_or(most.min(usual))],
        };
        ensure!(
            sizes[0] <= most,
            "a UD message is one packet, so --size must be at most the MTU, {most}"
        );
        Ok(sizes)
    }

    pub(super) fn mtu(&self) -> Option<Mtu> {
        self.mtu.and_then(Mtu::at_most)
    }

    pub(super) fn cq_mod(&self) -> u64 {
        self.cq_mod.min(self.tx_depth).into()
    }

    pub(super) fn inline_size(&self) -> usize {
        let usual = match self.connection {
            _ if !self.test.is_latency() => 0,
            // A DC request has less room, and holds an address too.
            Connection::Dc => 150,
            _ => 220,
        };
        match self.test.verb() {
            Verb::Read | Verb::Atomic => 0,
            _ => self.inline_size.unwrap_or(usual).into(),
        }
    }
}
