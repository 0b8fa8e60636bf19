//! Posts WQEs, each a valid one with some bytes changed, to two connected QPs of the model.
//!
//! The input is a byte that picks the kind of queue, then for each action a byte whose top bit
//! picks the end and whose rest picks the action, and the action's own bytes.

#![no_main]

mod model;

use std::time::Duration;

use arbitrary::{Result, Unstructured};
use mlx5_prm::{WqeOpcode as Op, *};
use mlx5_sim::LinkFault;
use mlx5_testkit::end::{End, Wqe};

struct Side {
    end: End,
    /// How the other end names this one in its WQEs, if it must.
    vector: Option<WqeAv>,
    /// A free key that a UMR can fill.
    blank: u32,
}

impl Side {
    fn new(mut end: End, service: ServiceType) -> Self {
        model::narrow(&mut end);
        let vector = match service {
            ServiceType::UD => Some(end.vector()),
            ServiceType::DCI => Some(end.vector().with_dqp_dct(end.create_dct(1)).with_dc_key(1)),
            _ => None,
        };
        Self { vector, blank: end.blank_key(|mkc| mkc), end }
    }

    fn template(&self, far: &Self, choice: u8, len: u32) -> Wqe {
        let (local, remote) = (self.end.local(0, len), far.end.remote(0));
        let start = |opcode| far.vector.into_iter().fold(Wqe::new(opcode), Wqe::with);
        let word = self.end.local(8, 8);
        match choice {
            0 => start(Op::SEND).with(local),
            1 => start(Op::SEND_IMM).inline(&[1; 28]).with(local),
            2 => start(Op::RDMA_WRITE).with(remote).with(local),
            3 => start(Op::RDMA_WRITE_IMM).with(remote).with(local).with(word),
            4 => start(Op::RDMA_READ).with(remote).with(word).with(local),
            5 => start(Op::ATOMIC_CS).with(remote).with(WqeAtomicSeg::new()).with(word),
            6 => (start(Op::ATOMIC_MASKED_FA).with(remote).with(WqeMaskedFa32Seg::new()))
                .with(self.end.local(8, 4))
                .edit(|control| control.with_opmod(MaskedAtomicSize::BYTES_4.raw())),
            7 => self.end.bind(self.blank, self.end.key, 4),
            8 => start(Op::RDMA_WRITE).with(WqeRaddrSeg::new().with_rkey(far.blank)).with(word),
            _ => start(Op::SEND_INVAL).edit(|control| control.with_imm(far.blank)),
        }
    }
}

/// Changes up to seven of the `len` bytes that `place` gives the addresses of.
fn damage(
    end: &End,
    len: u8,
    place: impl Fn(u8) -> u64,
    data: &mut Unstructured<'_>,
) -> Result<()> {
    for _ in 0..data.arbitrary::<u8>()? % 8 {
        end.write(place(data.arbitrary::<u8>()? % len), &[data.arbitrary()?]);
    }
    Ok(())
}

fn act(near: &mut Side, far: &mut Side, action: u8, data: &mut Unstructured<'_>) -> Result<()> {
    let fabric = near.end.function.fabric().clone();
    let amount: u8 = data.arbitrary()?;
    let len = u32::from(amount).pow(2) / 8 + 1;
    match action {
        0..10 => {
            let (wqe, first) = (near.template(far, action, len), near.end.producer);
            let end = &mut near.end;
            let control = end.place(wqe);
            let place =
                |at: u8| end.block(first.wrapping_add((at / 64).into())) + u64::from(at % 64);
            damage(end, control.wqe_bytes() as u8, place, data)?;
            end.set_send_record(end.producer);
            end.ring(end.read(end.block(first)));
        }
        10 => near.end.receive(near.end.local(8192, len)),
        11 => near.end.receive(data.arbitrary()?),
        12 => damage(&near.end, 255, |at| near.end.rmp_wqe(0) + u64::from(at), data)?,
        13 => near.end.set_receive_record(amount.into()),
        14 => _ = near.end.poll(),
        15 => _ = fabric.step(),
        16 => _ = fabric.skip_to_timer(),
        17 => near.end.function.set_scrambled_messages(amount % 2 == 1),
        19 => {
            near.end.restart(&far.end);
            far.end.restart(&near.end);
        }
        _ => {
            let late = LinkFault::delay(Duration::from_millis(len.into()));
            let fault = *data.choose(&[LinkFault::drop(), LinkFault::duplicate(), late])?;
            near.end.function.add_link_fault(fault.after((amount % 8).into()));
        }
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&kind, bytes)) = bytes.split_first() else { return };
    let setup = model::SETUPS[usize::from(kind) % model::SETUPS.len()];
    let (fabric, a, b) = setup.pair();
    let mut sides = [a, b].map(|end| Side::new(end, setup.service));
    let mut data = Unstructured::new(bytes);
    while let Ok(&[byte]) = data.bytes(1) {
        let side = usize::from(byte >> 7);
        let [near, far] = sides.get_disjoint_mut([side, 1 - side]).unwrap();
        let _ = act(near, far, byte % 128 % 20, &mut data);
    }
    (0..16).for_each(|_| _ = fabric.skip_to_timer());
    sides.iter().for_each(|side| model::check(&side.end));
});
