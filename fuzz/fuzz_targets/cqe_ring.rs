//! Polls any bytes as a completion queue, with compression, scattered data and strides.

#![no_main]

use mlx5_prm::cqe::{CompletionRing, Cqe};
use mlx5_prm::explain::CompletionFailure;
use mlx5_prm::{Cqe64, CqeSize};

libfuzzer_sys::fuzz_target!(|input: (CqeSize, bool, u8, &[u8])| {
    let (size, compression, start, bytes) = input;
    let bytes = &bytes[..bytes.len().checked_ilog2().map_or(0, |log| 1 << log)];
    let Ok(ring) = CompletionRing::new(bytes, size) else { return };
    let ring = if compression { ring.with_compression() } else { ring };
    let (mut index, mut previous) = (u32::from(start), Cqe64::new());
    for _ in 0..64 {
        let Ok(Some(entry)) = ring.get(index) else { return };
        assert!(!entry.to_string().is_empty());
        index += 1;
        match entry {
            Cqe::Success { cqe, scattered } => {
                assert!(
                    scattered.is_none_or(|data| data.len() == cqe.striding().length().get().into())
                );
                previous = *cqe;
            }
            Cqe::Failure(cqe) => {
                assert!(format!("{:#}", CompletionFailure::new(cqe)).contains("Look at"))
            }
            Cqe::Compressed(block) => {
                index += block.minis().len() as u32 - 1;
                let last = block.expand(&previous).last().unwrap();
                assert_eq!((last.qpn(), last.opcode()), (previous.qpn(), previous.opcode()));
                previous = last;
            }
            _ => unreachable!("the ring hides invalid entries"),
        }
    }
});
