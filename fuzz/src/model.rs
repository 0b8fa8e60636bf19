//! What the targets for the model's data path share.

use arbitrary::Arbitrary;
use mlx5_prm::*;
use mlx5_sim::{LinkLayer, Profile};

use mlx5_testkit::end::{DC, End, RC, Setup, UD};
use mlx5_testkit::scene::{DATA, UMEM};

/// How much of an end's data its key covers: enough for a striding receive and the longest message.
pub const COVERED: u64 = 40 << 10;
const GUARD: usize = 4096;

/// The kinds of queue.
#[derive(Debug, Clone, Copy, PartialEq, Arbitrary)]
pub enum Queues {
    Rc,
    Ud,
    UdOnRoce,
    Dc,
    DcStriding,
    Striding,
    Cyclic,
    Unordered,
    Scattered,
    Compressed,
}

impl Queues {
    pub fn setup(self) -> Setup {
        let compressed = |cqc: Cqc| {
            cqc.with_cqe_comp_en(true).with_cqe_compression_layout(CqeCompressionLayout::ENHANCED)
        };
        match self {
            Self::Rc => RC,
            Self::Ud => UD,
            Self::UdOnRoce => Setup {
                profile: || Profile::cx8().with_link_layer(LinkLayer::Ethernet),
                rmp: Some(WqType::LINKED_LIST),
                ..UD
            },
            Self::Dc => DC,
            Self::DcStriding => Setup { rmp: Some(WqType::LINKED_LIST_STRIDING), ..DC },
            Self::Striding => Setup { rmp: Some(WqType::LINKED_LIST_STRIDING), ..RC },
            Self::Cyclic => Setup { rmp: Some(WqType::CYCLIC), ..RC },
            Self::Unordered => Setup {
                qp: |qpc| qpc.with_dp_ordering(DpOrdering::OOO_ALL),
                rmp: Some(WqType::LINKED_LIST),
                ..RC
            },
            Self::Scattered => Setup {
                qp: |qpc| {
                    qpc.with_cs_req(RequesterScatter::UP_TO_64B)
                        .with_cs_res(ResponderScatter::UP_TO_64B)
                },
                cq: |cqc| cqc.with_cqe_sz(CqeSize::BYTES_128).with_oi(true),
                ..RC
            },
            Self::Compressed => Setup { cq: compressed, ..RC },
        }
    }
}

/// Replaces the end's key with one over the start of its data.
pub fn narrow(end: &mut End) {
    let key = Mkey::new().with_key(end.key);
    end.run(&DestroyMkeyIn::new().with_mkey_index(key.index())).unwrap();
    let mut command = end.key().with_mkey_umem_offset(DATA);
    let mkc = command.memory_key_mkey_entry_mut();
    *mkc = mkc.with_start_addr(end.address(0)).with_len(COVERED).with_mkey_7_0(key.tag());
    end.key = key.with_index(end.run(&command).unwrap().mkey_index()).key();
    end.write(end.address(0), &[0xa5; COVERED as usize]);
}

/// No byte beside the key's has changed, and stopping the QP leaves no WQE unfinished.
pub fn check(end: &End) {
    end.run(&Qp2errIn::new().with_qpn(end.qpn)).unwrap();
    end.function.fabric().run_until_idle();
    let qpc = end.query_qp(end.qpn);
    assert_eq!(qpc.hw_sq_wqebb_counter(), qpc.sw_sq_wqebb_counter());
    for start in [DATA - GUARD as u64, DATA + COVERED, UMEM - GUARD as u64] {
        assert!(end.read_bytes(end.memory + start, GUARD) == [0; GUARD]);
    }
}
