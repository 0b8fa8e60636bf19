//! The firmware's report of its own failure, which the kernel prints one value to a line.

use std::fmt::{self, Display, Formatter};

use mlx5_prm::{Enum, HealthSyndrome};

use crate::failure::{Explanation, Failure};
use crate::fields::Fields;

/// What a read over PCI gives when nothing answers.
const ALL_ONES: u64 = u32::MAX as u64;

/// A report, or one line of it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Health {
    /// Where the latest line stands in the order in which the kernel prints them.
    pub(crate) rank: usize,
    /// The line has words that other drivers print too, so it cannot start a report.
    pub(crate) is_vague: bool,
    pub(crate) fields: Fields,
    /// The firmware's version, as the kernel knows it.
    pub(crate) version: Option<[u64; 3]>,
}

impl Health {
    /// Adds `line`, unless it belongs to a later report. Then it is given back.
    pub(crate) fn add(&mut self, line: Self) -> Option<Self> {
        if line.rank <= self.rank {
            return Some(line);
        }
        self.fields.retain(|(name, _)| line.field(name).is_none());
        self.fields.extend(line.fields);
        (self.rank, self.version) = (line.rank, self.version.or(line.version));
        None
    }

    fn field(&self, name: &str) -> Option<u64> {
        self.fields.iter().find(|(other, _)| *other == name).map(|(_, value)| *value)
    }

    fn syndrome(&self) -> Option<HealthSyndrome> {
        Some(HealthSyndrome::from_raw(self.field("synd")?.try_into().ok()?))
    }

    fn is_unreadable(&self) -> bool {
        self.field("synd") == Some(u8::MAX.into())
            || self.fields.iter().any(|&(name, value)| {
                ["hw_id", "assert_exit_ptr", "fw_ver"].contains(&name) && value == ALL_ONES
            })
    }

    pub(crate) fn failure(&self) -> Failure {
        const GONE: &str = "the card may have been reset or left the PCI bus; look for PCI errors";
        if self.is_unreadable() {
            let meaning =
                "The card does not answer on the PCI bus, so every value reads as all ones.";
            return Failure::Other(Explanation::local(meaning, &[GONE]));
        }
        const VENDOR: &str = "only the vendor can read `ext_synd` and the `assert_` values; newer firmware may have a fix";
        let syndrome = self.syndrome();
        let meaning = syndrome.and_then(|it| it.variant()).map(|variant| variant.doc());
        let meaning = meaning.filter(|meaning| !meaning.is_empty());
        let hints: &[&str] = match syndrome {
            Some(HealthSyndrome::HIGH_TEMP_ERR) => &["check the flow of air over the card"],
            Some(HealthSyndrome::FW_CRC_ERR) => &["write the firmware to the card again"],
            Some(HealthSyndrome::ICM_FETCH_PCI_ERR | HealthSyndrome::ICM_PCI_POISONED_ERR) => {
                &["look for PCI and IOMMU errors in the kernel's log", VENDOR]
            }
            Some(_) => &[VENDOR],
            None if self.field("assert_var[0]").is_some_and(|value| value != ALL_ONES) => {
                &["the report ends before its line `synd`, which gives the cause"]
            }
            None => &[GONE],
        };
        let meaning = meaning.unwrap_or("The kernel found that the card has stopped working.");
        Failure::Other(Explanation::local(meaning, hints))
    }
}

impl Display for Health {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str("health report")?;
        if self.is_unreadable() {
            return f.write_str(" that could not be read");
        }
        if let Some([major, minor, patch]) = self.version {
            write!(f, " of firmware {major}.{minor}.{patch}")?;
        }
        if let Some(syndrome) = self.syndrome() {
            write!(f, ", syndrome {syndrome}")?;
        }
        self.field("ext_synd").map_or(Ok(()), |code| write!(f, ", ext_synd {code:#x}"))
    }
}
