//! The accessors of `shapes.prm` against literal bytes.

use mlx5_prm::{
    Bytes, Command, CommandOut, Multiple, Pow2, QpState, Strides, WqeDataSeg, u4, u12, u15, u40,
};

use crate::{COMMANDS, Coded, Either, Half, Klm, ProbeIn, Shapes, Switch};

#[test]
fn arrays_odd_widths_splits_and_built_in_types() {
    let mut shapes = Shapes::new()
        .with_nibbles(7, u4::new(0xa))
        .with_halves(0, Half::new().with_flag(true))
        .with_odd(u40::new(0x01_0203_0405))
        .with_switch(Switch::ON)
        .with_state(QpState::RTS)
        .with_joined(Bytes::new(u12::new(0x801)))
        .with_pointer(WqeDataSeg::new().with_addr(9));
    shapes.halves_mut(1).set_rest(u15::new(0x1234));

    let mut expected = [0; 48];
    expected[..16]
        .copy_from_slice(&[0, 0, 0, 0x0a, 0x80, 0, 0x12, 0x34, 0, 1, 2, 3, 4, 5, 0x98, 0x01]);
    (expected[31], expected[47]) = (1, 9);
    assert_eq!(shapes.to_array(), expected);
    assert_eq!((shapes.nibbles(7).value(), shapes.odd().value()), (0xa, 0x01_0203_0405));
    assert_eq!((shapes.joined().get().value(), shapes.pointer().addr()), (0x801, 9));
    assert_eq!(Shapes::WIDE.bit_width(), 127);
}

#[test]
fn awkward_names_get_usable_accessors() {
    let option = crate::Option::from_array([0x12, 0x34, 0x56, 0x78]);
    let read = [
        option.r#type(),
        option.self_(),
        option.new_(),
        option.bytes_(),
        option.default(),
        option.info(),
        option.value(),
        option.mixed_case(),
    ];
    assert_eq!(read.map(u4::value), [1, 2, 3, 4, 5, 6, 7, 8]);
    assert_eq!((option._1(), crate::Option::FIELD_1.bit_width()), (0x12, 8));
}

#[test]
fn an_own_layout_hides_a_built_in_one() {
    assert_eq!(Either::new().with_klm(Klm::new().with_ours(1)).number(), 1 << 32);
}

#[test]
fn an_own_command_has_its_opcode_and_output() {
    let output: <ProbeIn as Command>::Output = CommandOut::new();
    assert_eq!((ProbeIn::default().opcode().raw(), output.syndrome()), (0xfe01, 0));
    assert_eq!(COMMANDS[0].output().name(), "command_out");
}

#[test]
fn coded_numbers_serve_as_fields_elements_and_splits() {
    let mut coded = Coded::new()
        .with_step(-2)
        .with_sizes(1, Pow2::new(Bytes::new(256)).unwrap())
        .with_states([QpState::INIT, QpState::SUSPENDED].into())
        .with_wait(Pow2::from_exponent(13))
        .with_scale(Pow2::new(1).unwrap())
        .with_length(Multiple::new(Strides::new(10)).unwrap())
        .with_switches([Switch::OFF].into())
        .with_offset(-1);
    assert_eq!(coded.set_halves(&[Half::new(); 4]), None);
    assert_eq!(coded.set_halves(&[Half::new().with_flag(true)]), Some(&[0x80, 0][..]));
    assert_eq!(coded.to_array()[..9], [0xfe, 0x02, 0x20, 0x20, 0x38, 0x15, 0x80, 0, 0xff]);
    assert_eq!(coded.triples(&[7; 23]), [[7; 12]]);
    assert_eq!((coded.step(), coded.scale().get(), coded.offset()), (-2, 1, -1));
    let shown = format!("{coded:?}");
    assert!(shown.contains("step: -2, sizes: [0, 2], states: {INIT, SUSPENDED}"), "{shown}");
}

/// A crate written for the first syntax may have given its own tail an accessor.
#[test]
#[allow(non_local_definitions)]
fn a_tail_without_a_count_leaves_its_name_free() {
    impl Either {
        fn list(&self) -> usize {
            Self::LIST.bit_width()
        }
    }
    assert_eq!(Either::new().list(), 32);
}

#[test]
fn a_name_may_start_with_a_digit() {
    let colour = crate::Prm2color::new().with_1st(crate::Prm2way::_1ST).with_2nd([2, 3, 4]);
    assert_eq!((colour.to_array(), colour._2nd_ref()), ([1, 2, 3, 4], &[2, 3, 4]));
}
