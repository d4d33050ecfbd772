//! Results that are kept on disk only to save time: prepared images, and the outputs of frozen layers.
//!
//! Nothing here fails. Whatever cannot be written, or is not read back as it was written, is computed again.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use dawnwatch_core::config::cache_folder;
use dawnwatch_core::run::private::GITIGNORE;
use dawnwatch_storage::{ensure_room, locked};
use xxhash_rust::xxh3::{xxh3_64_with_seed, xxh3_128};

const FOLDER: &str = "prepared";
const MAX_BYTES: u64 = 16 << 30;
/// A shelf asks for room in steps of this.
const GRANT: u64 = 32 << 20;
const ASKS_AGAIN_AFTER: Duration = Duration::from_secs(60);
/// One that was used since then makes no way for another, or two sets that do not fit together would both be slow.
const IN_USE: Duration = Duration::from_secs(3600);
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);

/// The folder of all the shelves, which every process shares.
#[derive(Clone)]
pub struct Shelves {
    folder: PathBuf,
    max_bytes: u64,
    /// Another build may compute or store otherwise, so it has other files.
    build: String,
    /// Of the largest checkpoint so far.
    checkpoint_bytes: Arc<AtomicU64>,
}

struct Listed {
    path: PathBuf,
    bytes: u64,
    unused_for: Duration,
}

impl Shelves {
    pub fn in_cache() -> Option<Self> {
        let program = std::env::current_exe().ok()?.metadata().ok()?;
        let build = format!("{} {:?}", program.len(), program.modified().ok()?);
        Some(Self { build, ..Self::at(cache_folder().ok()?.join(FOLDER), MAX_BYTES) })
    }

    pub fn at(folder: PathBuf, max_bytes: u64) -> Self {
        Self { folder, max_bytes, build: String::new(), checkpoint_bytes: Arc::default() }
    }

    /// `contents` says all that its records depend on, besides their keys. Its file is made by the first record.
    pub fn shelf(&self, contents: &str) -> Shelf {
        let name = format!("{:032x}", xxh3_128(format!("{} {contents}", self.build).as_bytes()));
        Shelf { shelves: self.clone(), path: self.folder.join(name), state: Mutex::default() }
    }

    /// Removes the shelves that are old, and as many more as the trainer needs for checkpoints of this size.
    pub fn leave_room(&self, checkpoint_bytes: u64) {
        self.checkpoint_bytes.fetch_max(checkpoint_bytes, Ordering::Relaxed);
        self.evict(|oldest, held| oldest.unused_for > KEPT_FOR || self.ensure_free(held / 2).is_err());
    }

    fn ensure_free(&self, bytes: u64) -> Result<()> {
        ensure_room(&self.folder, bytes, self.checkpoint_bytes.load(Ordering::Relaxed))
    }

    /// Makes room for `bytes` more, if unused shelves have it.
    fn grant(&self, bytes: u64) -> Result<()> {
        let fits = |held: u64| {
            ensure!(held + bytes <= self.max_bytes, "{} may take {} GiB", self.folder.display(), self.max_bytes >> 30);
            // The shelves never have more than they leave.
            self.ensure_free(held + 2 * bytes)
        };
        fits(self.evict(|oldest, held| oldest.unused_for > IN_USE && fits(held).is_err()))
    }

    /// Removes the longest unused while it `must_go`, given the bytes of all. Returns the bytes that are left.
    fn evict(&self, must_go: impl Fn(&Listed, u64) -> bool) -> u64 {
        let listed = |entry: fs::DirEntry| {
            let file = entry.metadata().ok().filter(|file| file.is_file() && entry.file_name() != GITIGNORE)?;
            let unused_for = file.modified().ok()?.elapsed().unwrap_or_default();
            Some(Listed { path: entry.path(), bytes: file.len(), unused_for })
        };
        let mut all: Vec<_> = fs::read_dir(&self.folder).into_iter().flatten().flatten().filter_map(listed).collect();
        all.sort_by_key(|shelf| shelf.unused_for);
        let mut held = all.iter().map(|shelf| shelf.bytes).sum();
        while let Some(oldest) = all.pop_if(|oldest| must_go(oldest, held)) {
            remove(&oldest.path);
            held -= oldest.bytes;
        }
        held
    }

    fn make_folder(&self) -> io::Result<()> {
        self.folder.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut builder = fs::DirBuilder::new();
        // It holds the user's images.
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(&self.folder)?;
        fs::write(self.folder.join(GITIGNORE), "*\n")
    }
}

/// It is emptied first, because its space would stay taken while a process has it open.
fn remove(path: &Path) {
    let _another_may_be_first =
        File::options().write(true).truncate(true).open(path).and_then(|_| fs::remove_file(path));
}

/// One file of records, to which several processes may add.
pub struct Shelf {
    shelves: Shelves,
    path: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    open: Option<Open>,
    /// What may be written before asking again.
    granted: u64,
    refused_at: Option<Instant>,
}

/// The two halves of the key, the content's length, and its checksum. The content follows.
type Header = [u64; 4];
const HEADER_BYTES: u64 = size_of::<Header>() as u64;

fn halves(key: u128) -> [u64; 2] {
    [key as u64, (key >> u64::BITS) as u64]
}

fn header(key: u128, content: &[u8]) -> Header {
    let [low, high] = halves(key);
    [low, high, content.len() as u64, xxh3_64_with_seed(content, low)]
}

struct Open {
    file: File,
    /// Each record's header, and where its content starts.
    records: HashMap<[u64; 2], (Header, u64)>,
    /// Of the last whole record.
    end: u64,
}

impl Open {
    /// Takes in the records that others have added. It fails if the file has been evicted.
    fn catch_up(&mut self, path: &Path) -> io::Result<()> {
        let len = self.file.metadata()?.len();
        if len < self.end || (len == 0 && path.metadata()?.len() > 0) {
            return Err(io::ErrorKind::NotFound.into());
        }
        while let Some(left) = len.checked_sub(self.end + HEADER_BYTES) {
            let mut header = Header::default();
            self.read(self.end, bytemuck::bytes_of_mut(&mut header))?;
            let [low, high, bytes, _] = header;
            if bytes > left {
                break;
            }
            self.records.insert([low, high], (header, self.end + HEADER_BYTES));
            self.end += HEADER_BYTES + bytes;
        }
        Ok(())
    }

    fn read(&mut self, start: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.file.seek(SeekFrom::Start(start))?;
        self.file.read_exact(bytes)
    }

    fn append(&mut self, header: Header, content: &[u8]) -> io::Result<()> {
        // A kill may have left half a record.
        if self.file.metadata()?.len() > self.end {
            self.file.set_len(self.end)?;
        }
        self.file.seek(SeekFrom::Start(self.end))?;
        self.file.write_all(bytemuck::bytes_of(&header))?;
        self.file.write_all(content)
    }
}

impl Shelf {
    pub fn get(&self, key: u128) -> Option<Vec<u8>> {
        let (stored, content) = {
            let mut state = locked(&self.state);
            let open = self.caught_up(&mut state, false).ok()?;
            let (stored @ [_, _, bytes, _], start) = *open.records.get(&halves(key))?;
            let mut content = vec![0; bytes as usize];
            open.read(start, &mut content).ok()?;
            (stored, content)
        };
        if stored != header(key, &content) {
            locked(&self.state).open.as_mut()?.records.remove(&halves(key));
            return None;
        }
        Some(content)
    }

    pub fn put(&self, key: u128, content: &[u8]) {
        let header = header(key, content);
        let mut state = locked(&self.state);
        if state.refused_at.is_some_and(|time| time.elapsed() < ASKS_AGAIN_AFTER) {
            return;
        }
        if let Err(error) = self.write(&mut state, header, content)
            && state.refused_at.replace(Instant::now()).is_none()
        {
            log::info!(
                "some work will be repeated for each checkpoint, since it cannot be kept in {}: {error}. \
                 DAWNWATCH_CACHE names another cache",
                self.shelves.folder.display()
            );
        }
    }

    fn write(&self, state: &mut State, header: Header, content: &[u8]) -> Result<()> {
        let bytes = HEADER_BYTES + content.len() as u64;
        if state.granted < bytes {
            let wanted = bytes.max(GRANT.min(self.shelves.max_bytes / 16));
            self.shelves.make_folder()?;
            self.shelves.grant(wanted)?;
            state.granted = wanted;
        }
        state.granted -= bytes;
        let open = self.caught_up(state, true)?;
        // Waiting would let a process that is paused hold up the others.
        if matches!(open.file.try_lock(), Err(fs::TryLockError::WouldBlock)) {
            return Ok(());
        }
        let outcome = open.catch_up(&self.path).and_then(|()| {
            let is_there = open.records.contains_key(&header[..2]);
            if is_there { Ok(()) } else { open.append(header, content) }
        });
        let _not_on_every_file_system = open.file.unlock();
        if outcome.is_err() {
            // A quota, which the trainer may share, does not show as a lack of free space.
            remove(&self.path);
        }
        Ok(outcome?)
    }

    fn caught_up<'a>(&self, state: &'a mut State, creates: bool) -> io::Result<&'a mut Open> {
        let mut open = match state.open.take() {
            Some(open) => open,
            None => {
                let file = File::options().read(true).write(true).create(creates).truncate(false).open(&self.path)?;
                Open { file, records: HashMap::new(), end: 0 }
            }
        };
        open.catch_up(&self.path)?;
        Ok(state.open.insert(open))
    }

    /// Keeps it from being taken for an old one.
    pub fn mark_as_used(&self) {
        let _may_not_be_there =
            File::options().write(true).open(&self.path).and_then(|it| it.set_modified(SystemTime::now()));
    }

    pub fn remove(&self) {
        remove(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shelves(folder: &tempfile::TempDir, max_bytes: u64) -> Shelves {
        Shelves::at(folder.path().join(FOLDER), max_bytes)
    }

    fn age(shelf: &Shelf, time: Duration) {
        File::options().write(true).open(&shelf.path).unwrap().set_modified(SystemTime::now() - time).unwrap();
    }

    fn count(shelf: &Shelf) -> usize {
        (0..100).filter(|&key| shelf.get(key).is_some()).count()
    }

    fn filled(shelves: &Shelves, name: &str) -> Shelf {
        let shelf = shelves.shelf(name);
        (0..100).for_each(|key| shelf.put(key, &[key as u8; 968]));
        shelf
    }

    #[test]
    fn two_processes_read_each_others_records() {
        let folder = tempfile::tempdir().unwrap();
        let [first, second, other] = ["a", "a", "b"].map(|name| shelves(&folder, MAX_BYTES).shelf(name));
        assert_eq!(first.get(1), None);
        first.put(1, b"one");
        second.put(2, b"second");
        first.put(2, b"second");
        assert_eq!([second.get(1), first.get(2), other.get(1)], [Some(b"one".into()), Some(b"second".into()), None]);
        assert_eq!(first.path.metadata().unwrap().len(), 2 * HEADER_BYTES + 9);
    }

    #[test]
    fn no_damage_to_a_file_gives_a_wrong_record_or_keeps_one_out() {
        let folder = tempfile::tempdir().unwrap();
        let shelves = shelves(&folder, MAX_BYTES);
        let (shelf, content) = (shelves.shelf("a"), |key: u128| vec![key as u8; 5 + key as usize]);
        (0..3).for_each(|key| shelf.put(key, &content(key)));
        let whole = fs::read(&shelf.path).unwrap();
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            for damaged in [&whole[..at], &flipped] {
                fs::write(&shelf.path, damaged).unwrap();
                let shelf = shelves.shelf("a");
                for key in 0..3 {
                    assert!(shelf.get(key).is_none_or(|found| found == content(key)));
                    shelf.put(key, &content(key));
                    assert_eq!(shelf.get(key), Some(content(key)), "after damage at {at}");
                }
            }
        }
    }

    #[test]
    fn only_an_unused_shelf_makes_way_within_the_bound() {
        let folder = tempfile::tempdir().unwrap();
        let shelves = shelves(&folder, 160_000);
        let [first, second] = ["a", "b"].map(|name| filled(&shelves, name));
        assert_eq!([count(&first), count(&second)], [100, 60]);
        age(&first, 2 * IN_USE);
        let third = filled(&shelves, "c");
        assert_eq!([count(&first), count(&second), count(&third)], [0, 60, 100]);
    }

    #[test]
    fn an_old_shelf_goes_unless_it_is_used() {
        let folder = tempfile::tempdir().unwrap();
        let shelves = shelves(&folder, MAX_BYTES);
        let both = ["a", "b"].map(|name| filled(&shelves, name));
        both.iter().for_each(|shelf| age(shelf, 2 * KEPT_FOR));
        both[1].mark_as_used();
        shelves.leave_room(0);
        assert_eq!(both.each_ref().map(count), [0, 100]);
    }

    #[cfg(unix)]
    #[test]
    fn everything_makes_way_for_the_trainers_checkpoints() {
        let folder = tempfile::tempdir().unwrap();
        let shelves = shelves(&folder, MAX_BYTES);
        let shelf = filled(&shelves, "a");
        shelves.leave_room(1 << 60);
        assert!(!shelf.path.exists());
        assert_eq!([count(&shelf), count(&filled(&shelves, "b"))], [0, 0]);
    }
}
