//! A program that has a verbs context, domain and region of its own, and lends them to the driver.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{self, NonNull};

use anyhow::{Context, Result, ensure};
use libloading::Library;
use mlx5::{Access, Device, ExternalRegion, Pd, Region};

use crate::{Link, random_bytes};

type Handle = NonNull<c_void>;

/// Local write, remote write and remote read.
const ACCESS: c_int = 7;
const LEN: usize = 30_000;

pub(crate) fn adopt(name: &str, peer: &Pd) -> Result<()> {
    // SAFETY: its initializers have already run for `peer`.
    let library = unsafe { Library::new("libibverbs.so.1") }?;
    macro_rules! call {
        ($function:ident($($value:expr => $kind:ty),*) -> $result:ty) => {
            library.get::<unsafe extern "C" fn($($kind),*) -> $result>(stringify!($function))?($($value),*)
        };
    }
    let mut memory = random_bytes(LEN);
    let before = memory.clone();

    // SAFETY: the calls are declared as in `infiniband/verbs.h`, and the list ends with a null.
    let (context, domain, region) = unsafe {
        let mut list =
            call!(ibv_get_device_list(ptr::null_mut() => *mut c_int) -> *const Option<Handle>);
        let device = loop {
            let device = list.read().context("verbs lacks the device")?;
            let found = call!(ibv_get_device_name(device => Handle) -> *const c_char);
            if CStr::from_ptr(found).to_str()? == name {
                break device;
            }
            list = list.add(1);
        };
        let context = call!(ibv_open_device(device => Handle) -> Option<Handle>).context("open")?;
        let domain =
            call!(ibv_alloc_pd(context => Handle) -> Option<Handle>).context("alloc_pd")?;
        let start = memory.as_mut_ptr();
        let region = call!(ibv_reg_mr(domain => Handle, start => *mut u8, LEN => usize, ACCESS => c_int) -> Option<Handle>);
        (context, domain, region.context("reg_mr")?)
    };

    let written = {
        // SAFETY: all three are closed only after this block.
        let pd = Pd::new(&unsafe { Device::from_verbs(context, Some(domain)) }?)?;
        // SAFETY: as above, and `memory` is not used meanwhile.
        let (lent, misplaced) = unsafe {
            (ExternalRegion::from_verbs(&pd, region)?, ExternalRegion::from_verbs(peer, region))
        };
        ensure!(misplaced.is_err(), "another device took the region");
        let copy = Region::new(peer, LEN, Access::REMOTE_WRITE)?;
        Link::new(&pd, peer)?.write(lent.local(), copy.remote())?;
        ensure!(copy.to_vec(0, LEN)? == before, "the region's bytes did not arrive");
        Link::new(peer, &pd)?.fill(lent.remote())?
    };

    // SAFETY: nothing uses them any more. Each call fails if the driver closed it, or still holds it.
    let closed = unsafe {
        [
            call!(ibv_dereg_mr(region => Handle) -> c_int),
            call!(ibv_dealloc_pd(domain => Handle) -> c_int),
            call!(ibv_close_device(context => Handle) -> c_int),
        ]
    };
    ensure!(closed == [0; 3], "closing gave {closed:?}");
    ensure!(memory == written, "the peer's bytes did not arrive");
    Ok(())
}
