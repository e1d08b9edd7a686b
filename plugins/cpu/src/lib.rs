//! The `cpu` device.
