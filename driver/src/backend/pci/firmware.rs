//! Running firmware, and the thread that answers it.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use mlx5_prm::{CmdHcaCap, DisableHcaIn, TeardownHcaIn};

use super::boot;
use super::bus::Bus;
use super::command::CommandQueue;
use super::eq::EventQueues;
use super::function::Function;
use super::pages::FirmwarePages;
use crate::backend::{Signal, wait_readable};
use crate::values::{Event, Fault, Result, lock};

const HEALTH_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Firmware {
    /// First, so that it is dropped before the memory that firmware uses.
    running: Running,
    pub(super) queue: CommandQueue,
    pub(super) caps: CmdHcaCap,
    pub(super) eqs: EventQueues,
    pages: Mutex<FirmwarePages>,
    interrupt: Arc<Signal>,
    stopping: AtomicBool,
}

/// Ends the function's DMA when dropped, by a reset unless firmware has stopped in good order.
#[derive(Debug)]
struct Running {
    function: Arc<Function>,
    stopped: AtomicBool,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.function.fail(Fault::Removed);
        if !*self.stopped.get_mut() {
            // It is cut off either way, and the next opening resets it again.
            let _ = self.function.bus.reset();
        }
    }
}

impl Firmware {
    pub(super) fn start(bus: Box<dyn Bus>, timeout: Duration) -> Result<Self> {
        let function = Arc::new(Function::new(bus)?);
        // Declared before `running`, to be dropped after it if a step fails.
        let (queue, mut pages, interrupt);
        function.bus.reset()?;
        let running = Running { function: function.clone(), stopped: false.into() };

        function.set_bus_master(true)?;
        interrupt = Arc::new(Signal::new()?);
        function.bus.set_interrupt(&interrupt)?;
        queue = CommandQueue::new(&function, timeout)?;
        pages = FirmwarePages::default();
        let caps = boot::start(&queue, &mut pages)?;
        let eqs = EventQueues::new(&queue, &caps)?;
        let (pages, stopping) = (pages.into(), false.into());
        Ok(Self { running, queue, caps, eqs, pages, interrupt, stopping })
    }

    pub(super) fn function(&self) -> &Function {
        &self.running.function
    }

    /// Sleeps between interrupts and looks at the function's health, until it fails or
    /// [`Firmware::stop_serving`] is called.
    pub(super) fn serve(&self) {
        let mut next_look = Instant::now() + HEALTH_INTERVAL;
        while !self.stopping.load(Ordering::Acquire) && self.function().check().is_ok() {
            // Even if the wait fails, it is right to look at the queue.
            let _ = wait_readable(self.interrupt.as_fd(), Some(next_look));
            self.interrupt.clear();
            self.dispatch_events();
            if Instant::now() >= next_look {
                // A failure is recorded, and ends the loop.
                let _ = self.function().check_health();
                next_look = Instant::now() + HEALTH_INTERVAL;
            }
        }
    }

    pub(super) fn stop_serving(&self) {
        self.stopping.store(true, Ordering::Release);
        self.interrupt.raise();
    }

    /// Deals with every event that firmware has written so far.
    pub(super) fn dispatch_events(&self) {
        self.collect_events();
        self.eqs.page_requests.drain(self.function(), |eqe| {
            // Firmware has one request outstanding at a time, so none is ever lost.
            let Some(eqe) = eqe else { return };
            let request = eqe.event_data().page_request();
            // Firmware is told of a refusal, and fails the command that needed the pages.
            let _ = lock(&self.pages).adjust(
                &self.queue,
                request.function_id(),
                request.pages_wanted(),
            );
        });
    }

    /// Deals with those that are for the user. That takes no command.
    pub(super) fn collect_events(&self) {
        let function = self.function();
        self.eqs.completions.drain(function, |eqe| match eqe {
            Some(eqe) => function.hub.completed(eqe.event_data().completion().cqn().value()),
            None => function.hub.wake_all(),
        });
        self.eqs.asynchronous.drain(function, |eqe| {
            let event = eqe.map_or(Some(Event::Lost), |eqe| Event::from_eqe(&eqe));
            event.into_iter().for_each(|event| function.hub.push(event));
        });
    }

    /// Stops firmware in the order of Linux's `mlx5_function_teardown`.
    pub(super) fn stop(&self) -> Result<()> {
        self.eqs.destroy(&self.queue)?;
        self.queue.run(&TeardownHcaIn::new())?;
        if lock(&self.pages).take_all(&self.queue)? {
            self.queue.run(&DisableHcaIn::new())?;
            self.running.stopped.store(true, Ordering::Relaxed);
        }
        Ok(())
    }
}
