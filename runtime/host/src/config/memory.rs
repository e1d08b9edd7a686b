//! A model that the application holds in memory, and that has no file.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, io};

use coreloom_abi::Bytes;
use coreloom_graph::Resolver;

use super::ModelConfig;

#[derive(Clone)]
pub(crate) struct InMemory {
    /// Stands where a file's path would, and is no other model's.
    name: PathBuf,
    pub bytes: Bytes,
    pub resolver: Resolver,
}

impl ModelConfig {
    /// The model whose `.onnx` file would hold `bytes`. They are not copied. Clones of the result
    /// share their weights, as models of one file do.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + 'static) -> Self {
        let none = |_: &str| Err::<Vec<u8>, _>(io::Error::other("the model has no resolver"));
        Self::from_bytes_with(bytes, none)
    }

    /// The same for a model with external data. While it loads, `resolver` is given each file's
    /// name as the model has it, and returns all of that file's contents.
    pub fn from_bytes_with<B: AsRef<[u8]> + Send + 'static>(
        bytes: impl AsRef<[u8]> + Send + 'static,
        resolver: impl Fn(&str) -> io::Result<B> + Send + Sync + 'static,
    ) -> Self {
        static LAST: AtomicU64 = AtomicU64::new(0);
        let name = format!("(bytes {})", LAST.fetch_add(1, Relaxed) + 1);
        let mut model = Self::new(name);
        model.in_memory = Some(InMemory {
            name: model.path.clone(),
            bytes: Bytes::from_owner(bytes),
            resolver: Arc::new(move |location| resolver(location).map(Bytes::from_owner)),
        });
        model
    }

    /// These settings, for the model of [`ModelConfig::from_bytes`] in place of `path`.
    pub fn with_bytes(mut self, bytes: impl AsRef<[u8]> + Send + 'static) -> Self {
        let source = Self::from_bytes(bytes);
        (self.path, self.in_memory) = (source.path, source.in_memory);
        self
    }

    /// What `path` stands for, unless that has been changed since.
    pub(crate) fn in_memory(&self) -> Option<&InMemory> {
        self.in_memory.as_ref().filter(|it| it.name == self.path)
    }
}

// A config stays plain data to its users: a panic of the resolver leaves nothing of ours half done.
impl UnwindSafe for InMemory {}
impl RefUnwindSafe for InMemory {}

impl PartialEq for InMemory {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl fmt::Debug for InMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.bytes.len())
    }
}
