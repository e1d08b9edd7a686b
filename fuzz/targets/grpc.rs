#![no_main]

use harness::request::GRPC as TARGET;

libfuzzer_sys::fuzz_target!(init: TARGET.plant(), |input: &[u8]| {
    (TARGET.check)(input);
});
