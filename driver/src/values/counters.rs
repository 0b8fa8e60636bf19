//! What a device has counted.

use mlx5_prm::{QueryQCounterOut, QueryVportCounterOut, TrafficCounter};

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// What has happened to some queues: those of a [`CounterSet`](crate::CounterSet), or all
        /// the others of a port.
        ///
        /// The counters have the names that Linux gives them in `hw_counters`. Each wraps at 2^32.
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub struct Counters {
            $($(#[$doc])* pub $name: u32,)*
        }

        impl Counters {
            /// What has been counted from `earlier` to these.
            #[must_use]
            pub fn since(&self, earlier: &Self) -> Self {
                Self { $($name: self.$name.wrapping_sub(earlier.$name),)* }
            }

            /// Each counter's name and value.
            pub fn iter(&self) -> impl Iterator<Item = (&'static str, u32)> + use<> {
                [$((stringify!($name), self.$name),)*].into_iter()
            }

            pub(crate) fn of(answer: &QueryQCounterOut) -> Self {
                Self { $($name: answer.$name(),)* }
            }

            pub(crate) fn by_name<E>(
                read: impl Fn(&str) -> Result<u32, E>,
            ) -> Result<Self, E> {
                Ok(Self { $($name: read(stringify!($name))?,)* })
            }
        }
    };
}

counters! {
    /// A queue sent again because no acknowledgement came in time.
    local_ack_timeout_err,
    /// A queue sent again because its peer reported a gap in the packets.
    packet_seq_err,
    /// A queue sent again because the reply to a read or an atomic was missing.
    implied_nak_seq_err,
    /// A queue sent again because its peer had no receive posted, and answered with an RNR NAK.
    rnr_nak_retry_err,
    /// A queue noticed a gap in the packets that it received.
    out_of_sequence,
    /// A queue received a packet that it had already had.
    duplicate_request,
    /// A message found no receive. A datagram is then dropped, and any other is sent again.
    out_of_buffer,
    /// A request completed with an error or a flush.
    req_cqe_error,
    /// A receive completed with an error or a flush.
    resp_cqe_error,
    /// Writes that peers made.
    rx_write_requests,
    /// Reads that peers made.
    rx_read_requests,
    /// Atomics that peers made.
    rx_atomic_requests,
}

impl Counters {
    /// How often the queues have sent again, for any of the four reasons.
    pub fn retries(&self) -> u64 {
        let lost = [self.local_ack_timeout_err, self.packet_seq_err, self.implied_nak_seq_err];
        lost.into_iter().chain([self.rnr_nak_retry_err]).map(u64::from).sum()
    }
}

/// What has crossed a port; see [`Device::counters`](crate::Device::counters).
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct PortCounters {
    /// RDMA packets that it sent, acknowledgements included.
    pub sent_packets: u64,
    /// Their bytes, with headers.
    pub sent_bytes: u64,
    /// RDMA packets that it received.
    pub received_packets: u64,
    /// Their bytes, with headers.
    pub received_bytes: u64,
    /// Packets that it dropped instead of sending them.
    pub send_errors: u64,
    /// Packets that it dropped as they arrived.
    pub receive_errors: u64,
    /// Those of its queues that have no [`CounterSet`](crate::CounterSet).
    pub queues: Counters,
}

impl PortCounters {
    pub(crate) fn new(port: &QueryVportCounterOut, queues: Counters) -> Self {
        let sent = [port.transmitted_ib_unicast(), port.transmitted_ib_multicast()];
        let received = [port.received_ib_unicast(), port.received_ib_multicast()];
        let sum = |[unicast, multicast]: [&TrafficCounter; 2], of: fn(&TrafficCounter) -> u64| {
            of(unicast).wrapping_add(of(multicast))
        };
        Self {
            sent_packets: sum(sent, TrafficCounter::packets),
            sent_bytes: sum(sent, TrafficCounter::octets),
            received_packets: sum(received, TrafficCounter::packets),
            received_bytes: sum(received, TrafficCounter::octets),
            send_errors: port.transmit_errors().packets(),
            receive_errors: port.received_errors().packets(),
            queues,
        }
    }
}
