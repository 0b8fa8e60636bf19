//! A request or receive that succeeded.

use mlx5_prm::{Cqe64, CqeOpcode, WqeOpcode};

use crate::tracking::Message;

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

#[derive(Debug)]
pub(crate) enum Extra {
    None,
    Message(Message),
    Reply { bytes: [u8; Cqe64::BYTES], len: u8 },
}

/// A request or receive that succeeded.
#[derive(Debug)]
pub struct Completion {
    pub(crate) cookie: u64,
    pub(crate) cqe: Cqe64,
    pub(crate) extra: Extra,
}

impl Completion {
    /// The cookie that it was posted with; for an [`Inbox`](crate::Inbox), the inbox's.
    #[inline(always)]
    pub fn cookie(&self) -> u64 {
        self.cookie
    }

    /// What it completes.
    #[inline]
    pub fn kind(&self) -> CompletionKind {
        match (self.cqe.opcode(), self.cqe.wqe_opcode()) {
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

    /// The number of the QP or DC target that it belongs to.
    #[inline(always)]
    pub fn queue(&self) -> u32 {
        self.cqe.qpn().value()
    }

    /// For a receive, the bytes that the peer sent or wrote; for UD they include the 40 of the
    /// [`Grh`](crate::Grh). It means nothing for a request.
    #[inline(always)]
    pub fn byte_len(&self) -> u32 {
        self.cqe.byte_cnt().get()
    }

    /// The immediate value of the peer's send or write, if it had one.
    #[inline(always)]
    pub fn immediate(&self) -> Option<u32> {
        matches!(self.cqe.opcode(), CqeOpcode::RESP_SEND_IMM | CqeOpcode::RESP_WR_IMM)
            .then(|| self.cqe.imm_inval_pkey())
    }

    /// The key of the [`Window`](crate::Window) that the peer's send closed, if it did.
    pub fn invalidated_key(&self) -> Option<u32> {
        (self.cqe.opcode() == CqeOpcode::RESP_SEND_INV).then(|| self.cqe.imm_inval_pkey())
    }

    /// Whether the peer marked its message as solicited.
    pub fn is_solicited(&self) -> bool {
        self.cqe.se()
    }

    /// Where the datagram came from. It means nothing but for a receive on UD.
    pub fn sender(&self) -> Sender {
        Sender {
            number: self.cqe.rqpn().value(),
            lid: self.cqe.slid(),
            service_level: self.cqe.sl().value(),
            has_grh: self.cqe.grh().value() != 0,
        }
    }

    /// The result of a read or atomic, if it came here instead of to its buffer; see
    /// [`QpBuilder::replies_in_completions`](crate::QpBuilder::replies_in_completions). An atomic's
    /// is big-endian.
    #[inline]
    pub fn reply(&self) -> Option<&[u8]> {
        match &self.extra {
            Extra::Reply { bytes, len } => Some(&bytes[..usize::from(*len)]),
            _ => None,
        }
    }

    /// The message, if this is a receive of an [`Inbox`](crate::Inbox). Every such completion has
    /// one, which must be [released](crate::Inbox::release) for its buffer to be used again.
    #[inline]
    pub fn into_message(self) -> Option<Message> {
        match self.extra {
            Extra::Message(message) => Some(message),
            _ => None,
        }
    }

    /// The CQE, with any compression undone.
    pub fn cqe(&self) -> &Cqe64 {
        &self.cqe
    }
}
