//! Sends the model's firmware a series of commands, each a valid one with some fields changed, and
//! writes to its registers between them.

#![no_main]

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, channel};

use arbitrary::Arbitrary;
use mlx5_fuzz::{Changes, Steps, leaves, pick, set};
use mlx5_prm::reflect::{self, Kind, LayoutInfo};
use mlx5_prm::zerocopy::{FromBytes, IntoBytes};
use mlx5_prm::{CommandOpcode as Op, *};
use mlx5_sim::{CommandFault, LinkLayer, Profile, Record};
use mlx5_testkit::host::{self, MAILBOXES, PAGE};
use mlx5_testkit::scene::{Scene, UMEM, log};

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

#[derive(Debug, Arbitrary)]
struct Input {
    is_old: bool,
    is_ethernet: bool,
    steps: Steps<Step>,
}

#[derive(Debug, Arbitrary)]
enum Step {
    /// Any declared command. Its fields name the newest objects.
    Declared(u8, Damage),
    /// Four of those, undamaged, as most need others before them.
    Several([u8; 4]),
    /// A command that has more to it than that.
    Prepared(Prepared, Damage),
    /// A new QP, taken as far towards ready as `transitions` says. The last command is damaged.
    Connect {
        queue: Queue,
        transitions: u8,
        damage: Damage,
    },
    Register {
        choice: u8,
        writes: bool,
        changes: Changes,
    },
    Door(Door),
}

#[derive(Debug, Default, Arbitrary)]
struct Damage {
    changes: Changes,
    rare: Option<Option<Rare>>,
}

#[derive(Debug, Arbitrary)]
enum Rare {
    ShortInput(u16),
    ShortOutput(u16),
    Byte(u16, u8),
    /// It comes from the newest user context.
    User,
}

#[derive(Debug, Clone, Copy, Arbitrary)]
enum Queue {
    Rc,
    Ud,
    Dc,
    Shared,
    PerMessage,
}

#[derive(Debug, Arbitrary)]
enum Prepared {
    List,
    Striding,
    Dct,
    Cq,
    Eq,
    Umem,
    Key,
    IndirectKey,
    Address,
    Capabilities,
    GivePages,
    TakePages,
}

/// What goes past the command queue, or breaks it.
#[derive(Debug, Arbitrary)]
enum Door {
    Config { offset: u8, bytes: [u8; 4], len: u8 },
    Segment { field: u8, value: u32 },
    Entry(Changes),
    Mailbox(Changes),
    Stall,
    Refuse,
    Resume,
    FailHealth,
    Unplug,
    Reset,
}

struct Run {
    scene: Scene,
    /// The output of each command, and whether it is a refusal. Memory could not be trusted for
    /// this, as a queue may be put on top of the mailboxes.
    answers: Receiver<(Vec<u8>, bool)>,
    /// Every number given out, with the command that made it.
    made: Vec<(Op, u24)>,
    /// What to put in a field of this name: mostly the newest number that an output gave under it.
    values: BTreeMap<&'static str, u64>,
    path: Ads,
    address: SetRoceAddressIn,
    capabilities: SetHcaCapIn,
    is_broken: bool,
}

impl Run {
    fn new(input: &Input) -> Self {
        let profile = if input.is_old { Profile::cx5() } else { Profile::cx8() };
        let link = if input.is_ethernet { LinkLayer::Ethernet } else { LinkLayer::InfiniBand };
        let scene = Scene::new(profile.with_link_layer(link));
        let (path, address) = (scene.path(), scene.roce_address());
        let capabilities = SetHcaCapIn::new()
            .with_capability(*scene.run(&QueryHcaCapIn::new()).unwrap().capability());
        let (sender, answers) = channel();
        scene.function.set_trace(move |record| {
            if let Record::Command { output, refusal, .. } = record {
                sender.send((output.to_vec(), refusal.is_some())).unwrap();
            }
        });
        let made = vec![
            (Op::ALLOC_PD, scene.pd),
            (Op::ALLOC_UAR, scene.uar),
            (Op::CREATE_EQ, scene.eq.into()),
            (Op::CREATE_UMEM, u24::new(scene.umem)),
            (Op::CREATE_CQ, scene.cq),
        ];
        let mut values = BTreeMap::from_iter(
            ["pd", "uar", "eq_number", "umem_id", "cqn"]
                .into_iter()
                .zip(made.iter().map(|(_, number)| u64::from(*number))),
        );
        values.extend(
            ["port", "port_num", "local_port", "vhca_port_num", "tis_lst_sz", "rqt_max_size"]
                .map(|name| (name, 1)),
        );
        Self { scene, answers, made, values, path, address, capabilities, is_broken: false }
    }

    fn newest(&self, name: &str) -> u24 {
        u24::extract_u64(self.values.get(name).copied().unwrap_or(0), 0)
    }

    fn numbers(&self) -> Vec<u64> {
        self.made.iter().map(|&(_, number)| number.into()).chain([self.scene.memory]).collect()
    }

    fn send(&mut self, input: &[u8], output_len: usize) {
        let before = self.scene.function.objects();
        self.scene.submit(self.scene.prepare(input, output_len));
        let Some((output, refused)) = self.answers.try_iter().last() else { return };
        let after = self.scene.function.objects();
        assert!(!refused || after == before, "a refused command changed the objects");
        let total =
            |objects: &[(&str, usize)]| objects.iter().map(|(_, count)| count).sum::<usize>();
        let opcode = CommandIn::read_from_prefix(input).unwrap().0.opcode();
        if total(&after) > total(&before)
            && let Some(command) = reflect::command(opcode)
        {
            self.made.push((opcode, CommandOut::read_from_prefix(&output).unwrap().0.object_id()));
            for field in command
                .output()
                .fields()
                .iter()
                .filter(|it| !["status", "syndrome"].contains(&it.name()))
            {
                self.values.extend(field.read(&output).map(|value| (field.name(), value)));
            }
        }
    }

    fn damaged(&mut self, mut input: Vec<u8>, damage: &Damage) {
        let opcode = CommandIn::read_from_prefix(&input).unwrap().0.opcode();
        let command = reflect::command(opcode).unwrap();
        let mut output_len = command.output().bits() / 8 + 512;
        input.extend(host::list(&[self.scene.memory; 16]));
        damage.changes.apply_to(command.input(), &mut input, &self.numbers());
        match damage.rare.as_ref().and_then(Option::as_ref) {
            Some(Rare::ShortInput(len)) => {
                input.truncate(CommandIn::BYTES + usize::from(*len) % input.len())
            }
            Some(Rare::ShortOutput(len)) => {
                output_len = CommandOut::BYTES + usize::from(*len) % output_len
            }
            Some(Rare::Byte(at, byte)) => {
                let at = usize::from(*at) % input.len();
                input[at] = *byte;
            }
            Some(Rare::User) => _ = CommandIn::UID.write(&mut input, self.newest("uid").into()),
            None => {}
        }
        self.send(&input, output_len);
    }

    /// Gives each field the value that goes by its name, and each work queue a valid ring.
    fn fill(&self, layout: &'static LayoutInfo, bytes: &mut [u8]) {
        for field in layout.fields() {
            let Kind::Layout(inner) = field.kind() else { continue };
            let Some(place) =
                bytes.get_mut(field.byte_offset()..).and_then(|it| it.get_mut(..inner.bits() / 8))
            else {
                continue;
            };
            match inner.name() {
                "wq" => place.copy_from_slice(self.scene.rmp(WqType::CYCLIC).ctx().wq().as_bytes()),
                _ => self.fill(inner, place),
            }
        }
        for field in layout.fields().iter().filter(|field| field.name() != "uid") {
            let name = match field.name() {
                "tis_num_0" => "tisn",
                "inline_rqn" => "rqn",
                "indirect_table" => "rqtn",
                name => name,
            };
            self.values.get(name).into_iter().for_each(|&value| set((0, field), bytes, value));
        }
    }

    fn declared(&self, choice: u8) -> Vec<u8> {
        let command = pick(COMMANDS, choice).unwrap();
        let mut bytes = CommandIn::new().with_opcode(command.opcode()).as_bytes().to_vec();
        bytes.resize(command.input().bits() / 8, 0);
        self.fill(command.input(), &mut bytes);
        bytes
    }

    fn prepared(&self, which: &Prepared) -> Vec<u8> {
        let scene = &self.scene;
        let pages =
            |op| ManagePagesIn::new().with_op_mod(op).with_input_num_entries(1).as_bytes().into();
        match which {
            Prepared::List => scene.rmp(WqType::LINKED_LIST).as_bytes().into(),
            Prepared::Striding => scene.rmp(WqType::LINKED_LIST_STRIDING).as_bytes().into(),
            Prepared::Dct => scene.dct(self.newest("rmpn")).as_bytes().into(),
            Prepared::Cq => scene.cq().as_bytes().into(),
            Prepared::Eq => scene.eq(0).as_bytes().into(),
            Prepared::Umem => {
                let umem = Umem::new().with_log_page_size(log(UMEM / PAGE)).with_num_of_mtt(1);
                let page = Mtt::new().with_ptag(scene.memory).with_rd_en(true).with_wr_en(true);
                [CreateUmemIn::new().with_umem(umem).as_bytes(), page.as_bytes()].concat()
            }
            Prepared::Key => scene.key().as_bytes().into(),
            Prepared::IndirectKey => {
                let mut command = scene
                    .key()
                    .with_mkey_umem_valid(false)
                    .with_translations_octword_actual_size(4);
                let mkc = command.memory_key_mkey_entry_mut();
                *mkc = mkc.with_access_mode(AccessMode::KLM).with_translations_octword_size(4);
                command.as_bytes().into()
            }
            Prepared::Address => self.address.as_bytes().into(),
            Prepared::Capabilities => self.capabilities.as_bytes().into(),
            Prepared::GivePages => pages(ManagePagesOp::GIVE),
            Prepared::TakePages => pages(ManagePagesOp::TAKE),
        }
    }

    fn connect(&mut self, queue: Queue, transitions: u8, damage: &Damage) {
        let rc = self.scene.qp(ServiceType::RC);
        let shared = rc
            .with_qpc(rc.qpc().with_rq_type(RqType::SRQ).with_srqn_rmpn_xrqn(self.newest("rmpn")));
        let per_message = (QpcExt::new()
            .with_receive_send_cqe_granularity(CqeGranularity::PER_MESSAGE))
        .with_max_receive_send_message_size(Strides::new(8));
        let ready = Qpc::new().with_mtu(Mtu::BYTES_1024).with_primary_address_path(self.path);
        let none = Damage::default();
        for step in 0..=transitions % 4 {
            let (scene, qpn) = (&self.scene, self.newest("qpn"));
            let input = match (step, queue) {
                (0, Queue::Rc) => rc.as_bytes().into(),
                (0, Queue::Ud) => scene.qp(ServiceType::UD).as_bytes().into(),
                (0, Queue::Dc) => scene.qp(ServiceType::DCI).as_bytes().into(),
                (0, Queue::Shared) => shared.as_bytes().into(),
                (0, Queue::PerMessage) => {
                    [shared.with_qpc_ext(true).as_bytes(), per_message.as_bytes()].concat()
                }
                (1, _) => scene.to_init(qpn).as_bytes().into(),
                (2, _) => Init2rtrQpIn::new().with_qpn(qpn).with_qpc(ready).as_bytes().into(),
                _ => scene.to_rts(qpn).as_bytes().into(),
            };
            self.damaged(input, if step == transitions % 4 { damage } else { &none });
        }
    }

    fn register(&mut self, choice: u8, writes: bool, changes: &Changes) {
        let registers = [
            (RegisterId::PMTU, PmtuReg::INFO),
            (RegisterId::PAOS, PaosReg::INFO),
            (RegisterId::PTYS, PtysReg::INFO),
            (RegisterId::PVLC, PvlcReg::INFO),
            (RegisterId::PPCNT, PpcntReg::INFO),
            (RegisterId::NODE_DESC, NodeDescReg::INFO),
            (RegisterId::HOST_ENDIANNESS, RegisterHostEndianness::INFO),
        ];
        let (id, layout) = *pick(&registers, choice).unwrap();
        let mut register = vec![0; layout.bits() / 8];
        self.fill(layout, &mut register);
        changes.apply_to(layout, &mut register, &[]);
        let op = if writes { AccessRegisterOp::WRITE } else { AccessRegisterOp::READ };
        let command = AccessRegisterIn::new().with_op_mod(op).with_register_id(id);
        self.send(
            &[command.as_bytes(), &register].concat(),
            AccessRegisterOut::BYTES + register.len(),
        );
    }

    fn door(&mut self, door: &Door) {
        let (scene, function) = (&self.scene, &self.scene.function);
        let entry = || scene.prepare(QueryQpIn::new().as_bytes(), QueryQpOut::BYTES);
        match door {
            Door::Config { offset, bytes, len } => {
                function.config_write((*offset).into(), &bytes[..usize::from(len % 5)]);
                function.config_read((*offset).into(), &mut [0; 4]);
            }
            Door::Segment { field, value } => {
                let (offset, field) = *pick(&leaves(InitialSeg::INFO), *field).unwrap();
                let offset = (offset + field.dword_offset()) as u64;
                scene.bar_write(offset, &value.to_be_bytes());
                function.bar_read(offset, &mut [0; 4]);
            }
            Door::Entry(changes) => _ = scene.submit(changes.apply(entry(), &[scene.memory])),
            Door::Mailbox(changes) => {
                let entry = entry();
                scene.write(
                    MAILBOXES,
                    changes.apply(scene.read::<CmdIfBox>(MAILBOXES), &[MAILBOXES]).as_bytes(),
                );
                scene.submit(entry);
            }
            Door::Stall => function.add_command_fault(CommandFault::stall()),
            Door::Refuse => {
                function.add_command_fault(CommandFault::refuse(CommandStatus::NO_RESOURCES))
            }
            Door::Resume => function.resume_commands(),
            Door::FailHealth => function.fail_health(HealthSyndrome::FW_INTERNAL_ERR),
            Door::Unplug => function.unplug(),
            Door::Reset => {
                function.reset();
                scene.give_queue();
            }
        }
        self.answers.try_iter().for_each(drop);
        self.is_broken = true;
    }

    /// Whatever the commands were, the driver can take its objects apart again, dependants first.
    fn unmake(&mut self) {
        let ours = |(name, _): &(&str, usize)| KINDS.iter().any(|(kind, ..)| kind == name);
        if self.is_broken || !self.scene.function.objects().iter().all(ours) {
            return;
        }
        for (_, make, unmake) in KINDS {
            for (_, number) in self.made.clone().into_iter().filter(|(by, _)| *by == make) {
                let command = CommandIn::new().with_object_id(number);
                if make == Op::CREATE_DCT {
                    self.send(command.with_opcode(Op::DRAIN_DCT).as_bytes(), CommandOut::BYTES);
                }
                self.send(command.with_opcode(unmake).as_bytes(), CommandOut::BYTES);
            }
        }
        assert_eq!(self.scene.function.objects(), []);
    }
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let mut run = Run::new(&input);
    for step in &input.steps.0 {
        match step {
            Step::Declared(choice, damage) => run.damaged(run.declared(*choice), damage),
            Step::Several(choices) => {
                choices
                    .iter()
                    .for_each(|&choice| run.damaged(run.declared(choice), &Damage::default()));
            }
            Step::Prepared(which, damage) => run.damaged(run.prepared(which), damage),
            Step::Connect { queue, transitions, damage } => {
                run.connect(*queue, *transitions, damage)
            }
            Step::Register { choice, writes, changes } => run.register(*choice, *writes, changes),
            Step::Door(door) => run.door(door),
        }
    }
    run.unmake();
});
