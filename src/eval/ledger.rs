//! An evaluation's outputs: the scores, and the tables derived from them.

mod others;

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use dawnwatch_storage::{Claim, Lock, SharedStorage, Sharing, Storage};

use super::Settings;
use super::validation::Validation;
use crate::report::Point;
use crate::run::backlog::Record;
use crate::run::names;
use crate::run::results::{ResultsFile, Row};
use crate::run::score::{Conditions, Score, Status};

use others::Others;

pub struct Ledger<'a> {
    storage: SharedStorage,
    /// With `--shared`, the storage as the claim on the step in hand guards it.
    pub claim: Option<SharedStorage>,
    /// With `--shared`.
    others: Option<Others>,
    settings: &'a Settings,
    /// How many images a score is to cover.
    images: u64,
    /// The fingerprint of `--slices`.
    sliced_by: Option<String>,
    /// The whole scores, by step.
    pub points: BTreeMap<u64, Point>,
    results: ResultsFile,
    partial_results: ResultsFile,
    has_scores: bool,
    tables_are_failing: bool,
    _lock: Lock,
}

impl<'a> Ledger<'a> {
    pub fn lock(storage: &SharedStorage, Settings { evaluation, shared, .. }: &Settings) -> Result<Lock> {
        match storage.lock(&evaluation.lock(), if shared.is_some() { Sharing::Shared } else { Sharing::Alone })? {
            Claim::Granted(lock) => Ok(lock),
            Claim::Refused(holder) => bail!(
                "another evaluator ({holder}) is writing {}; stop it, give both --shared, or give this one an --eval_name \
                 or --output_dir",
                storage.locate(&evaluation.results())
            ),
        }
    }

    /// Also returns what the outputs hold of this run. An earlier run's are set aside through `writer`.
    pub fn open(
        (storage, writer, _lock): (SharedStorage, &dyn Storage, Lock),
        settings: &'a Settings,
        conditions: &Conditions,
        validation: Option<&Validation>,
    ) -> Result<(Self, BTreeMap<u64, Record>)> {
        let evaluation = &settings.evaluation;
        let results = ResultsFile::new(evaluation.results(), true);
        let partial_results = ResultsFile::new(evaluation.partial_results(), false);
        let images = validation.map_or(0, Validation::len) as u64;
        let mut ledger = Self {
            storage,
            claim: None,
            others: settings.shared.map(|_| Others::new(evaluation)),
            settings,
            images,
            sliced_by: validation.and_then(|validation| Some(validation.slices.as_ref()?.fingerprint.clone())),
            points: BTreeMap::new(),
            results,
            partial_results,
            has_scores: false,
            tables_are_failing: false,
            _lock,
        };
        let records = ledger.read_scores(conditions, writer)?;
        Ok((ledger, records))
    }

    fn read_scores(&mut self, conditions: &Conditions, writer: &dyn Storage) -> Result<BTreeMap<u64, Record>> {
        let (evaluation, mut records, mut has_others) = (&self.settings.evaluation, BTreeMap::new(), false);
        for step in Score::steps(&*self.storage, evaluation)? {
            let Some(score) = self.read(step)? else { continue };
            if score.conditions.run_id != conditions.run_id {
                has_others = true;
                continue;
            }
            if score.status == Status::Scored {
                self.check_alike(&score.conditions, conditions)?;
            }
            self.enter(&score);
            let version = score.file_version.filter(|_| score.status != Status::Corrupt && self.suffices(&score));
            records.insert(step, Record { status: score.status, version });
        }
        // Beside this run's scores, another's is only the late write of an evaluator that was paused.
        if has_others && records.is_empty() {
            let kept = names::set_aside(writer, &evaluation.folder())?;
            log::warn!(
                "the directory holds a new run; the earlier run's scores are kept in {}",
                self.storage.locate(&kept)
            );
        }
        self.has_scores = !records.is_empty();
        Ok(records)
    }

    fn check_alike(&self, old: &Conditions, new: &Conditions) -> Result<()> {
        let difference = if old.data != new.data {
            format!("on other validation images or labels (fingerprint {}; these have {})", old.data, new.data)
        } else if old.preprocessing != new.preprocessing {
            format!("in another way:\n  was: {}\n  now: {}", old.preprocessing, new.preprocessing)
        } else {
            return Ok(());
        };
        let evaluation = &self.settings.evaluation;
        bail!(
            "the rows of {} were scored {difference}\nGive this evaluation its own --eval_name, or move {} away to \
             score everything again",
            self.storage.locate(&evaluation.results()),
            self.storage.locate(&evaluation.folder())
        )
    }

    /// Whether a score has all that is asked for now.
    pub fn suffices(&self, Score { status, tally, predictions_saved, step, .. }: &Score) -> bool {
        let covers = (!tally.partial || tally.images + tally.bad_images == self.images)
            && (self.sliced_by.is_none() || self.sliced_by == tally.sliced_by);
        let is_there = || matches!(self.storage.stat(&self.settings.evaluation.predictions(*step)), Ok(Some(_)));
        *status != Status::Scored || (covers && (!self.settings.save_predictions || (*predictions_saved && is_there())))
    }

    pub fn read(&self, step: u64) -> Result<Option<Score>> {
        Score::read(&*self.storage, &self.settings.evaluation, step)
    }

    /// Predictions from other weights of the same step must not outlive their score.
    pub fn replace_predictions(&self, step: u64, table: Option<Vec<u8>>) -> Result<()> {
        let name = self.settings.evaluation.predictions(step);
        table.map_or_else(|| self.writer().delete(&name), |table| self.writer().publish(&name, &table))
    }

    fn writer(&self) -> &dyn Storage {
        &**self.claim.as_ref().unwrap_or(&self.storage)
    }

    /// The score reaches the disk before its row does.
    pub fn write(&mut self, score: &Score) -> Result<()> {
        score.write(self.writer(), &self.settings.evaluation)?;
        self.has_scores = true;
        self.enter(score);
        self.try_sync();
        Ok(())
    }

    fn enter(&mut self, score: &Score) {
        let row = (score.status == Status::Scored).then(|| Row::of(score, self.settings.clock));
        if let Some(others) = &mut self.others {
            others.enter(score);
        }
        self.results.set(score.step, row.filter(|_| !score.tally.partial));
        self.partial_results.set(score.step, row.filter(|_| score.tally.partial));
        match score.is_whole() {
            true => self.points.insert(score.step, Point::of(score, self.settings.clock)),
            false => self.points.remove(&score.step),
        };
    }

    pub fn rows(&self, partial: bool) -> &BTreeMap<u64, Row> {
        if partial { self.partial_results.rows() } else { self.results.rows() }
    }

    /// Does nothing with `--shared`, where only a fresh listing shows what the tables may hold.
    pub fn sync(&mut self) -> Result<()> {
        if self.others.is_some() {
            return Ok(());
        }
        self.results.sync(&*self.storage)?;
        self.partial_results.sync(&*self.storage)
    }

    /// A spreadsheet may hold a table locked; the scores are safe, and the table can catch up.
    pub fn try_sync(&mut self) {
        if self.others.is_none() {
            let outcome = self.sync();
            self.note_outcome(outcome.as_ref().err());
        }
    }

    pub fn note_outcome(&mut self, failure: Option<&anyhow::Error>) {
        if let (Some(error), false) = (failure, self.tables_are_failing) {
            log::warn!("{error:#}. Scoring goes on, and the table is written when it can be");
        }
        self.tables_are_failing = failure.is_some();
    }

    /// Whether someone has removed the scores, which is how one asks for them afresh. With `--shared`, any of them
    /// counts, since a new evaluator would not know its row.
    pub fn was_cleared(&self, listed: &BTreeMap<u64, u64>) -> Result<bool> {
        Ok(match &self.others {
            Some(others) => others.steps().any(|step| !listed.contains_key(step)),
            None => self.has_scores && self.storage.stat(&self.settings.evaluation.scores_folder())?.is_none(),
        })
    }
}
