//! From a model directory to a run that is ready to score. `dawnwatch_runs` reads it and decides how.

mod gathering;
mod interface;
mod matching;
mod pool;

use std::time::Instant;

use anyhow::Result;
use dawnwatch_core::run::conditions::Conditions;
use dawnwatch_core::run::image_place::ImagePlace;
use dawnwatch_core::run::names::RUN;
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_models::checkpoint::Location;
use dawnwatch_models::device::Device;
use dawnwatch_runs::directory::RunDirectory;
use dawnwatch_runs::evidence::network::is_damage;
use dawnwatch_runs::evidence::records::Records;
use dawnwatch_runs::evidence::stored::StoredScores;
use dawnwatch_runs::evidence::{Evidence, Subject};
use dawnwatch_runs::flags::Flags;
use dawnwatch_runs::opening::{self, Context, WatchedRun};
use dawnwatch_runs::resolve::spec::{DataSpec, RunSpec};
use dawnwatch_runs::trainers::dawnwatch::directory::OwnRun;
use dawnwatch_runs::training_images::TrainingPlace;
use dawnwatch_runs::yielding;

use crate::engines::described::Store;
use crate::settings::Settings;
use crate::terms::Terms;
use crate::turns::Seat;
pub use gathering::Gatherer;
pub use interface::{Detected, OpenedRun, Run, peek};
pub use matching::Matcher;
pub use pool::Pool;

pub struct Opener<'a> {
    pub context: Context<'a>,
    pub settings: &'a Settings,
    pub device: &'a Device,
    pub pool: &'a Pool,
    /// Opening takes a turn, but only once the checkpoints are held.
    pub seat: &'a Seat<'a>,
    /// When a sweep found the run. `None` if the command names it alone.
    pub found_at: Option<Instant>,
}

impl Opener<'_> {
    pub fn detect(&self) -> Result<Detected> {
        let Context { model_dir: storage, flags, is_in_sweep, .. } = self.context;
        // A `--checkpoint_pattern` asks for other files than the ones that our trainer names.
        let detected = RunFile::read_if_ours(&**storage).and_then(|run| match run {
            Some(run) if flags.pattern.is_none() || is_in_sweep => Ok(Detected::Run(Box::new(self.own_run(run)?))),
            _ => opening::watch(self.context, |run, stored| self.other_run(run, stored)),
        });
        // It may also have been renamed while it was read.
        if !matches!(detected, Ok(Detected::Run(_))) && matches!(storage.stat(""), Ok(None)) {
            return Ok(Detected::Nothing(format!("{} does not exist", storage.locate(""))));
        }
        detected
    }

    fn own_run(&self, run: RunFile) -> Result<OpenedRun> {
        self.seat.take();
        let Context { model_dir, flags, .. } = self.context;
        // Even while it is the only one. Nothing would withhold the rows that another run's flags gave it.
        let flags = &if self.found_at.is_some() { yielding::for_own_run(flags, &run) } else { flags.clone() };
        let directory = OwnRun::new(model_dir.clone(), run.clone(), flags)?;
        let journal_steps_per_epoch = Some(run.config.steps_per_epoch.get());
        let records = Records::of_own_run(&run);
        let source = flags.data.source.as_ref().unwrap_or(&run.config.data.source).clone();
        let mut gatherer = self.gatherer(flags, &records);
        let mut evidence = Evidence::new(Subject::OwnRun(Box::new(run)), records);
        let run_file = Location { storage: model_dir.clone(), name: RUN.into() };
        let spec = gatherer.settle(&mut evidence, &StoredScores::default(), &run_file)?;
        let opened = self.open(gatherer, &spec, &evidence, |_| Ok(Box::new(directory)))?;
        Ok(OpenedRun { journal_steps_per_epoch, image_place: Some(ImagePlace::of_data(&source)), ..opened })
    }

    fn other_run(&self, mut run: WatchedRun, stored: &StoredScores) -> Result<OpenedRun> {
        self.seat.take();
        let (flags, [first, last]) = (&run.files.flags.clone(), run.first_and_last()?);
        let mut settle_from = |step| {
            let (mut evidence, checkpoint) = run.evidence(step)?;
            let mut gatherer = self.gatherer(flags, &evidence.records);
            let spec = gatherer.settle(&mut evidence, stored, &checkpoint)?;
            Ok((gatherer, evidence, spec))
        };
        let (gatherer, evidence, spec) = match settle_from(first) {
            Err(error) if is_damage(&error) && last != first => settle_from(last)?,
            settled => settled?,
        };
        let follow = |conditions: &Conditions| run.follow(evidence.records.clone(), &spec, stored, conditions);
        let mut opened = self.open(gatherer, &spec, &evidence, follow)?;
        opened.run.matcher = Matcher::new(&spec, flags, evidence, stored);
        if let Some(terms) = opened.run.match_again(&mut opened.scorer, &opened.terms.conditions.data)? {
            opened.terms = terms;
        }
        Ok(opened)
    }

    fn gatherer<'b>(&'b self, flags: &'b Flags, records: &Records) -> Gatherer<'b> {
        let Context { model_dir, output_dir, names, .. } = self.context;
        let store = Store { outputs: output_dir.clone(), names: names.clone(), model_dir: model_dir.clone() };
        Gatherer::new(flags, &self.settings.scoring, self.pool.clone(), store, records)
    }

    fn open(
        &self,
        mut gatherer: Gatherer,
        spec: &RunSpec,
        evidence: &Evidence,
        follow: impl FnOnce(&Conditions) -> Result<Box<dyn RunDirectory>>,
    ) -> Result<OpenedRun> {
        let mut scorer = gatherer.scorer(spec, self.device)?;
        let mut image_place = evidence.images.as_ref().map(|images| ImagePlace::of_data(&images.source));
        match (scorer.validation_mut(), &spec.data) {
            (Some(validation), DataSpec::TrainersSet { set, .. }) => {
                let has_names = validation.images.name(0) != "0";
                image_place = Some(ImagePlace::TrainersSet { set: set.clone(), has_names });
            }
            (Some(validation), _) => {
                let read_by = format!("{:?}", evidence.records.run.folder_rule);
                validation.join(&self.pool.images, &read_by, self.found_at.unwrap_or_else(Instant::now))?;
            }
            (None, _) => {}
        }
        let terms = Terms::new(spec, scorer.data_id()?, scorer.scored_by())?;
        Ok(OpenedRun {
            run: Run { directory: follow(&terms.conditions)?, loader: gatherer.loader, matcher: None },
            scorer,
            terms,
            journal_steps_per_epoch: None,
            hyperparameters: evidence.records.run.hyperparameters.clone(),
            image_place,
            training: TrainingPlace::of(evidence, &self.settings.run),
            ignores_stop: evidence.records.ignores_stop(),
        })
    }
}
