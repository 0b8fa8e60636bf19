//! What travels between functions.

pub(crate) mod fault;
pub(crate) mod packet;
pub(crate) mod pcap;
pub(crate) mod roce;
pub(crate) mod udp;
