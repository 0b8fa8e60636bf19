//! What a function says about itself: its identity and its capability pages.

mod cards;
mod quirk;
mod saved;

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use mlx5_prm::{CapType, CmdHcaCap, HcaCapUnion, Layout, PortType, u15};
use zerocopy::IntoBytes;

pub(crate) use cards::DEVICE_MEMORY_START;
pub use quirk::Quirk;
pub(crate) use quirk::Quirks;

/// What a function's port is attached to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LinkLayer {
    /// An InfiniBand subnet whose manager has already given the port a LID.
    InfiniBand,
    /// Ethernet, with RoCE.
    Ethernet,
}

/// The card that a function imitates.
///
/// The firmware refuses whatever the profile's capabilities deny, so a changed page changes what
/// the function does:
///
/// ```
/// use mlx5_prm::CapType;
/// use mlx5_prm::zerocopy::IntoBytes;
/// use mlx5_sim::{LinkLayer, Profile};
///
/// let card = Profile::cx7().with_link_layer(LinkLayer::Ethernet);
/// let general = card.general().with_atomic(false);
/// let card = card.with_page(CapType::GENERAL, general.as_bytes(), general.as_bytes());
/// assert!(card.general().roce() && !card.general().atomic());
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Profile {
    name: String,
    device_id: u16,
    firmware: [u16; 3],
    current: CapPages,
    maximum: CapPages,
    quirks: Quirks,
}

/// One set of capability pages. A page that is absent reads as zeros.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct CapPages(BTreeMap<u16, Box<HcaCapUnion>>);

impl CapPages {
    pub(crate) fn page(&self, which: CapType) -> Option<&HcaCapUnion> {
        self.0.get(&which.raw().value()).map(Box::as_ref)
    }

    pub(crate) fn page_mut(&mut self, which: CapType) -> &mut HcaCapUnion {
        self.0.entry(which.raw().value()).or_default()
    }

    /// A page, seen as the layout that it starts with.
    pub(crate) fn get<L: Layout>(&self, which: CapType) -> &L {
        static ABSENT: HcaCapUnion = HcaCapUnion::new();
        let page = self.page(which).unwrap_or(&ABSENT);
        L::ref_from_prefix(page.as_bytes()).expect("no capability layout is longer than a page").0
    }

    pub(crate) fn general(&self) -> &CmdHcaCap {
        self.get(CapType::GENERAL)
    }

    fn set(&mut self, which: CapType, bytes: &[u8]) {
        let mut page = HcaCapUnion::new();
        page.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
        *self.page_mut(which) = page;
    }

    fn remove(&mut self, which: CapType) {
        self.0.remove(&which.raw().value());
    }
}

impl Profile {
    /// A card with no capabilities at all, to be given the pages of a real one.
    ///
    /// Until they are set, its device id and firmware version are those of [`Profile::cx8`].
    pub fn empty(name: impl Into<String>) -> Self {
        let (current, maximum, quirks) = Default::default();
        let (device_id, firmware) = (cards::CX8.device_id, cards::CX8.firmware);
        Self { name: name.into(), device_id, firmware, current, maximum, quirks }
    }

    /// A ConnectX-5 on InfiniBand.
    pub fn cx5() -> Self {
        cards::CX5.profile()
    }

    /// A ConnectX-6 on InfiniBand. It adds relaxed ordering and enhanced CQE compression.
    pub fn cx6() -> Self {
        cards::CX6.profile()
    }

    /// A ConnectX-7 on InfiniBand. It adds forcing the ordering level.
    pub fn cx7() -> Self {
        cards::CX7.profile()
    }

    /// A ConnectX-8 on InfiniBand. It adds direct data placement and message-based receive queues.
    pub fn cx8() -> Self {
        cards::CX8.profile()
    }

    /// Changes the port's link layer, and with it the capabilities that only one of them has.
    #[must_use]
    pub fn with_link_layer(mut self, link_layer: LinkLayer) -> Self {
        if link_layer != self.link_layer() {
            cards::set_link_layer(&mut self.current, link_layer);
            cards::set_link_layer(&mut self.maximum, link_layer);
        }
        self
    }

    /// Replaces a capability page: its values at power-on, and the most that a driver may set.
    /// What is missing from the end of a page is zero.
    ///
    /// # Panics
    /// If either is longer than a page, [`HcaCapUnion::BYTES`].
    #[must_use]
    pub fn with_page(mut self, which: CapType, current: &[u8], maximum: &[u8]) -> Self {
        self.current.set(which, current);
        self.maximum.set(which, maximum);
        self
    }

    /// Has the function depart from the model's usual behaviour in one more way.
    #[must_use]
    pub fn with_quirk(mut self, quirk: Quirk) -> Self {
        self.quirks.add(quirk);
        for pages in [&mut self.current, &mut self.maximum] {
            cards::announce(pages, quirk);
        }
        self
    }

    /// Changes the PCI device id.
    #[must_use]
    pub fn with_device_id(self, device_id: u16) -> Self {
        Self { device_id, ..self }
    }

    /// Changes the firmware's major, minor and sub-minor version.
    #[must_use]
    pub fn with_firmware(self, firmware: [u16; 3]) -> Self {
        Self { firmware, ..self }
    }

    /// The name, such as `cx8`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The PCI device id.
    pub fn device_id(&self) -> u16 {
        self.device_id
    }

    /// The firmware's major, minor and sub-minor version.
    pub fn firmware(&self) -> [u16; 3] {
        self.firmware
    }

    /// The link layer, as the general capabilities give it.
    pub fn link_layer(&self) -> LinkLayer {
        match self.general().port_type() {
            PortType::ETH => LinkLayer::Ethernet,
            _ => LinkLayer::InfiniBand,
        }
    }

    /// Whether the profile was given this quirk.
    pub fn has(&self, quirk: Quirk) -> bool {
        self.quirks.has(quirk)
    }

    /// The most that the card can do, by its general capabilities.
    pub fn general(&self) -> &CmdHcaCap {
        self.maximum.general()
    }

    /// A capability page at power-on and at its maximum, if the card has it.
    pub fn page(&self, which: CapType) -> Option<(&HcaCapUnion, &HcaCapUnion)> {
        self.current.page(which).zip(self.maximum.page(which))
    }

    /// The capability pages that the card has, in order.
    pub fn page_types(&self) -> impl Iterator<Item = CapType> {
        self.maximum.0.keys().map(|&number| CapType::from_raw(u15::new(number)))
    }

    pub(crate) fn quirk_set(&self) -> Quirks {
        self.quirks
    }

    pub(crate) fn power_on(&self) -> &CapPages {
        &self.current
    }

    pub(crate) fn maximum(&self) -> &CapPages {
        &self.maximum
    }
}

impl fmt::Debug for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Profile")
            .field("name", &self.name)
            .field("link_layer", &self.link_layer())
            .finish_non_exhaustive()
    }
}

/// A name that is none of the built-in profiles.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnknownProfile(String);

impl fmt::Display for UnknownProfile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = cards::ALL.map(|card| card.name).join(", ");
        write!(f, "there is no profile {:?}; there are {names}", self.0)
    }
}

impl std::error::Error for UnknownProfile {}

/// The built-in profile of this name, `cx5` to `cx8`.
impl FromStr for Profile {
    type Err = UnknownProfile;

    fn from_str(name: &str) -> Result<Self, UnknownProfile> {
        let card = cards::ALL.into_iter().find(|card| card.name.eq_ignore_ascii_case(name));
        card.map(cards::Card::profile).ok_or_else(|| UnknownProfile(name.into()))
    }
}
