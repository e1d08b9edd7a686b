//! Loads one dylib and calls its entry point. It stays loaded for the life of the process.

use std::error::Error as _;
use std::path::Path;

use coreloom_abi::import::Library;
use coreloom_abi::raw;

use super::search::library_name;

/// `file` is absolute, so that the system's own search plays no part. It was reached as `link`,
/// and either name may be the library's.
pub fn load(file: &Path, link: &Path) -> Result<Library, String> {
    // The error's own text is only "dlopen failed".
    let cause = |error: libloading::Error| error.source().unwrap_or(&error).to_string();
    let dylib = std::mem::ManuallyDrop::new(open(file).map_err(cause)?);

    let symbol = |file| format!("coreloom_plugin_{}", library_name(file).replace('-', "_"));
    let symbols = [&symbol(link), &symbol(file), "coreloom_plugin"];
    // SAFETY: the ABI gives symbols of these names this type.
    let find = |symbol: &str| unsafe { dylib.get::<raw::Entry>(symbol) }.ok();
    let entry = symbols.into_iter().find_map(find).ok_or_else(|| {
        format!(
            "it exports neither `{}` nor `coreloom_plugin`, \
             so it is no coreloom plugin, or its file was renamed",
            symbols[0]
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
