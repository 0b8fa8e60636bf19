//! Memory that requests can name: regions, the slices cut from them, and keys made of slices.

mod builder;
mod copier;
mod external;
mod indirect;
mod key;
mod on_card;
mod pool;
mod region;
mod registered;
mod word;

pub use builder::RegionBuilder;
pub use copier::Copier;
pub use external::{ExternalRegion, HugePage};
pub(crate) use indirect::window_key;
pub use indirect::{IndirectRegion, Window};
pub(crate) use key::base_context;
pub use on_card::DeviceRegion;
pub use pool::BufferPool;
pub use region::Region;
pub(crate) use registered::check_placement;
pub use word::{Word, WordValue};
