//! The `--device` option, which every command that needs a device shares.

use std::io::{self, Write};

use mlx5::Device;

use crate::output::Output;

/// What is used on a machine without a card.
const FALLBACK: &str = "sim:cx8";

#[derive(Debug, Clone, clap::Args)]
pub(crate) struct DeviceArg {
    /// mlx5_0, vfio:0000:3b:00.0, sim, sim:cx5 to sim:cx8, or sim:FILE [default: the first kernel
    /// device, or else sim:cx8]
    ///
    /// A model takes options after commas: ib or roce for its link, and udp to reach models in
    /// other processes, as in sim:cx7,udp.
    #[arg(short, long, alias = "ib-dev", value_name = "NAME")]
    device: Option<String>,
}

impl DeviceArg {
    pub(crate) fn is_given(&self) -> bool {
        self.device.is_some()
    }

    /// The name of the device to use. If that is the model only for want of a card, says so.
    pub(crate) fn name(&self, out: &mut Output) -> anyhow::Result<String> {
        if out.wants_json() { self.name_noting(&mut io::stderr()) } else { self.name_noting(out) }
    }

    /// The same, with that notice going to `notices`.
    pub(crate) fn name_noting(&self, notices: &mut dyn Write) -> anyhow::Result<String> {
        if let Some(name) = &self.device {
            return Ok(name.clone());
        }
        if let Some(first) = Device::list()?.into_iter().next() {
            return Ok(first.name);
        }
        writeln!(notices, "No ConnectX card found: using the software model, {FALLBACK}.")?;
        notices.flush()?;
        Ok(FALLBACK.into())
    }

    pub(crate) fn open(&self, out: &mut Output) -> anyhow::Result<Device> {
        Ok(Device::open(&self.name(out)?)?)
    }
}

/// Whether the device of this name is the software model.
pub(crate) fn is_model(name: &str) -> bool {
    name.split([':', ',']).next() == Some("sim")
}
