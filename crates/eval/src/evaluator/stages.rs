//! The stages that an evaluator holds, and how they are built.

use anyhow::Result;
use dawnwatch_core::progress::OnProgress;
use dawnwatch_core::run::results::Row;
use dawnwatch_storage::{Sharing, StorageHandle};

use crate::backlog::Backlog;
use crate::cross_check::CrossCheck;
use crate::exporting::Exporter;
use crate::failures::Failures;
use crate::listing::Lister;
use crate::reporting::Reporter;
use crate::run_directory::{OpenedRun, RunDirectory};
use crate::score_store::ScoreStore;
use crate::scoring::Scorer;
use crate::settings::Settings;
use crate::sharing::Team;
use crate::tables::Tables;
use crate::target::TargetWatcher;
use crate::waiting::Waiter;

/// Where an evaluation reads, writes and prints.
#[derive(Clone, Copy)]
pub struct EvalIo<'a> {
    pub model_dir: &'a StorageHandle,
    /// The model directory again, unless `--output_dir` is given.
    pub output_dir: &'a StorageHandle,
    /// Called with each row: first those that were stored already, then each new one.
    pub on_row: &'a dyn Fn(Row),
    pub on_progress: OnProgress<'a>,
}

pub struct Evaluator<'a> {
    pub(super) io: EvalIo<'a>,
    pub(super) directory: Box<dyn RunDirectory>,
    pub(super) lister: Lister,
    pub(super) backlog: Backlog,
    pub(super) failures: Failures,
    pub(super) scorer: Scorer,
    pub(super) scores: ScoreStore,
    pub(super) tables: Tables,
    pub(super) cross_check: CrossCheck,
    pub(super) target: TargetWatcher,
    pub(super) exporter: Exporter,
    pub(super) reporter: Reporter,
    /// With `--shared`.
    pub(super) team: Option<Team>,
    pub(super) waiter: &'a mut Waiter,
}

impl<'a> Evaluator<'a> {
    /// Builds the stages, and gives them the scores that are stored already.
    pub fn new(io: EvalIo<'a>, settings: &Settings, opened: OpenedRun, waiter: &'a mut Waiter) -> Result<Self> {
        let OpenedRun { mut directory, scorer, conditions, basis, outdated, journal_steps_per_epoch } = opened;
        let output_settings = &settings.outputs;
        let mut team =
            settings.claim_duration.map(|term| Team::new(io.output_dir.clone(), &output_settings.names, term));
        let sharing = if team.is_some() { Sharing::Shared } else { Sharing::Alone };
        let mut scores = ScoreStore::open_locked(
            io.output_dir.clone(),
            output_settings,
            sharing,
            conditions,
            basis,
            scorer.coverage(),
        )?;
        let mut tables = Tables::new(io.output_dir.clone(), output_settings, sharing, scorer.is_partial());
        let claimed_storage = match &mut team {
            Some(team) => team.claim_outputs()?,
            None => io.output_dir.clone(),
        };
        scores.set_aside_if_wrong(&*claimed_storage, outdated)?;
        let mut target = TargetWatcher::new(io.model_dir.clone(), output_settings);
        let outcomes = scores.load(&*claimed_storage, |score| {
            tables.insert(score);
            target.insert(score);
        })?;
        for (&step, version) in outcomes.iter().filter_map(|(step, outcome)| Some((step, outcome.version?))) {
            directory.release(step, version);
        }

        log::info!("scoring {} with {scorer}", io.model_dir.locate(""));
        match scores.basis() {
            Some(basis) => basis.log(),
            None => log::info!("preprocessing: {}", scores.conditions().describe_method()),
        }
        if scorer.is_partial() {
            let table = tables.name();
            log::warn!("--eval_steps leaves images out, so the scores are marked partial and their rows go to {table}");
        }
        waiter.watch();
        waiter.reset_idle_timer();
        Ok(Self {
            io,
            directory,
            lister: Lister::new(&settings.watch, io.model_dir.pacing()),
            backlog: Backlog::new(settings.backlog, outcomes),
            failures: Failures::new(io.model_dir.clone(), settings.backlog.settle_time),
            cross_check: CrossCheck::default(),
            target,
            exporter: Exporter::new(output_settings, scorer.validation(), scorer.device()),
            reporter: Reporter::new(
                io.model_dir.clone(),
                output_settings,
                scorer.validation(),
                journal_steps_per_epoch,
            ),
            scorer,
            scores,
            tables,
            team,
            waiter,
        })
    }
}
