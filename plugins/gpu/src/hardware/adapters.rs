//! Finding the adapter that the options mean.

use std::sync::LazyLock;

use coreloom_abi::{Error, Result};
use serde::Deserialize;
use wgpu::{Adapter, Backends, DeviceType, Instance, InstanceDescriptor, InstanceFlags};

use super::ready;

/// The best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub enum Kind {
    Discrete,
    Integrated,
    /// A virtual machine's, or of a kind that the driver does not name.
    Virtual,
    Software,
}

impl Kind {
    pub fn of(device_type: DeviceType) -> Self {
        match device_type {
            DeviceType::DiscreteGpu => Self::Discrete,
            DeviceType::IntegratedGpu => Self::Integrated,
            DeviceType::VirtualGpu | DeviceType::Other => Self::Virtual,
            DeviceType::Cpu => Self::Software,
        }
    }
}

/// It keeps the drivers loaded, which is slow to do and, for some, unsafe to undo.
static INSTANCE: LazyLock<Instance> = LazyLock::new(|| {
    Instance::new(InstanceDescriptor {
        backends: Backends::VULKAN,
        flags: InstanceFlags::empty().with_env(),
        ..InstanceDescriptor::new_without_display_handle()
    })
});

pub fn choose(kind: Option<Kind>, index: usize) -> Result<Adapter> {
    let mut adapters = ready(INSTANCE.enumerate_adapters(Backends::VULKAN));
    let infos = adapters.iter().map(Adapter::get_info);
    let found: Vec<_> = infos
        .map(|it| (Kind::of(it.device_type), it.name))
        .collect();
    Ok(adapters.swap_remove(position(&found, kind, index)?))
}

fn position(found: &[(Kind, String)], kind: Option<Kind>, index: usize) -> Result<usize> {
    if found.is_empty() {
        return Err(Error::new(
            "there is no adapter: Vulkan is not installed, or has no driver",
        ));
    }
    let mut matches = Vec::from_iter(0..found.len());
    matches.retain(|&position| kind.is_none_or(|kind| kind == found[position].0));
    matches.sort_by_key(|&position| found[position].0);
    matches.get(index).copied().ok_or_else(|| {
        let wanted = kind.map_or(String::new(), |kind| format!("kind {kind:?} and "));
        let names = Vec::from_iter(
            found
                .iter()
                .map(|(kind, name)| format!("{name} ({kind:?})")),
        );
        let names = names.join(", ");
        Error::new(format!(
            "there is no adapter of {wanted}index {index}; there is {names}"
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::Kind::{Discrete, Integrated, Software, Virtual};
    use super::*;

    #[test]
    fn the_best_kind_comes_first_and_the_index_counts_within_the_kind() {
        let found = [
            (Software, "a"),
            (Integrated, "b"),
            (Discrete, "c"),
            (Discrete, "d"),
        ];
        let found = found.map(|(kind, name)| (kind, name.to_owned()));
        let ranked = [0, 1, 2, 3].map(|index| position(&found, None, index).unwrap());
        assert_eq!(ranked, [2, 3, 1, 0]);
        assert_eq!(position(&found, Some(Integrated), 0), Ok(1));
        assert_eq!(position(&found, Some(Discrete), 1), Ok(3));
        assert_eq!(
            position(&found[..2], Some(Virtual), 0).unwrap_err().message,
            "there is no adapter of kind Virtual and index 0; there is a (Software), b (Integrated)"
        );
    }
}
