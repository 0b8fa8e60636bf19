//! The accessors of `shapes.prm` against literal bytes.

use mlx5_prm::{Bytes, Command, CommandOut, QpState, WqeDataSeg, u4, u12, u15, u40};

use crate::{COMMANDS, Either, Half, Klm, ProbeIn, Shapes, Switch};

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
