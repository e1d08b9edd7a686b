//! `cargo xtask schema`: regenerates what runtime/graph takes from the installed ONNX release.

use std::fs;

use anyhow::Result;

use crate::assets;
use crate::process::{self, cargo, repository};

pub fn run() -> Result<()> {
    let python = assets::peers()?;
    let package = repository().join("runtime/graph");
    let table = process::output(&mut python.script("operator_table"))?;
    fs::write(package.join("src/operators.txt"), table)?;

    let proto = python.site_packages()?.join("onnx/onnx-ml.proto");
    fs::copy(proto, package.join("onnx-ml.proto"))?;
    process::run(cargo().args(["run", "--package=xtask", "--features=proto", "--bin=proto"]))
}
