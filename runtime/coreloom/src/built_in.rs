//! The plugins that are linked in, and which of them a config gets where it says nothing.

use coreloom_abi::import::Library;
use coreloom_abi::raw::Entry;
use coreloom_host::config::PluginChoice;
use coreloom_host::plugins::{Defaults, Plugins};

#[cfg(feature = "built-in")]
const LINKED: &[Entry] = &[
    coreloom_shared::entry,
    coreloom_reserved::entry,
    coreloom_explicit_mask::entry,
    coreloom_adaptive::entry,
    coreloom_fixed_block::entry,
    coreloom_cpu::entry,
    coreloom_interpreter::entry,
    coreloom_simulated::entry,
];
#[cfg(not(feature = "built-in"))]
const LINKED: &[Entry] = &[];

/// Those that have a feature each.
const OPTIONAL: &[Entry] = &[
    #[cfg(feature = "gpu")]
    coreloom_gpu::entry,
];

/// The schedulers and devices that this build has linked in, with the defaults.
pub fn built_in_plugins() -> Plugins {
    // SAFETY: each entry was made by the ABI's own macro, and is part of this program.
    let link = |&entry| unsafe { Library::new(entry) }.expect("it has this build's ABI version");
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
    Plugins::new(LINKED.iter().chain(OPTIONAL).map(link), defaults)
}
