//! Workers and parallel loops. This crate knows nothing of models.

pub mod policy;
