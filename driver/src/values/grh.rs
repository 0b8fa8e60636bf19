//! The header that precedes a received datagram.

use std::net::Ipv4Addr;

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
    pub const BYTES: usize = 40;

    /// Reads the header of a received buffer, and gives the payload after it.
    pub fn split(buffer: &[u8]) -> Option<(Self, &[u8])> {
        let (header, payload) = buffer.split_first_chunk::<{ Self::BYTES }>()?;
        // An IPv4 header fills only the second half, and leaves the first as it was.
        let ipv4 = header.last_chunk::<20>()?;
        let (source, destination) = if ipv4[0] == 0x45 && (header[0] >> 4 != 6 || sums_up(ipv4)) {
            let gid = |at: usize| {
                Some(Ipv4Addr::from(*ipv4[at..].first_chunk()?).to_ipv6_mapped().octets())
            };
            (gid(12)?, gid(16)?)
        } else {
            (*header[8..].first_chunk()?, *header.last_chunk()?)
        };
        Some((Self { source: Gid(source), destination: Gid(destination) }, payload))
    }
}

/// Whether an IPv4 header's checksum is right.
fn sums_up(header: &[u8; 20]) -> bool {
    let words = header.as_chunks().0.iter().map(|&word| u32::from(u16::from_be_bytes(word)));
    words.sum::<u32>().is_multiple_of(0xffff)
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
