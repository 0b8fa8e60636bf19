//! Any text, as a C header. Whatever is imported from it must pass the DSL's checks.

#![no_main]

use mlx5_codegen::{Header, Schema, Source};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match Source::read("fuzz.h", bytes).and_then(|source| Header::parse(&source, None)) {
        Err(error) => assert!(error.to_string().starts_with("error: ")),
        Ok(header) => {
            assert!(header.lint().iter().all(|finding| finding.location.line() > 0));
            let import = header.import(&[]).unwrap();
            let schema = Schema::parse(&[Source::new("fuzz.prm", &import.text)]);
            let schema = schema.unwrap_or_else(|error| panic!("{error}"));
            assert!(!import.omissions.is_empty() || header.schema().diff(&schema).is_empty());
        }
    }
});
