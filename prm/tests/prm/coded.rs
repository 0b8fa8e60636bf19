//! Biased exponents, multiples, sets and tails, against literal bytes and upstream's tables.

use std::time::Duration;

use mlx5_prm::zerocopy::IntoBytes;
use mlx5_prm::zerocopy::big_endian::U64;
use mlx5_prm::*;

use crate::hex;

/// The codes are those that Linux writes for 8 to 65536 strides.
#[test]
fn a_signed_exponent_has_the_codes_of_linux() {
    let codes = [10, 11, 12, 13, 14, 15, 0, 1, 2, 3, 4, 5, 6, 7];
    for (exponent, code) in (3..).zip(codes) {
        let strides = Strides::new(1 << exponent);
        let queue = Wq::new().with_strides_per_wqe(Pow2::new(strides).unwrap());
        assert_eq!(queue, Wq::new().with_log_wqe_num_of_strides(u4::new(code)));
        assert_eq!(queue.strides_per_wqe().get(), strides);
    }
    assert_eq!(Wq::new().with_log_wqe_num_of_strides(u4::new(8)).strides_per_wqe(), Pow2::MIN);
}

#[test]
fn a_biased_exponent_takes_only_what_its_field_can_say() {
    let code = |bytes| {
        Some(
            Wq::new().with_stride_size(Pow2::new(Bytes::new(bytes))?).log_wqe_stride_size().value(),
        )
    };
    assert_eq!([0, 32, 64, 96, 8192, 16384].map(code), [None, None, Some(0), None, Some(7), None]);
    let widest = CmdHcaCap::new().with_gid_table_size(u16::MAX).gid_table_len();
    assert_eq!((widest.exponent(), widest.get()), (65538, u64::MAX));
}

#[test]
fn a_time_is_rounded_up_and_none_is_zero() {
    let code = |time| Ads::new().with_ack_wait(Pow2::at_least(time)).ack_timeout().value();
    let times = [0, 8192, 8193, 67_108_864, 1 << 43, (1 << 43) + 1].map(Duration::from_nanos);
    assert_eq!(times.map(code), [1, 1, 2, 14, 31, 0]);
    assert_eq!(code(Duration::MAX), 0);
    let read = |code| Ads::new().with_ack_timeout(u5::new(code)).ack_wait().map(Pow2::get);
    assert_eq!([0, 14].map(read), [None, Some(Duration::from_nanos(67_108_864))]);
}

#[test]
fn a_joined_multiple_fills_its_parts_and_refuses_the_rest() {
    let segment = |bytes| {
        Multiple::new(Bytes::new(bytes)).map(|at| WqeUmrCtrlSeg::new().with_translations_start(at))
    };
    let written = segment(0x1_2345_6789_abc0).unwrap();
    assert_eq!(written.to_array()[..20], hex("00000000 00009abc 00000000 00000000 12345678"));
    assert_eq!(written.translations_start().get(), Bytes::new(0x1_2345_6789_abc0));
    assert_eq!((segment(8), segment(1 << 52)), (None, None));
}

#[test]
fn a_set_counts_on_through_the_elements_of_its_array() {
    let far = EventType::from_raw(0xc1);
    let command = CreateEqIn::new().with_events([EventType::PAGE_REQUEST, far].into());
    let words = "00000000 00000800 00000000 00000000 00000000 00000000 00000000 00000002";
    assert_eq!(command.to_array()[0x58..0x78], hex(words));
    assert_eq!(format!("{:?}", command.events()), "{PAGE_REQUEST, 0xc1}");
    assert_eq!(command.with_events(BitSet::new()), CreateEqIn::new());
}

#[test]
fn a_set_keeps_unnamed_bits_and_lacks_what_has_no_bit() {
    let caps = RoceCap::new().with_roce_version(0x85);
    assert_eq!(RoceCap::new().with_roce_versions(caps.roce_versions()), caps);
    assert_eq!(caps.roce_versions(), BitSet::from(0x85_u8));
    let has = |raw| caps.roce_versions().contains(RoceVersion::from_raw(raw));
    assert_eq!([0, 1, 2, 7, 8, 255].map(has), [true, false, true, true, false, false]);
}

#[test]
#[should_panic(expected = "no bit for this value")]
fn a_member_cannot_reach_the_next_field() {
    let _ = RoceCap::new().roce_versions().with(RoceVersion::from_raw(8));
}

#[test]
fn a_counted_tail_sets_its_count_and_is_read_only_whole() {
    let pages = [U64::new(0x1000), U64::new(0x2000)];
    let mut command = ManagePagesIn::new();
    let rest = command.set_pas(&pages).unwrap();
    assert_eq!(rest, hex("00000000 00001000 00000000 00002000"));
    assert_eq!(command.input_num_entries(), 2);
    assert_eq!(command.pas(&[rest, &[0xff; 8]].concat()), Some(&pages[..]));
    assert_eq!(command.pas(&rest[..15]), None);
    assert_eq!(ManagePagesIn::PAS.element_offset(2), command.as_bytes().len() + rest.len());
}

#[test]
fn an_uncounted_tail_is_every_whole_element() {
    let mut rest = [0; 23];
    CreateCqIn::new().pas_mut(&mut rest)[1].set(7);
    assert_eq!(CreateCqIn::new().pas(&rest), [U64::new(0), U64::new(7)]);
}

#[test]
fn a_signed_number_keeps_its_sign() {
    let answer = QueryPagesOut::new().with_pages_wanted(-2);
    assert_eq!((answer.num_pages(), answer.pages_wanted()), (0xffff_fffe, -2));
}
