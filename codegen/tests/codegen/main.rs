//! The DSL compiler and the header tools, through their public API.

mod diff;
mod header;
mod import;
mod lint;
mod mistakes;
mod sizes;
mod values;

use mlx5_codegen::{Header, Schema, Source};
use proptest::test_runner::{Config, RngSeed};

fn schema(text: &str) -> Schema {
    Schema::parse(&[Source::new("test.prm", text)]).unwrap_or_else(|error| panic!("{error}"))
}

fn header(text: &str) -> Header {
    Header::parse(&Source::new("test.h", text), None).unwrap_or_else(|error| panic!("{error}"))
}

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
