//! Reads what `mlx5 sim serve --record` wrote, and says who sent each command and for what.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;

use mlx5_prm::reflect::{self, Kind, LayoutInfo};
use mlx5_prm::zerocopy::FromBytes;
use mlx5_prm::{
    AccessMode, AccessRegisterIn, AccessRegisterOp, CommandIn, CommandOpcode as Op, CommandOut,
    CommandStatus, CreateCqIn, CreateMkeyIn, CreateQpIn, CreateRmpIn, Layout, ModifyCqIn,
    ModifyCqOp, NodeDescReg, RegisterId, ServiceType,
};
use serde_json::{Value, json};

/// A command that the model accepted.
pub(crate) struct Command {
    /// `kernel`, `libmlx5`, `ucx`, or for our driver `devx` or `vfio`.
    pub(crate) sender: String,
    /// The opcode, and what tells its uses apart, as in `CREATE_QP DCI`.
    pub(crate) purpose: String,
    /// The fields that are not zero, by path.
    pub(crate) fields: BTreeMap<String, u128>,
}

fn start<L: Layout>(bytes: &[u8]) -> L {
    let mut padded = bytes.to_vec();
    padded.resize(size_of::<L>(), 0);
    FromBytes::read_from_bytes(&padded).unwrap()
}

/// The guest's `speaker` writes a name to the node description before it starts a program.
fn new_speaker(input: &[u8]) -> Option<String> {
    let access: AccessRegisterIn = start(input);
    let marks = (access.opcode(), access.op_mod(), access.register_id())
        == (Op::ACCESS_REG, AccessRegisterOp::WRITE, RegisterId::NODE_DESC);
    marks.then(|| {
        let text = start::<NodeDescReg>(&input[AccessRegisterIn::BYTES..]).to_array();
        text.iter()
            .take_while(|byte| byte.is_ascii_alphanumeric())
            .map(|&byte| char::from(byte))
            .collect()
    })
}

pub(crate) fn read(logs: &Path, scenario: &str, link: &str) -> Vec<Command> {
    let path = logs.join(format!("{scenario}-{link}/commands"));
    let text =
        fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    let mut lines = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    assert_eq!(lines.next(), Some(json!({"format": "mlx5-commands", "version": 1})));

    let mut commands = Vec::new();
    let mut speaker = String::from("nobody");
    let mut services = HashMap::<_, ServiceType>::new();
    for line in lines {
        let function = line["function"].as_u64().unwrap();
        let [input, output] =
            ["input", "output"].map(|key| hex::decode(line[key].as_str().unwrap()).unwrap());
        let (head, answer): (CommandIn, CommandOut) = (start(&input), start(&output));
        speaker = new_speaker(&input).unwrap_or(speaker);
        if answer.status() != CommandStatus::OK {
            continue;
        }
        let opcode = head.opcode();
        let detail = match opcode {
            Op::CREATE_QP => {
                let service = start::<CreateQpIn>(&input).qpc().st();
                services.insert((function, answer.object_id()), service);
                service.to_string()
            }
            Op::RST2INIT_QP
            | Op::INIT2INIT_QP
            | Op::INIT2RTR_QP
            | Op::RTR2RTS_QP
            | Op::RTS2RTS_QP => services[&(function, head.object_id())].to_string(),
            Op::CREATE_MKEY => {
                match start::<CreateMkeyIn>(&input).memory_key_mkey_entry().access_mode() {
                    AccessMode::KLM | AccessMode::KSM => "indirect".into(),
                    mode => mode.to_string(),
                }
            }
            Op::CREATE_CQ if start::<CreateCqIn>(&input).cq_context().cqe_comp_en() => {
                "compressed".into()
            }
            Op::MODIFY_CQ if start::<ModifyCqIn>(&input).operation() == ModifyCqOp::MODIFY => {
                "moderation".into()
            }
            Op::CREATE_RMP => start::<CreateRmpIn>(&input).ctx().wq().wq_type().to_string(),
            Op::ACCESS_REG => start::<AccessRegisterIn>(&input).register_id().to_string(),
            Op::SET_HCA_CAP | Op::MANAGE_PAGES => head.op_mod().to_string(),
            _ => String::new(),
        };
        let sender = match (scenario, function, head.uid()) {
            // In that scenario our driver has the second function to itself.
            ("vfio", 1, _) => "vfio",
            ("vfio", ..) => "nobody",
            (.., 0 | u16::MAX) => "kernel",
            _ => &speaker,
        };
        if sender != "nobody" {
            let purpose = format!("{opcode} {detail}").trim_end().into();
            commands.push(Command {
                sender: sender.into(),
                purpose,
                fields: fields(opcode, &input),
            });
        }
    }
    commands
}

/// Every field that is set, and under the name `unnamed_at_0x..` every dword with other bits set.
fn fields(opcode: Op, input: &[u8]) -> BTreeMap<String, u128> {
    let layout = reflect::command(opcode).map_or(CommandIn::INFO, |command| command.input());
    let mut rest = input.to_vec();
    rest.resize(layout.bits() / 8, 0);
    // DEVX puts its user's id in every command, even where the header has no field for it.
    if layout.fields().iter().all(|field| field.name() != "uid") {
        rest[CommandIn::UID.byte_offset()..][..size_of::<u16>()].fill(0);
    }
    let mut found = BTreeMap::new();
    take_fields(layout, 0, "", &mut rest, &mut found);
    for (index, dword) in rest.as_chunks().0.iter().enumerate() {
        found.insert(format!("unnamed_at_{:#x}", index * 32), u32::from_be_bytes(*dword).into());
    }
    found.retain(|_, value| *value != 0);
    found
}

/// Moves the fields of a layout at bit `base` from `bytes` to `found`.
fn take_fields(
    layout: &LayoutInfo,
    base: usize,
    prefix: &str,
    bytes: &mut [u8],
    found: &mut BTreeMap<String, u128>,
) {
    for field in layout.fields().iter().filter(|field| !field.is_alias() && field.count() > 0) {
        let (path, first) = (format!("{prefix}{}", field.name()), base + field.bit_offset());
        if let (Kind::Layout(inner), 1) = (field.kind(), field.count()) {
            take_fields(inner, first, &format!("{path}."), bytes, found);
            continue;
        }
        // What is wider than the number is folded into it.
        let value = (first..first + field.count() * field.bit_width()).fold(0u128, |value, bit| {
            let (byte, mask) = (&mut bytes[bit / 8], 0x80 >> (bit % 8));
            let set = *byte & mask != 0;
            *byte &= !mask;
            value.rotate_left(1) | u128::from(set)
        });
        found.insert(path, value);
    }
}
