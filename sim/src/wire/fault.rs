//! Faults of a function's link.

use std::time::Duration;

use fastrand::Rng;
use mlx5_prm::Ipv4Header;

use super::packet::Packet;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Effect {
    Drop,
    Duplicate,
    Delay(Duration),
    Corrupt,
}

/// Something that happens to packets on a function's link, in either direction; see
/// [`Function::add_link_fault`](crate::Function::add_link_fault).
///
/// Unless told otherwise, a fault strikes the next packet and no other.
///
/// ```
/// use mlx5_sim::LinkFault;
///
/// let cut_at_packet_7 = LinkFault::drop().after(7).repeated();
/// let no_acknowledgements = LinkFault::drop().only_responses().repeated();
/// let lossy = LinkFault::drop().one_in(100);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct LinkFault {
    effect: Effect,
    only_responses: bool,
    spared_dscp: Option<u8>,
    spared: u64,
    /// If the fault repeats, it strikes one packet in this many.
    odds: Option<u32>,
}

impl LinkFault {
    fn new(effect: Effect) -> Self {
        Self { effect, only_responses: false, spared_dscp: None, spared: 0, odds: None }
    }

    /// The packet is lost.
    pub fn drop() -> Self {
        Self::new(Effect::Drop)
    }

    /// The packet arrives twice.
    pub fn duplicate() -> Self {
        Self::new(Effect::Duplicate)
    }

    /// The packet is late, and others overtake it. From 2^32 seconds on, it never arrives.
    pub fn delay(by: Duration) -> Self {
        Self::new(Effect::Delay(by))
    }

    /// One byte of the payload changes, and no checksum notices. Packets with no payload neither
    /// suffer nor count.
    pub fn corrupt() -> Self {
        Self::new(Effect::Corrupt)
    }

    /// Only acknowledgements and the replies to reads and atomics suffer and count.
    pub fn only_responses(self) -> Self {
        Self { only_responses: true, ..self }
    }

    /// Packets with this DSCP neither suffer nor count, as in a network where only that one is
    /// lossless. Use it on the sender's link, as a packet from a socket has lost its DSCP.
    pub fn except_dscp(self, dscp: u8) -> Self {
        Self { spared_dscp: Some(dscp), ..self }
    }

    /// Spares this many packets first.
    pub fn after(self, packets: u64) -> Self {
        Self { spared: packets, ..self }
    }

    /// Strikes every packet from then on.
    pub fn repeated(self) -> Self {
        self.one_in(1)
    }

    /// Strikes one packet in `packets` from then on, as the fabric's seed decides; none if 0.
    pub fn one_in(self, packets: u32) -> Self {
        Self { odds: Some(packets), ..self }
    }

    fn strikes(&mut self, packet: &Packet, rng: &mut Rng) -> bool {
        let empty = matches!(self.effect, Effect::Corrupt) && packet.payload.is_empty();
        let class = packet.route.global.map_or(0, |global| global.traffic_class);
        let dscp = Ipv4Header::new().with_traffic_class(class).dscp().value();
        if empty
            || self.spared_dscp == Some(dscp)
            || self.only_responses && !packet.body.is_response()
        {
            return false;
        }
        if let Some(spared) = self.spared.checked_sub(1) {
            self.spared = spared;
            return false;
        }
        self.odds.is_none_or(|odds| odds > 0 && rng.u32(..odds) == 0)
    }
}

/// What has crossed a function's link; see [`Function::traffic`](crate::Function::traffic).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Packets in both directions, whatever became of them. One to the function itself counts once.
    pub packets: u64,
    /// How often a [`LinkFault`] has struck.
    pub faults: u64,
    /// UDP datagrams that were dropped as malformed, or as coming from a forbidden address.
    pub bad_datagrams: u64,
}

/// What links have done to a packet.
#[derive(Clone, Copy, Default)]
pub(crate) struct Fate {
    pub(crate) lost: bool,
    pub(crate) duplicated: bool,
    pub(crate) delay: Duration,
}

#[derive(Default)]
pub(crate) struct Link {
    pub(crate) faults: Vec<LinkFault>,
    pub(crate) traffic: Traffic,
}

impl Link {
    pub(crate) fn carry(&mut self, packet: &mut Packet, fate: &mut Fate, rng: &mut Rng) {
        if fate.lost {
            return;
        }
        self.traffic.packets += 1;
        self.faults.retain_mut(|fault| {
            if !fault.strikes(packet, rng) {
                return true;
            }
            self.traffic.faults += 1;
            match fault.effect {
                Effect::Drop => fate.lost = true,
                Effect::Duplicate => fate.duplicated = true,
                Effect::Delay(by) => fate.delay = fate.delay.saturating_add(by),
                Effect::Corrupt => {
                    let at = rng.usize(..packet.payload.len());
                    packet.payload[at] ^= rng.u8(1..);
                }
            }
            fault.odds.is_some()
        });
    }
}
