//! Plays the card between rounds: consumes WQEs and writes CQEs, as `tests/peer/rig.c` does.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use mlx5::prm::wqe::BLOCK_BYTES;
use mlx5::prm::{
    CompletionMode, CqConsumerIndex, Cqe64, CqeOpcode, DoorbellCounter, WqeCtrlSeg, WqeSrqNextSeg,
    u24,
};
use mlx5::raw::{CqMemory, RecvMemory, SendMemory};
use mlx5::{Bytes, Cq, Qp, Transport, replay::Tracking};

fn read<T>(base: NonNull<u8>, offset: usize) -> T {
    // SAFETY: every caller reads a layout within a ring or record of a queue that is never dropped.
    unsafe { base.add(offset).cast().read_volatile() }
}

struct Sender {
    memory: SendMemory,
    consumed: u16,
    /// A CQE that has only what names the QP.
    blank: Cqe64,
}

pub(crate) struct Card {
    cq: CqMemory,
    produced: u32,
    senders: Vec<Sender>,
    /// The ring, whether it is linked, and how many WQEs it has given.
    receiver: Option<(RecvMemory, bool, u16)>,
    next_linked: u16,
    /// Reorders the receives of one run before they complete.
    pub(crate) reorder: fn(&mut [u16]),
}

impl Card {
    pub(crate) fn new(cq: &Cq) -> Self {
        let (cq, senders) = (cq.memory(), Vec::new());
        Self { cq, produced: 0, senders, receiver: None, next_linked: 0, reorder: |_| () }
    }

    pub(crate) fn add_sender<T: Transport, R: Tracking>(&mut self, qp: &Qp<T, R>) {
        let tag = u24::new(qp.query().unwrap().user_index);
        let blank = Cqe64::new().with_user_index(tag).with_qpn(u24::new(qp.number()));
        self.senders.push(Sender { memory: qp.memory(), consumed: 0, blank });
    }

    /// Its receives complete as those of the first sender.
    pub(crate) fn set_receiver(&mut self, memory: RecvMemory, linked: bool) {
        self.receiver = Some((memory, linked, 0));
    }

    /// Completes all that has been posted, with receives of `len` bytes.
    pub(crate) fn run(&mut self, len: u32) {
        self.run_senders(0..self.senders.len());
        self.run_receiver(len);
    }

    /// Completes the requests of these senders, in this order.
    pub(crate) fn run_senders(&mut self, senders: impl Iterator<Item = usize>) {
        for at in senders {
            let Sender { memory, mut consumed, blank } = self.senders[at];
            while consumed != read::<DoorbellCounter>(memory.record, 0).counter() {
                let block = usize::from(consumed) % memory.blocks as usize;
                let control: WqeCtrlSeg = read(memory.ring, block * BLOCK_BYTES);
                assert!(control.wqe_blocks() > 0 && control.wqe_index() == consumed);
                if control.ce() == CompletionMode::ALWAYS {
                    self.complete(
                        blank.with_wqe_opcode(control.opcode()).with_wqe_counter(consumed),
                    );
                }
                consumed = consumed.wrapping_add(control.wqe_blocks());
            }
            self.senders[at].consumed = consumed;
        }
    }

    fn run_receiver(&mut self, len: u32) {
        let mut taken = Vec::new();
        while let Some((memory, linked, consumed)) = &mut self.receiver
            && *consumed != read::<DoorbellCounter>(memory.record, 0).counter()
        {
            let index = if *linked { self.next_linked } else { *consumed };
            if *linked {
                let link: WqeSrqNextSeg = read(memory.ring, usize::from(index) * memory.stride);
                self.next_linked = link.next_wqe_index();
            }
            *consumed = consumed.wrapping_add(1);
            taken.push(index);
        }
        (self.reorder)(&mut taken);
        for index in taken {
            let cqe = self.senders[0].blank.with_opcode(CqeOpcode::RESP_SEND);
            self.complete(cqe.with_wqe_counter(index).with_byte_cnt(Bytes::new(len)));
        }
    }

    pub(crate) fn assert_all_polled(&self) {
        let polled = read::<CqConsumerIndex>(self.cq.record, 0).consumer_index();
        assert_eq!(polled, u24::extract_u32(self.produced, 0));
    }

    fn complete(&mut self, cqe: Cqe64) {
        let (lap, slot) = (self.produced / self.cq.entries, self.produced % self.cq.entries);
        // SAFETY: the entry is in the ring, and has been polled.
        unsafe {
            self.cq.ring.cast().add(slot as usize).write_volatile(cqe.with_owner(lap % 2 == 1))
        };
        self.produced += 1;
    }
}
