//! Regenerates the Rust form of ONNX's schema. A binary of its own, so that the other tasks do not
//! wait for a protobuf compiler to build.

#![forbid(unsafe_code)]

use std::fs;
use std::path::Path;

const HEADER: &str = "\
//! ONNX's messages. `cargo xtask schema` generates this file from `onnx-ml.proto`, which is ONNX's
//! own (Apache-2.0).

";

fn main() -> anyhow::Result<()> {
    let package = Path::new(env!("CARGO_MANIFEST_DIR")).join("../runtime/graph");
    let schema = protox::compile(["onnx-ml.proto"], [&package])?;
    let mut config = prost_build::Config::new();
    // `Bytes` fields point into the mapped file.
    config.bytes(["."]).disable_comments(["."]);
    for rare in ["t", "g", "sparse_tensor", "tp"] {
        config.boxed(format!(".onnx.AttributeProto.{rare}"));
    }
    config.out_dir(package.join("src")).compile_fds(schema)?;

    let generated = package.join("src/onnx.rs");
    let code = fs::read_to_string(&generated)?;
    fs::write(package.join("src/proto.rs"), format!("{HEADER}{code}"))?;
    Ok(fs::remove_file(generated)?)
}
