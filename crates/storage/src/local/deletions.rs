//! Noticing that another program is deleting a folder, so as not to write in it meanwhile.
//!
//! `shutil.rmtree` and `rm -r` list each folder once. They fail if a name comes or goes before they are done.

use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

/// They delete in the order of a listing, so the first entries of each folder show it soonest.
const SAMPLED_IN_A_FOLDER: usize = 16;
const MOST_SAMPLED: usize = 128;
/// How long to see whether more goes. A trainer deletes checkpoints all the time, but seldom a file of ours.
const PAUSE: Duration = Duration::from_millis(25);
const PAUSE_AFTER_OWN_FILE: Duration = Duration::from_millis(400);
/// A large file's name goes at once, and freeing its blocks delays the next.
const BYTES_FREED_PER_SECOND: f64 = 2e9;
const LONGEST_WAIT: Duration = Duration::from_secs(30);

pub struct Deletions {
    root: PathBuf,
    /// The files and folders that only we write.
    own: Vec<PathBuf>,
    sample: Vec<(PathBuf, Metadata)>,
    is_emptied: bool,
}

/// A file system may give a new file the number of one that has just gone.
fn is_same_file(first: &Metadata, second: &Metadata) -> bool {
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::ino(first) != std::os::unix::fs::MetadataExt::ino(second) {
        return false;
    }
    first.created().ok() == second.created().ok()
}

/// Hidden files are left out, since writers make and remove those as they work.
fn first_entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let shown = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    shown.take(SAMPLED_IN_A_FOLDER).map(|entry| entry.path())
}

impl Deletions {
    pub fn watch(root: &Path, own: &[String]) -> Self {
        let own = own.iter().map(|name| root.join(name)).collect();
        let mut deletions = Self { root: root.to_owned(), own, sample: Vec::new(), is_emptied: false };
        deletions.sample = deletions.new_sample();
        deletions
    }

    /// The upper folders first.
    fn new_sample(&self) -> Vec<(PathBuf, Metadata)> {
        let with_metadata = |path: PathBuf| path.symlink_metadata().ok().map(|metadata| (path, metadata));
        let others = first_entries(&self.root).filter(|path| !self.own.contains(path));
        let mut sample: Vec<_> = others.chain(self.own.iter().cloned()).filter_map(with_metadata).collect();
        let mut next = 0;
        while next < sample.len() && sample.len() < MOST_SAMPLED {
            if sample[next].1.is_dir() {
                let inner = first_entries(&sample[next].0);
                sample.extend(inner.filter_map(with_metadata));
            }
            next += 1;
        }
        sample
    }

    /// Whether all that the folder held has gone, whatever it holds now.
    pub fn is_emptied(&self) -> bool {
        self.is_emptied
    }

    /// For what we remove ourselves.
    pub fn forget(&mut self, removed: &Path) {
        self.sample.retain(|(path, _)| !path.starts_with(removed));
    }

    /// Returns once nothing is being deleted. That is at once unless something has gone since the last call.
    pub fn wait(&mut self) {
        let (began, began_at) = (Instant::now(), SystemTime::now());
        while !self.is_emptied {
            let sample = self.new_sample();
            let pause = self.look_for_losses();
            self.sample = sample;
            // A trainer that goes on saving was only making room.
            let is_new = |file: &Metadata| file.is_file() && file.modified().is_ok_and(|time| time > began_at);
            let is_saving = began.elapsed() >= PAUSE && self.sample.iter().any(|(_, file)| is_new(file));
            match pause {
                Some(pause) if !self.is_emptied && !is_saving && began.elapsed() < LONGEST_WAIT => {
                    std::thread::sleep(pause);
                }
                _ => return,
            }
        }
    }

    /// How long to wait for more to go. `None` if all of the sample is there.
    fn look_for_losses(&mut self) -> Option<Duration> {
        let mut pause = None;
        let mut is_any_left = None;
        for (path, before) in &self.sample {
            let now = path.symlink_metadata();
            if path.parent() == Some(&self.root) {
                let is_left = now.as_ref().is_ok_and(|now| is_same_file(before, now));
                is_any_left = is_any_left.max(Some(is_left));
            }
            if now.is_err() {
                let is_own = self.own.iter().any(|own| path.starts_with(own));
                let freeing = Duration::from_secs_f64(before.len() as f64 / BYTES_FREED_PER_SECOND).min(LONGEST_WAIT);
                pause = pause.max(Some(freeing + if is_own { PAUSE_AFTER_OWN_FILE } else { PAUSE }));
            }
        }
        self.is_emptied = is_any_left == Some(false);
        pause
    }
}

#[cfg(test)]
mod tests {
    use crate::{LocalDisk, Moved, Storage};

    #[test]
    fn pruning_stops_no_write_and_a_folder_that_was_made_again_takes_none() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().join("run");
        let (ours, theirs) = (LocalDisk::new(&root), LocalDisk::new(&root));
        theirs.publish("epoch_1.pt", b"1").unwrap();
        ours.give_way_to_deletions(&["table".into()]);
        ours.publish("table", b"1").unwrap();
        theirs.publish("epoch_2.pt", b"2").unwrap();
        ours.append("table", b"2").unwrap();
        theirs.delete("epoch_1.pt").unwrap();
        ours.append("table", b"3").unwrap();

        theirs.delete_folder("").unwrap();
        theirs.publish("epoch_1.pt", b"of another run").unwrap();
        assert!(ours.publish("table", b"123").unwrap_err().is::<Moved>());
        assert!(ours.append("scores/2", b"2").unwrap_err().is::<Moved>());
        assert_eq!(theirs.list("").unwrap().unwrap().len(), 1);
        ours.give_way_to_deletions(&["table".into()]);
        ours.publish("table", b"1").unwrap();
    }
}
