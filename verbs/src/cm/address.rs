//! Socket addresses in C's form, and what the host knows of them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};

use mlx5::Gid;
use rustix::net::SocketAddrAny;

use super::abi::sockaddr;
use crate::abi::ibv_gid;
use crate::boundary::{Errno, Result, given, lacks};

/// Reads an address. It is `None` if the pointer is null or the address has no family.
///
/// # Safety
///
/// `address` is null, or points to an address of the size that its family has.
pub(super) unsafe fn read(address: *const sockaddr) -> Result<Option<SocketAddr>> {
    if address.is_null() {
        return Ok(None);
    }
    // SAFETY: as the caller promises.
    unsafe {
        Ok(Some(match i32::from(address.read_unaligned().sa_family) {
            libc::AF_UNSPEC => return Ok(None),
            libc::AF_INET => {
                let v4 = address.cast::<libc::sockaddr_in>().read_unaligned();
                (v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into()
            }
            libc::AF_INET6 => {
                let v6 = address.cast::<libc::sockaddr_in6>().read_unaligned();
                let (ip, port) = (v6.sin6_addr.s6_addr.into(), u16::from_be(v6.sin6_port));
                SocketAddrV6::new(ip, port, 0, v6.sin6_scope_id).into()
            }
            libc::AF_IB => return Err(lacks("addresses of the family AF_IB")),
            _ => return Err(Errno::INVAL.into()),
        }))
    }
}

/// As [`read`], for an address that must be there.
///
/// # Safety
///
/// As there.
pub(super) unsafe fn required(address: *const sockaddr) -> Result<SocketAddr> {
    // SAFETY: as the caller promises.
    given(unsafe { read(address) }?)
}

pub(super) fn write(address: SocketAddr, place: &mut libc::sockaddr_storage) {
    let encoded = SocketAddrAny::from(address);
    // SAFETY: the storage is plain data, with room for any address.
    unsafe {
        *place = std::mem::zeroed();
        let bytes = std::ptr::from_mut(place).cast::<u8>();
        bytes.copy_from_nonoverlapping(encoded.as_ptr().cast(), encoded.addr_len() as usize);
    }
}

pub(super) fn c_gid(gid: Gid) -> ibv_gid {
    ibv_gid { raw: gid.0, ..Default::default() }
}

/// The address of the same family that stands for all.
pub(super) fn unspecified(like: IpAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// Whether `address` names this machine as a whole. The rest of 127.0.0.0/8 is left for models.
pub(super) fn is_this_machine(mut address: SocketAddr) -> bool {
    address.set_port(0);
    match address.ip().to_canonical() {
        ip if ip.is_multicast() => false,
        IpAddr::V4(ip) if ip.is_loopback() => ip.octets()[1] == 0,
        ip => ip.is_loopback() || ip.is_unspecified() || UdpSocket::bind(address).is_ok(),
    }
}

/// The address that the host's routes choose for reaching `peer`. No packet is sent.
pub(super) fn source_towards(peer: SocketAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind((unspecified(peer.ip()), 0)).ok()?;
    socket.connect(peer).ok()?;
    Some(socket.local_addr().ok()?.ip().to_canonical())
}
