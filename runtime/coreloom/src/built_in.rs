//! The plugins that are linked in, and which of them a config gets where it says nothing.

use coreloom_abi::Entry;
use coreloom_host::config::PluginChoice;
use coreloom_host::plugins::{Defaults, Plugins};

#[cfg(feature = "built-in")]
const LINKED: &[Entry] = &[
    coreloom_shared::ENTRY,
    coreloom_reserved::ENTRY,
    coreloom_explicit_mask::ENTRY,
    coreloom_adaptive::ENTRY,
    coreloom_fixed_block::ENTRY,
    coreloom_cpu::ENTRY,
    coreloom_interpreter::ENTRY,
    coreloom_simulated::ENTRY,
];
#[cfg(not(feature = "built-in"))]
const LINKED: &[Entry] = &[];

/// Those that have a feature each.
const OPTIONAL: &[Entry] = &[
    #[cfg(feature = "gpu")]
    coreloom_gpu::ENTRY,
];

/// The schedulers and devices that this build has linked in, with the defaults.
pub fn built_in_plugins() -> Plugins {
    let choice = |name: &str| name.parse::<PluginChoice>().expect("a bare name is RON");
    let defaults = Defaults {
        place: choice("Shared"),
        split: choice("Adaptive"),
        mask_placer: "ExplicitMask".to_owned(),
        devices: vec![
            ("cpu".to_owned(), choice("Cpu")),
            ("interpreter".to_owned(), choice("Interpreter")),
        ],
    };
    Plugins::new(LINKED.iter().chain(OPTIONAL).copied(), defaults)
}
