//! Opening a device by name.

use std::ffi::c_void;
use std::net::IpAddr;
use std::path::Path;
use std::ptr::NonNull;
use std::time::Duration;

use super::Device;
use crate::backend::devx::Devx;
use crate::backend::pci::bus::Bus;
use crate::backend::pci::{Pci, Settings};
#[cfg(feature = "sim")]
use crate::backend::sim::{self, SimBus};
use crate::backend::vfio::Vfio;
use crate::backend::{DeviceInfo, sysfs};
use crate::values::{Error, Result};

/// How to open a device, where [`Device::open`] does not do.
///
/// All but [`OpenOptions::blueflame_qps`] concern devices that no kernel driver runs: those on VFIO,
/// and the model.
///
/// ```
/// use std::time::Duration;
///
/// let device = mlx5::OpenOptions::new().command_timeout(Duration::from_secs(5)).open("sim")?;
/// # Ok::<(), mlx5::Error>(())
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct OpenOptions {
    pci: Settings,
    pub(super) blueflame_qps: usize,
}

impl Default for OpenOptions {
    fn default() -> Self {
        Self {
            blueflame_qps: 32,
            pci: Settings {
                command_timeout: Duration::from_secs(60),
                ip_address: None,
                gid_entries: 1,
                neighbours: Default::default(),
            },
        }
    }
}

impl OpenOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long firmware may take over a command before the device is given up as failed. The
    /// default is Linux's, 60 seconds.
    pub fn command_timeout(mut self, command_timeout: Duration) -> Self {
        self.pci.command_timeout = command_timeout;
        self
    }

    /// The port's address on RoCE. The default is the link-local IPv6 address of its MAC. A model
    /// that talks over UDP always has the address of its socket.
    pub fn ip_address(mut self, address: IpAddr) -> Self {
        self.pci.ip_address = Some(address);
        self
    }

    /// How many entries of the GID table hold the port's address on RoCE, for programs that have an
    /// index fixed. The default, and the least, is 1.
    pub fn gid_entries(mut self, count: u8) -> Self {
        self.pci.gid_entries = count.max(1);
        self
    }

    /// The MAC to which packets for `address` go on RoCE: the peer's own, or a router's. Call it
    /// once for each peer.
    ///
    /// The driver has no ARP. The [connection manager](crate::cm) needs this for every peer, also
    /// to answer it, unless the peer's IPv6 address is derived from its MAC or it is another model.
    pub fn neighbour(mut self, address: IpAddr, mac: [u8; 6]) -> Self {
        self.pci.neighbours.insert(address.into(), mac);
        self
    }

    /// How many QPs at a time may have a doorbell register to themselves, which
    /// [BlueFlame](crate::QpBuilder::blueflame) needs. Further ones share registers, and ring
    /// 8-byte doorbells. The default is 32.
    ///
    /// Two such registers take one UAR page, of which a card has a few thousand for all processes.
    pub fn blueflame_qps(mut self, count: usize) -> Self {
        self.blueflame_qps = count;
        self
    }

    /// As [`Device::open`].
    ///
    /// # Errors
    ///
    /// As for [`Device::open`], and [`Error::Address`] if the [IP address](Self::ip_address) is
    /// unspecified or multicast.
    pub fn open(&self, name: &str) -> Result<Device> {
        let name = name.trim();
        let unknown = |advice| Error::NoDevice { name: name.into(), advice };
        match name.split_at(name.find([':', ',']).unwrap_or(name.len())) {
            ("vfio", rest) => self.start(name, Vfio::open(rest.trim_start_matches(':'))?),
            #[cfg(feature = "sim")]
            ("sim", rest) => self.start_sim(name, &sim::function(rest).map_err(unknown)?),
            #[cfg(not(feature = "sim"))]
            ("sim", _) => {
                Err(unknown("the model needs the `sim` feature of the crate mlx5".into()))
            }
            _ => {
                let found = Device::list()?;
                match found.iter().find(|info| info.name == name) {
                    Some(info) => {
                        Device::new(name.into(), info.identity(), Devx::open(name)?, self)
                    }
                    None => Err(unknown(choices(&found))),
                }
            }
        }
    }

    /// As [`Device::on_sim`].
    ///
    /// # Errors
    ///
    /// As for [`Device::on_sim`].
    #[cfg(feature = "sim")]
    pub fn on_sim(&self, function: &mlx5_sim::Function) -> Result<Device> {
        self.start_sim("sim", function)
    }

    /// As [`Device::from_verbs`].
    ///
    /// # Errors
    ///
    /// As for [`Device::from_verbs`].
    ///
    /// # Safety
    ///
    /// As for [`Device::from_verbs`].
    #[allow(unsafe_code)]
    pub unsafe fn on_verbs(
        &self,
        context: NonNull<c_void>,
        pd: Option<NonNull<c_void>>,
    ) -> Result<Device> {
        // SAFETY: the embedding program keeps both alive for as long as the device lives.
        let devx = unsafe { Devx::adopt(context, pd) }?;
        let info = Device::list()?.into_iter().find(|info| info.name == devx.name());
        Device::new(
            devx.name().into(),
            info.map(|info| info.identity()).unwrap_or_default(),
            devx,
            self,
        )
    }

    #[cfg(feature = "sim")]
    fn start_sim(&self, name: &str, function: &mlx5_sim::Function) -> Result<Device> {
        // Other processes find the function by its GID.
        let socket = function.udp_address().map(|socket| IpAddr::V4(*socket.ip()));
        let mut options = self.clone();
        options.pci.ip_address = socket.or(self.pci.ip_address);
        let device = options.start(name, SimBus::take(function)?)?;
        device.0.model.get_or_init(|| function.clone());
        Ok(device)
    }

    fn start(&self, name: &str, bus: impl Bus + 'static) -> Result<Device> {
        let pci = Pci::open(bus, &self.pci)?;
        Device::new(name.into(), pci.identity()?, pci, self)
    }
}

fn choices(found: &[DeviceInfo]) -> String {
    let names: Vec<_> = found.iter().map(|info| &*info.name).collect();
    let kernel = match &names[..] {
        [] => "the kernel has no ConnectX device (with a card, run `modprobe mlx5_ib`)".into(),
        names => format!("the kernel has {}", names.join(", ")),
    };
    format!("{kernel}; other names are vfio:PCI-ADDRESS, sim, sim:cx5 to sim:cx8 and sim:FILE")
}

impl Device {
    /// The ConnectX devices that the kernel drives, with `mlx5_2` before `mlx5_10`.
    ///
    /// It needs neither rdma-core nor permission to open them.
    ///
    /// ```
    /// for found in mlx5::Device::list()? {
    ///     println!("{} is at {}", found.name, found.pci_address);
    /// }
    /// # Ok::<(), mlx5::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Io`] if the kernel's list in sysfs cannot be read. A machine without RDMA gives an
    /// empty list.
    pub fn list() -> Result<Vec<DeviceInfo>> {
        sysfs::list(Path::new(sysfs::CLASS))
    }

    /// Opens the device of this name. It never falls back to another.
    ///
    /// | Name | Device |
    /// |---|---|
    /// | `mlx5_0` | One that the kernel drives, through DEVX. [`Device::list`] gives the names. |
    /// | `vfio:0000:3b:00.0` | A function bound to vfio-pci. Opening resets it. |
    /// | `sim`, `sim:cx5` to `sim:cx8` | A new software model, by default of a ConnectX-8. |
    /// | `sim:FILE` | A new model with the capabilities that `mlx5 caps --save` wrote. |
    ///
    /// Models need the `sim` feature. Those of one process reach each other. Options follow a
    /// model's name after commas, as in `sim:cx7,roce`:
    ///
    /// | Option | Effect |
    /// |---|---|
    /// | `ib`, `roce` | Chooses the link layer. |
    /// | `udp` | Reaches models in other processes, from a free loopback address. Implies `roce`. |
    /// | `udp=ADDRESS[:PORT]` | The same, from this IPv4 address. Peers must use the same port. |
    /// | `pcap=FILE` | Writes the packets of all models that the process opens by name to a file. |
    ///
    /// # Errors
    ///
    /// - [`Error::NoDevice`] if nothing has this name, or a model's file or option cannot be used.
    /// - Through the kernel, [`Error::MissingLibrary`] without rdma-core,
    ///   [`Error::PermissionDenied`] without access to the device file, and [`Error::DevxDisabled`]
    ///   if the kernel or firmware does not offer DEVX.
    /// - Through VFIO, [`Error::NotAssignable`] or [`Error::PermissionDenied`] if the function
    ///   cannot be taken over. On Ethernet, [`Error::Unsupported`] if it lacks RoCE and
    ///   [`Error::Address`] if it has no MAC address.
    /// - A [device error](crate::Error#device-errors).
    pub fn open(name: &str) -> Result<Self> {
        OpenOptions::new().open(name)
    }

    /// Resets and opens a function of the model, on a fabric of the caller's own.
    ///
    /// The caller's handle stays good for injecting faults and reading the model's log. Its
    /// registers are the driver's now, as a card's would be.
    ///
    /// ```
    /// use mlx5::sim::{Fabric, Profile};
    ///
    /// let function = Fabric::stepped(1).add(Profile::cx7());
    /// let device = mlx5::Device::on_sim(&function)?;
    /// drop(device);
    /// assert!(function.take_violations().is_empty());
    /// # Ok::<(), mlx5::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] if the function is already open, [`Error::Unsupported`] if its
    /// port is Ethernet and it lacks RoCE, or a [device error](crate::Error#device-errors).
    #[cfg(feature = "sim")]
    pub fn on_sim(function: &mlx5_sim::Function) -> Result<Self> {
        OpenOptions::new().on_sim(function)
    }

    /// Works within an `ibv_context` that the program has opened already.
    ///
    /// If an `ibv_pd` is given, every protection domain of the device is that one, so queues can
    /// use the program's memory regions. Neither is closed by the device, and the context's
    /// asynchronous events stay the program's to read.
    ///
    /// ```
    /// use std::{ffi::c_void, ptr::NonNull};
    /// use mlx5::{Device, Pd};
    ///
    /// /// # Safety
    /// /// As for `Device::from_verbs`.
    /// unsafe fn adopt(context: NonNull<c_void>, pd: NonNull<c_void>) -> mlx5::Result<Pd> {
    ///     Pd::new(&unsafe { Device::from_verbs(context, Some(pd)) }?)
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::DevxDisabled`] if the context was opened without DEVX, [`Error::NoDevice`] if it is
    /// not a ConnectX's, [`Error::InvalidArgument`] if `pd` belongs to another context,
    /// [`Error::MissingLibrary`] if rdma-core cannot be loaded, or a
    /// [device error](crate::Error#device-errors).
    ///
    /// # Safety
    ///
    /// `context` must point to an `ibv_context`, and `pd` to an `ibv_pd`, of the shared library
    /// `libibverbs.so.1`. Both must outlive the device and everything made from it. No other
    /// memory key of the domain may cover an address from 2^60 on, where this crate's regions are.
    #[allow(unsafe_code)]
    pub unsafe fn from_verbs(
        context: NonNull<c_void>,
        pd: Option<NonNull<c_void>>,
    ) -> Result<Self> {
        // SAFETY: the embedding program keeps both alive, and its own keys below 2^60.
        unsafe { OpenOptions::new().on_verbs(context, pd) }
    }
}
