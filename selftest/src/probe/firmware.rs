//! Commands that the model refuses, with statuses that are inferred from their names.

use anyhow::{Result, ensure};
use mlx5::prm::{CommandStatus, DpOrdering, Qpc, Rtr2rtsQpIn, ServiceType, u24};
use mlx5::{Bytes, Feature, SrqBuilder, Strides, Striding, Topology};

use super::bare::{self, BlankKey, UmemKey};
use super::lab::{Lab, status};
use crate::rig::connect;

/// What was tried, the status that was assumed, and that which came.
type Trial = (&'static str, CommandStatus, Option<CommandStatus>);

pub(super) fn refusals(lab: &Lab) -> Result<()> {
    let (caps, mut trials) = (lab.device().caps(), Vec::<Trial>::new());
    let mut expect = |what, assumed, result: Result<()>| {
        trials.push((what, assumed, status(&result)));
        lab.attempt(what, result);
    };

    let link = lab.link(|qp| qp)?;
    let (far, model) = (&link.far, bare::query(&link.peer)?);
    let again = Rtr2rtsQpIn::new().with_qpn(u24::new(link.qp.number())).with_qpc(Qpc::new());
    expect("RTR2RTS on a QP in RTS", CommandStatus::BAD_QP_STATE, bare::modify(&link.qp, &again));
    let stray = BlankKey::new(&lab.pd, |key| key.with_pd(u24::new(0xff_fffe)));
    expect("a key in a PD that does not exist", CommandStatus::BAD_RESOURCE, stray.map(drop));
    // A card that makes no key over a umem would refuse this one for another reason.
    if UmemKey::new(&lab.pd, 4096, |own| own).is_ok() {
        let askew = UmemKey::new(&lab.pd, 4096, |own| own + 8);
        expect(
            "a key that starts elsewhere in its page than its umem",
            CommandStatus::BAD_PARAM,
            askew.map(drop),
        );
    }

    if caps.supports(Feature::DirectPlacementRc) {
        let cyclic = SrqBuilder::new(&far.pd, &far.cq, 2).prefer(&[Topology::Cyclic]).create()?;
        let builder = lab.rc(far).send_depth(2);
        let (qp, _peer) = connect(builder.create_on(&cyclic)?, builder.create_send_only()?)?;
        let disordered =
            bare::reconnect(&qp, |context| context.with_dp_ordering(DpOrdering::OOO_ALL));
        expect("direct placement on a cyclic queue", CommandStatus::BAD_PARAM, disordered);
    }
    if caps.supports(Feature::Striding) {
        let topology = Topology::PerPacket(Striding::new(Bytes::new(64), Strides::new(512)));
        let inbox = SrqBuilder::new(&far.pd, &far.cq, 2)
            .prefer(&[topology])
            .create_inbox(Bytes::new(4096))?;
        let receiver =
            |service| bare::try_receiver(&far.pd, &far.cq, inbox.handle(), &model, service, None);
        // A refusal says something only if the same command passes for RC.
        receiver(ServiceType::RC)?;
        expect("a UD QP on a striding queue", CommandStatus::BAD_PARAM, receiver(ServiceType::UD));
    }
    if caps.supports(Feature::MessageBasedRc) && caps.supports(Feature::FewStrides) {
        let topology = Topology::MessageBased(Striding::new(Bytes::new(256), Strides::new(32)));
        let inbox = SrqBuilder::new(&far.pd, &far.cq, 2)
            .prefer(&[topology])
            .create_inbox(Bytes::new(4096))?;
        let receiver = |longest| {
            bare::try_receiver(
                &far.pd,
                &far.cq,
                inbox.handle(),
                &model,
                ServiceType::RC,
                Some(Strides::new(longest)),
            )
        };
        receiver(32)?;
        expect("a longest message that exceeds its buffer", CommandStatus::BAD_PARAM, receiver(64));
    }

    lab.quirk(
        "plain-statuses",
        trials.iter().all(|trial| trial.2 == Some(CommandStatus::BAD_PARAM)),
    );
    for (what, assumed, found) in trials {
        ensure!(found == Some(assumed), "{assumed} was assumed of {what}");
    }
    Ok(())
}
