//! A request or receive that failed, or a CQE that cannot be true.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, Mutex};

use mlx5_prm::explain::CompletionFailure;
use mlx5_prm::wqe::SendWqe;
use mlx5_prm::{Cqe64, CqeOpcode, CqeSyndrome, ErrCqe};

use crate::values::{TransportKind, lock};

/// A completion with an error.
///
/// The queue is then in the error state, and each of its outstanding requests and receives,
/// signalled or not, completes with a [flush](CompletionError::is_flush). `Display` explains the
/// error and shows the WQE; `{:#}` adds likely causes.
#[derive(Clone, PartialEq, Eq)]
pub struct CompletionError(Box<Details>);

#[derive(Clone, PartialEq, Eq)]
struct Details {
    cookie: Option<u64>,
    context: Option<u64>,
    cqe: ErrCqe,
    cause: Cause,
}

/// What the clones of a request's error share.
struct Failed {
    wqe: Vec<u8>,
    transport: TransportKind,
    /// What the request held, for whichever clone takes it first. It is no part of the error's value.
    cargo: Mutex<Option<Box<dyn Any + Send>>>,
}

impl PartialEq for Failed {
    fn eq(&self, other: &Self) -> bool {
        (&self.wqe, self.transport) == (&other.wqe, other.transport)
    }
}

impl Eq for Failed {}

#[derive(Clone, PartialEq, Eq)]
enum Cause {
    Request(Arc<Failed>),
    Receive,
    Corrupt(&'static str),
}

impl CompletionError {
    fn new(cqe: &Cqe64, cause: Cause) -> Self {
        Self(Box::new(Details {
            cookie: None,
            context: None,
            cqe: ErrCqe::from_array(cqe.to_array()),
            cause,
        }))
    }

    pub(crate) fn of_request(cqe: &Cqe64, wqe: Vec<u8>, transport: TransportKind) -> Self {
        Self::new(cqe, Cause::Request(Arc::new(Failed { wqe, transport, cargo: Mutex::default() })))
    }

    pub(crate) fn corrupt(cqe: &Cqe64, why: &'static str) -> Self {
        Self::new(cqe, Cause::Corrupt(why))
    }

    pub(crate) fn of_receive(cqe: &Cqe64) -> Self {
        Self::new(cqe, Cause::Receive)
    }

    pub(crate) fn with_cookie(mut self, cookie: u64) -> Self {
        self.0.cookie = Some(cookie);
        self
    }

    fn request(&self) -> Option<&Failed> {
        if let Cause::Request(request) = &self.0.cause { Some(request) } else { None }
    }

    /// For the error of a request.
    pub(crate) fn with_cargo(self, cargo: Option<impl Any + Send>) -> Self {
        if let Some((request, cargo)) = self.request().zip(cargo) {
            *lock(&request.cargo) = Some(Box::new(cargo));
        }
        self
    }

    pub(crate) fn take_cargo(&self) -> Option<Box<dyn Any + Send>> {
        lock(&self.request()?.cargo).take()
    }

    pub(crate) fn with_context(mut self, context: u64) -> Self {
        self.0.context = self.syndrome().and(Some(context));
        self
    }

    /// The [context](crate::QpBuilder::context) of the QP or DC target that it belongs to; `None`
    /// for a corrupt CQE.
    pub fn context(&self) -> Option<u64> {
        self.0.context
    }

    /// The cookie of the request or receive that this completes.
    ///
    /// `None` if it completes none: for a failed [keep-alive](crate::Qp::keep_alive), for the
    /// failure of a queue with [replay](crate::replay), and for a corrupt CQE.
    pub fn cookie(&self) -> Option<u64> {
        self.0.cookie
    }

    /// The number of the QP or DC target that it belongs to.
    pub fn queue(&self) -> u32 {
        self.0.cqe.qpn().value()
    }

    /// Why the device failed the WQE. `None` if the CQE itself is corrupt: it names a queue, a WQE
    /// or a length that cannot be, so the device is faulty, and the CQE has been ignored.
    pub fn syndrome(&self) -> Option<CqeSyndrome> {
        (!matches!(self.0.cause, Cause::Corrupt(_))).then(|| self.0.cqe.syndrome())
    }

    /// Whether it failed only because the queue was already in the error state.
    pub fn is_flush(&self) -> bool {
        self.syndrome() == Some(CqeSyndrome::WR_FLUSH_ERR)
    }

    /// Whether it is of a receive, and not of a request.
    pub fn is_receive(&self) -> bool {
        self.0.cqe.opcode() == CqeOpcode::RESP_ERR
    }

    /// The failed request's WQE.
    pub fn wqe(&self) -> Option<SendWqe<'_>> {
        let Failed { wqe, transport, .. } = self.request()?;
        SendWqe::parse(wqe, transport.for_parser()).ok()
    }

    /// The CQE, which has the vendor's and the hardware's syndromes too.
    pub fn cqe(&self) -> &ErrCqe {
        &self.0.cqe
    }
}

impl fmt::Display for CompletionError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.0.cause {
            Cause::Corrupt(why) => {
                return write!(
                    f,
                    "the device wrote a corrupt CQE for QP {:#x}: {why}",
                    self.queue()
                );
            }
            Cause::Request(_) => "request",
            Cause::Receive => "receive",
        };
        match self.cookie() {
            Some(cookie) => write!(f, "{what} {cookie} of QP {:#x} failed", self.queue()),
            None => write!(f, "QP {:#x} failed", self.queue()),
        }?;
        if let Some(wqe) = self.wqe() {
            write!(f, " ({wqe})")?;
        }
        f.write_str(": ")?;
        CompletionFailure::new(&self.0.cqe).fmt(f)
    }
}

impl fmt::Debug for CompletionError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CompletionError({self})")
    }
}

impl std::error::Error for CompletionError {}
