//! The devices that `--device` named.

use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex};

use mlx5::Device;

use super::process::{PerProcess, lock, without_signals};
use super::{network, report, setting};

/// What a program gets that loads the library without `mlx5 run`.
const DEFAULT: &str = "mlx5_0 uverbs0 sim,udp";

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

    /// This process's one handle to it, which stays open. A failure is explained to the user.
    pub(crate) fn open(&self) -> mlx5::Result<Device> {
        static OPEN: PerProcess<Mutex<BTreeMap<String, Device>>> = PerProcess::new();

        let mut open = lock(OPEN.get());
        if let Some(device) = open.get(&*self.name) {
            return Ok(device.clone());
        }
        let Self { name, description, .. } = self;
        let device = without_signals(|| Device::open(description)).inspect_err(|error| {
            let advice = match self.has_address() {
                true => ". Only one process can have an address; plain `udp` gives each its own",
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
