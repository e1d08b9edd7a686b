//! A CPU list holds just the CPUs of its ranges, and reads back from how it prints.

use coreloom_abi::{CpuId, CpuSet};

use crate::Target;

pub const TARGET: Target = Target {
    check,
    seeds: || vec!["0-3, 8".into(), "63-64,1 - 130,\n".into()],
};

fn check(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let Ok(set) = text.parse::<CpuSet>() else {
        return false;
    };
    let range = |part: &str| {
        let mut ends = part.split('-').map(|end| end.trim().parse::<u32>().ok());
        let first = ends.next()??;
        Some(first..=ends.next().flatten().unwrap_or(first))
    };
    let listed = text.split(',').filter_map(range).flatten();
    assert_eq!(set, listed.map(CpuId).collect());
    assert_eq!(set.to_string().parse(), Ok(set));
    true
}
