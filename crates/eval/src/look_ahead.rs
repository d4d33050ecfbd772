//! Before a table's first row, a look at the checkpoints that are waiting behind it.
//!
//! An early checkpoint may have learnt too little to show a wrong order of labels, and the trainer may not have
//! validated it. A later one that shows a mistake then keeps it from getting a wrong row.

use std::collections::BTreeMap;

use dawnwatch_core::progress::OnProgress;
use dawnwatch_core::units::Step;

use crate::confirmation::{Confirmation, Pass, Search};
use crate::run_directory::{Run, peek};
use crate::scoring::{ScoreRequest, Scorer};

/// `waiting` are the steps behind `next`, in order. A failure is left for their own turn to report.
pub fn look_ahead(
    next: Step,
    waiting: &[Step],
    run: &mut Run,
    scorer: &mut Scorer,
    confirmation: &mut Confirmation,
    on_progress: OnProgress,
) {
    let Some(&last) = waiting.last().filter(|_| scorer.validation().is_some()) else { return };
    let mut validated = BTreeMap::from_iter(run.directory.validated(Search::MOST_CHECKPOINTS));
    validated.retain(|_, _| confirmation.is_comparable() && scorer.problem().is_single_label());
    if validated.contains_key(&next) {
        return;
    }
    let last_validated = waiting.iter().copied().rfind(|step| validated.contains_key(step));
    let step = last_validated.unwrap_or(last);
    let result = peek(&mut *run.directory, &run.loader, step).and_then(|(model, own_size)| {
        let image_size = own_size.unwrap_or_else(|| run.directory.image_size(step));
        scorer
            .score(model, &ScoreRequest { path: "", step: Some(step), image_size, validation_set: None, on_progress })
            .ok()
    });
    let (class_names, reported) = (scorer.class_names(), validated.get(&step).copied());
    let trainer_metrics = &Default::default();
    let pass = result.as_ref().map(|it| Pass {
        tally: &it.tally,
        answers: &it.answers,
        class_names,
        reported,
        trainer_metrics,
    });
    confirmation.look_ahead(step, run.directory.epoch(step), pass);
}
