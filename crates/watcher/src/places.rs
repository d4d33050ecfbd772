//! Which folder a training belongs to.

use std::ffi::OsString;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use dawnwatch_core::run::names::RUN_LOCK;
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_storage::is_url;

/// Not `runs`, which scripts often make or delete themselves.
const DEFAULT_PARENT: &str = "dawnwatch-runs";
/// For the further models that one command trains, inside `--model_dir`.
const FURTHER_RUN: &str = "run";
/// How many of a script's latest runs it may be resuming.
const MOST_CANDIDATES: usize = 100;
const MOST_LETTERS: usize = 40;

#[derive(Clone)]
pub struct Places {
    /// `--model_dir`.
    given: Option<PathBuf>,
    /// The other runs are `STEM-N` in this folder.
    parent: PathBuf,
    stem: String,
}

impl Places {
    /// Nothing is made yet, since a script may refuse or empty a folder that it finds.
    pub fn new(model_dir: Option<&Path>) -> Result<Self> {
        let Some(folder) = model_dir else {
            return Ok(Self { given: None, parent: DEFAULT_PARENT.into(), stem: String::new() });
        };
        let shown = folder.display();
        ensure!(!is_url(folder), "--model_dir must be a local folder here, and not {shown}");
        ensure!(!folder.is_file(), "--model_dir {shown} is a file; give a folder");
        if folder.is_dir() {
            let storage = dawnwatch_storage::open(folder)?;
            ensure!(!storage.is_locked(RUN_LOCK)?, "another script is training in {shown}; choose another --model_dir");
            let is_ours = RunFile::read_if_ours(&*storage)?.is_some();
            ensure!(!is_ours, "{shown} holds a run of `dawnwatch train`; choose another --model_dir");
        }
        Ok(Self { given: Some(folder.to_owned()), parent: folder.to_owned(), stem: FURTHER_RUN.into() })
    }

    /// By default each script has runs of its own, whatever starts it. So one that fine-tunes another's best weights does
    /// not take that run back to them.
    pub fn of_script(&self, name: &str) -> Self {
        let name = name.chars().take(MOST_LETTERS).map(|c| if c.is_alphanumeric() { c } else { '_' }).collect();
        Self { stem: if self.given.is_some() { self.stem.clone() } else { name }, ..self.clone() }
    }

    pub fn given(&self) -> Option<&Path> {
        self.given.as_deref()
    }

    /// The highest first.
    fn numbered(&self) -> Vec<(u32, PathBuf)> {
        let number = |name: OsString| name.to_str()?.strip_prefix(&self.stem)?.strip_prefix('-')?.parse().ok();
        let entries = fs::read_dir(&self.parent).into_iter().flatten().flatten();
        let mut found: Vec<_> = entries.filter_map(|entry| Some((number(entry.file_name())?, entry.path()))).collect();
        found.sort_unstable_by(|a, b| b.cmp(a));
        found
    }

    /// The runs that a script may be resuming, the latest first.
    pub fn earlier(&self) -> Vec<PathBuf> {
        self.numbered().into_iter().take(MOST_CANDIDATES).map(|(_, folder)| folder).chain(self.given.clone()).collect()
    }

    /// Another command may be making one at the same moment.
    pub fn make_next(&self) -> Result<PathBuf> {
        let after = self.numbered().first().map_or(u32::from(self.given.is_some()), |(highest, _)| *highest);
        let make = || {
            fs::create_dir_all(&self.parent)?;
            for number in u64::from(after) + 1.. {
                let folder = self.parent.join(format!("{}-{number}", self.stem));
                match fs::create_dir(&folder) {
                    Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                    outcome => return outcome.map(|()| folder),
                }
            }
            Err(ErrorKind::AlreadyExists.into())
        };
        make().with_context(|| format!("cannot make a folder in {}; give --model_dir", self.parent.display()))
    }
}
