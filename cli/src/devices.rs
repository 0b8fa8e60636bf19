//! `mlx5 devices`: what there is to open, and the state of each port.

use std::io::Write;

use mlx5::{Device, DeviceInfo, GidType, LinkLayer, Port, PortCounters};
use serde_json::{Value, json};

use crate::output::{Output, printable};
use crate::{Verdict, product};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Show only this device, which may also be on VFIO or a model [default: all that the kernel
    /// drives]
    #[arg(short, long, value_name = "NAME")]
    device: Option<String>,
}

struct Entry {
    name: String,
    info: Option<DeviceInfo>,
    pci_device_id: u16,
    firmware: [u16; 3],
    /// Or why the device cannot be used.
    port: mlx5::Result<Port>,
    /// Unless the device has none, or does not give them.
    counters: Option<PortCounters>,
}

pub(crate) fn run(args: Args, out: &mut Output) -> anyhow::Result<Verdict> {
    let mut listed = Device::list()?;
    listed.retain(|info| args.device.as_ref().is_none_or(|name| *name == info.name));
    let mut entries = Vec::from_iter(listed.into_iter().map(|info| {
        let device = Device::open(&info.name);
        Entry {
            name: info.name.clone(),
            pci_device_id: info.pci_device_id,
            firmware: info.firmware_version,
            counters: device.as_ref().ok().and_then(|device| device.counters().ok()),
            port: device.and_then(|device| device.port()),
            info: Some(info),
        }
    }));
    if let Some(name) = args.device.filter(|_| entries.is_empty()) {
        let device = Device::open(&name)?;
        entries.push(Entry {
            name,
            info: None,
            pci_device_id: device.pci_device_id(),
            firmware: device.firmware_version(),
            port: device.port(),
            counters: device.counters().ok(),
        });
    }

    if out.wants_json() {
        out.json(&json!({ "devices": Vec::from_iter(entries.iter().map(Entry::json)) }))?;
    } else if entries.is_empty() {
        writeln!(out, "The kernel drives no ConnectX device. For the model, try --device sim.")?;
    } else {
        entries.iter().try_for_each(|entry| entry.print(out))?;
    }
    Ok(Verdict::fine_if(entries.iter().all(|entry| entry.port.is_ok())))
}

impl Entry {
    fn firmware(&self) -> String {
        let [major, minor, subminor] = self.firmware;
        format!("{major}.{minor}.{subminor:04}")
    }

    fn json(&self) -> Value {
        let port = self.port.as_ref().ok().map(|port| {
            let gids = port.gids.iter().map(|entry| {
                json!({ "index": entry.index, "gid": entry.gid.to_string(), "type": framing(entry.gid_type) })
            });
            json!({
                "state": state(port),
                "link_layer": format!("{:?}", port.link_layer),
                "mtu": port.active_mtu.bytes(),
                "lid": port.lid,
                "mac": mac(port),
                "gids": Vec::from_iter(gids),
                "default_gid_index": port.default_gid().map(|entry| entry.index),
            })
        });
        json!({
            "name": self.name,
            "product": product::name(self.pci_device_id),
            "pci_device_id": self.pci_device_id,
            "pci_address": self.info.as_ref().map(|info| &info.pci_address),
            "numa_node": self.info.as_ref().and_then(|info| info.numa_node),
            "firmware": self.firmware(),
            "port": port,
            "counters": self.counters.as_ref().map(counters_json),
            "error": self.port.as_ref().err().map(ToString::to_string),
        })
    }

    fn print(&self, out: &mut Output) -> std::io::Result<()> {
        let mut rows = Vec::new();
        let mut row = |label: &str, value: String| rows.push([label.into(), value]);
        let id = self.pci_device_id;
        row("product", format!("{} ({id:#06x})", product::shown(id)));
        if let Some(info) = &self.info {
            row("PCI address", info.pci_address.clone());
            row("NUMA node", info.numa_node.map_or("none".into(), |node| node.to_string()));
        }
        row("firmware", self.firmware());
        match &self.port {
            Err(error) => row("unusable", error.to_string()),
            Ok(port) => {
                row("port", format!("{}, {:?}", state(port), port.link_layer));
                row("MTU", port.active_mtu.bytes().to_string());
                match port.link_layer {
                    LinkLayer::InfiniBand => row("LID", port.lid.to_string()),
                    LinkLayer::Ethernet => row("MAC", mac(port)),
                }
                for entry in &port.gids {
                    let mark = if port.default_gid() == Some(*entry) { ", default" } else { "" };
                    let value = format!("{} ({}{mark})", entry.gid, framing(entry.gid_type));
                    row(&format!("GID {}", entry.index), value);
                }
            }
        }
        if let Some(port) = &self.counters {
            let (sent, received) = (port.sent_packets, port.received_packets);
            let traffic = |packets, bytes, errors| {
                format!("{packets} packets, {bytes} bytes, {errors} dropped")
            };
            row("sent", traffic(sent, port.sent_bytes, port.send_errors));
            row("received", traffic(received, port.received_bytes, port.receive_errors));
            row("retries", port.queues.retries().to_string());
            for (name, count) in port.queues.iter().filter(|&(_, count)| count > 0) {
                row(name, count.to_string());
            }
        }
        writeln!(out, "{}", printable(&self.name))?;
        out.table("  ", rows)
    }
}

fn counters_json(port: &PortCounters) -> Value {
    let mut counters = json!({
        "sent_packets": port.sent_packets,
        "sent_bytes": port.sent_bytes,
        "send_errors": port.send_errors,
        "received_packets": port.received_packets,
        "received_bytes": port.received_bytes,
        "receive_errors": port.receive_errors,
    });
    port.queues.iter().for_each(|(name, count)| counters[name] = count.into());
    counters
}

fn state(port: &Port) -> String {
    format!("{:?}", port.state).to_lowercase()
}

fn mac(port: &Port) -> String {
    port.mac.map(|byte| format!("{byte:02x}")).join(":")
}

fn framing(gid_type: GidType) -> &'static str {
    match gid_type {
        GidType::RoceV1 => "RoCE v1",
        GidType::RoceV2 => "RoCE v2",
        _ => "InfiniBand",
    }
}
