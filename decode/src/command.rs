//! Firmware commands: traced mailboxes, and reports of failure.

use std::fmt::{self, Display, Formatter};

use mlx5_codegen::{Layout, Schema};
use mlx5_prm::explain::CommandFailure;
use mlx5_prm::{
    CmdIfBox, CmdQueueEntry, CommandIn, CommandOpcode, CommandOut, CommandStatus, CommandTransport,
    DeliveryStatus, Enum,
};

use crate::errno;
use crate::failure::{Explanation, Failure, NO_ANSWER};
use crate::fields::{Fields, Notes, known};
use crate::rows::ROW_BYTES;

/// What the kernel's header line says of a dump.
#[derive(Clone, Debug)]
pub(crate) struct Heading {
    pub(crate) opcode: Option<CommandOpcode>,
    /// The kernel's name for the opcode, in lower case.
    pub(crate) name: String,
    pub(crate) is_output: bool,
    /// The rows are a queue entry and whole mailboxes, not only the data in them.
    pub(crate) is_entry: bool,
}

impl Heading {
    /// For rows that have lost their header line.
    pub(crate) fn infer(first_row: [u8; ROW_BYTES]) -> Self {
        let mut entry = [0; CmdQueueEntry::BYTES];
        entry[..ROW_BYTES].copy_from_slice(&first_row);
        let (entry, input) = (CmdQueueEntry::from_array(entry), CommandIn::from_array(first_row));
        Self {
            opcode: None,
            name: String::new(),
            // An output has its status where the opcode would be, and its syndrome over the tunnel.
            is_output: input.opcode().raw() == 0 || input.vhca_tunnel_id() != 0,
            is_entry: entry.r#type() == CommandTransport::PCIE && entry.input_length().get() != 0,
        }
    }
}

/// A command's input or output.
#[derive(Debug)]
pub(crate) struct Mailbox {
    heading: Heading,
    head: [u8; CommandIn::BYTES],
    pub(crate) bytes: Vec<u8>,
}

impl Mailbox {
    /// `None` if too few rows are there.
    pub(crate) fn parse(mut heading: Heading, rows: Vec<u8>, notes: &mut Notes) -> Option<Self> {
        let bytes = if heading.is_entry { unpack(&mut heading, &rows, notes)? } else { rows };
        let head = *bytes.first_chunk()?;
        if !heading.is_output {
            let opcode = CommandIn::from_array(head).opcode();
            if let Some(named) = heading.opcode.replace(opcode).filter(|named| *named != opcode) {
                notes.push(format!("the header line names another command, {named}").into());
                heading.name.clear();
            }
        }
        Some(Self { heading, head, bytes })
    }

    pub(crate) fn direction(&self) -> &'static str {
        if self.heading.is_output { "out" } else { "in" }
    }

    /// A C header declares no commands, but names their layouts after them.
    pub(crate) fn layout<'a>(&self, schema: &'a Schema) -> Option<&'a Layout> {
        let opcode = self.heading.opcode?;
        let declared = schema.commands().iter().filter(|command| command.opcode == opcode.raw());
        let declared = declared.filter_map(|command| {
            schema.layout(if self.heading.is_output { &command.output } else { &command.input })
        });
        let named = |name: &str| schema.layout(&format!("{name}_{}", self.direction()));
        declared
            .min_by_key(|layout| layout.bits)
            .or_else(|| named(&self.heading.name))
            .or_else(|| named(&opcode.variant()?.name().to_ascii_lowercase()))
    }

    pub(crate) fn refusal(&self) -> Option<Refusal> {
        let output = CommandOut::from_array(self.head);
        (self.heading.is_output && output.status() != CommandStatus::OK).then(|| Refusal {
            opcode: self.heading.opcode,
            status: Some(output.status()),
            syndrome: Some(output.syndrome()),
            ..Refusal::default()
        })
    }

    pub(crate) fn fields(&self) -> Fields {
        let opcode = ("opcode", self.heading.opcode.map(Enum::to_u64));
        if self.heading.is_output {
            let output = CommandOut::from_array(self.head);
            let (status, syndrome) = (output.status().to_u64(), output.syndrome().into());
            known([opcode, ("status", Some(status)), ("syndrome", Some(syndrome))])
        } else {
            let input = CommandIn::from_array(self.head);
            known([
                opcode,
                ("op_mod", Some(input.op_mod().into())),
                ("uid", Some(input.uid().into())),
            ])
        }
    }
}

/// The data in a queue entry and the mailboxes that follow it.
fn unpack(heading: &mut Heading, rows: &[u8], notes: &mut Notes) -> Option<Vec<u8>> {
    let (entry, boxes) = rows.split_first_chunk()?;
    let entry = CmdQueueEntry::from_array(*entry);
    if heading.opcode.is_none() {
        heading.opcode = Some(CommandIn::from_array(entry.command_input_inline_data()).opcode());
        heading.is_output = !entry.ownership();
    }
    let (inline, length) = match heading.is_output {
        true => (entry.command_output_inline_data(), entry.output_length()),
        false => (entry.command_input_inline_data(), entry.input_length()),
    };
    if heading.is_output && entry.ownership() {
        notes.push("the device still owns the entry, so this is not its answer".into());
    } else if heading.is_output && entry.status() != DeliveryStatus::OK {
        notes.push(format!("the command was not delivered: {}", entry.status()).into());
    }
    let room = CmdIfBox::new().mailbox_data_ref().len();
    let data = boxes.chunks(CmdIfBox::BYTES).flat_map(|mailbox| mailbox.iter().take(room));
    Some(inline.iter().chain(data).copied().take(inline.len().max(length.get() as usize)).collect())
}

impl Display for Mailbox {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.heading.opcode {
            Some(opcode) if opcode.variant().is_none() && !self.heading.name.is_empty() => {
                write!(f, "{} ({:#x})", self.heading.name.to_ascii_uppercase(), opcode.raw())?;
            }
            Some(opcode) => opcode.fmt(f)?,
            None => f.write_str("a command's")?,
        }
        write!(f, " {}put, {} bytes", self.direction(), self.bytes.len())?;
        let output = CommandOut::from_array(self.head);
        match (self.heading.is_output, output.status()) {
            (false, _) => write!(f, ", op_mod {:#x}", CommandIn::from_array(self.head).op_mod()),
            (true, CommandStatus::OK) => f.write_str(", status OK"),
            (true, status) => write!(f, ", status {status}, syndrome {:#x}", output.syndrome()),
        }
    }
}

/// A command's failure, as far as a message gives it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Refusal {
    pub(crate) opcode: Option<CommandOpcode>,
    pub(crate) op_mod: Option<u16>,
    pub(crate) status: Option<CommandStatus>,
    pub(crate) syndrome: Option<u32>,
    pub(crate) uid: Option<u64>,
    pub(crate) errno: Option<u64>,
}

impl Refusal {
    /// For its meaning and hints only: what the message lacks is 0.
    pub(crate) fn failure(&self) -> Option<Failure> {
        let opcode = self.opcode.unwrap_or(CommandOpcode::from_raw(0));
        let with = |status| CommandFailure::new(opcode, 0, status, self.syndrome.unwrap_or(0));
        Some(match (self.status, self.syndrome, self.errno) {
            (Some(status), ..) => Failure::Command(with(status)),
            (_, Some(1..), _) | (.., Some(errno::REMOTE_IO)) => {
                Failure::Refused(with(CommandStatus::BAD_PARAM))
            }
            (.., Some(errno::TIMED_OUT)) => Failure::Other(NO_ANSWER),
            (.., Some(_)) => Failure::Other(Explanation::local(
                "The kernel failed the command, and gave the program no answer from the firmware.",
                &["the kernel's log may have the status and the syndrome"],
            )),
            _ => return None,
        })
    }

    pub(crate) fn fields(&self) -> Fields {
        known([
            ("opcode", self.opcode.map(Enum::to_u64)),
            ("op_mod", self.op_mod.map(u64::from)),
            ("status", self.status.map(Enum::to_u64)),
            ("syndrome", self.syndrome.map(u64::from)),
            ("uid", self.uid),
            ("errno", self.errno),
        ])
    }
}

impl Display for Refusal {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.opcode {
            Some(opcode) => write!(f, "command {opcode}")?,
            None => f.write_str("a command")?,
        }
        if let Some(op_mod) = self.op_mod {
            write!(f, " (op_mod {op_mod:#x})")?;
        }
        f.write_str(" failed")?;
        if let Some(status) = self.status {
            write!(f, " with status {status}")?;
        }
        if let Some(syndrome) = self.syndrome {
            write!(f, ", syndrome {syndrome:#x}")?;
        }
        match self.errno.map(|it| (it, errno::constant(it))) {
            Some((_, Some(constant))) => write!(f, ", {constant}"),
            Some((number, None)) => write!(f, ", errno {number}"),
            None => Ok(()),
        }
    }
}
