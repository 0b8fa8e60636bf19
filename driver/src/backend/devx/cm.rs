//! The kernel's connection manager, for queue pairs that the kernel's verbs do not know.
//!
//! The sequences are those of `rping -q`, which also moves its QP by itself.

use std::ffi::c_int;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use mlx5_prm::{CmRejectReason, CmSidrStatus, u3, u4, u5, u20, u24};
use rustix::io::Errno;

use super::cm_id::{Event, Id, gid_of};
use super::context::errno;
use super::object::Kernel;
use super::{port, rdmacm as c};
use crate::backend::cm::{Exchange, Listening, Manager};
use crate::values::cm::{Arrival, BACKLOG, Call, Offer, Space, Step, Terms, Way};
use crate::values::{Endpoint, Error, Fault, Gid, GidType, Mtu, Result, TransportKind, log};

impl Manager for Arc<Kernel> {
    fn listen(&self, space: Space, address: SocketAddr) -> Result<Box<dyn Listening>> {
        let mut listener = Handle { id: Id::new(space)?, kernel: self.clone(), space, call: None };
        let refused = |cause: io::Error| match errno(&cause) {
            Some(Errno::ADDRNOTAVAIL | Errno::NODEV) => Error::Address(format!(
                "{} is not an address of {}",
                address.ip(),
                self.context.name
            )),
            _ => Error::io(format!("listen on {address}"))(cause),
        };
        listener.id.bind(scoped(self, address)?).map_err(refused)?;
        if listener.other_device().is_some() {
            return Err(refused(Errno::NODEV.into()));
        }
        listener.id.listen(BACKLOG as c_int).map_err(refused)?;
        Ok(Box::new(listener))
    }

    fn call(&self, call: Call) -> Result<Box<dyn Exchange>> {
        let (mut id, space) = (Id::new(call.space)?, call.space);
        let mut options = id.set_option(c::RDMA_OPTION_ID_TOS, call.way.traffic_class);
        if space == Space::Connections {
            let timeout = call.way.ack_timeout.value();
            options = options.and_then(|()| id.set_option(c::RDMA_OPTION_ID_ACK_TIMEOUT, timeout));
        }
        options.map_err(Error::io("set the options of a connection"))?;

        // Left to itself, the kernel may route through another card on the same network.
        let ours = IpAddr::from(call.from.gid);
        let is_source =
            call.from.gid_type != GidType::InfiniBand && ours.is_ipv4() == call.to.is_ipv4();
        let from = call.source.or(is_source.then_some((ours, 0).into()));
        let from = from.map(|from| scoped(self, from)).transpose()?;
        let resolving = id.resolve_address(from, scoped(self, call.to)?, milliseconds(&call));
        resolving.map_err(|cause| no_way(&call, cause))?;
        Ok(Box::new(Handle { id, kernel: self.clone(), space, call: Some(call) }))
    }
}

/// Names the port's interface in a link-local IPv6 address that names none.
fn scoped(kernel: &Kernel, mut address: SocketAddr) -> Result<SocketAddr> {
    if let SocketAddr::V6(v6) = &mut address
        && v6.ip().is_unicast_link_local()
        && v6.scope_id() == 0
    {
        v6.set_scope_id(port::interface_index(kernel, Gid(v6.ip().octets()))?);
    }
    Ok(address)
}

/// How long each resolution may take.
fn milliseconds(call: &Call) -> c_int {
    call.timeout.as_millis().clamp(1, 60_000) as c_int
}

fn no_way(call: &Call, cause: io::Error) -> Error {
    let advice = match call.from.gid_type {
        GidType::InfiniBand => "on InfiniBand it needs an IPoIB interface and a subnet manager",
        GidType::RoceV1 | GidType::RoceV2 => {
            "check that `ping` gets through, or create the QP with another GID index"
        }
    };
    Error::Address(format!("the kernel finds no way to {} ({cause}); {advice}", call.to.ip()))
}

/// A listener, or one exchange.
#[derive(Debug)]
struct Handle {
    id: Id,
    kernel: Arc<Kernel>,
    space: Space,
    /// What we ask, if it is we who ask.
    call: Option<Call>,
}

impl Handle {
    /// The device that the kernel has given the id to, if that is not ours.
    fn other_device(&self) -> Option<String> {
        let context = &self.kernel.context;
        self.id.device(context.api).filter(|name| *name != context.name)
    }

    fn next_event(&mut self) -> Result<Option<Event>> {
        match self.id.next_event()? {
            Some(Event { kind: c::RDMA_CM_EVENT_DEVICE_REMOVAL, .. }) => {
                Err(Error::Fatal(Fault::Removed))
            }
            event => Ok(event),
        }
    }

    /// It fails if the peer has withdrawn.
    fn terms(&mut self, offer: Offer) -> io::Result<Terms> {
        let receiving = self.id.attributes(c::IBV_QPS_RTR)?;
        let sending = self.id.attributes(c::IBV_QPS_RTS)?;
        let (path, mtu) = (&receiving.ah_attr, Mtu::from_code(receiving.path_mtu));
        let mtu = mtu.ok_or(io::ErrorKind::InvalidData)?;
        let peer = Endpoint {
            psn: u24::extract_u32(receiving.rq_psn, 0).value(),
            lid: path.dlid,
            gid: gid_of(path),
            ..Endpoint::new(TransportKind::Rc, offer.number.value(), mtu)
        };
        let way = Way {
            mtu,
            pkey: self.id.pkey(),
            service_level: u4::extract_u8(path.sl, 0),
            traffic_class: path.grh.traffic_class,
            flow_label: u20::extract_u32(path.grh.flow_label, 0),
            ack_timeout: u5::extract_u8(sending.timeout, 0),
            retries: u3::extract_u8(sending.retry_cnt, 0),
        };
        let gid_index = (path.is_global != 0).then_some(path.grh.sgid_index);
        Ok(Terms { peer, offer, way, send_psn: u24::extract_u32(sending.sq_psn, 0), gid_index })
    }

    /// Takes a request of ours through the stages before it is sent.
    fn advance(&mut self, event: &Event) -> Result<()> {
        let other = self.other_device();
        let Some(call) = &self.call else { return Ok(()) };
        match (event.kind, other) {
            (c::RDMA_CM_EVENT_ADDR_ERROR | c::RDMA_CM_EVENT_ROUTE_ERROR, _) => {
                Err(no_way(call, io::Error::from_raw_os_error(event.status.saturating_abs())))
            }
            (c::RDMA_CM_EVENT_ADDR_RESOLVED, Some(other)) => Err(Error::Address(format!(
                "the kernel reaches {} through {other}, and the QP is on {}",
                call.to.ip(),
                self.kernel.context.name
            ))),
            (c::RDMA_CM_EVENT_ADDR_RESOLVED, None) => {
                self.id.resolve_route(milliseconds(call)).map_err(|cause| no_way(call, cause))
            }
            (c::RDMA_CM_EVENT_ROUTE_RESOLVED, _) => {
                let sent = self.id.connect(call.offer, call.way.retries, &call.data);
                sent.map_err(Error::io(format!("connect to {}", call.to)))
            }
            _ => Ok(()),
        }
    }

    fn step(&mut self, event: Event) -> Option<Step> {
        let Event { kind, status, data, offer, service: (lid, gid, key), .. } = event;
        Some(match (kind, self.space) {
            // If the peer has withdrawn since, the next event says so.
            (c::RDMA_CM_EVENT_CONNECT_RESPONSE, _) => Step::Accepted(self.terms(offer).ok()?, data),
            (c::RDMA_CM_EVENT_ESTABLISHED, Space::Connections) => Step::Established,
            (c::RDMA_CM_EVENT_ESTABLISHED, Space::Datagrams) => {
                let mtu = self.call.as_ref()?.way.mtu;
                let queue = Endpoint::new(TransportKind::Ud, offer.number.value(), mtu);
                Step::Found(Endpoint { lid, gid, key: key.into(), ..queue }, data)
            }
            (c::RDMA_CM_EVENT_REJECTED, _) => {
                Step::Rejected(CmRejectReason::from_raw(status as u16), data)
            }
            (c::RDMA_CM_EVENT_UNREACHABLE, Space::Datagrams) if status > 0 => {
                Step::not_found(CmSidrStatus::from_raw(status as u8), data)
            }
            (c::RDMA_CM_EVENT_UNREACHABLE | c::RDMA_CM_EVENT_CONNECT_ERROR, _) => Step::Unreachable,
            (c::RDMA_CM_EVENT_DISCONNECTED, _) => Step::Disconnected,
            _ => return None,
        })
    }
}

impl AsFd for Handle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.id.as_fd()
    }
}

impl Listening for Handle {
    fn address(&self) -> SocketAddr {
        self.id.local()
    }

    fn take(&mut self) -> Result<Option<(Box<dyn Exchange>, Arrival)>> {
        while let Some(Event { request, offer, data, .. }) = self.next_event()? {
            let Some(id) = request else { continue };
            let mut request = Self { id, kernel: self.kernel.clone(), call: None, ..*self };
            let (local, peer) = (request.id.local(), request.id.peer());
            if let Some(other) = request.other_device() {
                log!(info, "the request of {peer} for {local} is refused, as it came to {other}");
                continue;
            }
            let terms = (self.space == Space::Connections).then(|| request.terms(offer));
            if let Ok(terms) = terms.transpose() {
                return Ok(Some((Box::new(request), Arrival { local, peer, terms, data })));
            }
        }
        Ok(None)
    }
}

impl Exchange for Handle {
    fn address(&self) -> SocketAddr {
        self.id.local()
    }

    fn take(&mut self) -> Result<Option<Step>> {
        while let Some(event) = self.next_event()? {
            self.advance(&event)?;
            if let Some(step) = self.step(event) {
                return Ok(Some(step));
            }
        }
        Ok(None)
    }

    fn accept(&mut self, offer: Offer, data: &[u8]) -> Result<()> {
        self.id.accept(offer, data).map_err(Error::io("accept a request"))
    }

    fn reject(&mut self, data: &[u8]) {
        _ = self.id.reject(data);
    }

    fn establish(&mut self) -> Result<()> {
        self.id.establish().map_err(Error::io("confirm a connection"))
    }

    fn disconnect(&mut self) {
        _ = self.id.disconnect();
    }
}
