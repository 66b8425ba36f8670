#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| sortie::fuzz::control_files(bytes));
