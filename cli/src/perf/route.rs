//! The options that each end chooses for itself: its address, and how its packets are marked.

use std::net::IpAddr;
use std::num::ParseIntError;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use mlx5::{GidEntry, GidType, LinkLayer, Port, QpBuilder, Transport};

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Link {
    #[value(name = "IB")]
    Infiniband,
    #[value(name = "Ethernet")]
    Ethernet,
}

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "This end's packets")]
pub(super) struct Route {
    /// The port's address to use [default: chosen as `mlx5 devices` shows]
    #[arg(short = 'x', long, value_name = "INDEX")]
    gid_index: Option<u8>,
    /// Without --gid-index, use one of the port's IPv6 addresses
    #[arg(long)]
    ipv6: bool,
    /// The service level
    #[arg(short = 'S', long, default_value_t = 0)]
    sl: u8,
    /// The traffic class
    #[arg(short = 'T', long, visible_alias = "tos", default_value_t = 0)]
    tclass: u8,
    /// How many routers a packet may pass [default: 64]
    #[arg(short = 'L', long, alias = "hop_limit", value_name = "N")]
    hop_limit: Option<u8>,
    /// Flow labels, which the QPs take in turn
    #[arg(long, alias = "flow_label", value_name = "LABELS", value_delimiter = ',', value_parser = number)]
    flow_label: Vec<u32>,
    /// The entry of the port's partition table to use
    #[arg(long, alias = "pkey_index", value_name = "INDEX")]
    pkey_index: Option<usize>,
    /// A port has the link that it has, so this is only checked.
    #[arg(long, ignore_case = true, hide = true)]
    force_link: Option<Link>,
    /// Likewise: each port of a card is a device of its own.
    #[arg(short = 'i', long, default_value_t = 1, hide = true)]
    ib_port: u8,
}

fn number(text: &str) -> Result<u32, ParseIntError> {
    text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u32::from_str_radix(digits, 16))
}

impl Route {
    pub(super) fn check(&self, port: &Port) -> Result<()> {
        ensure!(
            self.ib_port == 1,
            "--ib-port must be 1: each port of a ConnectX is a device of its own, which --device names"
        );
        let link = match port.link_layer {
            LinkLayer::Ethernet => Link::Ethernet,
            _ => Link::Infiniband,
        };
        ensure!(
            self.force_link.is_none_or(|forced| forced == link),
            "--force-link cannot be honoured: the port's link is {link:?}"
        );
        self.gid_index(port).and(self.pkey(port)).map(drop)
    }

    /// The GID that this end sends from.
    pub(super) fn gid(&self, port: &Port) -> Result<GidEntry> {
        let named = |index| port.gids.iter().copied().find(|entry| entry.index == index);
        self.gid_index(port)?.map_or(port.default_gid(), named).context("the port has no such GID")
    }

    fn gid_index(&self, port: &Port) -> Result<Option<u8>> {
        if self.gid_index.is_some() || !self.ipv6 {
            return Ok(self.gid_index);
        }
        let ranked = port.gids.iter().filter_map(|entry| match IpAddr::from(entry.gid) {
            IpAddr::V6(address) => {
                let is_old = entry.gid_type != GidType::RoceV2;
                Some((is_old, address.is_unicast_link_local(), entry.index))
            }
            IpAddr::V4(_) => None,
        });
        let (.., index) = ranked.min().context("--ipv6: the port has no IPv6 address, and a model never has; --ipv6-addr alone needs none")?;
        Ok(Some(index))
    }

    fn pkey(&self, port: &Port) -> Result<Option<u16>> {
        let entry = |index| port.pkeys.get(index).copied();
        let missing = "--pkey_index is past the end of the port's partition table";
        self.pkey_index.map(|index| entry(index).context(missing)).transpose()
    }

    /// `builder` with these options, for QP number `index` of the measurement.
    pub(super) fn apply<T: Transport>(
        &self,
        builder: QpBuilder<T>,
        port: &Port,
        index: usize,
    ) -> Result<QpBuilder<T>> {
        let mut builder = builder.service_level(self.sl).traffic_class(self.tclass);
        if let Some(index) = self.gid_index(port)? {
            builder = builder.gid_index(index);
        }
        if let Some(pkey) = self.pkey(port)? {
            builder = builder.pkey(pkey);
        }
        if let Some(limit) = self.hop_limit {
            builder = builder.hop_limit(limit);
        }
        if let Some(at) = index.checked_rem(self.flow_label.len()) {
            builder = builder.flow_label(self.flow_label[at]);
        }
        Ok(builder)
    }
}
