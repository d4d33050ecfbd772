//! Our folder among the user's caches.

use std::path::PathBuf;

use anyhow::Context;

/// Where downloads, snapshots and pickled networks are kept.
pub fn cache_folder() -> anyhow::Result<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if let Some(folder) = variable("DAWNWATCH_CACHE") {
        return Ok(folder);
    }
    let in_home = std::env::home_dir().map(|home| home.join(".cache"));
    let caches = variable("XDG_CACHE_HOME").or(in_home);
    Ok(caches.context("there is no home folder to keep a cache in; set DAWNWATCH_CACHE")?.join("dawnwatch"))
}

/// The folder of one thing in a `kind` of store in the cache. The id may be from a stranger's file.
pub fn cached_folder(kind: &str, id: &str) -> anyhow::Result<PathBuf> {
    anyhow::ensure!(!id.is_empty() && id.chars().all(|c| c.is_ascii_hexdigit()), "`{id}` is not an id");
    Ok(cache_folder()?.join(kind).join(id))
}
