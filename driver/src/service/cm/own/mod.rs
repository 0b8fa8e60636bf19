//! Our own connection manager, for a device whose QP 1 no kernel holds.
//!
//! From the bottom: [`message`] and [`history`]; the protocol in [`machine`]; [`qp1`]; and the
//! thread in [`agent`]. This file has the handles. A device's agent runs while it has any.

mod agent;
mod history;
mod machine;
mod message;
mod qp1;

use std::fmt::Debug;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use self::agent::{Agent, State};
#[cfg(feature = "fuzzing")]
pub use self::machine::exercise::exercise;
use self::machine::{Id, Local, Machine};
use self::message::Route;
use crate::backend::Signal;
use crate::backend::cm::{Exchange, Listening, Manager};
use crate::device::Device;
use crate::values::cm::{Arrival, Call, Offer, Space, Step};
use crate::values::{Error, Gid, GidType, LocalAddress, Result, lock};

#[derive(Debug)]
pub(super) struct Own<'a>(pub(super) &'a Device);

impl Manager for Own<'_> {
    #[inline]
    fn listen(&self, space: Space, address: SocketAddr) -> Result<Box<dyn Listening>> {
        let (ours, _) = self.0.local_address(None)?;
        let (ip, own_ip) = (address.ip(), IpAddr::from(ours.gid));
        if !ip.is_unspecified() && ip != own_ip {
            let name = self.0.name();
            return Err(Error::Address(format!(
                "{ip} is not an address of {name}, which has {own_ip}"
            )));
        }
        let handle = Share::of(self.0, &ours)?.handle(space, Role::Listener, |machine| {
            machine.listen(space, address).map_err(Error::io(format!("listen on {address}")))
        });
        Ok(Box::new(handle?))
    }

    #[inline]
    fn call(&self, call: Call) -> Result<Box<dyn Exchange>> {
        let route = self.route(&call)?;
        let handle = Share::of(self.0, &call.from)?.handle(call.space, Role::Exchange, |machine| {
            let sent = machine.call(&call, route, Instant::now());
            sent.map_err(Error::io(format!("connect to {}", call.to)))
        });
        Ok(Box::new(handle?))
    }
}

impl Own<'_> {
    /// Keeps the agent running until the result is dropped.
    #[inline]
    pub(super) fn keep(&self) -> Result<Box<dyn Debug + Send + Sync>> {
        Ok(Box::new(Share::of(self.0, &self.0.local_address(None)?.0)?))
    }

    fn route(&self, Call { from, to, via, lid, .. }: &Call) -> Result<Route> {
        let gid = via.unwrap_or(Gid::from(to.ip()));
        let ip = IpAddr::from(gid);
        if ip.is_unspecified() || ip.is_multicast() {
            return Err(Error::Address(format!("{ip} is not the address of one port")));
        }
        let lid = match (from.gid_type, *lid) {
            (GidType::RoceV1 | GidType::RoceV2, _) => {
                self.0.resolve_mac(from, gid, [0; 6]).map(|_| 0)?
            }
            (GidType::InfiniBand, 0) if gid == from.gid && from.lid != 0 => from.lid,
            (GidType::InfiniBand, lid @ 1..) if ip.is_ipv6() => lid,
            (GidType::InfiniBand, _) => {
                return Err(Error::Address(format!(
                    "without a kernel, nothing finds {ip} on InfiniBand; connect to the peer's GID \
                     as an IPv6 address, and give its LID with `Connector::lid`"
                )));
            }
        };
        Ok(Route { lid, gid })
    }
}

/// A part in keeping a device's agent running.
#[derive(Debug, Clone)]
struct Share {
    device: Device,
    /// `None` only while it is dropped.
    agent: Option<Arc<Agent>>,
}

impl Share {
    /// Starts the agent if it is not running, and tells it how the port is now.
    #[inline]
    fn of(device: &Device, ours: &LocalAddress) -> Result<Self> {
        let is_ethernet = ours.gid_type != GidType::InfiniBand;
        let local = Local {
            guid: device.node_guid(ours)?,
            gid: ours.gid,
            mtu: ours.mtu,
            ack_delay: device.caps().general().local_ca_ack_delay(),
        };
        let mut slot = lock(device.manager_slot());
        let running = slot.as_ref().and_then(|slot| slot.upgrade()?.downcast::<Agent>().ok());
        let agent = match running {
            Some(agent) => agent,
            None => Arc::new(Agent::start(device, local, is_ethernet)?),
        };
        *slot = Some(Arc::downgrade(&agent) as _);
        agent.with(|state| state.machine.local = local);
        Ok(Self { device: device.clone(), agent: Some(agent) })
    }

    fn with<T>(&self, call: impl FnOnce(&mut State) -> T) -> T {
        self.agent.as_ref().expect("it is not being dropped").with(call)
    }

    /// Fails if the agent has, and then with the device's own error if there is one.
    fn check(&self, state: &State) -> Result<()> {
        state.check().or_else(|error| self.device.check().and(Err(error)))
    }

    fn handle(
        self,
        space: Space,
        role: Role,
        open: impl FnOnce(&mut Machine) -> Result<(Id, SocketAddr)>,
    ) -> Result<Handle> {
        let signal = Arc::new(Signal::new()?);
        let (id, address) = self.with(|state| {
            self.check(state)?;
            open(&mut state.machine)
                .inspect(|&(id, _)| _ = state.signals.insert(id, signal.clone()))
        })?;
        Ok(Handle { share: self, id, address, space, role, signal })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        // The next agent must not create its QP 1 before this one's is gone.
        let _slot = lock(self.device.manager_slot());
        self.agent = None;
    }
}

#[derive(Debug, Clone, Copy)]
enum Role {
    Listener,
    Exchange,
}

#[derive(Debug)]
struct Handle {
    share: Share,
    id: Id,
    address: SocketAddr,
    space: Space,
    role: Role,
    signal: Arc<Signal>,
}

impl Handle {
    fn port(&self) -> (Space, u16) {
        (self.space, self.address.port())
    }

    /// Lowers the signal if there is nothing to take. It is raised only under the same lock.
    fn take_with<T>(
        &self,
        take: impl FnOnce(&mut State) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        self.share.with(|state| {
            let taken = take(state)?;
            if taken.is_none() {
                self.share.check(state)?;
                self.signal.clear();
            }
            Ok(taken)
        })
    }
}

fn unless_withdrawn(is_done: bool) -> Result<()> {
    is_done.then_some(()).ok_or_else(|| Error::io("answer a peer")(ErrorKind::ConnectionAborted))
}

impl AsFd for Handle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }
}

impl Listening for Handle {
    fn address(&self) -> SocketAddr {
        self.address
    }

    fn take(&mut self) -> Result<Option<(Box<dyn Exchange>, Arrival)>> {
        let taken = self.take_with(|state| {
            let Some((id, arrival)) = state.machine.take_request(self.port()) else {
                return Ok(None);
            };
            let signal = Signal::new().inspect_err(|_| state.machine.release(id, Instant::now()));
            let signal = Arc::new(signal?);
            state.signals.insert(id, signal.clone());
            Ok(Some((id, signal, arrival)))
        })?;
        Ok(taken.map(|(id, signal, arrival)| {
            let (share, role) = (self.share.clone(), Role::Exchange);
            let handle =
                Self { share, id, address: arrival.local, space: self.space, role, signal };
            (Box::new(handle) as _, arrival)
        }))
    }
}

impl Exchange for Handle {
    fn address(&self) -> SocketAddr {
        self.address
    }

    fn take(&mut self) -> Result<Option<Step>> {
        self.take_with(|state| Ok(state.machine.take_step(self.id)))
    }

    fn accept(&mut self, offer: Offer, data: &[u8]) -> Result<()> {
        let now = Instant::now();
        unless_withdrawn(self.share.with(|state| state.machine.accept(self.id, offer, data, now)))
    }

    fn reject(&mut self, data: &[u8]) {
        self.share.with(|state| state.machine.reject(self.id, data));
    }

    fn establish(&mut self) -> Result<()> {
        unless_withdrawn(self.share.with(|state| state.machine.establish(self.id)))
    }

    fn disconnect(&mut self) {
        self.share.with(|state| state.machine.disconnect(self.id, Instant::now()));
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.share.with(|state| {
            state.signals.remove(&self.id);
            match self.role {
                Role::Listener => state.machine.unlisten(self.port()),
                Role::Exchange => state.machine.release(self.id, Instant::now()),
            }
        });
    }
}
