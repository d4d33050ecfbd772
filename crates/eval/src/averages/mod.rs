//! `--average`: a second curve, of the mean of the latest checkpoints after each one.
//!
//! Its scores are stored as an evaluation of their own, and follow the trainer's rows through rollbacks even while the
//! flag is not given. A mean is made only of confirmed rows, so it rests on no assumption that they do not.

mod scoring;
mod windows;

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use dawnwatch_core::config::format_epoch;
use dawnwatch_core::run::averaging::Needed;
use dawnwatch_core::run::clock::Clock;
use dawnwatch_core::run::conditions::Conditions;
use dawnwatch_core::run::names::{self, EvalNames, score_step};
use dawnwatch_core::run::results::{self, header};
use dawnwatch_core::run::score::{Score, Status};
use dawnwatch_core::run::table_file::{TableFile, WhenEmpty};
use dawnwatch_core::units::Step;
use dawnwatch_metrics::{Metric, Problem};
use dawnwatch_report::{Point, best, text};
use dawnwatch_storage::lease::LeaseLost;
use dawnwatch_storage::{Moved, Storage};

use crate::kept_logits::KeptLogits;
use crate::settings::OutputSettings;
pub use scoring::Workbench;
use windows::{Row, Windows};

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Off,
    On,
    Failed,
}

pub struct Averages {
    mode: Mode,
    names: EvalNames,
    clock: Clock,
    metric: Metric,
    windows: Windows,
    /// Those that stand.
    points: BTreeMap<Step, Point>,
    best: Option<Point>,
    /// The version of each score's file that has been read.
    versions: BTreeMap<Step, u64>,
    table: TableFile,
    is_table_stale: bool,
    logits: KeptLogits,
    is_proven: bool,
}

impl Averages {
    /// `metric` decides which is the best.
    pub fn new(settings: &OutputSettings, problem: Problem, metric: Metric) -> Self {
        let names = settings.names.average();
        Self {
            mode: if settings.averages { Mode::On } else { Mode::Off },
            clock: settings.clock,
            metric,
            windows: Windows::default(),
            points: BTreeMap::new(),
            best: None,
            versions: BTreeMap::new(),
            table: TableFile::new(names.results(), header(problem), WhenEmpty::NoFile),
            is_table_stale: false,
            logits: KeptLogits::new(&names),
            is_proven: false,
            names,
        }
    }

    pub fn is_on(&self) -> bool {
        self.mode == Mode::On
    }

    pub fn has_failed(&self) -> bool {
        self.mode == Mode::Failed
    }

    /// Told of each of the trainer's own scores.
    pub fn insert(&mut self, score: &Score) {
        let weights = score.weights.clone().filter(|_| score.covers_all_images());
        let row = weights.map(|weights| Row { weights, image_size: score.image_size, weight_set: score.weight_set });
        self.windows.set_row(score.step, row);
    }

    /// Takes in the stored means that it has not seen. They are set aside if the rows are now scored in another way.
    pub fn load(&mut self, storage: &dyn Storage, conditions: &Conditions) -> Result<()> {
        for file in storage.list(&self.names.scores_folder())?.unwrap_or_default() {
            let is_new = |step: &Step| self.versions.insert(*step, file.version) != Some(file.version);
            let Some(step) = score_step(&file.name).filter(is_new) else { continue };
            let Some(score) = Score::read(storage, &self.names, step)? else { continue };
            if score.averaged.is_empty() && self.is_on() {
                bail!(
                    "{} is that of --eval_name {}, and --average needs its name; move it and {} away",
                    storage.locate(&self.names.results()),
                    self.names.name(),
                    self.names.folder()
                );
            } else if score.averaged.is_empty() {
                return Ok(());
            } else if score.conditions != *conditions {
                return self.set_aside(storage);
            }
            self.windows.set_mean(step, score.averaged);
        }
        Ok(())
    }

    /// For when the rows' conditions have changed.
    pub fn set_aside(&mut self, storage: &dyn Storage) -> Result<()> {
        if self.versions.is_empty() {
            return Ok(());
        }
        for name in [self.names.results(), self.names.folder()] {
            if storage.stat(&name)?.is_some() {
                let kept = storage.locate(&names::set_aside(storage, &name)?);
                log::info!("{kept} has the averages of the rows that were set aside");
            }
        }
        for step in std::mem::take(&mut self.versions).into_keys() {
            self.windows.forget_mean(step);
            self.show(step, None);
        }
        Ok(())
    }

    /// `first_unscored` is the first checkpoint whose row is still to come. Later means wait for it.
    fn next(&self, first_unscored: Option<Step>) -> Option<Step> {
        self.windows.first_pending().filter(|&step| self.is_on() && first_unscored.is_none_or(|first| step < first))
    }

    pub fn has_work(&self, first_unscored: Option<Step>) -> bool {
        self.windows.changed().is_some() || self.next(first_unscored).is_some()
    }

    /// Makes at most one mean, and brings the table up to date. `own` names the trainer's own scores.
    pub fn work(
        &mut self,
        mut bench: Workbench,
        (own, conditions): (&EvalNames, &Conditions),
        first_unscored: Option<Step>,
        storage: &dyn Storage,
    ) -> Result<()> {
        // What a rollback has abandoned leaves the table before any long work.
        if let Some(step) = self.next(first_unscored).filter(|_| self.windows.changed().is_none()) {
            self.windows.pass_over(step);
            let is_current = |row: &Score| row.covers_all_images() && row.conditions == *conditions;
            if let Some(row) = Score::read(storage, own, step)?.filter(is_current) {
                self.make(&mut bench, &row, storage)?;
            }
        }
        while let Some(step) = self.windows.changed() {
            let (stands, mut score) = (self.windows.stands(step), Score::read(storage, &self.names, step)?);
            if let Some(wrong) = score.take_if(|score| stands == (score.status == Status::Abandoned)) {
                score.insert(wrong.with_abandoned(!stands)).write(storage, &self.names)?;
            }
            self.show(step, score.as_ref().filter(|_| stands));
            self.windows.mark_unchanged(step);
        }
        // A spreadsheet may hold the file locked, and the scores are safe.
        if let Err(error) = self.write_table(storage) {
            log::warn!("{error:#}. Scoring goes on, and the table of averages is written when it can be");
        }
        Ok(())
    }

    fn make(&mut self, bench: &mut Workbench, row: &Score, storage: &dyn Storage) -> Result<()> {
        let mut new = match bench.score(row, &self.windows.window(row.step), &mut self.is_proven) {
            Ok(Some(new)) => new,
            Ok(None) => {
                log::info!("epoch {} has no average, because its checkpoints are gone", format_epoch(row.epoch));
                return Ok(());
            }
            Err(error) if error.is::<Moved>() || error.is::<LeaseLost>() => return Err(error),
            Err(error) => {
                log::warn!("the rows go on without --average: {error:#}");
                self.mode = Mode::Failed;
                return Ok(());
            }
        };
        self.logits.keep(storage, &mut new, bench.checkpoints.get(&row.step).map_or(0, |file| file.size))?;
        let score = new.score;
        score.write(storage, &self.names)?;
        self.versions.entry(score.step).or_default();
        if let count @ 2.. = score.averaged.len() {
            let metrics = Metric::headline(score.tally.problem());
            let chosen = Some(self.metric).filter(|metric| !metrics.contains(metric));
            let values = text::values(&score.tally.metrics, metrics.into_iter().chain(chosen));
            log::info!("the average of {count} checkpoints up to epoch {}: {values}", format_epoch(score.epoch));
        }
        self.windows.set_mean(score.step, score.averaged);
        Ok(())
    }

    fn show(&mut self, step: Step, score: Option<&Score>) {
        self.table.set(step, score.map(|score| results::Row::of(score, self.clock).to_string()));
        self.is_table_stale = true;
        let was_there = self.points.remove(&step).is_some();
        self.points.extend(score.map(|score| (step, Point::of(score, self.clock))));
        let is_last = self.points.range(step.next()..).next().is_none();
        self.best = match self.points.get(&step).filter(|_| is_last && !was_there) {
            Some(new) => best(self.best.iter().chain([new]), self.metric).cloned(),
            None => best(self.points.values(), self.metric).cloned(),
        };
    }

    pub fn write_table(&mut self, storage: &dyn Storage) -> Result<()> {
        if self.is_table_stale {
            self.table.sync(storage)?;
            self.is_table_stale = false;
        }
        Ok(())
    }

    pub fn points(&self) -> Vec<Point> {
        self.points.iter().filter(|(step, _)| self.windows.stands(**step)).map(|(_, point)| point.clone()).collect()
    }

    /// The best mean, if it is better than this point of the trainer's own curve.
    pub fn better_than(&self, rival: &Point) -> Option<Step> {
        let ours = self.best.as_ref()?;
        let step = ours.step.filter(|&step| self.windows.stands(step))?;
        best([rival, ours], self.metric).filter(|winner| std::ptr::eq(*winner, ours)).map(|_| step)
    }

    pub fn read(&self, storage: &dyn Storage, step: Step) -> Result<Option<Score>> {
        Score::read(storage, &self.names, step)
    }

    /// `None` if no more means are to be made.
    pub fn needed(&self, first_unscored: Option<Step>) -> Option<Needed> {
        self.is_on().then(|| self.windows.needed(first_unscored, self.best.as_ref().and_then(|best| best.step)))
    }
}
