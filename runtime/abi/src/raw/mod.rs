//! The C ABI. `include/coreloom.h` is generated from these files.
//!
//! Rules for all of it:
//!
//! - A struct that starts with `size` may gain fields at its end in a minor version. The writer
//!   sets `size` to the struct's size as it knows it, the reader takes missing fields as zero, and
//!   arrays of such structs are arrays of pointers. Structs without `size` never change.
//!   A new field never lies in the padding at a struct's end, which `size` covers.
//! - A pointer is valid during the call that receives it, unless its comment says otherwise.
//! - An entry that returns `bool` returns false after putting one `Error` into `errors`.
//! - Only the side that allocated frees. Nothing unwinds across. Libraries are never unloaded.
//! - Any thread may call an entry, and several at once, unless its comment says otherwise.

mod common;
mod device;
mod scheduler;

pub use common::*;
pub use device::*;
pub use scheduler::*;
