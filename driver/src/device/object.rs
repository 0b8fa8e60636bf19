//! Owned handles to what firmware holds for us: objects and UARs.

use std::any::Any;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::{fmt, mem};

use mlx5_prm::Command;

use super::Device;
use crate::backend::{RawObject, Resource, Signal, UarPage, Writers, typed};
use crate::values::{Result, lock, log};

/// What must outlive a resource.
pub(super) type Kept = Vec<Box<dyn Any + Send + Sync>>;

/// A resource together with everything that must outlive it.
pub(super) struct Held<R: Resource + ?Sized = dyn Resource> {
    /// `None` only while dropping.
    resource: Option<Box<R>>,
    kept: Mutex<Kept>,
    device: Device,
}

impl<R: Resource + ?Sized> Held<R> {
    pub(super) fn new(device: &Device, resource: Box<R>, kept: Kept) -> Self {
        Self { resource: Some(resource), kept: kept.into(), device: device.clone() }
    }

    pub(super) fn keep(&self, dependency: impl Any + Send + Sync) {
        lock(&self.kept).push(Box::new(dependency));
    }

    pub(super) fn device(&self) -> &Device {
        &self.device
    }

    pub(super) fn resource(&self) -> Result<&R> {
        self.device.backend()?;
        Ok(self.resource.as_ref().expect("the resource is only taken by drop"))
    }
}

impl<R: Resource + ?Sized> Drop for Held<R> {
    fn drop(&mut self) {
        let released = match self.resource.take() {
            Some(resource) if self.device.backend().is_ok() => {
                let leak = |error: &_| {
                    log!(
                        warn,
                        "{:?} keeps an object, so all that it uses is leaked: {error}",
                        self.device
                    )
                };
                resource.release().inspect_err(leak).is_ok()
            }
            inherited => {
                mem::forget(inherited);
                false
            }
        };
        if !released {
            // The device may still be using any of these.
            mem::forget(mem::take(&mut self.kept));
        }
    }
}

impl<R: Resource + ?Sized> fmt::Debug for Held<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.resource.fmt(f)
    }
}

/// A firmware object. Dropping it destroys it; a DC target is drained first.
#[derive(Debug)]
pub(crate) struct FirmwareObject(pub(super) Held<dyn RawObject>);

impl FirmwareObject {
    /// For [`raw`](crate::raw), whose caller writes the command and so knows what it uses. The
    /// driver's own objects get all they use from [`Uses`](super::Uses).
    pub(crate) fn keep_for_raw(&mut self, dependency: impl Any + Send + Sync) {
        self.0.keep(dependency);
    }

    pub(crate) fn device(&self) -> &Device {
        &self.0.device
    }

    /// Runs a command that changes this object, whose number it must carry.
    pub(crate) fn modify<C: Command>(&self, command: &C) -> Result<C::Output> {
        self.modify_with(command, &[])
    }

    /// As [`FirmwareObject::modify`], with bytes that follow the command's layout.
    pub(crate) fn modify_with<C: Command>(&self, command: &C, tail: &[u8]) -> Result<C::Output> {
        let run = |input: &[u8], output: &mut [u8]| self.0.resource()?.modify(input, output);
        Ok(typed(command, tail, run)?.1)
    }

    /// Runs a command that reads this object, whose number it must carry.
    pub(crate) fn query<C: Command>(&self, command: &C) -> Result<C::Output> {
        Ok(typed(command, &[], |input, output| self.0.resource()?.query(input, output))?.1)
    }

    /// A signal that is raised at each completion event of this CQ, and when the device fails.
    /// Call it at most once for an object.
    pub(crate) fn subscribe(&self) -> Result<Arc<Signal>> {
        let signal = Arc::new(Signal::new()?);
        self.0.resource()?.subscribe(&signal)?;
        Ok(signal)
    }
}

/// A share of a UAR page: the CQ arming register and one or more send doorbell registers.
#[derive(Debug)]
pub(crate) struct Uar {
    page: UarPage,
    _held: Held,
}

impl Uar {
    /// The value for a context's `uar_page`.
    pub(crate) fn page_id(&self) -> u32 {
        self.page.id
    }

    /// The start of the 4 KiB page, mapped for as long as `self` lives.
    pub(crate) fn as_ptr(&self) -> NonNull<u8> {
        self.page.base
    }

    /// Whether BlueFlame may be used. If so, nobody else writes [`Uar::registers`]; if not, they
    /// may be shared and take only single 8-byte stores.
    pub(crate) fn is_write_combining(&self) -> bool {
        self.page.write_combining
    }

    /// Byte offsets of the usable send doorbell registers; never empty. A register has
    /// `1 << log_bf_reg_size` bytes, in two halves that BlueFlame uses in turn.
    pub(crate) fn registers(&self) -> &[usize] {
        &self.page.registers
    }
}

impl Device {
    /// Runs a command that concerns no object.
    pub(crate) fn general<C: Command>(&self, command: &C) -> Result<C::Output> {
        Ok(typed(command, &[], |input, output| self.backend()?.general(input, output))?.1)
    }

    /// Allocates doorbell registers.
    pub(crate) fn alloc_uar(&self, writers: Writers) -> Result<Uar> {
        let (page, resource) = self.backend()?.alloc_uar(writers)?;
        Ok(Uar { page, _held: Held::new(self, resource, Kept::new()) })
    }

    /// The value for a CQ context's `c_eqn`.
    pub(crate) fn completion_eqn(&self, vector: u32) -> Result<u32> {
        self.backend()?.completion_eqn(vector)
    }
}
