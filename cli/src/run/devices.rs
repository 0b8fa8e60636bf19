//! The program's devices: their names, and the files that Linux would have for them.

use std::fs;

use anyhow::ensure;
use mlx5::{Device, GidType, LinkLayer, OpenOptions, Port};
use serde_json::{Value, json};

use super::folder::Entry;
use crate::device::is_model;

/// The interface that stands for a device's own. Its address leads to a model of this machine.
const INTERFACE: &str = "lo";
/// As many as the library opens a device with.
const GID_ENTRIES: u8 = 4;

#[derive(Debug)]
pub(super) struct Examined {
    pub(super) is_model: bool,
    /// As the driver, verbs and `/dev/infiniband` know it.
    description: String,
    name: String,
    node: String,
    port: Port,
    pci_device_id: u16,
    firmware: [u16; 3],
    numa_node: Option<u32>,
}

/// Opens each device once, so that a wrong name is reported before the program starts. A device of
/// the kernel's keeps its name, and the others get the first names that the kernel does not use.
pub(super) fn examine(descriptions: &[String]) -> anyhow::Result<Vec<Examined>> {
    let kernels = Vec::from_iter(Device::list()?.into_iter().map(|info| info.name));
    let mut numbers = (0..).filter(|number| !kernels.contains(&format!("mlx5_{number}")));
    // They stay open until the end, so that two with one address are refused here.
    let (mut open, mut examined) = (Vec::new(), Vec::<Examined>::new());
    for description in descriptions.iter().map(|description| description.trim()) {
        ensure!(!description.contains('\n'), "a device's name cannot have a line break");
        ensure!(
            examined.iter().all(|it| it.name != description || !it.is_kernels()),
            "{description} is given twice"
        );
        let device = OpenOptions::new().gid_entries(GID_ENTRIES).open(description)?;
        let (name, node) = if kernels.iter().any(|name| name == description) {
            (description.into(), kernel_node(description)?)
        } else {
            let number = numbers.next().expect("the numbers have no end");
            (format!("mlx5_{number}"), format!("uverbs{number}"))
        };
        examined.push(Examined {
            is_model: is_model(description),
            description: description.into(),
            name,
            node,
            port: device.port()?,
            pci_device_id: device.pci_device_id(),
            firmware: device.firmware_version(),
            numa_node: device.numa_node(),
        });
        open.push(device);
    }
    Ok(examined)
}

fn kernel_node(name: &str) -> anyhow::Result<String> {
    let mut nodes = fs::read_dir(format!("/sys/class/infiniband/{name}/device/infiniband_verbs"))?;
    Ok(nodes
        .next()
        .transpose()?
        .map(|node| node.file_name().display().to_string())
        .unwrap_or_default())
}

/// The devices, as the library reads them.
pub(super) fn list(devices: &[Examined]) -> String {
    devices.iter().map(|it| format!("{} {} {}\n", it.name, it.node, it.description)).collect()
}

/// What stands in for the kernel's files and for the command `rdma`, by its path under the root.
pub(super) fn stand_ins(devices: &[Examined]) -> Vec<(String, Entry)> {
    let ours = devices.iter().filter(|device| !device.is_kernels());
    let mut entries = Vec::from_iter(ours.flat_map(Examined::files));
    if !devices.iter().any(Examined::is_kernels) {
        entries.push(("bin/rdma".into(), Entry::Script(rdma(devices))));
    }
    entries
}

/// Test suites ask `rdma link` for a device's interface.
fn rdma(devices: &[Examined]) -> String {
    let rows = devices.iter().zip(0..).map(|(device, index)| {
        json!({
            "ifindex": index, "ifname": device.name, "port": device.port.number,
            "state": "ACTIVE", "physical_state": "LINK_UP", "netdev": INTERFACE, "netdev_index": 1,
        })
    });
    let lines = devices.iter().map(|Examined { name, port, .. }| {
        format!(
            "link {name}/{} state ACTIVE physical_state LINK_UP netdev {INTERFACE}",
            port.number
        )
    });
    let (json, text) = (Value::from_iter(rows), Vec::from_iter(lines).join("\n"));
    format!(
        r#"#!/bin/sh
case "$*" in
"-j link" | "-j link show" | "link -j" | "link show -j") echo '{json}' ;;
"link" | "link show") echo '{text}' ;;
*) echo "mlx5 run: of the command rdma there is only 'rdma link show [-j]'" >&2; exit 1 ;;
esac
"#
    )
}

impl Examined {
    fn is_kernels(&self) -> bool {
        self.name == self.description
    }

    /// Only what is the same in every process is here, so no address is.
    fn files(&self) -> Vec<(String, Entry)> {
        let (Self { name, node, port, .. }, [major, minor, subminor]) = (self, self.firmware);
        let at = format!("ports/{}", port.number);
        let link_layer = match port.link_layer {
            LinkLayer::InfiniBand => "InfiniBand",
            LinkLayer::Ethernet => "Ethernet",
        };
        let mut files = vec![
            ("node_type".into(), "1: CA".into()),
            ("fw_ver".into(), format!("{major}.{minor}.{subminor:04}")),
            ("hca_type".into(), format!("MT{}", self.pci_device_id)),
            ("device/vendor".into(), "0x15b3".into()),
            ("device/device".into(), format!("{:#06x}", self.pci_device_id)),
            ("device/numa_node".into(), self.numa_node.map_or(-1, i64::from).to_string()),
            (format!("device/net/{INTERFACE}/dev_port"), "0".into()),
            (format!("device/infiniband_verbs/{node}/ibdev"), name.clone()),
            (format!("{at}/link_layer"), link_layer.into()),
            (format!("{at}/state"), "4: ACTIVE".into()),
            (format!("{at}/phys_state"), "5: LinkUp".into()),
        ];
        for entry in &port.gids {
            let kind = if entry.gid_type == GidType::RoceV2 { "RoCE v2" } else { "IB/RoCE v1" };
            files.push((format!("{at}/gid_attrs/types/{}", entry.index), kind.into()));
            files.push((format!("{at}/gid_attrs/ndevs/{}", entry.index), INTERFACE.into()));
        }
        for (index, pkey) in port.pkeys.iter().enumerate() {
            files.push((format!("{at}/pkeys/{index}"), format!("{pkey:#06x}")));
        }
        let in_class =
            |(file, text)| (format!("sys/class/infiniband/{name}/{file}"), Entry::Text(text));
        let elsewhere = [
            (format!("sys/class/infiniband_verbs/{node}/ibdev"), Entry::Text(name.clone())),
            // UCX wants a character device that it may read and write.
            (format!("dev/infiniband/{node}"), Entry::Link("/dev/null")),
        ];
        files.into_iter().map(in_class).chain(elsewhere).collect()
    }
}
