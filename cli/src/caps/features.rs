//! Which of the driver's features a card's current capabilities allow.

use mlx5::sim::Profile;
use mlx5::{Capabilities, Denial, Feature};

/// Each feature's name, and why the card lacks it if it does.
pub(super) fn summary(card: &Profile) -> impl Iterator<Item = (&'static str, Option<Denial>)> {
    let caps = Capabilities::from_pages(|which| card.page(which).map(|(current, _)| *current));
    Feature::ALL.iter().map(move |&feature| (feature.name(), caps.denial(feature)))
}
