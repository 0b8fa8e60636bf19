//! The seam between the driver and the ways of reaching a device.
//!
//! Only the control path crosses it. Its shape is the one DEVX allows: an object is made by a
//! command and is afterwards reached through its handle, a ring is named by umem, and a region is
//! registered in its protection domain.

pub(crate) mod barrier;
pub(crate) mod cm;
pub(crate) mod devx;
pub(crate) mod hub;
mod mapping;
mod memory;
pub(crate) mod pci;
mod signal;
#[cfg(feature = "sim")]
pub(crate) mod sim;
pub(crate) mod sysfs;
pub(crate) mod vfio;

use std::fmt::Debug;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use mlx5_prm::{Command, CommandIn, CommandOut, CommandStatus};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use self::hub::EventHub;
#[cfg(not(mlx5_loom))]
pub(crate) use self::mapping::wiped_at_fork;
pub(crate) use self::mapping::{Span, UarPage, check_len, for_good, process_id};
pub(crate) use self::memory::{Attached, CardMemory, Domain, Keys, Memory};
#[cfg(feature = "tokio")]
pub(crate) use self::signal::{Registration, readable};
pub(crate) use self::signal::{Signal, deadline, wait_any, wait_readable};
pub use self::sysfs::DeviceInfo;
pub(crate) use self::sysfs::Identity;
use crate::values::{Counters, Error, Gid, LocalAddress, Port, Result, log};

/// The device's own page size, whatever the host's.
pub(crate) const ADAPTER_PAGE: usize = 4096;

/// The largest page that a umem is described in. Only umems of at least this size use it, and
/// those must not hold queues at an offset.
pub(crate) const LARGEST_PAGE: usize = 2 << 20;

/// One way of reaching a device.
///
/// Commands are whole mailboxes. One that firmware refuses is an [`Error::Command`].
///
/// [`Error::Command`]: crate::Error::Command
pub(crate) trait Backend: Debug + Send + Sync {
    /// Runs a command that concerns no object.
    fn general(&self, input: &[u8], output: &mut [u8]) -> Result<()>;

    /// Runs a command that makes an object.
    fn create(&self, input: &[u8], output: &mut [u8]) -> Result<Box<dyn RawObject>>;

    /// Allocates a protection domain and gives its number.
    fn alloc_pd(&self) -> Result<(u32, Box<dyn Domain>)>;

    /// Allocates doorbell registers.
    fn alloc_uar(&self, writers: Writers) -> Result<(UarPage, Box<dyn Resource>)>;

    /// Prepares writable memory for umems to be cut from it.
    fn attach(&self, memory: Span) -> Result<Box<dyn Attached>>;

    /// The address of the `ibv_pd` that the device adopted.
    fn adopted_domain(&self) -> Option<usize> {
        None
    }

    /// How many interrupts there are for completion events.
    fn completion_vectors(&self) -> u32 {
        1
    }

    /// The event queue that the completion queues of one of those name.
    fn completion_eqn(&self, vector: u32) -> Result<u32>;

    /// The speed of a link that is up, in Mb/s.
    fn link_speed(&self) -> Result<Option<u32>>;

    /// The present state of the port, without what the site has set up.
    fn port(&self) -> Result<Port>;

    /// The whole table of P_Keys of an InfiniBand port.
    fn pkeys(&self) -> Result<Vec<u16>>;

    /// The traffic class that the administrator has set for RoCE v2.
    fn traffic_class(&self) -> Option<u8> {
        None
    }

    /// The set of counters that the administrator sees as the port's. Set 0 needs no allocating.
    fn counter_set(&self) -> Result<u8>;

    /// What that set has counted.
    fn counters(&self) -> Result<Counters>;

    /// The ticks of the free-running clock.
    fn clock(&self) -> Result<u64>;

    /// Allocates memory on the card, in whatever state its last user left it.
    fn alloc_card_memory(&self, len: usize) -> Result<Box<dyn CardMemory>>;

    /// The next hop's MAC for `remote`, whose owner says that its own is `claimed`.
    fn resolve_mac(&self, local: &LocalAddress, remote: Gid, claimed: [u8; 6]) -> Result<[u8; 6]>;

    /// The kernel's connection manager. Where there is none, QP 1 is ours to create.
    fn connection_manager(&self) -> Option<&dyn cm::Manager> {
        None
    }

    /// Where the device's events arrive, and its failure is recorded.
    fn hub(&self) -> &EventHub;

    /// Moves pending events to the hub now, rather than when the back end's thread gets to it.
    fn collect_events(&self);

    /// Does that, and also looks whether the device has failed.
    fn refresh(&self) {
        self.collect_events();
    }
}

/// Who will write a doorbell register, which decides how it is best mapped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Writers {
    /// One queue, which can use BlueFlame if the page is write-combining.
    One,
    /// Any threads at once, with no lock. libmlx5 and UCX do that only on a non-cached page.
    Many,
}

/// Something that the device holds for us. Dropping it without releasing it leaks it.
pub(crate) trait Resource: Debug + Send + Sync {
    /// Gives it back. `Ok` promises that the device reaches no memory through it any more, which
    /// also holds for a failed device that has been cut off.
    fn release(self: Box<Self>) -> Result<()>;
}

/// A firmware object, as [`Backend::create`] made it.
pub(crate) trait RawObject: Resource {
    /// Runs a command that changes the object.
    fn modify(&self, input: &[u8], output: &mut [u8]) -> Result<()>;

    /// Runs a command that reads the object.
    fn query(&self, input: &[u8], output: &mut [u8]) -> Result<()>;

    /// Raises `signal` at each completion event of this CQ, and when the device fails.
    fn subscribe(&self, signal: &Arc<Signal>) -> Result<()>;
}

/// The thread on which a back end waits for its device's events.
#[derive(Debug)]
struct Server(Option<JoinHandle<()>>);

impl Server {
    fn spawn(serve: impl FnOnce() + Send + 'static) -> Result<Self> {
        let thread = thread::Builder::new().name("mlx5-events".into()).spawn(serve);
        Ok(Self(Some(thread.map_err(Error::io("start the thread for the device's events"))?)))
    }

    /// Waits for the thread, which must have been told to stop.
    fn join(&mut self) {
        // A panic there has been reported already.
        let _ = self.0.take().map(JoinHandle::join);
    }
}

/// Runs `command`, followed by `tail`, through a function that takes bytes.
pub(crate) fn typed<C: Command, T>(
    command: &C,
    tail: &[u8],
    run: impl FnOnce(&[u8], &mut [u8]) -> Result<T>,
) -> Result<(T, C::Output)> {
    let mut output = C::Output::new_zeroed();
    let value = run(&[command.as_bytes(), tail].concat(), output.as_mut_bytes())?;
    Ok((value, output))
}

/// What every command starts with.
fn header(input: &[u8]) -> Result<&CommandIn> {
    let too_short =
        |_| Error::invalid(format!("a command has at least {} bytes", CommandIn::BYTES));
    Ok(CommandIn::ref_from_prefix(input).map_err(too_short)?.0)
}

/// Turns firmware's refusal of a command into an error.
fn check_status(input: &[u8], output: &[u8]) -> Result<()> {
    let command = header(input)?;
    let (answer, _) = CommandOut::ref_from_prefix(output).expect("callers leave room for a header");
    match (answer.status(), answer.syndrome()) {
        (CommandStatus::OK, _) => Ok(()),
        (status, syndrome) => {
            let (opcode, op_mod) = (command.opcode(), command.op_mod());
            let refusal = Error::Command { opcode, op_mod, status, syndrome };
            log!(debug, "{refusal}");
            Err(refusal)
        }
    }
}
