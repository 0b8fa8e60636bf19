//! Host memory lent to firmware, after Linux's `mlx5/core/pagealloc.c`.

use std::collections::HashSet;

use mlx5_prm::zerocopy::big_endian::U64;
use mlx5_prm::zerocopy::{FromBytes, IntoBytes};
use mlx5_prm::{ManagePagesIn, ManagePagesOp, ManagePagesOut, QueryPagesIn, QueryPagesOp};

use super::command::CommandQueue;
use super::shared::SharedMemory;
use crate::backend::ADAPTER_PAGE;
use crate::values::{Error, Fault, Result};

/// A request for more pages than this, 16 GiB of them, is taken for garbage.
const MOST_ASKED: usize = 1 << 22;
/// How many pages one command asks back.
const MOST_TAKEN: usize = 1000;

/// Pages that come back are lent again, and are freed only with the function.
#[derive(Debug, Default)]
pub(super) struct FirmwarePages {
    lent: HashSet<u64>,
    spare: Vec<u64>,
    memory: Vec<SharedMemory>,
}

impl FirmwarePages {
    /// Asks what firmware needs for a stage of its start, and gives that.
    pub(super) fn provide(&mut self, queue: &CommandQueue, stage: QueryPagesOp) -> Result<()> {
        let need = queue.run(&QueryPagesIn::new().with_op_mod(stage))?;
        self.adjust(queue, need.function_id(), need.pages_wanted())
    }

    /// Answers a request, whose count is signed: negative offers pages back.
    pub(super) fn adjust(&mut self, queue: &CommandQueue, function: u16, count: i32) -> Result<()> {
        let command = ManagePagesIn::new().with_function_id(function);
        let pages = count.unsigned_abs() as usize;
        match count {
            0 => Ok(()),
            ..0 => self.take(queue, command, pages),
            1.. => self.give(queue, command, pages).inspect_err(|_| {
                // Or firmware waits for the pages, and holds up the command that needs them.
                let _ = queue.run(&command.with_op_mod(ManagePagesOp::CANNOT_GIVE));
            }),
        }
    }

    /// Asks for every page back, and says whether all came.
    pub(super) fn take_all(&mut self, queue: &CommandQueue) -> Result<bool> {
        self.take(queue, ManagePagesIn::new(), self.lent.len())?;
        Ok(self.lent.is_empty())
    }

    fn give(&mut self, queue: &CommandQueue, command: ManagePagesIn, count: usize) -> Result<()> {
        if count > MOST_ASKED {
            return Err(Error::invalid(format!("firmware asks for {count} pages of memory")));
        }
        let missing = count.saturating_sub(self.spare.len());
        if missing > 0 {
            let memory = SharedMemory::new(queue.function(), missing * ADAPTER_PAGE, ADAPTER_PAGE)?;
            self.spare.extend((0..memory.len()).step_by(ADAPTER_PAGE).map(|at| memory.iova(at)));
            self.memory.push(memory);
        }
        let rest = self.spare.len() - count;
        let addresses: Vec<U64> = self.spare[rest..].iter().copied().map(U64::new).collect();
        let mut command = command.with_op_mod(ManagePagesOp::GIVE);
        let addresses = command.set_pas(&addresses).expect("at most `MOST_ASKED` pages");
        queue.run_with(&command, addresses)?;
        self.lent.extend(self.spare.drain(rest..));
        Ok(())
    }

    /// Asks for `count` pages, until firmware has no more to spare.
    fn take(&mut self, queue: &CommandQueue, command: ManagePagesIn, count: usize) -> Result<()> {
        let target = self.lent.len().saturating_sub(count);
        while self.lent.len() > target {
            let asked = (self.lent.len() - target).min(MOST_TAKEN);
            let command =
                command.with_op_mod(ManagePagesOp::TAKE).with_input_num_entries(asked as u32);
            let mut output = vec![0; ManagePagesOut::PAS.element_offset(asked)];
            queue.execute(command.as_bytes(), &mut output)?;

            let broken =
                || queue.function().fail(Fault::Protocol("it returned pages it never had"));
            let (head, tail) = ManagePagesOut::ref_from_prefix(&output).map_err(|_| broken())?;
            let addresses = head.pas(tail).ok_or_else(broken)?;
            if addresses.is_empty() {
                break;
            }
            for address in addresses {
                self.spare.push(self.lent.take(&address.get()).ok_or_else(broken)?);
            }
        }
        Ok(())
    }
}
