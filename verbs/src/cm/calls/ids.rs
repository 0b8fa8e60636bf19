//! Creating, moving and destroying ids, their options, and the list of devices.

use std::ffi::{c_int, c_void};
use std::ptr;

use mlx5::cm::external::Space;
use mlx5::prm::u5;

use super::call;
use crate::abi::ibv_context;
use crate::boundary::{Errno, Result, given, guarded, lacks, pointer, require};
use crate::cm::abi::*;
use crate::cm::channel::Key;
use crate::cm::id::{Id, Stage};
use crate::cm::{nic, state};

pub(super) fn space_of(port_space: u32) -> Result<Space> {
    match port_space {
        RDMA_PS_TCP => Ok(Space::Connections),
        RDMA_PS_UDP => Ok(Space::Datagrams),
        RDMA_PS_IB | RDMA_PS_IPOIB => Err(lacks("the port spaces RDMA_PS_IB and RDMA_PS_IPOIB")),
        _ => Err(Errno::INVAL.into()),
    }
}

fn optional(channel: *mut rdma_event_channel) -> Option<Key> {
    (!channel.is_null()).then_some(channel as Key)
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn rdma_create_id(
    channel: *mut rdma_event_channel,
    id: Option<&mut *mut rdma_cm_id>,
    context: *mut c_void,
    port_space: u32,
) -> c_int {
    call(|| {
        let (id, space) = (given(id)?, space_of(port_space)?);
        *id = state::lock().new_id(space, optional(channel), context as usize)?.key() as _;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn rdma_destroy_id(id: *mut rdma_cm_id) -> c_int {
    call(|| {
        let mut state = state::lock();
        state.id(id)?;
        state.silence(id as Key);
        state::when_acknowledged(state, id as Key).remove_id(id as Key);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn rdma_migrate_id(
    id: *mut rdma_cm_id,
    channel: *mut rdma_event_channel,
) -> c_int {
    call(|| {
        let (mut state, key) = (state::when_acknowledged(state::lock(), id as Key), id as Key);
        let &mut Id { channel: old, is_synchronous, .. } = state.id(id)?;
        let new = match optional(channel) {
            Some(new) => given(state.channels.contains_key(&new).then_some(new))?,
            None if is_synchronous => return Err(Errno::INVAL.into()),
            None => state.new_channel()?,
        };
        if new == old {
            return Ok(());
        }
        let waiting = state.channels.get_mut(&old).map(|channel| channel.withdraw(key));
        let moved = state.id(id)?;
        (moved.channel, moved.is_synchronous, moved.c().channel) =
            (new, channel.is_null(), new as _);
        if is_synchronous {
            let held = std::mem::take(&mut moved.c().event);
            state.acknowledge(held);
            state.channels.remove(&old);
        }
        waiting.into_iter().flatten().for_each(|news| state.report(key, news));
        Ok(())
    })
}

/// # Safety
///
/// `value` is null, or has `len` bytes.
unsafe fn option<T>(value: *const c_void, len: usize) -> Result<T> {
    given((!value.is_null() && len == size_of::<T>()).then_some(()))?;
    // SAFETY: as the caller promises, and the types that are asked for are integers.
    Ok(unsafe { value.cast::<T>().read_unaligned() })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn rdma_set_option(
    id: *mut rdma_cm_id,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    len: usize,
) -> c_int {
    // SAFETY: the program gives the value's length.
    let (byte, flag) = unsafe { (option::<u8>(value, len), option::<c_int>(value, len)) };
    call(|| {
        let mut state = state::lock();
        let Id { options, stage, space, .. } = state.id(id)?;
        match (level, name) {
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS) => options.traffic_class = byte?,
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR) => options.reuses_address = flag? != 0,
            (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY) => {
                given(matches!(stage, Stage::Idle | Stage::Bound).then_some(()))?;
                options.is_one_family = flag? != 0;
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT) => {
                require(*space == Space::Connections, "only a connection has an ACK timeout")?;
                options.ack_timeout = Some(given(u5::try_new(byte?).ok())?.value());
            }
            (RDMA_OPTION_IB, _) => return Err(lacks("setting an id's InfiniBand path")),
            _ => return Err(Errno::NOSYS.into()),
        }
        Ok(())
    })
}

/// In network order, or 0.
fn port(id: *mut rdma_cm_id, which: fn(&Id) -> Option<std::net::SocketAddr>) -> u16 {
    guarded(|| given(which(state::lock().id(id)?))).map_or(0, |address| address.port().to_be())
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn rdma_get_src_port(id: *mut rdma_cm_id) -> u16 {
    port(id, Id::local)
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn rdma_get_dst_port(id: *mut rdma_cm_id) -> u16 {
    port(id, Id::peer)
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn rdma_get_devices(count: Option<&mut c_int>) -> *mut *mut ibv_context {
    pointer(|| {
        let nics = nic::all();
        count.into_iter().for_each(|count| *count = nics.len() as c_int);
        // SAFETY: the list has room for each context, and for the null that ends it.
        unsafe {
            let list = libc::calloc(nics.len() + 1, size_of::<usize>()).cast::<*mut ibv_context>();
            ptr::NonNull::new(list).ok_or(Errno::NOMEM)?;
            nics.iter().for_each(|nic| list.add(nic.index).write(nic.context));
            Ok(list)
        }
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn rdma_free_devices(list: *mut *mut ibv_context) {
    // SAFETY: it is null, or from `rdma_get_devices`.
    unsafe { libc::free(list.cast()) }
}
