//! What a model may not exceed. Each limit lies well above what published models need.

pub use coreloom_abi::MAX_RANK;

/// The size of the `.onnx` file itself, which is protobuf's own limit. External data has none.
pub const MAX_FILE_BYTES: usize = i32::MAX as usize;

/// Nodes, counting those in subgraphs and in every call of a function.
pub const MAX_NODES: usize = 1_000_000;

/// Subgraphs inside subgraphs, and functions that call functions.
pub const MAX_NESTING: usize = 24;

/// The size of one constant.
pub const MAX_TENSOR_BYTES: usize = 64 << 30;

/// The memory that a model's description may take once decoded, not counting mapped weights.
pub const MAX_DECODED_BYTES: usize = 2 << 30;

/// The memory that inlining functions may add to that.
pub const MAX_INLINED_BYTES: usize = 256 << 20;

/// The opsets of the standard domain that are understood.
pub const OPSETS: std::ops::RangeInclusive<i64> = 7..=29;
