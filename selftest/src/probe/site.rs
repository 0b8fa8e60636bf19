//! The port, and what surrounds it: a subnet, a switch, a bond and counters.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mlx5::prm::{CqeSyndrome, DpOrdering, PortStatus, u4};
use mlx5::{Feature, Inline, LinkLayer, Pd, PortState, Qp, Rc, Request};

use super::bare::{self, Claim};
use super::lab::{Lab, Skip, is_refused, only_if, within};
use crate::rig::{End, Link, connect, pattern};

/// Has one write cross a connection.
fn write(near: &mut End, far: &End, qp: &mut Qp<Rc>) -> Result<()> {
    let bytes = pattern(qp.number().into(), 8);
    far.memory.write(0, &[0; 8])?;
    qp.post(Request::write(Inline(&bytes), far.memory.remote()).signalled())?;
    near.outcome()?.map_err(|error| anyhow::anyhow!(bare::codes(error.cqe())))?;
    far.holds(0, &bytes)
}

pub(super) fn subnet_manager(lab: &Lab) -> Result<()> {
    only_if(lab.owns_function(), "the kernel drives the port")?;
    let port = lab.device().port()?;
    only_if(port.link_layer == LinkLayer::InfiniBand, "the port is Ethernet")?;
    only_if(port.state != PortState::Down, "the port has no link")?;
    let managed = || {
        Ok(Some(lab.device().port()?)
            .filter(|port| port.state == PortState::Active && port.lid != 0))
    };
    let active = within(lab.long_patience, managed)?.is_some();
    lab.quirk("no-subnet-manager", !active);
    ensure!(
        active,
        "the port is not active after {:?}, as would also be so if the subnet had no manager",
        lab.long_patience
    );
    lab.note("the port is active and has an address");
    Ok(())
}

pub(super) fn roce_addressing(lab: &Lab) -> Result<()> {
    only_if(lab.owns_function(), "the kernel drives the port")?;
    let (device, port) = (lab.device(), lab.device().port()?);
    only_if(port.link_layer == LinkLayer::Ethernet, "the port is InfiniBand")?;
    // A virtual function may not read this.
    if let Some(status) = lab.attempt("reading PAOS", bare::port_status(device)) {
        lab.note(format_args!("it is set {} and is {}", status.admin(), status.oper()));
        lab.quirk("port-stays-down", status.admin() != PortStatus::UP);
        ensure!(status.admin() == PortStatus::UP, "the port is still switched off");
    }
    lab.note(format_args!("the vport is {:?}", port.state));
    let (_, far) = lab.ends()?;
    let sender = lab.peer.as_ref().map_or(Ok(lab.pd.clone()), Pd::new)?;
    let from_sender = || {
        let mut near = End::new(&sender)?;
        let builder = near.rc().retries(1).ack_timeout(Duration::from_millis(100));
        let (mut qp, _peer) =
            connect(builder.create_send_only()?, lab.rc(&far).create_send_only()?)?;
        write(&mut near, &far, &mut qp)
    };
    from_sender().context("a write to the port")?;
    if lab.peer.is_none() {
        lab.note(
            "a write from the port itself arrives; only one from a peer would show what is needed",
        );
        return Ok(());
    }
    lab.note("a write from the peer arrives");
    let general = device.caps().general();
    let has_table = general.eswitch_manager() && general.log_max_l2_table().count() > 1;
    let steps = [
        (Claim::UnicastList, "without the unicast list it"),
        (Claim::L2Entry, "without the L2 entry it"),
    ];
    for (claim, what) in steps.into_iter().take(1 + usize::from(has_table)) {
        claim.set(device, None)?;
        let arrived = lab.attempt(what, from_sender()).is_some();
        claim.set(device, Some(port.mac))?;
        lab.quirk("l2-table", has_table && !arrived);
    }
    from_sender().context("with both restored, a write from the peer")
}

pub(super) fn forced_order(lab: &Lab) -> Result<()> {
    let caps = lab.device().caps();
    caps.require(Feature::ForcedPlacement)?;
    caps.require(Feature::AdaptiveRoutingRc)?;
    match lab.device().port()?.adaptive_levels {
        Some(levels) => lab.note(format_args!("`ooo_sl_mask` is {levels:#06x}")),
        None => lab.note("the port has no `ooo_sl_mask`"),
    }
    let try_with = |force: bool| {
        let Link { mut near, far, mut qp, peer, .. } = lab.link(|qp| qp.service_level(0))?;
        for end in [&qp, &peer] {
            bare::reconnect(end, |context| {
                context.with_dp_ordering(DpOrdering::IBTA).with_dp_ordering_force(force)
            })?;
            let context = bare::query(end)?;
            let found = (context.dp_ordering(), context.dp_ordering_force());
            ensure!(
                found == (DpOrdering::IBTA, force),
                "the QP's level and force bit read {found:?}"
            );
        }
        write(&mut near, &far, &mut qp)
    };
    lab.ends()?;
    lab.attempt("a connection without the force bit", try_with(false));
    let forced = try_with(true);
    lab.quirk("refuses-forced-order", is_refused(&forced));
    forced.context("with the force bit").map(|()| lab.note("so does one with it"))
}

pub(super) fn bond_affinity(lab: &Lab) -> Result<()> {
    let ports = lab.device().port()?.bond_ports;
    only_if(ports > 0, "the port is no bond")?;
    lab.quirk("bonded", true);
    let affinity = |qp: &Qp<Rc>| anyhow::Ok(bare::query(qp)?.lag_tx_port_affinity().value());
    // Gives what two connections read as, once each has carried a write.
    let try_with = |port: Option<u8>| {
        let mut found = Vec::new();
        for _ in 0..2 {
            let Link { mut near, far, mut qp, peer, .. } = lab.link(|qp| qp)?;
            for end in [&qp, &peer] {
                port.map_or(Ok(()), |port| {
                    bare::reconnect(end, |context| context.with_lag_tx_port_affinity(u4::new(port)))
                })?;
                found.push(affinity(end)?);
            }
            write(&mut near, &far, &mut qp)?;
        }
        anyhow::Ok(found)
    };
    lab.note(format_args!(
        "on {ports} ports, four QPs of the driver's have the affinities {:?}",
        try_with(None)?
    ));
    let unset = try_with(Some(0));
    lab.quirk("bond-needs-affinity", is_refused(&unset));
    if let Some(found) = lab.attempt("a QP without affinity", unset) {
        lab.note(format_args!("four such read as {found:?}"));
    }
    for port in 1..=ports {
        let found = try_with(Some(port))?;
        let kept = found.iter().all(|&found| found == port);
        lab.quirk("bond-ignores-affinity", !kept);
        ensure!(kept, "four QPs that were given port {port} read as {found:?}");
    }
    Ok(())
}

pub(super) fn counter_set(lab: &Lab) -> Result<()> {
    let count = || -> Result<u32> {
        let counters = lab.device().counters().context(Skip("the port shows no counters"))?;
        Ok(counters.queues.out_of_buffer)
    };
    // Sends to an empty receive queue in this set, and gives the set and whether the count moved.
    let counted = |set: Option<u8>, patience| {
        let Link { mut near, mut qp, peer, far: _far, .. } = lab.link(|qp| qp.rnr_retries(0))?;
        set.map_or(Ok(()), |set| {
            bare::reconnect(&peer, |context| context.with_counter_set_id(set))
        })?;
        let before = count()?;
        qp.post(Request::send(()).signalled())?;
        let error = near.failure()?;
        ensure!(
            error.syndrome() == Some(CqeSyndrome::RNR_RETRY_EXC_ERR),
            "the send gave {}",
            bare::codes(error.cqe())
        );
        let moved = within(patience, || Ok((count()? != before).then_some(())))?.is_some();
        Ok((bare::query(&peer)?.counter_set_id(), moved))
    };
    lab.ends()?;
    count()?;
    let zero = counted(Some(0), lab.patience / 20);
    lab.quirk("refuses-counter-set-0", is_refused(&zero));
    if let Some((_, moved)) = lab.attempt("set 0", zero) {
        lab.note(if moved {
            "`out_of_buffer` moves with it"
        } else {
            "`out_of_buffer` does not move with it"
        });
    }
    let (set, moved) = counted(None, lab.patience)?;
    lab.quirk("no-buffer-count", !moved);
    ensure!(moved, "`out_of_buffer` does not move with set {set}");
    lab.note(format_args!("it moves with set {set}"));
    Ok(())
}
