//! Completion channels. A channel's descriptor is an epoll set of its CQs' own.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustix::event::{Timespec, epoll};

use crate::abi::{ibv_comp_channel, ibv_cq};
use crate::boundary::{Result, lock};
use crate::context::{Context, Unacknowledged};
use crate::registry::{Object, Public};

/// What a CQ and its channel share.
pub(super) struct Alarm {
    /// The CQ's eventfd, which is open for as long as the CQ is a member of the channel.
    signal: RawFd,
    /// How many of the device's events the program has taken, which the next arming must say.
    pub(super) events: AtomicU64,
    unacknowledged: Arc<Unacknowledged>,
}

impl Alarm {
    /// What [`Alarm::sound`] adds to the signal. The device adds ones, so one read tells both apart.
    const OURS: u64 = 1 << 32;

    fn signal(&self) -> BorrowedFd<'_> {
        // SAFETY: an alarm is used only by its CQ, and by the channel while the CQ is a member.
        unsafe { BorrowedFd::borrow_raw(self.signal) }
    }

    /// Gives an event in the device's place.
    pub(super) fn sound(&self) -> Result {
        rustix::io::write(self.signal(), &Self::OURS.to_ne_bytes())?;
        Ok(())
    }
}

pub(crate) struct Channel {
    public: Public<ibv_comp_channel>,
    set: OwnedFd,
    /// By the addresses of the CQs.
    members: Mutex<HashMap<usize, Arc<Alarm>>>,
    pub(super) context: Arc<Context>,
}

impl Channel {
    pub(crate) fn new(context: Arc<Context>) -> Result<Self> {
        let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let public = ibv_comp_channel { context: context.public(), fd: set.as_raw_fd(), refcnt: 0 };
        Ok(Self { public: Public::new(public), set, members: Mutex::default(), context })
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        self.set.as_raw_fd()
    }

    /// `signal` must stay open until the CQ has left.
    pub(super) fn join(
        &self,
        cq: *mut ibv_cq,
        signal: BorrowedFd<'_>,
        unacknowledged: Arc<Unacknowledged>,
    ) -> Result<Arc<Alarm>> {
        let (key, mut members) = (cq.expose_provenance(), lock(&self.members));
        // By level, a CQ would keep its place among the ready ones, and its next event pass others'.
        epoll::add(
            &self.set,
            signal,
            epoll::EventData::new_u64(key as u64),
            epoll::EventFlags::IN | epoll::EventFlags::ET,
        )?;
        let alarm =
            Arc::new(Alarm { signal: signal.as_raw_fd(), events: 0.into(), unacknowledged });
        members.insert(key, alarm.clone());
        self.count(&members);
        Ok(alarm)
    }

    pub(super) fn leave(&self, cq: *mut ibv_cq) {
        let mut members = lock(&self.members);
        if let Some(alarm) = members.remove(&cq.addr()) {
            // It fails only if the program has closed the channel's descriptor.
            let _ = epoll::delete(&self.set, alarm.signal());
        }
        self.count(&members);
    }

    fn count(&self, members: &HashMap<usize, Arc<Alarm>>) {
        // SAFETY: only this writes the field, under the lock of the members.
        unsafe { (*self.public()).refcnt = members.len() as _ };
    }

    /// Takes an event, if there is one, and gives its CQ.
    pub(crate) fn take(&self) -> Result<Option<*mut ibv_cq>> {
        let (members, mut room) = (lock(&self.members), [MaybeUninit::uninit()]);
        let (ready, _) = epoll::wait(&self.set, &mut room, Some(&Timespec::default()))?;
        let Some(key) = ready.first().map(|event| event.data.u64() as usize) else {
            return Ok(None);
        };
        let mut sum = [0; 8];
        let raised = |alarm: &&Arc<Alarm>| rustix::io::read(alarm.signal(), &mut sum).is_ok();
        Ok(members.get(&key).filter(raised).map(|alarm| {
            let is_devices = !u64::from_ne_bytes(sum).is_multiple_of(Alarm::OURS);
            alarm.events.fetch_add(is_devices.into(), Relaxed);
            alarm.unacknowledged.add();
            std::ptr::with_exposed_provenance_mut(key)
        }))
    }
}

impl Object for Channel {
    type C = ibv_comp_channel;
    const KIND: &'static str = "completion channel";

    fn public(&self) -> *mut ibv_comp_channel {
        self.public.get()
    }
}
