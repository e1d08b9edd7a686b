//! Fetches `hf://OWNER/REPO[@REVISION]/FILE` into the cache that Hugging Face's own tools use.
//!
//! A file that is in the cache is used as it is, without a request. So a host starts as quickly
//! and as surely with the network as without, and never changes its model unasked.

#![forbid(unsafe_code)]

mod cache;
mod client;
mod download;
mod error;
mod name;
mod settings;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use cache::Repository;
use client::Client;
use error::Cause;
pub use error::Error;
use name::Name;
use settings::Settings;

/// Whether `text` names a file on the hub, and not one on the disk.
pub fn is_hub_name(text: &str) -> bool {
    text.starts_with(name::SCHEME)
}

/// The path of an ONNX model in the cache. The model and its external data are downloaded, with
/// a progress bar on standard error, unless they are there.
pub fn fetch_model(name: &str) -> Result<PathBuf, Error> {
    fetch(name, Hub::model)
}

/// The path of any one file in the cache, such as a tokenizer's. It is downloaded unless it is
/// there.
pub fn fetch_file(name: &str) -> Result<PathBuf, Error> {
    fetch(name, Hub::file)
}

fn fetch(name: &str, how: fn(&Hub, &Name) -> Result<Cached, Cause>) -> Result<PathBuf, Error> {
    let attempt = || how(&Hub::new(Settings::from_environment()?), &name.parse()?);
    let cached = attempt().map_err(|cause| Error::new(name, cause))?;
    Ok(cached.path)
}

struct Hub {
    settings: Settings,
}

/// A file in the cache, and the commit that it belongs to.
struct Cached {
    commit: String,
    path: PathBuf,
}

impl Hub {
    fn new(settings: Settings) -> Self {
        Self { settings }
    }

    fn model(&self, name: &Name) -> Result<Cached, Cause> {
        let model = self.file(name)?;
        let files = coreloom_graph::external_files(&model.path);
        for file in files.map_err(|error| Cause::Model(error.to_string()))? {
            // From the model's own commit, even if its branch has moved on.
            let data = name.beside(&file, &model.commit);
            let failed = |cause| Cause::Model(format!("its external data {file}: {cause}"));
            self.file(&data).map_err(failed)?;
        }
        Ok(model)
    }

    fn file(&self, name: &Name) -> Result<Cached, Cause> {
        let repository = Repository::new(&self.settings.cache, name);
        if let Some(cached) = repository.find(name) {
            return Ok(cached);
        }
        if self.settings.offline {
            return Err(Cause::Offline(self.settings.cache.clone()));
        }
        let client = Client::new(&self.settings);
        let remote = client.describe(name)?;
        // Whoever waited here finds the blob that the lock's holder has downloaded.
        let _lock = repository.lock(&remote.etag)?;
        let blob = repository.blob(&remote.etag);
        if !blob.exists() {
            download::download(&client, &remote, &name.file, &blob)?;
        }
        repository.publish(name, &remote)
    }
}
