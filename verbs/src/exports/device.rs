//! Asking about a device and its port, and taking its events.

use std::ffi::{CStr, c_char, c_int};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{mem, ptr};

use mlx5::{GidEntry, GidType, Port};

use crate::abi::*;
use crate::bell::Bell;
use crate::boundary::{Errno, Failure, Result, code, given, guarded, negative, require};
use crate::context::{Context, PORT, check_port, gid_table_len};
use crate::queue::cq::Cq;
use crate::queue::qp::Qp;
use crate::queue::srq::Srq;
use crate::registry::find;

/// Fills a structure that has `size` bytes in the program's release.
///
/// # Safety
///
/// `out` must be null, or have so many bytes.
unsafe fn fill<T>(out: *mut T, size: usize, value: &T) -> Result {
    let out = given(ptr::NonNull::new(out))?.cast::<u8>();
    // SAFETY: neither write is longer than `size`.
    unsafe {
        out.write_bytes(0, size);
        out.copy_from_nonoverlapping(ptr::NonNull::from(value).cast(), size.min(size_of::<T>()));
    }
    Ok(())
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_query_device(
    context: *mut ibv_context,
    out: Option<&mut ibv_device_attr>,
) -> c_int {
    code(|| {
        *given(out)? = find::<Context>(context)?.attributes()?.orig_attr;
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn query_device_ex(
    context: *mut ibv_context,
    input: Option<&ibv_query_device_ex_input>,
    out: *mut ibv_device_attr_ex,
    size: usize,
) -> c_int {
    code(|| {
        require(
            input.is_none_or(|it| it.comp_mask == 0),
            "a query's `comp_mask` has an unknown bit",
        )?;
        require(
            size >= size_of::<ibv_device_attr>(),
            "there is no room for a device's attributes",
        )?;
        // SAFETY: the program says how much room there is.
        unsafe { fill(out, size, &find::<Context>(context)?.attributes()?) }
    })
}

pub(crate) unsafe extern "C" fn query_port(
    context: *mut ibv_context,
    port: u8,
    out: *mut ibv_port_attr,
    size: usize,
) -> c_int {
    code(|| {
        check_port(port)?;
        // SAFETY: the program says how much room there is.
        unsafe { fill(out, size, &find::<Context>(context)?.port_attributes()?) }
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ibv_query_port(
    context: *mut ibv_context,
    port: u8,
    out: *mut _compat_ibv_port_attr,
) -> c_int {
    // SAFETY: the first release's structure ended before this field.
    unsafe {
        query_port(context, port, out.cast(), mem::offset_of!(ibv_port_attr, port_cap_flags2))
    }
}

/// Gives the clock's ticks as nanoseconds, as libmlx5 does.
pub(crate) extern "C" fn query_rt_values(
    context: *mut ibv_context,
    values: Option<&mut ibv_values_ex>,
) -> c_int {
    code(|| {
        let values = given(values)?;
        require(
            values.comp_mask & !IBV_VALUES_MASK_RAW_CLOCK == 0,
            "the only value to ask for is the raw clock",
        )?;
        if values.comp_mask != 0 {
            let ticks = find::<Context>(context)?.device.clock()?.ticks();
            (values.raw_clock.tv_sec, values.raw_clock.tv_nsec) = (0, ticks.cast_signed());
        }
        Ok(())
    })
}

fn port_of(
    context: *mut ibv_context,
    number: impl Into<u32>,
) -> Result<(std::sync::Arc<Context>, Port)> {
    check_port(number)?;
    let context = find::<Context>(context)?;
    let port = context.device.port()?;
    Ok((context, port))
}

fn entry_of(context: &Context, entry: &GidEntry) -> ibv_gid_entry {
    ibv_gid_entry {
        gid: ibv_gid { raw: entry.gid.0, ..Default::default() },
        gid_index: entry.index.into(),
        port_num: PORT.into(),
        gid_type: match entry.gid_type {
            GidType::InfiniBand => IBV_GID_TYPE_IB,
            GidType::RoceV1 => IBV_GID_TYPE_ROCE_V1,
            _ => IBV_GID_TYPE_ROCE_V2,
        },
        ndev_ifindex: context.card.interface_index(entry),
    }
}

/// An entry of the GID table; `None` if it is empty.
fn gid_at(
    context: *mut ibv_context,
    port: impl Into<u32>,
    index: u32,
) -> Result<Option<ibv_gid_entry>> {
    let (context, port) = port_of(context, port)?;
    let len = gid_table_len(context.device.caps(), &port);
    require(index < len, format_args!("the GID table has {len} entries"))?;
    Ok(port
        .gids
        .iter()
        .find(|entry| u32::from(entry.index) == index)
        .map(|entry| entry_of(&context, entry)))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_query_gid(
    context: *mut ibv_context,
    port: u8,
    index: c_int,
    out: Option<&mut ibv_gid>,
) -> c_int {
    negative(|| {
        *given(out)? = gid_at(context, port, index.cast_unsigned())?.unwrap_or_default().gid;
        Ok(0)
    })
}

/// A private export, which `ibv_devinfo` and pyverbs use. It gives 1 for RoCE v2, and else 0.
#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_query_gid_type(
    context: *mut ibv_context,
    port: u8,
    index: u32,
    out: Option<&mut u32>,
) -> c_int {
    negative(|| {
        let entry = gid_at(context, port, index)?;
        *given(out)? = entry.is_some_and(|entry| entry.gid_type == IBV_GID_TYPE_ROCE_V2).into();
        Ok(0)
    })
}

fn check_gid_query(flags: u32, size: usize) -> Result {
    require(
        flags == 0 && size >= size_of::<ibv_gid_entry>(),
        "a query for GIDs has flags, or short entries",
    )
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn _ibv_query_gid_ex(
    context: *mut ibv_context,
    port: u32,
    index: u32,
    out: *mut ibv_gid_entry,
    flags: u32,
    size: usize,
) -> c_int {
    code(|| {
        check_gid_query(flags, size)?;
        // SAFETY: the program says how much room there is.
        unsafe { fill(out, size, &gid_at(context, port, index)?.ok_or(Errno::NODATA)?) }
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn _ibv_query_gid_table(
    context: *mut ibv_context,
    out: *mut ibv_gid_entry,
    room: usize,
    flags: u32,
    size: usize,
) -> isize {
    let count = guarded(|| {
        check_gid_query(flags, size)?;
        let (context, Port { gids, .. }) = port_of(context, PORT)?;
        require(
            (1.max(gids.len())..).contains(&room),
            format_args!("the port has {} GIDs, and there is room for {room}", gids.len()),
        )?;
        for (at, entry) in gids.iter().enumerate() {
            // SAFETY: the program says how much room there is.
            unsafe { fill(out.wrapping_byte_add(at * size), size, &entry_of(&context, entry)) }?;
        }
        Ok(gids.len() as isize)
    });
    count.unwrap_or_else(|failure| -failure.raise() as isize)
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_query_pkey(
    context: *mut ibv_context,
    port: u8,
    index: c_int,
    out: Option<&mut u16>,
) -> c_int {
    negative(|| {
        let (context, port) = port_of(context, port)?;
        let len = context.pkey_table_len(&port);
        require(
            (0..len.into()).contains(&index),
            format_args!("the P_Key table has {len} entries"),
        )?;
        *given(out)? = port.pkeys.get(index as usize).map_or(0, |pkey| pkey.to_be());
        Ok(0)
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_get_pkey_index(
    context: *mut ibv_context,
    port: u8,
    pkey: u16,
) -> c_int {
    negative(|| {
        let found = port_of(context, port)?.1.pkeys.iter().position(|it| it.to_be() == pkey);
        Ok(found.ok_or(Errno::NOENT)? as c_int)
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C-unwind" fn ibv_get_async_event(
    context: *mut ibv_context,
    out: Option<&mut ibv_async_event>,
) -> c_int {
    let take = || {
        let events = find::<Context>(context)?.events.clone();
        Ok(events.take().ok_or(events.descriptor()))
    };
    let wait = || -> Result {
        let out = given(out)?;
        loop {
            match guarded(take)? {
                Ok(event) => break *out = event,
                Err(descriptor) => Bell::wait(descriptor)?,
            }
        }
        Ok(())
    };
    wait().map_err(Failure::raise).map_or(-1, |()| 0)
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ibv_ack_async_event(event: Option<&mut ibv_async_event>) {
    let Some(&mut ibv_async_event { element, event_type }) = event else { return };
    let queue = ptr::with_exposed_provenance_mut::<()>(element);
    // SAFETY: the queue of an event lives until this has acknowledged it, and no longer.
    let unacknowledged = unsafe {
        match event_type {
            IBV_EVENT_CQ_ERR => &Cq::at(queue).unacknowledged,
            IBV_EVENT_QP_FATAL..=IBV_EVENT_COMM_EST | IBV_EVENT_QP_LAST_WQE_REACHED => {
                &Qp::at(queue).unacknowledged
            }
            IBV_EVENT_SRQ_ERR | IBV_EVENT_SRQ_LIMIT_REACHED => {
                &Srq::at(queue.cast()).unacknowledged
            }
            _ => return,
        }
    };
    unacknowledged.clone().acknowledge(1);
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_get_sysfs_path() -> *const c_char {
    c"/sys".as_ptr()
}

/// Reads a file as text without its last newline, and gives the length of that.
#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ibv_read_sysfs_file(
    folder: *const c_char,
    file: *const c_char,
    out: *mut c_char,
    size: usize,
) -> c_int {
    negative(|| {
        require(
            !folder.is_null() && !file.is_null() && !out.is_null(),
            "a path or a buffer is null",
        )?;
        // SAFETY: both are C strings.
        let [folder, file] = [folder, file].map(|it| unsafe { CStr::from_ptr(it) }.to_bytes());
        let (path, mut text) = ([folder, file].join(&b'/'), Vec::new());
        File::open(Path::new(std::ffi::OsStr::from_bytes(&path)))?
            .take(size as u64)
            .read_to_end(&mut text)?;
        text.pop_if(|last| *last == b'\n');
        if text.len() >= size {
            return Err(Errno::OVERFLOW.into());
        }
        // SAFETY: the text and the zero after it fit.
        unsafe {
            out.copy_from_nonoverlapping(text.as_ptr().cast(), text.len());
            out.add(text.len()).write(0);
        }
        Ok(text.len() as c_int)
    })
}
