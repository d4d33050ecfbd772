//! From a model directory to a run that is ready to score. `dawnwatch_runs` reads it and decides how.

mod gathering;
mod interface;
mod matching;

use anyhow::Result;
use dawnwatch_core::run::conditions::Conditions;
use dawnwatch_core::run::names::RUN;
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_models::checkpoint::Location;
use dawnwatch_models::device::Device;
use dawnwatch_runs::directory::RunDirectory;
use dawnwatch_runs::evidence::network::is_damage;
use dawnwatch_runs::evidence::records::Records;
use dawnwatch_runs::evidence::stored::StoredScores;
use dawnwatch_runs::evidence::{Evidence, Subject};
use dawnwatch_runs::opening::{self, Context, WatchedRun};
use dawnwatch_runs::resolve::spec::RunSpec;
use dawnwatch_runs::trainers::dawnwatch::directory::OwnRun;

use crate::engines::described::Store;
use crate::settings::Settings;
use crate::terms::Terms;
pub use gathering::Gatherer;
pub use interface::{Detected, OpenedRun, Run, peek};
pub use matching::Matcher;

pub fn detect(context: Context, settings: &Settings, device: &Device) -> Result<Detected> {
    let storage = context.model_dir;
    let opener = Opener { context, settings, device };
    // A `--checkpoint_pattern` asks for other files than the ones that our trainer names.
    let detected = RunFile::read_if_ours(&**storage).and_then(|run| match run {
        Some(run) if settings.run.pattern.is_none() => Ok(Detected::Run(Box::new(opener.own_run(run)?))),
        _ => opening::watch(context, |run, stored| opener.other_run(run, stored)),
    });
    // It may also have been renamed while it was read.
    if !matches!(detected, Ok(Detected::Run(_))) && matches!(storage.stat(""), Ok(None)) {
        return Ok(Detected::Nothing(format!("{} does not exist", storage.locate(""))));
    }
    detected
}

struct Opener<'a> {
    context: Context<'a>,
    settings: &'a Settings,
    device: &'a Device,
}

impl Opener<'_> {
    fn own_run(&self, run: RunFile) -> Result<OpenedRun> {
        let model_dir = self.context.model_dir;
        let directory = OwnRun::new(model_dir.clone(), run.clone(), self.context.flags)?;
        let journal_steps_per_epoch = Some(run.config.steps_per_epoch.get());
        let records = Records::of_own_run(&run);
        let mut gatherer = self.gatherer(&records);
        let mut evidence = Evidence::new(Subject::OwnRun(Box::new(run)), records);
        let run_file = Location { storage: model_dir.clone(), name: RUN.into() };
        let spec = gatherer.settle(&mut evidence, &StoredScores::default(), &run_file)?;
        Ok(OpenedRun { journal_steps_per_epoch, ..self.open(gatherer, &spec, |_| Ok(Box::new(directory)))? })
    }

    fn other_run(&self, mut run: WatchedRun, stored: &StoredScores) -> Result<OpenedRun> {
        let [first, last] = run.first_and_last()?;
        let mut settle_from = |step| {
            let (mut evidence, checkpoint) = run.evidence(step)?;
            let mut gatherer = self.gatherer(&evidence.records);
            let spec = gatherer.settle(&mut evidence, stored, &checkpoint)?;
            Ok((gatherer, evidence, spec))
        };
        let (gatherer, evidence, spec) = match settle_from(first) {
            Err(error) if is_damage(&error) && last != first => settle_from(last)?,
            settled => settled?,
        };
        let records = evidence.records.clone();
        let mut opened = self.open(gatherer, &spec, |conditions| run.follow(records, &spec, stored, conditions))?;
        opened.run.matcher = Matcher::new(&spec, self.context.flags, evidence, stored);
        if let Some(terms) = opened.run.match_again(&mut opened.scorer, &opened.terms.conditions.data)? {
            opened.terms = terms;
        }
        Ok(opened)
    }

    fn gatherer(&self, records: &Records) -> Gatherer<'_> {
        let Context { model_dir, output_dir, names, .. } = self.context;
        let store = Store { outputs: output_dir.clone(), names: names.clone(), model_dir: model_dir.clone() };
        Gatherer::new(self.settings, store, records)
    }

    fn open(
        &self,
        mut gatherer: Gatherer,
        spec: &RunSpec,
        follow: impl FnOnce(&Conditions) -> Result<Box<dyn RunDirectory>>,
    ) -> Result<OpenedRun> {
        let scorer = gatherer.scorer(spec, self.device)?;
        let terms = Terms::new(spec, scorer.data_id()?, scorer.scored_by())?;
        Ok(OpenedRun {
            run: Run { directory: follow(&terms.conditions)?, loader: gatherer.loader, matcher: None },
            scorer,
            terms,
            journal_steps_per_epoch: None,
        })
    }
}
