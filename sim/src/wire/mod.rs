//! What travels between functions.

pub(crate) mod fault;
#[allow(dead_code, unreachable_pub)]
pub(crate) mod headers {
    include!(concat!(env!("OUT_DIR"), "/layouts.rs"));
}
pub(crate) mod ip;
pub(crate) mod packet;
pub(crate) mod pcap;
pub(crate) mod roce;
pub(crate) mod udp;
