//! Queue pairs.

mod builder;
mod connected;
mod create;
mod datagram;
mod flush;
mod group;
mod handshake;
mod keys;
mod lend;
mod list;
mod managed;
mod options;
mod pairing;
mod sender;
mod setup;
mod states;
mod streams;
mod target;
mod thread;
mod unreliable;
mod xrc;

use std::marker::PhantomData;
use std::sync::Arc;

use mlx5_prm::WqeAv;

pub use builder::QpBuilder;
pub use connected::Unconnected;
pub(crate) use create::timestamp_format;
pub use datagram::Destination;
pub use handshake::{ConnectOptions, KeepAlive};
pub use lend::NotLent;
pub use list::Transfer;
pub(crate) use managed::Tie;
pub use pairing::Unpaired;
pub(crate) use states::Core;
pub use target::DcTarget;
pub use thread::ThreadQp;
pub use xrc::{XrcReceiver, XrcSrqNumber};

use self::options::Options;
use self::sender::Sender;
use self::setup::Setup;
use crate::ring::op::Operation;
use crate::ring::{Payload, Request, Ring, SendMemory};
use crate::tracking::{Flags, NoReplay, Tracking};
use crate::values::{Error, Placement, PostError, Rc, Result, Transport, Work};

/// The send side of a queue pair that is ready to post. [`QpBuilder`] makes one.
///
/// Dropping it with requests in flight is safe. The completions that the device had already
/// written still come out of the CQ; no others do.
///
/// ```
/// use mlx5::{Access, Cq, Device, Inline, Pd, QpBuilder, Region, Request};
///
/// let device = Device::open("sim")?;
/// let (pd, mut cq) = (Pd::new(&device)?, Cq::new(&device, 256)?);
/// let region = Region::new(&pd, 64, Access::REMOTE_WRITE)?;
/// let qp = QpBuilder::rc(&pd, &cq).create_send_only()?;
/// let itself = qp.endpoint();
/// let mut qp = qp.connect(&itself)?;
///
/// qp.post(Request::write(Inline(b"hello"), region.remote()).cookie(7).signalled())?;
/// let completion = loop {
///     if let Some(completion) = cq.poll().next() {
///         break completion?;
///     }
/// };
/// assert_eq!((completion.cookie(), region.to_vec(0, 5)?), (7, b"hello".to_vec()));
/// # Ok::<(), mlx5::Error>(())
/// ```
#[derive(Debug)]
pub struct Qp<T = Rc, R = NoReplay> {
    pub(crate) sender: Sender,
    pub(crate) tracking: R,
    setup: Box<Setup>,
    pub(crate) core: Arc<Core>,
    transport: PhantomData<T>,
}

/// The state of a queue pair.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QpState {
    /// Not yet able to send.
    Unconnected,
    /// Working.
    Ready,
    /// A UD or UC queue whose request failed. It still receives; see [`Qp::recover`].
    SendError,
    /// Failed: everything posted completes with a flush.
    Error,
}

/// What the device says of a queue pair; see [`Qp::query`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct QpStatus {
    /// Its state.
    pub state: QpState,
    /// On a connection, the number of the peer's queue pair.
    pub peer: u32,
    /// The sequence number of the next packet that it sends.
    pub next_send_psn: u32,
    /// On a connection, the sequence number of the next packet that it expects.
    pub next_receive_psn: u32,
    /// The tag that its CQEs carry, by which the CQ finds it.
    pub user_index: u32,
}

impl QpStatus {
    fn of(core: &Core) -> Result<Self> {
        use mlx5_prm::QpState as State;

        let context = core.query()?;
        Ok(Self {
            state: match context.state() {
                State::RST | State::INIT | State::RTR => QpState::Unconnected,
                State::SQER => QpState::SendError,
                State::ERR => QpState::Error,
                _ => QpState::Ready,
            },
            peer: context.remote_qpn().value(),
            next_send_psn: context.next_send_psn().value(),
            next_receive_psn: context.next_rcv_psn().value(),
            user_index: context.user_index().value(),
        })
    }
}

impl<T: Transport, R: Tracking> Qp<T, R> {
    /// The device's number for it.
    pub fn number(&self) -> u32 {
        self.setup.endpoint.number
    }

    /// How many requests may be outstanding, which is also the longest scatter list.
    pub fn depth(&self) -> u32 {
        self.setup.options.send_depth
    }

    /// How many requests take up room: those after the last whose completion has been polled.
    /// Each element of a scatter list counts, and so does a request of the driver's own.
    pub fn outstanding(&self) -> u32 {
        self.sender.posted().since(self.sender.progress.completed()) as u32
    }

    /// Whether its requests complete on `cq`.
    #[cfg(feature = "tokio")]
    pub(crate) fn completes_on(&self, cq: &crate::queue::cq::CqHandle) -> bool {
        cq.device() == self.core.device() && cq.id() == self.core.send_cq()
    }

    /// The placement that its [policy](QpBuilder::placement) came to.
    pub fn placement(&self) -> Placement {
        self.setup.placement.level
    }

    /// Starts posting several requests under one doorbell.
    #[inline(always)]
    pub fn batch(&mut self) -> SendBatch<'_, T, R> {
        SendBatch(self)
    }

    /// Whether every request has completed and been polled. If not, it sees to it that polling
    /// the CQ gets there, even after unsignalled requests: call it again after each poll.
    pub fn drain(&mut self) -> bool {
        self.sender.drain()
    }

    /// Moves it to the error state. Outstanding requests and receives complete with a flush.
    ///
    /// # Errors
    ///
    /// Only a [device error](crate::Error#device-errors). A queue that has failed already is no
    /// error.
    pub fn fail(&self) -> Result<()> {
        self.core.fail()
    }

    /// Asks the device for its state.
    ///
    /// # Errors
    ///
    /// Only a [device error](crate::Error#device-errors).
    pub fn query(&self) -> Result<QpStatus> {
        QpStatus::of(&self.core)
    }

    /// Where its send queue is; see [`raw`](crate::raw).
    pub fn memory(&self) -> SendMemory {
        self.sender.ring.memory()
    }

    #[inline(always)]
    pub(crate) fn submit<O: Operation, P: Payload>(
        &mut self,
        to: Option<&WqeAv>,
        request: Request<O, P>,
        flags: Flags,
        ring: Ring,
    ) -> Result<(), PostError> {
        let posted = match request.op.lease() {
            Some(lease) => self.post_for_key(lease, to, request, flags, ring),
            None => self.sender.post(to, request, flags, ring),
        };
        posted.map_err(|error| self.refusal(error))?;
        self.tracking.count(request.op.class(), request.payload.bytes());
        Ok(())
    }

    /// Finds room for `count` requests that must go together, the last of them `signalled` or not.
    pub(crate) fn reserve(&mut self, count: usize, signalled: bool) -> Result<(), PostError> {
        self.sender.reserve(count as u64, signalled).map_err(|error| self.refusal(error))
    }

    /// Keeps [`PostError::Full`] from promising room that polling will never make.
    #[inline(always)]
    fn refusal(&self, error: PostError) -> PostError {
        let is_full = R::KEEPS_FAILED && error == PostError::Full;
        if is_full && self.sender.progress.first_failed().is_some() {
            PostError::Failed
        } else {
            error
        }
    }

    pub(crate) fn check_drained(&mut self) -> Result<()> {
        if !self.drain() {
            return Err(Error::outstanding(Work::Requests));
        }
        Ok(())
    }

    /// Takes a queue that needs no peer from INIT to RTS.
    fn started(self) -> Result<Self> {
        self.core.start(&self.setup).map(|()| self)
    }
}

/// Requests that share one doorbell, which is rung when this is dropped.
///
/// ```
/// use mlx5::{PostError, Qp, Region, Request};
///
/// fn send_rows(qp: &mut Qp, table: &Region) -> Result<(), PostError> {
///     let mut batch = qp.batch();
///     for row in 0..8 {
///         batch.push(Request::send(table.slice(row * 64, 64)?).signalled_if(row == 7))?;
///     }
///     Ok(())
/// }
/// ```
#[derive(Debug)]
#[must_use]
pub struct SendBatch<'a, T = Rc, R = NoReplay>(&'a mut Qp<T, R>);

impl<T, R> Drop for SendBatch<'_, T, R> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.sender.ring.ring();
    }
}
