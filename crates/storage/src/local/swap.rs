//! Compare-and-swap on a file system, without a lock that a paused process could hold.
//!
//! A writer puts its new content in a common folder, removes every rival's from there, compares, and renames. Of two
//! that overlap, at least one finds the other's file. So a writer that has compared either renames before any rival
//! compares, or has lost its file and cannot rename at all.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64;

use super::files::{content, folder_of, rename_over, sync_folder, unless_absent};

const FOLDER: &str = ".swaps";
/// Removing a file that is still wanted only makes its writer try again.
const ABANDONED: Duration = Duration::from_secs(3600);

fn remove_rivals(folder: &Path, key: &str, own: &Path) -> io::Result<()> {
    for item in fs::read_dir(folder)? {
        let item = item?;
        let is_rival = item.file_name().to_string_lossy().starts_with(key);
        let age = || item.metadata().ok()?.modified().ok()?.elapsed().ok();
        if item.path() != own && (is_rival || age().is_some_and(|age| age > ABANDONED)) {
            unless_absent(fs::remove_file(item.path()))?;
        }
    }
    Ok(())
}

pub fn swap(
    root: &Path,
    name: &str,
    old: Option<&[u8]>,
    new: &[u8],
    create_folder: impl Fn(&Path) -> io::Result<()>,
) -> io::Result<bool> {
    let path = root.join(name);
    let folder = root.join(FOLDER);
    let key = format!("{:016x}", xxh3_64(name.as_bytes()));
    let len = new.len().max(old.map_or(0, <[u8]>::len));
    let try_once = |own: &Path| -> io::Result<bool> {
        let mut file = File::create_new(own)?;
        file.write_all(new)?;
        file.sync_all()?;
        remove_rivals(&folder, &key, own)?;
        Ok(unless_absent(rename_over(own, &path, old))? == Some(true))
    };
    loop {
        // Looking first keeps a writer that is sure to fail from disturbing the others.
        let found = content(&path, len)?;
        if found.as_deref() != old {
            return Ok(found.as_deref() == Some(new));
        }
        create_folder(&folder)?;
        create_folder(folder_of(&path))?;
        let own = folder.join(format!("{key}-{:016x}", rand::random::<u64>()));
        let renamed = try_once(&own);
        if let Ok(true) = renamed {
            unless_absent(sync_folder(folder_of(&path)))?;
            return Ok(true);
        }
        let _gone_already = fs::remove_file(&own);
        // On NFS, a file that a rival has removed is stale.
        if let Err(error) = renamed
            && error.kind() != ErrorKind::StaleNetworkFileHandle
        {
            return Err(error);
        }
        std::thread::sleep(Duration::from_micros(rand::random_range(0..2000)));
    }
}
