//! Endpoints: synchronous ids that come with their QPs.

use std::ffi::c_int;
use std::io;

use super::events::{completed, keep, next, ready_to_wait};
use super::ids::{rdma_destroy_id, space_of};
use super::ports::{bind, resolve_address, resolve_route};
use super::queues::{rdma_create_qp, rdma_destroy_qp, rdma_destroy_srq};
use super::status;
use crate::abi::{ibv_pd, ibv_qp_init_attr};
use crate::boundary::{Result, given, guarded, require};
use crate::cm::abi::*;
use crate::cm::channel::Key;
use crate::cm::id::Stage;
use crate::cm::{address, state};

fn create_qp(id: *mut rdma_cm_id, pd: *mut ibv_pd, attr: Option<&mut ibv_qp_init_attr>) -> Result {
    if attr.is_some() && rdma_create_qp(id, pd, attr) != 0 {
        return Err(io::Error::last_os_error().into());
    }
    Ok(())
}

/// # Safety
///
/// The addresses in `info` are null or whole.
unsafe fn prepare(
    id: *mut rdma_cm_id,
    info: &rdma_addrinfo,
    pd: *mut ibv_pd,
    mut attr: Option<&mut ibv_qp_init_attr>,
) -> Result {
    // SAFETY: as the caller promises.
    let (source, peer) =
        unsafe { (address::read(info.ai_src_addr)?, address::read(info.ai_dst_addr)?) };
    if let (Some(attr), qp_type @ 1..) = (&mut attr, info.ai_qp_type) {
        attr.qp_type = qp_type as u32;
    }
    if info.ai_flags & RAI_PASSIVE == 0 {
        completed(id, || resolve_address(id, source, given(peer)?))?;
        completed(id, || resolve_route(id))?;
        return create_qp(id, pd, attr);
    }
    let mut state = state::lock();
    bind(&mut state, id as Key, given(source)?)?;
    let id = state.id(id)?;
    id.template = attr.copied();
    if !pd.is_null() {
        id.c().pd = pd;
    }
    Ok(())
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn rdma_create_ep(
    id: Option<&mut *mut rdma_cm_id>,
    info: Option<&mut rdma_addrinfo>,
    pd: *mut ibv_pd,
    attr: Option<&mut ibv_qp_init_attr>,
) -> c_int {
    // The events of resolving are there at once, so nothing here waits.
    super::call(|| {
        let (id, info) = (given(id)?, given(info)?);
        let new = state::lock().new_id(space_of(info.ai_port_space as u32)?, None, 0)?.key() as _;
        // SAFETY: the program gives what `rdma_getaddrinfo` gave, or the like.
        unsafe { prepare(new, info, pd, attr) }.inspect_err(|_| rdma_destroy_ep(new))?;
        *id = new;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn rdma_destroy_ep(id: *mut rdma_cm_id) {
    rdma_destroy_qp(id);
    rdma_destroy_srq(id);
    rdma_destroy_id(id);
}

fn next_request(listener: *mut rdma_cm_id) -> Result<*mut rdma_cm_id> {
    let (pd, mut template, channel) = guarded(|| {
        let channel = given(ready_to_wait(listener)?)?;
        let mut state = state::lock();
        let listener = state.id(listener)?;
        require(listener.stage == Stage::Listening, "the id does not listen")?;
        Ok((listener.c().pd, listener.template, channel))
    })?;
    let event = next(channel)?;
    guarded(|| {
        let taken = *given(state::lock().taken.get(&(event as Key)))?.public;
        let is_request = taken.event == RDMA_CM_EVENT_CONNECT_REQUEST;
        let id = if is_request { taken.id } else { listener };
        keep(id, event)?;
        given(is_request.then_some(()))?;
        create_qp(id, pd, template.as_mut()).inspect_err(|_| rdma_destroy_ep(id)).map(|()| id)
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C-unwind" fn rdma_get_request(
    listener: *mut rdma_cm_id,
    id: Option<&mut *mut rdma_cm_id>,
) -> c_int {
    status(given(id).and_then(|id| next_request(listener).map(|new| *id = new)))
}
