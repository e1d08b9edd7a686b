//! What `/proc/cpuinfo` adds to sysfs: the name, the instruction set, and ARM's part numbers.

use std::collections::BTreeMap;

use coreloom_abi::{CpuId, CpuSet, Isa};

/// An ARM core design.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Part {
    pub implementer: u32,
    pub number: u32,
}

#[derive(Default)]
pub(super) struct CpuInfo {
    pub name: Option<String>,
    pub isa: Option<Isa>,
    /// The processors listed. A container may number them differently from sysfs.
    pub processors: CpuSet,
    pub parts: BTreeMap<CpuId, Part>,
}

impl CpuInfo {
    pub fn parse(text: &str) -> Self {
        let mut info = Self::default();
        let (mut processor, mut implementer) = (None, 0);
        for (key, value) in text.lines().filter_map(|line| line.split_once(':')) {
            let value = value.trim();
            match key.trim() {
                "processor" => {
                    processor = value.parse().ok().filter(|&id| id <= CpuSet::MAX_ID);
                    processor.inspect(|&id| info.processors.insert(CpuId(id)));
                }
                "model name" | "Processor" | "cpu" if info.name.is_none() => {
                    info.name = Some(value.split_whitespace().collect::<Vec<_>>().join(" "));
                }
                "flags" | "Features" if info.isa.is_none() => info.isa = Some(isa_of(value)),
                "CPU implementer" => implementer = hex(value).unwrap_or(0) as u32,
                "CPU part" => {
                    if let (Some(id), Some(number)) = (processor, hex(value)) {
                        let number = number as u32;
                        info.parts.insert(
                            CpuId(id),
                            Part {
                                implementer,
                                number,
                            },
                        );
                    }
                }
                _ => {}
            }
        }
        info
    }
}

impl Part {
    /// Reads the main id register, as `regs/identification/midr_el1` shows it.
    pub fn from_midr(text: &str) -> Option<Self> {
        let midr = hex(text)? as u32;
        Some(Self {
            implementer: midr >> 24,
            number: midr >> 4 & 0xfff,
        })
    }

    /// Whether it is one of Arm's in-order designs: Cortex-A7, A53, A35, A55, A510 or A520.
    pub fn is_little(self) -> bool {
        self.implementer == 0x41
            && [0xc07, 0xd03, 0xd04, 0xd05, 0xd46, 0xd80].contains(&self.number)
    }
}

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.strip_prefix("0x")?, 16).ok()
}

fn isa_of(flags: &str) -> Isa {
    let has = |wanted: &[&str]| (wanted.iter()).all(|w| flags.split_whitespace().any(|f| f == *w));
    if has(&["avx512f", "avx512bw", "avx512dq", "avx512vl"]) {
        Isa::Avx512
    } else if has(&["avx2", "fma"]) {
        Isa::Avx2
    } else if has(&["asimd"]) {
        Isa::Neon
    } else {
        Isa::Portable
    }
}
