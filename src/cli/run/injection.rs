//! Getting the watcher into any Python that a command starts: as a `sitecustomize` on its `PYTHONPATH`.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::python_sources::{SITE_CUSTOMIZE, WATCHER, WORKER};

/// `_watcher/sitecustomize.py` knows these names.
const PACKAGE: &str = "dawnwatch_watching";
const ADDRESS: &str = "DAWNWATCH_WATCHER";

/// Writes the sources into `scratch`, and returns the variables that the command needs.
pub fn prepare(scratch: &Path, address: SocketAddr, token: &str) -> Result<[(&'static str, OsString); 2]> {
    let folder = std::path::absolute(scratch)?.join("python");
    let package = folder.join(PACKAGE);
    let worker = WORKER.iter().map(|(name, source)| (package.join("_worker").join(name), *source));
    let watcher = WATCHER.iter().map(|(name, source)| (package.join(name), *source));
    let own = [(folder.join("sitecustomize.py"), SITE_CUSTOMIZE), (package.join("__init__.py"), "")];
    for (path, source) in worker.chain(watcher).chain(own) {
        let written = fs::create_dir_all(path.parent().unwrap_or(&folder)).and_then(|()| fs::write(&path, source));
        written.context("cannot write to the temporary directory; set TMPDIR")?;
    }
    // An empty entry would add the working directory.
    let before = env::var_os("PYTHONPATH").filter(|paths| !paths.is_empty());
    let paths = env::join_paths([folder].into_iter().chain(before.iter().flat_map(env::split_paths)));
    Ok([
        ("PYTHONPATH", paths.context("TMPDIR cannot be put in PYTHONPATH; set another")?),
        (ADDRESS, format!("{} {token}", address.port()).into()),
    ])
}
