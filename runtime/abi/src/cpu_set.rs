//! A set of CPUs of any width, written as Linux writes it: `0-3,8`.

use std::fmt;
use std::ops::{BitAnd, BitOr, BitOrAssign, Sub, SubAssign};
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{CpuId, Error};

/// A set of Linux CPU numbers.
#[derive(Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct CpuSet {
    /// One bit a CPU. The last word is never zero, so equal sets have equal words.
    words: Vec<u64>,
}

impl CpuSet {
    /// The highest number that text may name: eight times what Linux can be built for.
    pub const MAX_ID: u32 = 65_535;

    pub fn new() -> Self {
        Self::default()
    }

    pub fn len(&self) -> usize {
        self.words.iter().map(|w| w.count_ones() as usize).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    pub fn contains(&self, cpu: CpuId) -> bool {
        self.word(cpu.0 as usize / 64) >> (cpu.0 % 64) & 1 == 1
    }

    pub fn insert(&mut self, cpu: CpuId) {
        let index = cpu.0 as usize / 64;
        if self.words.len() <= index {
            self.words.resize(index + 1, 0);
        }
        self.words[index] |= 1 << (cpu.0 % 64);
    }

    pub fn first(&self) -> Option<CpuId> {
        self.iter().next()
    }

    /// The CPUs in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = CpuId> + Clone + '_ {
        (0u32..).zip(&self.words).flat_map(|(index, &word)| {
            let nonzero = |w: u64| (w != 0).then_some(w);
            std::iter::successors(nonzero(word), move |w| nonzero(w & (w - 1)))
                .map(move |w| CpuId(index * 64 + w.trailing_zeros()))
        })
    }

    pub fn is_subset(&self, other: &Self) -> bool {
        (self - other).is_empty()
    }

    pub fn is_disjoint(&self, other: &Self) -> bool {
        (self & other).is_empty()
    }

    /// A word at a time, since a few bytes of text can name every CPU.
    fn insert_range(&mut self, first: u32, last: u32) {
        self.insert(CpuId(last));
        for index in first / 64..=last / 64 {
            let (low, high) = (
                first.saturating_sub(index * 64),
                (last - index * 64).min(63),
            );
            self.words[index as usize] |= u64::MAX << low & u64::MAX >> (63 - high);
        }
    }

    fn word(&self, index: usize) -> u64 {
        self.words.get(index).copied().unwrap_or(0)
    }

    fn combine(&self, other: &Self, op: impl Fn(u64, u64) -> u64) -> Self {
        let width = self.words.len().max(other.words.len());
        let mut words: Vec<u64> = (0..width)
            .map(|i| op(self.word(i), other.word(i)))
            .collect();
        while words.last() == Some(&0) {
            words.pop();
        }
        Self { words }
    }
}

impl BitAnd for &CpuSet {
    type Output = CpuSet;
    fn bitand(self, other: Self) -> CpuSet {
        self.combine(other, |a, b| a & b)
    }
}

impl BitOr for &CpuSet {
    type Output = CpuSet;
    fn bitor(self, other: Self) -> CpuSet {
        self.combine(other, |a, b| a | b)
    }
}

impl Sub for &CpuSet {
    type Output = CpuSet;
    fn sub(self, other: Self) -> CpuSet {
        self.combine(other, |a, b| a & !b)
    }
}

impl BitOrAssign<&CpuSet> for CpuSet {
    fn bitor_assign(&mut self, other: &CpuSet) {
        *self = &*self | other;
    }
}

impl SubAssign<&CpuSet> for CpuSet {
    fn sub_assign(&mut self, other: &CpuSet) {
        *self = &*self - other;
    }
}

impl FromIterator<CpuId> for CpuSet {
    fn from_iter<I: IntoIterator<Item = CpuId>>(cpus: I) -> Self {
        let mut set = Self::new();
        cpus.into_iter().for_each(|cpu| set.insert(cpu));
        set
    }
}

impl FromStr for CpuSet {
    type Err = Error;

    /// Reads `0-3, 8`. Blank text is the empty set.
    fn from_str(text: &str) -> Result<Self, Error> {
        let number = |word: &str| match word.trim().parse::<u32>() {
            Ok(id) if id <= Self::MAX_ID => Ok(id),
            _ => Err(Error::new(format!(
                "{:?} is not a CPU number from 0 to {}; a CPU list looks like \"0-3,8\"",
                word.trim(),
                Self::MAX_ID
            ))),
        };
        let mut set = Self::new();
        for part in text.split(',').filter(|part| !part.trim().is_empty()) {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let (first, last) = (number(first)?, number(last)?);
            if first > last {
                return Err(Error::new(format!(
                    "the CPU range {first}-{last} runs backwards; write {last}-{first}"
                )));
            }
            set.insert_range(first, last);
        }
        Ok(set)
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ids: Vec<u32> = self.iter().map(|cpu| cpu.0).collect();
        let runs = ids.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.pad(&runs.collect::<Vec<_>>().join(","))
    }
}

impl fmt::Debug for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{self}\"")
    }
}

impl Serialize for CpuSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for CpuSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct List;
        impl de::Visitor<'_> for List {
            type Value = CpuSet;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a CPU list in quotes, such as \"0-3,8\"")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<CpuSet, E> {
                text.parse().map_err(E::custom)
            }

            fn visit_u64<E: de::Error>(self, n: u64) -> Result<CpuSet, E> {
                Err(E::custom(format!(
                    "{n} could be a count or a CPU number; write a CPU list in quotes, \
                     such as \"{n}\" for that one CPU or \"0-{}\" for the first {n}",
                    n.saturating_sub(1)
                )))
            }
        }
        deserializer.deserialize_any(List)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(text: &str) -> CpuSet {
        text.parse().unwrap()
    }

    #[test]
    fn lists_read_as_typed_and_print_as_linux_does() {
        let cases = [
            ("3", "3"),
            (" 0 - 3, 8,\n", "0-3,8"),
            ("2-3,0,1-2", "0-3"),
            ("63,64,1023,1024", "63-64,1023-1024"),
            ("", ""),
        ];
        for (typed, printed) in cases {
            assert_eq!(set(typed).to_string(), printed);
        }
    }

    #[test]
    fn bad_lists_name_the_cause() {
        let cases = [
            ("3-1", "runs backwards"),
            ("0-4294967295", "from 0 to 65535"),
            ("0;1", "\"0;1\" is not a CPU number"),
            ("-1", "not a CPU number"),
        ];
        for (typed, cause) in cases {
            let error = typed.parse::<CpuSet>().unwrap_err().to_string();
            assert!(error.contains(cause), "{typed}: {error}");
        }
    }

    #[test]
    fn equality_ignores_how_a_set_was_made() {
        assert_eq!(&set("1,200") - &set("200"), set("1"));
        assert_eq!(&set("0-70") & &set("64-500"), set("64-70"));
        assert!(set("1").is_disjoint(&set("65")) && set("65").is_subset(&set("1,65")));
    }
}
