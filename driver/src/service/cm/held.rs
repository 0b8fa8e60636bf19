//! Choosing a device's connection manager, and holding what it hands out.

use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use mlx5_prm::Field;

use super::own::Own;
use crate::backend::cm::Manager;
use crate::backend::wait_readable;
use crate::device::Device;
use crate::values::{Error, Result};

/// Has `work` use the kernel's manager where there is a kernel, and else ours.
pub(super) fn with_manager<T>(
    device: &Device,
    work: impl FnOnce(&dyn Manager) -> Result<T>,
) -> Result<T> {
    work(device.backend()?.connection_manager().unwrap_or(&Own(device)))
}

/// Refuses private data that a message's `field` has no room for.
pub(super) fn check_fits(data: &[u8], field: Field) -> Result<()> {
    let most = (field.bit_width() * field.count()) as u64 / u64::from(u8::BITS);
    if data.len() as u64 > most {
        return Err(Error::too_long(
            "the private data",
            data.len() as u64,
            "there is room for",
            most,
        ));
    }
    Ok(())
}

/// A listener or an exchange, which a child of `fork` can neither use nor end.
#[derive(Debug)]
pub(super) struct Held<T: ?Sized> {
    pub(super) device: Device,
    /// `None` only while it is dropped.
    inner: Option<Box<T>>,
}

impl<T: ?Sized> Held<T> {
    pub(super) fn new(device: &Device, inner: Box<T>) -> Self {
        Self { device: device.clone(), inner: Some(inner) }
    }

    pub(super) fn get(&mut self) -> Result<&mut T> {
        self.device.backend()?;
        Ok(self.inner.as_mut().expect("it is not being dropped"))
    }
}

impl<T: AsFd + ?Sized> AsFd for Held<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_ref().expect("it is not being dropped").as_fd()
    }
}

impl<T: ?Sized> Drop for Held<T> {
    fn drop(&mut self) {
        if self.device.backend().is_err() {
            mem::forget(self.inner.take());
        }
    }
}

/// Sleeps until `take` gives something, or until `deadline`.
pub(super) fn wait<S: AsFd, T>(
    source: &mut S,
    deadline: Option<Instant>,
    take: impl Fn(&mut S) -> Result<Option<T>>,
) -> Result<Option<T>> {
    loop {
        let taken = take(source)?;
        if taken.is_some() || !wait_readable(source.as_fd(), deadline)? {
            return Ok(taken);
        }
    }
}

/// As [`wait`], for a task. It takes nothing that it does not return in the same poll.
#[cfg(feature = "tokio")]
pub(super) async fn wait_async<S: AsFd, T>(
    source: &mut S,
    take: impl Fn(&mut S) -> Result<Option<T>>,
) -> Result<T> {
    tokio::task::coop::consume_budget().await;
    loop {
        match take(source)? {
            Some(taken) => return Ok(taken),
            None => crate::backend::readable(source.as_fd()).await?,
        }
    }
}
