//! A request or receive that succeeded.

use std::fmt;

use mlx5_prm::{Cqe64, CqeFormat, CqeOpcode, WqeOpcode};
use zerocopy::{Immutable, IntoBytes};

use super::message::{Message, Ticket};
use super::shelf::Shelf;
use crate::ring::Pass;

/// What a [`Completion`] completes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CompletionKind {
    /// A send of ours.
    Send,
    /// A write or scatter-list put of ours.
    Write,
    /// A read or scatter-list get of ours.
    Read,
    /// An atomic of ours.
    Atomic,
    /// Another request of ours: a change to a key, or an empty scatter list.
    Other,
    /// A receive, which the peer's send filled.
    Receive,
    /// A receive, which the peer's write with immediate used up. Its buffer is untouched.
    ReceiveWrite,
}

/// Where a datagram came from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Sender {
    /// Its QP's number.
    pub number: u32,
    /// Its port's local identifier, on InfiniBand.
    pub lid: u16,
    /// The service level, on InfiniBand.
    pub service_level: u8,
    /// Whether the first bytes of the buffer hold a valid [`Grh`](crate::Grh).
    pub has_grh: bool,
}

/// A request or receive that succeeded.
pub struct Completion {
    entry: Entry,
    cookie: u64,
    context: u64,
    /// For a receive of an inbox. It and the ticket are a message, which is dropped with this.
    pass: Option<Pass<Shelf>>,
}

/// A reply of up to 64 bytes starts in place of the ticket and runs on into the first half of the
/// CQE, which means nothing for a request.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Entry {
    ticket: Ticket,
    cqe: Cqe64,
}

impl Drop for Completion {
    #[inline(always)]
    fn drop(&mut self) {
        drop(self.take_message());
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("kind", &self.kind())
            .field("cookie", &self.cookie)
            .field("context", &self.context)
            .field("cqe", &self.entry.cqe)
            .finish_non_exhaustive()
    }
}

impl Completion {
    #[inline(always)]
    pub(super) fn new(
        cqe: &Cqe64,
        cookie: u64,
        context: u64,
        pass: Option<Pass<Shelf>>,
        ticket: Ticket,
    ) -> Self {
        Self { entry: Entry { ticket, cqe: *cqe }, cookie, context, pass }
    }

    #[inline(always)]
    fn take_message(&mut self) -> Option<Message> {
        self.pass.take().map(|pass| Message { pass, ticket: self.entry.ticket })
    }

    /// The [context](crate::QpBuilder::context) of the QP or DC target that it belongs to.
    #[inline(always)]
    pub fn context(&self) -> u64 {
        self.context
    }

    /// The cookie that it was posted with; for an [`Inbox`](crate::Inbox), the inbox's.
    #[inline(always)]
    pub fn cookie(&self) -> u64 {
        self.cookie
    }

    /// What it completes.
    #[inline]
    pub fn kind(&self) -> CompletionKind {
        match (self.cqe().opcode(), self.cqe().wqe_opcode()) {
            (CqeOpcode::REQ, opcode) => match opcode {
                WqeOpcode::SEND | WqeOpcode::SEND_IMM | WqeOpcode::SEND_INVAL => {
                    CompletionKind::Send
                }
                WqeOpcode::RDMA_WRITE | WqeOpcode::RDMA_WRITE_IMM => CompletionKind::Write,
                WqeOpcode::RDMA_READ => CompletionKind::Read,
                WqeOpcode::ATOMIC_CS
                | WqeOpcode::ATOMIC_FA
                | WqeOpcode::ATOMIC_MASKED_CS
                | WqeOpcode::ATOMIC_MASKED_FA => CompletionKind::Atomic,
                _ => CompletionKind::Other,
            },
            (CqeOpcode::RESP_WR_IMM, _) => CompletionKind::ReceiveWrite,
            _ => CompletionKind::Receive,
        }
    }

    /// The number of the QP or DC target that it belongs to. A later queue may have the same
    /// number; [`Completion::context`] tells them apart.
    #[inline(always)]
    pub fn queue(&self) -> u32 {
        self.cqe().qpn().value()
    }

    /// For a receive, the bytes that the peer sent or wrote; for UD they include the 40 of the
    /// [`Grh`](crate::Grh). It means nothing for a request.
    #[inline(always)]
    pub fn byte_len(&self) -> u32 {
        self.cqe().byte_cnt().get()
    }

    /// The immediate value of the peer's send or write, if it had one.
    #[inline(always)]
    pub fn immediate(&self) -> Option<u32> {
        matches!(self.cqe().opcode(), CqeOpcode::RESP_SEND_IMM | CqeOpcode::RESP_WR_IMM)
            .then(|| self.cqe().imm_inval_pkey())
    }

    /// The key of the [`Window`](crate::Window) that the peer's send closed, if it did.
    #[inline]
    pub fn invalidated_key(&self) -> Option<u32> {
        (self.cqe().opcode() == CqeOpcode::RESP_SEND_INV).then(|| self.cqe().imm_inval_pkey())
    }

    /// Whether the peer marked its message as solicited.
    #[inline]
    pub fn is_solicited(&self) -> bool {
        self.cqe().se()
    }

    /// Where the datagram came from. It means nothing but for a receive on UD.
    #[inline]
    pub fn sender(&self) -> Sender {
        Sender {
            number: self.cqe().rqpn().value(),
            lid: self.cqe().slid(),
            service_level: self.cqe().sl().value(),
            has_grh: self.cqe().grh().value() != 0,
        }
    }

    /// The result of a read or atomic, if it came here instead of to its buffer; see
    /// [`QpBuilder::replies_in_completions`](crate::QpBuilder::replies_in_completions). An atomic's
    /// is big-endian.
    #[inline]
    pub fn reply(&self) -> Option<&[u8]> {
        let room = match (self.cqe().opcode(), self.cqe().format()) {
            (CqeOpcode::REQ, CqeFormat::SCATTER_32) => self.cqe().scatter_32_ref(),
            (CqeOpcode::REQ, CqeFormat::SCATTER_64) => self.entry.as_bytes(),
            _ => return None,
        };
        room.get(..self.byte_len() as usize)
    }

    /// The message, if this is a receive of an [`Inbox`](crate::Inbox). Every such completion has
    /// one, which is dropped with it unless it is taken out.
    #[inline(always)]
    pub fn into_message(mut self) -> Option<Message> {
        self.take_message()
    }

    /// The CQE, with any compression undone.
    #[inline(always)]
    pub fn cqe(&self) -> &Cqe64 {
        &self.entry.cqe
    }
}
