//! The byte forms of endpoints and remote slices. `docs/connections.md` gives the formats.

use zerocopy::byteorder::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::values::{
    Endpoint, Error, FlushWord, Gid, Mtu, Placement, RemoteSlice, Result, TransportKind,
};

/// What version 2 of an endpoint adds at the end. Version 1 stands for all zeros, and is always
/// written for that.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct EndpointTail {
    flags: u8,
    /// Both are 0 if there is no such word.
    flush_address: U64,
    flush_key: U32,
}

#[bitfield_struct::bitfield(u8)]
struct EndpointFlags {
    relaxed_only: bool,
    #[bits(7)]
    unknown: u8,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct EndpointBytes {
    transport: u8,
    mtu: u8,
    read_depth: u8,
    placement: u8,
    lid: U16,
    number: U32,
    psn: U32,
    key: U64,
    gid: [u8; 16],
    mac: [u8; 6],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RemoteSliceBytes {
    address: U64,
    len: U64,
    key: U32,
    strict_key: U32,
}

/// What follows the tag and the version, in every version.
trait Body: FromBytes + IntoBytes + Immutable + Sized {
    const TAG: u8;
    const NAME: &str;
    /// How many more bytes follow it in each version, from 1 on.
    const TAILS: &[usize];

    fn framed(&self, version: u8, tail: &[u8]) -> Vec<u8> {
        [&[Self::TAG, version], self.as_bytes(), tail].concat()
    }

    fn unframe(bytes: &[u8]) -> Result<(Self, &[u8])> {
        let Some(([_, version], rest)) =
            bytes.split_first_chunk().filter(|_| bytes[0] == Self::TAG)
        else {
            let tag = char::from(Self::TAG);
            return Err(Self::invalid(format!("it does not start with `{tag}` and a version")));
        };
        let Some(&tail_len) = Self::TAILS.get(usize::from(*version).wrapping_sub(1)) else {
            return Err(Self::invalid(format!(
                "its format is version {version}, and the latest that this release reads is {}",
                Self::TAILS.len()
            )));
        };
        Self::read_from_prefix(rest).ok().filter(|(_, tail)| tail.len() == tail_len).ok_or_else(
            || {
                let (got, want) = (bytes.len(), 2 + size_of::<Self>() + tail_len);
                Self::invalid(format!("it has {got} bytes, and not {want}"))
            },
        )
    }

    fn invalid(why: String) -> Error {
        Error::malformed(Self::NAME, why)
    }
}

impl Body for EndpointBytes {
    const TAG: u8 = b'E';
    const NAME: &str = "endpoint";
    const TAILS: &[usize] = &[0, size_of::<EndpointTail>()];
}

impl Body for RemoteSliceBytes {
    const TAG: u8 = b'R';
    const NAME: &str = "remote slice";
    const TAILS: &[usize] = &[0];
}

impl Endpoint {
    /// A form for sending or storing, which later releases read too. It is the oldest version
    /// that can say everything, so that as many earlier releases read it as can.
    pub fn to_bytes(&self) -> Vec<u8> {
        let body = EndpointBytes {
            transport: self.transport as u8,
            mtu: self.mtu as u8,
            read_depth: self.read_depth,
            placement: self.placement as u8,
            lid: self.lid.into(),
            number: self.number.into(),
            psn: self.psn.into(),
            key: self.key.into(),
            gid: self.gid.0,
            mac: self.mac,
        };
        let word = self.flush_word.map_or(RemoteSlice::new(0, 0, 0), FlushWord::remote);
        let tail = EndpointTail {
            flags: EndpointFlags::new().with_relaxed_only(self.relaxed_only).into_bits(),
            flush_address: word.address.into(),
            flush_key: word.key.into(),
        };
        if self.relaxed_only { body.framed(2, tail.as_bytes()) } else { body.framed(1, &[]) }
    }

    /// Reads what [`Endpoint::to_bytes`] wrote, and checks every field.
    ///
    /// # Errors
    ///
    /// [`InvalidData`](crate::ErrorKind::InvalidData) if the bytes are not an endpoint, are of a
    /// later version, or have a field out of range.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let (body, tail) = EndpointBytes::unframe(bytes)?;
        let unknown = |what, code| EndpointBytes::invalid(format!("{code} is no known {what}"));
        let added = EndpointTail::read_from_bytes(tail).unwrap_or_default();
        let flags = EndpointFlags::from_bits(added.flags);
        if flags.unknown() != 0 || (added.flags == 0 && !tail.is_empty()) {
            return Err(unknown("set of flags", added.flags));
        }
        let (address, key) = (added.flush_address.get(), added.flush_key.get());
        let flush_word = FlushWord::at(RemoteSlice::new(address, 0, key));
        if flush_word.is_none() && key != 0 {
            return Err(EndpointBytes::invalid(
                "it has a key to flush with, but no address".into(),
            ));
        }
        let transport = TransportKind::from_code(body.transport);
        let endpoint = Self {
            transport: transport.ok_or_else(|| unknown("transport", body.transport))?,
            number: body.number.get(),
            psn: body.psn.get(),
            key: body.key.get(),
            lid: body.lid.get(),
            gid: Gid(body.gid),
            mac: body.mac,
            mtu: Mtu::from_code(body.mtu.into()).ok_or_else(|| unknown("MTU", body.mtu))?,
            read_depth: body.read_depth,
            placement: Placement::from_code(body.placement)
                .ok_or_else(|| unknown("placement", body.placement))?,
            relaxed_only: flags.relaxed_only(),
            flush_word,
        };
        endpoint.check().map(|()| endpoint).map_err(|why| EndpointBytes::invalid(why.to_string()))
    }
}

impl RemoteSlice {
    /// A form for sending or storing, which later releases read too.
    pub fn to_bytes(&self) -> Vec<u8> {
        RemoteSliceBytes {
            address: self.address.into(),
            len: self.len.into(),
            key: self.key.into(),
            strict_key: self.strict_key.into(),
        }
        .framed(1, &[])
    }

    /// Reads what [`RemoteSlice::to_bytes`] wrote.
    ///
    /// # Errors
    ///
    /// [`InvalidData`](crate::ErrorKind::InvalidData) if the bytes are not a remote slice, are of a
    /// later version, or describe a range that passes the end of the address space.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let (body, _) = RemoteSliceBytes::unframe(bytes)?;
        let (address, len) = (body.address.get(), body.len.get());
        if address.checked_add(len.saturating_sub(1)).is_none() {
            let why = format!("{len} bytes at {address:#x} pass the end of the address space");
            return Err(RemoteSliceBytes::invalid(why));
        }
        Ok(Self { address, len, key: body.key.get(), strict_key: body.strict_key.get() })
    }
}

/// Serde sees the byte form, so that it has the same versioning and the same checks.
#[cfg(feature = "serde")]
macro_rules! serde_as_bytes {
    ($($type:ty),*) => {$(
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                self.to_bytes().serialize(serializer)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                Self::from_bytes(&Vec::deserialize(deserializer)?).map_err(serde::de::Error::custom)
            }
        }
    )*};
}

#[cfg(feature = "serde")]
serde_as_bytes!(Endpoint, RemoteSlice);

#[cfg(test)]
mod tests {
    use super::*;

    const ENDPOINT_V1: &[u8] = b"E\x01\x02\x03\x10\x01\x00\x07\x00\x12\x34\x56\x00\xab\xcd\xef\
        \x01\x02\x03\x04\x05\x06\x07\x08gggggggggggggggg\x02\0\0\0\0\x09";
    const REMOTE_V1: &[u8] = b"R\x01\x10\0\0\0\0\0\x20\0\0\0\0\x01\0\0\0\0\0\0\x11\x01\0\0\x12\x02";

    #[test]
    fn version_1_reads_and_writes_back() {
        let endpoint = Endpoint {
            psn: 0xab_cdef,
            key: 0x0102_0304_0506_0708,
            lid: 7,
            gid: Gid([b'g'; 16]),
            mac: [2, 0, 0, 0, 0, 9],
            read_depth: 16,
            placement: Placement::ReadsAndWrites,
            ..Endpoint::new(TransportKind::Dc, 0x12_3456, Mtu::Bytes1024)
        };
        assert_eq!(Endpoint::from_bytes(ENDPOINT_V1).unwrap(), endpoint);
        assert_eq!(endpoint.to_bytes(), ENDPOINT_V1);

        let remote = RemoteSlice {
            address: 1 << 60 | 0x2000,
            len: 1 << 32,
            key: 0x1101,
            strict_key: 0x1202,
        };
        assert_eq!(RemoteSlice::from_bytes(REMOTE_V1).unwrap(), remote);
        assert_eq!(remote.to_bytes(), REMOTE_V1);
    }

    #[test]
    fn later_transports_and_groups_take_version_1() {
        let group = Endpoint::group(Gid([0xff; 16]), 0xc001);
        let [uc, xrc] = [TransportKind::Uc, TransportKind::Xrc]
            .map(|kind| Endpoint::new(kind, 9, Mtu::Bytes512));
        for (endpoint, start) in [(group, b"E\x01\x01"), (uc, b"E\x01\x03"), (xrc, b"E\x01\x04")] {
            let bytes = endpoint.to_bytes();
            assert_eq!((&bytes[..3], bytes.len()), (&start[..], ENDPOINT_V1.len()));
            assert_eq!(Endpoint::from_bytes(&bytes).unwrap(), endpoint);
        }
    }

    #[test]
    fn only_a_relaxed_only_endpoint_takes_version_2() {
        let version_2 = |flags| [b"E\x02", &ENDPOINT_V1[2..], &[flags], &[0; 12]].concat();
        let endpoint =
            Endpoint { relaxed_only: true, ..Endpoint::from_bytes(ENDPOINT_V1).unwrap() };
        assert_eq!(endpoint.to_bytes(), version_2(1));
        assert_eq!(Endpoint::from_bytes(&version_2(1)).unwrap(), endpoint);
        let flush_word = FlushWord::at(RemoteSlice::new(1 << 60, 8, 0x1101));
        let with_word = [&version_2(1)[..47], b"\x10\0\0\0\0\0\0\0\0\0\x11\x01"].concat();
        assert_eq!(Endpoint { flush_word, ..endpoint }.to_bytes(), with_word);
        assert_eq!(Endpoint::from_bytes(&with_word).unwrap().flush_word, flush_word);
        for flags in [0, 2, 0x81] {
            let error = Endpoint::from_bytes(&version_2(flags)).unwrap_err();
            assert_eq!(error.kind(), crate::values::ErrorKind::InvalidData, "{error}");
        }
    }

    #[test]
    fn damage_is_named() {
        let damaged = |at: usize, byte| {
            let mut bytes = ENDPOINT_V1.to_vec();
            bytes[at] = byte;
            Endpoint::from_bytes(&bytes).unwrap_err().to_string()
        };
        for (at, byte, cause) in [
            (0, b'R', "does not start with `E`"),
            (1, 3, "version 3"),
            (1, 0, "version 0"),
            (1, 2, "46 bytes, and not 59"),
            (2, 9, "9 is no known transport"),
            (2, 1, "key, 0x102030405060708, does not fit in 32 bits"),
            (3, 6, "6 is no known MTU"),
            (4, 0, "read_depth is 0"),
            (5, 3, "3 is no known placement"),
            (8, 1, "number, 0x1123456"),
            (12, 1, "psn, 0x1abcdef"),
        ] {
            assert!(damaged(at, byte).contains(cause), "{}", damaged(at, byte));
        }
        for len in 0..ENDPOINT_V1.len() {
            assert!(Endpoint::from_bytes(&ENDPOINT_V1[..len]).is_err());
        }
        let wraps = RemoteSlice::new(u64::MAX, 2, 0).to_bytes();
        assert!(RemoteSlice::from_bytes(&wraps).unwrap_err().to_string().contains("pass the end"));
    }

    #[test]
    #[cfg(feature = "serde")]
    fn serde_carries_the_byte_form() {
        let endpoint = Endpoint::from_bytes(ENDPOINT_V1).unwrap();
        let json = serde_json::to_string(&endpoint).unwrap();
        assert_eq!(json, serde_json::to_string(ENDPOINT_V1).unwrap());
        assert_eq!(serde_json::from_str::<Endpoint>(&json).unwrap(), endpoint);
        assert!(serde_json::from_str::<RemoteSlice>(&json).is_err());
    }
}
