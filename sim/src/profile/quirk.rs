//! Ways in which a card, its firmware or its site may differ from what the model assumes.

use std::fmt;

/// Declares each quirk with its name.
macro_rules! quirks {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// One way in which a function departs from the model's usual behaviour, for
        /// [`Profile::with_quirk`](crate::Profile::with_quirk).
        ///
        /// Most stand for the other answer to something that is only inferred about cards. A quirk's
        /// name is also an option in a device's name, as in `sim:cx8,no-srq-events`.
        ///
        /// ```
        /// use mlx5_sim::{Profile, Quirk};
        ///
        /// let card = Profile::cx8().with_quirk(Quirk::NoSrqEvents);
        /// assert!(card.has(Quirk::from_name("no-srq-events").unwrap()));
        /// ```
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Quirk {
            $($(#[$doc])* #[doc = concat!("\n\nIts name is `", $name, "`.")] $variant,)*
        }

        impl Quirk {
            /// Every quirk.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name, such as `no-srq-events`.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

quirks! {
    // Memory and keys.
    /// Firmware refuses a memory key over a umem, as DPDK found that some does.
    NoUmemKeys = "no-umem-keys",
    /// Every memory key must have `relaxed_ordering_write`, so a write may pass earlier ones unless
    /// it has strong ordering. It sets the capability `mkc_order_write_after_write_ro_only`.
    RelaxedOnly = "relaxed-only",
    /// A UMR fails if its mask names the atomic right. It sets the capability
    /// `umr_modify_atomic_disabled`.
    NoUmrAtomic = "no-umr-atomic",

    // Ports, QPs and their transitions.
    /// Each transition of a UD QP must repeat the fields that Linux repeats.
    UdRepeatsFields = "ud-repeats-fields",
    /// Firmware refuses `dp_ordering_force`, although it announces it.
    RefusesForcedOrder = "refuses-forced-order",
    /// InfiniBand's service levels 4 to 7, and no others, have adaptive routing. On those, reads and
    /// writes land out of order whatever the QPs ask for. It sets the capability `ooo_sl_mask`.
    AdaptiveLevels = "adaptive-levels",
    /// A forced order holds even on a service level that has adaptive routing.
    ForcingKeepsOrder = "forcing-keeps-order",
    /// The P_Key table has limited membership of the default partition, and then full membership
    /// of partition 1.
    LimitedPkeyFirst = "limited-pkey-first",
    /// The port is Ethernet, and has an L2 table. It gets frames from other functions only while its
    /// MAC is both there and in its unicast list.
    L2Table = "l2-table",
    /// The port is Ethernet, and it and its uplink start down, as Linux leaves them.
    PortLeftDown = "port-left-down",
    /// A reset raises a port that a driver has taken down.
    ResetRaisesPort = "reset-raises-port",
    /// The port is a bond of two Ethernet ports.
    Bonded = "bonded",
    /// As `Bonded`, but without the capability `lag_dct`, and so without DC targets.
    BondRefusesDct = "bond-refuses-dct",
    /// As `Bonded`, and firmware refuses a QP that has no `lag_tx_port_affinity`.
    BondNeedsAffinity = "bond-needs-affinity",
    /// As `Bonded`, and the bond announces that it hashes the packets of QPs without affinity.
    HashingBond = "hashing-bond",
    /// Firmware refuses a QP or DC target whose `counter_set_id` is 0.
    RefusesCounterSet0 = "refuses-counter-set-0",

    // Receive queues.
    /// A QP that is halfway through a buffer of its SRQ has flushed it when 2ERR returns.
    InstantFlush = "instant-flush",
    /// A failed QP on an SRQ raises no last-WQE event.
    NoLastWqeEvent = "no-last-wqe-event",
    /// A shared receive queue raises no event at its low-water mark.
    NoSrqEvents = "no-srq-events",

    // Requests and completions.
}

impl Quirk {
    /// The quirk with this [name](Self::name).
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|quirk| quirk.name() == name)
    }
}

impl fmt::Display for Quirk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A set of quirks, cheap enough to ask on the data path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Quirks([bool; Quirk::ALL.len()]);

impl Default for Quirks {
    fn default() -> Self {
        Self([false; _])
    }
}

impl Quirks {
    pub(crate) fn has(&self, quirk: Quirk) -> bool {
        self.0[quirk as usize]
    }

    pub(super) fn add(&mut self, quirk: Quirk) {
        self.0[quirk as usize] = true;
    }
}
