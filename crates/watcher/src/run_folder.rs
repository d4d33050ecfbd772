//! Taking a folder for a training: a new one, one whose earlier run is set aside, or one whose run is resumed.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use dawnwatch_core::run::metrics_table;
use dawnwatch_core::run::names::{self, EvalNames, PRIVATE, RUN_LOCK};
use dawnwatch_core::run::private::{self, GITIGNORE};
use dawnwatch_core::run::{MAX_JSON_BYTES, clock, parse_versioned, versioned};
use dawnwatch_core::units::WallTime;
use dawnwatch_storage::{Lock, LockAttempt, Sharing, Storage, StorageHandle};
use serde::{Deserialize, Serialize};

use crate::evaluations::Evaluation;
use crate::messages::{Beginning, Position, Sample};
use crate::places::Places;
use crate::{marks, shelf};

const IGNORED: &str = "# dawnwatch\n/.gitignore\n.*.lock\nmodel.ckpt-*.pt*\ncheckpoints.kept-*/\n";

/// What a later process needs to go on. The serialised names are a stored format.
#[derive(Default, Serialize, Deserialize)]
pub struct State {
    pub training_images: Option<u64>,
    pub evaluations: Vec<Evaluation>,
}

pub struct RunFolder {
    pub path: PathBuf,
    pub storage: StorageHandle,
    pub start: WallTime,
    pub state: State,
    _lock: Lock,
}

fn state_file() -> String {
    format!("{PRIVATE}/watched.json")
}

fn read_state(storage: &dyn Storage) -> Result<Option<State>> {
    let state = storage.read(&state_file(), MAX_JSON_BYTES)?.map(|bytes| parse_versioned(&bytes));
    state.transpose().with_context(|| format!("cannot use {}", storage.locate(&state_file())))
}

/// Where the run in this folder had these weights, if a script that begins so may be resuming it.
pub fn position_in(path: &Path, beginning: &Beginning, weights: &[Sample]) -> Option<Position> {
    let storage = dawnwatch_storage::open(path).ok()?;
    // On other images it is another training, which only starts from these weights.
    read_state(&*storage).ok()?.filter(|state| state.training_images == beginning.training_images)?;
    clock::read_start(&*storage).ok()??;
    marks::position_of(&marks::read(&*storage).ok()?, weights)
}

fn lock(path: &Path) -> Result<(StorageHandle, Lock)> {
    let storage = dawnwatch_storage::open(path)?;
    private::make_folder(&*storage)?;
    match storage.lock(RUN_LOCK, Sharing::Alone)? {
        LockAttempt::Granted(lock) => Ok((storage, lock)),
        LockAttempt::Refused(holder) => {
            bail!("another script ({holder}) is training in {}; choose another --model_dir", path.display())
        }
    }
}

/// Moves the folder's run and its results into a folder of their own, and returns where that is.
fn set_aside(storage: &dyn Storage, places: &Places, path: &Path) -> Result<Option<PathBuf>> {
    let mut own: Vec<String> = shelf::files(storage)?.into_iter().map(|(_, name)| name).collect();
    let state = read_state(storage)?;
    if own.is_empty() && state.is_none() {
        return Ok(None);
    }
    own.extend([
        names::START.into(),
        names::DONE.into(),
        marks::file(),
        names::TRAINING_DATA.into(),
        names::TRAINERS_TRACKERS.into(),
    ]);
    let named = state.into_iter().flat_map(|it| it.evaluations).filter_map(|it| it.name.parse::<EvalNames>().ok());
    for names in named.chain([EvalNames::default()]) {
        own.push(metrics_table::file_name(storage, &names)?);
        own.extend(names.outputs());
        own.extend([names.checkpoints(), names.network(), names.mistakes(), names.private_page(), names.image_place()]);
        own.push(names.audit_page());
    }
    let further = places.earlier().into_iter().filter(|folder| folder != path && folder.join(state_file()).exists());
    own.extend(further.filter_map(|folder| Some(folder.file_name()?.to_str()?.to_owned())));
    own.push(state_file());

    let kept = path.join(names::kept_name(storage, "checkpoints")?);
    private::make_folder(&*dawnwatch_storage::open(&kept)?)?;
    for name in own.iter().filter(|name| path.join(name).exists()) {
        // Another program's folder may have the name of one of ours.
        let is_foreign = *name == EvalNames::default().folder() && !path.join(name).join("scores").exists();
        if !is_foreign {
            fs::rename(path.join(name), kept.join(name))
                .with_context(|| format!("cannot move {}", storage.locate(name)))?;
        }
    }
    Ok(Some(kept))
}

impl RunFolder {
    pub fn begin(path: &Path, places: &Places, beginning: &Beginning) -> Result<Self> {
        let (storage, _lock) = lock(path)?;
        if places.given() == Some(path)
            && let Some(kept) = set_aside(&*storage, places, path)?
        {
            log::info!("the script did not start from weights of the earlier run, which is now in {}", kept.display());
        }
        if storage.stat(GITIGNORE)?.is_none() {
            storage.publish(GITIGNORE, IGNORED.as_bytes())?;
        }
        storage.delete(names::DONE)?;
        shelf::write_start(path, beginning.at)?;
        let state = State { training_images: beginning.training_images, ..State::default() };
        let folder = Self { path: path.to_owned(), storage, start: beginning.at, state, _lock };
        folder.write_state()?;
        Ok(folder)
    }

    pub fn resume(path: &Path, position: Position) -> Result<Self> {
        let (storage, _lock) = lock(path)?;
        let start = clock::read_start(&*storage)?.context("its START has been deleted")?;
        let mut state = read_state(&*storage)?.unwrap_or_default();
        for evaluation in &mut state.evaluations {
            evaluation.position = evaluation.position.filter(|latest| latest.step <= position.step);
        }
        marks::forget_after(&*storage, position.step)?;
        Ok(Self { path: path.to_owned(), storage, start, state, _lock })
    }

    pub fn write_state(&self) -> Result<()> {
        self.storage.publish(&state_file(), &serde_json::to_vec(&versioned(&self.state))?)
    }

    /// For a run that has no checkpoint. The folder stays if anything else is in it.
    pub fn remove(self) {
        let private = [state_file(), marks::file(), names::TRAINING_DATA.into(), format!("{PRIVATE}/{GITIGNORE}")];
        let is_own =
            |name: &&str| self.storage.read(name, 4096).is_ok_and(|it| it.as_deref() == Some(IGNORED.as_bytes()));
        let own =
            private.iter().map(String::as_str).chain([names::START, RUN_LOCK]).chain(Some(GITIGNORE).filter(is_own));
        for name in own {
            let _best_effort = self.storage.delete(name);
        }
        let _only_if_empty = (fs::remove_dir(self.path.join(PRIVATE)), fs::remove_dir(&self.path));
    }
}
