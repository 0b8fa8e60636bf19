//! Memory that requests can name: regions, the slices cut from them, and keys made of slices.

mod external;
mod indirect;
mod key;
mod region;
mod slice;

pub use external::{ExternalRegion, HugePage};
pub use indirect::{IndirectRegion, Window};
pub use key::Access;
pub(crate) use key::{ANY_QP, translation, translation_slots};
pub use region::Region;
pub use slice::{LocalSlice, OutOfBounds, RemoteSlice};
