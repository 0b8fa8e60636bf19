//! Every object's number, owner and dependencies. Contexts are kept by those who use them.

use std::ops::Range;

use mlx5_prm::{CmdHcaCap, CommandStatus};

use super::bar::FIRST_UAR;
use crate::profile::DEVICE_MEMORY_START;
use crate::refusal::{Refusal, Result, require_or};

/// The user context that a command runs in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Uid(pub(crate) u16);

impl Uid {
    /// The function's driver, which may touch every object.
    pub(crate) const DRIVER: Self = Self(0);
    /// The driver, making an object that every context may refer to.
    pub(crate) const SHARED: Self = Self(0xffff);

    pub(crate) fn is_user(self) -> bool {
        self != Self::DRIVER && self != Self::SHARED
    }
}

/// Declares the kinds of object, each with what a refusal calls it.
macro_rules! kinds {
    ($($kind:ident $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Kind {
            $($kind,)*
        }

        impl Kind {
            const ALL: &[Self] = &[$(Self::$kind,)*];

            fn words(self) -> Words {
                match self {
                    $(Self::$kind => Words {
                        name: $name,
                        missing: concat!("no ", $name, " has this number"),
                        foreign: concat!("the ", $name, " belongs to another user context"),
                        in_use: concat!("other objects still refer to the ", $name),
                        exhausted: concat!("every ", $name, " number is taken"),
                    },)*
                }
            }
        }
    };
}

struct Words {
    name: &'static str,
    missing: &'static str,
    foreign: &'static str,
    in_use: &'static str,
    exhausted: &'static str,
}

kinds! {
    Uctx "user context",
    Pd "PD",
    Uar "UAR",
    Umem "umem",
    DeviceMemory "device memory",
    Eq "EQ",
    Cq "CQ",
    Mkey "memory key",
    Qp "QP",
    Dct "DCT",
    Rmp "RMP",
    Xrcd "XRC domain",
    XrcSrq "XRC SRQ",
    Attachment "multicast attachment",
    QCounter "Q counter",
    TransportDomain "transport domain",
    Tis "TIS",
    Tir "TIR",
    Sq "SQ",
    Rq "RQ",
    Rqt "RQ table",
    FlowTable "flow table",
    FlowGroup "flow group",
    FlowEntry "flow entry",
}

impl Kind {
    /// The kind whose numbers this one shares. Linux, or the data path, has them in one table.
    fn space(self) -> Self {
        match self {
            Self::Dct | Self::Sq => Self::Qp,
            Self::XrcSrq => Self::Rmp,
            other => other,
        }
    }

    /// The answers for QPs and UARs are those of real cards.
    fn exhausted(self) -> Refusal {
        let refusal = |status| Refusal::new(status, self.words().exhausted);
        match self {
            Self::Qp => refusal(CommandStatus::BAD_RESOURCE).as_seen(0x65_b500),
            Self::Uar => refusal(CommandStatus::EXCEED_LIMIT).as_seen(0x5a_7939),
            _ => refusal(CommandStatus::EXCEED_LIMIT),
        }
    }

    /// The numbers that objects get. Each kind starts somewhere else, and none at 0, so that a
    /// field left unset or filled with the wrong kind of number names nothing.
    fn numbers(self, caps: &CmdHcaCap) -> Range<u32> {
        const ALL_24_BITS: u64 = 1 << 24;
        let (first, count, end) = match self {
            Self::Uctx => (1, caps.log_max_uctx().count(), Uid::SHARED.0.into()),
            Self::Pd => (0x11, caps.log_max_pd().count(), ALL_24_BITS),
            Self::Uar => (FIRST_UAR, u64::MAX, DEVICE_MEMORY_START / super::PAGE),
            // No driver reads `log_max_umem`, so a card may well leave it clear.
            Self::Umem => (0x300, u64::MAX, ALL_24_BITS),
            Self::DeviceMemory => (1, u64::MAX, ALL_24_BITS),
            Self::Eq => (4, caps.log_max_eq().count(), 1 << u8::BITS),
            Self::Cq => (0x400, caps.log_max_cq().count(), ALL_24_BITS),
            // Key 0x100 ends a scatter list.
            Self::Mkey => (0x1000, caps.log_max_mkey().count(), ALL_24_BITS),
            // The last number stands for "any QP" and for multicast.
            Self::Qp | Self::Dct | Self::Sq => (0x120, caps.log_max_qp().count(), ALL_24_BITS - 1),
            Self::Rmp | Self::XrcSrq => {
                (0x40, caps.log_max_rmp().max(caps.log_max_srq()).count(), ALL_24_BITS)
            }
            Self::Xrcd => (1, caps.log_max_xrcd().count(), ALL_24_BITS),
            Self::Attachment => (1, u64::MAX, ALL_24_BITS),
            Self::QCounter => (1, u64::MAX, 1 << u8::BITS),
            Self::TransportDomain => (1, caps.log_max_transport_domain().count(), ALL_24_BITS),
            Self::Tis => (1, caps.log_max_tis().count(), ALL_24_BITS),
            Self::Tir => (1, caps.log_max_tir().count(), ALL_24_BITS),
            Self::Rq => (1, caps.log_max_rq().count(), ALL_24_BITS),
            Self::Rqt => (1, caps.log_max_rqt().count(), ALL_24_BITS),
            Self::FlowTable | Self::FlowGroup | Self::FlowEntry => (1, u64::MAX, ALL_24_BITS),
        };
        first..count.saturating_add(first.into()).min(end) as u32
    }
}

#[derive(Debug)]
struct Object {
    kind: Kind,
    owner: Uid,
    /// How many objects have this one in their `uses`.
    users: u32,
    uses: Vec<(Kind, u32)>,
}

#[derive(Debug, Default)]
struct Table {
    first: u32,
    slots: Vec<Option<Object>>,
    /// The number freed last is given out first, so that stale references show at once.
    free: Vec<u32>,
}

/// The objects that a new one refers to, each checked to exist and to be within its owner's reach.
#[derive(Debug)]
pub(crate) struct Uses {
    owner: Uid,
    list: Vec<(Kind, u32)>,
}

impl Uses {
    pub(crate) fn new(owner: Uid) -> Self {
        let context = owner.is_user().then_some((Kind::Uctx, owner.0.into()));
        Self { owner, list: context.into_iter().collect() }
    }

    pub(crate) fn add(&mut self, objects: &Objects, kind: Kind, number: impl Into<u32>) -> Result {
        let number = number.into();
        objects.visible(self.owner, kind, number)?;
        self.list.push((kind, number));
        Ok(())
    }
}

#[derive(Debug, Default)]
pub(crate) struct Objects {
    tables: [Table; Kind::ALL.len()],
    counts: [usize; Kind::ALL.len()],
}

impl Objects {
    fn get(&self, kind: Kind, number: u32) -> Result<&Object> {
        let table = &self.tables[kind.space() as usize];
        let slot = table.slots.get(number.wrapping_sub(table.first) as usize);
        slot.and_then(Option::as_ref)
            .filter(|object| object.kind == kind)
            .ok_or(Refusal::new(CommandStatus::BAD_RESOURCE, kind.words().missing))
    }

    /// The slot of a number that has been given out.
    fn slot(&mut self, kind: Kind, number: u32) -> &mut Option<Object> {
        let table = &mut self.tables[kind.space() as usize];
        &mut table.slots[(number - table.first) as usize]
    }

    fn users(&mut self, (kind, number): (Kind, u32)) -> &mut u32 {
        &mut self.slot(kind, number).as_mut().expect("an object in use exists").users
    }

    /// Checks that an object exists and that `uid` may refer to it or query it.
    pub(crate) fn visible(&self, uid: Uid, kind: Kind, number: impl Into<u32>) -> Result {
        let number = number.into();
        match self.get(kind, number)?.owner {
            Uid::SHARED => Ok(()),
            _ => self.owned(uid, kind, number),
        }
    }

    /// Checks that an object exists and that `uid` may change it.
    pub(crate) fn owned(&self, uid: Uid, kind: Kind, number: impl Into<u32>) -> Result {
        let allowed = self.get(kind, number.into())?.owner == uid || !uid.is_user();
        require_or(allowed, CommandStatus::BAD_RESOURCE, kind.words().foreign)
    }

    /// Gives a new object its number. Nothing may refuse the command after this.
    pub(crate) fn create(&mut self, caps: &CmdHcaCap, kind: Kind, uses: Uses) -> Result<u32> {
        let numbers = kind.numbers(caps);
        let table = &mut self.tables[kind.space() as usize];
        table.first = numbers.start;
        let number = match table.free.pop() {
            Some(number) => number,
            None if table.slots.len() < numbers.len() => {
                table.slots.push(None);
                numbers.start + table.slots.len() as u32 - 1
            }
            None => return Err(kind.exhausted()),
        };
        uses.list.iter().for_each(|&used| *self.users(used) += 1);
        *self.slot(kind, number) =
            Some(Object { kind, owner: uses.owner, users: 0, uses: uses.list });
        self.counts[kind as usize] += 1;
        Ok(number)
    }

    /// Makes an object refer to what `new` lists too, and once less to `old`.
    pub(crate) fn exchange(&mut self, object: (Kind, u32), old: Option<(Kind, u32)>, new: Uses) {
        new.list.iter().for_each(|&used| *self.users(used) += 1);
        let uses = &mut self.slot(object.0, object.1).as_mut().expect("it has been checked").uses;
        uses.extend(new.list);
        if let Some(at) = uses.iter().position(|&used| Some(used) == old) {
            let gone = uses.remove(at);
            *self.users(gone) -= 1;
        }
    }

    /// Frees an object's number, unless it is not `uid`'s or others refer to it.
    pub(crate) fn destroy(&mut self, uid: Uid, kind: Kind, number: impl Into<u32>) -> Result<u32> {
        let number = number.into();
        self.owned(uid, kind, number)?;
        let unused = self.get(kind, number)?.users == 0;
        require_or(unused, CommandStatus::BAD_RESOURCE_STATE, kind.words().in_use)?;
        let object = self.slot(kind, number).take().expect("it was just seen");
        object.uses.into_iter().for_each(|used| *self.users(used) -= 1);
        self.tables[kind.space() as usize].free.push(number);
        self.counts[kind as usize] -= 1;
        Ok(number)
    }

    /// How many objects there are, of each kind that has any.
    pub(crate) fn census(&self) -> impl Iterator<Item = (&'static str, usize)> + use<> {
        let counts = Kind::ALL.iter().map(|kind| kind.words().name).zip(self.counts);
        counts.filter(|&(_, count)| count > 0)
    }

    pub(crate) fn total(&self) -> usize {
        self.counts.iter().sum()
    }
}
