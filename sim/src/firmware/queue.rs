//! How commands travel: queue entries and their mailbox chains.
//!
//! Signatures are not checked. Linux turns `cmdif_checksum` off and libmlx5 never signs.

use mlx5_prm::{CmdIfBox, CmdQueueEntry, CommandOut, CommandTransport, DeliveryStatus};
use zerocopy::IntoBytes;

use crate::memory::dma::{Dma, DmaFault};

/// Log2 of the number of slots.
pub(super) const LOG_SLOTS: u8 = 5;
/// The longest input or output. It holds the pages of a 16 GiB region.
const LONGEST: usize = 32 << 20;
const INLINE: usize = CmdQueueEntry::COMMAND_INPUT_INLINE_DATA.count();
const BLOCK_DATA: usize = CmdIfBox::MAILBOX_DATA.count();
/// An output must reach to the end of the syndrome.
const SHORTEST_OUTPUT: usize = CommandOut::SYNDROME.byte_offset() + size_of::<u32>();

/// An entry that the driver has handed over.
#[derive(Debug)]
pub(super) struct Entry {
    address: u64,
    entry: CmdQueueEntry,
}

/// A command that has arrived whole.
#[derive(Debug)]
pub(super) struct Message {
    pub(super) input: Vec<u8>,
    /// Zeros, as many as the driver has room for.
    pub(super) output: Vec<u8>,
    output_blocks: Vec<u64>,
}

impl Entry {
    /// The entry in a slot, if the device owns it.
    pub(super) fn take(dma: &Dma, queue: u64, slot: u32) -> Option<Self> {
        let address = queue + u64::from(slot) * CmdQueueEntry::BYTES as u64;
        let mut entry = CmdQueueEntry::new();
        dma.read(address, entry.as_mut_bytes()).ok()?;
        entry.ownership().then_some(Self { address, entry })
    }

    pub(super) fn receive(&self, dma: &Dma) -> Result<Message, DeliveryStatus> {
        let entry = &self.entry;
        let input_len = entry.input_length().get() as usize;
        let output_len = entry.output_length().get() as usize;
        let (first_input, first_output) =
            (entry.input_mailbox_pointer(), entry.output_mailbox_pointer());
        if entry.r#type() != CommandTransport::PCIE {
            return Err(DeliveryStatus::BAD_DESCRIPTOR_TYPE);
        } else if !(SHORTEST_OUTPUT..=LONGEST + super::PAGE as usize).contains(&input_len) {
            return Err(DeliveryStatus::BAD_INPUT_LENGTH);
        } else if !(SHORTEST_OUTPUT..=LONGEST).contains(&output_len) {
            return Err(DeliveryStatus::BAD_OUTPUT_LENGTH);
        }

        let mut input = entry.command_input_inline_data().to_vec();
        let misaligned = DeliveryStatus::INPUT_POINTER_MISALIGNED;
        self.walk(dma, first_input, input_len, misaligned, |_, block| {
            input.extend_from_slice(block.mailbox_data_ref());
        })?;
        input.truncate(input_len);

        let mut output_blocks = Vec::new();
        let misaligned = DeliveryStatus::OUTPUT_POINTER_MISALIGNED;
        self.walk(dma, first_output, output_len, misaligned, |address, _| {
            output_blocks.push(address)
        })?;
        Ok(Message { input, output: vec![0; output_len], output_blocks })
    }

    /// Visits the blocks of a message of `len` bytes.
    fn walk(
        &self,
        dma: &Dma,
        mut address: u64,
        len: usize,
        misaligned: DeliveryStatus,
        mut visit: impl FnMut(u64, &CmdIfBox),
    ) -> Result<(), DeliveryStatus> {
        // A pointer's field lacks the low bits that must be zero.
        let mut pointer = CmdQueueEntry::INPUT_MAILBOX_POINTER_31_9;
        let mut block = CmdIfBox::new();
        for number in 0..len.saturating_sub(INLINE).div_ceil(BLOCK_DATA) {
            if address.trailing_zeros() < u32::BITS - pointer.bit_width() as u32 {
                return Err(misaligned);
            }
            dma.read(address, block.as_mut_bytes()).map_err(|_| DeliveryStatus::FIRMWARE_ERROR)?;
            if block.token() != self.entry.token() {
                return Err(DeliveryStatus::TOKEN_ERROR);
            } else if block.block_number() as usize != number {
                return Err(DeliveryStatus::BAD_BLOCK_NUMBER);
            }
            visit(address, &block);
            (address, pointer) = (block.next_pointer(), CmdIfBox::NEXT_POINTER_31_10);
        }
        Ok(())
    }

    /// Writes the output, and only then gives the entry back.
    pub(super) fn answer(mut self, dma: &Dma, message: &Message) -> Result<(), DmaFault> {
        let (head, rest) = message.output.split_at(message.output.len().min(INLINE));
        self.entry.command_output_inline_data_mut()[..head.len()].copy_from_slice(head);
        let mut blocks = message.output_blocks.iter().zip(rest.chunks(BLOCK_DATA));
        match blocks.try_for_each(|(&address, data)| dma.write(address, data)) {
            Ok(()) => self.give_back(dma, DeliveryStatus::OK),
            Err(_) => self.give_back(dma, DeliveryStatus::FIRMWARE_ERROR),
        }
    }

    pub(super) fn give_back(self, dma: &Dma, status: DeliveryStatus) -> Result<(), DmaFault> {
        dma.publish(self.address, self.entry.with_status(status).with_ownership(false).as_bytes())
    }
}
