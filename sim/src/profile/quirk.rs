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
    /// As `NoUmrAtomic`, without the capability that says so.
    UnannouncedNoUmrAtomic = "unannounced-no-umr-atomic",
    /// Firmware refuses a memory key that starts above the CPU's addresses.
    LowKeysOnly = "low-keys-only",
    /// A key reaches only 4 KiB for each entry in its list of pages, whatever its `log_page_size`.
    SmallKeyPages = "small-key-pages",
    /// Firmware refuses a relaxed key unless it also relaxes `order_read_after_write`.
    NeedsRelaxedReads = "needs-relaxed-reads",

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
    /// The port is Ethernet, and reports a MAC of zeros, as a virtual function does until it is given one.
    NoMac = "no-mac",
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
    /// On a bond, a QP loses its `lag_tx_port_affinity`.
    BondIgnoresAffinity = "bond-ignores-affinity",
    /// An Ethernet port starts down, and firmware refuses to raise it.
    PortStaysDown = "port-stays-down",
    /// An InfiniBand port has a link, but no subnet manager gets it to be active.
    NoSubnetManager = "no-subnet-manager",
    /// Firmware refuses a UD QP's transition that names its PD again.
    UdRefusesRepeats = "ud-refuses-repeats",
    /// A QP in the error state gives 0 as its `next_rcv_psn`.
    FailedQpForgetsPsn = "failed-qp-forgets-psn",
    /// After 2ERR has returned, a QP goes on until it has finished the requests that it was given.
    LateStop = "late-stop",
    /// A QP's `hw_sq_wqebb_counter` moves only with its completions.
    LazySendCounter = "lazy-send-counter",
    /// Whatever is wrong with a command, firmware answers `BAD_PARAM`.
    PlainStatuses = "plain-statuses",

    // Receive queues.
    /// A QP that is halfway through a buffer of its SRQ has flushed it when 2ERR returns.
    InstantFlush = "instant-flush",
    /// A failed QP on an SRQ raises no last-WQE event.
    NoLastWqeEvent = "no-last-wqe-event",
    /// A shared receive queue raises no event at its low-water mark.
    NoSrqEvents = "no-srq-events",
    /// On a message-based queue, an empty message takes a stride.
    EmptyMessageTakesStride = "empty-message-takes-stride",
    /// A message-based queue puts a message of one packet into a buffer's tail if it fits.
    LateFillers = "late-fillers",
    /// A message-based queue takes a message beyond its longest if its buffer has room.
    LongMessagesFit = "long-messages-fit",
    /// A send to a QP with no receive queue is told to wait, as if the queue were empty.
    RnrWithoutQueue = "rnr-without-queue",
    /// A DC target keeps half a message until its initiator connects again.
    DcKeepsBuffers = "dc-keeps-buffers",

    // Requests and completions.
    /// A DC target does not answer an initiator that has the wrong access key.
    DcIgnoresWrongKeys = "dc-ignores-wrong-keys",
    /// A DC target takes one read or atomic at a time from each initiator.
    DcOneRead = "dc-one-read",
    /// A NOP on a UD QP fails as a malformed WQE.
    NoUdNop = "no-ud-nop",
    /// A NOP on an RC QP travels as an empty write.
    NopTakesPsn = "nop-takes-psn",
    /// A WQE with strong ordering waits for earlier sends and writes only.
    StrongOrderPassesReads = "strong-order-passes-reads",
    /// An unsignalled WQE is flushed without a completion.
    FlushesOnlySignalled = "flushes-only-signalled",
    /// An 8-byte atomic's result in a CQE is in the host's byte order.
    HostOrderReplies = "host-order-replies",
    /// A CQE's signature is 0.
    NoCqeSignature = "no-cqe-signature",
    /// An error completion's vendor syndrome is 0.
    NoVendorSyndromes = "no-vendor-syndromes",
    /// A CQ overruns with one entry still free.
    CqKeepsSpare = "cq-keeps-spare",

    // Released quirks keep their numbers, so later ones follow here.
    /// An InfiniBand port has four GIDs, as its subnet manager has given it three alias GUIDs.
    AliasGuids = "alias-guids",
    /// A message that finds no receive does not count in `out_of_buffer`.
    NoBufferCount = "no-buffer-count",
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
