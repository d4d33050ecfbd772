//! A model's name on the hub, and its place in the shared cache.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{fmt, io};

use anyhow::{Context, Result, bail};

use super::environment;

pub struct HubModel {
    pub owner: String,
    pub name: String,
    /// A branch, a tag or a commit.
    pub revision: String,
}

impl HubModel {
    /// `reference` is what follows `hf:`.
    pub fn parse(reference: &str) -> Result<Self> {
        let (repository, revision) = reference.split_once('@').unwrap_or((reference, "main"));
        let (owner, name) = repository.split_once('/').unwrap_or_default();
        if ![owner, name, revision].into_iter().all(is_plain_name) {
            bail!("`hf:{reference}` is not of the form hf:OWNER/MODEL or hf:OWNER/MODEL@REVISION");
        }
        Ok(Self { owner: owner.into(), name: name.into(), revision: revision.into() })
    }

    /// Where the files of the commit that the revision last stood for are, if they are cached.
    pub fn cached_snapshot(&self) -> PathBuf {
        // A revision that is a commit has no such file.
        let commit = fs::read_to_string(self.cache_folder().join("refs").join(&self.revision));
        self.snapshot(commit.as_deref().unwrap_or(&self.revision).trim())
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.cache_folder().join("snapshots").join(commit)
    }

    /// Notes in the cache which commit the revision stands for, so that it is found offline, by Python too.
    pub fn record_commit(&self, commit: &str) -> Result<()> {
        if self.cached_snapshot() != self.snapshot(commit) {
            let refs = self.cache_folder().join("refs");
            fs::create_dir_all(&refs)?;
            fs::write(refs.join(&self.revision), commit)?;
        }
        Ok(())
    }

    /// Puts a file in a commit's snapshot. `receive` is called unless the cache has the content that `etag` names.
    pub fn store(
        &self,
        commit: &str,
        file: &str,
        etag: &str,
        receive: impl FnOnce(&mut File) -> Result<()>,
    ) -> Result<()> {
        // Another process, such as another rank, may be downloading the same file.
        let lock = environment::cache().join(".locks").join(self.folder_name()).join(format!("{etag}.lock"));
        let _lock = create(&lock).and_then(|lock| lock.lock().map(|()| lock)).with_context(unwritable_cache)?;
        let blob = self.cache_folder().join("blobs").join(etag);
        if !blob.is_file() {
            let partial = blob.with_added_extension("incomplete");
            let mut target = create(&partial).with_context(unwritable_cache)?;
            receive(&mut target).inspect_err(|_| drop(fs::remove_file(&partial)))?;
            target.sync_all().and_then(|()| fs::rename(&partial, &blob)).with_context(unwritable_cache)?;
        }
        link(&self.snapshot(commit), file, etag).with_context(unwritable_cache)
    }

    fn folder_name(&self) -> String {
        format!("models--{}--{}", self.owner, self.name)
    }

    fn cache_folder(&self) -> PathBuf {
        environment::cache().join(self.folder_name())
    }
}

/// With its folders.
fn create(path: &Path) -> io::Result<File> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    File::create(path)
}

fn link(snapshot: &Path, file: &str, etag: &str) -> io::Result<()> {
    let blob = Path::new("../../blobs").join(etag);
    let link = snapshot.join(file);
    if link.is_file() {
        return Ok(());
    }
    fs::create_dir_all(snapshot)?;
    let _absent_unless_it_dangles = fs::remove_file(&link);
    #[cfg(unix)]
    return std::os::unix::fs::symlink(blob, link);
    #[cfg(not(unix))]
    return fs::hard_link(snapshot.join(blob), link);
}

pub fn unwritable_cache() -> String {
    format!("cannot write to {}; set HF_HUB_CACHE to another folder", environment::cache().display())
}

/// Whether it is safe as one part of a path or a URL.
pub fn is_plain_name(part: &str) -> bool {
    part.starts_with(|c: char| c.is_ascii_alphanumeric())
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

impl fmt::Display for HubModel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "hf:{}/{}", self.owner, self.name)?;
        if self.revision != "main" {
            write!(f, "@{}", self.revision)?;
        }
        Ok(())
    }
}
