//! Running firmware, and the thread that answers it.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use mlx5_prm::{CmdHcaCap, DisableHcaIn, EventType, TeardownHcaIn};

use super::boot;
use super::bus::Bus;
use super::command::CommandQueue;
use super::eq::EventQueue;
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
    pub(super) eqn: u8,
    /// Locked before `pages`.
    eq: Mutex<EventQueue>,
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
        let eq = EventQueue::new(&queue, &caps)?;
        eq.arm(&function);

        let (eqn, eq, pages, stopping) = (eq.number(), eq.into(), pages.into(), false.into());
        Ok(Self { running, queue, caps, eqn, eq, pages, interrupt, stopping })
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
        let (function, mut eq) = (self.function(), lock(&self.eq));
        let mut any = false;
        while let Some(eqe) = eq.pop(function) {
            any = true;
            match eqe.event_type() {
                EventType::COMPLETION => {
                    function.hub.completed(eqe.event_data().completion().cqn().value());
                }
                EventType::PAGE_REQUEST => {
                    let request = eqe.event_data().page_request();
                    let (id, count) = (request.function_id(), request.num_pages());
                    // Firmware is told of a refusal, and fails the command that needed the pages.
                    let _ = lock(&self.pages).adjust(&self.queue, id, count);
                }
                _ => Event::from_eqe(&eqe).into_iter().for_each(|event| function.hub.push(event)),
            }
        }
        // Only an entry disarms the queue.
        if any {
            eq.arm(function);
        }
    }

    /// Stops firmware in the order of Linux's `mlx5_function_teardown`.
    pub(super) fn stop(&self) -> Result<()> {
        lock(&self.eq).destroy(&self.queue)?;
        self.queue.run(&TeardownHcaIn::new())?;
        if lock(&self.pages).take_all(&self.queue)? {
            self.queue.run(&DisableHcaIn::new())?;
            self.running.stopped.store(true, Ordering::Relaxed);
        }
        Ok(())
    }
}
