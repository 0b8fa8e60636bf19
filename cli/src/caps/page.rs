//! One capability page, read through its layout.

use std::collections::BTreeSet;

use anyhow::Result;
use mlx5::sim::Profile;
use mlx5_codegen::{Kind, Layout, Schema, Value};
use mlx5_prm::zerocopy::IntoBytes;
use mlx5_prm::{CapType, HcaCapUnion};
use serde_json::json;

/// The layouts of pages, as Linux's `device.h` pairs them. One that is not built in serves once
/// `--layouts` brings it.
const LAYOUTS: &[(CapType, &str)] = &[
    (CapType::GENERAL, "cmd_hca_cap"),
    (CapType::ETHERNET_OFFLOADS, "per_protocol_networking_offload_caps"),
    (CapType::ODP, "odp_cap"),
    (CapType::ATOMIC, "atomic_caps"),
    (CapType::ROCE, "roce_cap"),
    (CapType::IPOIB_ENHANCED_OFFLOADS, "per_protocol_networking_offload_caps"),
    (CapType::FLOW_TABLE, "flow_table_nic_cap"),
    (CapType::ESWITCH_FLOW_TABLE, "flow_table_eswitch_cap"),
    (CapType::ESWITCH, "e_switch_cap"),
    (CapType::QOS, "qos_cap"),
    (CapType::DEBUG, "debug_cap"),
    (CapType::DEV_MEM, "device_mem_cap"),
    (CapType::TLS, "tls_cap"),
    (CapType::VDPA_EMULATION, "virtio_emulation_cap"),
    (CapType::DEV_EVENT, "device_event_cap"),
    (CapType::IPSEC, "ipsec_cap"),
    (CapType::CRYPTO, "crypto_cap"),
    (CapType::MACSEC, "macsec_cap"),
    (CapType::GENERAL_2, "cmd_hca_cap_2"),
    (CapType::PORT_SELECTION, "port_selection_cap"),
    (CapType::ADV_VIRTUALIZATION, "adv_virtualization_cap"),
    (CapType::ADV_RDMA, "adv_rdma_cap"),
];

/// The names of a page's two sets of values, in the order of every pair here.
pub(super) const SETS: [&str; 2] = ["current", "maximum"];

/// The words that pick pages and fields. Without any, all are picked.
#[derive(Debug, Default)]
pub(super) struct Filter(Vec<String>);

impl Filter {
    pub(super) fn new(words: &[String]) -> Self {
        Self(words.iter().map(|word| word.to_ascii_lowercase()).collect())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn takes_whole(&self, page: &Page<'_>) -> bool {
        let names = [page.name(), page.layout_name(), format!("{:#x}", page.number())];
        self.is_empty() || self.0.iter().any(|word| names.contains(word))
    }

    pub(super) fn takes(&self, field: &str) -> bool {
        let field = field.to_ascii_lowercase();
        self.0.iter().any(|word| field.contains(word))
    }
}

#[derive(Debug)]
pub(super) struct Page<'a> {
    which: CapType,
    schema: &'a Schema,
    bytes: [&'a [u8]; 2],
}

impl<'a> Page<'a> {
    /// A page that the card lacks reads as zeros.
    pub(super) fn new(card: &'a Profile, which: CapType, schema: &'a Schema) -> Self {
        static ABSENT: HcaCapUnion = HcaCapUnion::new();
        let (current, maximum) = card.page(which).unwrap_or((&ABSENT, &ABSENT));
        Self { which, schema, bytes: [current.as_bytes(), maximum.as_bytes()] }
    }

    pub(super) fn number(&self) -> u16 {
        self.which.raw().value()
    }

    pub(super) fn name(&self) -> String {
        self.which.name().map_or_else(|| format!("{:#x}", self.number()), str::to_ascii_lowercase)
    }

    /// The name under which the page's layout is looked for.
    pub(super) fn layout_name(&self) -> String {
        let known = LAYOUTS.iter().find(|(which, _)| *which == self.which);
        known.map_or_else(|| format!("cap_page_{:x}", self.number()), |(_, name)| (*name).into())
    }

    pub(super) fn layout(&self) -> Option<&'a Layout> {
        self.schema.layout(&self.layout_name())
    }

    pub(super) fn heading(&self) -> String {
        let name = self.which.name().map(|_| format!(", {}", self.name())).unwrap_or_default();
        let layout = match self.layout() {
            Some(_) => self.layout_name(),
            None => format!("no layout; --layouts can give `{}`", self.layout_name()),
        };
        format!("Page {:#x}{name} ({layout})", self.number())
    }

    pub(super) fn is_blank(&self) -> bool {
        self.bytes.iter().all(|bytes| bytes.iter().all(|&byte| byte == 0))
    }

    /// Both values of each field that `filter` takes.
    pub(super) fn fields(&self, filter: &Filter) -> Result<Vec<[Value<'a>; 2]>> {
        let Some(layout) = self.layout() else { return Ok(Vec::new()) };
        let [current, maximum] = self.bytes.map(|bytes| self.schema.values(layout, bytes));
        let (pairs, whole) = (current?.into_iter().zip(maximum?), filter.takes_whole(self));
        let taken = pairs.filter(|(value, _)| whole || filter.takes(&value.path));
        let mut fields: Vec<[_; 2]> = taken.map(Into::into).collect();
        fields.sort_by_key(|[value, _]| value.bits.start);
        Ok(fields)
    }

    /// For both sets of values, the offsets of the set bits that no field covers.
    pub(super) fn unnamed_bits(&self) -> Result<[BTreeSet<usize>; 2]> {
        let mut named = vec![false; HcaCapUnion::BYTES * 8];
        for [value, _] in self.fields(&Filter::default())? {
            named[value.bits].fill(true);
        }
        Ok(self.bytes.map(|bytes| {
            let is_set = |bit: usize| bytes[bit / 8] << (bit % 8) & 0x80 != 0;
            (0..named.len()).filter(|&bit| !named[bit] && is_set(bit)).collect()
        }))
    }
}

/// A plain number may be a count or a mask, so it is shown both ways.
pub(super) fn value_text(value: &Value<'_>) -> String {
    match value.number() {
        Some(number @ 10..=0xffff_ffff)
            if value.field.kind == Kind::Uint && value.meaning().is_none() =>
        {
            format!("{number} ({number:#x})")
        }
        _ => value.to_string(),
    }
}

/// A number, or hexadecimal digits if it is wider than 64 bits.
pub(super) fn value_json(value: &Value<'_>) -> serde_json::Value {
    value.number().map_or_else(|| json!(value.to_string()), |number| json!(number))
}
