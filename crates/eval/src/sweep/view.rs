//! The sweep as a whole: its live table, its page and its workbook. Like a report, they are made from the stored scores.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use dawnwatch_core::run::names::EvalNames;
use dawnwatch_report::{ReadOptions, Readings, Report, Run, TrainerStatus, flips_page, page, seal, workbook};
use dawnwatch_storage::{self as storage, StorageHandle};

use super::audience::Audience;
use super::member::{Member, Stage};
use super::table;
use crate::settings::OutputSettings;

/// Reading and ranking take at most 1/N of the time, and so does writing.
const RATIO: u32 = 100;
const IDLE_RATIO: u32 = 2000;
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const SHORTEST_WRITING_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_IDLE_PAUSE: Duration = Duration::from_secs(3);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// A run is read again when this changes: the versions of its tables, whether it is training, and how often its job has ended.
type Stamp = ([Option<u64>; 2], (bool, usize));

pub struct View<'a> {
    settings: &'a OutputSettings,
    home: PathBuf,
    /// For each member, in their order.
    report: Report<'a>,
    stamps: BTreeMap<String, (Stamp, usize)>,
    pub next_look: Instant,
    next_reading: Instant,
    next_writing: Instant,
    is_written: bool,
    is_failing: bool,
    readings: Readings,
    flips_shown: Option<String>,
}

pub fn read(member: &Member, settings: &OutputSettings) -> Run {
    let options = ReadOptions { evaluation: settings.names.clone(), clock: settings.clock, images: None };
    let read = || Run::read(&storage::open(&member.folders.outputs)?, &options, &settings.criteria);
    let unscored = || Run { state: Some(Default::default()), ..Run::default() };
    let mut run =
        storage::without_waiting(read).0.inspect_err(|error| log::debug!("{error:#}")).unwrap_or_else(|_| unscored());
    let has_no_scores = run.has_no_scores();
    if let Some(state) = &mut run.state {
        // The checkpoints may be in another folder than the outputs.
        state.pending = if has_no_scores { member.found.checkpoints } else { state.pending };
        if table::is_training(member) {
            state.trainer = TrainerStatus::Running;
        }
    }
    Run { path: member.folders.run.display().to_string(), ..run }
}

fn stamp(member: &Member, known: Option<Stamp>, names: &EvalNames) -> Stamp {
    let state = (table::is_training(member), member.endings);
    let may_change = matches!(member.stage, Stage::Open(_) | Stage::Elsewhere);
    known.filter(|known| known.1 == state && !may_change).unwrap_or_else(|| {
        let folder = storage::open(&member.folders.outputs).ok();
        let version = |name: String| {
            Some(storage::without_waiting(|| folder.as_ref().map(|it| it.stat(&name))).0?.ok()??.version)
        };
        ([names.results(), names.unconfirmed_results()].map(version), state)
    })
}

impl<'a> View<'a> {
    pub fn new(settings: &'a OutputSettings, home: PathBuf) -> Self {
        let (now, (stamps, readings)) = (Instant::now(), Default::default());
        Self {
            settings,
            home,
            report: Report::new(Vec::new(), &settings.criteria),
            stamps,
            next_look: now,
            next_reading: now,
            next_writing: now,
            is_written: false,
            is_failing: false,
            readings,
            flips_shown: None,
        }
    }

    pub fn page(&self) -> PathBuf {
        self.home.join(self.settings.names.sweep_page())
    }

    /// Does what is due.
    pub fn refresh(&mut self, members: &BTreeMap<String, Member>, audience: &dyn Audience) {
        let began = Instant::now();
        if began >= self.next_reading {
            let (ratio, longest) =
                if self.read_changes(members) { (RATIO, LONGEST_PAUSE) } else { (IDLE_RATIO, LONGEST_IDLE_PAUSE) };
            let pacing = storage::open(&self.home).map_or(SHORTEST_PAUSE, |it| it.pacing().background_poll_interval);
            self.next_reading = began + (ratio * began.elapsed()).min(longest).max(SHORTEST_PAUSE).max(pacing);
        }
        let began = Instant::now();
        audience.table(&self.lines(members), false);
        self.next_look = began + (IDLE_RATIO * began.elapsed()).clamp(SHORTEST_PAUSE, LONGEST_IDLE_PAUSE);
        if !self.is_written && began >= self.next_writing {
            let written = self.write(true);
            if let Some(error) = written.as_ref().err().filter(|_| !self.is_failing) {
                log::warn!("{error:#}. Scoring goes on, and the sweep's page is written when it can be");
            }
            (self.is_written, self.is_failing) = (written.is_ok(), written.is_err());
            self.next_writing = began + (RATIO * began.elapsed()).clamp(SHORTEST_WRITING_PAUSE, LONGEST_PAUSE);
        }
    }

    /// Returns the verdict.
    pub fn finish(&mut self, members: &BTreeMap<String, Member>, audience: &dyn Audience) -> Result<Vec<String>> {
        self.read_changes(members);
        audience.table(&self.lines(members), true);
        self.write(false)?;
        Ok(self.report.sentences())
    }

    /// Returns whether there were any.
    fn read_changes(&mut self, members: &BTreeMap<String, Member>) -> bool {
        let known = |key: &String| self.stamps.get(key).copied();
        let stamp_of = |(key, member)| stamp(member, known(key).map(|(stamp, _)| stamp), &self.settings.names);
        let stamps = Vec::from_iter(members.iter().map(stamp_of));
        let unchanged =
            |(key, stamp): (&String, &Stamp)| known(key).filter(|it| it.0 == *stamp).map(|(_, place)| place);
        let places = Vec::from_iter(members.keys().zip(&stamps).map(unchanged));
        if members.len() == self.stamps.len() && !places.contains(&None) {
            return false;
        }
        let mut earlier = std::mem::take(&mut self.report.runs);
        let kept = Vec::from_iter(places.into_iter().map(|place| Some(std::mem::take(&mut earlier[place?]))));
        let runs = kept
            .into_iter()
            .zip(members.values())
            .map(|(run, member)| run.unwrap_or_else(|| read(member, self.settings)));
        self.report = Report::new(runs.collect(), &self.settings.criteria);
        self.stamps = members.keys().cloned().zip(stamps.into_iter().zip(0..)).collect();
        self.is_written = false;
        true
    }

    fn lines(&self, members: &BTreeMap<String, Member>) -> Vec<String> {
        let keys = Vec::from_iter(self.stamps.keys());
        let with_member = |&index: &usize| Some((members.get(keys[index])?, &self.report.runs[index]));
        let runs = self.report.ranking.iter().flatten().filter_map(with_member);
        table::lines(runs.filter(|(member, _)| member.is_followed()).collect(), &self.settings.criteria)
    }

    fn write(&mut self, goes_on: bool) -> Result<()> {
        let names = &self.settings.names;
        let folder: StorageHandle = storage::open(&self.home)?;
        if self.report.runs.iter().all(Run::has_no_scores) && folder.stat("")?.is_none() {
            return Ok(());
        }
        // Its user may be deleting the sweep.
        folder.never_make_again();
        self.report.judge(&mut self.readings);
        let flips = flips_page::subject(&self.report);
        if flips != self.flips_shown {
            flips_page::write(&self.report, &*folder, &names.sweep_page())?;
            self.flips_shown = flips;
        }
        let private_page = self.flips_shown.as_ref().map(|_| flips_page::link(&names.sweep_page()));
        let options = page::Options { private_page, is_live: goes_on, eval_name: names.name() };
        seal::publish(&*folder, &names.sweep_page(), &page::render(&self.report, options))?;
        seal::publish(&*folder, &names.sweep_workbook(), &workbook::render(&self.report)?)
    }
}
