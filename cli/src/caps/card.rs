//! Gets a card's identity and pages, from the device or from a file.

use std::path::Path;

use anyhow::{Context, Result};
use mlx5::CapabilitySet::{Current, Maximum};
use mlx5::sim::Profile;
use mlx5::{Device, Error};
use mlx5_prm::{CapType, u15};
use serde_json::{Value, json};

use crate::device::is_model;
use crate::output::printable;
use crate::{input, product};

/// How many pages are asked for. Linux 7.2 knows none past 0x28; a new generation adds a few.
const PAGES: u16 = 0x80;

/// Every page that firmware gives, but for those that have neither a name nor a set bit.
/// `refused` is told of each that it does not give.
pub(crate) fn query(device: &Device, mut refused: impl FnMut(&str, &Error)) -> Result<Profile> {
    let mut card = Profile::empty(device.name())
        .with_device_id(device.pci_device_id())
        .with_firmware(device.firmware_version());
    for which in (0..PAGES).map(|number| CapType::from_raw(u15::new(number))) {
        let number = which.raw();
        let current = match device.capability_page(which, Current) {
            Err(error @ Error::Command { .. }) => {
                refused(&format!("{number:#x}"), &error);
                continue;
            }
            current => current?,
        };
        let maximum = match device.capability_page(which, Maximum) {
            Err(error @ Error::Command { .. }) => {
                refused(&format!("{number:#x} (its maximum)"), &error);
                current.clone()
            }
            maximum => maximum?,
        };
        if which.name().is_some() || current.iter().chain(&maximum).any(|&byte| byte != 0) {
            card = card.with_page(which, &current, &maximum);
        }
    }
    Ok(card)
}

pub(super) fn load(path: &Path) -> Result<Profile> {
    let (name, file) = input::open(path)?;
    Profile::read(file).context(name)
}

/// The device or saved file that `name` stands for.
pub(super) fn find(name: &str) -> Result<Profile> {
    let is_file = name == "-" || name.contains(['.', '/']) || Path::new(name).is_file();
    if is_file && !is_model(name) && !name.starts_with("vfio:") {
        load(Path::new(name))
    } else {
        query(&Device::open(name)?, |_, _| ())
    }
}

/// One line that says which card this is.
pub(super) fn title(card: &Profile) -> String {
    format!(
        "{}: PCI device {:#06x}, firmware {}, {:?}, {}{}",
        printable(card.name()).replace('\n', " "),
        card.device_id(),
        firmware(card),
        card.link_layer(),
        product::shown(card.device_id()),
        if is_model(card.name()) { " (the software model)" } else { "" },
    )
}

pub(super) fn identity(card: &Profile) -> Value {
    json!({"device": card.name(), "pci_device_id": card.device_id(), "product": product::name(card.device_id()), "firmware": firmware(card)})
}

pub(crate) fn firmware(card: &Profile) -> String {
    let [major, minor, sub_minor] = card.firmware();
    format!("{major}.{minor}.{sub_minor:04}")
}
