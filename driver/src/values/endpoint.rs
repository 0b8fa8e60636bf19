//! What a peer needs to know to reach a queue pair.

use std::num::NonZeroU64;

use super::{Placement, TransportKind};
use crate::values::{Error, Gid, LocalAddress, Mtu, PeerKey, RemoteSlice, Result};

/// The description of a queue pair or DC target that its peers need. Send it to them by any
/// means, for example as [`Endpoint::to_bytes`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Endpoint {
    /// What kind of queue it is.
    pub transport: TransportKind,
    /// The QP or DC target number; 24 bits.
    pub number: u32,
    /// RC, UC and XRC: the sequence number of the first packet that it sends; 24 bits.
    pub psn: u32,
    /// UD: the Q_Key, 32 bits. DC: the access key.
    pub key: u64,
    /// The port's local identifier; 0 on Ethernet.
    pub lid: u16,
    /// The port's global identifier; may be zeros within an InfiniBand subnet.
    pub gid: Gid,
    /// The port's MAC address. A device that has a kernel driver asks the kernel instead.
    pub mac: [u8; 6],
    /// The largest packet that it takes. A connection uses the smaller of its two ends'.
    pub mtu: Mtu,
    /// RC and XRC: how many reads and atomics it serves at once; at least 1.
    pub read_depth: u8,
    /// How far it reorders the data that it receives.
    pub placement: Placement,
    /// RC, XRC and DC: whether its card has only relaxed keys, so that writes to it may pass each other
    /// unless they ask for strong ordering. Set it too for a peer on another stack that registers
    /// with relaxed ordering and hands out that one key.
    pub relaxed_only: bool,
    /// Of a DC target that has only relaxed keys.
    pub(crate) flush_word: Option<FlushWord>,
}

/// A word of a target's that any initiator may read, to push its earlier writes into memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct FlushWord {
    pub(super) address: NonZeroU64,
    pub(super) key: u32,
}

impl FlushWord {
    pub(crate) const BYTES: usize = 8;

    pub(crate) fn at(word: RemoteSlice) -> Option<Self> {
        Some(Self { address: NonZeroU64::new(word.address)?, key: word.key })
    }

    pub(crate) fn remote(self) -> RemoteSlice {
        RemoteSlice::new(self.address.get(), Self::BYTES as u64, self.key)
    }
}

impl Endpoint {
    /// Starts the description of a peer that runs another stack, such as verbs. Fill in the rest.
    ///
    /// Its `read_depth` starts at 1, which every peer that serves reads can take, but which lets
    /// only one read be in progress. Raise it to the peer's `max_dest_rd_atomic`, or connect with
    /// [`ConnectOptions::read_depth`](crate::ConnectOptions::read_depth).
    ///
    /// ```
    /// use mlx5::{Endpoint, Mtu, TransportKind};
    ///
    /// let mut peer = Endpoint::new(TransportKind::Rc, 0x1a4, Mtu::Bytes1024);
    /// peer.lid = 7;
    /// peer.psn = 0x5ac3e1;
    /// ```
    pub fn new(transport: TransportKind, number: u32, mtu: Mtu) -> Self {
        Self {
            transport,
            number,
            psn: 0,
            key: 0,
            lid: 0,
            gid: Gid::default(),
            mac: [0; 6],
            mtu,
            read_depth: 1,
            placement: Placement::InOrder,
            relaxed_only: false,
            flush_word: None,
        }
    }

    pub(crate) fn at(local: &LocalAddress, transport: TransportKind, number: u32) -> Self {
        Self {
            lid: local.lid,
            gid: local.gid,
            mac: local.mac,
            ..Self::new(transport, number, local.mtu)
        }
    }

    /// Checks the ranges of the fields.
    pub(crate) fn check(&self) -> Result<()> {
        let key_bits = match self.transport.properties().key {
            PeerKey::Queue => u32::BITS,
            PeerKey::Access | PeerKey::Unused => u64::BITS,
        };
        let fields = [
            ("number", self.number.into(), 24),
            ("psn", self.psn.into(), 24),
            ("key", self.key, key_bits),
        ];
        for (name, value, bits) in fields {
            if u64::BITS - u64::leading_zeros(value) > bits {
                let why = format!("the endpoint's {name}, {value:#x}, does not fit in {bits} bits");
                return Err(Error::invalid(why));
            }
        }
        if self.read_depth == 0 {
            return Err(Error::invalid("the endpoint's read_depth is 0; the least is 1"));
        }
        Ok(())
    }

    /// Checks the fields, and that a queue of kind `transport` can talk to it.
    pub(crate) fn check_for(&self, transport: TransportKind) -> Result<()> {
        if self.transport != transport {
            let found = self.transport;
            return Err(Error::invalid(format!("{transport} cannot reach an endpoint of {found}")));
        }
        self.check()
    }
}
