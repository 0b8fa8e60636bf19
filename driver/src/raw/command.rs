//! Any firmware command, and what hand-made objects need.

use std::any::Any;
use std::ptr::NonNull;

use mlx5_prm::Command;

use self::sealed::Sealed;
use crate::backend::{Span, Writers};
use crate::device;
use crate::device::{Device, DmaBuffer, Uses};
use crate::queue::cq::Cq;
use crate::queue::qp::{DcTarget, Qp, XrcReceiver};
use crate::queue::recv::SrqHandle;
use crate::values::Result;

/// Runs a command that concerns no object. The kernel passes on only some queries.
///
/// ```
/// use mlx5::prm::QueryAdapterIn;
///
/// let device = mlx5::Device::open("sim")?;
/// // SAFETY: a query changes nothing.
/// let answer = unsafe { mlx5::raw::execute(&device, &QueryAdapterIn::new()) }?;
/// println!("{answer:?}");
/// # Ok::<(), mlx5::Error>(())
/// ```
///
/// # Errors
///
/// A [device error](crate::Error#device-errors): above all
/// [`Error::Command`](crate::Error::Command) if firmware refuses, and
/// [`Error::NotPermitted`](crate::Error::NotPermitted) if the kernel does not pass the command on.
///
/// # Safety
///
/// The command must not let the device write memory that Rust refers to or may free, and must not
/// change what this crate's handles rely on: the keys, rings and sizes of their objects, or the
/// running of the function. A query never does.
pub unsafe fn execute<C: Command>(device: &Device, command: &C) -> Result<C::Output> {
    device.general(command)
}

/// As [`execute`], on whole mailboxes: for an input or output that goes on past its layout.
///
/// # Errors
///
/// As for [`execute`].
///
/// # Safety
///
/// As for [`execute`].
pub unsafe fn execute_bytes(device: &Device, input: &[u8], output: &mut [u8]) -> Result<()> {
    device.backend()?.general(input, output)
}

/// Runs a command that changes `object`, whose number it must carry.
///
/// # Errors
///
/// As for [`execute`].
///
/// # Safety
///
/// As for [`execute`].
pub unsafe fn modify<C: Command>(object: &impl AsObject, command: &C) -> Result<C::Output> {
    object.object().0.modify(command)
}

/// Runs a command that reads `object`, whose number it must carry.
///
/// # Errors
///
/// As for [`execute`].
///
/// # Safety
///
/// As for [`execute`]: only the kernel checks that the command is a query.
pub unsafe fn query<C: Command>(object: &impl AsObject, command: &C) -> Result<C::Output> {
    object.object().0.query(command)
}

/// The value for a CQ context's `c_eqn`.
///
/// # Errors
///
/// Only a [device error](crate::Error#device-errors).
pub fn completion_eqn(device: &Device) -> Result<u32> {
    device.completion_eqn(0)
}

/// A handle to a firmware object, for [`modify`] and [`query`].
pub trait AsObject: Sealed {}

mod sealed {
    #[derive(Debug)]
    pub struct Borrowed<'a>(pub(super) &'a crate::device::FirmwareObject);

    pub trait Sealed {
        fn object(&self) -> Borrowed<'_>;
    }
}

macro_rules! objects {
    ($([$($generic:ident),*] $handle:ty, $this:ident => $object:expr;)*) => {$(
        impl<$($generic),*> AsObject for $handle {}

        impl<$($generic),*> Sealed for $handle {
            fn object(&self) -> sealed::Borrowed<'_> {
                let $this = self;
                sealed::Borrowed($object)
            }
        }
    )*};
}

objects! {
    [] Object, object => &object.0;
    [T, R] Qp<T, R>, qp => &qp.core.object;
    [] Cq, cq => cq.as_ref().object();
    [] SrqHandle, srq => srq.object();
    [] DcTarget, target => &target.object;
    [] XrcReceiver, receiver => &receiver.core.object;
}

/// An object made by a command of the caller's. Dropping it destroys it.
///
/// ```
/// use mlx5::prm::{Cqc, CreateCqIn, Log2, QueryCqIn, u24};
/// use mlx5::raw::{self, Object, Uar, Umem};
///
/// let device = mlx5::Device::open("sim")?;
/// let (ring, record, uar) = (Umem::new(&device, 4096)?, Umem::new(&device, 8)?, Uar::new(&device)?);
/// let context = Cqc::new()
///     .with_log_cq_size(Log2::from_count(64).unwrap())
///     .with_c_eqn_or_apu_element(raw::completion_eqn(&device)?)
///     .with_uar_page(u24::new(uar.id()))
///     .with_dbr_umem_id(record.id());
/// let command = CreateCqIn::new().with_cq_context(context).with_cq_umem_id(ring.id());
/// // SAFETY: the CQ reaches only the two umems, which it is about to keep.
/// let (mut cq, made) = unsafe { Object::create(&device, &command, &[]) }?;
/// cq.keep((ring, record, uar));
///
/// // SAFETY: a query changes nothing.
/// let answer = unsafe { raw::query(&cq, &QueryCqIn::new().with_cqn(made.cqn())) }?;
/// assert_eq!(answer.cq_context().log_cq_size().count(), 64);
/// # Ok::<(), mlx5::Error>(())
/// ```
#[derive(Debug)]
pub struct Object(pub(super) device::FirmwareObject);

impl Object {
    /// Runs a command that makes an object; `tail` follows its layout. Memory is named by
    /// [`Umem`], never by a list of pages.
    ///
    /// # Errors
    ///
    /// As for [`execute`].
    ///
    /// # Safety
    ///
    /// As for [`execute`], for as long as the object lives.
    pub unsafe fn create<C: Command>(
        device: &Device,
        command: &C,
        tail: &[u8],
    ) -> Result<(Self, C::Output)> {
        Uses::new(device).create(command, tail).map(|(object, output)| (Self(object), output))
    }

    /// Attaches something that the object uses. It is dropped after the object is destroyed, and
    /// never if the device refuses that.
    pub fn keep(&mut self, dependency: impl Any + Send + Sync) {
        self.0.keep_for_raw(dependency);
    }
}

/// Zeroed, page-aligned memory that an [`Object`] can use as a ring or a doorbell record.
#[derive(Debug)]
pub struct Umem(DmaBuffer);

impl Umem {
    /// Allocates and registers `len` bytes that the device may read and write. A ring must start at
    /// offset 0 in a umem of 2 MiB or more, and in any umem before Linux 5.13, or before 6.7 if the
    /// host's pages are larger than 4 KiB.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`](crate::Error::InvalidArgument) if `len` is 0 or beyond all
    /// memory, [`Error::MemlockLimit`](crate::Error::MemlockLimit) if the process may not pin that
    /// much, or another [device error](crate::Error#device-errors).
    pub fn new(device: &Device, len: usize) -> Result<Self> {
        DmaBuffer::new(device, len, true).map(Self)
    }

    /// Registers memory of the caller's, such as a GPU's. `owner` is dropped once the device can
    /// no longer reach it.
    ///
    /// # Errors
    ///
    /// As for [`Umem::new`].
    ///
    /// # Safety
    ///
    /// The bytes must stay mapped and writable until then.
    pub unsafe fn from_raw_parts(
        device: &Device,
        start: NonNull<u8>,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        // SAFETY: the program keeps the bytes mapped and writable for as long as `owner` lives.
        let memory = unsafe { Span::borrowed(start, len, owner) }?;
        DmaBuffer::over(device, memory, true).map(Self)
    }

    /// The value for a command's `umem_id` fields.
    pub fn id(&self) -> u32 {
        self.0.umem_id_for_raw()
    }

    /// The first byte.
    pub fn as_ptr(&self) -> NonNull<u8> {
        self.0.as_ptr()
    }
}

/// Doorbell registers for an [`Object`].
#[derive(Debug)]
pub struct Uar(device::Uar);

impl Uar {
    /// Allocates them: write-combining if the platform allows.
    ///
    /// # Errors
    ///
    /// Only a [device error](crate::Error#device-errors).
    pub fn new(device: &Device) -> Result<Self> {
        device.alloc_uar(Writers::One).map(Self)
    }

    /// The value for a context's `uar_page`.
    pub fn id(&self) -> u32 {
        self.0.page_id()
    }

    /// The start of the 4 KiB page.
    pub fn page(&self) -> NonNull<u8> {
        self.0.as_ptr()
    }

    /// A send doorbell register in that page.
    pub fn register(&self) -> NonNull<u8> {
        self.page().map_addr(|page| page.saturating_add(self.0.registers()[0]))
    }

    /// Whether the register takes BlueFlame copies. If not, it may be shared, and takes only
    /// single stores of 8 bytes.
    pub fn is_write_combining(&self) -> bool {
        self.0.is_write_combining()
    }
}
