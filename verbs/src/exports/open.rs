//! Finding devices, and opening them.

use std::ffi::{c_char, c_int};
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};
use std::ptr;
use std::sync::LazyLock;

use super::{card_memory, device, memory, poll, post, queues};
use crate::abi::*;
use crate::boundary::{Errno, Result, given, guarded, lacks, negative, pointer};
use crate::context::{Context, c_text, command_file, identity_of};
use crate::host::{self, Card};
use crate::registry::{self, Object, Public};

#[repr(C)]
struct Listed {
    public: Public<ibv_device>,
    /// libmlx5 and libefa know their own devices by a pointer that follows the structure.
    _nobodys: [usize; 16],
    card: &'static Card,
}

static DEVICES: LazyLock<Vec<Listed>> = LazyLock::new(|| {
    let listed = |card: &'static Card| {
        let device = ibv_device {
            node_type: IBV_NODE_CA,
            transport_type: IBV_TRANSPORT_IB,
            name: c_text(&card.name),
            dev_name: c_text(&card.dev_name),
            dev_path: c_text(&card.dev_path),
            ibdev_path: c_text(&card.ibdev_path),
            ..Default::default()
        };
        Listed { public: Public::new(device), _nobodys: [0; _], card }
    };
    host::cards().iter().map(listed).collect()
});

fn card_of(device: *mut ibv_device) -> Result<&'static Card> {
    given(DEVICES.iter().find(|listed| listed.public.get() == device)).map(|listed| listed.card)
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_get_device_list(count: Option<&mut c_int>) -> *mut *mut ibv_device {
    pointer(|| {
        // SAFETY: the list has room for the devices and the null after them.
        unsafe {
            let list: *mut *mut ibv_device =
                libc::calloc(DEVICES.len() + 1, size_of::<usize>()).cast();
            if list.is_null() {
                return Err(Errno::NOMEM.into());
            }
            DEVICES.iter().enumerate().for_each(|(at, it)| list.add(at).write(it.public.get()));
            count.into_iter().for_each(|count| *count = DEVICES.len() as c_int);
            Ok(list)
        }
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ibv_free_device_list(list: *mut *mut ibv_device) {
    // SAFETY: it is null or came from `calloc`.
    unsafe { libc::free(list.cast()) };
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_get_device_name(device: *mut ibv_device) -> *const c_char {
    let name = device.wrapping_byte_add(std::mem::offset_of!(ibv_device, name)).cast();
    pointer(|| given((!device.is_null()).then_some(name)))
}

/// The kernel knows no such device, so nobody should ask it by netlink.
#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_get_device_index(_: *mut ibv_device) -> c_int {
    -1
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_get_device_guid(device: *mut ibv_device) -> u64 {
    guarded(|| Ok(mlx5::raw::node_guid(&card_of(device)?.open()?)?.to_be())).unwrap_or(0)
}

fn open(device: *mut ibv_device, identity: OwnedFd) -> Result<*mut ibv_context> {
    let ops = ibv_context_ops {
        _compat_query_device: Some(device::ibv_query_device),
        _compat_query_port: Some(device::ibv_query_port),
        alloc_mw: Some(memory::alloc_mw),
        bind_mw: Some(post::bind_mw),
        dealloc_mw: Some(memory::dealloc_mw),
        poll_cq: Some(poll::poll_cq),
        req_notify_cq: Some(poll::req_notify_cq),
        post_srq_recv: Some(post::post_srq_recv),
        post_send: Some(post::post_send),
        post_recv: Some(post::post_recv),
        ..Default::default()
    };
    let table = verbs_context {
        query_port: Some(device::query_port),
        query_device_ex: Some(device::query_device_ex),
        alloc_parent_domain: Some(memory::alloc_parent_domain),
        alloc_td: Some(memory::alloc_td),
        dealloc_td: Some(memory::dealloc_td),
        alloc_dm: Some(card_memory::alloc_dm),
        free_dm: Some(card_memory::free_dm),
        reg_dm_mr: Some(card_memory::reg_dm_mr),
        query_rt_values: Some(device::query_rt_values),
        modify_cq: Some(queues::modify_cq),
        open_xrcd: Some(queues::open_xrcd),
        close_xrcd: Some(queues::close_xrcd),
        get_srq_num: Some(queues::get_srq_num),
        open_qp: Some(queues::open_qp),
        create_cq_ex: Some(queues::create_cq_ex),
        create_qp_ex: Some(queues::create_qp_ex),
        create_srq_ex: Some(queues::create_srq_ex),
        context: ibv_context { ops, ..Default::default() },
        ..Default::default()
    };
    let context = std::sync::Arc::new(Context::new((device, card_of(device)?), identity, table)?);
    Ok(registry::enter::<Context>(context.public(), context))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    pointer(|| open(device, command_file()?))
}

/// The new context owns `cmd_fd`, which must be a duplicate of another's in this process.
#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ibv_import_device(cmd_fd: c_int) -> *mut ibv_context {
    pointer(|| {
        if cmd_fd < 0 {
            return Err(Errno::BADF.into());
        }
        // SAFETY: the program has the descriptor open.
        let identity = identity_of(unsafe { BorrowedFd::borrow_raw(cmd_fd) })?;
        let original = registry::search(|it: &Context| it.identity == identity);
        let original = original.ok_or_else(|| lacks("importing the context of another process"))?;
        let listed = DEVICES.iter().find(|listed| ptr::eq(listed.card, original.card));
        // SAFETY: the program gives the descriptor away.
        open(given(listed)?.public.get(), unsafe { OwnedFd::from_raw_fd(cmd_fd) })
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    negative(|| registry::close::<Context>(context).map(|()| 0))
}
