//! The part of an audit that needs only the stored logits.

use std::collections::HashSet;

use anyhow::{Context, Result};
use dawnwatch_core::run::logits::StoredLogits;
use dawnwatch_core::run::score::Score;
use dawnwatch_metrics::{Metric, Sample};
use dawnwatch_report::text;

use super::labels::{Panel, Suspicion};
use crate::scored_run::ScoredRun;

/// No checkpoint has seen these images, so the best ones judge them.
const CHECKPOINTS: usize = 6;

pub struct Findings {
    /// The best row that has its logits.
    pub row: Score,
    pub logits: StoredLogits,
    /// For each of its answers.
    pub labels: Vec<Suspicion>,
    pub checkpoints: usize,
}

pub fn judge(run: &ScoredRun) -> Result<Findings> {
    let ranked = Vec::from_iter(run.ranked_points().into_iter().filter(|point| point.logits.is_some()));
    // The first epochs of a short run know too little.
    let wanted = ranked.len().div_ceil(2).min(CHECKPOINTS);
    let (mut first, mut tallies) = (None, Vec::new());
    for step in ranked.into_iter().filter_map(|point| point.step) {
        let Some(row) = run.row(step)? else { continue };
        let Some(logits) = StoredLogits::read(&*run.outputs, &row)? else { continue };
        let new = || (row.clone(), logits.clone(), Panel::new(wanted, logits.images.len()));
        let (_, of_first, panel) = first.get_or_insert_with(new);
        // A script may give its images in another order each time.
        let (answers, known) = (&logits.answers, &of_first.answers);
        if of_first.images == logits.images && (0..answers.len()).all(|row| answers.labels(row).eq(known.labels(row))) {
            answers.predictions.iter().enumerate().for_each(|(row, it)| panel.add_prediction(tallies.len(), row, it));
            answers.markings.iter().enumerate().for_each(|(row, it)| panel.add_marking(tallies.len(), row, it));
            tallies.push(row.tally);
        }
        if tallies.len() == wanted {
            break;
        }
    }
    let place = run.model_dir.locate("");
    let command = text::command_for([&*place], run.names().name());
    let (row, logits, panel) =
        first.with_context(|| format!("no row of {place} has its logits. To add them: {command} --rescore"))?;
    Ok(Findings { row, logits, labels: panel.conclude(tallies.iter()), checkpoints: tallies.len() })
}

impl Findings {
    /// Its score without the images of these indices. `None` if that is undefined.
    pub fn value_without(&self, metric: Metric, left_out: &HashSet<usize>) -> Option<f64> {
        let answers = &self.logits.answers;
        let rows = Vec::from_iter((0..answers.len()).filter(|&row| !left_out.contains(&answers.index(row))));
        Some(metric.measure(&Sample::of_rows(answers, Some(rows).filter(|rows| !rows.is_empty())?))?.value)
    }
}
