//! When a sweep is over, and how it has gone.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use dawnwatch_core::progress::counted;

use super::member::{Member, Stage};
use super::roots::Root;
use super::roster::Roster;
use super::view;
use crate::job::Common;
use crate::outcome::Outcome;
use crate::settings::Settings;

/// How many runs are read to learn how long a first checkpoint takes.
const RUNS_SAMPLED: usize = 16;

fn results<'a>(roster: &'a Roster) -> impl Iterator<Item = &'a Result<Outcome>> {
    roster.members.values().filter_map(|member| member.result.as_ref())
}

/// The one folder that was named may then become a run itself.
fn is_emptied(roster: &Roster, roots: &[Root]) -> bool {
    roster.members.is_empty() && roots.len() == 1
}

pub fn is_busy(roster: &Roster, roots: &[Root], Settings { watch, .. }: &Settings) -> bool {
    let has_work = |member: &Member| match member.stage {
        Stage::Queued | Stage::Open(_) | Stage::Elsewhere => true,
        // The next run may follow one that has failed here. A timeout goes by the work that is done.
        Stage::Closed => member.is_live && !watch.once && watch.idle_timeout.is_none(),
        Stage::Passed => false,
    };
    let is_run_to_come = results(roster).next().is_none() || roots.iter().any(|root| !root.exists);
    let may_wait = !watch.once && watch.idle_timeout.is_none_or(|timeout| roster.began.elapsed() < timeout);
    roster.members.values().any(has_work) || (is_run_to_come && may_wait && !is_emptied(roster, roots))
}

/// When to stop waiting for another run. `None` if none is waited for.
pub fn ends_at(roster: &Roster, roots: &[Root], common: &Common) -> Option<Instant> {
    let Settings { watch, outputs, .. } = common.settings;
    let has_one_finished = results(roster).any(|it| it.as_ref().is_ok_and(|&it| it != Outcome::TimedOut));
    if watch.once || !(common.is_sweep() || has_one_finished) || roots.iter().all(|root| root.is_run) {
        return None;
    }
    let followed = roster.members.values().filter(|member| member.is_followed());
    let sampled = followed.take(if roster.patience.has_new_folder() { RUNS_SAMPLED } else { 0 });
    let hours = sampled.filter_map(|member| view::read(member, outputs).points.first()?.hours).fold(0.0, f64::max);
    let first_checkpoint = Duration::try_from_secs_f64(3600.0 * hours).unwrap_or_default();
    let [usual, asked] = [None, watch.idle_timeout].map(|asked| roster.patience.ends_at(first_checkpoint, asked));
    if common.is_sweep() { asked.max(watch.idle_timeout.map(|it| roster.began + it)) } else { usual.min(asked) }
}

/// `None` if the one folder that was named has no run below it any more.
pub fn outcome(mut roster: Roster, roots: &[Root], common: &Common) -> Result<Option<Outcome>> {
    let is_once = common.settings.watch.once;
    if !is_once && results(&roster).all(|result| matches!(result, Ok(Outcome::Finished | Outcome::Missed))) {
        roster.memory.forget();
    }
    if is_emptied(&roster, roots) && !is_once {
        return Ok(None);
    }
    let mut results = Vec::from_iter(roster.members.into_values().filter_map(|it| Some((it.label, it.result?))));
    if !common.is_sweep()
        && let Some((_, only)) = results.pop()
    {
        return only.map(Some);
    }
    for path in roots.iter().filter(|root| !root.exists).map(|root| root.path.display().to_string()) {
        log::error!("there is nothing to score: {path} does not exist");
        results.push((path, if is_once { Err(anyhow!("it does not exist")) } else { Ok(Outcome::TimedOut) }));
    }
    let failed = Vec::from_iter(results.iter().filter(|(_, result)| result.is_err()).map(|(label, _)| &**label));
    if !failed.is_empty() {
        bail!(
            "{} of {} failed, for the reasons above: {}",
            failed.len(),
            counted(results.len(), "run"),
            failed.join(", ")
        );
    }
    match results.into_iter().filter_map(|(_, result)| result.ok()).max() {
        None if is_once => bail!("there is nothing to score: no path holds a run with a checkpoint"),
        worst => Ok(worst.or(Some(Outcome::TimedOut))),
    }
}
