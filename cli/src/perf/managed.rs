//! `--rdma_cm`: the connection manager brings the queues together.

use std::any::Any;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result, bail, ensure};
use mlx5::cm::{Connector, Event, Listener};
use mlx5::{Destination, LinkLayer, Qp, Rc, Ud, Unconnected};

use super::control::PATIENCE;
use super::plan::Connection;
use super::site::{Peer, Site};
use crate::device::is_model;

pub(super) enum Manager {
    Client,
    Connections(Listener<Rc>),
    Datagrams(Listener<Ud>),
}

impl Manager {
    /// The server listens on a free port, which it tells the client.
    pub(super) fn new(site: &Site<'_>) -> Result<Self> {
        if !site.is_server {
            return Ok(Self::Client);
        }
        // Linux knows an InfiniBand port by its IPoIB address, which only the client was told.
        let name = site.device.name();
        let has_kernel = !is_model(name) && !name.starts_with("vfio:");
        let ip = match has_kernel && site.port.link_layer != LinkLayer::Ethernet {
            true => Ipv6Addr::UNSPECIFIED.into(),
            false => IpAddr::from(site.route.gid(&site.port)?.gid),
        };
        let address = SocketAddr::new(ip, 0);
        Ok(match site.plan.connection {
            Connection::Ud => Self::Datagrams(Listener::bind_ud(site.device, address)?),
            _ => Self::Connections(Listener::bind(site.device, address)?),
        })
    }

    pub(super) fn address(&self) -> Option<SocketAddr> {
        match self {
            Self::Client => None,
            Self::Connections(listener) => Some(listener.local_addr()),
            Self::Datagrams(listener) => Some(listener.local_addr()),
        }
    }

    /// Connects `qp` to the other end's next one. The connection goes into `kept`.
    pub(super) fn connect(
        &mut self,
        qp: Unconnected,
        peer: &Peer,
        kept: &mut Vec<Box<dyn Any>>,
    ) -> Result<Qp> {
        let (qp, connection) = match self {
            Self::Connections(listener) => {
                let incoming = listener.wait(Some(PATIENCE))?.context(NO_REQUEST)?;
                let (qp, mut connection) = incoming.accept(qp, &[]).map_err(mlx5::Error::from)?;
                match connection.wait(Some(PATIENCE))? {
                    Some(Event::Established) => (qp, connection),
                    _ => bail!("the client did not confirm the connection"),
                }
            }
            _ => connector(peer)?.connect(qp).map_err(mlx5::Error::from)?,
        };
        kept.push(Box::new(connection));
        Ok(qp)
    }

    /// The client asks for the server's next UD queue. The server only answers, and gives `None`.
    pub(super) fn look_up(&mut self, qp: &Qp<Ud>, peer: &Peer) -> Result<Option<Destination<Ud>>> {
        let Self::Datagrams(listener) = self else {
            return Ok(Some(connector(peer)?.look_up(qp)?.0));
        };
        listener.wait(Some(PATIENCE))?.context(NO_REQUEST)?.accept(qp, &[])?;
        Ok(None)
    }
}

const NO_REQUEST: &str = "no request came from the client's connection manager";

fn connector(peer: &Peer) -> Result<Connector> {
    let address = peer.listener.context("the server does not listen for the connection manager")?;
    ensure!(
        !address.ip().is_unspecified(),
        "on InfiniBand, --rdma_cm needs the server's IPoIB address, which --loopback does not give"
    );
    Ok(Connector::new(address).lid(peer.endpoints[0].lid))
}
