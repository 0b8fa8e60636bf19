//! How far the device may reorder the placement of data, and how that is chosen.

use std::fmt;

use mlx5_prm::{BitSet, DpOrdering, ServiceLevel, u4};

use super::TransportKind;
use super::detail::lacks;
use crate::values::{Capabilities, Error, Feature, Result};

/// How far data of one queue pair may reach memory out of order. Completions stay in order.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Placement {
    /// As the InfiniBand standard orders it.
    #[default]
    InOrder = 0,
    /// Reads and writes in any order, as adaptive routing needs.
    ReadsAndWrites = 1,
    /// Sends as well: direct data placement.
    All = 2,
}

impl Placement {
    pub(crate) fn from_code(code: u8) -> Option<Self> {
        [Self::InOrder, Self::ReadsAndWrites, Self::All].get(usize::from(code)).copied()
    }

    /// The most that a device offers for a transport.
    pub(crate) fn supported(caps: &Capabilities, transport: TransportKind) -> Self {
        match transport.properties().reliable {
            Some(reliable) if reliable.direct_placement.is_some_and(|it| caps.supports(it)) => {
                Self::All
            }
            Some(reliable) if caps.supports(reliable.adaptive_routing) => Self::ReadsAndWrites,
            Some(_) | None => Self::InOrder,
        }
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::InOrder => "in-order placement only",
            Self::ReadsAndWrites => "out-of-order reads and writes",
            Self::All => "out-of-order reads, writes and sends",
        })
    }
}

/// Whether a feature is to be used.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Preference {
    /// Never; an error if the device cannot be kept from it.
    No,
    /// Always; an error if the device cannot do it.
    Yes,
    /// If the device can.
    Try,
    /// As the driver sees fit, which is the same as `Try`.
    Auto,
}

impl fmt::Display for Preference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::No => "no",
            Self::Yes => "yes",
            Self::Try => "try",
            Self::Auto => "auto",
        })
    }
}

/// The settings from which a queue's [`Placement`] follows: the highest level that the device
/// supports and both settings allow.
///
/// A queue without a policy asks for in-order placement.
///
/// ```
/// use mlx5::{PlacementPolicy, Preference};
///
/// let policy = PlacementPolicy::new()
///     .adaptive_routing(Preference::Yes)
///     .direct_placement(Preference::No);
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct PlacementPolicy {
    adaptive_routing: Preference,
    direct_placement: Preference,
}

impl Default for PlacementPolicy {
    fn default() -> Self {
        Self::new()
    }
}

impl PlacementPolicy {
    /// Allows whatever the device supports.
    pub const fn new() -> Self {
        Self { adaptive_routing: Preference::Auto, direct_placement: Preference::Try }
    }

    /// Whether packets may take different routes, so that reads and writes land out of order.
    ///
    /// On InfiniBand, `Yes` and `No` also choose the first service level that the subnet routes so,
    /// if the port [tells](crate::Port::adaptive_levels).
    #[must_use]
    pub const fn adaptive_routing(self, adaptive_routing: Preference) -> Self {
        Self { adaptive_routing, ..self }
    }

    /// Whether sends may land out of order too. It needs adaptive routing.
    #[must_use]
    pub const fn direct_placement(self, direct_placement: Preference) -> Self {
        Self { direct_placement, ..self }
    }

    /// The first service level that has adaptive routing, or lacks it, as this policy demands.
    /// `adaptive` has a bit for each level that has it, and `named` is the only level allowed.
    pub(crate) fn service_level(self, named: Option<u8>, adaptive: u16) -> Result<u8> {
        let (wanted, wish) = match self.adaptive_routing {
            Preference::Yes => (true, "with"),
            Preference::No => (false, "without"),
            Preference::Try | Preference::Auto => return Ok(named.unwrap_or(0)),
        };
        let mut allowed = named.map_or(0..=15, |level| level..=level);
        allowed.find(|&level| is_among(adaptive, level) == wanted).ok_or_else(|| {
            let found = match named {
                Some(level) => format!("service level {level} is not one"),
                None => "the port has no service level".into(),
            };
            Error::invalid(format!(
                "adaptive routing `{}` cannot be met: {found} {wish} it (`ooo_sl_mask` is \
                 {adaptive:#06x})",
                self.adaptive_routing
            ))
        })
    }

    fn resolve(self, supported: Placement, can_force: bool) -> Result<Resolved> {
        let (mut least, mut most) = (Placement::InOrder, supported);
        match self.adaptive_routing {
            Preference::Yes => least = Placement::ReadsAndWrites,
            Preference::No => most = Placement::InOrder,
            Preference::Try | Preference::Auto => {}
        }
        match self.direct_placement {
            Preference::Yes => least = Placement::All,
            Preference::No => most = most.min(Placement::ReadsAndWrites),
            Preference::Try | Preference::Auto => {}
        }
        let forced = least > Placement::InOrder || most < supported;
        let obstacle = if least > supported {
            let capability = match least {
                Placement::All => "dp_ordering_ooo_all_*",
                Placement::ReadsAndWrites | Placement::InOrder => "dp_ordering_ooo_rw_*",
            };
            format!("; {}", lacks(capability))
        } else if least > most {
            ", but direct placement needs adaptive routing".into()
        } else if forced && !can_force {
            format!(
                ", but cannot be made to override its own setting: {}",
                lacks("dp_ordering_force")
            )
        } else {
            return Ok(Resolved { level: most, forced, may_reorder: most > Placement::InOrder });
        };
        Err(Error::invalid(format!(
            "adaptive routing `{}` with direct placement `{}` cannot be met: the device supports \
             {supported} (capabilities `dp_ordering_ooo_rw_*` and `dp_ordering_ooo_all_*`){obstacle}",
            self.adaptive_routing, self.direct_placement,
        )))
    }
}

/// What a context is given.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Resolved {
    pub(crate) level: Placement,
    /// Whether `level` overrides what the administrator set for the whole adapter.
    pub(crate) forced: bool,
    /// Whether fences must reckon with out-of-order placement.
    pub(crate) may_reorder: bool,
}

impl Resolved {
    pub(crate) fn new(
        caps: &Capabilities,
        transport: TransportKind,
        policy: Option<PlacementPolicy>,
    ) -> Result<Self> {
        let supported = Placement::supported(caps, transport);
        let can_force = caps.supports(Feature::ForcedPlacement);
        policy.map_or(Ok(Self::in_order(supported, can_force)), |p| p.resolve(supported, can_force))
    }

    /// In order as far as the device can promise it.
    fn in_order(supported: Placement, can_force: bool) -> Self {
        let capable = supported > Placement::InOrder;
        Self {
            level: Placement::InOrder,
            forced: capable && can_force,
            may_reorder: capable && !can_force,
        }
    }

    /// The value of a context's `dp_ordering`.
    pub(crate) fn dp_ordering(self) -> DpOrdering {
        match self.level {
            Placement::InOrder => DpOrdering::IBTA,
            Placement::ReadsAndWrites => DpOrdering::OOO_RW,
            Placement::All => DpOrdering::OOO_ALL,
        }
    }
}

/// Whether a service level, which is below 16, is in a mask such as `ooo_sl_mask`.
pub(crate) fn is_among(levels: u16, level: u8) -> bool {
    BitSet::from(levels).contains(ServiceLevel::from_raw(u4::new(level)))
}

#[cfg(test)]
mod tests {
    use mlx5_prm::{Dctc, Qpc};

    use super::*;

    fn level(name: &str) -> Placement {
        let index = ["ibta", "ooo_rw", "ooo_all"].iter().position(|n| *n == name).unwrap();
        Placement::from_code(index as u8).unwrap()
    }

    fn preference(name: &str) -> Preference {
        let all = [Preference::No, Preference::Yes, Preference::Try, Preference::Auto];
        all.into_iter().find(|p| p.to_string() == name).unwrap()
    }

    #[test]
    fn every_decision_agrees_with_ucx() {
        let rows: Vec<Vec<&str>> = include_str!("../../tests/vectors/dp_ordering.tsv")
            .lines()
            .skip(1)
            .map(|line| line.split('\t').collect())
            .collect();
        assert_eq!(rows.len(), 192);
        for row in rows {
            let [cap, can_force, verbs, ar, ddp, result, want, force, bit0, bit1, _, strong] =
                row[..]
            else {
                panic!("{row:?}")
            };
            let policy = PlacementPolicy::new()
                .adaptive_routing(preference(ar))
                .direct_placement(preference(ddp));
            let Ok(got) = policy.resolve(level(cap), can_force == "1") else {
                assert_eq!(result, "error", "{row:?}");
                continue;
            };
            assert_eq!(
                (result, got.level, got.forced),
                ("ok", level(want), force == "1"),
                "{row:?}"
            );
            let qpc = Qpc::new().with_dp_ordering(got.dp_ordering());
            let dctc = Dctc::new().with_dp_ordering(got.dp_ordering());
            let bits = (bit0 == "1", bit1 == "1");
            assert_eq!((qpc.dp_ordering_0(), qpc.dp_ordering_1()), bits, "{row:?}");
            assert_eq!((dctc.dp_ordering_0(), dctc.dp_ordering_1()), bits, "{row:?}");
            // The other half of the rows is about QPs made through verbs.
            if verbs == "0" {
                assert_eq!(got.may_reorder, strong == "1", "{row:?}");
            }
        }
    }

    #[test]
    fn a_conflict_names_both_settings_and_the_capability() {
        let policy = PlacementPolicy::new()
            .adaptive_routing(Preference::No)
            .direct_placement(Preference::Yes);
        let text = policy.resolve(Placement::All, true).unwrap_err().to_string();
        for part in ["routing `no`", "placement `yes`", "dp_ordering_ooo_all", "needs adaptive"] {
            assert!(text.contains(part), "{text}");
        }
        let policy = PlacementPolicy::new().adaptive_routing(Preference::No);
        let text = policy.resolve(Placement::ReadsAndWrites, false).unwrap_err().to_string();
        assert!(text.contains("`dp_ordering_force`"), "{text}");
    }

    #[test]
    fn an_order_that_cannot_be_forced_is_not_trusted() {
        assert!(Resolved::in_order(Placement::ReadsAndWrites, false).may_reorder);
        assert!(!Resolved::in_order(Placement::ReadsAndWrites, true).may_reorder);
        assert!(!Resolved::in_order(Placement::InOrder, false).may_reorder);
    }
}
