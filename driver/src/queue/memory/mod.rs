//! Memory that requests can name: regions, the slices cut from them, and keys made of slices.

mod external;
mod indirect;
mod key;
mod region;
mod registered;

pub use external::{ExternalRegion, HugePage};
pub use indirect::{IndirectRegion, Window};
pub use region::Region;
