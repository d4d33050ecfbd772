//! Keeping a run that was killed, or is still training, from losing to those that had longer.

use std::borrow::Cow;

use dawnwatch_core::config::format_epoch;
use dawnwatch_core::progress::counted;

use super::run::Run;
use super::state::TrainerStatus;

fn last_epoch(run: &Run) -> Option<f64> {
    run.points.last().map(|point| point.epoch).filter(|epoch| epoch.is_finite())
}

/// For each run: whether it is not known to have ended, and has had fewer epochs than another. A dead run has had enough.
pub fn cut_short(runs: &[Run]) -> Vec<bool> {
    let longest = runs.iter().filter_map(last_epoch).fold(0.0, f64::max);
    let may_go_on = |run: &Run| run.state.is_some_and(|it| it.trainer != TrainerStatus::Finished || it.pending > 0);
    runs.iter()
        .map(|run| may_go_on(run) && run.death.is_none() && last_epoch(run).is_some_and(|it| it < longest))
        .collect()
}

/// The runs with only the rows that may be compared, and a sentence that says so. `sets` are the recipes.
pub fn on_equal_terms<'a>(runs: &'a [Run], sets: &[Vec<usize>]) -> (Cow<'a, [Run]>, Option<String>) {
    let is_short = cut_short(runs);
    let short = Vec::from_iter((0..runs.len()).filter(|&index| is_short[index]));
    let Some(reached) = short.iter().filter_map(|&index| last_epoch(&runs[index])).reduce(f64::min) else {
        return (runs.into(), None);
    };
    let is_whole = |&index: &usize| {
        let run = &runs[index];
        !is_short[index] && !run.is_training() && run.death.is_none() && !run.points.is_empty()
    };
    let (mut fair, count) = (runs.to_vec(), counted(short.len(), "unfinished run"));
    if sets.iter().filter(|set| set.iter().any(is_whole)).count() > 1 {
        short.iter().for_each(|&index| fair[index].points.clear());
        return (fair.into(), Some(format!("This leaves out {count} with fewer epochs.")));
    }
    fair.iter_mut().for_each(|run| run.points.retain(|point| point.epoch <= reached));
    (fair.into(), Some(format!("Because of {count}, this counts only the rows up to epoch {}.", format_epoch(reached))))
}
