//! Path records. Any two ports that share a partition have one path, which works both ways.

use mlx5_prm::{BitSet, Mtu, u6};

use super::{Answer, Demand, LIFETIME, RATE, Subnet, membership};
use crate::engine::Port;
use crate::wire::headers::{PathComponent as Part, PathRecord, SaStatus, Selector};

/// The one path that fits the `meant` fields of `given`.
pub(super) fn find(
    subnet: &Subnet<'_>,
    meant: BitSet<Part, 64>,
    given: &PathRecord,
) -> Answer<PathRecord> {
    let has = |part| meant.contains(part);
    let [sgid, dgid] = [(Part::SGID, given.sgid()), (Part::DGID, given.dgid())]
        .map(|(part, gid)| has(part).then_some(gid));
    let [slid, dlid] = [(Part::SLID, given.slid()), (Part::DLID, given.dlid())]
        .map(|(part, lid)| has(part).then_some(lid));
    let (from, to) = (end(subnet, sgid, slid)?, end(subnet, dgid, dlid)?);

    let wanted = [given.pkey()];
    let candidates = if has(Part::PKEY) { &wanted[..] } else { &from.pkeys };
    let pkey = candidates.iter().find_map(|&pkey| {
        let (ours, theirs) = membership(from, pkey).zip(membership(to, pkey))?;
        (ours.is_full_member() || theirs.is_full_member()).then_some(ours.pkey())
    });

    let demand = |parts: [Part; 2], selector, value| {
        Demand::new((has(parts[0]), selector), (has(parts[1]), value))
    };
    let mtu = demand([Part::MTU_SELECTOR, Part::MTU], given.mtu_selector(), given.mtu());
    let rate = demand([Part::RATE_SELECTOR, Part::RATE], given.rate_selector(), given.rate());
    let lifetime = demand(
        [Part::LIFETIME_SELECTOR, Part::LIFETIME],
        given.lifetime_selector(),
        given.lifetime(),
    );
    let possible = rate.of_rate()?.is_met_by(RATE)
        && lifetime.is_met_by(LIFETIME)
        && !(has(Part::RAW_TRAFFIC) && given.raw_traffic());
    let mtu = mtu.largest(u6::new(Mtu::BYTES_4096.raw().value()));
    let (pkey, mtu) = pkey.zip(mtu).filter(|_| possible).ok_or(SaStatus::NO_RECORDS)?;

    // Every level and class leads everywhere, so the asker has those that it names.
    let asked = |part| if has(part) { *given } else { PathRecord::new() };
    Ok(PathRecord::new()
        .with_sgid(sgid.unwrap_or(from.address.gid().octets()))
        .with_dgid(dgid.unwrap_or(to.address.gid().octets()))
        .with_slid(from.address.lid())
        .with_dlid(to.address.lid())
        .with_reversible(true)
        .with_pkey(pkey)
        .with_service_id(asked(Part::SERVICE_ID).service_id())
        .with_flow_label(asked(Part::FLOW_LABEL).flow_label())
        .with_hop_limit(asked(Part::HOP_LIMIT).hop_limit())
        .with_traffic_class(asked(Part::TRAFFIC_CLASS).traffic_class())
        .with_qos_class(asked(Part::QOS_CLASS).qos_class())
        .with_sl(asked(Part::SL).sl())
        .with_mtu_selector(Selector::EXACTLY)
        .with_mtu(mtu)
        .with_rate_selector(Selector::EXACTLY)
        .with_rate(RATE)
        .with_lifetime_selector(Selector::EXACTLY)
        .with_lifetime(LIFETIME))
}

/// The port that has this GID and this LID, of which the request must name at least one.
fn end<'a>(subnet: &Subnet<'a>, gid: Option<[u8; 16]>, lid: Option<u16>) -> Answer<&'a Port> {
    if gid.is_none() && lid.is_none() {
        return Err(SaStatus::INSUFFICIENT_COMPONENTS);
    }
    let fits = |port: &&Port| {
        gid.is_none_or(|gid| port.has_gid(gid.into()))
            && lid.is_none_or(|lid| lid == port.address.lid())
    };
    subnet.ports.iter().copied().find(fits).ok_or(SaStatus::NO_RECORDS)
}
