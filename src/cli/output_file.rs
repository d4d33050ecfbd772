//! Writing `--output`.

use std::path::Path;

use anyhow::{Context, Result, bail};
use dawnwatch_storage as storage;

/// Replaces the file whole.
pub fn write_file(path: &Path, bytes: &[u8]) -> Result<()> {
    let name = match path.file_name().and_then(|name| name.to_str()) {
        Some(name) if !path.is_dir() => name,
        _ => bail!("--output {} is not the name of a file", path.display()),
    };
    if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        // A link or a device such as /dev/stdout must not be replaced.
        return std::fs::write(path, bytes).with_context(|| format!("cannot write {}; check --output", path.display()));
    }
    storage::open(path.parent().unwrap_or(Path::new("")))?.publish(name, bytes)
}
