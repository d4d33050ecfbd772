//! Changes to files and folders that survive a crash.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Makes the names in a folder survive a power cut, where the system can.
pub fn sync_folder(folder: &Path) -> io::Result<()> {
    match File::open(folder).and_then(|folder| folder.sync_all()) {
        Err(error) if !cfg!(unix) || matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => Ok(()),
        result => result,
    }
}

pub fn publish(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = folder_of(path);
    // Each name has one writer, so the next attempt reuses what a killed one left.
    let temporary = folder.join(format!(".{}.tmp", path.file_name().unwrap_or_default().display()));
    let written = File::create(&temporary).and_then(|mut file| {
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(&temporary, path)
    });
    if written.is_err() {
        let _best_effort = fs::remove_file(&temporary);
    }
    written.and_then(|()| sync_folder(folder))
}

pub fn unless_absent<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

pub fn remove_folder(folder: &Path) -> io::Result<()> {
    unless_absent(fs::remove_dir_all(folder))?;
    Ok(())
}

pub fn replace_folder(from: &Path, to: &Path) -> io::Result<()> {
    #[cfg(any(target_os = "linux", target_vendor = "apple"))]
    {
        use rustix::fs::{CWD, RenameFlags, renameat_with};
        if renameat_with(CWD, from, CWD, to, RenameFlags::EXCHANGE).is_ok() {
            sync_folder(folder_of(to))?;
            return remove_folder(from);
        }
    }
    // Where folders cannot be exchanged, as on NFS, the name is missing for an instant.
    let old = from.with_extension("old");
    // Nothing is moved unless the new folder exists.
    from.metadata()?;
    remove_folder(&old)?;
    unless_absent(fs::rename(to, &old))?;
    fs::rename(from, to)?;
    sync_folder(folder_of(to))?;
    remove_folder(&old)
}

pub fn append(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = OpenOptions::new().append(true).create(true).open(path)?;
    let before = file.metadata()?.len();
    let written = file.write_all(bytes);
    if written.is_err() {
        let _best_effort = file.set_len(before);
    }
    written
}

/// The name that an unfinished [`publish`] was for, if `name` is the remains of one.
pub fn final_name_of_temp_file(name: &str) -> Option<&str> {
    name.strip_prefix('.')?.strip_suffix(".tmp")
}
