//! The command queue, after Linux's `mlx5/core/cmd.c`.
//!
//! Commands are polled. One slot serves all ordinary commands in turn. The last slot is kept for
//! `MANAGE_PAGES`, since firmware may hold an ordinary command back until it has been given pages.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use mlx5_prm::{
    Bytes, CmdIfBox, CmdQueueEntry, Command, CommandDoorbell, CommandOpcode, CommandSlot,
    CommandTransport, DeliveryStatus, InitialSeg, Log2, Multiple, u5,
};

use super::function::{Function, poll_until};
use super::shared::SharedMemory;
use crate::backend::{ADAPTER_PAGE, barrier, check_status, header, typed};
use crate::values::{Error, Fault, Result, lock};

const INTERFACE_REVISION: u32 = 5;
/// The bytes of a command, and of its answer, that travel in the queue entry itself.
const INLINE: usize = CmdQueueEntry::COMMAND_INPUT_INLINE_DATA.count();
const BLOCK_DATA: usize = CmdIfBox::MAILBOX_DATA.count();
/// Mailbox blocks are aligned to this.
const BLOCK_STRIDE: usize = CmdIfBox::BYTES.next_power_of_two();
/// The mailbox memory that a slot keeps between commands: enough for a capability page each way.
const KEPT: usize = 16 * BLOCK_STRIDE;

#[derive(Debug)]
pub(super) struct CommandQueue {
    function: Arc<Function>,
    /// Locked only for a moment, never while waiting.
    entries: Mutex<SharedMemory>,
    stride: usize,
    ordinary: Mutex<Slot>,
    for_pages: Mutex<Slot>,
    timeout: Duration,
}

#[derive(Debug)]
struct Slot {
    index: usize,
    token: u8,
    mailboxes: SharedMemory,
}

/// Blocks that lie one after another in a slot's mailbox memory.
#[derive(Clone, Copy)]
struct Chain {
    first: usize,
    blocks: usize,
}

impl Chain {
    fn new(first: usize, message_len: usize) -> Self {
        Self { first, blocks: message_len.saturating_sub(INLINE).div_ceil(BLOCK_DATA) }
    }

    fn offset(self, block: usize) -> usize {
        (self.first + block) * BLOCK_STRIDE
    }

    /// The address of a block, or null past the end.
    fn pointer(self, memory: &SharedMemory, block: usize) -> u64 {
        if block < self.blocks { memory.iova(self.offset(block)) } else { 0 }
    }

    /// Links the blocks and fills them with `data`, then with zeros.
    fn write(self, memory: &mut SharedMemory, token: u8, data: &[u8]) {
        let mut pieces = data.chunks(BLOCK_DATA);
        for number in 0..self.blocks {
            let mut block = CmdIfBox::new();
            block.set_next_pointer(self.pointer(memory, number + 1));
            block.set_block_number(number as u32);
            block.set_token(token);
            let piece = pieces.next().unwrap_or_default();
            block.mailbox_data_mut()[..piece.len()].copy_from_slice(piece);
            memory.write(self.offset(number), &block);
        }
    }

    fn read(self, memory: &SharedMemory, data: &mut [u8]) {
        for (number, piece) in data.chunks_mut(BLOCK_DATA).enumerate() {
            let block: CmdIfBox = memory.read(self.offset(number));
            piece.copy_from_slice(&block.mailbox_data_ref()[..piece.len()]);
        }
    }
}

impl CommandQueue {
    /// Waits for firmware to start, and gives it the queue.
    pub(super) fn new(function: &Arc<Function>, timeout: Duration) -> Result<Self> {
        wait_for_firmware(function, timeout)?;
        if function.register(InitialSeg::CMD_INTERFACE_REV) != INTERFACE_REVISION {
            return Err(Error::Unsupported {
                feature: "revision 5 of the command interface",
                capability: "cmd_interface_rev",
            });
        }
        let [slots, stride] = [InitialSeg::LOG_CMDQ_SIZE, InitialSeg::LOG_CMDQ_STRIDE]
            .map(|field| Log2::new(function.register(field)).count() as usize);
        let most_slots = InitialSeg::COMMAND_DOORBELL_VECTOR.bit_width();
        if !(2..=most_slots).contains(&slots)
            || !(CmdQueueEntry::BYTES..=ADAPTER_PAGE / slots).contains(&stride)
        {
            return Err(function.fail(Fault::Protocol("its command queue has an impossible size")));
        }

        let slot = |index| {
            let mailboxes = SharedMemory::new(function, KEPT, ADAPTER_PAGE)?;
            Ok::<_, Error>(Mutex::new(Slot { index, token: 0, mailboxes }))
        };
        let (ordinary, for_pages) = (slot(0)?, slot(slots - 1)?);
        let entries = SharedMemory::new(function, ADAPTER_PAGE, ADAPTER_PAGE)?;
        let address = Multiple::new(Bytes::new(entries.iova(0))).expect("it starts a page");
        let registers = InitialSeg::new().with_cmdq_phy_addr(address);
        for (field, value) in [
            (InitialSeg::CMDQ_PHY_ADDR_63_32, registers.cmdq_phy_addr_63_32()),
            (InitialSeg::CMDQ_PHY_ADDR_31_12, registers.cmdq_phy_addr_31_12().value()),
        ] {
            function.bus.write(field.dword_offset(), field.insert(0, value));
        }
        wait_for_firmware(function, timeout)?;

        let function = function.clone();
        Ok(Self { function, entries: entries.into(), stride, ordinary, for_pages, timeout })
    }

    pub(super) fn function(&self) -> &Arc<Function> {
        &self.function
    }

    pub(super) fn timeout(&self) -> Duration {
        self.timeout
    }

    pub(super) fn run<C: Command>(&self, command: &C) -> Result<C::Output> {
        self.run_with(command, &[])
    }

    pub(super) fn run_with<C: Command>(&self, command: &C, tail: &[u8]) -> Result<C::Output> {
        Ok(typed(command, tail, |input, output| self.execute(input, output))?.1)
    }

    pub(super) fn execute(&self, input: &[u8], output: &mut [u8]) -> Result<()> {
        let opcode = header(input)?.opcode();
        let for_pages = opcode == CommandOpcode::MANAGE_PAGES;
        let slot = &mut *lock(if for_pages { &self.for_pages } else { &self.ordinary });
        self.function.check()?;

        let request = Chain::new(0, input.len());
        let answer = Chain::new(request.blocks, output.len());
        let needed = answer.offset(answer.blocks);
        let mut larger = None;
        let memory = if needed <= slot.mailboxes.len() {
            &mut slot.mailboxes
        } else {
            larger.insert(SharedMemory::new(&self.function, needed, ADAPTER_PAGE)?)
        };

        slot.token = slot.token.checked_add(1).unwrap_or(1);
        request.write(memory, slot.token, &input[INLINE..]);
        answer.write(memory, slot.token, &[]);
        let mut entry = CmdQueueEntry::new()
            .with_type(CommandTransport::PCIE)
            .with_input_length(length(input.len())?)
            .with_input_mailbox_pointer(request.pointer(memory, 0))
            .with_output_length(length(output.len().max(INLINE))?)
            .with_output_mailbox_pointer(answer.pointer(memory, 0))
            .with_token(slot.token)
            .with_ownership(true);
        entry.command_input_inline_data_mut().copy_from_slice(&input[..INLINE]);
        entry.set_signature(!entry.to_array().into_iter().fold(0, |sum, byte| sum ^ byte));

        let entry = self.exchange(slot.index, &entry, opcode)?;
        let (head, rest) = output.split_at_mut(output.len().min(INLINE));
        head.copy_from_slice(&entry.command_output_inline_data_ref()[..head.len()]);
        answer.read(memory, rest);
        check_status(input, entry.command_output_inline_data_ref())
    }

    /// Hands an entry to firmware and waits to get it back. On failure the function has been cut
    /// off, so the mailboxes may be freed.
    fn exchange(
        &self,
        slot: usize,
        entry: &CmdQueueEntry,
        opcode: CommandOpcode,
    ) -> Result<CmdQueueEntry> {
        let (function, place) = (&self.function, slot * self.stride);
        lock(&self.entries).write(place, entry);
        barrier::flush_stores();
        let slots = [CommandSlot::from_raw(u5::new(slot as u8))].into();
        let doorbell = u32::from_be_bytes(CommandDoorbell::new().with_slots(slots).to_array());
        function.bus.write(InitialSeg::COMMAND_DOORBELL_VECTOR.dword_offset(), doorbell);

        let returned = || {
            let ours = !lock(&self.entries).flag(place, CmdQueueEntry::OWNERSHIP);
            if ours { Ok(true) } else { function.check_health().map(|()| false) }
        };
        if !poll_until(self.timeout, returned)? {
            function.fail(Fault::CommandTimeout { opcode });
            return Err(Error::Timeout {
                operation: format!("command {opcode}"),
                after: self.timeout,
            });
        }
        barrier::from_device();
        let entry: CmdQueueEntry = lock(&self.entries).read(place);
        match entry.status() {
            DeliveryStatus::OK => Ok(entry),
            status => Err(Error::Undelivered { opcode, status }),
        }
    }
}

fn length(len: usize) -> Result<Bytes<u32>> {
    u32::try_from(len).map(Bytes::new).map_err(|_| Error::invalid("a command is limited to 4 GiB"))
}

fn wait_for_firmware(function: &Function, timeout: Duration) -> Result<()> {
    let started = || {
        let initializing = function.register(InitialSeg::INITIALIZING) != 0;
        function.check_present().map(|()| !initializing)
    };
    if poll_until(timeout, started)? {
        return Ok(());
    }
    Err(Error::Timeout { operation: "firmware's start".into(), after: timeout })
}
