//! The ConnectX devices that the kernel drives, as sysfs shows them.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use crate::values::{Error, Result};

pub(crate) const CLASS: &str = "/sys/class/infiniband";
/// The drivers whose devices we can use: those of a PCI function and of a sub-function.
const DRIVERS: [&str; 2] = ["mlx5_core", "mlx5_core.sf"];

/// A device that the kernel drives. [`Device::port`](crate::Device::port) tells the rest, once it is open.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The name to open it by, such as `mlx5_0`.
    pub name: String,
    /// Its PCI address, such as `0000:3b:00.0`; for a sub-function, that of its parent.
    pub pci_address: String,
    /// The NUMA node that it is attached to, if the machine has several.
    pub numa_node: Option<u32>,
    /// Its PCI device ID, which tells the generation of card.
    pub pci_device_id: u16,
    /// Its firmware's major, minor and subminor version.
    pub firmware_version: [u16; 3],
}

/// What kind of card a device is, and where.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Identity {
    pub(crate) pci_device_id: u16,
    pub(crate) firmware: [u16; 3],
    pub(crate) numa_node: Option<u32>,
}

impl DeviceInfo {
    pub(crate) fn identity(&self) -> Identity {
        let Self { pci_device_id, firmware_version: firmware, numa_node, .. } = *self;
        Identity { pci_device_id, firmware, numa_node }
    }
}

pub(crate) fn list(class: &Path) -> Result<Vec<DeviceInfo>> {
    let entries = match fs::read_dir(class) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(Error::io(format!("list {}", class.display())))?,
    };
    // A device may go away while it is read, and is then left out.
    let mut found: Vec<_> = entries.flatten().filter_map(|entry| describe(&entry.path())).collect();
    found.sort_by_key(|info| (info.name.len(), info.name.clone()));
    Ok(found)
}

fn describe(entry: &Path) -> Option<DeviceInfo> {
    let device = entry.join("device").canonicalize().ok()?;
    if !DRIVERS.contains(&link_name(&device.join("driver"))?.as_str()) {
        return None;
    }
    let function = device.ancestors().find(|path| path.join("vendor").exists())?;
    let (id, version) = (attribute(&function.join("device"))?, attribute(&entry.join("fw_ver"))?);
    let version: Option<Vec<u16>> = version.split('.').map(|part| part.parse().ok()).collect();
    Some(DeviceInfo {
        name: entry.file_name()?.to_str()?.into(),
        pci_address: function.file_name()?.to_str()?.into(),
        numa_node: numa_node(function),
        pci_device_id: u16::from_str_radix(id.trim_start_matches("0x"), 16).ok()?,
        firmware_version: version?.try_into().ok()?,
    })
}

/// That of the PCI function with this directory. Linux shows -1 if it has none.
pub(crate) fn numa_node(function: &Path) -> Option<u32> {
    attribute(&function.join("numa_node"))?.parse().ok()
}

/// The text of a sysfs file.
pub(crate) fn attribute(path: &Path) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().into())
}

/// The name of what a sysfs link points to.
pub(crate) fn link_name(path: &Path) -> Option<String> {
    Some(fs::read_link(path).ok()?.file_name()?.to_str()?.into())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn only_mlx5_devices_are_listed_in_natural_order() {
        let root = tempfile::tempdir().unwrap();
        let class = root.path().join("class");
        assert_eq!(list(&class).unwrap(), []);

        for (name, place, driver, node) in [
            ("mlx5_10", "0000:3b:00.0/mlx5_core.sf.2", "mlx5_core.sf", "1"),
            ("mlx5_2", "0000:5e:00.1", "mlx5_core", "-1"),
            ("irdma0", "0000:18:00.0", "ice", "0"),
        ] {
            let (entry, device) = (class.join(name), root.path().join(place));
            let function = root.path().join(place.split('/').next().unwrap());
            [&entry, &device].into_iter().for_each(|path| fs::create_dir_all(path).unwrap());
            symlink(&device, entry.join("device")).unwrap();
            symlink(Path::new("../drivers").join(driver), device.join("driver")).unwrap();
            fs::write(entry.join("fw_ver"), "28.39.1002\n").unwrap();
            fs::write(function.join("device"), "0x1021\n").unwrap();
            fs::write(function.join("vendor"), "0x15b3\n").unwrap();
            fs::write(function.join("numa_node"), format!("{node}\n")).unwrap();
        }
        let info = |name: &str, address: &str, numa_node| DeviceInfo {
            name: name.into(),
            pci_address: address.into(),
            numa_node,
            pci_device_id: 0x1021,
            firmware_version: [28, 39, 1002],
        };
        let expected =
            [info("mlx5_2", "0000:5e:00.1", None), info("mlx5_10", "0000:3b:00.0", Some(1))];
        assert_eq!(list(&class).unwrap(), expected);
        assert_eq!(expected.map(|info| info.identity().numa_node), [None, Some(1)]);
    }
}
