//! Which of the runs that have been found are scored, and when.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::Instant;

use dawnwatch_core::progress::counted;
use dawnwatch_report::text::command_for;
use dawnwatch_runs::search::{Found, FoundRun};
use dawnwatch_storage as storage;

use super::member::{Member, Stage};
use super::memory::Memory;
use super::patience::Patience;
use super::places::{Places, identity};
use super::roots::Root;
use crate::settings::Settings;

/// A run is opened again when it changes, unless it has failed this often.
const MOST_FAILURES: usize = 3;
const PATHS_SHOWN: usize = 3;

pub struct Roster<'scope, 'a> {
    settings: &'a Settings,
    pub places: Places,
    pub memory: Memory,
    pub began: Instant,
    pub patience: Patience,
    /// By [`identity`].
    pub members: BTreeMap<String, Member<'scope>>,
    keys: HashMap<PathBuf, String>,
    /// Whether every root has been searched, so that what appears is new.
    pub has_looked: bool,
    /// The finished runs that the log has mentioned.
    passed: HashSet<String>,
}

impl<'a> Roster<'_, 'a> {
    pub fn new(settings: &'a Settings, places: Places, memory: Memory, has_looked: bool) -> Self {
        let (patience, members, keys, passed) = Default::default();
        Self { settings, places, memory, began: Instant::now(), patience, members, keys, has_looked, passed }
    }

    pub fn take_in(&mut self, root: &Root, found: Found) {
        let now = Instant::now();
        for folder in found.others.iter().filter(|folder| !folder.is_empty()) {
            self.patience.note_folder(root.path.join(folder), self.has_looked.then_some(now));
        }
        let path_of =
            |run: &FoundRun| if run.folder.is_empty() { root.path.clone() } else { root.path.join(&run.folder) };
        let mut runs = Vec::from_iter(found.runs.into_iter().map(|run| (path_of(&run), run)));
        // A run is known by the first path that leads to it, and a link such as `latest` moves on.
        runs.sort_by_cached_key(|(path, _)| !self.keys.contains_key(path) && path.is_symlink());
        for (path, run) in runs {
            let key = match self.keys.get(&path) {
                Some(key) => key.clone(),
                None => self.keys.entry(path.clone()).or_insert(identity(&path)).clone(),
            };
            match self.members.get(&key) {
                None => {
                    self.add(&key, &path, run.clone());
                    self.update(&key, run, root.is_run, true);
                }
                Some(member) if member.folders.run == path => {
                    let is_changed = run.last_change > member.found.last_change;
                    self.update(&key, run, root.is_run, is_changed);
                }
                Some(member) => self.update(&key, member.found.clone(), root.is_run, false),
            }
        }
    }

    fn add(&mut self, key: &str, path: &Path, run: FoundRun) {
        self.patience.note_run_in(path);
        if self.has_looked && !self.members.values().any(|member| member.is_live) {
            self.patience.note_next_run(Instant::now());
        }
        let mut member = Member::new(self.places.label(path), self.places.folders(path), run);
        member.is_new = self.has_looked && member.found.last_change >= self.memory.content.since;
        self.members.insert(key.to_owned(), member);
    }

    fn update(&mut self, key: &str, run: FoundRun, is_named: bool, is_changed: bool) {
        let (settings, memory) = (self.settings, &self.memory);
        let Some(member) = self.members.get_mut(key).filter(|member| is_changed || (is_named && !member.is_wanted))
        else {
            return;
        };
        member.found = FoundRun { first_change: member.found.first_change.min(run.first_change), ..run };
        let can_be_scored = member.found.checkpoints > 0 || (member.found.has_trainers_files && !settings.watch.once);
        if !matches!(member.stage, Stage::Passed | Stage::Closed) || !can_be_scored || member.failures >= MOST_FAILURES
        {
            member.is_wanted |= is_named;
            return;
        }
        member.check_if_live(settings);
        let is_remembered = memory.is_from_earlier
            && (memory.content.followed.contains(key) || member.found.last_change >= memory.content.since);
        let has_held = || {
            let held = storage::open(&member.folders.outputs).and_then(|it| it.list(&settings.outputs.names.held()));
            held.is_ok_and(|held| held.into_iter().flatten().any(|entry| entry.is_folder))
        };
        member.is_wanted |= is_named || member.is_live || self.has_looked || is_remembered || has_held();
        member.queue();
    }

    /// Leaves old work alone while anything else is to be done. A run that has been begun is finished.
    pub fn pass_over_old_work(&mut self) {
        let is_old =
            |member: &Member| matches!(member.stage, Stage::Queued) && !member.is_wanted && member.result.is_none();
        let is_resumed =
            |(key, member): (&String, &Member)| member.is_wanted && self.memory.content.followed.contains(key);
        if !self.members.values().any(|member| member.is_live) && !self.members.iter().any(is_resumed) {
            return;
        }
        let mut unscored = Vec::new();
        for (key, member) in self.members.iter_mut().filter(|(_, member)| is_old(member)) {
            member.stage = Stage::Passed;
            let table =
                storage::open(&member.folders.outputs).and_then(|it| it.stat(&self.settings.outputs.names.results()));
            if table.is_ok_and(|table| table.is_none()) && self.passed.insert(key.clone()) {
                unscored.push(member.folders.run.display().to_string());
            }
        }
        if !unscored.is_empty() {
            let command =
                command_for(unscored.iter().take(PATHS_SHOWN).map(String::as_str), &self.settings.run.eval_name);
            let more = if unscored.len() > PATHS_SHOWN { " ..." } else { "" };
            let runs = counted(unscored.len(), "finished run");
            log::warn!(
                "leaving {runs} unscored beside the live work. Runs are scored if they are named: {command}{more}"
            );
        }
    }

    /// Forgets the runs whose folders have gone.
    pub fn forget_deleted(&mut self) {
        let is_gone =
            |member: &Member| !member.is_open() && matches!(storage::is_folder(&member.folders.run), Ok(None));
        self.members.retain(|_, member| !is_gone(member));
        self.keys.retain(|_, key| self.members.contains_key(key));
    }

    pub fn followed(&self) -> usize {
        self.members.values().filter(|member| member.is_followed()).count()
    }

    /// Settles where a run's outputs go, before it is first opened or read.
    pub fn place_outputs(&mut self, has_one_root: bool) {
        let (is_alone, names) = (self.followed() == 1, &self.settings.outputs.names);
        let taken = &mut self.memory.content.in_output_dir;
        for (key, member) in self.members.iter_mut().filter(|(_, member)| has_one_root && !member.is_placed) {
            member.is_placed = true;
            let is_alone = is_alone && member.is_followed();
            let whole = match taken {
                Some(owner) => (owner == key).then(|| self.places.home()),
                None => {
                    self.places.whole_output_dir(&member.folders, &member.found.folder, is_alone, names).unwrap_or(None)
                }
            };
            if let Some(whole) = whole {
                (member.folders.outputs, member.shared_by) = (whole, Some(member.found.folder.clone()));
                *taken = Some(key.clone());
            }
        }
    }

    pub fn remember(&mut self) {
        let followed = &mut self.memory.content.followed;
        for (key, _) in self.members.iter().filter(|(_, member)| member.is_live) {
            if !followed.contains(key) {
                followed.insert(key.clone());
            }
        }
        if !followed.is_empty() && !self.settings.watch.once {
            self.memory.store();
        }
    }
}
