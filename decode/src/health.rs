//! The firmware's report of its own failure, which the kernel prints one value to a line.

use std::fmt::{self, Display, Formatter};

use mlx5_prm::{Enum, HealthSyndrome};

use crate::failure::{Explanation, Failure};
use crate::fields::Fields;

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

    pub(crate) fn failure(&self) -> Failure {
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
            None => &["the card may have been reset or left the PCI bus; look for PCI errors"],
        };
        let meaning = meaning.unwrap_or("The kernel found that the card has stopped working.");
        Failure::Other(Explanation::local(meaning, hints))
    }
}

impl Display for Health {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str("health report")?;
        if let Some([major, minor, patch]) = self.version {
            write!(f, " of firmware {major}.{minor}.{patch}")?;
        }
        if let Some(syndrome) = self.syndrome() {
            write!(f, ", syndrome {syndrome}")?;
        }
        self.field("ext_synd").map_or(Ok(()), |code| write!(f, ", ext_synd {code:#x}"))
    }
}
