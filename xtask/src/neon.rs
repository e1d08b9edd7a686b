//! `cargo xtask neon`: runs the kernels' tests for 64-bit ARM, emulated by qemu-user.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::assets;
use crate::process::{self, cargo, on_path};

const TARGET: &str = "aarch64-unknown-linux-gnu";
const LINKER: &str = "aarch64-linux-gnu-gcc";
const EMULATOR: &str = "qemu-aarch64";
/// Where Debian's cross compiler keeps the target's C library.
const SYSROOT: &str = "/usr/aarch64-linux-gnu";
const RUST_FROM_CONDA: &[&str] = &["rust=1.94.0", "rust-std-aarch64-unknown-linux-gnu=1.94.0"];

#[derive(clap::Args)]
pub struct Args {
    /// Only the tests whose names hold this
    filter: Option<String>,
}

pub fn run(args: Args) -> Result<()> {
    let mut test = cargo();
    test.args(["test", "--package", "coreloom-kernels", "--lib"]);
    if !cfg!(target_arch = "aarch64") {
        ensure!(
            on_path(LINKER) && on_path(EMULATOR),
            "this needs {LINKER} and {EMULATOR}: \
             apt-get install gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user"
        );
        let setting = |name| format!("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_{name}");
        test.args(["--target", TARGET]).env("RUSTC", compiler()?);
        test.env(setting("LINKER"), LINKER);
        // The fullest CPU, so that the dot-product kernels run too.
        test.env(
            setting("RUNNER"),
            format!("{EMULATOR} -cpu max -L {SYSROOT}"),
        );
    }
    process::run(test.args(args.filter))
}

/// A Rust compiler that has the target's standard library.
fn compiler() -> Result<PathBuf> {
    let usual = PathBuf::from("rustc");
    if has_target(&usual)? {
        return Ok(usual);
    }
    let root = assets::folder()?.join("rust-aarch64");
    let from_conda = root.join("bin/rustc");
    if !from_conda.exists() || !has_target(&from_conda)? {
        ensure!(
            on_path("micromamba"),
            "first run `rustup target add {TARGET}`"
        );
        assets::conda_environment(&root, RUST_FROM_CONDA)?;
    }
    Ok(from_conda)
}

fn has_target(compiler: &Path) -> Result<bool> {
    let mut ask = Command::new(compiler);
    let folder = process::output(ask.args(["--print", "target-libdir", "--target", TARGET]))?;
    Ok(Path::new(folder.trim()).is_dir())
}
