//! What `dawnwatch export` exports: one file, the best of a run, or a soup of several.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use dawnwatch_core::run::names;
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_core::run::score::Score;
use dawnwatch_core::units::Step;
use dawnwatch_eval::scored_run::ScoredRun;
use dawnwatch_eval::single::{Exportable, SingleCheckpoint};
use dawnwatch_eval::{Settings, soup};
use dawnwatch_models::checkpoint::Location;
use dawnwatch_models::device::Device;
use dawnwatch_models::export::best_and_final::ExportKind;
use dawnwatch_report::{ReadOptions, Run};
use dawnwatch_runs::trainers::dawnwatch::describe_checkpoint;
use dawnwatch_storage::{self as storage, StorageHandle};

use super::modes::ExportArgs;
use super::status::Usage;
use super::{settings, terminal};

pub enum Source {
    Weights(Box<Exportable>),
    /// The evaluator's export, of weights that are no longer anywhere else.
    Folder {
        folder: StorageHandle,
        step: Step,
        is_mean: bool,
    },
}

pub fn find(args: &ExportArgs, settings: &Settings) -> Result<Source> {
    match (&args.source.checkpoint, args.source.model_dir.path()) {
        (Some(checkpoint), _) => of_file(&settings::locate(checkpoint)?, settings),
        (None, Some(first)) if args.average => of_soup([first.to_owned()].iter().chain(&args.more), settings),
        (None, Some(model_dir)) => of_run(args.step, model_dir, settings),
        (None, None) => bail!(Usage("there is nothing to export; give --model_dir or --checkpoint".into())),
    }
}

fn of_file(location: &Location, settings: &Settings) -> Result<Source> {
    Ok(Source::Weights(Box::new(SingleCheckpoint::open(location, settings)?.into_exportable()?)))
}

pub fn ensure_folder(path: &Path) -> Result<()> {
    ensure!(
        storage::is_folder(path)? == Some(true),
        "{} is no folder; name a run, or one file as --checkpoint",
        path.display()
    );
    Ok(())
}

/// The runs that a path stands for.
fn runs_at(path: &Path, settings: &Settings) -> Result<Vec<Run>> {
    ensure_folder(path)?;
    let options = ReadOptions { evaluation: settings.outputs.names.clone(), clock: Default::default(), images: None };
    let runs = Run::read_all(path, &options, &settings.outputs.criteria);
    runs.map_err(|error| anyhow!("{error:#}, or name one file with --checkpoint"))?.into_iter().collect()
}

fn open<'a>(path: &Path, settings: &'a Settings) -> Result<ScoredRun<'a>> {
    ScoredRun::open(storage::open(path)?, storage::open(path)?, settings)
}

fn of_soup<'a>(paths: impl Iterator<Item = &'a PathBuf>, settings: &Settings) -> Result<Source> {
    let (mut runs, mut known) = (Vec::new(), Vec::new());
    for path in paths.filter(|path| !path.file_name().is_some_and(|it| names::is_of_sweep(&it.to_string_lossy()))) {
        for run in runs_at(path, settings)? {
            let path = PathBuf::from(&run.path);
            let identity = path.canonicalize().unwrap_or_else(|_| path.clone());
            if run.is_found && run.points.is_empty() {
                log::warn!("{} is left out: it has no row", run.path);
            } else if !known.contains(&identity) {
                known.push(identity);
                runs.push(open(&path, settings)?);
            }
        }
    }
    let soup = soup::make(&runs, &Device::CPU, &terminal::show_progress)?;
    soup.sentences.iter().for_each(|sentence| log::info!("{sentence}"));
    Ok(Source::Weights(Box::new(soup.exportable)))
}

/// The checkpoint of `--step`, or the best weights that are still there, or else our trainer's last.
fn of_run(step: Option<Step>, model_dir: &Path, settings: &Settings) -> Result<Source> {
    let (storage, place) = (storage::open(model_dir)?, model_dir.display());
    let summary = runs_at(model_dir, settings)?.swap_remove(0);
    ensure!(
        !summary.is_found,
        "{place} has runs below it; name one, such as {}, or give --average for a soup of them",
        summary.path
    );
    let own_checkpoints = RunFile::read_if_ours(&*storage)?.map(|_| storage.list("")).transpose()?;
    let own_checkpoints = own_checkpoints.map(|entries| names::checkpoints_among(entries.unwrap_or_default()));
    if let Some(present) = own_checkpoints.filter(|_| step.is_some() || summary.points.is_empty()) {
        let last = *present.keys().next_back().with_context(|| format!("{place} has no checkpoint yet"))?;
        let (step, reason) = step.map_or((last, "the last, since none is scored"), |step| (step, "as asked"));
        ensure!(present.contains_key(&step), "{place} has no checkpoint of --step {step}; its last is of step {last}");
        log::info!("exporting step {step}, {reason}");
        return of_file(&Location { storage, name: names::checkpoint(step) }, settings);
    }

    let run = open(model_dir, settings)?;
    let of_score = |score: &Score, reason: &str| {
        let kind = if score.averaged.is_empty() { "step" } else { "the average up to step" };
        log::info!("exporting {kind} {}, {reason}", score.step);
        anyhow::Ok(Source::Weights(Box::new(run.export(score)?)))
    };
    let (ranked, reason) = (run.ranked_steps(), format!("the best by {}", run.metric));
    if let Some(step) = step {
        let row = run.row(step)?.filter(|_| ranked.contains(&step));
        let others = Vec::from_iter(ranked.iter().take(5).map(Step::to_string)).join(", ");
        return of_score(
            &row.with_context(|| format!("{place} has no scored checkpoint of --step {step}; try one of {others}"))?,
            "as asked",
        );
    }
    let exported = ExportKind::Best.id(&*storage, run.names())?;
    for score in run.winning_mean()?.iter().chain([&run.best]) {
        if run.has_checkpoints_of(score) {
            return of_score(score, &reason);
        } else if exported.as_ref().is_some_and(|id| id.has_weights_of(score)) {
            let folder = model_dir.join(ExportKind::Best.folder(run.names()));
            log::info!("exporting step {}, {reason}, from {}", score.step, folder.display());
            let location = Location::find(&folder)?;
            return match describe_checkpoint(&*location.storage, &location.name)?.is_some() {
                true => of_file(&location, settings),
                false => Ok(Source::Folder {
                    folder: location.storage,
                    step: score.step,
                    is_mean: !score.averaged.is_empty(),
                }),
            };
        }
    }
    log::warn!("the best checkpoint, of step {}, is gone, so the choice is among the others", run.best.step);
    let row = ranked.first().map(|&step| run.row(step)).transpose()?.flatten();
    of_score(&row.ok_or_else(|| run.no_checkpoints())?, &reason)
}
