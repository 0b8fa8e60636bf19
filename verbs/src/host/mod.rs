//! The process's devices, and what is said on standard error.

use std::fmt;
use std::sync::{LazyLock, Mutex};

use mlx5::Device;
use mlx5_prm::wqe::Transport;

/// A device as the program sees it.
#[derive(Debug, Default)]
pub(crate) struct Card {
    pub(crate) name: String,
    pub(crate) dev_name: String,
    pub(crate) ibdev_path: String,
    pub(crate) dev_path: String,
    opened: Mutex<Option<(u32, Device)>>,
}

impl Card {
    /// The same device for every call of one process.
    pub(crate) fn open(&self) -> mlx5::Result<Device> {
        let mut opened = self.opened.lock().expect("opening does not panic");
        match opened.as_ref().filter(|(process, _)| *process == std::process::id()) {
            Some((_, device)) => Ok(device.clone()),
            None => Ok(opened.insert((std::process::id(), Device::open("sim,udp")?)).1.clone()),
        }
    }

    pub(crate) fn is_model(&self) -> bool {
        true
    }
}

pub(crate) fn cards() -> &'static [Card] {
    static CARDS: LazyLock<[Card; 1]> = LazyLock::new(|| {
        [Card { name: "mlx5_0".into(), dev_name: "uverbs0".into(), ..Card::default() }]
    });
    &*CARDS
}

pub(crate) fn note(text: fmt::Arguments<'_>) {
    eprintln!("mlx5 run: {text}");
}

pub(crate) fn failed_completion(_wr_id: u64, _cqe: &[u8], _wqe: Option<(&[u8], Transport)>) {}

pub(crate) fn made(_kind: &'static str) {}

pub(crate) fn gone(_kind: &'static str) {}
