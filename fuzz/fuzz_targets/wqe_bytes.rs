//! Any bytes, as a WQE of every kind of queue.

#![no_main]

use mlx5_prm::wqe::{ReceiveQueue, ReceiveWqe, SendWqe, Transport};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for transport in
        [Transport::Rc, Transport::Ud, Transport::Dc, Transport::Xrc, Transport::Ethernet]
    {
        let Ok(wqe) = SendWqe::parse(bytes, transport) else { continue };
        // Nothing past the WQE's own length may matter.
        let alone = SendWqe::parse(&bytes[..wqe.control().wqe_bytes()], transport).unwrap();
        assert_eq!((wqe.to_string(), wqe.payload_len()), (alone.to_string(), alone.payload_len()));
    }
    for queue in [ReceiveQueue::Own, ReceiveQueue::Shared] {
        if let Ok(wqe) = ReceiveWqe::parse(bytes, queue) {
            assert_eq!(wqe.to_string().matches("lkey").count(), wqe.buffers().len());
        }
    }
});
