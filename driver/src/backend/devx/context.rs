//! Verbs contexts, and the pointers that libibverbs and libmlx5 hand out.

use std::ffi::{CStr, c_int};
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::ptr::{self, NonNull};
use std::{fs, io, slice};

use rustix::io::Errno;

use super::sys::{self, Api, ibv_context, ibv_device};
use crate::backend::sysfs::CLASS;
use crate::values::{Error, Result};

/// A pointer to something of the libraries'.
pub(super) struct Handle<T>(NonNull<T>);

// SAFETY: verbs and DEVX calls may be made from any thread, and at the same time.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes what a call returned: null means that `errno` has the reason.
    pub(super) fn new(returned: *mut T) -> io::Result<Self> {
        NonNull::new(returned).map(Self).ok_or_else(super::sys::last_error)
    }

    pub(super) fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T> From<NonNull<T>> for Handle<T> {
    fn from(pointer: NonNull<T>) -> Self {
        Self(pointer)
    }
}

impl<T> std::fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

/// Takes what a call returned: zero, or an error number of either sign.
pub(super) fn status(returned: c_int) -> io::Result<()> {
    if returned == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(returned.abs())) }
}

pub(super) fn errno(error: &io::Error) -> Option<Errno> {
    Errno::from_io_error(error)
}

/// An open device.
#[derive(Debug)]
pub(super) struct Context {
    pub(super) api: &'static Api,
    pub(super) name: String,
    handle: Handle<ibv_context>,
    /// Whether we opened it, and so close it.
    ours: bool,
}

impl Context {
    /// Opens a device for DEVX.
    pub(super) fn open(name: &str) -> Result<Self> {
        let api = Api::get()?;
        let list = DeviceList::new(api).ok();
        // SAFETY: the list keeps its devices alive.
        let named = |&&device: &&*mut ibv_device| unsafe { name_of(api, device) } == name;
        let Some(&device) = list.iter().flat_map(DeviceList::devices).find(named) else {
            return Err(unreachable_file(name));
        };
        let mut attr =
            sys::mlx5dv_context_attr { flags: sys::MLX5DV_CONTEXT_FLAGS_DEVX, comp_mask: 0 };
        // SAFETY: `list` keeps the device alive until the context has its own reference to it.
        let opened = Handle::new(unsafe { (api.mlx5dv_open_device)(device, &mut attr) });
        let handle = opened.map_err(|cause| match errno(&cause) {
            Some(Errno::ACCESS | Errno::PERM | Errno::NOENT) => unreachable_file(name),
            Some(Errno::INVAL | Errno::OPNOTSUPP | Errno::PROTONOSUPPORT) => {
                Error::DevxDisabled { name: name.into() }
            }
            _ => Error::io(format!("open {name}"))(cause),
        })?;
        Ok(Self { api, name: name.into(), handle, ours: true })
    }

    /// # Safety
    ///
    /// `context` must stay open for as long as the result lives.
    pub(super) unsafe fn adopt(context: NonNull<ibv_context>) -> Result<Self> {
        let api = Api::get()?;
        // SAFETY: the context is open, and keeps its device alive.
        let (name, supported) = unsafe {
            let device = (*context.as_ptr()).device;
            (name_of(api, device), (api.mlx5dv_is_supported)(device))
        };
        if !supported {
            return Err(Error::NoDevice { name, advice: "it is not a ConnectX device".into() });
        }
        Ok(Self { api, name, handle: context.into(), ours: false })
    }

    /// Opens the same device once more.
    pub(super) fn sibling(&self) -> Result<Self> {
        // SAFETY: the context is open, and keeps its device alive.
        let opened = Handle::new(unsafe { (self.api.ibv_open_device)((*self.get()).device) });
        let handle = opened.map_err(Error::io(format!("open {} for its events", self.name)))?;
        Ok(Self { api: self.api, name: self.name.clone(), handle, ours: true })
    }

    pub(super) fn get(&self) -> *mut ibv_context {
        self.handle.get()
    }

    pub(super) fn async_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the context is.
        unsafe { BorrowedFd::borrow_raw((*self.get()).async_fd) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.ours {
            // SAFETY: everything made from the context shares in owning `self`, so none is left.
            unsafe { (self.api.ibv_close_device)(self.get()) };
        }
    }
}

struct DeviceList {
    api: &'static Api,
    list: Handle<*mut ibv_device>,
    len: usize,
}

impl DeviceList {
    fn new(api: &'static Api) -> io::Result<Self> {
        let mut len = 0;
        // SAFETY: the call only writes the count.
        let list = Handle::new(unsafe { (api.ibv_get_device_list)(ptr::from_mut(&mut len)) })?;
        Ok(Self { api, list, len: len as usize })
    }

    fn devices(&self) -> &[*mut ibv_device] {
        // SAFETY: the list has that many entries.
        unsafe { slice::from_raw_parts(self.list.get(), self.len) }
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: this is the list's last use.
        unsafe { (self.api.ibv_free_device_list)(self.list.get()) }
    }
}

/// # Safety
///
/// `device` must be alive.
pub(super) unsafe fn name_of(api: &Api, device: *mut ibv_device) -> String {
    // SAFETY: a device's name is a C string within it.
    unsafe { CStr::from_ptr((api.ibv_get_device_name)(device)) }.to_string_lossy().into()
}

fn device_file(name: &str) -> String {
    let files = fs::read_dir(Path::new(CLASS).join(name).join("device/infiniband_verbs"));
    let file = files.into_iter().flatten().flatten().next().map(|entry| entry.file_name());
    format!("/dev/infiniband/{}", file.unwrap_or("uverbs*".into()).display())
}

/// When it may not open a device file, libibverbs tries another path and reports that one missing.
fn unreachable_file(name: &str) -> Error {
    let path = device_file(name);
    let opened = fs::File::options().read(true).write(true).open(&path);
    if opened.is_err_and(|cause| cause.kind() == io::ErrorKind::PermissionDenied) {
        return Error::PermissionDenied { path };
    }
    let advice = format!(
        "the kernel has it, but {path} is missing; run `modprobe ib_uverbs`, and in a container \
         pass /dev/infiniband in"
    );
    Error::NoDevice { name: name.into(), advice }
}
