//! What travels between functions.

pub(crate) mod packet;
pub(crate) mod roce;
