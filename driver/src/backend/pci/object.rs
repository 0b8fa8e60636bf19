//! Firmware objects: what the kernel's `devx.c` does for them, done here.

use std::borrow::Cow;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use mlx5_prm::zerocopy::{FromBytes, IntoBytes};
use mlx5_prm::{
    AccessMode, AttachToMcgIn, Command, CommandIn, CommandOpcode as Opcode, CommandOut,
    CommandStatus, CreateCqIn, CreateMkeyIn, CreateQpIn, CreateRmpIn, CreateXrcSrqIn, DctState,
    DetachFromMcgIn, DrainDctIn, Layout, QueryDctIn, u24,
};

use super::firmware::Firmware;
use super::function::poll_until;
use crate::backend::hub::Ticket;
use crate::backend::{RawObject, Resource, Signal, header, typed};
use crate::values::{Error, Result, Subject};

/// Commands that make an object, each with the one that undoes it. All but `ATTACH_TO_MCG` answer
/// with a number, by which the second names the object.
const UNDO: &[(Opcode, Opcode)] = &[
    (Opcode::ALLOC_PD, Opcode::DEALLOC_PD),
    (Opcode::ALLOC_Q_COUNTER, Opcode::DEALLOC_Q_COUNTER),
    (Opcode::ALLOC_TRANSPORT_DOMAIN, Opcode::DEALLOC_TRANSPORT_DOMAIN),
    (Opcode::ALLOC_UAR, Opcode::DEALLOC_UAR),
    (Opcode::ALLOC_XRCD, Opcode::DEALLOC_XRCD),
    (Opcode::ATTACH_TO_MCG, Opcode::DETACH_FROM_MCG),
    (Opcode::CREATE_CQ, Opcode::DESTROY_CQ),
    (Opcode::CREATE_DCT, Opcode::DESTROY_DCT),
    (Opcode::CREATE_MKEY, Opcode::DESTROY_MKEY),
    (Opcode::CREATE_QP, Opcode::DESTROY_QP),
    (Opcode::CREATE_RMP, Opcode::DESTROY_RMP),
    (Opcode::CREATE_RQ, Opcode::DESTROY_RQ),
    (Opcode::CREATE_RQT, Opcode::DESTROY_RQT),
    (Opcode::CREATE_SQ, Opcode::DESTROY_SQ),
    (Opcode::CREATE_TIR, Opcode::DESTROY_TIR),
    (Opcode::CREATE_TIS, Opcode::DESTROY_TIS),
    (Opcode::CREATE_UMEM, Opcode::DESTROY_UMEM),
    (Opcode::CREATE_XRC_SRQ, Opcode::DESTROY_XRC_SRQ),
    (Opcode::CREATE_XRQ, Opcode::DESTROY_XRQ),
];

#[derive(Debug)]
pub(super) struct PciObject {
    firmware: Arc<Firmware>,
    undo: Opcode,
    number: u24,
    /// Of an attachment to a multicast group, which has no number.
    detach: Option<Box<DetachFromMcgIn>>,
    /// If it has events.
    ticket: Option<Ticket>,
}

impl PciObject {
    /// Runs a command from above the seam, which names memory by umem.
    pub(super) fn create(
        firmware: &Arc<Firmware>,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<Self> {
        Self::run(firmware, &with_umems_valid(header(input)?.opcode(), input)?, output)
    }

    /// Runs a command of the back end's own, as it is.
    pub(super) fn own(
        firmware: &Arc<Firmware>,
        command: &impl Command,
        tail: &[u8],
    ) -> Result<Self> {
        Ok(typed(command, tail, |input, output| Self::run(firmware, input, output))?.0)
    }

    fn run(firmware: &Arc<Firmware>, input: &[u8], output: &mut [u8]) -> Result<Self> {
        let opcode = header(input)?.opcode();
        let Some(&(_, undo)) = UNDO.iter().find(|(make, _)| *make == opcode) else {
            return Err(Error::invalid(format!(
                "the driver cannot destroy what {opcode} makes; run it as a general command"
            )));
        };
        if output.len() < CommandOut::BYTES {
            return Err(Error::invalid(format!("the answer to {opcode} has no room for a number")));
        }
        firmware.queue.execute(input, output)?;
        let (answer, _) = CommandOut::ref_from_prefix(output).expect("the length was checked");
        let number = answer.object_id();
        let ticket = Subject::made_by(opcode, number.value()).map(|subject| {
            firmware.collect_events();
            firmware.function().hub.enter(subject)
        });
        let attach =
            AttachToMcgIn::ref_from_prefix(input).ok().filter(|_| opcode == Opcode::ATTACH_TO_MCG);
        let detach = attach.map(|(attach, _)| {
            DetachFromMcgIn::new()
                .with_qpn(attach.qpn())
                .with_multicast_gid(attach.multicast_gid())
                .into()
        });
        Ok(Self { firmware: firmware.clone(), undo, number, detach, ticket })
    }

    pub(super) fn number(&self) -> u32 {
        self.number.value()
    }

    pub(super) fn firmware(&self) -> &Arc<Firmware> {
        &self.firmware
    }

    pub(super) fn destroy(&self) -> Result<()> {
        let function = self.firmware.function();
        function.released(self.drain().and_then(|()| {
            let by_number = CommandIn::new().with_opcode(self.undo).with_object_id(self.number);
            let command = self.detach.as_deref().map_or(by_number.as_bytes(), IntoBytes::as_bytes);
            let mut answer = CommandOut::new();
            patiently(|| self.firmware.queue.execute(command, answer.as_mut_bytes()))
        }))?;
        if let Some(ticket) = self.ticket {
            self.firmware.collect_events();
            function.hub.leave(ticket);
        }
        Ok(())
    }

    /// A DC target must have finished with its initiators before it can go.
    fn drain(&self) -> Result<()> {
        if self.undo != Opcode::DESTROY_DCT {
            return Ok(());
        }
        let queue = &self.firmware.queue;
        // Until this has worked, the target goes on taking messages. So any refusal is tried again.
        let drain = || queue.run(&DrainDctIn::new().with_dctn(self.number));
        drain().or_else(|error| {
            if matches!(error, Error::Command { .. }) { patiently(drain) } else { Err(error) }
        })?;
        let query = QueryDctIn::new().with_dctn(self.number);
        let drained = || {
            Ok(patiently(|| queue.run(&query))?.dct_context_entry().state() == DctState::DRAINED)
        };
        if poll_until(queue.timeout(), drained)? {
            return Ok(());
        }
        Err(Error::Timeout { operation: "draining a DC target".into(), after: queue.timeout() })
    }
}

/// Runs a step of a destroy, and again if firmware is busy: the handle's owner cannot try again.
fn patiently<T>(mut step: impl FnMut() -> Result<T>) -> Result<T> {
    for pause in [1, 10].map(Duration::from_millis) {
        match step() {
            Err(Error::Command { status: CommandStatus::RESOURCE_BUSY, .. }) => {
                thread::sleep(pause)
            }
            result => return result,
        }
    }
    step()
}

impl Resource for PciObject {
    fn release(self: Box<Self>) -> Result<()> {
        self.destroy()
    }
}

impl RawObject for PciObject {
    fn modify(&self, input: &[u8], output: &mut [u8]) -> Result<()> {
        self.firmware.queue.execute(input, output)
    }

    fn query(&self, input: &[u8], output: &mut [u8]) -> Result<()> {
        self.firmware.queue.execute(input, output)
    }

    fn subscribe(&self, signal: &Arc<Signal>) -> Result<()> {
        self.ticket.inspect(|&cq| self.firmware.function().hub.subscribe(cq, signal));
        self.firmware.function().check()
    }
}

/// Marks a command's buffers as umems, as the kernel's `devx_set_umem_valid` does.
fn with_umems_valid(opcode: Opcode, input: &[u8]) -> Result<Cow<'_, [u8]>> {
    fn edited<L: Layout>(input: &[u8], edit: impl FnOnce(&mut L)) -> Result<Cow<'_, [u8]>> {
        let mut input = input.to_vec();
        let too_short =
            |_| Error::invalid(format!("the command is shorter than {}", L::INFO.name()));
        edit(L::mut_from_prefix(&mut input).map_err(too_short)?.0);
        Ok(input.into())
    }

    match opcode {
        Opcode::CREATE_CQ => edited(input, |command: &mut CreateCqIn| {
            command.set_cq_umem_valid(true);
            command.cq_context_mut().set_dbr_umem_valid(true);
        }),
        Opcode::CREATE_QP => edited(input, |command: &mut CreateQpIn| {
            command.set_wq_umem_valid(true);
            command.qpc_mut().set_dbr_umem_valid(true);
        }),
        Opcode::CREATE_RMP => edited(input, |command: &mut CreateRmpIn| {
            command.ctx_mut().wq_mut().set_wq_umem_valid(true);
            command.ctx_mut().wq_mut().set_dbr_umem_valid(true);
        }),
        Opcode::CREATE_XRC_SRQ => edited(input, |command: &mut CreateXrcSrqIn| {
            command.set_xrc_srq_umem_valid(true);
            command.xrc_srq_context_entry_mut().set_dbr_umem_valid(true);
        }),
        Opcode::CREATE_MKEY => edited(input, |command: &mut CreateMkeyIn| {
            let mode = command.memory_key_mkey_entry().access_mode();
            command.set_mkey_umem_valid(![AccessMode::KLM, AccessMode::KSM].contains(&mode));
        }),
        _ => Ok(input.into()),
    }
}
