//! The machines of the `topologies` folder, by name.

use std::path::Path;

use coreloom_abi::{Error, Result};

use crate::Topology;

macro_rules! files {
    ($($name:literal,)*) => {
        &[$(($name, include_str!(concat!("../../../topologies/", $name, ".ron"))),)*]
    };
}

const BUILT_IN: &[(&str, &str)] = files![
    "ampere-altra-max",
    "arrow-lake-h",
    "cix-p1",
    "container-quota",
    "kunpeng-920",
    "lunar-lake",
    "meteor-lake-h",
    "meteor-lake-u",
    "raptor-lake",
    "rk3588",
    "ryzen-5950x",
    "xeon-6230",
];

impl Topology {
    pub fn built_in_names() -> impl Iterator<Item = &'static str> {
        BUILT_IN.iter().map(|(name, _)| *name)
    }

    pub fn built_in(name: &str) -> Option<Self> {
        let (_, text) = BUILT_IN.iter().find(|(known, _)| *known == name)?;
        Some(Self::from_ron(text).expect("a test reads every built-in machine"))
    }

    /// The machine that a user names: a built-in one, or else a file.
    pub fn find(name_or_path: impl AsRef<Path>) -> Result<Self> {
        let path = name_or_path.as_ref();
        let name = path.to_string_lossy();
        if let Some(topology) = Self::built_in(&name) {
            return Ok(topology);
        }
        if path.exists() {
            return Self::from_file(path);
        }
        let names: Vec<&str> = Self::built_in_names().collect();
        Err(Error::new(format!(
            "{name:?} is neither a file nor a built-in machine; those are {}",
            names.join(", ")
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Origin;

    #[test]
    fn every_file_is_built_in_says_its_origin_and_survives_rewriting() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../topologies");
        let files = std::fs::read_dir(folder).unwrap();
        assert_eq!(files.count(), BUILT_IN.len());
        for name in Topology::built_in_names() {
            let topology = Topology::find(format!("{folder}/{name}.ron")).unwrap();
            assert_eq!(Topology::find(name).unwrap(), topology);
            assert_ne!(topology.origin, Origin::Unstated, "{name}");

            let again = Topology::from_ron(&topology.to_ron()).unwrap();
            assert_eq!(again.machine(), topology.machine(), "{name}");
            assert_eq!(again.core_costs(), topology.core_costs(), "{name}");
            assert_eq!(again.to_ron(), topology.to_ron(), "{name}");
        }
    }

    #[test]
    fn an_unknown_name_lists_the_known_ones() {
        let error = Topology::find("meteor-lake").unwrap_err().to_string();
        assert!(error.contains("meteor-lake-h, meteor-lake-u"), "{error}");
    }
}
