#![no_main]

use harness::request::JSON as TARGET;

libfuzzer_sys::fuzz_target!(init: TARGET.plant(), |input: &[u8]| {
    (TARGET.check)(input);
});
