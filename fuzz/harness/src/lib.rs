//! What each fuzz target does with an input. `cargo xtask fuzz` feeds them under libFuzzer, and the
//! tests here with seeded damage.

mod choices;
pub mod config;
pub mod cpu_list;
mod device;
pub mod nodes;
pub mod onnx;
pub mod request;
pub mod sysfs;
#[cfg(test)]
mod tests;
pub mod topology;

use std::fs;
use std::path::PathBuf;

/// One parser under test.
pub struct Target {
    /// Panics at a fault. Otherwise says whether the input was accepted.
    pub check: fn(&[u8]) -> bool,
    /// Inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

impl Target {
    /// Writes the seeds to the folder in `CORELOOM_FUZZ_CORPUS`, if that is set.
    pub fn plant(&self) {
        let Some(corpus) = std::env::var_os("CORELOOM_FUZZ_CORPUS").map(PathBuf::from) else {
            return;
        };
        for (number, seed) in (self.seeds)().iter().enumerate() {
            fs::write(corpus.join(format!("seed-{number}")), seed).unwrap();
        }
    }
}
