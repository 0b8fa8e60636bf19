//! Multicast groups: what each is like, and who has joined it.
//!
//! Membership only decides how long a group lasts. A packet reaches the QPs that are attached to its
//! MGID, whether or not their ports have joined.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv6Addr;

use mlx5_prm::{BitSet, Field, Mtu, Pkey, u4, u6};
use zerocopy::IntoBytes;

use super::{Answer, Demand, LIFETIME, RATE, Subnet, membership};
use crate::wire::headers::{MemberComponent as Part, MemberRecord, SaStatus, Selector};
use crate::wire::packet::GROUP_LIDS;

type Gid = [u8; 16];
type Parts = BitSet<Part, 64>;

/// The Q_Key and MTU that subnet managers commonly give IPoIB.
const IPOIB_QKEY: u32 = 0x0b1b;
const IPOIB_MTU: Mtu = Mtu::BYTES_2048;
const LINK_LOCAL: u4 = u4::new(2);

/// What whoever creates a group must say of it, and what later members must agree with.
const DEFINING: [(Part, Field); 4] = [
    (Part::QKEY, MemberRecord::QKEY),
    (Part::TRAFFIC_CLASS, MemberRecord::TRAFFIC_CLASS),
    (Part::SL, MemberRecord::SL),
    (Part::FLOW_LABEL, MemberRecord::FLOW_LABEL),
];
/// What they must agree with if they name it.
const OPTIONAL: [(Part, Field); 3] = [
    (Part::MLID, MemberRecord::MLID),
    (Part::HOP_LIMIT, MemberRecord::HOP_LIMIT),
    (Part::SCOPE, MemberRecord::SCOPE),
];

struct Group {
    record: MemberRecord,
    /// The `join_state` of each port GID.
    members: BTreeMap<Gid, u4>,
}

#[derive(Default)]
pub(super) struct Groups(BTreeMap<Gid, Group>);

impl Groups {
    /// Ports that have gone are no members, and a group ends with its last member.
    pub(super) fn forget_absent(&mut self, subnet: &Subnet<'_>) {
        self.0.retain(|_, group| {
            group.members.retain(|&gid, _| subnet.port_with_gid(gid).is_some());
            !group.members.is_empty()
        });
    }

    pub(super) fn join(
        &mut self,
        subnet: &Subnet<'_>,
        meant: Parts,
        given: &MemberRecord,
    ) -> Answer<MemberRecord> {
        check_member(subnet, meant, given)?;
        let mgid = if meant.contains(Part::MGID) { given.mgid() } else { Gid::default() };
        let record = match self.0.get(&mgid) {
            Some(group) => group.record,
            None => self.found(mgid, meant, given)?,
        };
        if membership(subnet.asker, record.pkey()).is_none() || !agrees(&record, meant, given)? {
            return Err(SaStatus::INVALID_REQUEST);
        }
        let group = self.0.entry(record.mgid()).or_insert(Group { record, members: [].into() });
        let state = group.members.entry(given.port_gid()).or_default();
        *state |= given.join_state();
        Ok(record.with_port_gid(given.port_gid()).with_join_state(*state))
    }

    pub(super) fn leave(
        &mut self,
        subnet: &Subnet<'_>,
        meant: Parts,
        given: &MemberRecord,
    ) -> Answer<MemberRecord> {
        check_member(subnet, meant, given)?;
        let (gid, left) = (given.port_gid(), given.join_state());
        let group = self.0.get_mut(&given.mgid()).filter(|_| meant.contains(Part::MGID));
        let group = group.ok_or(SaStatus::INVALID_REQUEST)?;
        let state = group.members.get_mut(&gid).filter(|state| **state & left == left);
        let state = state.ok_or(SaStatus::INVALID_REQUEST)?;
        *state ^= left;
        group.members.retain(|_, state| state.value() != 0);
        Ok(group.record.with_port_gid(gid).with_join_state(left))
    }

    /// Describes a group that has no members yet. The administrator names one that has no MGID.
    fn found(&self, mgid: Gid, meant: Parts, given: &MemberRecord) -> Answer<MemberRecord> {
        let taken = BTreeSet::from_iter(self.0.values().map(|group| group.record.mlid()));
        let mlid = GROUP_LIDS.into_iter().find(|lid| !taken.contains(lid));
        let mlid = mlid.ok_or(SaStatus::NO_RESOURCES)?;
        let base = (MemberRecord::new().with_mgid(mgid).with_mlid(mlid).with_scope(LINK_LOCAL))
            .with_mtu_selector(Selector::EXACTLY)
            .with_rate_selector(Selector::EXACTLY)
            .with_rate(RATE)
            .with_lifetime_selector(Selector::EXACTLY)
            .with_lifetime(LIFETIME);

        // Each partition's IPoIB broadcast group is there from the start (RFC 4391, section 4).
        let mgid = Ipv6Addr::from(mgid);
        if let [0xff12, 0x401b, pkey, 0, 0, 0, 0xffff, 0xffff] = mgid.segments() {
            return Ok(base.with_pkey(pkey).with_qkey(IPOIB_QKEY).with_mtu(code(IPOIB_MTU)));
        }
        if !mgid.is_multicast() && !mgid.is_unspecified() {
            return Err(SaStatus::INVALID_GID);
        }
        if !given.full_member() && !given.send_only_full_member() {
            return Err(SaStatus::INVALID_REQUEST);
        }
        if !meant.contains(Part::PKEY) || DEFINING.iter().any(|&(part, _)| !meant.contains(part)) {
            return Err(SaStatus::INSUFFICIENT_COMPONENTS);
        }
        let [mtu, ..] = demands(meant, given)?;
        let own_name = Ipv6Addr::new(0xff12, 0xa01b, 0xfe80, 0, 0, 0, 0, mlid);
        let mgid = if mgid.is_unspecified() { own_name } else { mgid };
        if self.0.contains_key(&mgid.octets()) {
            return Err(SaStatus::NO_RESOURCES);
        }
        Ok((base.with_mgid(mgid.octets()).with_pkey(given.pkey()).with_qkey(given.qkey()))
            .with_mtu(mtu.largest(code(Mtu::BYTES_4096)).ok_or(SaStatus::INVALID_REQUEST)?)
            .with_traffic_class(given.traffic_class())
            .with_sl(given.sl())
            .with_flow_label(given.flow_label())
            .with_hop_limit(if meant.contains(Part::HOP_LIMIT) { given.hop_limit() } else { 0 }))
    }
}

fn code(mtu: Mtu) -> u6 {
    u6::new(mtu.raw().value())
}

/// A port speaks only for itself, and must say how it joins or leaves.
fn check_member(subnet: &Subnet<'_>, meant: Parts, given: &MemberRecord) -> Answer<()> {
    if !meant.contains(Part::PORT_GID) || !meant.contains(Part::JOIN_STATE) {
        return Err(SaStatus::INSUFFICIENT_COMPONENTS);
    }
    let sound = subnet.asker.has_gid(given.port_gid().into())
        && given.join_state().value() != 0
        && !(meant.contains(Part::PROXY_JOIN) && given.proxy_join());
    sound.then_some(()).ok_or(SaStatus::INVALID_REQUEST)
}

/// Of the MTU, the rate and the lifetime.
fn demands(meant: Parts, given: &MemberRecord) -> Answer<[Demand; 3]> {
    let demand = |parts: [Part; 2], selector, value| {
        Demand::new((meant.contains(parts[0]), selector), (meant.contains(parts[1]), value))
    };
    Ok([
        demand([Part::MTU_SELECTOR, Part::MTU], given.mtu_selector(), given.mtu()),
        demand([Part::RATE_SELECTOR, Part::RATE], given.rate_selector(), given.rate()).of_rate()?,
        demand(
            [Part::LIFETIME_SELECTOR, Part::LIFETIME],
            given.lifetime_selector(),
            given.lifetime(),
        ),
    ])
}

/// Whether a group is as the `meant` fields of `given` describe it.
fn agrees(group: &MemberRecord, meant: Parts, given: &MemberRecord) -> Answer<bool> {
    let partition = |record: &MemberRecord| Pkey::new().with_pkey(record.pkey()).partition();
    let same = |&(part, field): &(Part, Field)| {
        !meant.contains(part) || field.read(group.as_bytes()) == field.read(given.as_bytes())
    };
    let mut qualities =
        demands(meant, given)?.into_iter().zip([group.mtu(), group.rate(), group.lifetime()]);
    Ok(DEFINING.iter().chain(&OPTIONAL).all(same)
        && (!meant.contains(Part::PKEY) || partition(group) == partition(given))
        && qualities.all(|(demand, value)| demand.is_met_by(value)))
}
