//! Asking a listener for a connection, or for its UD queue.

use std::net::SocketAddr;
use std::time::Duration;

use mlx5_prm::{CmReq, CmSidrReq};

use super::connection::Connection;
use super::held::{self, Held, check_fits, with_manager};
use crate::backend::cm::Exchange;
use crate::backend::deadline;
use crate::queue::qp::{Destination, Qp, Unconnected};
use crate::tracking::Tracking;
use crate::values::cm::{Call, Space, Step};
use crate::values::{Error, Rc, Refused, Result, Transport, Ud};

type Connected<R> = Result<(Qp<Rc, R>, Connection), Refused<Unconnected<R>>>;

/// Whom to ask, and with what. One connector can ask any number of times.
#[derive(Debug, Clone)]
#[must_use]
pub struct Connector {
    to: SocketAddr,
    data: Vec<u8>,
    timeout: Duration,
    lid: u16,
}

impl Connector {
    /// For the listener at `address`.
    pub fn new(address: SocketAddr) -> Self {
        Self { to: address, data: Vec::new(), timeout: Duration::from_secs(60), lid: 0 }
    }

    /// Bytes for the listener's program: up to 56 when connecting, and 180 when looking up.
    pub fn private_data(self, private_data: &[u8]) -> Self {
        Self { data: private_data.into(), ..self }
    }

    /// How long to wait for the answer. The default is a minute. A peer that is silent is given up
    /// after about 70 seconds in any case.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The [LID](crate::Port::lid) of the listener's port. It is needed on InfiniBand through VFIO
    /// or on the model, where the address is that port's GID, and is ignored elsewhere.
    pub fn lid(self, lid: u16) -> Self {
        Self { lid, ..self }
    }

    /// Asks for a connection, waits for the answer, and connects `qp`. Post its receives first.
    ///
    /// # Errors
    ///
    /// [`Error::Rejected`] if nothing listens or the listener refuses, [`Error::Timeout`] if no
    /// answer comes, and [`Error::Address`] if there is no way to the peer. Also if the private
    /// data is too long, as for [`Unconnected::connect_with`], and as for
    /// [`Listener::bind`](super::Listener::bind) without librdmacm. The queue pair comes back in
    /// the error, and can try again.
    pub fn connect<R: Tracking>(&self, qp: Unconnected<R>) -> Connected<R> {
        let answer = self.ask(qp.qp(), Space::Connections).and_then(|asked| self.answer(asked));
        self.connected(qp, answer)
    }

    /// As [`Connector::connect`], for a task of a tokio runtime that has I/O and time enabled.
    /// Dropping the future withdraws the request, and drops `qp`.
    ///
    /// # Errors
    ///
    /// As there.
    #[cfg(feature = "tokio")]
    pub async fn connect_async<R: Tracking>(&self, qp: Unconnected<R>) -> Connected<R> {
        let asked = self.ask(qp.qp(), Space::Connections);
        let answer = async { self.answer_async(asked?).await }.await;
        self.connected(qp, answer)
    }

    /// Asks a [UD listener](super::Listener::bind_ud) for its queue. Gives the way to it from `qp`,
    /// and the listener's private data, padded with zeros to 136 bytes.
    ///
    /// # Errors
    ///
    /// As for [`Connector::connect`].
    #[inline]
    pub fn look_up(&self, qp: &Qp<Ud>) -> Result<(Destination<Ud>, Vec<u8>)> {
        self.found(qp, self.answer(self.ask(qp, Space::Datagrams)?)?.1)
    }

    /// As [`Connector::look_up`], for a task of a tokio runtime that has I/O and time enabled.
    ///
    /// # Errors
    ///
    /// As there.
    #[cfg(feature = "tokio")]
    pub async fn look_up_async(&self, qp: &Qp<Ud>) -> Result<(Destination<Ud>, Vec<u8>)> {
        self.found(qp, self.answer_async(self.ask(qp, Space::Datagrams)?).await?.1)
    }

    fn ask<T: Transport, R: Tracking>(&self, qp: &Qp<T, R>, space: Space) -> Result<Asked> {
        let room = match space {
            Space::Connections => CmReq::PRIVATE_DATA,
            Space::Datagrams => CmSidrReq::PRIVATE_DATA,
        };
        check_fits(&self.data, room)?;
        let (Self { mut to, data, timeout, lid }, (from, hop_limit)) = (self.clone(), qp.source());
        to.set_ip(to.ip().to_canonical());
        let (way, offer) = (qp.way(), qp.offer());
        let call = Call {
            space,
            from,
            to,
            source: None,
            via: None,
            lid,
            hop_limit,
            way,
            offer,
            data,
            timeout,
        };
        Ok(Held::new(qp.device(), with_manager(qp.device(), |manager| manager.call(call))?))
    }

    fn answer(&self, mut asked: Asked) -> Result<(Asked, Step)> {
        let step = held::wait(&mut asked, deadline(Some(self.timeout)), take)?;
        Ok((asked, step.ok_or_else(|| self.too_late())?))
    }

    #[cfg(feature = "tokio")]
    async fn answer_async(&self, mut asked: Asked) -> Result<(Asked, Step)> {
        let step = tokio::time::timeout(self.timeout, held::wait_async(&mut asked, take)).await;
        Ok((asked, step.map_err(|_| self.too_late())??))
    }

    fn connected<R: Tracking>(
        &self,
        qp: Unconnected<R>,
        answer: Result<(Asked, Step)>,
    ) -> Connected<R> {
        let accepted = answer.and_then(|(mut asked, step)| match step {
            Step::Accepted(terms, data) => Ok((asked.get()?.address(), asked, terms, data)),
            step => Err(self.refusal(step)),
        });
        let (local, asked, terms, data) = match accepted {
            Ok(accepted) => accepted,
            Err(error) => return Err(Refused::new(error, qp)),
        };
        let qp = qp.connect_on(&terms)?;
        let connection =
            Connection::new(asked, qp.tie(), [local, self.to], data, |it| it.establish());
        Ok((qp, connection))
    }

    fn found(&self, qp: &Qp<Ud>, step: Step) -> Result<(Destination<Ud>, Vec<u8>)> {
        match step {
            Step::Found(endpoint, data) => Ok((qp.destination(&endpoint)?, data)),
            step => Err(self.refusal(step)),
        }
    }

    fn refusal(&self, step: Step) -> Error {
        match step {
            Step::Rejected(reason, private_data) => {
                Error::Rejected { peer: self.to, reason, private_data }
            }
            _ => self.too_late(),
        }
    }

    fn too_late(&self) -> Error {
        /// About when both managers stop asking a peer that is silent.
        const SILENCE: Duration = Duration::from_secs(70);
        let operation = format!("the request to {}", self.to);
        Error::Timeout { operation, after: self.timeout.min(SILENCE) }
    }
}

type Asked = Held<dyn Exchange>;

fn take(asked: &mut Asked) -> Result<Option<Step>> {
    asked.get()?.take()
}
