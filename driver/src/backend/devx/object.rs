//! Commands, and what the kernel holds for us.

use std::ffi::{c_int, c_void};
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use mlx5_prm::CommandOut;
use rustix::io::Errno;
use zerocopy::FromBytes;

use super::context::{Context, Handle, errno, status};
use super::events::Listener;
use super::sys;
use crate::backend::hub::Ticket;
use crate::backend::{
    ADAPTER_PAGE, RawObject, Resource, Signal, UarPage, Writers, check_status, header,
};
use crate::values::{Error, Result, Subject, log};

/// The kernel's interface gives a mailbox's length 16 bits, and libibverbs aborts on more.
const LONGEST_MAILBOX: usize = u16::MAX as usize;

/// A device as the kernel lends it.
#[derive(Debug)]
pub(super) struct Kernel {
    pub(super) listener: Listener,
    pub(super) context: Arc<Context>,
}

impl Kernel {
    /// For `map_err`: blames the device if it has failed, and otherwise passes on the cause.
    pub(super) fn refused(&self, operation: &str) -> impl FnOnce(io::Error) -> Error {
        move |cause| self.health().err().unwrap_or_else(|| Error::io(operation)(cause))
    }

    pub(super) fn health(&self) -> Result<()> {
        self.listener.gather();
        self.listener.hub.check()
    }

    /// Runs a command through one of the calls that take two mailboxes.
    pub(super) fn command<T>(
        &self,
        input: &[u8],
        output: &mut [u8],
        call: impl FnOnce(*const c_void, usize, *mut c_void, usize) -> io::Result<T>,
    ) -> Result<T> {
        let opcode = header(input)?.opcode();
        let longest = input.len().max(output.len());
        if longest > LONGEST_MAILBOX {
            return Err(Error::invalid(format!(
                "{opcode} needs {longest} bytes, and DEVX carries at most {LONGEST_MAILBOX}"
            )));
        }
        // The kernel wants room for a whole header.
        let mut answer = vec![0; output.len().max(CommandOut::BYTES)];
        let result =
            call(input.as_ptr().cast(), input.len(), answer.as_mut_ptr().cast(), answer.len());
        output.copy_from_slice(&answer[..output.len()]);
        result.or_else(|cause| {
            check_status(input, &answer)?;
            Err(match errno(&cause) {
                Some(Errno::INVAL) => {
                    log!(debug, "the kernel does not pass {opcode} on");
                    Error::NotPermitted { opcode }
                }
                _ => self.refused(&format!("run {opcode}"))(cause),
            })
        })
    }
}

/// Something that one call of the libraries destroys.
#[derive(Debug)]
pub(super) struct Owned<T> {
    pub(super) handle: Handle<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    pub(super) kernel: Arc<Kernel>,
}

impl<T> Owned<T> {
    /// # Safety
    ///
    /// `handle` must be new, and `destroy` the call that destroys it.
    pub(super) unsafe fn new(
        kernel: &Arc<Kernel>,
        handle: Handle<T>,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> Self {
        Self { handle, destroy, kernel: kernel.clone() }
    }

    pub(super) fn destroy(self) -> Result<()> {
        // SAFETY: this is the handle's last use, and its context is open.
        let destroyed = status(unsafe { (self.destroy)(self.handle.get()) });
        destroyed.map_err(self.kernel.refused("destroy an object"))
    }
}

impl<T: std::fmt::Debug> Resource for Owned<T> {
    fn release(self: Box<Self>) -> Result<()> {
        self.destroy()
    }
}

#[derive(Debug)]
pub(super) struct DevxObject {
    owned: Owned<sys::mlx5dv_devx_obj>,
    /// If it has events.
    ticket: Option<Ticket>,
}

impl DevxObject {
    pub(super) fn create(kernel: &Arc<Kernel>, input: &[u8], output: &mut [u8]) -> Result<Self> {
        let (context, opcode) = (&kernel.context, header(input)?.opcode());
        let handle = kernel.command(input, output, |input, in_len, output, out_len| {
            let create = context.api.mlx5dv_devx_obj_create;
            // SAFETY: the context is open, and the mailboxes have those lengths.
            Handle::new(unsafe { create(context.get(), input, in_len, output, out_len) })
        })?;
        // SAFETY: the object is new.
        let owned = unsafe { Owned::new(kernel, handle, context.api.mlx5dv_devx_obj_destroy) };
        let answer = CommandOut::ref_from_prefix(output).ok();
        let number = answer.map(|(answer, _)| answer.object_id().value());
        let Some(subject) = number.and_then(|number| Subject::made_by(opcode, number)) else {
            return Ok(Self { owned, ticket: None });
        };
        if let Err(cause) = kernel.listener.watch(&owned.handle, subject.event_types()) {
            owned.destroy()?;
            return Err(kernel.refused("subscribe to events")(cause));
        }
        kernel.listener.gather();
        Ok(Self { owned, ticket: Some(kernel.listener.hub.enter(subject)) })
    }

    fn run(&self, call: sys::ObjectCommand, input: &[u8], output: &mut [u8]) -> Result<()> {
        self.owned.kernel.command(input, output, |input, in_len, output, out_len| {
            // SAFETY: the object is alive, and the mailboxes have those lengths.
            status(unsafe { call(self.owned.handle.get(), input, in_len, output, out_len) })
        })
    }
}

impl Resource for DevxObject {
    fn release(self: Box<Self>) -> Result<()> {
        let kernel = self.owned.kernel.clone();
        self.owned.destroy()?;
        if let Some(ticket) = self.ticket {
            kernel.listener.gather();
            kernel.listener.hub.leave(ticket);
        }
        Ok(())
    }
}

impl RawObject for DevxObject {
    fn modify(&self, input: &[u8], output: &mut [u8]) -> Result<()> {
        self.run(self.owned.kernel.context.api.mlx5dv_devx_obj_modify, input, output)
    }

    fn query(&self, input: &[u8], output: &mut [u8]) -> Result<()> {
        self.run(self.owned.kernel.context.api.mlx5dv_devx_obj_query, input, output)
    }

    fn subscribe(&self, signal: &Arc<Signal>) -> Result<()> {
        let Kernel { listener, .. } = &*self.owned.kernel;
        let subscribed = listener.signal(&self.owned.handle, signal);
        subscribed.map_err(self.owned.kernel.refused("subscribe to completion events"))?;
        // The kernel raises it for completions, and the hub when the device fails.
        self.ticket.inspect(|&cq| listener.hub.subscribe(cq, signal));
        listener.hub.check()
    }
}

#[derive(Debug)]
struct DevxUar(Handle<sys::mlx5dv_devx_uar>, Arc<Kernel>);

impl Resource for DevxUar {
    fn release(self: Box<Self>) -> Result<()> {
        // SAFETY: this is the handle's last use, and its context is open.
        unsafe { (self.1.context.api.mlx5dv_devx_free_uar)(self.0.get()) };
        Ok(())
    }
}

/// Takes the best register that `alloc` gives, and says whether it is write-combining. The plain
/// non-cached one is the context's own, on which libmlx5 arms every CQ.
fn best_uar<T>(writers: Writers, alloc: impl Fn(u32) -> io::Result<T>) -> io::Result<(T, bool)> {
    let combining = || alloc(sys::MLX5DV_UAR_ALLOC_TYPE_BF).map(|uar| (uar, true));
    let non_cached = |kind| alloc(kind).map(|uar| (uar, false));
    match writers {
        Writers::One => combining()
            .or_else(|cause| {
                log!(info, "there is no write-combining register, so no BlueFlame: {cause}");
                non_cached(sys::MLX5DV_UAR_ALLOC_TYPE_NC_DEDICATED)
            })
            .or_else(|_| non_cached(sys::MLX5DV_UAR_ALLOC_TYPE_NC)),
        Writers::Many => non_cached(sys::MLX5DV_UAR_ALLOC_TYPE_NC).or_else(|cause| {
            log!(info, "there is no non-cached register, so queues share another: {cause}");
            combining()
        }),
    }
}

pub(super) fn alloc_uar(
    kernel: &Arc<Kernel>,
    writers: Writers,
) -> Result<(UarPage, Box<dyn Resource>)> {
    let context = &kernel.context;
    // SAFETY: the context is open.
    let alloc =
        |kind| Handle::new(unsafe { (context.api.mlx5dv_devx_alloc_uar)(context.get(), kind) });
    let (uar, write_combining) =
        best_uar(writers, alloc).map_err(kernel.refused("allocate a doorbell register"))?;

    // SAFETY: the UAR is alive.
    let (register, id) = unsafe { ((*uar.get()).reg_addr.cast::<u8>(), (*uar.get()).page_id) };
    // Not `base_addr`: that is the host's page, which may hold many UARs.
    let offset = register.addr() % ADAPTER_PAGE;
    let base = NonNull::new(register.wrapping_sub(offset)).expect("a UAR is never at address 0");
    let page = UarPage { id, base, registers: vec![offset], write_combining };
    Ok((page, Box::new(DevxUar(uar, kernel.clone()))))
}

#[cfg(test)]
mod tests {
    use super::sys::{
        MLX5DV_UAR_ALLOC_TYPE_BF as BF, MLX5DV_UAR_ALLOC_TYPE_NC as NC,
        MLX5DV_UAR_ALLOC_TYPE_NC_DEDICATED as DEDICATED,
    };
    use super::*;

    #[test]
    fn many_writers_get_a_write_combining_page_only_if_there_is_no_other() {
        let taken = |offered: &[u32]| {
            let alloc = |kind| match offered.contains(&kind) {
                true => Ok(kind),
                false => Err(Errno::OPNOTSUPP.into()),
            };
            [Writers::One, Writers::Many].map(|writers| best_uar(writers, alloc).ok())
        };
        assert_eq!(taken(&[BF, NC, DEDICATED]), [Some((BF, true)), Some((NC, false))]);
        assert_eq!(taken(&[NC, DEDICATED]), [Some((DEDICATED, false)), Some((NC, false))]);
        assert_eq!(taken(&[NC]), [Some((NC, false)); 2]);
        assert_eq!(taken(&[BF]), [Some((BF, true)); 2]);
        assert_eq!(taken(&[]), [None; 2]);
    }
}
