//! Doorbells, whether written to BAR0 or stored to a UAR page that is plain memory.
//!
//! In plain memory one doorbell can overwrite another. So each that is seen also starts a sweep of
//! the doorbell records of the page's queues, a few in each step.

use std::collections::VecDeque;
use std::ptr::NonNull;

use mlx5_prm::{CqDoorbell, EqDoorbell, UarPage, WqeCtrlSeg};
use zerocopy::{FromBytes, transmute};

use super::Engine;
use crate::memory::registers::Registers;
use crate::table::{Roster, Table};

type Doorbell = [u8; 8];

const CQ_ARM: usize = UarPage::CQ_DOORBELL.byte_offset();
const EQ_ARM: usize = UarPage::EQ_ARM.byte_offset();
const EQ_UPDATE: usize = UarPage::EQ_UPDATE.byte_offset();
const SEND: usize = UarPage::BLUE_FLAME.byte_offset();
const SEND_BYTES: usize = UarPage::BLUE_FLAME.bit_width() / 8;
/// Where doorbells start.
const REGISTERS: [usize; 3 + UarPage::BLUE_FLAME.count()] = {
    let (mut all, mut half) = ([CQ_ARM; _], 0);
    (all[1], all[2]) = (EQ_ARM, EQ_UPDATE);
    while half < UarPage::BLUE_FLAME.count() {
        all[3 + half] = SEND + half * SEND_BYTES;
        half += 1;
    }
    all
};
/// How many unchanged doorbell records of a page are read in a step.
const SWEEP: usize = 64;
/// How many pages are looked at in a step that has other work.
const PAGES_PER_STEP: usize = 8;

/// The queues of one kind on a page.
#[derive(Default)]
pub(super) struct Members {
    numbers: Roster,
    next: usize,
    /// How many have not been looked at since the last doorbell.
    unswept: usize,
}

impl Members {
    pub(super) fn add(&mut self, number: u32) {
        self.numbers.insert(number);
        self.resweep();
    }

    pub(super) fn remove(&mut self, number: u32) {
        self.numbers.remove(number);
        self.resweep();
    }

    /// A sweep under way could miss a queue once the order has changed.
    fn resweep(&mut self) {
        if self.unswept > 0 {
            self.unswept = self.numbers.len();
        }
    }

    fn sweep(&mut self) -> Option<u32> {
        self.unswept = self.unswept.checked_sub(1)?;
        self.next = if self.next + 1 < self.numbers.len() { self.next + 1 } else { 0 };
        self.numbers.get(self.next).copied()
    }
}

#[derive(Default)]
pub(super) struct Uar {
    pub(super) qps: Members,
    pub(super) cqs: Members,
    /// The first half of a doorbell that is written four bytes at a time, and where.
    half: Option<(usize, [u8; 4])>,
    /// Is among the pages with a sweep under way.
    sweeping: bool,
}

impl Uar {
    fn is_swept(&self) -> bool {
        self.qps.unswept + self.cqs.unswept == 0
    }
}

#[derive(Default)]
pub(super) struct Uars {
    pub(super) allocated: Table<Uar>,
    /// Every page that was ever lent as memory. A driver may keep its address across a reset.
    memory: Table<Registers>,
    /// The allocated pages among those.
    polled: Roster,
    next: usize,
    /// The pages with a sweep under way, in turn. One that has been freed stays until its turn.
    sweeping: VecDeque<u32>,
}

impl Uars {
    pub(super) fn free(&mut self, index: u32) {
        self.allocated.remove(index);
        self.polled.remove(index);
    }

    pub(super) fn reset(&mut self) {
        (self.allocated, self.polled, self.sweeping) = Default::default();
    }

    pub(super) fn needs_polling(&self) -> bool {
        !self.polled.is_empty()
    }
}

impl Engine {
    pub(crate) fn expose_uar(&mut self, index: u32) -> Option<NonNull<u8>> {
        self.uars.allocated.get(index)?;
        if self.uars.memory.get(index).is_none() {
            self.uars.memory.insert(index, Registers::new());
        }
        let page = self.uars.memory.get(index)?;
        if self.uars.polled.insert(index) {
            // These were meant for queues from before a reset.
            _ = REGISTERS.map(|offset| page.take(offset));
        }
        Some(page.start())
    }

    /// A write to BAR0 at `offset` into UAR `index`.
    pub(crate) fn write_uar(&mut self, index: u32, offset: usize, bytes: &[u8]) {
        let Some(uar) = self.uars.allocated.get_mut(index) else {
            return self
                .core
                .log
                .violation(format_args!("a write to UAR {index:#x}, which is not allocated"));
        };
        let starts_doorbell = REGISTERS.contains(&offset);
        let half = uar.half.take().filter(|half| half.0 + half.1.len() == offset);
        match (bytes.first_chunk(), bytes.first_chunk(), half) {
            (Some(&whole), ..) if starts_doorbell => self.ring(index, offset, whole),
            (_, Some(&word), _) if matches!(offset, EQ_ARM | EQ_UPDATE) => {
                self.ring(index, offset, transmute!([word, [0; 4]]))
            }
            (_, Some(&word), _) if starts_doorbell => uar.half = Some((offset, word)),
            (_, Some(&word), Some((offset, first))) => {
                self.ring(index, offset, transmute!([first, word]))
            }
            // The rest of a BlueFlame copy. The WQE is in the ring as well.
            _ if offset >= SEND && !starts_doorbell => {}
            _ => self.core.log.violation(format_args!(
                "{} bytes at {offset:#x} of UAR {index:#x} are no doorbell",
                bytes.len()
            )),
        }
    }

    fn ring(&mut self, uar: u32, offset: usize, doorbell: Doorbell) {
        let core = &mut self.core;
        match offset {
            _ if self.halted => {}
            EQ_ARM | EQ_UPDATE => {
                if let Ok((doorbell, _)) = EqDoorbell::read_from_prefix(&doorbell) {
                    core.ring_eq(uar, doorbell, offset == EQ_ARM);
                }
            }
            CQ_ARM => {
                let doorbell: CqDoorbell = transmute!(doorbell);
                let cqn = doorbell.cqn().value();
                match core.cqs.get(cqn).filter(|cq| cq.context.uar_page().value() == uar) {
                    Some(_) => core.arm_cq(cqn, *doorbell.arm()),
                    None => core.log.violation(format_args!(
                        "a doorbell names CQ {cqn:#x}, which is not on UAR {uar:#x}"
                    )),
                }
            }
            _ => {
                let doorbell = WqeCtrlSeg::new().with_doorbell(doorbell);
                let qpn = doorbell.qpn().value();
                match self.qps.get_mut(qpn).filter(|qp| qp.context.uar_page().value() == uar) {
                    Some(qp) => {
                        qp.ring(core, &doorbell);
                        self.schedule.update(qpn, qp, qp.wants_turn());
                    }
                    None => core.log.violation(format_args!(
                        "a doorbell names QP {qpn:#x}, which is not on UAR {uar:#x}"
                    )),
                }
            }
        }
    }

    /// Takes in the doorbells stored to a page. A card would have seen them before a later command.
    pub(super) fn take_doorbells(&mut self, index: u32) {
        let Some(page) = self.uars.memory.get(index).filter(|page| page.holds_any(&REGISTERS))
        else {
            return;
        };
        let Some(uar) = self.uars.allocated.get_mut(index) else { return };
        let stored = REGISTERS.map(|offset| page.take(offset));
        if !std::mem::replace(&mut uar.sweeping, true) {
            self.uars.sweeping.push_back(index);
        }
        let rung = || {
            REGISTERS
                .into_iter()
                .zip(stored)
                .filter_map(|(offset, doorbell)| Some((offset, doorbell?)))
        };
        for (offset, _) in rung() {
            let members = if offset >= SEND { &mut uar.qps } else { &mut uar.cqs };
            members.unswept = members.numbers.len();
        }
        rung().for_each(|(offset, doorbell)| self.ring(index, offset, doorbell));
    }

    /// Goes on with the sweep whose turn it is.
    fn sweep(&mut self) {
        let Some(index) = self.uars.sweeping.pop_front() else { return };
        let Some(uar) = self.uars.allocated.get_mut(index).filter(|uar| uar.sweeping) else {
            return;
        };
        let mut unchanged = 0;
        while unchanged < SWEEP
            && let Some(qpn) = uar.qps.sweep()
            && let Some(qp) = self.qps.get_mut(qpn)
        {
            match qp.read_record(&mut self.core) {
                true => self.schedule.update(qpn, qp, qp.wants_turn()),
                false => unchanged += 1,
            }
        }
        std::iter::from_fn(|| uar.cqs.sweep())
            .take(SWEEP)
            .for_each(|cqn| self.core.recover_arm(cqn));
        uar.sweeping = !uar.is_swept();
        if uar.sweeping {
            self.uars.sweeping.push_back(index);
        }
    }

    /// Looks at the next few pages, or at `all`. Returns whether any had work.
    pub(super) fn poll_uars(&mut self, all: bool) -> bool {
        let pages = self.uars.polled.len();
        for _ in 0..if all { pages } else { pages.min(PAGES_PER_STEP) } {
            self.uars.next = (self.uars.next + 1) % pages;
            self.take_doorbells(self.uars.polled[self.uars.next]);
        }
        let sweeps = self.uars.sweeping.len();
        (0..sweeps).for_each(|_| self.sweep());
        sweeps > 0
    }
}
