//! The ledger under `--shared`: taking in others' scores, and the outputs that all keep in step.

use std::collections::BTreeMap;

use anyhow::Result;
use dawnwatch_storage::Storage;

use super::Ledger;
use crate::run::backlog::Record;
use crate::run::clock::Clock;
use crate::run::events;
use crate::run::names::{Evaluation, score_step};
use crate::run::results::Row;
use crate::run::score::{Conditions, Score, Status};
use crate::run::shared_table::SharedTable;

/// What tells one score of a step from another.
type Stamp = (u64, Option<u64>);

pub(super) struct Others {
    stamps: BTreeMap<u64, Stamp>,
    /// Each score file's version when it was last read.
    versions: BTreeMap<u64, u64>,
    /// Of the whole scores, and of the partial ones.
    tables: [SharedTable; 2],
    events: BTreeMap<u64, Vec<u8>>,
    /// The first step that the tables leave out.
    end: u64,
}

fn stamp(score: &Score) -> Stamp {
    (score.evaluated_at.to_bits(), score.file_version)
}

impl Others {
    pub fn new(evaluation: &Evaluation) -> Self {
        let tables =
            [SharedTable::new(evaluation.results(), true), SharedTable::new(evaluation.partial_results(), false)];
        Self { stamps: BTreeMap::new(), versions: BTreeMap::new(), tables, events: BTreeMap::new(), end: 0 }
    }

    pub fn steps(&self) -> impl Iterator<Item = &u64> {
        self.stamps.keys()
    }

    pub fn enter(&mut self, score: &Score) {
        self.stamps.insert(score.step, stamp(score));
        self.events.remove(&score.step);
        self.events.extend(score.is_whole().then(|| (score.step, events::of_score(score).to_record())));
        for clock in [Clock::Wall, Clock::Train].into_iter().filter(|_| score.status == Status::Scored) {
            self.tables[usize::from(score.tally.partial)].recognise(score.step, Row::of(score, clock));
        }
    }
}

impl Ledger<'_> {
    /// The step's record, if another evaluator has written one that is new to this one.
    pub fn take_in(&mut self, step: u64, conditions: &Conditions) -> Result<Option<Record>> {
        let known = self.others.as_ref().and_then(|others| others.stamps.get(&step).copied());
        let is_news = |score: &Score| score.conditions.run_id == conditions.run_id && known != Some(stamp(score));
        let Some(score) = self.read(step)?.filter(is_news) else { return Ok(None) };
        if score.status == Status::Scored {
            self.check_alike(&score.conditions, conditions)?;
        }
        self.enter(&score);
        Ok(Some(Record { status: score.status, version: score.file_version.filter(|_| self.suffices(&score)) }))
    }

    /// Looks at the tables, and then finds each score file's version. Without `--shared` it finds none.
    pub fn list_scores(&mut self) -> Result<BTreeMap<u64, u64>> {
        let Some(others) = &mut self.others else { return Ok(BTreeMap::new()) };
        others.tables.iter_mut().try_for_each(|table| table.look(&*self.storage))?;
        let entries = self.storage.list(&self.settings.evaluation.scores_folder())?.unwrap_or_default();
        Ok(entries.iter().filter_map(|entry| Some((score_step(&entry.name)?, entry.version))).collect())
    }

    /// Takes in each listed score that has changed.
    pub fn take_in_all(&mut self, listed: BTreeMap<u64, u64>, conditions: &Conditions) -> Result<Vec<(u64, Record)>> {
        let Some(others) = &mut self.others else { return Ok(Vec::new()) };
        let changed: Vec<_> =
            listed.keys().copied().filter(|step| others.versions.get(step) != listed.get(step)).collect();
        others.versions = listed;
        let take_in = |step| self.take_in(step, conditions).map(|record| Some((step, record?))).transpose();
        changed.into_iter().filter_map(take_in).collect()
    }

    /// Writes the rows before the step `open`. Returns the first step left out, or `None` if another was quicker.
    pub fn sync_shared(&mut self, open: u64) -> Result<Option<u64>> {
        let Some(others) = &mut self.others else { return Ok(None) };
        let [whole, partial] = &mut others.tables;
        let ends = [
            whole.sync(&*self.storage, self.results.rows(), open)?,
            partial.sync(&*self.storage, self.partial_results.rows(), open)?,
        ];
        let [Some(whole), Some(partial)] = ends else { return Ok(None) };
        others.end = whole.max(partial);
        Ok(Some(others.end))
    }

    /// One file in step order, because TensorBoard takes a step that goes back for a rollback.
    pub fn write_shared_events(&self, writer: &dyn Storage) -> Result<()> {
        let Some(others) = &self.others else { return Ok(()) };
        events::restore(
            writer,
            &self.settings.evaluation.shared_events(),
            others.events.range(..others.end).map(|(_, record)| record),
        )
    }
}
