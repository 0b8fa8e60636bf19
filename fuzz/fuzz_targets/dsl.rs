//! Any text, as a `.prm` file.

#![no_main]

use mlx5_codegen::{Role, Schema, Source};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match Source::read("fuzz.prm", bytes).and_then(|source| Schema::parse(&[source])) {
        Err(error) => assert!(error.to_string().starts_with("error: ")),
        Ok(schema) => {
            for layout in schema.layouts().iter().filter(|layout| !layout.is_union) {
                let owners = layout.fields.iter().filter(|field| field.role != Role::Alias);
                assert_eq!(owners.map(|field| field.bits()).sum::<u32>(), layout.bits);
                for value in schema
                    .values_and_splits(layout, &bytes[..bytes.len().min(32)])
                    .unwrap_or_default()
                {
                    assert!(!value.to_string().is_empty());
                }
            }
            assert!(schema.diff(&schema).is_empty());
        }
    }
});
