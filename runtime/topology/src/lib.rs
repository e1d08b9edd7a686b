//! What a machine is: its cores, caches and nodes, what the process may use, and what work costs.
//!
//! ```text
//! Linux, live or under a sysroot ─┐               ┌─ machine()  for placers and devices
//! a RON file, or a built-in name ─┴─► Topology ───┼─ costs()    for the simulator
//!                                                 └─ to_ron()
//! ```
//!
//! ```
//! let laptop = coreloom_topology::Topology::find("meteor-lake-h")?;
//! let machine = laptop.machine();
//! assert_eq!(machine.select(|cpu| cpu.straggler).to_string(), "20-21");
//! # Ok::<(), coreloom_abi::Error>(())
//! ```

#![deny(unsafe_code)]

mod built_in;
mod costs;
mod limits;
#[allow(unsafe_code)]
mod os;
mod read_ron;
mod sysfs;
mod topology;
mod write_ron;

pub use costs::{CoreCosts, Costs, Figure};
pub use limits::{Limits, LimitsReader};
pub use topology::{Caches, Origin, Tier, Topology};
