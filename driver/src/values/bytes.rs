//! The byte forms of endpoints and remote slices. `docs/connections.md` gives the formats.

use zerocopy::byteorder::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::values::{Endpoint, Error, Gid, Mtu, Placement, RemoteSlice, Result, TransportKind};

const VERSION: u8 = 1;
const TRANSPORTS: [TransportKind; 3] = [TransportKind::Rc, TransportKind::Ud, TransportKind::Dc];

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

/// What follows the tag and the version.
trait Body: FromBytes + IntoBytes + Immutable + Sized {
    const TAG: u8;
    const NAME: &str;

    fn framed(&self) -> Vec<u8> {
        [&[Self::TAG, VERSION], self.as_bytes()].concat()
    }

    fn unframe(bytes: &[u8]) -> Result<Self> {
        let why = match *bytes {
            [tag, VERSION, ref body @ ..] if tag == Self::TAG => {
                let Ok(body) = Self::read_from_bytes(body) else {
                    let (got, want) = (bytes.len(), 2 + size_of::<Self>());
                    return Err(Self::invalid(format!("it has {got} bytes, and not {want}")));
                };
                return Ok(body);
            }
            [tag, version, ..] if tag == Self::TAG => {
                format!("its format is version {version}, and this release reads {VERSION}")
            }
            _ => format!("it does not start with `{}` and a version", char::from(Self::TAG)),
        };
        Err(Self::invalid(why))
    }

    fn invalid(why: String) -> Error {
        Error::invalid(format!("not a valid {}: {why}", Self::NAME))
    }
}

impl Body for EndpointBytes {
    const TAG: u8 = b'E';
    const NAME: &str = "endpoint";
}

impl Body for RemoteSliceBytes {
    const TAG: u8 = b'R';
    const NAME: &str = "remote slice";
}

impl Endpoint {
    /// A form for sending or storing, which later releases read too.
    pub fn to_bytes(&self) -> Vec<u8> {
        EndpointBytes {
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
        }
        .framed()
    }

    /// Reads what [`Endpoint::to_bytes`] wrote, and checks every field.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let body = EndpointBytes::unframe(bytes)?;
        let unknown = |what, code| EndpointBytes::invalid(format!("{code} is no known {what}"));
        let transport = TRANSPORTS.into_iter().find(|&kind| kind as u8 == body.transport);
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
        };
        endpoint.check().map(|()| endpoint)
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
        .framed()
    }

    /// Reads what [`RemoteSlice::to_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let body = RemoteSliceBytes::unframe(bytes)?;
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
    fn damage_is_named() {
        let damaged = |at: usize, byte| {
            let mut bytes = ENDPOINT_V1.to_vec();
            bytes[at] = byte;
            Endpoint::from_bytes(&bytes).unwrap_err().to_string()
        };
        for (at, byte, cause) in [
            (0, b'R', "does not start with `E`"),
            (1, 2, "version 2"),
            (2, 3, "3 is no known transport"),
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
