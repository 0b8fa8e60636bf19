//! The library's own interface. The tests of `mlx5 decode` cover the formats and their damage.

use std::io::{self, Read};

use mlx5_decode::{Decoder, Error, Input, Machine, Options, Record};

const REFUSED: &str = "mlx5_core 0000:3b:00.0: CREATE_QP(0x500) op_mod(0x0) failed, \
    status bad parameter(0x3), syndrome (0x2a3b4c)\n";

fn read(decoder: &Decoder, input: impl Read, kind: Input) -> (Vec<Record>, Result<(), Error>) {
    let mut records = Vec::new();
    let outcome = decoder.read(input, &Options::new().input(kind), |record| records.push(record));
    (records, outcome)
}

#[test]
fn records_say_what_the_json_says() {
    let log = format!(
        "{REFUSED}cmd[0]: dump command data DESTROY_QP(0x501) INPUT\n\
         cmd[0]: 000: 05010000 00000000 000004d2 00000000\n\
         00000000 00008813 100004d2 00215ad2\n"
    );
    let (decoder, mut json) = (Decoder::new(), Vec::new());
    assert!(decoder.write_json(log.as_bytes(), &Options::new(), &mut json).unwrap());
    let json: serde_json::Value = serde_json::from_slice(&json).unwrap();
    let (records, outcome) = read(&decoder, log.as_bytes(), Input::Log);
    outcome.unwrap();

    let facts = |record: &Record| (record.kind(), record.line(), record.look_at());
    assert_eq!(
        Vec::from_iter(records.iter().map(facts)),
        [
            ("command_failure", Some(1), Some(Machine::Local)),
            ("command", Some(2), None),
            ("cqe", Some(4), Some(Machine::Both))
        ]
    );
    assert_eq!((records[0].device(), records[1].field("qpn")), (Some("0000:3b:00.0"), Some(0x4d2)));
    for (record, json) in records.iter().zip(json["records"].as_array().unwrap()) {
        let list = |key: &str| json[key].as_array().cloned().unwrap_or_default();
        assert_eq!(json["fields"], serde_json::Value::from_iter(record.fields()));
        assert_eq!(json["summary"], record.to_string());
        assert_eq!(json["meaning"].as_str(), record.meaning());
        assert_eq!(list("hints"), Vec::from_iter(record.hints()));
        assert_eq!(list("notes"), Vec::from_iter(record.notes()));
    }
}

#[test]
fn a_fault_has_a_kind_and_loses_no_record_before_it() {
    struct Broken;
    impl Read for Broken {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::ErrorKind::ConnectionReset.into())
        }
    }

    let decoder = Decoder::new();
    let (records, outcome) = read(&decoder, REFUSED.as_bytes().chain(Broken), Input::Log);
    assert!(matches!((&records[..], outcome), ([_], Err(Error::Io(_)))));
    let (records, outcome) = read(&decoder, REFUSED.as_bytes().chain(io::repeat(b'z')), Input::Log);
    assert!(matches!((&records[..], outcome), ([_], Err(Error::TooLong(_)))));
    assert!(matches!(read(&decoder, &b"0011"[..], Input::Cqe).1, Err(Error::Malformed(_))));
    let unknown = read(&decoder, &b"0011"[..], Input::Layout("qpd".into())).1;
    assert!(matches!(unknown, Err(Error::UnknownLayout(name)) if name == "qpd"));
}
