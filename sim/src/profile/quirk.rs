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

    // Receive queues.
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
