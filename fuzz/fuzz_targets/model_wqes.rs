//! Posts WQEs, each a valid one with some fields changed, to two connected QPs of the model.

#![no_main]

use std::time::Duration;

use arbitrary::Arbitrary;
use mlx5_fuzz::model::{self, COVERED, Queues};
use mlx5_fuzz::{Changes, Length, Steps};
use mlx5_prm::zerocopy::IntoBytes;
use mlx5_prm::{WqeOpcode as Op, *};
use mlx5_sim::LinkFault;
use mlx5_testkit::end::{End, MTU, Wqe};
use mlx5_testkit::scene::{DATA, ENTRIES};

const ACCESS_KEY: u64 = 1;

#[derive(Debug, Arbitrary)]
struct Input {
    queues: Queues,
    /// Each with the end that takes it.
    steps: Steps<(bool, Step)>,
}

#[derive(Debug, Arbitrary)]
enum Step {
    Post(Post),
    /// A queue that has failed would flush the rest of the input, so this restarts it first.
    PostAndRun(Post),
    /// The doorbell is rung twice, or with no record, or on a register of another kind.
    Ring {
        record: Option<u8>,
        offset: u16,
    },
    Receive {
        count: u8,
        len: Option<Length>,
        changes: Changes,
    },
    Relink {
        index: u8,
        changes: Changes,
    },
    SetReceiveRecord(u8),
    Poll,
    Turn,
    Wait,
    Arm {
        sequence: u8,
        solicited_only: bool,
        changes: Changes,
    },
    ArmEvents {
        consumed: u8,
        arms: bool,
    },
    Fault {
        fault: Fault,
        after: u8,
        repeated: bool,
        only_responses: bool,
    },
    Conditions {
        scrambled: bool,
        adaptive: bool,
        up: bool,
    },
    Command(Order),
    Restart,
}

#[derive(Debug, Arbitrary)]
struct Post {
    operation: Operation,
    len: Length,
    /// Of the buffer and of the remote range, unless it is the plain one.
    keys: [Option<Key>; 2],
    /// The segment to change, where 0 is the control segment.
    target: u8,
    changes: Changes,
    times: u8,
    /// A UD QP refuses nearly every operation. Unless this is set, it gets a send of one packet.
    even_on_ud: bool,
}

#[derive(Debug, Clone, Copy, Arbitrary)]
enum Operation {
    Nop,
    Send,
    SendInline,
    SendInvalidate,
    Write,
    WriteImmediate,
    Read,
    CompareSwap,
    FetchAdd,
    MaskedAdd32,
    MaskedAdd64,
    MaskedSwap32,
    MaskedSwap64,
    Map,
    MapByPointer,
    Free,
}

#[derive(Debug, Clone, Copy, Arbitrary)]
enum Key {
    Relaxed,
    /// Free until a UMR has filled it.
    Indirect,
}

#[derive(Debug, Arbitrary)]
enum Fault {
    Drop,
    Duplicate,
    Corrupt,
    Delay(u8),
}

#[derive(Debug, Arbitrary)]
enum Order {
    Fail,
    Resume,
    LowWater(u8),
    DrainTarget,
    Query,
}

struct Side {
    end: End,
    service: ServiceType,
    /// How the other end names this one in its WQEs, if it must.
    vector: Option<WqeAv>,
    relaxed: u32,
    indirect: u32,
}

/// Makes a WQE, and changes the segment whose turn it is.
struct Builder<'a> {
    wqe: Wqe,
    /// The number of the next segment.
    next: u8,
    post: &'a Post,
    known: &'a [u64],
}

impl Builder<'_> {
    fn with<L: Layout>(self, segment: L) -> Self {
        let is_target = self.next == self.post.target % 6;
        let segment =
            if is_target { self.post.changes.apply(segment, self.known) } else { segment };
        Self { wqe: self.wqe.with(segment), next: self.next + 1, ..self }
    }

    fn edit(self, edit: impl FnOnce(Wqe) -> Wqe) -> Self {
        Self { wqe: edit(self.wqe), ..self }
    }

    fn control(self, edit: impl FnOnce(WqeCtrlSeg) -> WqeCtrlSeg) -> Self {
        self.edit(|wqe| wqe.edit(edit))
    }
}

impl Side {
    fn new(mut end: End, service: ServiceType) -> Self {
        model::narrow(&mut end);
        let vector = match service {
            ServiceType::UD => Some(end.vector()),
            ServiceType::DCI => {
                Some(end.vector().with_dqp_dct(end.create_dct(ACCESS_KEY)).with_dc_key(ACCESS_KEY))
            }
            _ => None,
        };
        let mut relaxed = end.key().with_mkey_umem_offset(DATA);
        let mkc = relaxed.memory_key_mkey_entry_mut();
        *mkc =
            mkc.with_start_addr(end.address(0)).with_len(COVERED).with_relaxed_ordering_write(true);
        let relaxed = Mkey::new().with_index(end.run(&relaxed).unwrap().mkey_index()).key();
        (0..2).for_each(|_| end.receive(end.local(8192, 32 << 10)));
        Self { service, vector, relaxed, indirect: end.blank_key(|mkc| mkc), end }
    }

    /// The key, and the address of its first byte.
    fn place(&self, key: Option<Key>) -> (u32, u64) {
        match key {
            None => (self.end.key, self.end.address(0)),
            Some(Key::Relaxed) => (self.relaxed, self.end.address(0)),
            Some(Key::Indirect) => (self.indirect, 0),
        }
    }

    fn numbers(&self) -> [u64; 5] {
        let Self { end, relaxed, indirect, .. } = self;
        [
            end.key.into(),
            (*relaxed).into(),
            (*indirect).into(),
            end.qpn.into(),
            end.address(COVERED - 8),
        ]
    }

    fn wqe(&self, far: &Self, post: &Post, known: &[u64]) -> Wqe {
        let ((lkey, addr), (rkey, raddr)) = (self.place(post.keys[0]), far.place(post.keys[1]));
        let buffer = |len| self.end.local(0, len).with_lkey(lkey).with_addr(addr);
        let (operation, len) = match self.service {
            ServiceType::UD if !post.even_on_ud => (Operation::Send, post.len.get() % MTU),
            _ => (post.operation, post.len.get()),
        };
        let (local, remote) = (buffer(len), WqeRaddrSeg::new().with_rkey(rkey).with_raddr(raddr));
        let bare = |opcode| Builder { wqe: Wqe::new(opcode), next: 1, post, known };
        let start = |opcode| far.vector.into_iter().fold(bare(opcode), Builder::with);
        let masked = |opcode, size: MaskedAtomicSize| {
            start(opcode).control(|it| it.with_opmod(size.raw())).with(remote)
        };
        let mask = UmrMkeyMask::new().with_free(true).with_len(true).with_start_addr(true);
        let umr = WqeUmrCtrlSeg::new().with_mkey_mask(mask).with_klm_octowords(4);
        let key = |control: WqeUmrCtrlSeg, context: Mkc| {
            bare(Op::UMR).control(|it| it.with_imm(self.indirect)).with(control).with(context)
        };
        let part = Klm::new().with_byte_count(Bytes::new(4096)).with_mkey(lkey).with_address(addr);
        let built = match operation {
            Operation::Nop => start(Op::NOP),
            Operation::Send => start(Op::SEND).with(local),
            Operation::SendInline => {
                start(Op::SEND_IMM).edit(|wqe| wqe.inline(&[1; 28])).with(local)
            }
            Operation::SendInvalidate => {
                start(Op::SEND_INVAL).control(|it| it.with_imm(far.indirect)).with(local)
            }
            Operation::Write => start(Op::RDMA_WRITE).with(remote).with(local),
            Operation::WriteImmediate => {
                start(Op::RDMA_WRITE_IMM).with(remote).with(local).with(buffer(8))
            }
            Operation::Read => start(Op::RDMA_READ).with(remote).with(buffer(8)).with(local),
            Operation::CompareSwap => {
                start(Op::ATOMIC_CS).with(remote).with(WqeAtomicSeg::new()).with(buffer(8))
            }
            Operation::FetchAdd => {
                start(Op::ATOMIC_FA).with(remote).with(WqeAtomicSeg::new()).with(buffer(8))
            }
            Operation::MaskedAdd32 => masked(Op::ATOMIC_MASKED_FA, MaskedAtomicSize::BYTES_4)
                .with(WqeMaskedFa32Seg::new())
                .with(buffer(4)),
            Operation::MaskedAdd64 => masked(Op::ATOMIC_MASKED_FA, MaskedAtomicSize::BYTES_8)
                .with(WqeMaskedFa64Seg::new())
                .with(buffer(8)),
            Operation::MaskedSwap32 => masked(Op::ATOMIC_MASKED_CS, MaskedAtomicSize::BYTES_4)
                .with(WqeMaskedCs32Seg::new())
                .with(buffer(4)),
            Operation::MaskedSwap64 => masked(Op::ATOMIC_MASKED_CS, MaskedAtomicSize::BYTES_8)
                .with(WqeMaskedCs64Seg::new())
                .with(buffer(8)),
            Operation::Map => [part; 4]
                .into_iter()
                .fold(key(umr.with_inline(true), Mkc::new().with_len(16384)), Builder::with),
            Operation::MapByPointer => key(umr, Mkc::new().with_len(8)).with(buffer(64)),
            Operation::Free => {
                key(umr.with_inline(true).with_klm_octowords(0), Mkc::new().with_free(true))
            }
        };
        built.wqe
    }

    fn post(&mut self, far: &Self, post: &Post, known: &[u64]) {
        for _ in 0..[1, 1, 2, 9][usize::from(post.times % 4)] {
            let (wqe, first) = (self.wqe(far, post, known), self.end.producer);
            let mut control = self.end.place(wqe);
            if post.target.is_multiple_of(6) {
                control = post.changes.apply(control, known);
                self.end.write(self.end.block(first), control.as_bytes());
            }
            self.end.set_send_record(self.end.producer);
            self.end.ring(control);
        }
    }

    /// Any of these may be refused.
    fn order(&self, order: &Order) {
        let Self { end, vector, .. } = self;
        let (rmpn, dctn) = (end.rmp.unwrap_or_default(), vector.unwrap_or_default().dqp_dct());
        match order {
            Order::Fail => _ = end.run(&Qp2errIn::new().with_qpn(end.qpn)),
            Order::Resume => _ = end.run(&Sqerr2rtsQpIn::new().with_qpn(end.qpn)),
            Order::LowWater(mark) => {
                let mut command = ModifyRmpIn::new().with_rmp_state(RmpState::RDY).with_rmpn(rmpn);
                command.bitmask_mut().set_lwm(true);
                command.ctx_mut().set_state(RmpState::RDY);
                command.ctx_mut().wq_mut().set_lwm((mark % 16).into());
                _ = end.run(&command);
            }
            Order::DrainTarget => _ = end.run(&DrainDctIn::new().with_dctn(dctn)),
            Order::Query => {
                _ = end.run(&QueryCqIn::new().with_cqn(end.cq));
                _ = end.run(&QueryRmpIn::new().with_rmpn(rmpn));
                _ = end.run(&QueryDctIn::new().with_dctn(dctn));
                _ = end.run(&QueryEqIn::new().with_eq_number(end.eq));
            }
        }
    }
}

fn restart(near: &mut End, far: &mut End) {
    near.restart(far);
    far.restart(near);
    far.receive(far.local(8192, 32 << 10));
}

fn act(near: &mut Side, far: &mut Side, step: &Step, known: &[u64]) {
    let function = near.end.function.clone();
    let (fabric, end) = (function.fabric(), &mut near.end);
    match step {
        Step::Post(post) => near.post(far, post, known),
        Step::PostAndRun(post) => {
            if end.state() != QpState::RTS {
                restart(end, &mut far.end);
            }
            near.post(far, post, known);
            fabric.run_until_idle();
        }
        Step::Ring { record, offset } => {
            record.iter().for_each(|&count| end.set_send_record(count.into()));
            let control: WqeCtrlSeg = end.read(end.block(end.producer.wrapping_sub(1)));
            end.write_uar(usize::from(offset % 512) * 8, &control.doorbell());
        }
        Step::Receive { count, len, changes } => {
            let buffer = changes.apply(end.local(8192, len.map_or(32 << 10, Length::get)), known);
            (0..=count % 8).for_each(|_| end.receive(buffer));
        }
        Step::Relink { index, changes } => {
            let at = end.rmp_wqe((index % 8).into());
            end.write(at, changes.apply(end.read::<WqeSrqNextSeg>(at), known).as_bytes());
        }
        Step::SetReceiveRecord(count) => end.set_receive_record((*count).into()),
        Step::Poll => _ = end.poll(),
        Step::Turn => _ = fabric.step(),
        Step::Wait => _ = fabric.skip_to_timer(),
        Step::Arm { sequence, solicited_only, changes } => {
            let arm = CqArm::new()
                .with_sequence(u2::new(sequence % 4))
                .with_solicited_only(*solicited_only);
            let doorbell = CqDoorbell::new()
                .with_cqn(end.cq)
                .with_arm(arm.with_consumer_index(u24::new(end.polled)));
            end.write_uar(
                UarPage::CQ_DOORBELL.byte_offset(),
                changes.apply(doorbell, known).as_bytes(),
            );
        }
        Step::ArmEvents { consumed, arms } => {
            let register = if *arms { UarPage::EQ_ARM } else { UarPage::EQ_UPDATE };
            let doorbell = EqDoorbell::new()
                .with_eqn(end.eq)
                .with_consumer_index((consumed % ENTRIES as u8).into());
            end.write_uar(register.byte_offset(), doorbell.as_bytes());
        }
        Step::Fault { fault, after, repeated, only_responses } => {
            let mut fault = match fault {
                Fault::Drop => LinkFault::drop(),
                Fault::Duplicate => LinkFault::duplicate(),
                Fault::Corrupt => LinkFault::corrupt(),
                Fault::Delay(time) => LinkFault::delay(Duration::from_millis((*time).into())),
            };
            fault = if *repeated { fault.one_in(u32::from(after % 3) + 1) } else { fault };
            fault = if *only_responses { fault.only_responses() } else { fault };
            function.add_link_fault(fault.after((after % 8).into()));
        }
        Step::Conditions { scrambled, adaptive, up } => {
            function.set_scrambled_messages(*scrambled);
            function.set_adaptive_routing(*adaptive);
            function.set_port_up(*up);
            function.clear_link_faults();
        }
        Step::Command(order) => near.order(order),
        Step::Restart => restart(end, &mut far.end),
    }
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let setup = input.queues.setup();
    let (fabric, a, b) = setup.pair();
    let mut sides = [a, b].map(|end| Side::new(end, setup.service));
    let known = sides.each_ref().map(Side::numbers).concat();
    for (side, step) in &input.steps.0 {
        let [near, far] = sides.get_disjoint_mut([usize::from(*side), usize::from(!side)]).unwrap();
        act(near, far, step, &known);
    }
    (0..16).for_each(|_| _ = fabric.skip_to_timer());
    sides.iter().for_each(|side| model::check(&side.end));
});
