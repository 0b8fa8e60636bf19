//! Generated accessors against literal bytes.

use mlx5_codegen::{Schema, Source};
use mlx5_prm::*;
use proptest::prelude::*;

use crate::{hex, seeded};

#[test]
fn a_control_segment_in_both_directions() {
    const BUILT: WqeCtrlSeg = WqeCtrlSeg::new()
        .with_opmod(0x12)
        .with_wqe_index(0x3456)
        .with_opcode(WqeOpcode::RDMA_WRITE_IMM)
        .with_qpn(u24::new(0xabcdef))
        .with_ds(u6::new(0x3f))
        .with_fm(FenceMode::STRONG_ORDERING)
        .with_ce(CompletionMode::ALWAYS)
        .with_se(true)
        .with_imm(0xdead_beef);
    let bytes = hex("12345609 abcdef3f 0000006a deadbeef");
    assert_eq!(BUILT.to_array()[..], bytes);
    let read = WqeCtrlSeg::from_array(bytes.try_into().unwrap());
    assert_eq!((read.wqe_index(), read.qpn().value(), read.fm_ce_se()), (0x3456, 0xabcdef, 0x6a));
}

#[test]
fn a_setter_clears_only_its_own_bits() {
    let ones = WqeCtrlSeg::from_array([0xff; 16]);
    assert_eq!(
        ones.with_ds(u6::new(0)).with_se(false).to_array()[..],
        hex("ffffffff ffffffc0 fffffffd ffffffff")
    );
}

#[test]
fn nested_layouts_and_aliases_share_their_parents_bytes() {
    let mut command = Init2rtrQpIn::new();
    command.qpc_mut().primary_address_path_mut().set_rmac([1, 2, 3, 4, 5, 6]);
    command.optional_mut().set_rre(true);
    assert_eq!(command.to_array()[..2], [0x05, 0x03]);
    assert_eq!(command.to_array()[86..92], [1, 2, 3, 4, 5, 6]);
    assert_eq!(
        (command.qpc().primary_address_path().rmac_47_32(), command.opt_param_mask()),
        (0x0102, 2)
    );
}

#[test]
fn a_split_value_lands_in_distant_bits() {
    let set_bits = |bytes: &[u8]| {
        (0..bytes.len() * 8)
            .filter(|bit| bytes[bit / 8] << (bit % 8) & 0x80 != 0)
            .collect::<Vec<_>>()
    };
    for (level, in_qp, in_dct) in
        [(DpOrdering::OOO_RW, 0x26, 0x73), (DpOrdering::OOO_ALL, 0x49c, 0x74)]
    {
        let (qp, dct) = (Qpc::new().with_dp_ordering(level), Dctc::new().with_dp_ordering(level));
        assert_eq!(
            (set_bits(&qp.to_array()), set_bits(&dct.to_array())),
            (vec![in_qp], vec![in_dct])
        );
        assert_eq!((qp.dp_ordering(), dct.dp_ordering()), (level, level));
    }
}

#[test]
fn the_extension_follows_the_plain_command() {
    assert_eq!((CreateQpIn::BYTES, CreateQpExtIn::BYTES), (272, 464));
    assert_eq!(CreateQpExtIn::QPC_DATA_EXTENSION.byte_offset(), CreateQpIn::PAS.byte_offset());
    let command = reflect::command(CommandOpcode::CREATE_QP).unwrap();
    assert_eq!(
        (command.input().name(), command.output().name()),
        ("create_qp_in", "create_qp_out")
    );
}

/// The offsets are those that Linux's driver uses; its header has no layout for these.
#[test]
fn registers_lie_where_linux_writes_them() {
    let places = [
        (InitialSeg::CMDQ_PHY_ADDR_63_32, 0x10),
        (InitialSeg::COMMAND_DOORBELL_VECTOR, 0x18),
        (InitialSeg::INITIALIZING, 0x1fc),
        (InitialSeg::CMD_EXEC_TO, 0xff8),
        (InitialSeg::HEALTH_COUNTER, 0x1010),
        (UarPage::CQ_DOORBELL, 0x20),
        (UarPage::EQ_ARM, 0x40),
        (UarPage::EQ_UPDATE, 0x48),
        (UarPage::BLUE_FLAME, 0x800),
    ];
    for (field, offset) in places {
        assert_eq!(field.dword_offset(), offset, "{}", field.name());
    }
}

#[test]
fn an_enum_keeps_a_value_it_has_no_name_for() {
    let unknown = Qpc::from_array([0xff; Qpc::BYTES]).state();
    assert_eq!(
        (unknown.raw().value(), unknown.name(), unknown.to_string()),
        (0xf, None, "0xf".to_owned())
    );
    assert_eq!(QpState::RTS.name(), Some("RTS"));
}

#[test]
fn a_count_too_large_for_64_bits_saturates() {
    assert_eq!([63, 64].map(|exponent| Log2::new(u7::new(exponent)).count()), [1 << 63, u64::MAX]);
    assert_eq!(Log2::<u8>::from_count(0), None);
}

#[test]
fn debug_shows_what_is_set() {
    let klm = Klm::new().with_byte_count(Bytes::new(64)).with_address(0x1000);
    assert_eq!(format!("{klm:?}"), "klm { byte_count: 64, address: 0x1000, .. }");
    let record = QpDoorbellRecord::new().with_send(DoorbellCounter::new().with_counter(3));
    assert_eq!(
        format!("{record:?}"),
        "qp_doorbell_record { send: doorbell_counter { counter: 3, .. }, .. }"
    );
}

#[test]
#[should_panic(expected = "past the end of the array")]
fn an_index_cannot_reach_the_next_field() {
    CreateEqIn::new().set_event_bitmask(4, 1);
}

#[test]
fn a_field_refuses_a_value_that_is_too_wide() {
    let mut bytes = [0; 16];
    assert_eq!(WqeCtrlSeg::DS.write(&mut bytes, 64), None);
    assert_eq!(WqeCtrlSeg::IMM.write(&mut bytes[..15], 1), None);
    assert_eq!(bytes, [0; 16]);
    assert_eq!(WqeCtrlSeg::DS.insert(0xffff_ffff, 1), 0xffff_ffc1);
}

#[test]
fn one_bit_more_or_less_in_log_max_qp_sz_is_refused_by_name() {
    for (width, found) in [("u7", "found 7"), ("u9", "found 9")] {
        let edit =
            |text: &str| text.replace("log_max_qp_sz: u8", &format!("log_max_qp_sz: {width}"));
        let sources: Vec<_> =
            SOURCES.iter().map(|(name, text)| Source::new(*name, &edit(text))).collect();
        let report = Schema::parse(&sources).unwrap_err().to_string();
        assert!(
            report.contains("`cmd_hca_cap.log_max_qp_sz`")
                && report.contains(&format!("expected 8 bits, {found}")),
            "{report}"
        );
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn reflection_agrees_with_the_accessors(bytes: [u8; 32], more: [u8; 32], value: u64) {
        let mut bytes: [u8; 64] = [bytes, more].concat().try_into().unwrap();
        let cqe = Cqe64::from_array(bytes);
        prop_assert_eq!(Cqe64::QPN.read(&bytes), Some(cqe.qpn().value().into()));
        prop_assert_eq!(Cqe64::FORMAT.read(&bytes), Some(cqe.format().to_u64()));
        Cqe64::TIMESTAMP.write(&mut bytes, value).unwrap();
        Cqe64::SE.write(&mut bytes, value & 1).unwrap();
        prop_assert_eq!(bytes, cqe.with_timestamp(value).with_se(value & 1 == 1).to_array());
    }
}
