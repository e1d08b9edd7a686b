//! Small files under a root, read without ever failing, with a record of those that were bad.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{Error, ErrorKind};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use coreloom_abi::{CpuId, CpuSet};

/// More than `/proc/cpuinfo` takes on the largest machine that Linux runs on.
const MAX_MIB: u64 = 64;

pub(crate) struct Files {
    root: PathBuf,
    /// The paths that were there but no use, by cause.
    bad: RefCell<BTreeMap<String, BTreeSet<String>>>,
    remarks: RefCell<Vec<String>>,
}

impl Files {
    pub fn new(root: &Path) -> Self {
        Self {
            root: root.to_owned(),
            bad: RefCell::default(),
            remarks: RefCell::default(),
        }
    }

    pub fn exists(&self, path: &str) -> bool {
        self.root.join(path).exists()
    }

    /// The file without the blanks and NUL bytes around it. A missing file is not recorded: most
    /// are optional, and the caller knows what the lack of one means.
    pub fn text(&self, path: &str) -> Option<String> {
        // What is mounted at `/` gives paths that would otherwise replace the root.
        let path = path.trim_start_matches('/');
        // Asked first, because a pipe would wait for a writer, and a device need not end.
        let file = self.root.join(path);
        let read = |metadata: fs::Metadata| match metadata.is_file() {
            true => coreloom_text::read_bytes(&file, MAX_MIB),
            false => Err(Error::other("not a regular file")),
        };
        match fs::metadata(&file).and_then(read) {
            Ok(bytes) => {
                let text = String::from_utf8_lossy(&bytes);
                let padding = |c: char| c.is_whitespace() || c == '\0';
                Some(text.trim_matches(padding).to_owned())
            }
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) => self.reject(path, error.to_string()),
        }
    }

    /// The file as `parse` reads it, which should be `expected`.
    pub fn parsed<T>(
        &self,
        path: &str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Option<T> {
        parse(&self.text(path)?).or_else(|| self.reject(path, format!("not {expected}")))
    }

    pub fn number<T: FromStr>(&self, path: &str) -> Option<T> {
        self.parsed(path, "a number", |text| text.parse().ok())
    }

    /// A list such as `0-3,8`, unless it is empty.
    pub fn list(&self, path: &str) -> Option<CpuSet> {
        let set: CpuSet = self.parsed(path, "a CPU list", |text| text.parse().ok())?;
        (!set.is_empty()).then_some(set)
    }

    /// The list in one file of `folder`, or else the hexadecimal mask in another.
    pub fn list_or_mask(&self, folder: &str, list: &str, mask: &str) -> Option<CpuSet> {
        let mask = || self.parsed(&format!("{folder}/{mask}"), "a CPU mask", parse_mask);
        let set = self.list(&format!("{folder}/{list}")).or_else(mask)?;
        (!set.is_empty()).then_some(set)
    }

    /// The numbers of the entries of `folder` that are named `prefix` and a number, in order.
    pub fn numbered(&self, folder: &str, prefix: &str) -> Vec<u32> {
        let entries = fs::read_dir(self.root.join(folder)).into_iter().flatten();
        let number = |entry: fs::DirEntry| {
            let name = entry.file_name();
            name.to_str()?.strip_prefix(prefix)?.parse().ok()
        };
        let mut numbers: Vec<u32> = entries.flatten().filter_map(number).collect();
        numbers.retain(|&number| number <= CpuSet::MAX_ID);
        numbers.sort_unstable();
        numbers
    }

    /// Records what was taken in place of something missing or unbelievable.
    pub fn remark(&self, remark: impl Into<String>) {
        self.remarks.borrow_mut().push(remark.into());
    }

    /// One line for each cause of bad files, and then the remarks.
    pub fn into_notes(self) -> Vec<String> {
        let lines = self.bad.take().into_iter().map(|(cause, paths)| {
            let others = match paths.len() - 1 {
                0 => String::new(),
                more => format!(" and {more} more"),
            };
            let first = paths.first().map_or("", String::as_str);
            format!("could not read /{first}{others}: {cause}")
        });
        lines.chain(self.remarks.take()).collect()
    }

    fn reject<T>(&self, path: &str, cause: String) -> Option<T> {
        let mut bad = self.bad.borrow_mut();
        bad.entry(cause).or_default().insert(path.to_owned());
        None
    }
}

/// Reads `00000001,000000ff`: words of 32 CPUs, the highest first.
fn parse_mask(text: &str) -> Option<CpuSet> {
    let mut set = CpuSet::new();
    for (base, word) in (0..=CpuSet::MAX_ID).step_by(32).zip(text.rsplit(',')) {
        let word = u32::from_str_radix(word, 16).ok()?;
        let bits = (0..32).filter(|bit| word >> bit & 1 == 1);
        bits.for_each(|bit| set.insert(CpuId(base + bit)));
    }
    Some(set)
}
