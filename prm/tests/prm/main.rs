//! The built-in layouts and the parsers, through their public API.

mod coded;
mod cqe;
mod explain;
mod layouts;
mod wqe;

use proptest::test_runner::{Config, RngSeed};

/// The bytes of hexadecimal digits, which may be spaced.
fn hex(text: &str) -> Vec<u8> {
    let digits: String = text.split_whitespace().collect();
    (0..digits.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap())
        .collect()
}

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

#[test]
fn misuse_of_a_type_does_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/compile_fail/*.rs");
}
