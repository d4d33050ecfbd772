//! Our folder among the user's caches.

use std::path::PathBuf;

use anyhow::Context;

/// Where downloads are kept.
pub fn cache_folder() -> anyhow::Result<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if let Some(folder) = variable("DAWNWATCH_CACHE") {
        return Ok(folder);
    }
    let in_home = std::env::home_dir().map(|home| home.join(".cache"));
    let caches = variable("XDG_CACHE_HOME").or(in_home);
    Ok(caches.context("there is no home folder to keep downloads in; set DAWNWATCH_CACHE")?.join("dawnwatch"))
}
