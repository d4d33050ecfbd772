//! Keeping the exports and the report up to date. With `--shared`, one evaluator at a time may write them.

use std::time::Instant;

use anyhow::{Result, bail};
use dawnwatch_storage::lease::LeaseLost;
use dawnwatch_storage::{Storage, StorageHandle};

use super::catching_up::ListOutcome;
use super::stages::Evaluator;
use crate::exporting::{ExportInputs, Exporter};

impl Evaluator<'_> {
    /// The storage for the exports and the report. With `--shared`, this waits for the claim on them and lists again.
    pub(super) fn take_output_storage(&mut self) -> Result<StorageHandle> {
        let Some(team) = &mut self.team else { return Ok(self.io.output_dir.clone()) };
        let claim = team.claim_outputs()?;
        self.catch_up_with_team()?;
        Ok(claim)
    }

    /// As [`Self::take_output_storage`], but `None` in place of waiting.
    fn try_take_output_storage(&mut self) -> Result<Option<StorageHandle>> {
        let Some(team) = &mut self.team else { return Ok(Some(self.io.output_dir.clone())) };
        let Some(claim) = team.try_claim_outputs()? else { return Ok(None) };
        self.catch_up_with_team()?;
        Ok(Some(claim))
    }

    /// Lists again, so that the outputs are not overwritten by an evaluator that knows fewer scores.
    fn catch_up_with_team(&mut self) -> Result<()> {
        match self.list()? {
            ListOutcome::Listed | ListOutcome::TableChanged => Ok(()),
            ListOutcome::Failed | ListOutcome::RunReplaced => bail!(LeaseLost(self.io.model_dir.locate(""))),
        }
    }

    pub(super) fn exporter_with_inputs<'b>(
        &'b mut self,
        outputs: &'b dyn Storage,
    ) -> (&'b mut Exporter, ExportInputs<'b>) {
        let checkpoints = self.lister.checkpoints();
        (&mut self.exporter, ExportInputs { outputs, run: &mut *self.directory, checkpoints, scores: &self.scores })
    }

    pub(super) fn update_best_export(&mut self) -> Result<()> {
        let outputs = self.take_output_storage()?;
        let (exporter, mut inputs) = self.exporter_with_inputs(&*outputs);
        exporter.update_best(&mut inputs)
    }

    pub(super) fn write_report(&mut self, outputs: &dyn Storage) -> Result<()> {
        if self.scores.points().is_empty() {
            return Ok(());
        }
        self.tables.rewrite_events(outputs)?;
        self.reporter.write(outputs, &self.scores, &self.backlog, self.lister.trainer())
    }

    /// False if another evaluator is writing the outputs.
    pub(super) fn try_write_report(&mut self) -> Result<bool> {
        let Some(outputs) = self.try_take_output_storage()? else { return Ok(false) };
        self.write_report(&*outputs)?;
        Ok(true)
    }

    /// Writing it would wait through an outage, whatever `--eval_timeout` says.
    pub(super) fn report_due_at(&self) -> Option<Instant> {
        self.reporter.due_at(&self.scores, self.lister.trainer()).filter(|_| !self.lister.is_failing())
    }

    pub(super) fn write_report_if_due(&mut self) {
        let began = Instant::now();
        if self.report_due_at().is_some_and(|due| due <= began) {
            let outcome = self.try_write_report();
            self.reporter.schedule_next(began, outcome);
        }
    }
}
