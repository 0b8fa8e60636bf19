//! Sends the model's firmware a series of commands, each a valid one with some fields changed.
//!
//! The input is a byte that picks the card, then for each command a byte that picks it and a byte
//! that counts its changes.

#![no_main]

use std::sync::mpsc::{Receiver, channel};

use arbitrary::{Result, Unstructured};
use mlx5_prm::reflect::{self, Kind, LayoutInfo};
use mlx5_prm::zerocopy::{FromBytes, IntoBytes};
use mlx5_prm::{CommandOpcode as Op, *};
use mlx5_sim::{LinkLayer, Profile, Record};
use mlx5_testkit::host;
use mlx5_testkit::scene::Scene;

/// Each kind of object that the driver uses, with the commands that make and unmake it.
const KINDS: [(&str, Op, Op); 9] = [
    ("QP", Op::CREATE_QP, Op::DESTROY_QP),
    ("DCT", Op::CREATE_DCT, Op::DESTROY_DCT),
    ("memory key", Op::CREATE_MKEY, Op::DESTROY_MKEY),
    ("RMP", Op::CREATE_RMP, Op::DESTROY_RMP),
    ("CQ", Op::CREATE_CQ, Op::DESTROY_CQ),
    ("EQ", Op::CREATE_EQ, Op::DESTROY_EQ),
    ("umem", Op::CREATE_UMEM, Op::DESTROY_UMEM),
    ("PD", Op::ALLOC_PD, Op::DEALLOC_PD),
    ("UAR", Op::ALLOC_UAR, Op::DEALLOC_UAR),
];

struct Run {
    scene: Scene,
    /// The head of each answer, and whether it is a refusal. Memory could not be trusted for this,
    /// as a queue may be put on top of the mailboxes.
    answers: Receiver<(CommandOut, bool)>,
    /// Every number given out, with the command that made it.
    made: Vec<(Op, u24)>,
}

impl Run {
    fn new(card: u8) -> Self {
        let profile = if card & 1 == 0 { Profile::cx8() } else { Profile::cx5() };
        let link = if card & 2 == 0 { LinkLayer::InfiniBand } else { LinkLayer::Ethernet };
        let scene = Scene::new(profile.with_link_layer(link));
        let (sender, answers) = channel();
        scene.function.set_trace(move |record| {
            assert!(!record.to_string().is_empty());
            if let Record::Command { output, refusal, .. } = record {
                let head = CommandOut::read_from_prefix(output).unwrap_or_default().0;
                sender.send((head, refusal.is_some())).unwrap();
            }
        });
        let made = vec![
            (Op::ALLOC_PD, scene.pd),
            (Op::ALLOC_UAR, scene.uar),
            (Op::CREATE_EQ, scene.eq.into()),
            (Op::CREATE_UMEM, u24::new(scene.umem)),
            (Op::CREATE_CQ, scene.cq),
        ];
        Self { scene, answers, made }
    }

    fn send(&mut self, input: &[u8], output_len: usize) {
        let before = self.scene.function.objects();
        self.scene.submit(self.scene.prepare(input, output_len));
        let Some((answer, refused)) = self.answers.try_iter().last() else { return };
        let after = self.scene.function.objects();
        assert!(!refused || after == before, "a refused command changed the objects");
        let total =
            |objects: &[(&str, usize)]| objects.iter().map(|(_, count)| count).sum::<usize>();
        if total(&after) > total(&before) {
            self.made
                .push((CommandIn::read_from_prefix(input).unwrap().0.opcode(), answer.object_id()));
        }
    }

    fn newest(&self, opcode: Op) -> u24 {
        self.made.iter().rfind(|(by, _)| *by == opcode).map_or(u24::new(0), |&(_, number)| number)
    }

    /// A valid command for the newest objects or, for most choices, a declared one left blank.
    fn template(&self, choice: u8, path: Ads) -> Vec<u8> {
        let (scene, qp, rmp) =
            (&self.scene, self.newest(Op::CREATE_QP), self.newest(Op::CREATE_RMP));
        let rc = scene.qp(ServiceType::RC);
        let shared = rc.with_qpc(rc.qpc().with_rq_type(RqType::SRQ).with_srqn_rmpn_xrqn(rmp));
        let per_message = QpcExt::new()
            .with_receive_send_cqe_granularity(CqeGranularity::PER_MESSAGE)
            .with_max_receive_send_message_size(Strides::new(8));
        let ready = Qpc::new().with_mtu(Mtu::BYTES_1024).with_primary_address_path(path);
        match choice {
            0 => rc.as_bytes().into(),
            1 => scene.qp(ServiceType::UD).as_bytes().into(),
            2 => scene.qp(ServiceType::DCI).as_bytes().into(),
            3 => scene.to_init(qp).as_bytes().into(),
            4 => Init2rtrQpIn::new().with_qpn(qp).with_qpc(ready).as_bytes().into(),
            5 => scene.to_rts(qp).as_bytes().into(),
            6 => scene.rmp(WqType::LINKED_LIST).as_bytes().into(),
            7 => shared.as_bytes().into(),
            8 => scene.rmp(WqType::LINKED_LIST_STRIDING).as_bytes().into(),
            9 => [shared.with_qpc_ext(true).as_bytes(), per_message.as_bytes()].concat(),
            10 => scene.dct(rmp).as_bytes().into(),
            11 => scene.cq().as_bytes().into(),
            12 => scene.key().as_bytes().into(),
            13 => scene.eq(0).as_bytes().into(),
            _ => {
                let command = &COMMANDS[usize::from(choice) % COMMANDS.len()];
                let mut blank = CommandIn::new().with_opcode(command.opcode()).as_bytes().to_vec();
                blank.resize(command.input().bits() / 8, 0);
                blank
            }
        }
    }

    /// Sets a field, at any depth, to a number in use or to anything.
    fn change(
        &self,
        layout: &LayoutInfo,
        bytes: &mut [u8],
        data: &mut Unstructured<'_>,
    ) -> Result<()> {
        let field = data.choose(layout.fields())?;
        if let Kind::Layout(inner) = field.kind() {
            return self.change(
                inner,
                bytes.get_mut(field.byte_offset()..).unwrap_or_default(),
                data,
            );
        }
        let value = match data.int_in_range(0..=3)? {
            0 => data.choose(&self.made)?.1.into(),
            1 => data.arbitrary::<u8>()?.into(),
            2 => u64::MAX - u64::from(data.arbitrary::<u8>()?),
            _ => data.arbitrary()?,
        };
        let _ = field.write(bytes, value & u64::MAX >> 64_usize.saturating_sub(field.bit_width()));
        Ok(())
    }

    fn play(&mut self, data: &mut Unstructured<'_>) -> Result<()> {
        let path = self.scene.path();
        while !data.is_empty() {
            let mut input = self.template(data.arbitrary()?, path);
            let command =
                reflect::command(CommandIn::read_from_prefix(&input).unwrap().0.opcode()).unwrap();
            let mut output_len = command.output().bits() / 8 + 256;
            input.extend(host::list(&[self.scene.memory; 8]));
            for _ in 0..data.arbitrary::<u8>()? % 16 {
                match data.int_in_range(0..=15)? {
                    0 => input.truncate(data.int_in_range(CommandIn::BYTES..=input.len())?),
                    1 => output_len = data.int_in_range(CommandOut::BYTES..=output_len)?,
                    2..=4 => {
                        let at = data.choose_index(input.len())?;
                        input[at] = data.arbitrary()?;
                    }
                    _ => self.change(command.input(), &mut input, data)?,
                }
            }
            self.send(&input, output_len);
        }
        Ok(())
    }

    /// Whatever happened, the driver can take its objects apart again, dependants first.
    fn unmake(&mut self) {
        let ours = |(name, _): &(&str, usize)| KINDS.iter().any(|(kind, ..)| kind == name);
        if !self.scene.function.objects().iter().all(ours) {
            return;
        }
        for (_, make, unmake) in KINDS {
            for (_, number) in self.made.clone().into_iter().filter(|(by, _)| *by == make) {
                let command = CommandIn::new().with_object_id(number);
                self.send(command.with_opcode(Op::DRAIN_DCT).as_bytes(), CommandOut::BYTES);
                self.send(command.with_opcode(unmake).as_bytes(), CommandOut::BYTES);
            }
        }
        assert_eq!(self.scene.function.objects(), []);
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&card, bytes)) = bytes.split_first() else { return };
    let mut run = Run::new(card);
    let _ = run.play(&mut Unstructured::new(bytes));
    run.unmake();
});
