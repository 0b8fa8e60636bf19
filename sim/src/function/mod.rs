//! The doors of one PCI function.

mod faults;
mod link;
mod site;

use std::hash::{Hash, Hasher};
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, io};

use crate::fabric::{Device, Fabric, Station};
use crate::log::{Record, Violation};
use crate::profile::Profile;
use crate::wire::udp::{Socket, Udp};

impl Fabric {
    /// Adds a function, which stays until its last handle is dropped.
    ///
    /// # Panics
    /// If the fabric has 4,095 functions already.
    pub fn add(&self, profile: Profile) -> Function {
        self.try_add(profile).expect("the fabric has a free address")
    }

    /// As [`add`](Self::add), but gives `None` if the fabric has 4,095 functions already.
    pub fn try_add(&self, profile: Profile) -> Option<Function> {
        let slot = self.lock().add(profile, None)?;
        Some(Function::new(self.clone(), slot))
    }

    /// Adds a function that also talks to those of other fabrics and processes, in RoCE v2 over UDP.
    /// Its profile should be on Ethernet, as a LID does not hold a whole address.
    ///
    /// # Errors
    /// If the address is in use or is not one of this machine.
    pub fn add_udp(&self, profile: Profile, udp: Udp) -> io::Result<Function> {
        let socket = Socket::bind(udp, self.thread())?;
        let slot = self.lock().add(profile, Some(socket));
        Ok(Function::new(self.clone(), slot.ok_or(io::ErrorKind::AddrInUse)?))
    }
}

/// Takes the function off its fabric when the last handle goes.
struct Plug {
    fabric: Fabric,
    slot: usize,
}

impl Drop for Plug {
    fn drop(&mut self) {
        // The device's handlers are the user's, so they are dropped without the lock.
        let device = self.fabric.lock().remove(self.slot);
        drop(device);
    }
}

/// A ConnectX PCI function with one port. Clones are handles to the same function.
///
/// A test needs only its faults and reports. A driver starts at configuration space:
///
/// ```
/// use mlx5_sim::{Fabric, Profile};
///
/// let function = Fabric::threaded().add(Profile::cx7());
/// let mut ids = [0; 4];
/// function.config_read(0, &mut ids);
/// assert_eq!(u32::from_le_bytes(ids), 0x1021_15b3);
/// ```
#[derive(Clone)]
pub struct Function(Arc<Plug>);

/// Handles are equal if they are to the same function.
impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Function {}

impl Hash for Function {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Function").field(&self.0.slot).finish()
    }
}

impl Function {
    fn new(fabric: Fabric, slot: usize) -> Self {
        Self(Arc::new(Plug { fabric, slot }))
    }

    fn station<T>(&self, access: impl FnOnce(&mut Station) -> T) -> T {
        access(self.0.fabric.lock().station(self.0.slot))
    }

    /// Runs `access` under the fabric's lock.
    fn with<T>(&self, access: impl FnOnce(&mut Device) -> T) -> T {
        self.station(|station| access(&mut station.device))
    }

    /// Like `with`, for an access that may give the fabric work.
    fn drive<T>(&self, access: impl FnOnce(&mut Device) -> T) -> T {
        let mut world = self.0.fabric.lock();
        let result = access(&mut world.station(self.0.slot).device);
        self.0.fabric.nudge(world);
        result
    }

    /// The fabric that the function is on.
    pub fn fabric(&self) -> &Fabric {
        &self.0.fabric
    }

    /// Reads configuration space.
    pub fn config_read(&self, offset: u64, bytes: &mut [u8]) {
        self.with(|device| device.firmware.config_read(offset, bytes));
    }

    /// Writes configuration space. The function reaches no memory until bus mastering is on.
    pub fn config_write(&self, offset: u64, bytes: &[u8]) {
        self.with(|Device { firmware, engine }| firmware.config_write(engine, offset, bytes));
    }

    /// Reads BAR0, at any width.
    pub fn bar_read(&self, offset: u64, bytes: &mut [u8]) {
        self.with(|Device { firmware, engine }| firmware.bar_read(engine, offset, bytes));
    }

    /// Writes BAR0. Commands run inside the write to their doorbell.
    ///
    /// # Safety
    ///
    /// A command can direct the function at any [mapped](Self::map) byte. So the write must keep
    /// the promises of whoever made the mappings, which for another's driver means not writing.
    ///
    /// ```compile_fail,E0133
    /// mlx5_sim::Fabric::stepped(0).add(mlx5_sim::Profile::cx8()).bar_write(0x18, &[0; 4]);
    /// ```
    #[allow(unsafe_code)]
    pub unsafe fn bar_write(&self, offset: u64, bytes: &[u8]) {
        self.drive(|Device { firmware, engine }| firmware.bar_write(engine, offset, bytes));
    }

    /// The 4 KiB page of an allocated UAR as plain memory, valid while any handle to the function
    /// lives. A store to it rings a doorbell, and the function clears the doorbells that it sees.
    pub fn uar_page(&self, index: u32) -> Option<NonNull<u8>> {
        self.drive(|device| device.engine.expose_uar(index))
    }

    /// Lets the function reach `len` bytes at `start` by the address `iova`, in place of whatever
    /// was mapped there.
    ///
    /// # Safety
    ///
    /// Until the range is unmapped or the last handle to the function is dropped, the bytes must
    /// stay valid for reads from any thread, and for writes if `writable`. No reference may cover
    /// bytes while the function has been told to write them.
    #[allow(unsafe_code)]
    pub unsafe fn map(&self, iova: u64, start: NonNull<u8>, len: usize, writable: bool) {
        // SAFETY: the table's contract is this function's, under which the caller keeps the bytes valid.
        self.with(|device| unsafe {
            device.engine.dma_mut().map(iova, start, len as u64, writable)
        });
    }

    /// As [`Function::map`], for a shared mapping of a file that somebody may shorten. An access to
    /// a page that the file has lost fails as one to unmapped memory does, and raises no signal.
    /// Each access costs two system calls, and no doorbell record or ring of entries may lie there.
    ///
    /// # Errors
    ///
    /// If the process cannot open the one descriptor that the function needs for such copying.
    ///
    /// # Safety
    ///
    /// As for [`Function::map`], except that the range need only stay mapped in the process.
    #[allow(unsafe_code)]
    pub unsafe fn map_file_view(
        &self,
        iova: u64,
        start: NonNull<u8>,
        len: usize,
        writable: bool,
    ) -> std::io::Result<()> {
        // SAFETY: the table's contract is this function's, under which the caller keeps the view.
        self.with(|device| unsafe {
            device.engine.dma_mut().map_file_view(iova, start, len as u64, writable)
        })
    }

    /// How many ranges are mapped. Each would be one mapping of a real IOMMU.
    pub fn mappings(&self) -> usize {
        self.with(|device| device.engine.dma_mut().mappings())
    }

    /// Takes away whatever is mapped in a range. No access to it is in progress afterwards.
    pub fn unmap(&self, iova: u64, len: u64) {
        self.with(|device| device.engine.dma_mut().unmap(iova, len));
    }

    /// Has an MSI-X vector call `handler`, which must not call into the fabric or its functions.
    pub fn set_interrupt(&self, vector: u32, handler: impl FnMut() + Send + 'static) {
        self.with(|device| device.engine.set_interrupt(vector, Some(Box::new(handler))));
    }

    /// Disconnects an MSI-X vector.
    pub fn clear_interrupt(&self, vector: u32) {
        self.with(|device| device.engine.set_interrupt(vector, None));
    }

    /// A function-level reset. Mappings, interrupt handlers and link faults stay.
    pub fn reset(&self) {
        self.with(|Device { firmware, engine }| firmware.reset(engine));
    }

    /// The rules that drivers have broken since the last call; at most the first 1,024.
    pub fn take_violations(&self) -> Vec<Violation> {
        self.with(|device| std::mem::take(&mut device.engine.log().violations))
    }

    /// Shows `tracer` every command, send WQE, CQE and violation from now on. It must not call
    /// into the fabric or its functions. If it panics, that becomes a violation.
    pub fn set_trace(&self, tracer: impl FnMut(Record<'_>) + Send + 'static) {
        self.with(|device| device.engine.log().tracer.replace(Box::new(tracer)));
    }
}
