//! `--checkpoint`: one file, scored or read for export without a model directory's records.

use anyhow::{Context, Result, ensure};
use dawnwatch_core::config::{FloatType, ImageSize, Origin, Tta, Unsupported, cache_folder};
use dawnwatch_core::progress::OnProgress;
use dawnwatch_core::run::names::EvalNames;
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_core::run::tally::Tally;
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_data::ClassList;
use dawnwatch_models::checkpoint::{Location, weights};
use dawnwatch_models::device::Device;
use dawnwatch_models::export::{About, Export};
use dawnwatch_runs::evidence::records::Records;
use dawnwatch_runs::evidence::stored::StoredScores;
use dawnwatch_runs::evidence::{Evidence, Subject};
use dawnwatch_runs::flags::{Flags, check_class_order};
use dawnwatch_runs::resolve::spec::RunSpec;
use dawnwatch_runs::trainers::dawnwatch::find_run;
use dawnwatch_runs::trainers::interface::ReportedAccuracy;
use dawnwatch_storage::StorageHandle;

use super::classifier::Classifier;
use super::confirmation::{Confirmation, Pass};
use super::engines::described::Store;
use super::engines::{Model, Planner, TimedClassifier};
use super::open::{Checkpoint, Loader, final_error};
use super::run_directory::{Gatherer, Matcher, Pool};
use super::scored_weights::input_shape;
use super::scoring::{ScoreRequest, ScoreResult, Scorer, Validation};
use super::settings::Settings;

/// One opened checkpoint, with what is known of it.
pub struct SingleCheckpoint<'a> {
    flags: &'a Flags,
    gatherer: Gatherer<'a>,
    checkpoint: Checkpoint,
    spec: RunSpec,
    /// Its run, if that is at hand.
    run: Option<RunFile>,
    image_size: ImageSize,
    location: &'a Location,
    /// Until a match takes it.
    evidence: Option<Evidence>,
}

pub struct SingleScore {
    pub image_size: ImageSize,
    pub tally: Tally,
    /// With `--save_predictions`.
    pub predictions_file: Option<Vec<u8>>,
    /// Why it is unconfirmed, if it is.
    pub doubt: Option<String>,
}

pub struct Exportable {
    pub export: Export,
    /// The files that it must not take the place of.
    pub sources: Vec<String>,
    pub run: Option<RunFile>,
}

/// Where the description of one checkpoint's network is kept, since nothing is written beside that. A new file in the
/// same place gets its own, since it may have been trained with an edited library.
fn cache_for(location: &Location) -> Result<StorageHandle> {
    let cache = cache_folder().unwrap_or_else(|_| std::env::temp_dir().join("dawnwatch"));
    let version = location.storage.stat(&location.name)?.map(|file| file.version);
    let key = format!("{:?} {version:?}", std::path::absolute(location.path())?);
    dawnwatch_storage::open(&cache.join("networks").join(weights::hash(key.as_bytes())))
}

impl<'a> SingleCheckpoint<'a> {
    pub fn open(location: &'a Location, settings: &'a Settings) -> Result<Self> {
        let flags = &settings.run;
        let store =
            Store { outputs: cache_for(location)?, names: EvalNames::default(), model_dir: location.storage.clone() };
        let records = Records::read(&*location.storage, location, flags)?;
        let run = find_run(&*location.storage, records.run_id())?;
        let mut gatherer = Gatherer::new(flags, &settings.scoring, Pool::default(), store, &records);
        let mut evidence = Evidence::new(Subject::Checkpoint(run.clone().map(Box::new)), records);
        let spec = gatherer.settle(&mut evidence, &StoredScores::default(), location)?;
        let checkpoint = gatherer.checkpoint.take().context("the checkpoint has not been opened")?;
        Ok(Self {
            flags,
            gatherer,
            checkpoint,
            image_size: spec.transform.size.value,
            spec,
            run,
            location,
            evidence: Some(evidence),
        })
    }

    pub fn score(mut self, device: &Device, on_progress: OnProgress) -> Result<SingleScore> {
        let mut scorer = self.gatherer.scorer(&self.spec, device)?;
        let trainer_metrics = &self.evidence.as_ref().map(|it| it.records.metrics.clone()).unwrap_or_default();
        let reported = self.match_own_accuracy(&mut scorer)?;
        self.log_method(&scorer);
        let Checkpoint { path, model, validation_set, .. } = self.checkpoint;
        let request = ScoreRequest {
            path: &path,
            step: None,
            image_size: self.image_size,
            validation_set: validation_set.as_ref(),
            on_progress,
        };
        let result = scorer.score(model, &request).map_err(|error| final_error(&path, error))?;
        let ScoreResult { tally, answers, predictions_file, .. } = result;
        let pass =
            Pass { tally: &tally, answers: &answers, class_names: scorer.class_names(), reported, trainer_metrics };
        let doubt = Confirmation::of_one(self.spec.checks, &pass);
        Ok(SingleScore { image_size: self.image_size, tally, predictions_file, doubt })
    }

    /// Settles what is open by the trainer's own numbers, if the checkpoint holds them, and returns those.
    fn match_own_accuracy(&mut self, scorer: &mut Scorer) -> Result<Option<ReportedAccuracy>> {
        let Some(evidence) = self.evidence.take() else { return Ok(None) };
        let (Some(reported), sidecar) = (evidence.records.accuracy, evidence.records.sidecar.clone()) else {
            return Ok(None);
        };
        let Location { storage, name } = self.location;
        let mut open = |loader: &Loader, _| Some((loader.load(&**storage, name, &sidecar).ok()?.model, None));
        if let Some(mut matcher) = Matcher::new(&self.spec, self.flags, evidence, &StoredScores::default())
            && let Some(spec) = matcher.advance(&[(Step(0), reported)], &self.gatherer.loader, &mut open, scorer)?
        {
            self.image_size = spec.transform.size.value;
            self.spec = spec;
        }
        Ok(Some(reported))
    }

    /// For a benchmark, whose figures would otherwise be filed under a device or precision that they did not use.
    pub fn check_runs_on(&self, device: &Device) -> Result<()> {
        let path = &self.checkpoint.path;
        ensure!(
            (device.is_cpu() && device.dtype == FloatType::Fp32)
                || self.checkpoint.model.follows_the_device(self.image_size),
            Unsupported(format!("{path} can only be run on the CPU, as it is; give --device cpu and no --dtype"))
        );
        Ok(())
    }

    /// Scores one image at a time. Also returns the seconds that each took.
    pub fn measure_latency(mut self, device: &Device) -> Result<(Tally, Vec<f64>)> {
        self.check_runs_on(device)?;
        let mut validation = self.validation(device)?;
        // Only the images themselves are timed, whatever the run's recipe says.
        validation.tta = Tta::None;
        let Checkpoint { path, model, .. } = self.checkpoint;
        let shape = validation.input_shape(self.image_size)?;
        let classifier = model.into_classifier(&mut Planner::new(device, 1), shape)?;
        let timed = TimedClassifier::warmed_up(classifier, shape, device.is_cpu())?;
        validation.check_classes(timed.classes()).with_context(|| format!("cannot use {path}"))?;
        let (tally, _answers) = validation.score(&timed, self.image_size, &|_| {})?;
        Ok((tally, timed.seconds()))
    }

    /// Passes on each validation image as the network would be given it, and its label.
    pub fn for_each_input(mut self, device: &Device, visit: impl FnMut(&[f32], usize) -> Result<()>) -> Result<()> {
        let mut validation = self.validation(device)?;
        if let Model::Network { weights, .. } = &self.checkpoint.model {
            let checked = validation.check_classes(weights.architecture.classes);
            checked.with_context(|| format!("cannot use {}", self.checkpoint.path))?;
        }
        validation.for_each_input(self.image_size, visit)
    }

    pub fn into_exportable(self) -> Result<Exportable> {
        let shape = input_shape(&self.checkpoint, self.image_size);
        let Checkpoint { path, model, hash, native, validation_set, .. } = self.checkpoint;
        ensure!(model.tensors().is_some(), "{path} is an export already; give the checkpoint that it was made from");
        ensure!(model.has_sound_weights(), "{path} has weights that are not finite; choose an earlier one");
        let count = match (&model, model.copy()) {
            (Model::Described { .. }, Some(copy)) => {
                copy.into_classifier(&mut Planner::new(&Device::CPU, 1), shape)?.classes()
            }
            (Model::Network { weights, .. }, _) => weights.architecture.classes,
            _ => 0,
        };
        let classes = class_names(count, self.flags.data.classes.as_ref(), self.spec.classes.as_deref())?;
        let statements = validation_set.is_none().then(|| self.spec.transform.statements());
        let assumed = statements.iter().flatten().filter(|it| it.origin == Origin::Assumed).inspect(|it| it.log());
        let about = About {
            run_id: native.as_ref().map_or(hash, |saved| saved.run_id.clone()),
            step: native.as_ref().map_or(Step(0), |saved| saved.step),
            epoch: native.as_ref().map_or(0.0, |saved| saved.epoch),
            image_size: self.image_size,
            saved_at: native.as_ref().map_or_else(WallTime::now, |saved| saved.saved_at),
            train_seconds: native.as_ref().map_or(0.0, |saved| saved.train_seconds),
            classes,
            preprocessing: validation_set.is_none().then(|| self.spec.transform.preprocessing()),
            transform: None,
            assumed: assumed.map(|statement| statement.topic).collect(),
            mean_of: Vec::new(),
        };
        let network = model.into_exported(shape)?.context("it has no weights")?;
        Ok(Exportable { export: Export { network, about }, sources: vec![path], run: self.run })
    }

    fn log_method(&self, scorer: &Scorer) {
        let flags = self.flags;
        let has_phases = flags.schedule.phases.is_some() || flags.schedule.recipe.is_some();
        if has_phases && flags.image_size.is_none() {
            log::warn!("phases are unused for one checkpoint; --image_size gives its size");
        }
        let weights = self.checkpoint.weight_set.map(|set| format!(" ({set} weights)")).unwrap_or_default();
        log::info!("scoring {}{weights} with {scorer}", self.checkpoint.path);
        for statement in &self.spec.statements {
            statement.log();
        }
    }

    fn validation(&mut self, device: &Device) -> Result<Validation> {
        let scorer = self.gatherer.scorer(&self.spec, device)?;
        self.log_method(&scorer);
        scorer.into_validation().context("--eval_command reads the images itself; leave it out")
    }
}

/// The names for an export of a model with `count` classes: `--classes`, else the model's own, else numbers.
pub(crate) fn class_names(count: usize, listed: Option<&ClassList>, own: Option<&[String]>) -> Result<Vec<String>> {
    if let Some(ClassList { names, origin }) = listed {
        ensure!(
            names.len() == count,
            "{origin} names {} classes, and the model has {count}; write one a line, with no title",
            names.len()
        );
        check_class_order(names, own.unwrap_or_default())?;
        return Ok(names.clone());
    }
    Ok(match own {
        Some(names) if names.len() == count => names.to_vec(),
        _ => (0..count).map(|label| label.to_string()).collect(),
    })
}
