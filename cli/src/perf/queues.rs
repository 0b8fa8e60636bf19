//! Creates an end's queues, of whichever transport, and connects them to the other end's.

use std::any::Any;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mlx5::{
    Endpoint, LocalSlice, Mtu, PostError, QpBuilder, RecvQueue, RemoteSlice, Srq, SrqBuilder,
    Transport, TransportKind, XrcDomain, XrcSrqNumber, cm,
};

use super::control::{Addresses, Control, Message, out_of_turn};
use super::managed::Manager;
use super::plan::{Connection, Plan};
use super::site::{Peer, Site};
use super::work::Sender;

/// Marks the cookie of a receive. The rest of it is the index of the receive's queue.
pub(super) const RECEIVE: u64 = 1 << 63;

pub(super) struct Queues {
    pub(super) senders: Vec<Sender>,
    pub(super) receives: Receives,
    /// The other end's target memory.
    pub(super) peer: RemoteSlice,
    /// The largest packet that both ends take.
    pub(super) mtu: Mtu,
    /// What has only to stay in being: DC targets, XRC receivers and managed connections.
    _kept: Vec<Box<dyn Any>>,
}

/// Where receives are posted, if the test needs any.
pub(super) struct Receives {
    own: Vec<RecvQueue>,
    shared: Option<Srq>,
    buffer: LocalSlice,
}

impl Receives {
    /// Posts the receive of this cookie.
    #[inline]
    pub(super) fn post(&mut self, cookie: u64) -> Result<(), PostError> {
        match &mut self.shared {
            Some(srq) => srq.post(self.buffer, cookie),
            None => self.own[(cookie - RECEIVE) as usize].post(self.buffer, cookie),
        }
    }

    fn fill(&mut self, plan: &Plan) -> Result<(), PostError> {
        let queues = self.own.len() + usize::from(self.shared.is_some());
        let depth = if plan.uses_receives() { plan.rx_depth } else { 0 };
        (0..queues as u64)
            .try_for_each(|index| (0..depth).try_for_each(|_| self.post(RECEIVE + index)))
    }

    fn srq(&self) -> &Srq {
        self.shared.as_ref().expect("`Plan::shares_receives` holds for DC and XRC")
    }

    fn keep<Q>(&mut self, (qp, receives): (Q, RecvQueue)) -> Q {
        self.own.push(receives);
        qp
    }
}

/// Gives a builder of any reliable transport the options that they share.
macro_rules! reliable {
    ($site:expr, $builder:expr, $index:expr) => {{
        let (plan, mut builder) = ($site.plan, $site.common($builder, $index)?);
        if let Some(depth) = plan.outs {
            builder = builder.read_depth(depth);
        }
        if let Some(code) = plan.qp_timeout {
            builder = builder.ack_timeout(ack_timeout(code));
        }
        if let Some(retries) = plan.retry_count {
            builder = builder.retries(retries);
        }
        builder
    }};
}

/// Creates an RC or UC queue pair, with the receive queue that the plan gives it.
macro_rules! create {
    ($site:expr, $builder:expr, $receives:expr) => {{
        let builder = $builder.recv_depth($site.plan.rx_depth);
        match &$receives.shared {
            Some(srq) => builder.create_on(srq)?,
            None if $site.plan.uses_receives() => $receives.keep(builder.create()?),
            None => builder.create_send_only()?,
        }
    }};
}

/// The time of verbs' `timeout`, in which 0 is for ever.
fn ack_timeout(code: u8) -> Duration {
    Duration::from_nanos(4096 << if code == 0 { 32 } else { code })
}

impl Site<'_> {
    fn common<T: Transport>(&self, builder: QpBuilder<T>, index: usize) -> Result<QpBuilder<T>> {
        let builder = builder.send_depth(self.plan.tx_depth.max(2));
        let mut builder = builder.max_inline(self.plan.inline_size());
        if let Some(mtu) = self.plan.mtu() {
            builder = builder.mtu(mtu);
        }
        self.route.apply(builder, &self.port, index)
    }

    /// Creates the queues, and connects them to those that the other end creates meanwhile.
    pub(super) fn connect(&self, control: &mut Control) -> Result<Queues> {
        let Self { pd, cq, plan, .. } = *self;
        let domain = (plan.connection == Connection::Xrc).then(|| XrcDomain::new(self.device));
        let domain = domain.transpose()?;
        let mut receives = self.receives(domain.as_ref())?;
        let manager = plan.rdma_cm.then(|| Manager::new(self)).transpose()?;
        let (count, mut kept) = (plan.qp as usize, Vec::<Box<dyn Any>>::new());
        let mut senders = Vec::new();
        let mut meet = |ours: Vec<Endpoint>, receives: &mut Receives| {
            receives.fill(plan)?;
            self.meet(&ours, receives, manager.as_ref(), control)
        };
        let peer = match plan.connection {
            Connection::Rc => {
                let qps = each(count, |index| {
                    Ok(create!(self, reliable!(self, QpBuilder::rc(pd, cq), index), receives))
                })?;
                let peer = meet(qps.iter().map(|qp| qp.endpoint()).collect(), &mut receives)?;
                let mut manager = manager;
                for (qp, theirs) in qps.into_iter().zip(&peer.endpoints) {
                    senders.push(Sender::Rc(match &mut manager {
                        Some(manager) => manager.connect(qp, &peer, &mut kept)?,
                        None => qp.connect(theirs).map_err(mlx5::Error::from)?,
                    }));
                }
                peer
            }
            Connection::Uc => {
                let qps = each(count, |index| {
                    Ok(create!(self, self.common(QpBuilder::uc(pd, cq), index)?, receives))
                })?;
                let peer = meet(qps.iter().map(|qp| qp.endpoint()).collect(), &mut receives)?;
                for (qp, theirs) in qps.into_iter().zip(&peer.endpoints) {
                    senders.push(Sender::Uc(qp.connect(theirs).map_err(mlx5::Error::from)?));
                }
                peer
            }
            Connection::Ud => {
                let qps = each(count, |index| {
                    let builder = self.common(QpBuilder::ud(pd, cq), index)?;
                    let builder = builder.qkey(cm::QKEY).recv_depth(plan.rx_depth);
                    Ok(match &receives.shared {
                        Some(srq) => builder.create_on(srq)?,
                        None => receives.keep(builder.create()?),
                    })
                })?;
                let peer = meet(qps.iter().map(|qp| qp.endpoint()).collect(), &mut receives)?;
                let mut manager = manager;
                for (qp, theirs) in qps.into_iter().zip(&peer.endpoints) {
                    let found = manager.as_mut().map(|manager| manager.look_up(&qp, &peer));
                    let to = found.transpose()?.flatten();
                    let to = to.map_or_else(|| qp.destination(theirs), Ok)?;
                    senders.push(Sender::Ud(qp, to));
                }
                peer
            }
            Connection::Dc => {
                let pairs = each(count, |index| {
                    let builder = reliable!(self, QpBuilder::dc(pd, cq), index);
                    Ok((builder.create_initiator()?, builder.create_target(receives.srq())?))
                })?;
                let peer = meet(pairs.iter().map(|it| it.1.endpoint()).collect(), &mut receives)?;
                for ((qp, target), theirs) in pairs.into_iter().zip(&peer.endpoints) {
                    let to = qp.destination(theirs)?;
                    senders.push(Sender::Dc(qp, to));
                    kept.push(Box::new(target));
                }
                peer
            }
            Connection::Xrc => {
                let domain = domain.as_ref().expect("it was made for XRC");
                let pairs = each(count, |index| {
                    let builder = reliable!(self, QpBuilder::xrc(pd, cq), index);
                    Ok((builder.create_sender()?, builder.create_receiver(domain)?))
                })?;
                let ours = pairs.iter().flat_map(|it| [it.0.endpoint(), it.1.endpoint()]);
                let peer = meet(ours.collect(), &mut receives)?;
                let to = XrcSrqNumber::new(peer.srq.context("the other end has no XRC queue")?)?;
                for ((sender, receiver), [their_sender, their_receiver]) in
                    pairs.into_iter().zip(peer.endpoints.as_chunks().0)
                {
                    let sender = sender.connect(their_receiver).map_err(mlx5::Error::from)?;
                    senders.push(Sender::Xrc(sender, to));
                    kept.push(Box::new(receiver.connect(their_sender).map_err(mlx5::Error::from)?));
                }
                peer
            }
        };
        Ok(Queues { senders, receives, peer: peer.target, mtu: peer.mtu, _kept: kept })
    }

    fn receives(&self, domain: Option<&XrcDomain>) -> Result<Receives> {
        let transport = match self.plan.connection {
            Connection::Rc => TransportKind::Rc,
            Connection::Uc => TransportKind::Uc,
            Connection::Ud => TransportKind::Ud,
            Connection::Dc => TransportKind::Dc,
            Connection::Xrc => TransportKind::Xrc,
        };
        let mut builder =
            SrqBuilder::new(self.pd, self.cq, self.plan.rx_depth).transport(transport);
        if let Some(domain) = domain {
            builder = builder.xrc_domain(domain);
        }
        let shared = self.plan.shares_receives().then(|| builder.create()).transpose()?;
        Ok(Receives { own: Vec::new(), shared, buffer: self.target.0 })
    }

    /// Tells the other end where this end's queues are, and learns the same of it.
    fn meet(
        &self,
        endpoints: &[Endpoint],
        receives: &Receives,
        manager: Option<&Manager>,
        control: &mut Control,
    ) -> Result<Peer> {
        let ours = Message::Addresses(Addresses {
            endpoints: endpoints.iter().map(Endpoint::to_bytes).collect(),
            target: self.target.1.to_bytes(),
            srq: receives.shared.as_ref().map(|srq| srq.handle().number()),
            listener: manager.and_then(Manager::address),
        });
        // The message may be more than the socket holds, so the two take turns.
        if self.is_server {
            control.send(&ours)?;
        }
        let Message::Addresses(theirs) = control.receive()? else { return Err(out_of_turn()) };
        if !self.is_server {
            control.send(&ours)?;
        }
        ensure!(
            theirs.endpoints.len() == endpoints.len(),
            "the other end has another number of QPs"
        );
        let parsed = theirs.endpoints.iter().map(|bytes| Endpoint::from_bytes(bytes));
        let parsed = parsed.collect::<Result<Vec<_>, _>>()?;
        let listener = theirs.listener.map(|mut address| {
            if let (true, Some(ip)) = (address.ip().is_unspecified(), control.peer_ip()) {
                address.set_ip(ip);
            }
            address
        });
        Ok(Peer {
            mtu: endpoints[0].mtu.min(parsed[0].mtu),
            endpoints: parsed,
            target: RemoteSlice::from_bytes(&theirs.target)?,
            srq: theirs.srq,
            listener,
        })
    }
}

fn each<T>(count: usize, create: impl FnMut(usize) -> Result<T>) -> Result<Vec<T>> {
    (0..count).map(create).collect()
}
