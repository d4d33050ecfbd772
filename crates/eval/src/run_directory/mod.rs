//! From a model directory to a run that is ready to score. `dawnwatch_runs` reads it and decides how.

mod gathering;
mod interface;
mod matching;

use anyhow::{Context, Result};
use dawnwatch_core::run::conditions::Conditions;
use dawnwatch_core::run::names::RUN;
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_models::checkpoint::Location;
use dawnwatch_runs::directory::{Detected as Found, RunDirectory};
use dawnwatch_runs::evidence::network::is_damage;
use dawnwatch_runs::evidence::records::Records;
use dawnwatch_runs::evidence::stored::StoredScores;
use dawnwatch_runs::evidence::{Evidence, Subject};
use dawnwatch_runs::flags::Flags;
use dawnwatch_runs::opening::{self, Deleted, WatchedRun};
use dawnwatch_runs::resolve::spec::RunSpec;
use dawnwatch_runs::trainers::dawnwatch::directory::OwnRun;

use crate::engines::described::Store;
pub use gathering::Gatherer;
pub use interface::{Detected, OpenedRun, Run, RunContext};

pub fn detect(context: &RunContext) -> Result<Detected> {
    let storage = context.model_dir;
    let flags = &Flags {
        rescore: context.outputs.rescore,
        clock: context.outputs.clock,
        ..context.scoring.flags(context.settings)
    };
    // A `--checkpoint_pattern` asks for other files than the ones that our trainer names.
    let detected =
        RunFile::read_if_ours(&**storage).and_then(|run| match run.filter(|_| flags.run.pattern.is_none()) {
            Some(run) => Ok(Detected::Run(Box::new(open_own_run(context, flags, run)?))),
            None => detect_other_run(context, flags),
        });
    // It may also have been renamed while it was read.
    if !matches!(detected, Ok(Detected::Run(_))) && matches!(storage.stat(""), Ok(None)) {
        return Ok(Detected::Nothing(format!("{} does not exist", storage.locate(""))));
    }
    detected
}

fn open_own_run(context: &RunContext, flags: &Flags, run: RunFile) -> Result<OpenedRun> {
    let directory = OwnRun::new(context.model_dir.clone(), run.clone(), &flags.run)?;
    let journal_steps_per_epoch = Some(run.config.steps_per_epoch.get());
    let records = Records::of_own_run(&run);
    let mut gatherer = gatherer(context, flags, &records);
    let mut evidence = Evidence::new(Subject::OwnRun(Box::new(run)), records);
    let run_file = Location { storage: context.model_dir.clone(), name: RUN.into() };
    let spec = gatherer.settle(&mut evidence, &StoredScores::default(), &run_file, None)?;
    Ok(OpenedRun { journal_steps_per_epoch, ..open(context, gatherer, &spec, |_| Ok(Box::new(directory)))? })
}

fn detect_other_run(context: &RunContext, flags: &Flags) -> Result<Detected> {
    let RunContext { model_dir, output_dir, has_own_output_dir, found_in, settle_time, is_once, has_waited, .. } =
        *context;
    let names = &context.outputs.names;
    let place = opening::Context {
        model_dir,
        output_dir,
        has_own_output_dir,
        found_in,
        names,
        flags,
        settle_time,
        is_once,
        has_waited,
    };
    let (run, stored) = match opening::watch(place)? {
        Found::Run(found) => *found,
        Found::Nothing(missing) => return Ok(Detected::Nothing(missing)),
        Found::Starting(missing) => return Ok(Detected::Starting(missing)),
        Found::Settling(missing) => return Ok(Detected::Settling(missing)),
    };
    match open_other_run(context, flags, run, &stored) {
        Err(error) if error.is::<Deleted>() => {
            Ok(Detected::Starting(format!("in {}, {Deleted}", model_dir.locate(""))))
        }
        Err(error) if is_damage(&error) && !is_once => Ok(Detected::Starting(format!("{error:#}"))),
        opened => Ok(Detected::Run(Box::new(opened?))),
    }
}

fn open_other_run(
    context: &RunContext,
    flags: &Flags,
    mut run: WatchedRun,
    stored: &StoredScores,
) -> Result<OpenedRun> {
    let [first, last] = run.first_and_last()?;
    let mut settle_from = |step| {
        let (mut evidence, checkpoint) = run.evidence(step)?;
        let mut gatherer = gatherer(context, flags, &evidence.records);
        let spec = gatherer.settle(&mut evidence, stored, &checkpoint, Some((&mut run, context.device)))?;
        Ok((gatherer, evidence.records, spec))
    };
    let (gatherer, records, spec) = match settle_from(first) {
        Err(error) if is_damage(&error) && last != first => settle_from(last)?,
        settled => settled?,
    };
    open(context, gatherer, &spec, |conditions| run.follow(records, &spec, stored, conditions))
}

fn gatherer<'a>(context: &RunContext<'a>, flags: &Flags, records: &Records) -> Gatherer<'a> {
    let names = context.outputs.names.clone();
    let store = Store { outputs: context.output_dir.clone(), names, model_dir: context.model_dir.clone() };
    Gatherer::new(flags.clone(), context.scoring, store, records)
}

fn open(
    context: &RunContext,
    mut gatherer: Gatherer,
    spec: &RunSpec,
    follow: impl FnOnce(&Conditions) -> Result<Box<dyn RunDirectory>>,
) -> Result<OpenedRun> {
    let table = spec.table.as_ref().context("one checkpoint has no table")?;
    let scorer = gatherer.scorer(spec, context.device)?;
    let conditions = table.conditions(scorer.data_id()?, scorer.scored_by());
    Ok(OpenedRun {
        directory: Run { directory: follow(&conditions)?, loader: gatherer.loader },
        scorer,
        conditions,
        basis: table.basis.clone(),
        outdated: table.misfit.filter(|_| context.outputs.rescore),
        journal_steps_per_epoch: None,
    })
}
