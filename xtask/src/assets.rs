//! The large things that tasks need and the repository does not hold, each made on first use.
//!
//! They live in `$CORELOOM_XTASK_DIR`, by default `target/xtask`:
//!
//! | Folder | Holds |
//! |---|---|
//! | `peers/` | Python with ONNX, ONNX Runtime, OpenVINO and the linters |
//! | `clients/` | Python with NVIDIA's `tritonclient` |
//! | `export/` | Python with PyTorch, needed only to make a missing model |
//! | `models/` | the reference models |
//! | `node-cases/` | ONNX's own operator test cases |
//! | `rust-aarch64/` | a Rust compiler for ARM, where rustup has not installed that target |

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::{on_path, repository, run};

pub const REFERENCE_MODELS: [&str; 6] = [
    "minilm",
    "minilm-int8",
    "resnet50",
    "resnet18",
    "mobilenetv3",
    "bert-base",
];

pub const PEERS: &[&str] = &[
    "numpy==2.4.6",
    "onnx==1.24.0",
    "onnxruntime==1.32.0",
    "mypy==2.5.0",
    "ruff==0.17.8",
];
/// Installed without its dependencies: besides NumPy, they are a telemetry package.
const OPENVINO: &str = "openvino==2026.5.1";
const TORCH: &[&str] = &["torch==2.13.0", "torchvision==0.28.0"];
const TORCH_FROM_CONDA: &[&str] = &[
    "python=3.11",
    "pip",
    "pytorch-cpu=2.13.0",
    "torchvision=0.28.0",
];
const EXPORTERS: &[&str] = &[
    "onnx==1.24.0",
    "onnxscript==0.7.2",
    "timm==1.0.32",
    "transformers==5.27.1",
];

/// The folder that holds the assets.
pub fn folder() -> Result<PathBuf> {
    let chosen = std::env::var_os("CORELOOM_XTASK_DIR").filter(|path| !path.is_empty());
    let folder = chosen.map_or_else(|| repository().join("target/xtask"), PathBuf::from);
    fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    Ok(std::path::absolute(folder)?)
}

/// The Python environment with the peers.
pub fn peers() -> Result<Python> {
    let python = Python::venv(folder()?.join("peers"))?;
    python.install(PEERS, &[])?;
    python.install(&[OPENVINO], &["--no-deps"])?;
    Ok(python)
}

/// The library in ONNX Runtime's Python package.
pub fn onnxruntime_library() -> Result<PathBuf> {
    let folder = peers()?.site_packages()?.join("onnxruntime/capi");
    let is_library = |entry: &fs::DirEntry| {
        let name = entry.file_name();
        name.to_string_lossy().starts_with("libonnxruntime.so")
    };
    let found = fs::read_dir(&folder)?.flatten().find(is_library);
    Ok(found
        .context("ONNX Runtime's package has no library")?
        .path())
}

/// Silero VAD, from its package on PyPI. The package's own dependencies include PyTorch.
pub fn silero_vad() -> Result<PathBuf> {
    let python = peers()?;
    python.install(&["silero-vad==6.3"], &["--no-deps"])?;
    Ok(python
        .site_packages()?
        .join("silero_vad/data/silero_vad.onnx"))
}

/// The file of one of the [`REFERENCE_MODELS`].
pub fn model(name: &str) -> Result<PathBuf> {
    let models = folder()?.join("models");
    let path = models.join(format!("{name}.onnx"));
    if !path.exists() {
        eprintln!("exporting {name} to {}", models.display());
        run(exporter()?.script("export_models").arg(models).arg(name))?;
    }
    Ok(path)
}

/// A folder of ONNX's operator test cases: `NAME/{model.onnx,inputs.npz,outputs.npz}`.
pub fn node_cases() -> Result<PathBuf> {
    let cases = folder()?.join("node-cases");
    if !cases.exists() {
        let partial = cases.with_extension("partial");
        run(peers()?.script("export_node_cases").arg(&partial))?;
        fs::rename(partial, &cases)?;
    }
    Ok(cases)
}

fn exporter() -> Result<Python> {
    let root = folder()?.join("export");
    // PyPI's PyTorch brings gigabytes of CUDA libraries, and conda-forge's does not.
    if !root.exists() && on_path("micromamba") {
        conda_environment(&root, TORCH_FROM_CONDA)?;
    }
    let python = Python::venv(root)?;
    python.install(TORCH, &[])?;
    python.install(EXPORTERS, &[])?;
    Ok(python)
}

/// Has micromamba install packages from conda-forge under `root`.
pub fn conda_environment(root: &Path, packages: &[&str]) -> Result<()> {
    eprintln!("installing {}", packages.join(" "));
    let mut create = Command::new("micromamba");
    create.args(["create", "--yes", "--quiet", "--override-channels"]);
    create.args(["--channel", "conda-forge", "--prefix"]);
    run(create.arg(root).args(packages))
}

/// A Python environment.
pub struct Python {
    root: PathBuf,
}

impl Python {
    /// The environment at `root`, which is made if it is not there.
    pub fn venv(root: PathBuf) -> Result<Self> {
        if !root.join("bin/pip").exists() {
            eprintln!("making a Python environment in {}", root.display());
            run(Command::new("python3").args(["-m", "venv"]).arg(&root))?;
        }
        Ok(Self { root })
    }

    /// A program of the environment, such as `python` or `ruff`.
    pub fn program(&self, name: &str) -> Command {
        let mut command = Command::new(self.root.join("bin").join(name));
        command.env("ORT_DISABLE_TELEMETRY", "1");
        command
    }

    /// Python on `xtask/python/NAME.py`.
    pub fn script(&self, name: &str) -> Command {
        let mut command = self.program("python");
        command.arg(repository().join(format!("xtask/python/{name}.py")));
        // NumPy's BLAS would start a spinning thread for each core.
        command.env("OPENBLAS_NUM_THREADS", "1");
        command
    }

    /// The folder of the installed packages.
    pub fn site_packages(&self) -> Result<PathBuf> {
        let libraries = fs::read_dir(self.root.join("lib"))?;
        libraries
            .filter_map(|entry| Some(entry.ok()?.path().join("site-packages")))
            .find(|path| path.is_dir())
            .with_context(|| format!("{} has no site-packages", self.root.display()))
    }

    /// Installs packages given as `name==version`, unless all are there.
    pub fn install(&self, packages: &[&str], options: &[&str]) -> Result<()> {
        let site = self.site_packages()?;
        if packages.iter().all(|pin| is_installed(&site, pin)) {
            return Ok(());
        }
        eprintln!("installing {}", packages.join(" "));
        let mut pip = self.program("python");
        pip.args(["-m", "pip", "install", "--quiet"]);
        run(pip.args(options).args(packages))
    }
}

fn is_installed(site: &Path, pin: &str) -> bool {
    let stem = pin.replace('-', "_").replace("==", "-");
    site.join(format!("{stem}.dist-info")).is_dir()
}
