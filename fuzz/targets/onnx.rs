#![no_main]

use harness::onnx::TARGET;

libfuzzer_sys::fuzz_target!(init: TARGET.plant(), |input: &[u8]| {
    (TARGET.check)(input);
});
