//! Seeded traffic whose outcome the ordering rules fix, whatever the placement.

use std::ops::Range;

use fastrand::Rng;

/// The bytes of each host's memory. The sender's first half is constant, and results follow it.
pub(crate) const MEMORY: u64 = 256 << 10;
pub(crate) const SOURCES: u64 = MEMORY / 2;
pub(crate) const MAX_INLINE: u64 = 200;
pub(crate) const MAX_LEN: u64 = 1500;
pub(crate) const MAX_LIST: usize = 5;
/// The atomics' words, at the start of the receiver's memory.
const WORDS: u64 = 3;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Span {
    pub(crate) local: u64,
    pub(crate) remote: u64,
    pub(crate) len: u64,
}

/// How a write or send carries its bytes.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Carrier {
    Inline,
    /// From a bounce buffer, which is overwritten as soon as the request completes.
    Buffered,
    ZeroCopy,
    /// An inline header and two slices.
    Gathered,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Atomic {
    Add,
    CompareSwap,
    MaskedAdd32,
    MaskedSwap64,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Kind {
    Write { carrier: Carrier, immediate: bool },
    Send(Carrier),
    Read,
    Atomic(Atomic),
    Put,
    Get,
    PutNotify,
    KeepAlive,
}

/// Its place in the workload is its cookie, and the immediate value of its message.
#[derive(Debug, Clone)]
pub(crate) struct Op {
    pub(crate) kind: Kind,
    pub(crate) spans: Vec<Span>,
    pub(crate) fenced: bool,
    pub(crate) signalled: bool,
}

impl Op {
    pub(crate) fn fetches(&self) -> bool {
        matches!(self.kind, Kind::Read | Kind::Get | Kind::Atomic(_))
    }

    pub(crate) fn is_message(&self) -> bool {
        matches!(self.kind, Kind::Send(_) | Kind::PutNotify | Kind::Write { immediate: true, .. })
    }
}

struct Generator {
    rng: Rng,
    /// Whether writes keep their order without fences.
    in_order: bool,
    next_local: u64,
    next_remote: u64,
    /// Remote bytes that later requests may name again.
    used: Vec<Range<u64>>,
    read: Vec<Range<u64>>,
}

/// `count` operations. If writes are `in_order`, those that overwrite others have no fence.
pub(crate) fn workload(seed: u64, count: usize, in_order: bool) -> Vec<Op> {
    let mut generator = Generator {
        rng: Rng::with_seed(seed),
        in_order,
        next_local: SOURCES,
        next_remote: 8 * WORDS,
        used: Vec::new(),
        read: Vec::new(),
    };
    (0..count).map(|_| generator.op()).collect()
}

fn take(next: &mut u64, len: u64) -> u64 {
    std::mem::replace(next, (*next + len).next_multiple_of(8))
}

impl Generator {
    fn kind(&mut self) -> Kind {
        let rng = &mut self.rng;
        let carriers = [Carrier::Inline, Carrier::Buffered, Carrier::ZeroCopy, Carrier::Gathered];
        let atomics = [Atomic::Add, Atomic::CompareSwap, Atomic::MaskedAdd32, Atomic::MaskedSwap64];
        let (carrier, atomic) = (rng.choice(carriers).unwrap(), rng.choice(atomics).unwrap());
        match rng.u8(..20) {
            0..6 => Kind::Write { carrier, immediate: rng.u8(..5) == 0 },
            6..9 => Kind::Send(carrier),
            9..11 => Kind::Read,
            11..14 => Kind::Atomic(atomic),
            14..16 => Kind::Put,
            16 | 17 => Kind::Get,
            18 => Kind::PutNotify,
            _ => Kind::KeepAlive,
        }
    }

    fn op(&mut self) -> Op {
        let kind = self.kind();
        let (count, signalled) = match kind {
            Kind::KeepAlive => (0, false),
            Kind::Put | Kind::Get | Kind::PutNotify => (self.rng.usize(..=MAX_LIST), true),
            Kind::Write { carrier: Carrier::Buffered, .. } | Kind::Send(Carrier::Buffered) => {
                (1, true)
            }
            _ => (1, self.rng.bool()),
        };
        let mut op = Op { kind, spans: Vec::new(), fenced: self.rng.u8(..12) == 0, signalled };
        // A list's elements have no order among themselves, so only one of them is not fresh.
        let revisits = self.rng.usize(..3 * count.max(1));
        for element in 0..count {
            let span = match kind {
                Kind::Atomic(atomic) => self.word(atomic),
                _ => self.span(&mut op, element == revisits),
            };
            op.spans.push(span);
        }
        let ranges = op.spans.iter().map(|span| span.remote..span.remote + span.len);
        match kind {
            Kind::Read | Kind::Get => self.read.extend(ranges),
            Kind::Write { .. } | Kind::Put => self.used.extend(ranges),
            _ => {}
        }
        op
    }

    fn word(&mut self, atomic: Atomic) -> Span {
        let len = if matches!(atomic, Atomic::MaskedAdd32) { 4 } else { 8 };
        Span { local: take(&mut self.next_local, len), remote: 8 * self.rng.u64(..WORDS), len }
    }

    fn span(&mut self, op: &mut Op, revisits: bool) -> Span {
        let longest = match op.kind {
            Kind::Write { carrier: Carrier::Inline, .. } | Kind::Send(Carrier::Inline) => {
                MAX_INLINE
            }
            _ => MAX_LEN,
        };
        let mut len = match self.rng.u8(..8) {
            0 => 0,
            1 => self.rng.choice([255, 256, 257, 512, 1024, 1025]).unwrap().min(longest),
            _ => self.rng.u64(1..=longest),
        };
        let revisits = revisits && !matches!(op.kind, Kind::Send(_) | Kind::PutNotify);
        let remote = match self.rng.choice(&self.used).filter(|_| revisits) {
            Some(old) => {
                len = len.min(old.end - old.start);
                let was_read = self.read.iter().any(|read| read.start == old.start);
                op.fenced |= !op.fetches() && (was_read || !self.in_order);
                old.start
            }
            None => take(&mut self.next_remote, len),
        };
        let local = match op.fetches() {
            true => take(&mut self.next_local, len),
            false => self.rng.u64(..SOURCES - len),
        };
        Span { local, remote, len }
    }
}
