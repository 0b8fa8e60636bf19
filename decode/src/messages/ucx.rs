//! UCX's reports. An error completion has a line with the codes, then one with the WQE.

use mlx5_prm::{CqeOpcode, Enum, WqeOpcode};

use super::{Message, Reading};
use crate::completion::Completion;
use crate::cursor::{Cursor, ascii};
use crate::fields::Fields;
use crate::wqe::Wqe;

/// UCX's names, present and past. One that begins another comes after it.
const OPCODES: [(&str, WqeOpcode); 15] = [
    ("nop", WqeOpcode::NOP),
    ("rdma_write", WqeOpcode::RDMA_WRITE),
    ("rdma_read", WqeOpcode::RDMA_READ),
    ("send_imm", WqeOpcode::SEND_IMM),
    ("send", WqeOpcode::SEND),
    ("cswap", WqeOpcode::ATOMIC_CS),
    ("cs", WqeOpcode::ATOMIC_CS),
    ("fetch_add", WqeOpcode::ATOMIC_FA),
    ("fa", WqeOpcode::ATOMIC_FA),
    ("masked_cswap", WqeOpcode::ATOMIC_MASKED_CS),
    ("masked_cs", WqeOpcode::ATOMIC_MASKED_CS),
    ("masked_fetch_add", WqeOpcode::ATOMIC_MASKED_FA),
    ("masked_fa", WqeOpcode::ATOMIC_MASKED_FA),
    ("mmo", WqeOpcode::MMO),
    ("umr", WqeOpcode::UMR),
];

/// The request that failed.
#[derive(Debug)]
pub(crate) struct Request {
    qpn: u64,
    index: u64,
    side: Option<CqeOpcode>,
    opcode: Option<WqeOpcode>,
    /// What follows the opcode.
    text: String,
    fields: Fields,
}

impl Request {
    /// Adds what the request says to the completion that it ended in.
    pub(crate) fn complete(&self, completion: &mut Completion) {
        (completion.opcode, completion.wqe_opcode) = (self.side, self.opcode);
        (completion.qpn, completion.wqe_counter) = (Some(self.qpn), Some(self.index));
        if self.side == Some(CqeOpcode::RESP_ERR) {
            completion.more.extend(&self.fields);
        }
    }

    /// `None` for a receive.
    pub(crate) fn into_wqe(self) -> Option<Wqe> {
        let Self { qpn, index, opcode, text, .. } = self;
        let opcode = opcode?;
        let mut fields = vec![("opcode", opcode.to_u64()), ("wqe_index", index), ("qpn", qpn)];
        fields.extend(self.fields);
        Some(Wqe { summary: format!("{opcode} qpn {qpn:#x} index {index:#x}{text}"), fields })
    }

    fn read(qpn: u64, index: u64, text: &mut Cursor<'_>) -> Self {
        let mut this = Self {
            qpn,
            index,
            side: None,
            opcode: None,
            text: String::new(),
            fields: Fields::new(),
        };
        text.eat("opcode");
        if text.eat("recv") || text.eat("next_wqe") {
            this.side = Some(CqeOpcode::RESP_ERR);
            if let Some([count, lkey, addr]) = text.scan("*[byte_count %d lkey %x addr %x]") {
                this.fields.extend([("byte_count", count), ("lkey", lkey), ("addr", addr)]);
            }
        } else if let Some((_, opcode)) = OPCODES.iter().find(|(name, _)| text.eat(name)) {
            (this.side, this.opcode) = (Some(CqeOpcode::REQ_ERR), Some(*opcode));
            this.flags(text);
            while this.text.len() < 1024 && this.segment(text).is_some() {}
        }
        this
    }

    fn flags(&mut self, text: &mut Cursor<'_>) {
        let mut after = *text;
        let mut words = String::new();
        for (letter, word) in [("s", " signalled"), ("f", " fenced"), ("e", " solicited")] {
            if after.eat(letter) {
                words += word;
            } else if !after.eat("-") {
                return;
            }
        }
        (self.text, *text) = (words, after);
    }

    /// Reads one group in brackets.
    fn segment(&mut self, text: &mut Cursor<'_>) -> Option<()> {
        text.skip_blanks();
        let start = *text;
        // A copy's two buffers are marked as gather and scatter.
        let pointer =
            ["[va %x len %d lkey %x]", "g[va %x len %d lkey %x]", "s[va %x len %d lkey %x]"];
        if let Some([addr, count, lkey]) = pointer.iter().find_map(|template| text.scan(template)) {
            self.add(&[("byte_count", count), ("lkey", lkey), ("addr", addr)]);
        } else if let Some([raddr, rkey]) = text.scan("[rva %x rkey %x]") {
            self.add(&[("raddr", raddr), ("rkey", rkey)]);
        } else if let Some(peer) = text.number("[rqpn %x *]") {
            self.add(&[("rqpn", peer)]);
        } else {
            let others = ["[inl len", "[add", "[cmp", "[32bit", "[64bit", "dma["];
            others.iter().find(|template| text.eat(template))?;
            text.eat("*]").then_some(())?;
        }
        self.text += " ";
        self.text += &text.since(start);
        Some(())
    }

    /// Only the first segment of a kind gives fields.
    fn add(&mut self, fields: &[(&'static str, u64)]) {
        if !self.fields.iter().any(|(name, _)| *name == fields[0].0) {
            self.fields.extend(fields);
        }
    }
}

fn scan_codes(text: &mut Cursor<'_>) -> Option<Completion> {
    let [syndrome, vendor] = text.scan("(synd %x vend %x")?;
    let mut completion = Completion::failed(syndrome, Some(vendor))?;
    if let Some([kind, code]) = text.scan("hw_synd %d/%d)") {
        completion.set_hardware_syndrome(kind, code);
    }
    // SPDK's copy of this message gives the hardware syndrome without its type.
    if let Some(code) = text.number("hw 0x%x)") {
        completion.set_hardware_code(code);
    }
    text.eat(")");
    Some(completion)
}

pub(crate) fn codes(r: &mut Reading<'_>) -> Option<Message> {
    r.text = r.start;
    Some(Message::Ucx(Some(scan_codes(&mut r.text)?), None))
}

pub(crate) fn request(r: &mut Reading<'_>) -> Option<Message> {
    r.text = r.start;
    let [qpn, index] = r.text.scan("qp %x wqe[%d]:")?;
    let mut codes = None;
    // Early versions have one line: "Error on [DEVICE] QP ... wqe[...]: what (synd ...) opcode ...".
    let mut words = ascii(r.start.before()).split_ascii_whitespace().rev().take(2);
    if words.any(|word| word.eq_ignore_ascii_case("on")) && r.text.eat("*(") {
        r.text.at -= "(".len();
        codes = scan_codes(&mut r.text);
    }
    Some(Message::Ucx(codes, Some(Request::read(qpn, index, &mut r.text))))
}
