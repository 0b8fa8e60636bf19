//! Domains, regions, windows and address handles.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use crate::abi::*;
use crate::address::{self, Ah};
use crate::boundary::{
    Errno, Failure, Result, code, given, guarded, negative, pointer, refuse, require,
};
use crate::context::Context;
use crate::memory::{Backing, Mr, Mw, Pd, Td};
use crate::registry::{Object, destroy, enter, find, search};

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    pointer(|| Ok(enter::<Pd>(context, Pd::new(find(context)?)?)))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
    code(|| destroy::<Pd>(pd))
}

pub(crate) extern "C" fn alloc_parent_domain(
    context: *mut ibv_context,
    attr: Option<&mut ibv_parent_domain_init_attr>,
) -> *mut ibv_pd {
    pointer(|| Ok(enter::<Pd>(context, Pd::parent(find(context)?, given(attr)?)?)))
}

pub(crate) extern "C" fn alloc_td(
    context: *mut ibv_context,
    attr: Option<&mut ibv_td_init_attr>,
) -> *mut ibv_td {
    pointer(|| {
        require(given(attr)?.comp_mask == 0, "a thread domain's `comp_mask` has an unknown bit")?;
        Ok(enter::<Td>(context, Td::new(&*find(context)?)))
    })
}

pub(crate) extern "C" fn dealloc_td(td: *mut ibv_td) -> c_int {
    code(|| destroy::<Td>(td))
}

/// Makes an object in a domain.
pub(super) fn in_domain<T: Object>(
    pd: *mut ibv_pd,
    make: impl FnOnce(Arc<Pd>) -> Result<T>,
) -> *mut T::C {
    pointer(|| {
        let pd = find::<Pd>(pd)?;
        Ok(enter::<T>(pd.context.public(), make(pd)?))
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ibv_reg_mr(
    pd: *mut ibv_pd,
    start: *mut c_void,
    len: usize,
    access: c_int,
) -> *mut ibv_mr {
    // SAFETY: as for this call.
    unsafe { ibv_reg_mr_iova(pd, start, len, start.addr() as u64, access) }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ibv_reg_mr_iova(
    pd: *mut ibv_pd,
    start: *mut c_void,
    len: usize,
    iova: u64,
    access: c_int,
) -> *mut ibv_mr {
    // SAFETY: as for this call.
    unsafe { ibv_reg_mr_iova2(pd, start, len, iova, access.cast_unsigned()) }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: *mut ibv_pd,
    start: *mut c_void,
    len: usize,
    iova: u64,
    access: u32,
) -> *mut ibv_mr {
    in_domain(pd, |pd| Mr::new(pd, Backing::host(start, len, iova), access))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ibv_reg_dmabuf_mr(
    pd: *mut ibv_pd,
    offset: u64,
    len: usize,
    iova: u64,
    fd: c_int,
    access: c_int,
) -> *mut ibv_mr {
    in_domain(pd, |pd| {
        Mr::new(pd, Backing::DmaBuf { fd, offset, len, address: iova }, access.cast_unsigned())
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ibv_rereg_mr(
    mr: *mut ibv_mr,
    flags: c_int,
    pd: *mut ibv_pd,
    start: *mut c_void,
    len: usize,
    access: c_int,
) -> c_int {
    let has = |change| flags.cast_unsigned() & change != 0;
    let checked = guarded(|| {
        require(
            flags != 0 && !has(!IBV_REREG_MR_FLAGS_SUPPORTED),
            "`ibv_rereg_mr` has no flag, or an unknown one",
        )?;
        require(
            !has(IBV_REREG_MR_CHANGE_TRANSLATION) || len > 0 && !start.is_null(),
            "a region cannot be empty",
        )?;
        require(
            has(IBV_REREG_MR_CHANGE_ACCESS) || access == 0,
            "`access` needs IBV_REREG_MR_CHANGE_ACCESS",
        )?;
        Ok((find::<Mr>(mr)?, has(IBV_REREG_MR_CHANGE_PD).then(|| find::<Pd>(pd)).transpose()?))
    });
    let Ok((mr, pd)) = checked.map_err(Failure::raise) else { return IBV_REREG_MR_ERR_INPUT };
    let backing = has(IBV_REREG_MR_CHANGE_TRANSLATION)
        .then(|| Backing::host(start, len, start.addr() as u64));
    let access = has(IBV_REREG_MR_CHANGE_ACCESS).then_some(access.cast_unsigned());
    if code(|| mr.change(pd, backing, access)) == 0 { 0 } else { IBV_REREG_MR_ERR_CMD }
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int {
    code(|| destroy::<Mr>(mr))
}

pub(super) fn no_such(kind: &str, handle: u32) -> Failure {
    refuse(Errno::NOENT, format_args!("the context has no {kind} with the handle {handle}"))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_import_pd(context: *mut ibv_context, handle: u32) -> *mut ibv_pd {
    pointer(|| {
        let own = find::<Context>(context)?;
        let is_it = |pd: &Pd| pd.handle == handle && pd.context.identity == own.identity;
        let original = search(is_it).ok_or_else(|| no_such(Pd::KIND, handle))?;
        Ok(enter::<Pd>(context, Pd::over(own, original.domain.clone(), handle)))
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_unimport_pd(pd: *mut ibv_pd) {
    ibv_dealloc_pd(pd);
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_import_mr(pd: *mut ibv_pd, handle: u32) -> *mut ibv_mr {
    in_domain(pd, |pd| {
        let original = search(|mr: &Mr| mr.handle == handle);
        original.ok_or_else(|| no_such(Mr::KIND, handle))?.import(pd)
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_unimport_mr(mr: *mut ibv_mr) {
    ibv_dereg_mr(mr);
}

pub(crate) extern "C" fn alloc_mw(pd: *mut ibv_pd, kind: u32) -> *mut ibv_mw {
    in_domain(pd, |pd| Mw::new(pd, kind))
}

pub(crate) extern "C" fn dealloc_mw(mw: *mut ibv_mw) -> c_int {
    code(|| destroy::<Mw>(mw))
}

/// Registered memory stays the program's own over `fork`: Linux has copied pinned pages for the
/// child since 5.12, and the model goes by the parent's addresses.
#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_fork_init() -> c_int {
    0
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_is_fork_initialized() -> u32 {
    IBV_FORK_UNNEEDED
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_dontfork_range(_: *mut c_void, _: usize) -> c_int {
    0
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_dofork_range(_: *mut c_void, _: usize) -> c_int {
    0
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_create_ah(
    pd: *mut ibv_pd,
    attr: Option<&mut ibv_ah_attr>,
) -> *mut ibv_ah {
    in_domain(pd, |pd| Ah::new(pd, given(attr)?))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_init_ah_from_wc(
    context: *mut ibv_context,
    port: u8,
    wc: Option<&mut ibv_wc>,
    header: Option<&mut ibv_grh>,
    out: Option<&mut ibv_ah_attr>,
) -> c_int {
    negative(|| {
        *given(out)? = address::reply_to(
            &find::<Context>(context)?.device,
            port,
            given(wc)?,
            header.as_deref(),
        )?;
        Ok(0)
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_create_ah_from_wc(
    pd: *mut ibv_pd,
    wc: Option<&mut ibv_wc>,
    header: Option<&mut ibv_grh>,
    port: u8,
) -> *mut ibv_ah {
    in_domain(pd, |pd| {
        let attr = address::reply_to(&pd.context.device, port, given(wc)?, header.as_deref())?;
        Ah::new(pd, &attr)
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_destroy_ah(ah: *mut ibv_ah) -> c_int {
    code(|| destroy::<Ah>(ah))
}

/// Gives 0 or a negative `errno`. The driver knows of no VLANs.
#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ibv_resolve_eth_l2_from_gid(
    context: *mut ibv_context,
    attr: Option<&mut ibv_ah_attr>,
    mac: *mut u8,
    vlan: Option<&mut u16>,
) -> c_int {
    const NO_VLAN: u16 = u16::MAX;

    -code(|| {
        let attr = ibv_ah_attr { is_global: 1, ..*given(attr)? };
        // SAFETY: the program has room for a MAC there.
        *given(unsafe { mac.cast::<[u8; 6]>().as_mut() })? =
            address::path(&find::<Context>(context)?.device, &attr)?.mac;
        vlan.into_iter().for_each(|vlan| *vlan = NO_VLAN);
        Ok(())
    })
}
