//! The devices that `--device` named.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs;
use std::sync::{LazyLock, Mutex};

use mlx5::{Device, GidEntry, GidType, OpenOptions};

use super::process::{PerProcess, lock, without_signals};
use super::{network, report, setting};

/// What a program gets that loads the library without `mlx5 run`.
const DEFAULT: &str = "mlx5_0 uverbs0 sim,udp";

/// Programs often have a GID index fixed: 1 for Linux's software RoCE, or 3 for a ConnectX.
const GID_ENTRIES: u8 = 4;

/// A device, be it a card or a model.
#[derive(Debug)]
pub(crate) struct Card {
    /// As verbs knows it, such as `mlx5_0`.
    pub(crate) name: String,
    /// Its name under `/dev/infiniband`.
    pub(crate) dev_name: String,
    pub(crate) ibdev_path: String,
    pub(crate) dev_path: String,
    /// As the driver knows it, such as `sim:cx7,udp`.
    pub(crate) description: String,
}

pub(crate) fn cards() -> &'static [Card] {
    static CARDS: LazyLock<Vec<Card>> = LazyLock::new(|| {
        let listed = setting("DEVICES").and_then(|list| list.into_string().ok());
        listed.as_deref().unwrap_or(DEFAULT).lines().filter_map(Card::parse).collect()
    });
    &CARDS
}

impl Card {
    fn parse(line: &str) -> Option<Self> {
        let (name, rest) = line.split_once(' ')?;
        let (dev_name, description) = rest.split_once(' ')?;
        Some(Self {
            name: name.into(),
            dev_name: dev_name.into(),
            ibdev_path: format!("/sys/class/infiniband/{name}"),
            dev_path: format!("/sys/class/infiniband_verbs/{dev_name}"),
            description: description.into(),
        })
    }

    pub(crate) fn is_model(&self) -> bool {
        self.description.split([':', ',']).next() == Some("sim")
    }

    /// Whether it is a model that was given its address, which only one process can have.
    pub(crate) fn has_address(&self) -> bool {
        self.description.contains("udp=")
    }

    /// Whether the kernel drives it, and so has its files and its connection manager.
    pub(crate) fn is_kernels(&self) -> bool {
        self.name == self.description
    }

    /// The index of the network interface behind a GID, or 0 if there is none.
    pub(crate) fn interface_index(&self, entry: &GidEntry) -> u32 {
        let path = format!("{}/ports/1/gid_attrs/ndevs/{}", self.ibdev_path, entry.index);
        let name = (entry.gid_type != GidType::InfiniBand).then(|| fs::read_to_string(path).ok());
        let name = name.flatten().and_then(|name| CString::new(name.trim()).ok());
        // SAFETY: the name is a C string.
        name.map_or(0, |name| unsafe { libc::if_nametoindex(name.as_ptr()) })
    }

    /// This process's one handle to it, which stays open. A failure is explained to the user.
    pub(crate) fn open(&self) -> mlx5::Result<Device> {
        static OPEN: PerProcess<Mutex<BTreeMap<String, Device>>> = PerProcess::new();

        let mut open = lock(OPEN.get());
        if let Some(device) = open.get(&*self.name) {
            return Ok(device.clone());
        }
        let Self { name, description, .. } = self;
        let device =
            without_signals(|| OpenOptions::new().gid_entries(GID_ENTRIES).open(description))
                .inspect_err(|error| {
                    let advice = match self.has_address() {
                        true => {
                            ". Only one process can have an address; plain `udp` gives each its own"
                        }
                        false => "",
                    };
                    report::note(format_args!("cannot open {name}: {error}{advice}"));
                })?;
        if let Some(model) = device.model() {
            if open.values().all(|other| other.model().is_none()) {
                network::prepare_fabric(model.fabric());
            }
            network::prepare(name.clone(), model);
        }
        open.insert(name.clone(), device.clone());
        Ok(device)
    }
}
