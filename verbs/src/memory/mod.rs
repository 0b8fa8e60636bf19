//! Protection domains, and the regions and windows in them, and memory on the card.

mod card;
mod domain;
mod region;
mod window;

pub(crate) use card::Dm;
pub(crate) use domain::{Pd, Td};
pub(crate) use region::{Backing, Mr, rights};
pub(crate) use window::Mw;
