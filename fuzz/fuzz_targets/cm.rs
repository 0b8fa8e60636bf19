//! Two of the driver's own connection managers, whose programs call anything at any time, on a
//! network that loses, repeats, reorders, reflects, cuts and changes their messages.
//!
//! Their tables must stay consistent and bounded, and be empty once the programs have let go.

#![no_main]

libfuzzer_sys::fuzz_target!(|script: &[u8]| mlx5::cm::exercise(script));
