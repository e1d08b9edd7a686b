//! The settings that ONNX Runtime and OpenVINO can be given.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::Inputs;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Library {
    OnnxRuntime,
    OpenVino,
}

impl Library {
    pub const ALL: [Self; 2] = [Self::OnnxRuntime, Self::OpenVino];

    pub fn module(self) -> &'static str {
        match self {
            Self::OnnxRuntime => "onnxruntime",
            Self::OpenVino => "openvino",
        }
    }
}

/// One model in a peer.
#[derive(Clone, Serialize)]
pub struct Peer {
    pub path: PathBuf,
    /// It gets a thread for each.
    pub cpus: Vec<usize>,
    pub pinned: bool,
    /// ONNX Runtime's threads spin between steps, as they do by default.
    pub spin: bool,
    /// ONNX Runtime's threads claim shrinking blocks of a loop, and not equal ones.
    pub dynamic_blocks: bool,
    /// The peer's throughput mode, with several requests at once.
    pub streams: bool,
    /// ONNX Runtime's threads run under `SCHED_IDLE`.
    pub idle: bool,
    /// OpenVINO keeps the model's cores from its other models.
    pub reserve: bool,
    /// OpenVINO compiles for the shapes in this file.
    shapes_of: Option<PathBuf>,
    /// ONNX Runtime compiles for these sizes.
    free_dimensions: BTreeMap<String, usize>,
}

impl Peer {
    /// Pinned to `cpus`, for inputs of any shape.
    pub fn new(path: &Path, cpus: &[usize]) -> Self {
        Self {
            path: path.into(),
            cpus: cpus.into(),
            pinned: true,
            spin: true,
            dynamic_blocks: false,
            streams: false,
            idle: false,
            reserve: false,
            shapes_of: None,
            free_dimensions: BTreeMap::new(),
        }
    }

    /// Compiled for the shapes of `inputs` alone.
    pub fn fixed(mut self, inputs: &Inputs) -> Self {
        self.shapes_of = Some(inputs.file.clone());
        self.free_dimensions = inputs.dimensions.clone();
        self
    }

    /// A copy with some settings changed.
    pub fn with(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut changed = self.clone();
        change(&mut changed);
        changed
    }
}
