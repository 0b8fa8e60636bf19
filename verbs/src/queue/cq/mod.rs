//! Completion queues.

mod channel;
mod clock;
mod completion;
mod poller;

use std::ffi::c_int;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use mlx5::raw::CqMemory;
use mlx5::{CqBuilder, CqHandle};

use self::channel::Alarm;
pub(crate) use self::channel::Channel;
use self::clock::WallClock;
pub(crate) use self::completion::path_bits;
pub(crate) use self::poller::Poller;
use super::lock::{Guard, Lock};
use super::route::Route;
use crate::abi::*;
use crate::boundary::{Result, lacks, require};
use crate::context::{Context, Subject, Unacknowledged};
use crate::host;
use crate::memory::Pd;
use crate::registry::{self, Object, Public};

#[repr(C)]
pub(crate) struct Cq {
    public: Public<ibv_cq_ex>,
    /// Entries that later releases add to the table stay null.
    _later: [usize; 4],
    pub(crate) poller: Lock<Poller>,
    /// The thread that has [kept the lock](Cq::set_held), or 0.
    holder: AtomicUsize,
    pub(super) handle: CqHandle,
    pub(super) number: u32,
    pub(super) has_timestamps: bool,
    wall_clock: Option<WallClock>,
    pub(crate) unacknowledged: Arc<Unacknowledged>,
    alarm: OnceLock<Arc<Alarm>>,
    channel: Option<Arc<Channel>>,
    _parent: Option<Arc<Pd>>,
    pub(crate) context: Arc<Context>,
}

const STAMPS: u64 =
    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;

#[inline(always)]
fn this_thread() -> usize {
    // SAFETY: the call takes nothing, and cannot fail.
    unsafe { libc::pthread_self() as usize }
}

fn check_size(context: &Context, cqe: u32) -> Result {
    let most = context.limits.cqe;
    require((1..=most).contains(&cqe), format_args!("a CQ holds from 1 to {most} completions"))
}

impl Cq {
    /// `table` has the functions of an extended CQ.
    pub(crate) fn new(
        context: Arc<Context>,
        attr: &ibv_cq_init_attr_ex,
        table: ibv_cq_ex,
    ) -> Result<Arc<Self>> {
        check_size(&context, attr.cqe)?;
        let has = |bit| attr.comp_mask & bit != 0;
        let known = IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD;
        require(!has(!known), "a CQ's `comp_mask` has an unknown bit")?;
        let flags = if has(IBV_CQ_INIT_ATTR_MASK_FLAGS) { attr.flags } else { 0 };
        if flags & !IBV_CREATE_CQ_ATTR_SINGLE_THREADED != 0 {
            return Err(lacks(format_args!("a CQ with the `flags` {flags:#x}")));
        }
        let unknown = attr.wc_flags & !(IBV_WC_STANDARD_FLAGS | STAMPS);
        if unknown != 0 {
            return Err(lacks(format_args!("a CQ with the `wc_flags` {unknown:#x}")));
        }
        let parent = has(IBV_CQ_INIT_ATTR_MASK_PD)
            .then(|| registry::find::<Pd>(attr.parent_domain))
            .transpose()?;
        let channel = registry::find_optional::<Channel>(attr.channel)?;
        channel.iter().try_for_each(|it| context.check_owns(&it.context, Channel::KIND))?;

        let has_timestamps = attr.wc_flags & STAMPS != 0;
        let has_wall_clock = attr.wc_flags & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK != 0;
        let wall_clock = has_wall_clock.then(|| WallClock::read(&context.device)).transpose()?;
        let queue = CqBuilder::new(&context.device, attr.cqe)
            .vector(attr.comp_vector)
            .timestamps(has_timestamps)
            .create()?;
        let cq = ibv_cq {
            context: context.public(),
            channel: attr.channel,
            cq_context: attr.cq_context,
            handle: registry::next_handle(),
            cqe: queue.capacity() as c_int,
            ..Default::default()
        };
        let needs_lock = flags & IBV_CREATE_CQ_ATTR_SINGLE_THREADED == 0
            && parent.as_ref().map_or(!context.single_threaded, |pd| pd.needs_locks());
        let cq = Arc::new(Self {
            public: Public::new(ibv_cq_ex { cq, ..table }),
            _later: [0; _],
            holder: 0.into(),
            handle: queue.handle(),
            number: queue.number(),
            has_timestamps,
            wall_clock,
            poller: Lock::new(Poller::new(queue, context.card.is_model()), needs_lock),
            unacknowledged: Arc::default(),
            alarm: OnceLock::new(),
            channel,
            _parent: parent,
            context,
        });
        if let Some(channel) = &cq.channel {
            let mut poller = cq.poller.lock();
            let alarm =
                channel.join(cq.public(), poller.queue.descriptor()?, cq.unacknowledged.clone())?;
            cq.alarm.get_or_init(|| alarm);
        }
        cq.context.listen(Subject::Cq(cq.number), cq.public(), &cq.unacknowledged);
        Ok(cq)
    }

    /// # Safety
    ///
    /// It must be the `ibv_cq` or `ibv_cq_ex` of a CQ of this library that stays alive.
    #[inline(always)]
    pub(crate) unsafe fn at<'a, C>(public: *mut C) -> &'a Self {
        // SAFETY: it starts with what the program sees of it.
        unsafe { &*public.cast() }
    }

    pub(crate) fn memory(&self) -> CqMemory {
        self.poller.lock().queue.memory()
    }

    /// Says whether this thread has the lock between calls, as from `ibv_start_poll` to `ibv_end_poll`.
    #[inline(always)]
    pub(crate) fn set_held(&self, is_held: bool) {
        self.holder.store(if is_held { this_thread() } else { 0 }, Relaxed);
    }

    fn lock_unless_held(&self) -> Option<Guard<'_, Poller>> {
        (self.holder.load(Relaxed) != this_thread()).then(|| self.poller.lock())
    }

    /// Notes that the program has taken an event. Without a lock, another thread may be polling.
    pub(crate) fn heard(&self) {
        if let Some(mut poller) = self.lock_unless_held().filter(|_| self.poller.is_needed()) {
            poller.heard();
        }
    }

    /// Asks for an event. Without a channel, that goes nowhere.
    pub(crate) fn arm(&self, solicited_only: bool) -> Result {
        let Some(alarm) = self.alarm.get() else { return Ok(()) };
        // The ring is in the middle of being read, and verbs allows an event too many.
        let Some(mut poller) = self.lock_unless_held() else { return alarm.sound() };
        if self.poller.is_needed() {
            poller.set_oldest_aside();
        }
        // The device does not know of the backlog.
        if poller.has_news(solicited_only) {
            return alarm.sound();
        }
        poller.ring().arm(alarm.events.load(Relaxed), solicited_only);
        Ok(())
    }

    pub(crate) fn modify(&self, attr: &ibv_modify_cq_attr) -> Result {
        require(
            attr.attr_mask == IBV_CQ_ATTR_MODERATE,
            "only the moderation of a CQ can be changed",
        )?;
        let period = Duration::from_micros(attr.cq_period.into());
        Ok(self.poller.lock().queue.moderate(attr.cq_count, period)?)
    }

    /// The time of day of a timestamp, in nanoseconds since 1970; 0 unless the CQ was made for that.
    pub(crate) fn wall_clock(&self, ticks: u64) -> u64 {
        self.wall_clock.map_or(0, |clock| clock.at(ticks))
    }

    pub(crate) fn resize(&self, cqe: u32) -> Result {
        check_size(&self.context, cqe)?;
        let mut poller = self.poller.lock();
        // After a command, the completions of the requests that are done have been written.
        host::hasten(&self.context.device);
        poller.queue.health()?;
        let waiting = poller.drain_all();
        require(
            waiting <= cqe as usize,
            format_args!("the CQ has {waiting} completions, too many for {cqe} entries"),
        )?;
        poller.queue.resize(cqe)?;
        // SAFETY: only this writes the field, under the lock.
        unsafe { (*self.public()).cqe = poller.queue.capacity() as c_int };
        Ok(())
    }
}

impl Object for Cq {
    type C = ibv_cq;
    const KIND: &'static str = "CQ";

    fn public(&self) -> *mut ibv_cq {
        self.public.get().cast()
    }

    fn retire(&self, patiently: bool) {
        self.context.ignore(Subject::Cq(self.number));
        self.channel.iter().for_each(|channel| channel.leave(self.public()));
        if patiently {
            self.unacknowledged.wait(Self::KIND);
        }
    }
}

/// Where a queue's CQEs are. Dropping this takes them out, so the queue must be gone by then.
pub(super) struct Completions {
    route: Arc<Route>,
    cqs: Vec<Arc<Cq>>,
}

impl Completions {
    pub(super) fn new(route: Arc<Route>, mut cqs: Vec<Arc<Cq>>) -> Self {
        cqs.dedup_by(|a, b| Arc::ptr_eq(a, b));
        Self { route, cqs }
    }

    /// For a queue that makes no more.
    pub(super) fn purge(&self) {
        self.cqs.iter().for_each(|cq| cq.poller.lock().purge(&self.route));
    }
}

impl Drop for Completions {
    fn drop(&mut self) {
        self.purge();
    }
}
