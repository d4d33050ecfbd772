//! A run that has rows, opened again as those were scored. Exports, soups and audits start from here.
//!
//! It takes no lock and holds no checkpoint, so an evaluator may be at work on the run.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use dawnwatch_core::config::{DataSource, Origin};
use dawnwatch_core::run::averaging::Member;
use dawnwatch_core::run::basis::Topic;
use dawnwatch_core::run::eval_folder::outputs_in;
use dawnwatch_core::run::image_place::ImagePlace;
use dawnwatch_core::run::mistakes::ClassNames;
use dawnwatch_core::run::names::EvalNames;
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_core::run::score::Score;
use dawnwatch_core::units::Step;
use dawnwatch_data::ClassList;
use dawnwatch_metrics::Metric;
use dawnwatch_models::checkpoint::Location;
use dawnwatch_models::device::Device;
use dawnwatch_models::export::{About, Export};
use dawnwatch_report::{Point, ReadOptions, Run, text};
use dawnwatch_runs::error::CheckpointError;
use dawnwatch_runs::evidence::records::Records;
use dawnwatch_runs::evidence::stored::StoredScores;
use dawnwatch_runs::evidence::{Evidence, Subject};
use dawnwatch_runs::flags::{Flags, Purpose};
use dawnwatch_runs::present;
use dawnwatch_runs::training_images::TrainingPlace;
use dawnwatch_storage::{Entry, StorageHandle, is_url};

use crate::engines::described::Store;
use crate::open::{Checkpoint, Expected, Loader, final_error};
use crate::run_directory::{Gatherer, Pool};
use crate::scored_weights::{self, input_shape, is_by_trainer};
use crate::scoring::Scorer;
use crate::script_data::ScriptData;
use crate::settings::Settings;
use crate::single::{Exportable, class_names};

pub struct ScoredRun<'a> {
    pub(crate) settings: &'a Settings,
    pub folder: StorageHandle,
    /// Where its checkpoints are. `dawnwatch run` keeps a named evaluation's apart.
    pub model_dir: StorageHandle,
    pub outputs: StorageHandle,
    /// As a report has it.
    pub summary: Run,
    /// What makes a checkpoint the best.
    pub metric: Metric,
    /// The best row.
    pub best: Score,
    pub(crate) own: Option<RunFile>,
    pub(crate) classes: Vec<String>,
    /// Those that were given, and for the rest what the rows were scored with.
    pub(crate) flags: Flags,
    stored: StoredScores,
    files: BTreeMap<Step, Entry>,
}

/// How a run's checkpoints are opened.
pub(crate) struct Reader<'a> {
    run: &'a ScoredRun<'a>,
    loader: Loader,
    pub training: Option<TrainingPlace>,
}

impl<'a> ScoredRun<'a> {
    pub fn open(model_dir: StorageHandle, output_dir: StorageHandle, settings: &'a Settings) -> Result<Self> {
        let (names, criteria, place) = (&settings.outputs.names, &settings.outputs.criteria, model_dir.locate(""));
        let options = ReadOptions { evaluation: names.clone(), clock: Default::default(), images: None };
        let summary = Run::read(&output_dir, &options, criteria)?;
        let best = summary.details.as_ref().map(|details| details.score.clone()).with_context(|| {
            format!("{place} has no scored checkpoint. To score it: {}", text::command_for([&*place], names.name()))
        })?;
        let outputs: StorageHandle = Arc::new(outputs_in(output_dir, names)?);
        let of_rows = names.before_averaging();
        let classes = ClassNames::read(&*outputs, names)?.or(ClassNames::read(&*outputs, &of_rows)?);
        let classes = classes.map(|names| names.classes).unwrap_or_default();
        let (folder, apart) = (model_dir.clone(), PathBuf::from(model_dir.locate(&of_rows.checkpoints())));
        let model_dir = if apart.is_dir() { dawnwatch_storage::open(&apart)? } else { model_dir };
        let mut flags = settings.run.clone();
        flags.weight_set = flags.weight_set.or(best.weight_set);
        flags.tta = Some(best.tta);
        // If they have moved with the run, its own records may still find them.
        let has_moved =
            |source: &DataSource| matches!(source, DataSource::Path(path) if !is_url(path) && !path.exists());
        if let Some(ImagePlace::Data { source }) = ImagePlace::read(&*outputs, names)?
            && !has_moved(&source)
        {
            flags.data.source.get_or_insert(source);
        }
        let of_classes = best.basis.as_ref().and_then(|basis| basis.statement(Topic::Classes));
        if of_classes.is_some_and(|it| it.origin == Origin::Flag) && !classes.is_empty() {
            flags.data.classes.get_or_insert(ClassList { names: classes.clone(), origin: "the rows".into() });
        }
        let stored = StoredScores::read(&*outputs, names, &best.conditions.run_id)?;
        Ok(Self {
            files: present::checkpoints(&*model_dir, &flags, &stored)?,
            own: RunFile::read_if_ours(&*model_dir)?,
            metric: criteria.best_metric(summary.problem()),
            settings,
            folder,
            model_dir,
            outputs,
            summary,
            best,
            classes,
            flags,
            stored,
        })
    }

    pub fn names(&self) -> &EvalNames {
        &self.settings.outputs.names
    }

    pub fn row(&self, step: Step) -> Result<Option<Score>> {
        Ok(Score::read(&*self.outputs, self.names(), step)?.filter(Score::covers_all_images))
    }

    /// The best mean, if it is better than every checkpoint.
    pub fn winning_mean(&self) -> Result<Option<Score>> {
        let step = self.summary.winning_mean(&self.settings.outputs.criteria).and_then(|point| point.step);
        step.map_or(Ok(None), |step| Score::read(&*self.outputs, &self.names().average(), step))
    }

    pub fn has_checkpoints_of(&self, score: &Score) -> bool {
        scored_weights::members(score).iter().all(|member| self.files.contains_key(&member.step))
    }

    /// The best first.
    pub(crate) fn ranked_points(&self) -> Vec<&Point> {
        let badness = |point: &Point| point.value(self.metric).map_or(f64::INFINITY, |it| self.metric.badness(it));
        let mut ranked = Vec::from_iter(&self.summary.points);
        ranked.sort_by(|a, b| badness(a).total_cmp(&badness(b)));
        ranked
    }

    /// The steps that have a row and a checkpoint, the best first.
    pub fn ranked_steps(&self) -> Vec<Step> {
        self.ranked_points()
            .into_iter()
            .filter_map(|point| point.step)
            .filter(|step| self.files.contains_key(step))
            .collect()
    }

    pub fn no_checkpoints(&self) -> anyhow::Error {
        anyhow!(
            "{} has none of the checkpoints that were scored; if they were found by --checkpoint_pattern, give that too",
            self.model_dir.locate("")
        )
    }

    fn location(&self, step: Step) -> Option<Location> {
        Some(Location { storage: self.model_dir.clone(), name: self.files.get(&step)?.name.clone() })
    }

    /// `step` is the checkpoint whose records are read. With a device, there is a scorer too.
    pub(crate) fn reader(
        &self,
        step: Step,
        pool: &Pool,
        device: Option<&Device>,
    ) -> Result<(Reader<'_>, Option<Scorer>)> {
        let purpose = if device.is_some() { Purpose::Scoring } else { Purpose::Weights };
        let flags = &Flags { purpose, ..self.flags.clone() };
        let location = self.location(step).ok_or_else(|| self.no_checkpoints())?;
        let records = Records::read(&*self.model_dir, &location, flags)?;
        let store =
            Store { outputs: self.outputs.clone(), names: self.names().clone(), model_dir: self.model_dir.clone() };
        let mut gatherer = Gatherer::new(flags, &self.settings.scoring, pool.clone(), store, &records);
        let mut evidence = Evidence::new(Subject::Checkpoint(self.own.clone().map(Box::new)), records);
        let spec = gatherer.settle(&mut evidence, &self.stored, &location)?;
        let mut scorer = device.map(|device| gatherer.scorer(&spec, device)).transpose()?;
        if let Some(validation) = scorer.as_mut().and_then(Scorer::validation_mut) {
            validation.allow_spare_outputs();
            self.best.conditions.preprocessing().into_iter().for_each(|it| validation.set_preprocessing(it));
            self.best.tally.threshold.into_iter().for_each(|threshold| validation.set_threshold(threshold));
            ensure!(
                validation.data_id()? == self.best.conditions.data,
                "the rows of {} were scored on other images or labels than {}; give the --data_dir and --classes that \
                 they were scored with",
                self.model_dir.locate(""),
                validation.description
            );
        }
        let mut loader = gatherer.loader;
        if let (Expected::Described(networks), true) = (&loader.expected, is_by_trainer(&self.best)) {
            loader.expected = Expected::TrainersLogits(Some(networks.clone()));
        }
        Ok((Reader { run: self, loader, training: TrainingPlace::of(&evidence, flags) }, scorer))
    }

    /// The weights of a row or of a mean.
    pub fn export(&self, score: &Score) -> Result<Exportable> {
        let (reader, _) = self.reader(score.step, &Pool::default(), None)?;
        let checkpoint = reader.weights(score)?;
        let about = self.about(score, &checkpoint)?;
        Ok(Exportable { export: exported(checkpoint, about)?, sources: self.checkpoint_paths(), run: self.own.clone() })
    }

    pub(crate) fn checkpoint_paths(&self) -> Vec<String> {
        self.files.values().map(|file| self.model_dir.locate(&file.name)).collect()
    }

    pub(crate) fn about(&self, score: &Score, checkpoint: &Checkpoint) -> Result<About> {
        let about = scored_weights::about(score, checkpoint, &self.classes);
        let given = &self.settings.run;
        Ok(About {
            classes: class_names(about.classes.len(), given.data.classes.as_ref(), Some(&about.classes))?,
            image_size: given.image_size.unwrap_or(about.image_size),
            preprocessing: about.preprocessing.map(|scored_with| given.preprocessing.over(scored_with)),
            transform: ScriptData::transform_in(&*self.model_dir),
            ..about
        })
    }
}

pub(crate) fn exported(checkpoint: Checkpoint, about: About) -> Result<Export> {
    let (shape, path) = (input_shape(&checkpoint, about.image_size), checkpoint.path);
    ensure!(checkpoint.model.has_sound_weights(), "{path} has weights that are not finite; choose an earlier one");
    let network = checkpoint.model.into_exported(shape)?;
    Ok(Export { network: network.with_context(|| format!("{path} is an export already"))?, about })
}

impl Reader<'_> {
    fn open(&self, member: &Member) -> Result<Checkpoint, CheckpointError> {
        let location = self.run.location(member.step).ok_or(CheckpointError::Gone)?;
        let records =
            Records::read(&*self.run.model_dir, &location, &self.run.flags).map_err(CheckpointError::Fatal)?;
        let checkpoint = self.loader.load_weights(&*location.storage, &location.name, &records.sidecar)?;
        let other = || format!("{} has other weights than were scored; score the run again", checkpoint.path);
        if checkpoint.hash == member.weights { Ok(checkpoint) } else { Err(CheckpointError::UnsuitableAlone(other())) }
    }

    /// Those of a row or of a mean.
    pub fn weights(&self, score: &Score) -> Result<Checkpoint> {
        let name = format!("step {} of {}", score.step, self.run.model_dir.locate(""));
        scored_weights::reopen(score, |member| self.open(member)).map_err(|error| final_error(&name, error))
    }
}
