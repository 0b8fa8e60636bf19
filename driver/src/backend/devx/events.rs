//! The kernel's two streams of events, gathered into one hub.
//!
//! Events of DEVX objects come as EQEs on an event channel. Those of the port and the device come
//! on a context's verbs queue.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr;
use std::sync::{Arc, Mutex};

use mlx5_prm::{Eqe, EventType};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, ioctl_fionbio};

use super::PORT;
use super::context::{Context, Handle, errno, status};
use super::sys::{self, mlx5dv_devx_event_channel, mlx5dv_devx_obj};
use crate::backend::Signal;
use crate::backend::hub::EventHub;
use crate::values::{Error, Event, Fault, Result, lock, log};

#[derive(Debug)]
pub(super) struct Listener {
    pub(super) hub: EventHub,
    channel: Handle<mlx5dv_devx_event_channel>,
    /// Held while events are moved, so that they stay in order.
    moving: Mutex<()>,
    stop: Signal,
    context: Arc<Context>,
    /// A context whose verbs queue nobody else reads.
    queue: Arc<Context>,
}

impl Listener {
    pub(super) fn new(context: Arc<Context>, queue: Arc<Context>) -> Result<Self> {
        let (hub, stop) = (EventHub::new()?, Signal::new()?);
        // SAFETY: the context is open.
        let channel = unsafe { (context.api.mlx5dv_devx_create_event_channel)(context.get(), 0) };
        let channel = Handle::new(channel).map_err(Error::io("create a DEVX event channel"))?;
        let listener = Self { hub, channel, moving: Mutex::default(), stop, context, queue };
        for fd in [listener.channel_fd(), listener.queue.async_fd()] {
            ioctl_fionbio(fd, true).map_err(Error::io("make an event queue non-blocking"))?;
        }
        Ok(listener)
    }

    fn channel_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel is.
        unsafe { BorrowedFd::borrow_raw((*self.channel.get()).fd) }
    }

    /// Asks for those of an object's `events` that firmware lets a user context have.
    pub(super) fn watch(
        &self,
        object: &Handle<mlx5dv_devx_obj>,
        events: &[EventType],
    ) -> io::Result<()> {
        let mut numbers: Vec<u16> = events.iter().map(|event| event.raw().into()).collect();
        let (bytes, list) = (size_of_val(&*numbers) as u16, numbers.as_mut_ptr());
        let subscribe = self.context.api.mlx5dv_devx_subscribe_devx_event;
        // SAFETY: the channel and the object are alive, and the list has that many bytes.
        match status(unsafe { subscribe(self.channel.get(), object.get(), bytes, list, 0) }) {
            Err(refusal) if errno(&refusal) == Some(Errno::INVAL) => match events {
                [event] => {
                    log!(info, "firmware gives a user context no {event} events");
                    Ok(())
                }
                _ => events.chunks(1).try_for_each(|event| self.watch(object, event)),
            },
            result => result,
        }
    }

    /// Has the kernel raise `signal` at each completion event of a CQ.
    pub(super) fn signal(&self, cq: &Handle<mlx5dv_devx_obj>, signal: &Signal) -> io::Result<()> {
        let (fd, event) = (signal.as_fd().as_raw_fd(), EventType::COMPLETION.raw().into());
        let subscribe = self.context.api.mlx5dv_devx_subscribe_devx_event_fd;
        // SAFETY: the channel and the CQ are alive; the kernel takes its own hold of the eventfd.
        status(unsafe { subscribe(self.channel.get(), fd, cq.get(), event) })
    }

    /// Sleeps between events, until the device fails or [`Listener::stop`] is called.
    pub(super) fn serve(&self) {
        let sources = [self.stop.as_fd(), self.channel_fd(), self.queue.async_fd()];
        while self.hub.check().is_ok() {
            let mut fds =
                sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN | PollFlags::RDHUP));
            // Even if the wait fails, it is right to look.
            let _ = poll(&mut fds, None);
            if !fds[0].revents().is_empty() {
                return;
            }
            self.gather();
            if fds.iter().any(|fd| fd.revents().intersects(!PollFlags::IN)) {
                self.hub.close(Fault::Removed);
            }
        }
    }

    pub(super) fn stop(&self) {
        self.stop.raise();
    }

    /// Moves everything that the kernel has queued to the hub.
    pub(super) fn gather(&self) {
        let _moving = lock(&self.moving);
        for read in [Self::read_channel, Self::read_queue] {
            loop {
                match read(self).map_err(|error| errno(&error)) {
                    Ok(Some(Event::Fatal(fault))) => self.hub.close(fault),
                    Ok(Some(event)) => self.hub.push(event),
                    Ok(None) | Err(Some(Errno::INTR)) => {}
                    Err(Some(Errno::OVERFLOW)) => self.hub.push(Event::Lost),
                    Err(Some(Errno::AGAIN)) => break,
                    Err(_) => break self.hub.close(Fault::Removed),
                }
            }
        }
    }

    fn read_channel(&self) -> io::Result<Option<Event>> {
        #[repr(C)]
        struct Record(sys::mlx5dv_devx_async_event_hdr, Eqe);

        let mut record = Record(sys::mlx5dv_devx_async_event_hdr { cookie: 0 }, Eqe::new());
        let (read, place) = (self.context.api.mlx5dv_devx_get_event, ptr::from_mut(&mut record));
        // SAFETY: the channel is alive, and any bytes are a `Record`.
        if unsafe { read(self.channel.get(), place.cast(), size_of::<Record>()) } < 0 {
            return Err(super::sys::last_error());
        }
        Ok(Event::from_eqe(&record.1))
    }

    fn read_queue(&self) -> io::Result<Option<Event>> {
        let mut event = sys::ibv_async_event { element: sys::PortOrObject(0, 0), event_type: 0 };
        // SAFETY: the context is open, and an event that was read is acknowledged once.
        unsafe {
            if (self.queue.api.ibv_get_async_event)(self.queue.get(), &mut event) != 0 {
                return Err(super::sys::last_error());
            }
            (self.queue.api.ibv_ack_async_event)(&mut event);
        }
        Ok(match event.event_type {
            sys::IBV_EVENT_DEVICE_FATAL => Some(Event::Fatal(Fault::Removed)),
            _ if event.element.0 != i32::from(PORT) => None,
            sys::IBV_EVENT_PORT_ACTIVE => Some(Event::PortActive),
            sys::IBV_EVENT_PORT_ERR => Some(Event::PortDown),
            sys::IBV_EVENT_LID_CHANGE
            | sys::IBV_EVENT_PKEY_CHANGE
            | sys::IBV_EVENT_CLIENT_REREGISTER
            | sys::IBV_EVENT_GID_CHANGE => Some(Event::PortChanged),
            _ => None,
        })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // SAFETY: this is the channel's last use, and its context is still open.
        unsafe { (self.context.api.mlx5dv_devx_destroy_event_channel)(self.channel.get()) }
    }
}
