//! What a function claims to be.

/// The identity and capabilities of a card.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Profile {}
