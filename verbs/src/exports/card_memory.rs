//! Device memory.

use std::ffi::{c_int, c_void};
use std::slice;

use super::memory::{in_domain, no_such};
use crate::abi::*;
use crate::boundary::{Errno, Result, code, given, pointer, require};
use crate::context::Context;
use crate::memory::{Dm, Mr};
use crate::registry::{Object, destroy, enter, find, search};

fn table() -> ibv_dm {
    ibv_dm { memcpy_to_dm: Some(copy_to), memcpy_from_dm: Some(copy_from), ..Default::default() }
}

pub(super) extern "C" fn alloc_dm(
    context: *mut ibv_context,
    attr: Option<&mut ibv_alloc_dm_attr>,
) -> *mut ibv_dm {
    pointer(|| Ok(enter::<Dm>(context, Dm::new(find(context)?, given(attr)?, table())?)))
}

pub(super) extern "C" fn free_dm(dm: *mut ibv_dm) -> c_int {
    code(|| destroy::<Dm>(dm))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_import_dm(context: *mut ibv_context, handle: u32) -> *mut ibv_dm {
    pointer(|| {
        let own = find::<Context>(context)?;
        let is_it = |dm: &Dm| dm.handle == handle && dm.context.identity == own.identity;
        let original = search(is_it).ok_or_else(|| no_such(Dm::KIND, handle))?;
        Ok(enter::<Dm>(context, original.import(own, table())))
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_unimport_dm(dm: *mut ibv_dm) {
    free_dm(dm);
}

pub(super) extern "C" fn reg_dm_mr(
    pd: *mut ibv_pd,
    dm: *mut ibv_dm,
    offset: u64,
    len: usize,
    access: u32,
) -> *mut ibv_mr {
    in_domain(pd, |pd| Mr::on_card(pd, find(dm)?, offset, len, access))
}

/// Checks a copy, and says whether it has any bytes.
fn check_copy(dm: &Dm, offset: u64, host: *const c_void, len: usize) -> Result<bool> {
    dm.check_range(offset, len, Errno::FAULT)?;
    require(len == 0 || !host.is_null(), "a copy's buffer is null").map(|()| len > 0)
}

unsafe extern "C" fn copy_to(
    dm: *mut ibv_dm,
    offset: u64,
    from: *const c_void,
    len: usize,
) -> c_int {
    code(|| {
        let dm = find::<Dm>(dm)?;
        if check_copy(&dm, offset, from, len)? {
            // SAFETY: the program has so many bytes there.
            dm.memory.write(offset, unsafe { slice::from_raw_parts(from.cast(), len) })?;
        }
        Ok(())
    })
}

unsafe extern "C" fn copy_from(to: *mut c_void, dm: *mut ibv_dm, offset: u64, len: usize) -> c_int {
    code(|| {
        let dm = find::<Dm>(dm)?;
        if check_copy(&dm, offset, to, len)? {
            // SAFETY: the program has room for so many bytes there.
            dm.memory.read(offset, unsafe { slice::from_raw_parts_mut(to.cast(), len) })?;
        }
        Ok(())
    })
}
