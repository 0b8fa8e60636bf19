//! What the targets for the model's data path share.

use mlx5_prm::*;

use mlx5_testkit::end::{DC, End, RC, Setup, UD};
use mlx5_testkit::scene::{DATA, UMEM};

/// How much of an end's data its key covers.
const COVERED: u64 = 16 << 10;
const GUARD: usize = 4096;

pub(crate) const SETUPS: [Setup; 7] = [
    RC,
    UD,
    DC,
    Setup { rmp: Some(WqType::LINKED_LIST_STRIDING), ..RC },
    Setup { rmp: Some(WqType::CYCLIC), ..RC },
    Setup {
        qp: |qpc| qpc.with_dp_ordering(DpOrdering::OOO_ALL),
        rmp: Some(WqType::LINKED_LIST),
        ..RC
    },
    Setup {
        qp: |qpc| {
            qpc.with_cs_req(RequesterScatter::UP_TO_64B).with_cs_res(ResponderScatter::UP_TO_64B)
        },
        cq: |cqc| {
            (cqc.with_cqe_sz(CqeSize::BYTES_128).with_oi(true).with_cqe_comp_en(true))
                .with_cqe_compression_layout(CqeCompressionLayout::ENHANCED)
        },
        ..RC
    },
];

/// Replaces the end's key with one over the start of its data.
pub(crate) fn narrow(end: &mut End) {
    let key = Mkey::new().with_key(end.key);
    end.run(&DestroyMkeyIn::new().with_mkey_index(key.index())).unwrap();
    let mut command = end.key().with_mkey_umem_offset(DATA);
    let mkc = command.memory_key_mkey_entry_mut();
    *mkc = mkc.with_start_addr(end.address(0)).with_len(COVERED).with_mkey_7_0(key.tag());
    end.key = key.with_index(end.run(&command).unwrap().mkey_index()).key();
    end.write(end.address(0), &[0xa5; COVERED as usize]);
}

/// No byte beside the key's has changed, and stopping the QP leaves no WQE unfinished.
pub(crate) fn check(end: &End) {
    end.run(&Qp2errIn::new().with_qpn(end.qpn)).unwrap();
    end.function.fabric().run_until_idle();
    let qpc = end.query_qp(end.qpn);
    assert_eq!(qpc.hw_sq_wqebb_counter(), qpc.sw_sq_wqebb_counter());
    for start in [DATA - GUARD as u64, DATA + COVERED, UMEM - GUARD as u64] {
        assert!(end.read_bytes(end.memory + start, GUARD) == [0; GUARD]);
    }
}
