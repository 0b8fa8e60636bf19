//! A request or receive that succeeded.

#![allow(unsafe_code)]

use std::fmt;
use std::hint::cold_path;
use std::mem::ManuallyDrop;

use mlx5_prm::{Cqe64, CqeFormat, CqeOpcode, WqeOpcode};

use super::buffer::Buffer;
use super::loan::Loan;
use super::message::{GiveBack, Message};
use super::shelf::Shelf;
use crate::ring::{EntryCopy, Lead, Pass, afar, anything, opaque};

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
    /// A [copy](crate::Copier::copy) of ours.
    Copy,
}

impl CompletionKind {
    const fn of_request(opcode: WqeOpcode) -> Self {
        match opcode {
            WqeOpcode::SEND | WqeOpcode::SEND_IMM | WqeOpcode::SEND_INVAL => Self::Send,
            WqeOpcode::RDMA_WRITE | WqeOpcode::RDMA_WRITE_IMM => Self::Write,
            WqeOpcode::RDMA_READ => Self::Read,
            WqeOpcode::ATOMIC_CS
            | WqeOpcode::ATOMIC_FA
            | WqeOpcode::ATOMIC_MASKED_CS
            | WqeOpcode::ATOMIC_MASKED_FA => Self::Atomic,
            WqeOpcode::MMO => Self::Copy,
            _ => Self::Other,
        }
    }
}

/// The least `op_own` with this opcode. A request's comes first, and then a write with immediate's.
const fn first_byte_of(opcode: CqeOpcode) -> u8 {
    Cqe64::new().with_opcode(opcode).op_own()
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

/// A byte count that the compiler knows to need no widening, in whichever path it was found.
#[derive(Debug, Clone, Copy)]
pub(super) struct Len(u64);

impl Len {
    #[inline(always)]
    pub(super) fn new(len: u32) -> Self {
        Self(opaque(len.into()))
    }

    #[inline(always)]
    fn get(self) -> u32 {
        // SAFETY: `new` makes it of a `u32`.
        unsafe { u32::try_from(self.0).unwrap_unchecked() }
    }
}

/// In place of an inbox's pass: the loan is a lent [`Buffer`], and the CQE is a request's.
// SAFETY: whatever makes a message of a pass first compares it with this, or sees a receive's CQE.
const BUFFER: Pass<Shelf> = unsafe { Pass::token() };

/// All of a completion but its CQE.
#[derive(Debug, Clone, Copy)]
pub(super) struct Found {
    pub(super) cookie: u64,
    pub(super) context: u64,
    pub(super) len: Len,
    pub(super) pass: Option<Pass<Shelf>>,
    /// Anything, unless there is a pass.
    pub(super) loan: Loan,
    /// Anything, unless a reply of up to 64 bytes starts here. It runs on into the first half of
    /// the CQE, which means nothing for a request.
    pub(super) lead: Lead,
}

impl Found {
    #[inline(always)]
    pub(super) fn plain(cookie: u64, context: u64, len: u32) -> Self {
        let len = Len::new(len);
        Self { cookie, context, len, pass: None, loan: Loan(anything()), lead: Lead::anything() }
    }

    /// For a request that held `buffer`. Exactly one completion must be made of this and `cqe`.
    #[inline(always)]
    pub(super) fn with_buffer(self, buffer: Buffer, cqe: &mut Cqe64) -> Self {
        // It says so already, unless a faulty device has changed the entry since.
        cqe.set_opcode(CqeOpcode::REQ);
        Self { pass: Some(BUFFER), loan: Loan(buffer.into_word()), ..self }
    }
}

/// A request or receive that succeeded.
#[repr(C)]
pub struct Completion {
    cookie: u64,
    context: u64,
    /// For a receive of an inbox, it and the loan are a message; or it is [`BUFFER`]. Either is
    /// dropped with this.
    pass: Option<Pass<Shelf>>,
    loan: Loan,
    /// The byte count, read early: a caller's loop that only adds it up is then short enough for
    /// the compiler to copy, and so to spare other completions the test for a message.
    len: Len,
    entry: EntryCopy,
}

impl Drop for Completion {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(pass) = self.pass {
            // SAFETY: the completion was the loan's only holder.
            unsafe { afar(&(unload as GiveBack))(pass, self.loan) };
        }
    }
}

/// Drops what a completion holds.
///
/// # Safety
///
/// The two must be a completion's, and must not be used again.
#[expect(improper_ctypes_definitions, reason = "only Rust calls it")]
unsafe extern "C" fn unload(pass: Pass<Shelf>, loan: Loan) {
    if pass == BUFFER {
        // SAFETY: with this pass, the loan is a buffer's word.
        drop(unsafe { Buffer::from_word(loan.0) });
    } else {
        drop(Message { pass, loan, len: 0 });
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("kind", &self.kind())
            .field("cookie", &self.cookie)
            .field("context", &self.context)
            .field("cqe", self.cqe())
            .finish_non_exhaustive()
    }
}

impl Completion {
    #[inline(always)]
    pub(super) fn new(found: Found, cqe: &Cqe64) -> Self {
        let Found { cookie, context, len, pass, loan, lead } = found;
        Self { cookie, context, len, pass, loan, entry: EntryCopy::new(lead, cqe) }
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
        /// By the WQE's opcode. Looked up, as a program that asks does so for each completion.
        const OF_REQUEST: [CompletionKind; 1 << u8::BITS] = {
            let (mut kinds, mut code) = ([CompletionKind::Other; _], 0);
            while code < kinds.len() {
                kinds[code] = CompletionKind::of_request(WqeOpcode::from_raw(code as u8));
                code += 1;
            }
            kinds
        };
        if self.is_request() {
            (&const { OF_REQUEST })[usize::from(self.cqe().wqe_opcode().raw())]
        } else if self.cqe().op_own() < const { first_byte_of(CqeOpcode::RESP_SEND) } {
            CompletionKind::ReceiveWrite
        } else {
            CompletionKind::Receive
        }
    }

    #[inline(always)]
    pub(crate) fn is_request(&self) -> bool {
        self.cqe().op_own() < const { first_byte_of(CqeOpcode::RESP_WR_IMM) }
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
        self.len.get()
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
            (CqeOpcode::REQ, CqeFormat::SCATTER_64) => self.entry.bytes(),
            _ => return None,
        };
        room.get(..self.byte_len() as usize)
    }

    /// The message, if this is a receive of an [`Inbox`](crate::Inbox). Every such completion has
    /// one, which is dropped with it unless it is taken out.
    #[inline(always)]
    pub fn into_message(self) -> Option<Message> {
        let this = ManuallyDrop::new(self);
        let (pass, mut len) = (this.pass?, this.byte_len());
        if this.cqe().op_own() < const { first_byte_of(CqeOpcode::RESP_SEND) } {
            cold_path();
            if pass == BUFFER {
                // SAFETY: the completion is used up.
                unsafe { afar(&(unload as GiveBack))(pass, this.loan) };
                return None;
            }
            len = 0;
        }
        Some(Message { pass, loan: this.loan, len })
    }

    /// The buffer that was [lent](crate::Qp::lend) to the request. If it is not taken, it is dropped
    /// with the completion. There is none if the queue pair was destroyed before this was polled.
    #[inline(always)]
    pub fn take_buffer(&mut self) -> Option<Buffer> {
        self.pass.take_if(|pass| *pass == BUFFER)?;
        // SAFETY: with that pass the loan is a buffer's word, and without it the loan means nothing.
        Some(unsafe { Buffer::from_word(self.loan.0) })
    }

    /// The CQE, with any compression undone.
    #[inline(always)]
    pub fn cqe(&self) -> &Cqe64 {
        self.entry.cqe()
    }
}
