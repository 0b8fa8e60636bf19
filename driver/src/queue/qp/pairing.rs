//! Connecting a queue pair of any transport that has one peer.

use super::handshake::ConnectOptions;
use super::setup::Setup;
use super::xrc::XrcReceiver;
use super::{Core, Qp};
use crate::tracking::Fences;
use crate::values::{Endpoint, Error, Refused, Result, Uc, Xrc};

/// How far the calls of `connect` that the device refused have got.
#[derive(Debug)]
pub(super) enum Stage {
    /// In INIT.
    Fresh,
    /// In RTR. It stays there, as it may have taken packets that this peer will not send again.
    Receiving(Box<(Endpoint, ConnectOptions)>),
    /// Somewhere on the way from RTR back to INIT.
    Undoing,
}

impl Stage {
    pub(super) fn half_connected_to(&self) -> Option<Endpoint> {
        match self {
            Self::Receiving(terms) => Some(terms.0),
            Self::Fresh | Self::Undoing => None,
        }
    }

    /// Takes a queue pair to RTS. Only then does `built` become what the connection has agreed.
    pub(super) fn connect(
        &mut self,
        core: &Core,
        built: &mut Box<Setup>,
        peer: &Endpoint,
        options: &ConnectOptions,
    ) -> Result<()> {
        let agreed = built.agreed(core.device(), options)?;
        let (setup, terms) = (agreed.as_ref().unwrap_or(built), (*peer, *options));
        if !matches!(self, Self::Receiving(earlier) if **earlier == terms) {
            let path = setup.path_to(core.device(), peer)?;
            if let Some(earlier) = self.half_connected_to().filter(|_| setup.has_recv_queue) {
                return Err(Error::invalid(format!(
                    "QP {:#x} is half connected to QP {:#x}, which may have used its receives; \
                     connect it to that endpoint again, with the same options, or drop it",
                    setup.endpoint.number, earlier.number
                )));
            }
            if !matches!(self, Self::Fresh) {
                *self = Self::Undoing;
                core.reset()?;
                core.initialize(built)?;
                *self = Self::Fresh;
            }
            core.start_receiving(setup, Some((peer, &path)))?;
            *self = Self::Receiving(Box::new(terms));
        }
        core.start_sending(setup, Some(peer))?;
        if let Some(agreed) = agreed {
            let before = std::mem::replace(built, Box::new(agreed));
            built.built = Some(before);
        }
        Ok(())
    }
}

/// A UC queue pair, an XRC sender or an XRC receiver that waits for its peer's [`Endpoint`], and then
/// becomes a `Q`. It is to them what [`Unconnected`](crate::Unconnected) is to RC.
#[derive(Debug)]
pub struct Unpaired<Q>(Q, Stage);

impl<Q> Unpaired<Q> {
    pub(super) fn new(queue: Q) -> Self {
        Self(queue, Stage::Fresh)
    }
}

macro_rules! pairings {
    ($($(#[$doc:meta])* $queue:ty: |$this:ident, $peer:ident| $connected:expr;)*) => {$(
        impl Unpaired<$queue> {
            /// What the peer needs to connect to it.
            pub fn endpoint(&self) -> Endpoint {
                self.0.setup.endpoint
            }

            /// What the peer needs, if this end is to [connect with](Self::connect_with) these settings.
            ///
            /// # Errors
            ///
            /// If a setting is out of range, or names a GID or partition that the port lacks.
            pub fn endpoint_with(&self, options: &ConnectOptions) -> Result<Endpoint> {
                let agreed = self.0.setup.agreed(self.0.core.device(), options)?;
                Ok(agreed.map_or(self.endpoint(), |it| it.endpoint))
            }

            $(#[$doc])*
            ///
            /// # Errors
            ///
            /// As for [`Unconnected::connect`](crate::Unconnected::connect).
            pub fn connect(self, peer: &Endpoint) -> Result<$queue, Refused<Self>> {
                self.connect_with(peer, &ConnectOptions::new())
            }

            /// As [`connect`](Self::connect), with settings that were not known when it was created.
            ///
            /// # Errors
            ///
            /// As for [`Unconnected::connect_with`](crate::Unconnected::connect_with).
            pub fn connect_with(
                mut self,
                $peer: &Endpoint,
                options: &ConnectOptions,
            ) -> Result<$queue, Refused<Self>> {
                if let Err(error) = self.1.connect(&self.0.core, &mut self.0.setup, $peer, options) {
                    return Err(Refused::new(error, self));
                }
                let $this = &mut self.0;
                $connected;
                Ok(self.0)
            }
        }
    )*};
}

pairings! {
    /// Connects it. What is posted before the peer has connected too is lost.
    Qp<Uc>: |_qp, peer| {};
    /// Connects it to one of the peer's [receivers](XrcReceiver).
    Qp<Xrc>: |qp, peer| qp.sender.set_disorder(Fences::of(&qp.setup.endpoint) | Fences::of(peer));
    /// Connects it to one of the peer's senders.
    XrcReceiver: |_receiver, peer| {};
}
