//! Brings one blob to the disk: resumed, checked, and only then given its name.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ring::digest;

use crate::client::{Client, Remote};
use crate::error::disk;
use crate::{Cause, cache};

/// How many connections one download may use up.
const ATTEMPTS: usize = 3;
const CHUNK_BYTES: usize = 1 << 16;

/// Writes the file `blob`. The caller holds its lock.
pub fn download(client: &Client, remote: &Remote, title: &str, blob: &Path) -> Result<(), Cause> {
    tracing::info!("downloading {}", remote.url);
    let partial = blob.with_added_extension("incomplete");
    let bar = progress_bar(title, remote.size);
    let mut attempts = 1..=ATTEMPTS;
    loop {
        let is_last = attempts.next() == Some(ATTEMPTS);
        let resumes = partial.exists();
        let result = receive(client, remote, &partial, &bar).and_then(|()| check(remote, &partial));
        if let Err(Cause::Damaged(_)) = result {
            fs::remove_file(&partial).map_err(disk(&partial))?;
        }
        match result {
            Ok(()) => return fs::rename(&partial, blob).map_err(disk(blob)),
            Err(Cause::Interrupted(_)) if !is_last => {}
            // The damage may be in the part that we found.
            Err(Cause::Damaged(_)) if resumes && !is_last => {}
            Err(cause) => return Err(cause),
        }
    }
}

/// Appends what `path` lacks.
fn receive(client: &Client, remote: &Remote, path: &Path, bar: &ProgressBar) -> Result<(), Cause> {
    let mut file = cache::create(path, |path| {
        File::options().create(true).append(true).open(path)
    })?;
    let present = file.metadata().map_err(disk(path))?.len();
    let mut length = if Some(present) < remote.size {
        present
    } else {
        0
    };
    let response = client.get(remote, length)?;
    if response.status() != 206 {
        length = 0;
    }
    file.set_len(length).map_err(disk(path))?;
    let mut body = response.into_body().into_reader();
    let mut chunk = vec![0; CHUNK_BYTES];
    // A body that runs past the announced size is not followed to its end.
    while remote.size.is_none_or(|size| length <= size) {
        bar.set_position(length);
        match body.read(&mut chunk).map_err(Cause::Interrupted)? {
            0 => break,
            count => {
                file.write_all(&chunk[..count]).map_err(disk(path))?;
                length += count as u64;
            }
        }
    }
    file.sync_all().map_err(disk(path))
}

fn check(remote: &Remote, path: &Path) -> Result<(), Cause> {
    let length = fs::metadata(path).map_err(disk(path))?.len();
    if let Some(size) = remote.size.filter(|&size| size != length) {
        return Err(Cause::Damaged(format!("it has {length} bytes, not {size}")));
    }
    let Some(hasher) = hasher(&remote.etag, length) else {
        return Ok(());
    };
    let hash = hash_file(hasher, path).map_err(disk(path))?;
    match hash.eq_ignore_ascii_case(&remote.etag) {
        true => Ok(()),
        false => Err(Cause::Damaged(format!(
            "its checksum is {hash}, not {}",
            remote.etag
        ))),
    }
}

/// The tag of a large file is its SHA-256, and that of a small one is its Git object id. A
/// mirror may use tags that are no hashes.
fn hasher(etag: &str, length: u64) -> Option<digest::Context> {
    match etag.len() {
        _ if !etag.bytes().all(|byte| byte.is_ascii_hexdigit()) => None,
        64 => Some(digest::Context::new(&digest::SHA256)),
        40 => {
            let mut hasher = digest::Context::new(&digest::SHA1_FOR_LEGACY_USE_ONLY);
            hasher.update(format!("blob {length}\0").as_bytes());
            Some(hasher)
        }
        _ => None,
    }
}

fn hash_file(mut hasher: digest::Context, path: &Path) -> io::Result<String> {
    let (mut file, mut chunk) = (File::open(path)?, vec![0; CHUNK_BYTES]);
    loop {
        match file.read(&mut chunk)? {
            0 => return Ok(hex(hasher.finish())),
            count => hasher.update(&chunk[..count]),
        }
    }
}

pub fn hex(hash: digest::Digest) -> String {
    let bytes = hash.as_ref().iter();
    bytes.map(|byte| format!("{byte:02x}")).collect()
}

/// Shown only where standard error is a terminal.
fn progress_bar(title: &str, size: Option<u64>) -> ProgressBar {
    let template = "{msg} {wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left";
    size.map_or_else(ProgressBar::no_length, ProgressBar::new)
        .with_style(ProgressStyle::with_template(template).expect("the template is valid"))
        .with_message(title.to_owned())
        .with_finish(ProgressFinish::AndClear)
}
