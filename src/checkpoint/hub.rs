//! `hf:OWNER/MODEL[@REVISION]`: fetching a model from the Hugging Face Hub once, into a cache.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::sidecar::{CONFIG, PREPROCESSOR};
use super::{MAX_BYTES, WEIGHTS_IN_A_FOLDER};
use crate::config::cache_folder;
use crate::data::download::{Progress, agent, fill_once, receive};

/// The model's folder. `HF_ENDPOINT` and `HF_TOKEN` mean what they do to Hugging Face's own client.
pub fn fetch(reference: &str, progress: Progress) -> Result<PathBuf> {
    let (model, revision) = reference.split_once('@').unwrap_or((reference, "main"));
    let is_plain = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    ensure!(
        model.split_once('/').is_some_and(|(owner, name)| [owner, name, revision].into_iter().all(is_plain)),
        "`hf:{reference}` is not of the form hf:OWNER/MODEL or hf:OWNER/MODEL@REVISION"
    );
    let endpoint = std::env::var("HF_ENDPOINT").ok().filter(|endpoint| !endpoint.is_empty());
    let base = format!(
        "{}/{model}/resolve/{revision}",
        endpoint.as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/')
    );
    fill_once(&cache_folder()?.join("models").join(format!("{model}@{revision}")), |folder| {
        log::info!("downloading hf:{reference}");
        let mut found = WEIGHTS_IN_A_FOLDER.iter().map(|name| fetch_file(&base, name, folder, progress));
        if found.find(|found| !matches!(found, Ok(false))).transpose()?.is_none() {
            bail!("it has no {}; check its name", WEIGHTS_IN_A_FOLDER.join(" or "));
        }
        [CONFIG, PREPROCESSOR].iter().try_for_each(|name| fetch_file(&base, name, folder, progress).map(drop))
    })
    .with_context(|| format!("cannot download hf:{reference} (a copy on disk can be given by its path)"))
}

/// False if the model has no such file.
fn fetch_file(base: &str, name: &str, folder: &Path, progress: Progress) -> Result<bool> {
    let mut request = agent().get(format!("{base}/{name}"));
    if let Some(token) = std::env::var("HF_TOKEN").ok().filter(|token| !token.is_empty()) {
        request = request.header("Authorization", format!("Bearer {token}"));
    }
    match request.call() {
        Err(ureq::Error::StatusCode(404)) => Ok(false),
        Err(ureq::Error::StatusCode(401 | 403)) => {
            bail!("it does not exist, or is private; check its name, or set HF_TOKEN")
        }
        response => receive(response?, (name, MAX_BYTES), &mut File::create_new(folder.join(name))?, |_| {}, progress)
            .map(|()| true),
    }
}
