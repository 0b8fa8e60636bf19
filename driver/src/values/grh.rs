//! The header that precedes a received datagram.

use std::net::Ipv4Addr;

use mlx5_prm::zerocopy::FromBytes;
use mlx5_prm::{DatagramPrefix, Ipv4Header};

use crate::values::Gid;

/// The addresses in the first [`Grh::BYTES`] of a UD receive: a global route header or, on RoCE v2,
/// an IP header. They are valid only if [`Sender::has_grh`](crate::Sender::has_grh).
///
/// ```
/// use mlx5::Grh;
///
/// fn show(buffer: &[u8]) {
///     if let Some((header, payload)) = Grh::split(buffer) {
///         println!("{} bytes from {}", payload.len(), header.source);
///     }
/// }
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Grh {
    /// The sender's port.
    pub source: Gid,
    /// The receiver's port.
    pub destination: Gid,
}

impl Grh {
    /// The room that it takes, whether or not the packet had one.
    pub const BYTES: usize = DatagramPrefix::BYTES;

    /// Reads the header of a received buffer, and gives the payload after it.
    pub fn split(buffer: &[u8]) -> Option<(Self, &[u8])> {
        let (prefix, payload) = DatagramPrefix::ref_from_prefix(buffer).ok()?;
        let (global, ipv4) = (prefix.global(), prefix.ipv4());
        let may_be_ipv4 = ipv4.version().value() == 4
            && ipv4.header_length().get().get() == Ipv4Header::BYTES as u64;
        // What an IPv4 header leaves unwritten may still hold an earlier global one.
        let addresses = if may_be_ipv4 && (global.version().value() != 6 || sums_up(ipv4)) {
            [ipv4.source(), ipv4.destination()]
                .map(|ip| Ipv4Addr::from(ip).to_ipv6_mapped().octets())
        } else {
            [global.source(), global.destination()]
        };
        let [source, destination] = addresses.map(Gid);
        Some((Self { source, destination }, payload))
    }
}

/// Whether an IPv4 header's checksum is right.
fn sums_up(header: &Ipv4Header) -> bool {
    let words = (0..Ipv4Header::WORDS.count()).map(|index| u32::from(header.words(index)));
    words.sum::<u32>().is_multiple_of(u16::MAX.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const IPV4: &[u8] =
        b"\x45\x00\x00\x73\x00\x00\x40\x00\x40\x11\xb8\x61\xc0\xa8\x00\x01\xc0\xa8\x00\xc7";

    #[test]
    fn ipv4_is_found_whatever_the_first_half_holds() {
        for stale in [0x00, 0x60] {
            let buffer = [&[stale; 20], IPV4, b"data"].concat();
            let (header, payload) = Grh::split(&buffer).unwrap();
            assert_eq!(header.source.to_string(), "::ffff:192.168.0.1");
            assert_eq!(
                (&*header.destination.to_string(), payload),
                ("::ffff:192.168.0.199", &b"data"[..])
            );
        }
    }

    #[test]
    fn a_gid_that_starts_like_ipv4_is_still_a_gid() {
        let buffer = [&[0x60; 8][..], &[0x45; 16], &[7; 16]].concat();
        let (header, _) = Grh::split(&buffer).unwrap();
        assert_eq!((header.source, header.destination), (Gid([0x45; 16]), Gid([7; 16])));
        assert_eq!(Grh::split(&buffer[..39]), None);
    }
}
