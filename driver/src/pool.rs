//! What the queues of a device share.

#[derive(Debug, Default)]
pub(crate) struct Pools {}
