//! The config's small values: sizes, times, rates, and maps with unique names.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;
use std::time::Duration;

use serde::de::{self, Error as _};
use serde::{Deserialize, Deserializer};

use super::ConfigError;

/// An amount of memory, written as `"4 GiB"` or `"500MB"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ByteSize(pub u64);

const UNITS: [(&str, u64); 9] = [
    ("TiB", 1 << 40),
    ("GiB", 1 << 30),
    ("MiB", 1 << 20),
    ("KiB", 1 << 10),
    ("B", 1),
    ("TB", 1_000_000_000_000),
    ("GB", 1_000_000_000),
    ("MB", 1_000_000),
    ("kB", 1_000),
];

impl FromStr for ByteSize {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let number = text.trim().trim_end_matches(char::is_alphabetic);
        let unit = &text.trim()[number.len()..];
        let amount = number.trim().parse::<f64>().ok();
        let scale = UNITS.iter().find(|u| u.0.eq_ignore_ascii_case(unit));
        match amount.zip(scale).map(|(amount, u)| amount * u.1 as f64) {
            Some(bytes) if (1.0..u64::MAX as f64).contains(&bytes) => Ok(Self(bytes as u64)),
            _ => Err(ConfigError::new(format!(
                "{text:?} is not an amount of memory; write a positive number and one of \
                 B, KiB, MiB, GiB, TiB, kB, MB, GB or TB, such as \"4 GiB\""
            ))),
        }
    }
}

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fitting = UNITS.iter().find(|unit| unit.1 <= self.0);
        let (unit, scale) = fitting.copied().unwrap_or(("B", 1));
        let tenths = (self.0 as f64 / scale as f64 * 10.0).round();
        f.pad(&format!("{} {unit}", tenths / 10.0))
    }
}

impl<'de> Deserialize<'de> for ByteSize {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Size;
        impl de::Visitor<'_> for Size {
            type Value = ByteSize;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an amount of memory in quotes, with its unit, such as \"4 GiB\"")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<ByteSize, E> {
                text.parse().map_err(E::custom)
            }
        }
        deserializer.deserialize_any(Size)
    }
}

/// A year: long enough for any deadline, and short enough to add to any clock.
const MAX_MS: f64 = 365.0 * 24.0 * 3600.0 * 1000.0;

/// The least of a time that cannot be none.
pub const LEAST_MS: f64 = 0.001;

pub fn time_from(ms: f64, least: f64) -> Result<Duration, String> {
    match (least..=MAX_MS).contains(&ms) {
        true => Ok(Duration::from_secs_f64(ms / 1000.0)),
        false => Err(format!(
            "{ms} is not a time from {least} milliseconds to a year"
        )),
    }
}

pub fn rate_from(rate: f64) -> Result<f64, String> {
    match (1e-6..=1e6).contains(&rate) {
        true => Ok(rate),
        false => Err(format!(
            "{rate} is not a rate from 0.000001 to 1000000 requests a second"
        )),
    }
}

pub fn tolerance_from(share: f64) -> Result<f64, String> {
    match share.is_finite() && share >= 0.0 {
        true => Ok(share),
        false => Err(format!(
            "{share} is not a tolerance; write a number from 0 up, such as 0.001"
        )),
    }
}

pub fn ms<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    time_from(f64::deserialize(deserializer)?, 0.0).map_err(D::Error::custom)
}

pub fn positive_ms<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    time_from(f64::deserialize(deserializer)?, LEAST_MS).map_err(D::Error::custom)
}

pub fn optional_positive_ms<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Duration>, D::Error> {
    let ms = Option::<f64>::deserialize(deserializer)?;
    let time = ms.map(|ms| time_from(ms, LEAST_MS)).transpose();
    time.map_err(D::Error::custom)
}

pub fn rate<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    rate_from(f64::deserialize(deserializer)?).map_err(D::Error::custom)
}

pub fn tolerance<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    tolerance_from(f64::deserialize(deserializer)?).map_err(D::Error::custom)
}

/// Reads a map, and refuses a name given twice, which would silently replace the first.
pub fn named<'de, D, T>(deserializer: D) -> Result<BTreeMap<String, T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de>,
{
    struct Named<T>(PhantomData<T>);
    impl<'de, T: Deserialize<'de>> de::Visitor<'de> for Named<T> {
        type Value = BTreeMap<String, T>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a map such as {\"name\": ...}")
        }

        fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            let mut entries = BTreeMap::new();
            while let Some(name) = map.next_key::<String>()? {
                if entries.contains_key(&name) {
                    return Err(A::Error::custom(format!("{name:?} is given twice")));
                }
                entries.insert(name, map.next_value()?);
            }
            Ok(entries)
        }
    }
    deserializer.deserialize_map(Named(PhantomData))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_people_write_them() {
        let cases = [
            ("4GiB", 4 << 30),
            (" 4 gib ", 4 << 30),
            ("4 GB", 4_000_000_000),
            ("1.5 MiB", 3 << 19),
            ("100 B", 100),
        ];
        for (typed, bytes) in cases {
            assert_eq!(typed.parse::<ByteSize>().unwrap(), ByteSize(bytes));
        }
        for typed in [
            "4", "4 G", "1,5 GiB", "-1 GiB", "0 B", "1e30 TB", "inf B", "",
        ] {
            assert!(typed.parse::<ByteSize>().is_err(), "{typed}");
        }
    }

    #[test]
    fn sizes_print_in_the_largest_binary_unit() {
        let cases = [
            (0, "0 B"),
            (1000, "1000 B"),
            (3 << 19, "1.5 MiB"),
            (1 << 32, "4 GiB"),
        ];
        for (bytes, printed) in cases {
            assert_eq!(ByteSize(bytes).to_string(), printed);
        }
    }
}
