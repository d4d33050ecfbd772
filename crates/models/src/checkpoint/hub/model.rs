//! A model's name on the hub, and its place in the shared cache.

use std::path::PathBuf;
use std::{fmt, fs};

use anyhow::{Result, bail};

#[derive(Clone)]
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

    /// Where a copy is kept that belongs to no commit: one from a plain file server, or one that release 1 made.
    pub fn plain_copy(&self) -> Result<PathBuf> {
        let Self { owner, name, revision } = self;
        Ok(dawnwatch_core::config::cache_folder()?.join(format!("models/{owner}/{name}@{revision}")))
    }

    fn cache_folder(&self) -> PathBuf {
        hf_hub::resolve_cache_dir().join(format!("models--{}--{}", self.owner, self.name))
    }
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
