//! Takes a device's one stream of events apart, for the contexts that share the device.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::thread;

use mlx5::{Device, Event, Port};
use rustix::event::{PollFd, PollFlags, poll};

use super::PORT;
use super::waiting::{Mailbox, Unacknowledged};
use crate::abi::*;
use crate::boundary::{Result, lock};
use crate::host::{self, PerProcess};

/// A queue, by the device's number for it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Subject {
    Qp(u32),
    Srq(u32),
    Cq(u32),
}

pub(crate) struct Listener {
    pub(super) mailbox: Arc<Mailbox>,
    pub(super) element: usize,
    pub(super) unacknowledged: Arc<Unacknowledged>,
}

pub(crate) struct Router {
    device: Device,
    state: Mutex<State>,
}

struct State {
    mailboxes: Vec<Arc<Mailbox>>,
    listeners: HashMap<Subject, Listener>,
    /// As it was at its last event.
    port: Port,
}

impl Router {
    /// The device's router, whose thread runs for the rest of the process's life.
    pub(super) fn of(device: &Device) -> Result<Arc<Self>> {
        static ROUTERS: PerProcess<Mutex<Vec<Arc<Router>>>> = PerProcess::new();

        let mut routers = lock(ROUTERS.get());
        if let Some(router) = routers.iter().find(|router| router.device == *device) {
            return Ok(router.clone());
        }
        // What happened before the first context was opened is no news to it.
        while device.events().try_next()?.is_some() {}
        let state =
            State { mailboxes: Vec::new(), listeners: HashMap::new(), port: device.port()? };
        let router = Arc::new(Self { device: device.clone(), state: state.into() });
        let served = router.clone();
        host::without_signals(|| {
            thread::Builder::new().name("mlx5-verbs".into()).spawn(move || served.serve())
        })?;
        routers.push(router.clone());
        Ok(router)
    }

    pub(super) fn join(&self, mailbox: &Arc<Mailbox>) {
        lock(&self.state).mailboxes.push(mailbox.clone());
    }

    pub(super) fn leave(&self, mailbox: &Arc<Mailbox>) {
        lock(&self.state).mailboxes.retain(|other| !Arc::ptr_eq(other, mailbox));
    }

    pub(super) fn listen(&self, subject: Subject, listener: Listener) {
        lock(&self.state).listeners.insert(subject, listener);
    }

    pub(super) fn ignore(&self, subject: Subject) {
        if let Some(Listener { mailbox, element, .. }) =
            lock(&self.state).listeners.remove(&subject)
        {
            mailbox.withdraw(element);
        }
    }

    fn serve(&self) {
        let events = self.device.events();
        loop {
            // Even if the wait fails, it is right to look.
            let _ = poll(&mut [PollFd::new(&events, PollFlags::IN)], None);
            // Taken under the lock, so that a number does not change hands before it is looked up.
            let mut state = lock(&self.state);
            match events.try_next() {
                Ok(Some(event)) => state.route(&self.device, event),
                Ok(None) => {}
                Err(_) => return,
            }
        }
    }
}

impl State {
    fn route(&mut self, device: &Device, event: Event) {
        let (subject, event_type) = match event {
            Event::QpFatal(qp) => (Subject::Qp(qp), IBV_EVENT_QP_FATAL),
            Event::QpInvalidRequest(qp) => (Subject::Qp(qp), IBV_EVENT_QP_REQ_ERR),
            Event::QpAccessViolation(qp) => (Subject::Qp(qp), IBV_EVENT_QP_ACCESS_ERR),
            Event::QpEstablished(qp) => (Subject::Qp(qp), IBV_EVENT_COMM_EST),
            Event::QpLastReceive(qp) => (Subject::Qp(qp), IBV_EVENT_QP_LAST_WQE_REACHED),
            Event::SrqLowWater(srq) => (Subject::Srq(srq), IBV_EVENT_SRQ_LIMIT_REACHED),
            Event::SrqFatal(srq) => (Subject::Srq(srq), IBV_EVENT_SRQ_ERR),
            Event::CqOverrun(cq) | Event::CqFatal(cq) => (Subject::Cq(cq), IBV_EVENT_CQ_ERR),
            Event::PortActive => return self.broadcast(IBV_EVENT_PORT_ACTIVE, PORT),
            Event::PortDown => return self.broadcast(IBV_EVENT_PORT_ERR, PORT),
            Event::PortChanged => return self.port_changed(device),
            Event::Fatal(_) => return self.broadcast(IBV_EVENT_DEVICE_FATAL, 0),
            _ => return,
        };
        if let Some(Listener { mailbox, element, unacknowledged }) = self.listeners.get(&subject) {
            let event = ibv_async_event { element: *element, event_type };
            mailbox.deliver(event, Some(unacknowledged.clone()));
        }
    }

    /// The driver does not say what has changed, so this compares.
    fn port_changed(&mut self, device: &Device) {
        let Ok(port) = device.port() else { return };
        let (old, new) = (std::mem::replace(&mut self.port, port), &self.port);
        let changes = [
            (old.lid != new.lid, IBV_EVENT_LID_CHANGE),
            (old.pkeys != new.pkeys, IBV_EVENT_PKEY_CHANGE),
            (old.gids != new.gids, IBV_EVENT_GID_CHANGE),
        ];
        for (_, event_type) in changes.into_iter().filter(|&(changed, _)| changed) {
            self.broadcast(event_type, PORT);
        }
    }

    fn broadcast(&self, event_type: u32, port: u8) {
        let event = ibv_async_event { element: port.into(), event_type };
        self.mailboxes.iter().for_each(|mailbox| mailbox.deliver(event, None));
    }
}
