//! The fence mode that a request needs, from what its queue has been told and has done.

use mlx5_prm::{FenceMode, u3};

use crate::ring::op::Class;
use crate::values::{Endpoint, Placement};

bitflags::bitflags! {
    /// All that decides a request's fence mode, but for the request itself.
    #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
    pub(crate) struct Fences: u8 {
        /// `fence` has been called, and no write, read or atomic posted since.
        const DUE = 1;
        /// The last request changed a key, which the next must wait for.
        const KEY_CHANGED = 1 << 1;
        /// Either end may place data out of order.
        const MAY_REORDER = 1 << 2;
        /// The peer has no strictly ordered keys.
        const RELAXED_ONLY = 1 << 3;
        /// A read, atomic or copy is outstanding. It is set only for [`Fences::mode`].
        const FETCHING = 1 << 4;
    }
}

const STATES: usize = Fences::all().bits() as usize + 1;
const MODES: usize = 1 << u3::BITS;

impl Fences {
    /// What a later request must take up.
    pub(crate) const PENDING: Self = Self::DUE.union(Self::KEY_CHANGED);

    /// No queue ever has this, so a destination that does is looked at in each post.
    pub(crate) const UNUSUAL: Self = Self::FETCHING;

    /// The disorder that an endpoint may bring to the data that it receives.
    pub(crate) fn of(endpoint: &Endpoint) -> Self {
        let mut disorder = Self::empty();
        disorder.set(Self::MAY_REORDER, endpoint.placement > Placement::InOrder);
        disorder.set(Self::RELAXED_ONLY, endpoint.relaxed_only);
        disorder
    }

    /// Whether a call of `fence` applies to a request of this class.
    #[inline(always)]
    pub(crate) const fn holds_back(self, class: Class) -> bool {
        self.contains(Self::DUE) && !matches!(class, Class::Nop)
    }

    /// The state once a request of this class has been posted. A send leaves the fence for the
    /// next write: nothing else would hold that write back.
    #[inline(always)]
    pub(crate) fn after(self, class: Class) -> Self {
        match class {
            Class::Write | Class::Fetch | Class::Copy => self - Self::PENDING,
            Class::Send | Class::Nop => self - Self::KEY_CHANGED,
            Class::Key => self | Self::KEY_CHANGED,
        }
    }

    /// The cheapest mode that keeps every promise made to a request that has `asked` for one. It is
    /// looked up, so that the rules need no branches where they are inlined.
    #[inline(always)]
    pub(crate) fn mode(self, class: Class, asked: FenceMode) -> FenceMode {
        const fn table(class: Class) -> [[FenceMode; STATES]; MODES] {
            let (mut modes, mut at) = ([[FenceMode::NONE; STATES]; MODES], 0);
            while at < MODES * STATES {
                let asked = FenceMode::from_raw(u3::new((at / STATES) as u8));
                let state = Fences::from_bits_retain((at % STATES) as u8);
                modes[at / STATES][at % STATES] = state.rule(class, asked);
                at += 1;
            }
            modes
        }
        let modes = match class {
            Class::Write | Class::Fetch => &const { table(Class::Write) },
            Class::Send => &const { table(Class::Send) },
            Class::Copy => &const { table(Class::Copy) },
            Class::Key => &const { table(Class::Key) },
            Class::Nop => &const { table(Class::Nop) },
        };
        modes[usize::from(asked.raw().value()) % MODES][usize::from(self.bits()) % STATES]
    }

    const fn rule(self, class: Class, asked: FenceMode) -> FenceMode {
        let needs_strong = match class {
            Class::Write | Class::Fetch => {
                self.intersects(Self::MAY_REORDER.union(Self::RELAXED_ONLY))
            }
            Class::Send => self.contains(Self::RELAXED_ONLY),
            // Nothing else makes it wait until earlier requests have read their buffers.
            Class::Copy => true,
            Class::Key | Class::Nop => false,
        };
        let awaits_fetch = self.holds_back(class) && self.contains(Self::FETCHING);
        match (asked, self.contains(Self::KEY_CHANGED), awaits_fetch) {
            _ if self.holds_back(class) && needs_strong => FenceMode::STRONG_ORDERING,
            (FenceMode::NONE, true, false) => FenceMode::INITIATOR_SMALL,
            (FenceMode::NONE, false, true) => FenceMode::FENCE,
            (FenceMode::NONE, true, true)
            | (FenceMode::FENCE, true, _)
            | (FenceMode::INITIATOR_SMALL, _, true) => FenceMode::SMALL_AND_FENCE,
            _ => asked,
        }
    }
}
