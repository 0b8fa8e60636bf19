//! Multicast groups. On RoCE a group's GID is its IP address, so joining asks nobody.

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;

use mlx5::Gid;
use mlx5::cm::external::Space;

use super::events::completed;
use super::{call, status};
use crate::boundary::{Errno, Result, given, lacks, require};
use crate::cm::abi::*;
use crate::cm::address::{self, c_gid};
use crate::cm::channel::{Key, News};
use crate::cm::id::Group;
use crate::cm::state;
use crate::exports::ibv_detach_mcast;

fn join(id: *mut rdma_cm_id, address: SocketAddr, receives: bool, context: usize) -> Result {
    let (mut state, gid) = (state::lock(), Gid::from(address.ip()));
    let member = state.id(id)?;
    require(member.space == Space::Datagrams, "only an id in RDMA_PS_UDP can join a group")?;
    if !member.placed()?.is_ethernet() {
        return Err(lacks("joining a group on InfiniBand, which takes the subnet administrator"));
    }
    require(
        address.ip().to_canonical().is_multicast(),
        format_args!("{} is no multicast address", address.ip()),
    )?;
    if member.groups.iter().any(|group| group.gid == gid) {
        return Err(Errno::ADDRINUSE.into());
    }
    member.groups.push(Group { gid, context, receives });
    state.report(id as Key, News::Joined(gid));
    Ok(())
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C-unwind" fn rdma_join_multicast(
    id: *mut rdma_cm_id,
    address: *mut sockaddr,
    context: *mut c_void,
) -> c_int {
    status(completed(id, || {
        // SAFETY: the program gives an address.
        join(id, unsafe { address::required(address) }?, true, context as usize)
    }))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C-unwind" fn rdma_join_multicast_ex(
    id: *mut rdma_cm_id,
    attr: Option<&mut rdma_cm_join_mc_attr_ex>,
    context: *mut c_void,
) -> c_int {
    const BOTH: u32 = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS;
    status(completed(id, || {
        let attr = given(attr)?;
        let receives = match (attr.comp_mask, attr.join_flags) {
            (BOTH, RDMA_MC_JOIN_FLAG_FULLMEMBER) => true,
            (BOTH, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER) => false,
            (..=BOTH, _) => return Err(Errno::INVAL.into()),
            _ => return Err(Errno::OPNOTSUPP.into()),
        };
        // SAFETY: the program gives an address.
        join(id, unsafe { address::required(attr.addr) }?, receives, context as usize)
    }))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn rdma_leave_multicast(
    id: *mut rdma_cm_id,
    address: *mut sockaddr,
) -> c_int {
    call(|| {
        // SAFETY: the program gives an address.
        let gid = Gid::from(unsafe { address::required(address) }?.ip());
        let mut state = state::lock();
        let id = state.id(id)?;
        let at = id.groups.iter().position(|group| group.gid == gid).ok_or(Errno::ADDRNOTAVAIL)?;
        if id.groups.remove(at).receives && !id.c().qp.is_null() {
            ibv_detach_mcast(id.c().qp, Some(&c_gid(gid)), 0);
        }
        Ok(())
    })
}
