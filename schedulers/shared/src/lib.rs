//! `Shared`: every CPU that nobody holds exclusively.
