//! The least that a driver is: some memory, and a command queue in it.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use memmap2::{MmapMut, MmapRaw};
use mlx5_prm::zerocopy::IntoBytes;
use mlx5_prm::*;
use mlx5_sim::{Fabric, Function, Profile, Refusal};

/// The bytes of a page, as the function counts them.
pub const PAGE: u64 = 4096;
/// Where the host's memory starts, as the function sees it. The command queue is its first page.
pub const QUEUE: u64 = 1 << 32;
/// The bytes of the host's memory.
pub const MEMORY: u64 = 16 << 20;
/// The blocks of the input chain, and after them those of the output chain.
pub const MAILBOXES: u64 = QUEUE + PAGE;
/// The distance from one mailbox block to the next.
pub const BLOCK_STRIDE: u64 = 1024;
const BLOCKS: u64 = 64;
const INLINE: usize = CmdQueueEntry::COMMAND_INPUT_INLINE_DATA.count();
const BLOCK_DATA: usize = CmdIfBox::MAILBOX_DATA.count();
const TOKEN: u8 = 0x5a;
/// The offset of the command register in configuration space.
pub const PCI_COMMAND: u64 = 4;
/// That register's bits for memory and bus mastering.
const BUS_MASTER: [u8; 1] = [0b110];

/// The owner of a function. It runs one command at a time, and never frees what it allocates.
#[derive(Debug)]
pub struct Host {
    /// For faults and reports.
    pub function: Function,
    /// The same function, where nobody can replace it.
    own: Function,
    memory: MmapRaw,
    free: u64,
}

impl Drop for Host {
    fn drop(&mut self) {
        self.own.unmap(QUEUE, MEMORY);
    }
}

impl Host {
    /// A function that has its command queue and has run no command.
    pub fn attach(fabric: &Fabric, profile: Profile) -> Self {
        Self::take(fabric.add(profile))
    }

    /// As [`Host::attach`], for a function that is on its fabric already.
    pub fn take(function: Function) -> Self {
        let memory = MmapRaw::from(MmapMut::map_anon(MEMORY as usize).unwrap());
        let start = NonNull::new(memory.as_mut_ptr()).unwrap();
        // SAFETY: `drop` unmaps the memory before freeing it, and no reference points into it.
        unsafe { function.map(QUEUE, start, MEMORY as usize, true) };
        let host = Self {
            own: function.clone(),
            function,
            memory,
            free: MAILBOXES + BLOCKS * BLOCK_STRIDE,
        };
        host.give_queue();
        host
    }

    /// A running function, with every capability at its maximum.
    pub fn boot(fabric: &Fabric, profile: Profile) -> Self {
        let mut host = Self::attach(fabric, profile);
        host.start();
        host
    }

    /// Tells the function where the command queue is, which it forgets at a reset.
    pub fn give_queue(&self) {
        self.function.config_write(PCI_COMMAND, &BUS_MASTER);
        let whole = InitialSeg::new().with_cmdq_phy_addr(Multiple::new(Bytes::new(QUEUE)).unwrap());
        for part in [InitialSeg::CMDQ_PHY_ADDR_63_32, InitialSeg::CMDQ_PHY_ADDR_31_12] {
            self.set_register(part, part.insert(0, part.read(whole.as_bytes()).unwrap() as u32));
        }
    }

    /// Takes an attached function through the rest of its start.
    pub fn start(&mut self) {
        self.enable();
        let most = self.run(&QueryHcaCapIn::new()).unwrap();
        self.run(&SetHcaCapIn::new().with_capability(*most.capability())).unwrap();
        self.give_pages(QueryPagesOp::INIT_PAGES);
        self.run(&InitHcaIn::new()).unwrap();
    }

    /// Goes as far as the capabilities may be set.
    pub fn enable(&mut self) {
        self.run(&EnableHcaIn::new()).unwrap();
        self.run(&SetIssiIn::new().with_current_issi(1)).unwrap();
        self.give_pages(QueryPagesOp::BOOT_PAGES);
    }

    /// Gives firmware the pages that it asks for at this stage, and returns their addresses.
    pub fn give_pages(&mut self, stage: QueryPagesOp) -> Vec<u64> {
        let count = self.run(&QueryPagesIn::new().with_op_mod(stage)).unwrap().num_pages();
        let pages: Vec<u64> = (0..count).map(|_| self.alloc(PAGE)).collect();
        self.give(&pages).unwrap();
        pages
    }

    /// Gives firmware these pages.
    ///
    /// # Errors
    ///
    /// As for [`Self::execute`].
    pub fn give(&self, pages: &[u64]) -> Result<ManagePagesOut, Refusal> {
        let give = ManagePagesIn::new().with_op_mod(ManagePagesOp::GIVE);
        self.run_with(&give.with_input_num_entries(pages.len() as u32), &list(pages))
    }

    /// Zeroed pages, aligned to their size rounded up to a power of two.
    pub fn alloc(&mut self, len: u64) -> u64 {
        let start = self.free.next_multiple_of(len.max(PAGE).next_power_of_two());
        self.free = start + len;
        assert!(self.free <= QUEUE + MEMORY);
        start
    }

    fn place(&self, iova: u64, len: usize) -> *mut u8 {
        let room = (QUEUE + MEMORY).checked_sub(iova).filter(|_| iova >= QUEUE);
        assert!(room >= Some(len as u64), "{len} bytes at {iova:#x} are not in the host's memory");
        self.memory.as_mut_ptr().wrapping_add((iova - QUEUE) as usize)
    }

    /// Copies bytes into the host's memory.
    pub fn write(&self, iova: u64, bytes: &[u8]) {
        // SAFETY: `place` has checked the range, and no reference points into the memory.
        unsafe { self.place(iova, bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) };
    }

    /// Copies bytes out of the host's memory.
    pub fn read_bytes(&self, iova: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        // SAFETY: as in `write`.
        unsafe { self.place(iova, len).copy_to(bytes.as_mut_ptr(), len) };
        bytes
    }

    /// Copies a structure out of the host's memory.
    pub fn read<L: Layout>(&self, iova: u64) -> L {
        L::read_from_bytes(&self.read_bytes(iova, size_of::<L>())).unwrap()
    }

    /// Reads a field of the initialization segment.
    pub fn register(&self, field: Field) -> u32 {
        let mut bytes = [0; 4];
        self.function.bar_read(field.dword_offset() as u64, &mut bytes);
        field.extract(u32::from_be_bytes(bytes))
    }

    /// Writes the whole dword that holds a field of the initialization segment.
    pub fn set_register(&self, field: Field, dword: u32) {
        self.bar_write(field.dword_offset() as u64, &dword.to_be_bytes());
    }

    /// Writes BAR0.
    pub fn bar_write(&self, offset: u64, bytes: &[u8]) {
        // SAFETY: the host is the function's driver, and reaches the memory that it maps only by
        // copying.
        unsafe { self.own.bar_write(offset, bytes) }
    }

    /// Links the mailboxes of a message at `first`, and gives the address after them.
    fn chain(&self, first: u64, message: &[u8]) -> u64 {
        let mut address = first;
        let rest = message.get(INLINE..).unwrap_or_default();
        for (number, data) in (0..).zip(rest.chunks(BLOCK_DATA)) {
            let mut block = CmdIfBox::new().with_block_number(number).with_token(TOKEN);
            block.mailbox_data_mut()[..data.len()].copy_from_slice(data);
            self.write(address, block.with_next_pointer(address + BLOCK_STRIDE).as_bytes());
            address += BLOCK_STRIDE;
        }
        assert!(address <= MAILBOXES + BLOCKS * BLOCK_STRIDE);
        address
    }

    /// Fills the mailboxes, and gives the queue entry that goes with them.
    pub fn prepare(&self, input: &[u8], output_len: usize) -> CmdQueueEntry {
        let output = self.chain(MAILBOXES, input);
        self.chain(output, &vec![0; output_len]);
        let mut entry = CmdQueueEntry::new()
            .with_type(CommandTransport::PCIE)
            .with_input_length(Bytes::new(input.len() as u32))
            .with_input_mailbox_pointer(MAILBOXES)
            .with_output_length(Bytes::new(output_len as u32))
            .with_output_mailbox_pointer(output)
            .with_token(TOKEN)
            .with_ownership(true);
        let head = &input[..input.len().min(INLINE)];
        entry.command_input_inline_data_mut()[..head.len()].copy_from_slice(head);
        entry
    }

    /// Puts an entry in slot 0 and rings. Gives the entry as it is afterwards.
    pub fn submit(&self, entry: CmdQueueEntry) -> CmdQueueEntry {
        self.write(QUEUE, entry.as_bytes());
        self.set_register(InitialSeg::COMMAND_DOORBELL_VECTOR, 1);
        self.read(QUEUE)
    }

    /// Runs a command that is given as bytes.
    ///
    /// # Errors
    ///
    /// The model's [`Refusal`], if the command's status is not `OK`.
    pub fn execute(&self, input: &[u8], output_len: usize) -> Result<Vec<u8>, Refusal> {
        let entry = self.submit(self.prepare(input, output_len));
        assert_eq!((entry.ownership(), entry.status()), (false, DeliveryStatus::OK));
        let head = CommandOut::from_array(entry.command_output_inline_data());
        if head.status() != CommandStatus::OK {
            let refusal = self.function.last_refusal().unwrap();
            assert_eq!((head.status(), head.syndrome()), (refusal.status(), refusal.syndrome()));
            return Err(refusal);
        }
        let mut output = head.to_array().to_vec();
        for block in (entry.output_mailbox_pointer()..).step_by(BLOCK_STRIDE as usize) {
            if output.len() >= output_len {
                break;
            }
            output.extend(self.read_bytes(block, BLOCK_DATA));
        }
        output.truncate(output_len);
        Ok(output)
    }

    /// Runs a command.
    ///
    /// # Errors
    ///
    /// As for [`Self::execute`].
    pub fn run<C: Command>(&self, command: &C) -> Result<C::Output, Refusal> {
        self.run_with(command, &[])
    }

    /// Runs a command that has a list after it.
    ///
    /// # Errors
    ///
    /// As for [`Self::execute`].
    pub fn run_with<C: Command>(&self, command: &C, tail: &[u8]) -> Result<C::Output, Refusal> {
        let output = self.execute(&[command.as_bytes(), tail].concat(), size_of::<C::Output>())?;
        Ok(zerocopy::FromBytes::read_from_bytes(&output).unwrap())
    }
}

/// Addresses, as the list that follows a command.
pub fn list(addresses: &[u64]) -> Vec<u8> {
    addresses.iter().flat_map(|address| address.to_be_bytes()).collect()
}
