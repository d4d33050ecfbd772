//! The live table: one line for each run.

use dawnwatch_core::config::format_epoch;
use dawnwatch_report::{Criteria, Run, text};
use dawnwatch_runs::directory::TrainerState;
use dawnwatch_storage::locked;

use super::member::{Member, Stage};
use crate::outcome::Outcome;

fn state(member: &Member, run: &Run) -> &'static str {
    let activity = *locked(&member.activity);
    match (&member.stage, &member.result) {
        (Stage::Closed, Some(Err(_))) => "failed",
        _ if run.death.is_some() => "dead",
        (Stage::Open(_), _) if activity.is_working => "scoring",
        (Stage::Open(_), _) if activity.trainer.is_none() && member.is_live => "starting",
        _ if is_training(member) => "training",
        (Stage::Open(_) | Stage::Queued | Stage::Elsewhere, _) => "waiting",
        _ if run.state.is_some_and(|state| state.unconfirmed > 0) => "unconfirmed",
        _ if activity.trainer == Some(TrainerState::Dead) => "stopped",
        (_, Some(Ok(Outcome::TimedOut))) => "quiet",
        _ if run.is_unscored() => "unscored",
        _ => "finished",
    }
}

pub fn is_training(member: &Member) -> bool {
    match locked(&member.activity).trainer.filter(|_| member.is_open()) {
        Some(trainer) => trainer == TrainerState::Running,
        None => member.is_live,
    }
}

/// `runs` are in the order of their rank. Those that are at work are put first, since a terminal may not have room for all.
pub fn lines(mut runs: Vec<(&Member, &Run)>, criteria: &Criteria) -> Vec<String> {
    runs.sort_by_key(|(member, _)| !is_training(member) && !member.is_open());
    let problem = runs.iter().find(|(_, run)| !run.points.is_empty()).map(|(_, run)| run.problem());
    let metric = criteria.best_metric(problem.unwrap_or_default());
    let row = |[state, epoch, best, target, backlog, run]: [String; 6]| {
        [state, epoch, best].into_iter().chain(criteria.target.map(|_| target)).chain([backlog, run]).collect()
    };
    let mut rows =
        vec![row(["state", "epoch", &format!("best {metric}"), "to target", "backlog", "run"].map(String::from))];
    for (member, run) in runs {
        let backlog = if member.is_open() { locked(&member.activity).backlog } else { 0 };
        rows.push(row([
            state(member, run).to_owned(),
            run.points.last().map(|point| format_epoch(point.epoch)).unwrap_or_default(),
            run.best(criteria).and_then(|point| point.value(metric)).map(|best| metric.show(best)).unwrap_or_default(),
            text::time_to_target(run, criteria).unwrap_or_default(),
            if backlog > 0 { backlog.to_string() } else { String::new() },
            run.names.in_full(),
        ]));
    }
    text::aligned(&rows)
}
