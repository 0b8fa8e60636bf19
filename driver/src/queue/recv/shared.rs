//! Shared receive queues.

use std::sync::Arc;

use mlx5_prm::{ArmXrcSrqIn, ArmXrcSrqOp, ModifyRmpIn, ResponderScatter, RmpState, Strides, u24};

use super::queue::{Poster, RecvBatch};
use crate::device::{Dependency, Device, FirmwareObject, Holding};
use crate::queue::cq::{Claim, CqHandle, EntrySize};
use crate::ring::{Buffers, RecvMemory};
use crate::tracking::Receiver;
use crate::values::{Error, Feature, PostError, Resolved, Result, Topology, TransportKind};

/// A receive queue that many queue pairs and DC targets share, and that takes buffers from the
/// user. [`SrqBuilder`](crate::SrqBuilder) makes one.
#[derive(Debug)]
pub struct Srq {
    pub(super) poster: Poster<true>,
    pub(super) handle: SrqHandle,
}

impl Srq {
    /// Posts one receive; see [`RecvBatch::push`].
    ///
    /// # Errors
    ///
    /// As for [`RecvBatch::push`].
    #[inline(always)]
    pub fn post(&mut self, buffers: impl Buffers, cookie: u64) -> Result<(), PostError> {
        self.batch().push(buffers, cookie)
    }

    /// Starts posting several receives together.
    #[inline(always)]
    pub fn batch(&mut self) -> RecvBatch<'_> {
        self.poster.batch()
    }

    /// How many receives take up room.
    pub fn outstanding(&self) -> u32 {
        self.poster.outstanding()
    }

    /// The queue's properties and controls. Clone it to create queue pairs on another thread.
    pub fn handle(&self) -> &SrqHandle {
        &self.handle
    }

    /// Where it is; see [`raw`](crate::raw).
    pub fn memory(&self) -> RecvMemory {
        self.poster.memory()
    }
}

/// Stands for an [`Srq`] or [`Inbox`](crate::Inbox) when a queue is created. It keeps the queue
/// alive, but cannot post to it.
#[derive(Debug, Clone)]
pub struct SrqHandle(pub(super) Arc<Shared>);

#[derive(Debug)]
pub(super) struct Shared {
    pub(super) object: FirmwareObject,
    pub(super) number: u24,
    pub(super) depth: u32,
    pub(super) topology: Topology,
    /// For a message-based queue.
    pub(super) message_limit: Option<Strides<u16>>,
    pub(super) data_in_completions: bool,
    /// Whether it is an XRC SRQ, and no RMP.
    pub(super) is_in_domain: bool,
    pub(super) receiver: Receiver,
    pub(super) cq: CqHandle,
}

impl SrqHandle {
    /// The device's number for it, by which [events](crate::Event) and XRC senders name it.
    pub fn number(&self) -> u32 {
        self.0.number.value()
    }

    /// The topology that was chosen.
    pub fn topology(&self) -> Topology {
        self.0.topology
    }

    /// Asks for one [event](crate::Event) when fewer than `buffers` are left with the device.
    ///
    /// Use it as a hint only. Linux before 6.17, 6.12.50 and 6.1.155 takes the subscription through
    /// DEVX and never delivers the event. For a queue in an XRC domain, 6.12 never does.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] unless `buffers` is from 1 to the queue's depth, or a
    /// [device error](crate::Error#device-errors).
    pub fn arm_low_water(&self, buffers: u32) -> Result<()> {
        let level = u16::try_from(buffers).ok().filter(|_| (1..=self.0.depth).contains(&buffers));
        let Some(level) = level else {
            return Err(Error::not_from_one(
                "a low-water mark",
                buffers.into(),
                self.0.depth.into(),
            ));
        };
        if self.0.is_in_domain {
            let command = ArmXrcSrqIn::new().with_op_mod(ArmXrcSrqOp::XRC_SRQ.raw());
            return self
                .0
                .object
                .modify(&command.with_xrc_srqn(self.0.number).with_lwm(level))
                .map(drop);
        }
        let mut command = ModifyRmpIn::new().with_rmp_state(RmpState::RDY).with_rmpn(self.0.number);
        command.bitmask_mut().set_lwm(true);
        command.ctx_mut().set_state(RmpState::RDY);
        command.ctx_mut().wq_mut().set_lwm(level);
        self.0.object.modify(&command).map(drop)
    }

    pub(crate) fn object(&self) -> &FirmwareObject {
        &self.0.object
    }

    pub(crate) fn cq(&self) -> &CqHandle {
        &self.0.cq
    }

    pub(crate) fn message_limit(&self) -> Option<Strides<u16>> {
        self.0.message_limit
    }

    /// What a new user on `device` needs of the CQ, if the topology can serve it.
    pub(crate) fn claim(
        &self,
        device: &Device,
        transport: TransportKind,
        placement: Resolved,
    ) -> Result<Claim> {
        let Shared { topology, cq, receiver, .. } = &*self.0;
        cq.check_on(device)?;
        if self.0.is_in_domain {
            return Err(Error::invalid(format!("{transport} cannot use a queue of an XRC domain")));
        }
        topology.check(device.caps(), cq.is_compressed(), transport, placement.level).map_err(
            |why| {
                Error::invalid(format!(
                    "{transport} cannot use this {topology} receive queue: {why}"
                ))
            },
        )?;
        Ok(Claim { cq: cq.clone(), entries: 0, queue: receiver.clone() })
    }

    /// How much data a user's CQEs may hold. The poller copies it to the buffer, so the queue must
    /// own its buffers, and the data must not displace the stride index or a datagram's sender.
    ///
    /// Whatever fits the CQE must fit a buffer too: libmlx5 does not count on the device to check.
    pub(crate) fn scatter(&self, transport: TransportKind) -> ResponderScatter {
        let Receiver::Lent(lender) = &self.0.receiver else { return ResponderScatter::DISABLE };
        let offered = self.0.cq.device().caps().supports(Feature::ScatterToCqe);
        if !offered || !self.0.data_in_completions || self.topology().striding().is_some() {
            return ResponderScatter::DISABLE;
        }
        let [in_small, in_large] = transport.properties().receives_in_cqes;
        match (self.0.cq.entry_size(), lender.geometry.buffer_len) {
            (EntrySize::Bytes128, 64..) if in_large => ResponderScatter::UP_TO_64B,
            (EntrySize::Bytes64, 32..) if in_small => ResponderScatter::UP_TO_32B,
            _ => ResponderScatter::DISABLE,
        }
    }
}

impl Dependency for SrqHandle {
    type Name = u24;

    fn name(&self, _: &Holding) -> u24 {
        self.0.number
    }
}

impl AsRef<SrqHandle> for Srq {
    fn as_ref(&self) -> &SrqHandle {
        &self.handle
    }
}

impl AsRef<Self> for SrqHandle {
    fn as_ref(&self) -> &Self {
        self
    }
}
