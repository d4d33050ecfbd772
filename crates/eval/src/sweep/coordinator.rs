//! The loop over a sweep: it finds runs, gives each a thread, shows them, and decides when all is over.

use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use dawnwatch_core::progress::duration;
use dawnwatch_storage::{Outage, locked, without_waiting};

use super::audience::Audience;
use super::ending;
use super::member::{Member, Stage};
use super::roots::Root;
use super::roster::Roster;
use super::table::is_training;
use super::view::View;
use crate::job::Common;
use crate::outcome::Outcome;
use crate::tick::Ending;

/// Each has some threads and open files. Beyond this, the one that has been idle longest is closed until it changes.
const MOST_OPEN: usize = 100;
/// Linux gives a user 128 watchers, which other programs need too.
const MOST_NOTIFIED: usize = 16;
/// With `--shared`, so that there is other work while a run's last checkpoint is with another evaluator.
const FINISHED_OPEN_IF_SHARED: usize = 3;
const STACK_BYTES: usize = 8 << 20;
const LONGEST_SLEEP: Duration = Duration::from_secs(2);
/// Between a thread's last act and its end.
const LAST_MOMENT: Duration = Duration::from_millis(2);

pub struct Coordinator<'scope, 'env> {
    pub scope: &'scope Scope<'scope, 'env>,
    pub common: &'env Common<'env>,
    pub audience: &'env dyn Audience,
    pub roots: Vec<Root>,
    pub roster: Roster<'scope, 'env>,
    pub view: View<'env>,
}

/// Wakes the coordinator, even after a panic.
struct WakeOnExit(thread::Thread);

impl Drop for WakeOnExit {
    fn drop(&mut self) {
        self.0.unpark();
    }
}

impl Coordinator<'_, '_> {
    /// `None` if the one folder that was named has no run below it any more.
    pub fn run(mut self) -> Result<Option<Outcome>> {
        let (mut idle, mut has_looked_again) = (None, false);
        loop {
            self.collect_endings();
            self.search()?;
            self.look_at_unscored_live_runs();
            self.open_runs();
            self.roster.remember();
            if self.common.is_sweep() && Instant::now() >= self.view.next_look {
                self.view.refresh(&self.roster.members, self.audience);
            }
            if ending::is_busy(&self.roster, &self.roots, self.common.settings) {
                (idle, has_looked_again) = (None, false);
            } else if Instant::now() >= *idle.get_or_insert_with(|| self.announce_wait()) {
                if has_looked_again && self.ends_at().is_none_or(|time| time <= Instant::now()) {
                    return self.finish();
                }
                self.roots.iter_mut().for_each(Root::look_at_everything_next);
                (idle, has_looked_again) = (self.ends_at().or(idle), true);
                continue;
            }
            let searched = self.roots.iter().filter(|_| !self.common.settings.watch.once);
            let due = searched.map(|root| root.next_look).chain(idle);
            let due = due.chain(self.common.is_sweep().then_some(self.view.next_look)).min();
            thread::park_timeout(due.map_or(LONGEST_SLEEP, |due| due - Instant::now().min(due)).min(LONGEST_SLEEP));
            thread::sleep(LAST_MOMENT);
        }
    }

    fn search(&mut self) -> Result<()> {
        let settings = self.common.settings;
        let is_first = self.roster.members.is_empty();
        let is_due = |root: &&mut Root| root.next_look <= Instant::now() && (is_first || !settings.watch.once);
        let (mut has_searched, has_several) = (false, self.roots.len() > 1);
        for root in self.roots.iter_mut().filter(is_due) {
            let existed = root.exists;
            match without_waiting(|| root.look(settings)).0 {
                Ok(found) if found.runs.is_empty() && root.exists && !self.roster.has_looked && has_several => {
                    log::warn!(
                        "{} holds no run so far. If it holds the images, give it as --data_dir",
                        root.path.display()
                    );
                    self.roster.take_in(root, found);
                }
                Ok(found) => self.roster.take_in(root, found),
                // The runs that are known go on, and say so themselves if the failure lasts.
                Err(error) if !is_first || error.is::<Outage>() => log::debug!("{error:#}"),
                Err(error) => return Err(error),
            }
            if existed && !root.exists && !settings.watch.once {
                log::info!("waiting for a trainer: {} does not exist", root.path.display());
            }
            has_searched = true;
            if root.has_other_runs {
                self.roster.forget_deleted();
            }
        }
        if has_searched {
            self.roster.has_looked = true;
            self.roster.pass_over_old_work();
            self.roster.place_outputs(self.roots.len() == 1);
        }
        if !self.common.is_sweep() && (self.roots.len() > 1 || self.roster.followed() > 1) {
            self.common.become_sweep();
            log::info!(
                "this is a sweep, so each row names its run. The comparison is in {}",
                self.view.page().display()
            );
            for member in self.roster.members.values() {
                if let Stage::Open(thread) = &member.stage {
                    thread.thread().unpark();
                }
            }
        }
        Ok(())
    }

    fn look_at_unscored_live_runs(&mut self) {
        let settings = self.common.settings;
        for member in self.roster.members.values_mut().filter(|member| member.next_look <= Instant::now()) {
            match member.stage {
                Stage::Elsewhere => {
                    member.check_if_live(settings);
                    if !member.has_another_evaluator(settings) {
                        member.queue();
                    }
                }
                Stage::Closed if member.is_live => member.check_if_live(settings),
                _ => {}
            }
        }
    }

    fn open_runs(&mut self) {
        let Common { settings, .. } = *self.common;
        // Its job may know better than the first look did.
        let is_lasting = |member: &Member| (member.is_live || is_training(member)) && !settings.watch.once;
        let most_finished = if settings.claim_duration.is_some() { FINISHED_OPEN_IF_SHARED } else { 1 };
        let members = &mut self.roster.members;
        let mut open =
            [false, true].map(|kind| members.values().filter(|it| it.is_open() && is_lasting(it) == kind).count());
        let (found, mut is_crowded) = (members.len(), false);
        let mut queued = Vec::from_iter(members.values_mut().filter(|member| matches!(member.stage, Stage::Queued)));
        queued.sort_by_key(|member| std::cmp::Reverse((member.is_live, member.is_wanted, member.found.last_change)));
        for member in queued {
            let kind = usize::from(is_lasting(member));
            if open[kind] >= [most_finished, MOST_OPEN][kind] {
                is_crowded |= is_lasting(member);
                continue;
            }
            open[kind] += 1;
            if !self.common.is_sweep() {
                let which =
                    if found == 1 { "the only run".to_owned() } else { format!("the live one of {found} runs") };
                log::info!(
                    "following {}, {which} below {}",
                    member.folders.run.display(),
                    self.roots[0].path.display()
                );
            }
            let (work, wake) =
                (member.work(self.common, self.audience, open[1] <= MOST_NOTIFIED), WakeOnExit(thread::current()));
            let thread = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(self.scope, move || {
                let _wake = wake;
                work()
            });
            match thread {
                Ok(thread) => member.stage = Stage::Open(thread),
                Err(error) => {
                    (member.stage, member.result) =
                        (Stage::Closed, Some(Err(anyhow!("cannot start a thread: {error}"))))
                }
            }
        }
        let is_idle = |member: &&Member| {
            let activity = locked(&member.activity);
            member.is_open() && activity.trainer.is_some() && activity.backlog == 0
        };
        let idlest = members.values().filter(is_idle).min_by_key(|member| locked(&member.activity).last_work);
        if let Some(member) = idlest.filter(|_| is_crowded) {
            locked(&member.activity).should_leave = true;
        }
    }

    fn collect_endings(&mut self) {
        let (settings, is_sweep) = (self.common.settings, self.common.is_sweep());
        let has_ended = |member: &&mut Member| matches!(&member.stage, Stage::Open(thread) if thread.is_finished());
        let mut has_lost_one = false;
        for member in self.roster.members.values_mut().filter(has_ended) {
            let Stage::Open(thread) = std::mem::replace(&mut member.stage, Stage::Closed) else { continue };
            member.look_again();
            member.endings += 1;
            let was_asked_to_leave = locked(&member.activity).should_leave;
            member.is_live &= was_asked_to_leave;
            match thread.join().unwrap_or_else(|_panic| Err(anyhow!("its evaluation crashed"))) {
                Ok(Ending::Outcome(outcome)) => member.result = Some(Ok(outcome)),
                Ok(Ending::Elsewhere) => {
                    log::info!("{} has an evaluator already, so its rows are only read", member.folders.run.display());
                    member.check_if_live(settings);
                    (member.stage, member.result) = (
                        if settings.watch.once { Stage::Closed } else { Stage::Elsewhere },
                        Some(Ok(Outcome::Finished)),
                    );
                }
                Ok(Ending::NothingToScore | Ending::RunsBelow) => (member.stage, has_lost_one) = (Stage::Passed, true),
                Err(error) => {
                    if is_sweep {
                        log::error!("{}: {error:#}", member.label);
                        member.check_if_live(settings);
                    }
                    (member.result, member.failures) = (Some(Err(error)), member.failures + 1);
                }
            }
            let (first, last) = (member.found.first_change, member.found.last_change);
            self.roster.patience.note_ended_run(last.duration_since(first), last.elapsed(), Instant::now());
        }
        if has_lost_one {
            self.roster.forget_deleted();
        }
    }

    fn ends_at(&self) -> Option<Instant> {
        ending::ends_at(&self.roster, &self.roots, self.common)
    }

    fn announce_wait(&self) -> Instant {
        let (now, end) = (Instant::now(), self.ends_at());
        if let Some(wait) = end.and_then(|end| end.checked_duration_since(now)).filter(|wait| wait.as_secs() > 0) {
            log::info!("no run is training; waiting {} in case another begins", duration(wait.as_secs_f64()));
        }
        end.unwrap_or(now)
    }

    fn finish(mut self) -> Result<Option<Outcome>> {
        if self.common.is_sweep() && self.roster.followed() > 0 {
            match self.view.finish(&self.roster.members, self.audience) {
                Ok(sentences) => sentences.iter().for_each(|sentence| log::info!("{sentence}")),
                Err(error) => log::warn!("the sweep's page or workbook is not up to date: {error:#}"),
            }
        }
        ending::outcome(self.roster, &self.roots, self.common)
    }
}
