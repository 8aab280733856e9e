//! libFuzzer's entry point. `tests/fuzz/run` builds it, and names the parser.

#![no_main]

use std::env;
use std::sync::LazyLock;

use ingot_fuzz::{CHECKS, Check, swap_words};

static CHECK: LazyLock<Check> = LazyLock::new(|| {
    let wanted = env::var("INGOT_FUZZ_PARSER").unwrap_or_default();
    let found = CHECKS.iter().find(|(name, _)| *name == wanted);
    found.unwrap_or_else(|| panic!("the parsers are {:?}", CHECKS.map(|(name, _)| name))).1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| drop(CHECK(input)));

libfuzzer_sys::fuzz_mutator!(|buffer: &mut [u8], size: usize, max_size: usize, seed: u32| {
    match swap_words(&buffer[..size], seed).filter(|text| seed.is_multiple_of(2) && text.len() <= max_size) {
        Some(text) => {
            buffer[..text.len()].copy_from_slice(text.as_bytes());
            text.len()
        }
        None => libfuzzer_sys::fuzzer_mutate(buffer, size, max_size),
    }
});
