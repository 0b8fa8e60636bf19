//! The driver polls a CQ into which a faulty device writes anything.
//!
//! The first byte chooses the kinds of CQ and inbox. Each 64 bytes after it are a CQE, whose own first
//! byte also says what the user does once it is polled.

#![no_main]

use std::collections::{HashSet, VecDeque};

use mlx5::prm::zerocopy::FromBytes;
use mlx5::prm::{CqDoorbellRecord, Cqe64};
use mlx5::raw::CqMemory;
use mlx5::sim::{Fabric, Profile};
use mlx5::{
    Access, Bytes, CqBuilder, Device, EntrySize, Pd, QpBuilder, Region, Request, SrqBuilder,
    Strides, Striding, Topology,
};

const DEPTH: u32 = 8;
const INBOX_COOKIE: u64 = u64::MAX;
const STRIDING: Striding = Striding::new(Bytes::new(64), Strides::new(8));
const TOPOLOGIES: [Topology; 5] = [
    Topology::List,
    Topology::Cyclic,
    Topology::EmulatedCyclic,
    Topology::MessageBased(STRIDING),
    Topology::PerPacket(STRIDING),
];

thread_local! {
    // The fabric is never stepped, so the model writes no CQE of its own.
    static PD: Pd = Pd::new(&Device::on_sim(&Fabric::stepped(1).add(Profile::cx8())).unwrap()).unwrap();
}

/// Puts `cqe` where the driver looks next, marked as written.
fn forge(memory: CqMemory, cqe: Cqe64) {
    // SAFETY: the CQ is alive, and nothing else uses its memory meanwhile.
    let record = unsafe { memory.record.cast::<CqDoorbellRecord>().read() };
    let index = record.consumer().consumer_index().value();
    let lap = index / memory.entries;
    let cqe = cqe.with_owner(lap % 2 == 1).with_validity_iteration_count(lap as u8);
    let end = (index % memory.entries + 1) as usize * memory.entry_bytes;
    // SAFETY: as above; the CQE is the end of an entry of the ring.
    unsafe { memory.ring.add(end - Cqe64::BYTES).cast().write(cqe) };
}

fn run(pd: &Pd, choice: u8, cqes: &[u8]) -> mlx5::Result<()> {
    let size = if choice & 1 == 0 { EntrySize::Bytes64 } else { EntrySize::Bytes128 };
    let topology = TOPOLOGIES[usize::from(choice >> 2) % TOPOLOGIES.len()];
    // A compressed CQE has no stride index, so the driver refuses the two together.
    let has_strides = matches!(topology, Topology::MessageBased(_) | Topology::PerPacket(_));
    let compressed = choice & 2 != 0 && !has_strides;
    let cq = CqBuilder::new(pd.device(), 128).entry_size(size).compressed(compressed);
    let mut cq = cq.create()?;
    let inbox = SrqBuilder::new(pd, &cq, 4).prefer(&[topology]).cookie(INBOX_COOKIE);
    let mut inbox = inbox.create_inbox(Bytes::new(256))?;
    let builder = QpBuilder::rc(pd, &cq).send_depth(DEPTH).recv_depth(DEPTH);
    let (own, mut receives) = builder.clone().replies_in_completions(true).create()?;
    let shared = builder.create_on(&inbox)?;
    let mut qp = own.connect(&shared.endpoint())?;
    let region = Region::new(pd, 64, Access::LOCAL_WRITE | Access::REMOTE_READ)?;

    let (mut cookies, mut pending, mut held) = (0.., HashSet::new(), VecDeque::new());
    for bytes in cqes.chunks_exact(Cqe64::BYTES) {
        let [sent, received] = [cookies.next().unwrap(), cookies.next().unwrap()];
        let read = Request::read(region.local(), region.remote()).cookie(sent);
        pending.extend(qp.post(read.signalled_if(bytes[0] & 1 == 0)).map(|()| sent));
        pending.extend(receives.post(region.local(), received).map(|()| received));

        forge(cq.memory(), Cqe64::read_from_bytes(bytes).unwrap());
        for outcome in cq.poll() {
            let cookie = match outcome {
                Ok(completion) => {
                    let cookie = completion.cookie();
                    held.extend(completion.into_message());
                    Some(cookie)
                }
                Err(error) => {
                    assert!(!error.to_string().is_empty());
                    error.cookie()
                }
            };
            let is_due =
                cookie.is_none_or(|cookie| cookie == INBOX_COOKIE || pending.remove(&cookie));
            assert!(is_due, "{cookie:?} completed twice, or was never posted");
        }
        assert!(receives.outstanding() <= DEPTH);

        let released = match bytes[0] >> 1 & 3 {
            0 => held.pop_front(),
            1 => held.pop_back(),
            _ => None,
        };
        if let Some(message) = released {
            assert!(inbox.bytes(&message).to_vec().len() <= 512);
            inbox.release(message);
        }
        inbox.refill();
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some((&choice, cqes)) = bytes.split_first() {
        PD.with(|pd| run(pd, choice, cqes)).unwrap();
    }
});
