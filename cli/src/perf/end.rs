//! One end of a measurement: its queues and memory, and how it waits.

use std::time::{Duration, Instant};
use std::{hint, thread};

use anyhow::{Result, bail, ensure};
use mlx5::{
    Access, Cq, Device, Endpoint, Inline, LocalSlice, Pd, PostError, Qp, QpBuilder, RecvQueue,
    Region, RemoteSlice, Request, SendBatch,
};

use super::control::{Control, Message, out_of_turn};
use super::plan::{AtomicType, Plan, Verb};
use crate::device::is_model;

/// How long an end waits for traffic before it looks for other news.
const GLANCE: Duration = Duration::from_millis(10);
/// How long a client goes without a completion before it gives up.
const STALL: Duration = Duration::from_secs(60);

/// The cookie of a request whose completion [`End::reap`] will take.
pub(super) const REQUEST: u64 = u64::MAX;

/// The options that each end chooses for itself.
#[derive(Debug, Clone, Copy, clap::Args)]
pub(super) struct Route {
    /// The port's address to use [default: chosen as `mlx5 devices` shows]
    #[arg(short = 'x', long, value_name = "INDEX")]
    gid_index: Option<u8>,
    /// The service level
    #[arg(short = 'S', long, default_value_t = 0)]
    sl: u8,
    /// The traffic class
    #[arg(long, default_value_t = 0)]
    tclass: u8,
}

pub(super) struct End {
    pub(super) qps: Vec<Qp>,
    /// One for each QP, if the test sends. A receive's cookie is its queue's index.
    receives: Vec<RecvQueue>,
    pub(super) cq: Cq,
    source: Region,
    target: Region,
    peer: RemoteSlice,
    device: Device,
    plan: Plan,
    /// The model needs the CPU too.
    yields: bool,
}

impl End {
    /// Creates the queues, and connects them to those that the other end creates meanwhile.
    pub(super) fn connect(
        device: &Device,
        plan: &Plan,
        route: Route,
        control: &mut Control,
        speaks_first: bool,
    ) -> Result<Self> {
        let (pd, verb) = (Pd::new(device)?, plan.test.verb());
        let rx_depth = if verb == Verb::Send { plan.rx_depth } else { 0 };
        // Queues round their depths up, and keep some entries for the driver.
        let per_qp = 2 * (plan.tx_depth + rx_depth).next_power_of_two() + 8;
        let cq = Cq::new(device, plan.qp.saturating_mul(per_qp))?;
        let largest = plan.sizes().into_iter().max().unwrap_or(1) as usize;
        let access = match verb {
            Verb::Write => Access::REMOTE_WRITE,
            Verb::Read => Access::REMOTE_READ,
            Verb::Send => Access::LOCAL_WRITE,
            Verb::Atomic => Access::REMOTE_ATOMIC,
        };
        let source = Region::new(&pd, largest, Access::LOCAL_WRITE)?;
        let target = Region::new(&pd, largest, access)?;

        let builder = builder(&pd, &cq, plan, route);
        let (mut unconnected, mut receives) = (Vec::new(), Vec::new());
        for index in 0..plan.qp.into() {
            if verb == Verb::Send {
                let (qp, mut queue) = builder.create()?;
                (0..rx_depth).try_for_each(|_| queue.post(target.local(), index))?;
                unconnected.push(qp);
                receives.push(queue);
            } else {
                unconnected.push(builder.create_send_only()?);
            }
        }

        let endpoints = unconnected.iter().map(|qp| qp.endpoint().to_bytes()).collect();
        let ours = Message::Addresses { endpoints, target: target.remote().to_bytes() };
        if speaks_first {
            control.send(&ours)?;
        }
        let Message::Addresses { endpoints, target: peer } = control.receive()? else {
            return Err(out_of_turn());
        };
        if !speaks_first {
            control.send(&ours)?;
        }
        ensure!(endpoints.len() == unconnected.len(), "the other end has another number of QPs");
        let pairs = unconnected.into_iter().zip(endpoints);
        let qps = pairs.map(|(qp, peer)| Ok(qp.connect(&Endpoint::from_bytes(&peer)?)?));
        Ok(Self {
            qps: qps.collect::<mlx5::Result<_>>()?,
            receives,
            cq,
            source,
            target,
            peer: RemoteSlice::from_bytes(&peer)?,
            device: device.clone(),
            plan: plan.clone(),
            yields: is_model(device.name()),
        })
    }

    pub(super) fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The test's request, for messages of `size` bytes.
    pub(super) fn work(&self, size: u64) -> Result<Work> {
        let inline = size <= self.plan.inline_size() as u64;
        Ok(Work {
            verb: self.plan.test.verb(),
            atomic_type: self.plan.atomic_type,
            local: self.source.slice(0, size)?,
            remote: self.peer.slice(0, size)?,
            inline: inline.then(|| vec![0; size as usize]),
        })
    }

    /// Makes `mark` the last byte of what `work` sends.
    pub(super) fn set_mark(&self, work: &mut Work, mark: u8) -> Result<()> {
        match work.inline.as_mut().and_then(|bytes| bytes.last_mut()) {
            Some(last) => *last = mark,
            None => self.source.write(work.local.len() - 1, &[mark])?,
        }
        Ok(())
    }

    /// The last byte of what the other end's `work` writes.
    pub(super) fn mark(&self, work: &Work) -> Result<u8> {
        let mut mark = [0];
        self.target.read(work.local.len() - 1, &mut mark)?;
        Ok(mark[0])
    }

    /// Takes what has completed and posts its receives again. Gives the numbers of requests and of
    /// receives that completed.
    #[inline]
    pub(super) fn reap(&mut self) -> Result<(u64, u64)> {
        let (mut requests, mut receives) = (0, 0);
        for completion in self.cq.poll() {
            match completion?.cookie() {
                REQUEST => requests += 1,
                index => {
                    self.receives[index as usize].post(self.target.local(), index)?;
                    receives += 1;
                }
            }
        }
        Ok((requests, receives))
    }

    /// Passes a moment in which nothing has happened. Says whether the other end has spoken.
    #[inline]
    pub(super) fn idle(&mut self, idle: &mut Idle, control: &mut Control) -> Result<bool> {
        idle.spins += 1;
        if self.plan.events {
            self.cq.wait(Some(GLANCE))?;
        } else if self.yields {
            thread::yield_now();
        } else if !idle.spins.is_multiple_of(1024) {
            hint::spin_loop();
            return Ok(false);
        }
        let waited = idle.since.get_or_insert_with(Instant::now).elapsed();
        if waited < GLANCE * (idle.glances + 1) {
            return Ok(false);
        }
        idle.glances += 1;
        self.device.health()?;
        ensure!(waited < STALL, "nothing has arrived for {STALL:?}");
        Ok(control.is_pending()?)
    }

    /// As [`End::idle`], for the client, to whom the server speaks only to give up.
    #[inline]
    pub(super) fn idle_alone(&mut self, idle: &mut Idle, control: &mut Control) -> Result<()> {
        if self.idle(idle, control)? {
            control.receive()?;
            bail!(out_of_turn());
        }
        Ok(())
    }
}

fn builder(pd: &Pd, cq: &Cq, plan: &Plan, route: Route) -> QpBuilder {
    let mut builder = QpBuilder::rc(pd, cq)
        .send_depth(plan.tx_depth.max(2))
        .recv_depth(plan.rx_depth)
        .max_inline(plan.inline_size())
        .service_level(route.sl)
        .traffic_class(route.tclass);
    if let Some(mtu) = plan.mtu() {
        builder = builder.mtu(mtu);
    }
    if let Some(depth) = plan.outs {
        builder = builder.read_depth(depth);
    }
    if let Some(index) = route.gid_index {
        builder = builder.gid_index(index);
    }
    builder
}

/// A stretch of waiting. Start a new one whenever something has happened.
#[derive(Debug, Default)]
pub(super) struct Idle {
    spins: u64,
    since: Option<Instant>,
    glances: u32,
}

/// The one request that a measurement repeats.
pub(super) struct Work {
    verb: Verb,
    atomic_type: AtomicType,
    local: LocalSlice,
    remote: RemoteSlice,
    inline: Option<Vec<u8>>,
}

impl Work {
    #[inline]
    pub(super) fn push(
        &self,
        batch: &mut SendBatch<'_>,
        cookie: u64,
        signalled: bool,
    ) -> Result<(), PostError> {
        macro_rules! push {
            ($request:expr) => {
                batch.push($request.cookie(cookie).signalled_if(signalled))
            };
        }
        let Self { local, remote, .. } = *self;
        match (self.verb, &self.inline, self.atomic_type) {
            (Verb::Write, None, _) => push!(Request::write(local, remote)),
            (Verb::Write, Some(bytes), _) => push!(Request::write(Inline(bytes), remote)),
            (Verb::Send, None, _) => push!(Request::send(local)),
            (Verb::Send, Some(bytes), _) => push!(Request::send(Inline(bytes))),
            (Verb::Read, ..) => push!(Request::read(local, remote)),
            (Verb::Atomic, _, AtomicType::FetchAndAdd) => {
                push!(Request::fetch_add(local, remote, 1))
            }
            (Verb::Atomic, _, AtomicType::CmpAndSwap) => {
                push!(Request::compare_swap(local, remote, 0, 0))
            }
        }
    }
}
