//! Loads one dylib and calls its entry point. It stays loaded for the life of the process.

use std::error::Error as _;
use std::path::Path;

use coreloom_abi::import::Library;
use coreloom_abi::raw;

use super::search::library_name;

/// `file` is absolute, so that the system's own search plays no part.
pub fn load(file: &Path) -> Result<Library, String> {
    // The error's own text is only "dlopen failed".
    let cause = |error: libloading::Error| error.source().unwrap_or(&error).to_string();
    let dylib: &'static _ = Box::leak(Box::new(open(file).map_err(cause)?));

    let named = format!("coreloom_plugin_{}", library_name(file).replace('-', "_"));
    // SAFETY: the ABI gives symbols of these names this type.
    let find = |symbol: &str| unsafe { dylib.get::<raw::Entry>(symbol) };
    let entry = find(&named)
        .or_else(|_| find("coreloom_plugin"))
        .map_err(|_| {
            format!(
                "it exports neither `{named}` nor `coreloom_plugin`, \
             so it is no coreloom plugin, or its file was renamed"
            )
        })?;
    // SAFETY: naming a plugin is trusting it to follow the ABI, and the dylib is never unloaded.
    unsafe { Library::new(*entry) }.map_err(|error| error.message)
}

/// Binds every symbol now, so that a missing one is an error here and not a crash later.
#[cfg(unix)]
fn open(file: &Path) -> Result<libloading::Library, libloading::Error> {
    use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
    // SAFETY: naming a plugin is trusting its initialisers.
    unsafe { Library::open(Some(file), RTLD_NOW | RTLD_LOCAL) }.map(Into::into)
}

#[cfg(not(unix))]
fn open(file: &Path) -> Result<libloading::Library, libloading::Error> {
    // SAFETY: naming a plugin is trusting its initialisers.
    unsafe { libloading::Library::new(file) }
}
