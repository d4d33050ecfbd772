//! Changes to files and folders that survive a crash.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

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

/// Each name has one writer, so the next attempt reuses what a killed one left.
pub fn temporary_name(path: &Path) -> PathBuf {
    folder_of(path).join(format!(".{}.tmp", path.file_name().unwrap_or_default().display()))
}

fn fill(mut file: File, bytes: &[u8]) -> io::Result<File> {
    file.write_all(bytes)?;
    file.sync_all()?;
    Ok(file)
}

pub fn write_durably(path: &Path, bytes: &[u8]) -> io::Result<()> {
    fill(File::create(path)?, bytes).map(drop)
}

/// The same, but the file gets its name only once it is whole, and `when_ready` has returned.
#[cfg(target_os = "linux")]
pub fn write_then_name(path: &Path, bytes: &[u8], when_ready: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    use std::os::fd::AsRawFd;

    use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat, open};

    let unnamed = open(folder_of(path), OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC, Mode::from_raw_mode(0o666));
    let unnamed = unnamed.ok().map(|file| fill(file.into(), bytes)).transpose()?;
    when_ready()?;
    let name =
        |file: File| linkat(CWD, format!("/proc/self/fd/{}", file.as_raw_fd()), CWD, path, AtFlags::SYMLINK_FOLLOW);
    // Not every file system has files without names.
    if unnamed.is_some_and(|file| name(file).is_ok()) { Ok(()) } else { write_durably(path, bytes) }
}

#[cfg(not(target_os = "linux"))]
pub fn write_then_name(path: &Path, bytes: &[u8], when_ready: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    when_ready().and_then(|()| write_durably(path, bytes))
}

/// Up to one byte more than `len`.
pub fn content(path: &Path, len: usize) -> io::Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(len as u64 + 1).read_to_end(&mut bytes));
    Ok(unless_absent(read)?.is_some().then_some(bytes))
}

/// Renames `from` only if `to` holds `old`, or with `None` does not exist, and says whether it has.
pub fn rename_over(from: &Path, to: &Path, old: Option<&[u8]>) -> io::Result<bool> {
    if content(to, old.map_or(0, <[u8]>::len))?.as_deref() != old {
        return Ok(false);
    }
    #[cfg(any(target_os = "linux", target_vendor = "apple"))]
    if let Some(is_renamed) = exchange_unless_changed(from, to, old)? {
        return Ok(is_renamed);
    }
    fs::rename(from, to).map(|()| true)
}

/// A person's save may land after any comparison. So the file is compared once it has been taken out, and put back if
/// it differs. `None` where the file system cannot do this, as on NFS.
#[cfg(any(target_os = "linux", target_vendor = "apple"))]
fn exchange_unless_changed(from: &Path, to: &Path, old: Option<&[u8]>) -> io::Result<Option<bool>> {
    use rustix::fs::{CWD, RenameFlags, renameat_with};
    use rustix::io::Errno;

    let rename = |flags| renameat_with(CWD, from, CWD, to, flags);
    let old = match (rename(if old.is_some() { RenameFlags::EXCHANGE } else { RenameFlags::NOREPLACE }), old) {
        (Ok(()), Some(old)) => old,
        (Ok(()), None) => return Ok(Some(true)),
        (Err(Errno::EXIST | Errno::NOENT), _) => return Ok(Some(false)),
        (Err(_), _) => return Ok(None),
    };
    // A rival in a swap may have removed it already.
    let is_changed = !content(from, old.len()).is_ok_and(|found| found.is_none_or(|found| found == old));
    if is_changed && unless_absent(rename(RenameFlags::EXCHANGE).map_err(Into::into))?.is_some() {
        return Ok(Some(false));
    }
    unless_absent(fs::remove_file(from))?;
    Ok(Some(true))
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

/// The name that an unfinished write was for, if `name` is the remains of one.
pub fn final_name_of_temp_file(name: &str) -> Option<&str> {
    name.strip_prefix('.')?.strip_suffix(".tmp")
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_save_that_lands_after_the_comparison_stays() {
        let folder = tempfile::tempdir().unwrap();
        let [ours, table] = ["ours", "table"].map(|name| folder.path().join(name));
        fs::write(&ours, "new rows").unwrap();
        fs::write(&table, "my notes").unwrap();
        for compared in [Some(&b"old rows"[..]), None] {
            assert_eq!(exchange_unless_changed(&ours, &table, compared).unwrap(), Some(false));
            assert_eq!([&ours, &table].map(|path| fs::read_to_string(path).unwrap()), ["new rows", "my notes"]);
        }
        assert_eq!(exchange_unless_changed(&ours, &table, Some(b"my notes")).unwrap(), Some(true));
        assert!(!ours.exists() && fs::read(&table).unwrap() == b"new rows");
    }
}
