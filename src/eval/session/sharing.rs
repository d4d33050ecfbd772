//! `--shared`: doing a step's work under its claim, and following what the other evaluators do.
//!
//! Claims only save work. What keeps the results right is that a write under a claim fails once the claim is
//! another's, and that the tables are swapped rather than overwritten.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use dawnwatch_storage::Entry;
use dawnwatch_storage::lease::Lost;

use super::{Listing, Session};
use crate::eval::claims::{Claims, OUTPUTS};
use crate::run::backlog::Record;
use crate::run::results::Row;
use crate::run::score::Status;

/// How often the last outputs may be taken over before that counts as an error.
const ENDINGS: u32 = 10;

pub struct Team {
    pub claims: Claims,
    /// The rows passed on so far.
    told: BTreeMap<u64, Row>,
    /// Why the tables were last not written.
    failure: Option<anyhow::Error>,
    endings: u32,
}

impl Team {
    pub fn new(claims: Claims) -> Self {
        Self { claims, told: BTreeMap::new(), failure: None, endings: 0 }
    }

    pub fn tries_again(&mut self) -> bool {
        self.endings += 1;
        self.endings < ENDINGS
    }
}

impl Session<'_, '_> {
    pub(super) fn adopt(&mut self, step: u64, mut record: Record, file: Option<&Entry>) {
        // Two hosts may see one file under different versions, and must not answer each other for ever.
        let listed = file.map(|file| file.version);
        if let Some(own) = self.backlog.record(step).filter(|own| own.version == listed && listed.is_some())
            && [own.status, record.status] == [Status::Scored; 2]
        {
            record = own;
        }
        self.troubles.remove(&step);
        self.backlog.recorded(step, record, f64::NEG_INFINITY);
        (self.reporting.is_stale, self.exports.is_checked) = (true, false);
        self.waiter.note_work();
    }

    fn is_done_by_another(&mut self, step: u64) -> Result<bool> {
        let file = self.checkpoints.get(&step).cloned();
        Ok(self.ledger.take_in(step, &self.conditions)?.map(|record| self.adopt(step, record, file.as_ref())).is_some())
    }

    /// Does the work, unless another evaluator is doing it or has done it.
    pub(super) fn claiming(&mut self, step: u64, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        if self.team.is_some() && self.is_done_by_another(step)? {
            return Ok(());
        }
        let Some(Team { claims, .. }) = &mut self.team else { return work(self) };
        let (patience, claim) = (claims.patience_secs(), claims.try_take(&step.to_string())?);
        if claim.is_some() {
            if self.is_done_by_another(step)? {
                return Ok(());
            }
            self.ledger.claim = claim;
            let outcome = work(self);
            self.ledger.claim = None;
            match outcome {
                Err(error) if error.is::<Lost>() => log::info!("leaving step {step}: {error}"),
                outcome => return outcome,
            }
        }
        self.backlog.taken(step, self.waiter.now() + patience);
        Ok(())
    }

    /// Does work on the exports or the report as their only writer, and with all scores known. Unless it `waits`,
    /// it returns `None` while another is at them.
    pub(super) fn with_outputs<T>(
        &mut self,
        waits: bool,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Option<T>> {
        let Some(Team { claims, .. }) = &mut self.team else { return work(self).map(Some) };
        let Some(claim) = (if waits { Some(claims.take(OUTPUTS)?) } else { claims.try_take(OUTPUTS)? }) else {
            return Ok(None);
        };
        if !matches!(self.list()?, Listing::Taken | Listing::Overtaken) {
            bail!(Lost(self.job.model_dir.locate("")));
        }
        self.outputs = claim;
        let outcome = work(self);
        self.outputs = self.job.output_dir.clone();
        outcome.map(Some)
    }

    /// Writes the tables from a listing just taken, in which `unowed` is the first open step that `--once` leaves out.
    pub(super) fn share_rows(&mut self, unowed: Option<u64>) -> Result<Listing> {
        let open = self.backlog.first_open().into_iter().chain(unowed).min().unwrap_or(u64::MAX);
        let outcome = self.ledger.sync_shared(open);
        self.ledger.note_outcome(outcome.as_ref().err());
        let Some(team) = &mut self.team else { return Ok(Listing::Taken) };
        let end = match outcome {
            Ok(Some(end)) => end,
            Ok(None) => return Ok(Listing::Overtaken),
            Err(error) => {
                team.failure = Some(error);
                return Ok(Listing::Taken);
            }
        };
        team.failure = None;
        let rows = self.ledger.rows(self.examiner.is_partial()).range(..end);
        let new: Vec<_> = rows
            .filter(|&(&step, &row)| team.told.insert(step, row) != Some(row))
            .map(|(&step, &row)| (step, row))
            .collect();
        for (step, row) in new {
            (self.job.on_row)(row);
            self.reporting.is_stale = true;
            self.answer_target(step)?;
        }
        Ok(Listing::Taken)
    }

    pub(super) fn leave_team(&mut self) -> Result<()> {
        let Some(Team { claims, failure, .. }) = &mut self.team else { return Ok(()) };
        claims.sweep(|step| self.backlog.record(step).is_some())?;
        failure.take().map_or(Ok(()), Err)
    }
}
