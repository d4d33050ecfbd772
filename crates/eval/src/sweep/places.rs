//! Where a sweep's runs are, what they are called, and where their outputs go.

use std::path::{Path, PathBuf};

use anyhow::Result;
use dawnwatch_core::run::names::EvalNames;
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_core::run::score::Score;
use dawnwatch_runs::watch::identity::RunIdentity;
use dawnwatch_storage::{self as storage, StorageHandle, is_url};

/// A run's folder, and that of its outputs.
#[derive(Clone)]
pub struct Folders {
    pub run: PathBuf,
    pub outputs: PathBuf,
}

impl Folders {
    /// Those of its checkpoints and its outputs. `dawnwatch run` keeps a named evaluation's checkpoints apart.
    pub fn open(&self, names: &EvalNames) -> Result<[StorageHandle; 2]> {
        let of_name = self.run.join(names.checkpoints());
        Ok([storage::open(if of_name.is_dir() { &of_name } else { &self.run })?, storage::open(&self.outputs)?])
    }
}

pub struct Places {
    /// What the given paths have in common. It may be empty.
    parent: String,
    output_dir: Option<PathBuf>,
}

/// One text for each folder, whatever links lead to it.
pub fn identity(path: &Path) -> String {
    path.canonicalize().as_deref().unwrap_or(path).display().to_string()
}

fn text(path: &Path) -> String {
    let text = path.display().to_string();
    if cfg!(windows) { text.replace('\\', "/") } else { text }
}

impl Places {
    pub fn new(paths: &[PathBuf], output_dir: Option<&Path>) -> Self {
        let texts = Vec::from_iter(paths.iter().map(|path| text(path)));
        let parts = Vec::from_iter(texts.iter().map(|text| Vec::from_iter(text.trim_end_matches('/').split('/'))));
        let first = parts.first().cloned().unwrap_or_default();
        let shared =
            (0..first.len()).take_while(|&at| parts.iter().all(|other| other.get(at) == first.get(at))).count();
        let parent = first[..shared].join("/");
        let is_no_folder = parent.ends_with(":/") || (parent.ends_with(':') && paths.iter().any(|path| is_url(path)));
        Self { parent: if is_no_folder { String::new() } else { parent }, output_dir: output_dir.map(Path::to_owned) }
    }

    /// Where the sweep's own page and workbook go.
    pub fn home(&self) -> PathBuf {
        self.output_dir.clone().unwrap_or_else(|| if self.parent.is_empty() { "." } else { &self.parent }.into())
    }

    pub fn label(&self, run: &Path) -> String {
        let whole = text(run);
        let below = whole.strip_prefix(&self.parent).filter(|_| !self.parent.is_empty());
        below.map(|rest| rest.trim_matches('/')).filter(|rest| !rest.is_empty()).unwrap_or(&whole).to_owned()
    }

    /// In an `--output_dir`, each run has a folder of its own.
    pub fn folders(&self, run: &Path) -> Folders {
        let label = self.label(run).replace(':', "");
        let inner =
            label.split('/').filter(|name| !["", "."].contains(name)).map(|name| if name == ".." { "_" } else { name });
        let outputs = self.output_dir.as_ref().map(|folder| inner.fold(folder.clone(), |path, name| path.join(name)));
        Folders { run: run.to_owned(), outputs: outputs.unwrap_or_else(|| run.to_owned()) }
    }

    /// The `--output_dir` itself, if the run below `folder` has its scores there, or `is_alone` and may have.
    pub fn whole_output_dir(
        &self,
        run: &Folders,
        folder: &str,
        is_alone: bool,
        names: &EvalNames,
    ) -> Result<Option<PathBuf>> {
        let Some(path) = &self.output_dir else { return Ok(None) };
        if storage::is_folder(&run.outputs)?.is_some() {
            return Ok(None);
        }
        let outputs = storage::open(path)?;
        let has_its_scores = || {
            let Some(&first) = Score::steps(&*outputs, names)?.first() else { return Ok(false) };
            let run_id = RunIdentity::read(&*storage::open(&run.run)?, &outputs, names, Some(folder))?.run_id();
            let own_id = RunFile::read_if_ours(&*storage::open(&run.run)?)?.map_or(run_id, |own| own.run_id);
            anyhow::Ok(Score::read(&*outputs, names, first)?.is_some_and(|score| score.conditions.run_id == own_id))
        };
        let is_free = is_alone && outputs.stat(&names.sweep_page())?.is_none();
        Ok((is_free || has_its_scores()?).then(|| path.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_named_and_placed_below_what_their_paths_share() {
        for (paths, run, home, label, outputs) in [
            (&["sweep/"][..], "sweep/a/b", "sweep", "a/b", "out/a/b"),
            (&["sweep/a", "sweep/ab"], "sweep/ab", "sweep", "ab", "out/ab"),
            (&["sweep", "sweep/old"], "sweep/old", "sweep", "old", "out/old"),
            (&["../a", "b"], "../a", ".", "../a", "out/_/a"),
            (&["/x/a", "/y/a"], "/x/a", ".", "/x/a", "out/x/a"),
            (&["s3://one/a", "s3://two/a"], "s3://one/a", ".", "s3://one/a", "out/s3/one/a"),
        ] {
            let (paths, run) = (Vec::from_iter(paths.iter().map(PathBuf::from)), Path::new(run));
            let (beside, apart) = (Places::new(&paths, None), Places::new(&paths, Some(Path::new("out"))));
            assert_eq!(
                (beside.home(), &*beside.label(run), apart.folders(run).outputs),
                (home.into(), label, outputs.into())
            );
        }
    }
}
