//! What a model may not exceed. Each limit lies well above what published models need.

pub use coreloom_abi::MAX_RANK;
use coreloom_abi::{Error, Result};

/// The size of the `.onnx` file itself, which is protobuf's own limit. External data has none.
pub const MAX_FILE_BYTES: usize = i32::MAX as usize;

/// Nodes, counting those in subgraphs and in every call of a function.
pub const MAX_NODES: usize = 1_000_000;

/// Subgraphs inside subgraphs, and functions that call functions.
pub const MAX_NESTING: usize = 24;

/// The size of one constant.
pub const MAX_TENSOR_BYTES: usize = 64 << 30;

/// The opsets of the standard domain that are understood.
pub const OPSETS: std::ops::RangeInclusive<i64> = 7..=29;

/// The files that hold a model's external data. Each is mapped, and Linux allows 65,530 mappings.
pub const MAX_DATA_FILES: usize = 16_384;

/// What a file of `len` bytes may take once decoded. Two bytes of protobuf can become hundreds.
pub fn decoded(len: usize) -> Allowance {
    let mib = (256 + 8 * (len >> 20)).min(2048);
    Allowance::new(mib, "for a file of its size, its description takes")
}

/// What inlining adds to that. Functions that call functions can ask for exponentially much.
pub const INLINED: Allowance = Allowance::new(256, "the calls of its functions take");

/// Every body of a node stands in for all the outer values that any of them reads.
pub const CAPTURED: Allowance = Allowance::new(256, "the outer values of its bodies take");

/// Constants that are written out in memory, however few bytes they have in the file.
pub const EXPANDED: Allowance =
    Allowance::new(1024, "its sparse tensors and external attributes take");

/// What inference reads and writes, which bounds its time too.
pub const INFERRED: Allowance = Allowance::new(512, "working out its shapes takes");

/// Every partition that reads a weight gets a copy of the nodes that prepare it.
pub const COPIED: Allowance = Allowance::new(256, "the nodes that its partitions repeat take");

/// Bytes that one stage of reading may spend on a whole model. It spends before it allocates.
pub struct Allowance {
    mib: usize,
    what: &'static str,
    spent: usize,
}

impl Allowance {
    const fn new(mib: usize, what: &'static str) -> Self {
        let spent = 0;
        Self { mib, what, spent }
    }

    /// Once this has failed, it always does.
    pub fn spend(&mut self, bytes: usize) -> Result<()> {
        self.spent = self.spent.saturating_add(bytes);
        if self.spent <= self.mib << 20 {
            return Ok(());
        }
        let Self { mib, what, .. } = self;
        let message = format!("{what} more than the limit of {mib} MiB");
        Err(Error::new(message))
    }

    pub fn spent(&self) -> usize {
        self.spent
    }
}
