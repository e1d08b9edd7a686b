//! Looks for dylibs by name. Nothing is loaded just to see what it is.

use std::env::consts::{DLL_EXTENSION, DLL_PREFIX};
use std::path::{Path, PathBuf};

/// The folder of the running program.
pub fn beside_binary() -> Option<PathBuf> {
    Some(std::env::current_exe().ok()?.parent()?.to_owned())
}

/// The dylibs in `folder`, in order of name. A folder that cannot be read has none.
pub fn dylibs_in(folder: &Path) -> Vec<PathBuf> {
    let entries = Path::new(".").join(folder).read_dir().into_iter().flatten();
    let mut files: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).collect();
    files.retain(|file| file.extension().is_some_and(|e| e == DLL_EXTENSION));
    files.sort();
    files
}

/// `coolest` for `libcoolest.so`.
pub fn library_name(file: &Path) -> String {
    let name = file.file_prefix().unwrap_or_default().to_string_lossy();
    name.strip_prefix(DLL_PREFIX).unwrap_or(&name).to_owned()
}

/// Whether `file` is named for `name`, as `libfixed_block.so` and `libcoreloom_fixed_block.so`
/// are for `FixedBlock`.
pub fn is_named_for(file: &Path, name: &str) -> bool {
    let letters = |name: &str| name.replace(['_', '-'], "").to_lowercase();
    let (library, name) = (letters(&library_name(file)), letters(name));
    library == name || library.strip_prefix("coreloom") == Some(&name)
}

/// The first dylib in `folders` that is named for `name`.
pub fn find(folders: &[PathBuf], name: &str) -> Option<PathBuf> {
    let mut files = folders.iter().flat_map(|folder| dylibs_in(folder));
    files.find(|file| is_named_for(file, name))
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_named_for_a_plugin_whatever_the_case_and_the_separators() {
        let cases = [
            ("libfixed_block.so", "FixedBlock", true),
            ("libcoreloom_onnxruntime.so", "OnnxRuntime", true),
            ("longest-queue.so", "LongestQueue", true),
            ("libcoolest2.so", "Coolest", false),
        ];
        for (file, name, expected) in cases {
            assert_eq!(is_named_for(Path::new(file), name), expected, "{file}");
        }
    }
}
