#![no_main]

use harness::cpu_list::TARGET;

libfuzzer_sys::fuzz_target!(init: TARGET.plant(), |input: &[u8]| {
    (TARGET.check)(input);
});
