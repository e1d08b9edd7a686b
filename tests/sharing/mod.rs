//! Several models and callers on one host. Most tests use mock devices that they can halt at any
//! block, on a made-up machine, so that none depends on timing or on the number of CPUs.

mod batching;
mod engines;
mod hangs;
mod loops;
mod memory;
mod mocks;
mod priorities;
#[cfg(target_os = "linux")]
mod process;
mod quotas;
mod reloads;
mod requests;
mod rig;
mod stress;
#[cfg(target_os = "linux")]
mod surroundings;
#[cfg(target_os = "linux")]
mod threads;
