//! Gets a card's identity and pages, from the device or from a file.

use std::path::Path;

use anyhow::{Context, Result};
use mlx5::CapabilitySet::{Current, Maximum};
use mlx5::sim::Profile;
use mlx5::{Device, Error};
use mlx5_prm::{CapType, u15};
use serde_json::{Value, json};

use crate::device::is_model;
use crate::input;
use crate::output::printable;

/// How many pages are asked for. Linux 7.2 knows none past 0x28; a new generation adds a few.
const PAGES: u16 = 0x80;

/// Every page that firmware gives, but for those that have neither a name nor a set bit.
pub(super) fn query(device: &Device) -> Result<Profile> {
    let mut card = Profile::empty(device.name())
        .with_device_id(device.pci_device_id())
        .with_firmware(device.firmware_version());
    for which in (0..PAGES).map(|number| CapType::from_raw(u15::new(number))) {
        let current = match device.capability_page(which, Current) {
            Err(Error::Command { .. }) => continue,
            current => current?,
        };
        let maximum = match device.capability_page(which, Maximum) {
            Err(Error::Command { .. }) => current.clone(),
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
        query(&Device::open(name)?)
    }
}

/// One line that says which card this is.
pub(super) fn title(card: &Profile) -> String {
    format!(
        "{}: PCI device {:#06x}, firmware {}, {:?}{}",
        printable(card.name()).replace('\n', " "),
        card.device_id(),
        firmware(card),
        card.link_layer(),
        if is_model(card.name()) { " (the software model)" } else { "" },
    )
}

pub(super) fn identity(card: &Profile) -> Value {
    json!({"device": card.name(), "pci_device_id": card.device_id(), "firmware": firmware(card)})
}

fn firmware(card: &Profile) -> String {
    let [major, minor, sub_minor] = card.firmware();
    format!("{major}.{minor}.{sub_minor:04}")
}
