//! What a site has set up around the port: partitions, service levels, a bond and counters.
//!
//! These take many commands to read and seldom change, so they are read again only after an event
//! of the port.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use mlx5_prm::zerocopy::FromBytes;
use mlx5_prm::{
    CapType, LagPortSelection, PortSelectionCap, QueryHcaVportContextIn, QueryLagIn, u4,
};

use super::Device;
use crate::backend::typed;
use crate::values::{CapabilitySet, DEFAULT_PKEY, Error, Feature, LinkLayer, Port, Result};
use crate::values::{lock, log};

#[derive(Debug)]
pub(crate) struct Site {
    pub(crate) pkeys: Vec<u16>,
    pub(crate) adaptive_levels: Option<u16>,
    /// 0 if the port is no bond.
    pub(crate) bond_ports: u8,
    /// Over how many ports QPs are to be spread; 0 leaves that to the device.
    pub(crate) affinity_ports: u8,
    /// What the administrator wants RoCE v2 to carry.
    pub(crate) traffic_class: Option<u8>,
}

/// What a device remembers of its site.
#[derive(Debug, Default)]
pub(super) struct Memo {
    /// With the number of changes of the port when it was read.
    site: Mutex<Option<(u64, Arc<Site>)>>,
    counter_set: OnceLock<u8>,
    turns: AtomicU32,
}

impl Device {
    pub(crate) fn site(&self, port: &Port) -> Result<Arc<Site>> {
        let backend = self.backend()?;
        backend.collect_events();
        let (changes, mut known) = (backend.hub().port_changes(), lock(&self.0.site.site));
        if let Some((_, site)) = known.as_ref().filter(|(then, _)| *then == changes) {
            return Ok(site.clone());
        }
        let mut site = Site {
            pkeys: vec![DEFAULT_PKEY],
            adaptive_levels: None,
            bond_ports: 0,
            affinity_ports: 0,
            traffic_class: None,
        };
        let certain = match port.link_layer {
            LinkLayer::InfiniBand => self.read_subnet(port, &mut site).map(|()| true),
            LinkLayer::Ethernet => {
                site.traffic_class = backend.traffic_class();
                self.read_bond(&mut site)
            }
        }?;
        let site = Arc::new(site);
        *known = certain.then(|| (changes, site.clone()));
        Ok(site)
    }

    fn read_subnet(&self, port: &Port, site: &mut Site) -> Result<()> {
        let backend = self.backend()?;
        site.pkeys = backend.pkeys()?;
        site.pkeys.truncate(site.pkeys.iter().rposition(|&pkey| pkey != 0).map_or(0, |at| at + 1));
        if self.caps().supports(Feature::AdaptiveLevels) {
            let query = QueryHcaVportContextIn::new().with_port_num(u4::new(port.number));
            let (_, answer) = typed(&query, &[], |input, output| backend.general(input, output))?;
            site.adaptive_levels = Some(answer.hca_vport_context().ooo_sl_mask());
        }
        Ok(())
    }

    /// Decides as Linux's `mlx5_ib_lag_should_assign_affinity`. Says whether firmware answered; if
    /// it did not, the port counts as no bond, as in UCX.
    fn read_bond(&self, site: &mut Site) -> Result<bool> {
        let (backend, caps) = (self.backend()?, self.caps().general());
        let ports @ 2.. = caps.num_lag_ports().value() else { return Ok(true) };
        // A function that cannot form a bond may still be on top of one.
        if caps.lag_tx_port_affinity() && !(caps.vport_group_manager() && caps.lag_master()) {
            site.affinity_ports = ports;
        }
        let bond = match typed(&QueryLagIn::new(), &[], |i, o| backend.general(i, o)) {
            Err(error @ (Error::Command { .. } | Error::NotPermitted { .. })) => {
                log!(info, "{self:?} is taken to be no bond: {error}");
                return Ok(false);
            }
            answer => *answer?.1.ctx(),
        };
        if bond.lag_state().value() != 0 {
            let hashes = bond.port_select_mode() == LagPortSelection::FLOW_TABLE.raw();
            site.bond_ports = ports;
            site.affinity_ports = if hashes && self.hashes_unless_told()? { 0 } else { ports };
        }
        Ok(true)
    }

    /// Whether a hashing bond picks the port for a QP that has no affinity.
    fn hashes_unless_told(&self) -> Result<bool> {
        if !self.caps().general().port_selection_cap() {
            return Ok(false);
        }
        let page = self.capability_page(CapType::PORT_SELECTION, CapabilitySet::Current)?;
        Ok(PortSelectionCap::ref_from_bytes(&page)
            .is_ok_and(|it| it.port_select_flow_table_bypass()))
    }

    /// The next of `ports` in turn, from 1; `None` if there are none.
    pub(crate) fn next_port(&self, ports: u8) -> Option<u4> {
        let turn = || self.0.site.turns.fetch_add(1, Ordering::Relaxed);
        (ports > 0).then(|| u4::new((turn() % u32::from(ports)) as u8 + 1))
    }

    /// The set of counters that the kernel shows as the port's, or 0.
    pub(crate) fn counter_set(&self) -> Result<u8> {
        let backend = self.backend()?;
        Ok(*self.0.site.counter_set.get_or_init(|| {
            backend.counter_set().unwrap_or_else(|error| {
                log!(info, "the queues of {self:?} are missing from its `hw_counters`: {error}");
                0
            })
        }))
    }
}
