//! Inputs and answers as files in a scratch folder, made and compared by NumPy.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;
use tempfile::TempDir;

use super::child::{self, Child};
use crate::assets::Python;

/// The size of a request.
#[derive(Clone, Copy)]
pub struct Shape {
    pub batch: usize,
    /// For every other open dimension, but the sides of an image, which are 224.
    pub tokens: usize,
    /// Whether attention masks hide the end of each row, a different length in each.
    padded: bool,
}

impl Shape {
    pub fn new(batch: usize, tokens: usize) -> Self {
        Self {
            batch,
            tokens,
            padded: false,
        }
    }

    pub fn padded(self, padded: bool) -> Self {
        Self { padded, ..self }
    }
}

pub struct Inputs {
    pub file: PathBuf,
    /// The size of each of the model's named dimensions.
    pub dimensions: BTreeMap<String, usize>,
}

pub struct Tensors {
    child: RefCell<Child>,
    scratch: TempDir,
    files: Cell<usize>,
}

impl Tensors {
    pub fn new(python: &Python) -> Result<Self> {
        let child = Child::start("NumPy", python.script("tensors"), &child::allowed_cpus()?)?;
        Ok(Self {
            child: RefCell::new(child),
            scratch: TempDir::new()?,
            files: Cell::new(0),
        })
    }

    /// A new name in the scratch folder.
    pub fn file(&self, extension: &str) -> PathBuf {
        let number = self.files.replace(self.files.get() + 1);
        self.scratch.path().join(format!("{number}.{extension}"))
    }

    /// Seeded inputs: normal floats, random `input_ids`, masks of ones, and otherwise zeros.
    pub fn inputs(&self, model: &Path, shape: Shape) -> Result<Inputs> {
        let file = self.file("npz");
        let dimensions = self.child.borrow_mut().ask(&json!({
            "do": "inputs", "model": model, "file": file,
            "batch": shape.batch, "tokens": shape.tokens, "padded": shape.padded,
        }))?;
        let dimensions = serde_json::from_value(dimensions)?;
        Ok(Inputs { file, dimensions })
    }

    /// A drawing: as a PNG file, and as the input `name` of an ImageNet classifier.
    pub fn picture(&self, name: &str) -> Result<(PathBuf, PathBuf)> {
        let (png, file) = (self.file("png"), self.file("npz"));
        let request = json!({"do": "picture", "png": png, "name": name, "file": file});
        self.child.borrow_mut().ask(&request)?;
        Ok((png, file))
    }

    /// A file's tensors as the inputs that `xtask/client` sends.
    pub fn for_sending(&self, file: &Path) -> Result<serde_json::Value> {
        let request = json!({"do": "for_sending", "file": file});
        self.child.borrow_mut().ask_for("inputs", &request)
    }

    /// The positions of the `count` largest elements of a file's only tensor.
    pub fn largest(&self, file: &Path, count: usize) -> Result<Vec<usize>> {
        let request = json!({"do": "largest", "file": file, "count": count});
        self.child.borrow_mut().ask_for("positions", &request)
    }

    /// The largest relative L2 error of any output. Names, types and shapes must be equal.
    pub fn distance(&self, found: &Path, expected: &Path) -> Result<f64> {
        let request = json!({"do": "distance", "found": found, "expected": expected});
        self.child.borrow_mut().ask_for("distance", &request)
    }
}
