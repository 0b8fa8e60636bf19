//! A received message that an inbox lends out.

/// The right to read one received message, until it is given to [`Inbox::release`](crate::Inbox::release).
///
/// A message that is dropped instead keeps its buffer from the device for good.
#[derive(Debug)]
#[must_use = "a message's buffer is lost unless the message is released"]
pub struct Message {
    pub(crate) inbox: u64,
    pub(crate) offset: usize,
    pub(crate) len: u32,
    pub(crate) buffer: u32,
    pub(crate) strides: u32,
    pub(crate) is_first: bool,
    pub(crate) is_last: bool,
}

impl Message {
    /// Whether it starts a message of the sender's. Only a queue with a completion
    /// [per packet](crate::Topology::PerPacket) delivers one in pieces.
    pub fn is_first(&self) -> bool {
        self.is_first
    }

    /// Whether it ends a message of the sender's.
    pub fn is_last(&self) -> bool {
        self.is_last
    }
}
