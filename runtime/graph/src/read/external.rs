//! Finds the bytes of tensors that are stored outside the proto.

use std::collections::{BTreeSet, HashMap};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use coreloom_abi::{Bytes, Error, OnnxModel, Result};

use crate::limits::MAX_DATA_FILES;
use crate::mapping::Mapping;
use crate::proto::tensor_proto::DataLocation;
use crate::proto::{AttributeProto, GraphProto, ModelProto, TensorProto};

/// As many symbolic links as Linux follows.
const MAX_LINKS: usize = 40;

/// Gives the contents of an external data file, by the name that a model has for it.
pub type Resolver = Arc<dyn Fn(&str) -> io::Result<Bytes> + Send + Sync>;

/// Where a model's external data comes from.
pub(super) struct Weights {
    /// The model's own file, if it has one.
    model: Option<(PathBuf, Mapping)>,
    resolver: Option<Resolver>,
    found: HashMap<String, (Bytes, Option<Mapping>)>,
}

impl Weights {
    pub fn beside(path: &Path, file: Mapping) -> Self {
        Self {
            model: Some((path.into(), file)),
            ..Self::given(Vec::new())
        }
    }

    pub fn resolved_by(resolver: Resolver) -> Self {
        Self {
            resolver: Some(resolver),
            ..Self::given(Vec::new())
        }
    }

    pub fn given(weights: Vec<(String, Bytes)>) -> Self {
        let entry = |(key, bytes)| (key, (bytes, None));
        Self {
            model: None,
            resolver: None,
            found: weights.into_iter().map(entry).collect(),
        }
    }

    pub fn model_file(&self) -> Option<Mapping> {
        self.model.as_ref().map(|(_, file)| file.clone())
    }

    /// Whether an external tensor lies in a data file of the user's, and is not merely passed so.
    pub fn is_users_file(&self, tensor: &TensorProto) -> bool {
        self.model.is_some()
            || location(tensor).is_ok_and(|key| key.starts_with(OnnxModel::EXTERNAL))
    }

    /// The `len` bytes of an external tensor, and the file that they lie in.
    pub fn read(&mut self, tensor: &TensorProto, len: usize) -> Result<(Bytes, Option<Mapping>)> {
        let location = location(tensor)?;
        let offset = number(tensor, "offset")?.unwrap_or(0);
        if let Some(stated) = number(tensor, "length")?.filter(|&n| n != len && n != 0) {
            return Err(Error::new(format!(
                "its shape needs {len} bytes, but its external data has {stated}"
            )));
        }
        if !self.found.contains_key(location) {
            if self.found.len() >= MAX_DATA_FILES {
                return Err(Error::new(format!(
                    "the model names more than the limit of {MAX_DATA_FILES} data files"
                )));
            }
            let contents = self.fetch(location)?;
            self.found.insert(location.into(), contents);
        }
        let (bytes, file) = &self.found[location];
        match offset.checked_add(len).filter(|&end| end <= bytes.len()) {
            Some(end) => Ok((bytes.slice(offset..end), file.clone())),
            None if bytes.starts_with(super::lookalike::LFS_POINTER) => Err(Error::new(format!(
                "{location:?} is a Git LFS pointer, not the data; fetch that with `git lfs pull`"
            ))),
            None => Err(Error::new(format!(
                "{location:?} is truncated: it has {} bytes, and {len} are needed from offset {offset}",
                bytes.len()
            ))),
        }
    }

    fn fetch(&self, location: &str) -> Result<(Bytes, Option<Mapping>)> {
        let Some(resolver) = &self.resolver else {
            return self.open(location).map(|file| (file.bytes(), Some(file)));
        };
        let failed = |error| Error::new(format!("its data file {location:?} is missing: {error}"));
        Ok((resolver(location).map_err(failed)?, None))
    }

    fn open(&self, location: &str) -> Result<Mapping> {
        let Some((model, _)) = &self.model else {
            return Err(Error::new(format!(
                "its data is in {location:?}, so the model must be loaded from its file"
            )));
        };
        let folders = folders(model);
        let beside = |folder: &PathBuf| folder.join(location).canonicalize().ok();
        let Some(path) = folders.iter().find_map(beside) else {
            return Err(Error::new(format!(
                "its data file {location:?} is missing; copy it to the model's folder"
            )));
        };
        let hub = folders.iter().flat_map(|folder| hub_blobs(folder));
        if !(folders.iter().cloned().chain(hub)).any(|allowed| path.starts_with(allowed)) {
            return Err(Error::new(format!(
                "its data file {location:?} links to {}, outside the model's folder",
                path.display()
            )));
        }
        Mapping::open(&path).map_err(|error| Error::new(error).context(path.display()))
    }
}

/// The model's folder and, if the model is a link, the folder of each path that it leads through.
fn folders(model: &Path) -> Vec<PathBuf> {
    let follow = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    std::iter::successors(std::path::absolute(model).ok(), follow)
        .take(MAX_LINKS)
        .filter_map(|path| path.parent()?.canonicalize().ok())
        .collect()
}

/// If `folder` is in a snapshot of the Hugging Face cache, where that snapshot's links may lead.
fn hub_blobs(folder: &Path) -> Vec<PathBuf> {
    let repository = folder.ancestors().find_map(|snapshots| {
        let repository = snapshots.parent()?;
        let is_model = repository.file_name()?.to_str()?.starts_with("models--");
        (is_model && snapshots.ends_with("snapshots")).then_some(repository)
    });
    let owners = repository.into_iter().flat_map(|it| it.ancestors().take(2));
    owners.map(|owner| owner.join("blobs")).collect()
}

pub(super) fn is_external(tensor: &TensorProto) -> bool {
    tensor.data_location() == DataLocation::External
}

fn entry<'a>(tensor: &'a TensorProto, key: &str) -> Option<&'a str> {
    let entry = tensor.external_data.iter().find(|entry| entry.key() == key);
    entry.map(|entry| entry.value())
}

fn number(tensor: &TensorProto, key: &str) -> Result<Option<usize>> {
    let parse = |text: &str| {
        let wrong = |_| Error::new(format!("its external data has the {key} {text:?}"));
        text.parse().map_err(wrong)
    };
    entry(tensor, key).map(parse).transpose()
}

fn location(tensor: &TensorProto) -> Result<&str> {
    let location = entry(tensor, "location").filter(|name| !name.is_empty());
    let location = location.ok_or_else(|| Error::new("its external data names no file"))?;
    let stays = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if !Path::new(location).components().all(stays) {
        return Err(Error::new(format!(
            "its data file {location:?} is outside the model's folder"
        )));
    }
    Ok(location)
}

/// Every file that a model's tensors name.
pub(super) fn locations(model: &ModelProto) -> Result<Vec<String>> {
    let mut tensors = Vec::new();
    (model.graph.iter()).for_each(|graph| graph_tensors(graph, &mut tensors));
    for function in &model.functions {
        let attributes = function.node.iter().flat_map(|node| &node.attribute);
        (attributes.chain(&function.attribute_proto))
            .for_each(|attribute| attribute_tensors(attribute, &mut tensors));
    }
    let mut names = BTreeSet::new();
    for tensor in tensors.into_iter().filter(|tensor| is_external(tensor)) {
        let context = |error: Error| error.context(format!("tensor {:?}", tensor.name()));
        names.insert(location(tensor).map_err(context)?);
    }
    Ok(names.into_iter().map(String::from).collect())
}

fn graph_tensors<'a>(graph: &'a GraphProto, tensors: &mut Vec<&'a TensorProto>) {
    tensors.extend(&graph.initializer);
    for sparse in &graph.sparse_initializer {
        tensors.extend(sparse.values.iter().chain(&sparse.indices));
    }
    for attribute in graph.node.iter().flat_map(|node| &node.attribute) {
        attribute_tensors(attribute, tensors);
    }
}

fn attribute_tensors<'a>(attribute: &'a AttributeProto, tensors: &mut Vec<&'a TensorProto>) {
    tensors.extend(attribute.t.as_deref());
    if let Some(sparse) = &attribute.sparse_tensor {
        tensors.extend(sparse.values.iter().chain(&sparse.indices));
    }
    (attribute.g.iter()).for_each(|graph| graph_tensors(graph, tensors));
}
